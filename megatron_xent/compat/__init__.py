"""Other projects' functions, with their own signatures and conventions, over the public API."""
