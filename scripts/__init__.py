"""Set-up, tests, the demo, benchmarks and studies. Not part of the installed package."""

import os

# A study runs by its short name: `python -m scripts.accuracy`, `.backward_study` or `.tune`.
__path__.append(os.path.join(os.path.dirname(__file__), "studies"))
