"""Set-up, demo, benchmarks and examples. Not part of the installed package."""
