"""The benchmark of the head: `python -m scripts.benchmark`. `cli.py` has its usage."""
