"""The public losses: they check their arguments, build terms, and hand them to the engine."""
