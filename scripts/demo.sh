#!/usr/bin/env bash
# Set up, then train a Megatron GPT with the stock head and with the fused one.
#   scripts/demo.sh [text file] [--output FOLDER] [--steps N] [--cpu]
set -euo pipefail

scripts=$(dirname "${BASH_SOURCE[0]}")
python=$("$scripts/setup.sh")
exec "$python" "$scripts/examples/demo.py" "$@"
