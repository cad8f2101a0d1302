#!/usr/bin/env bash
# Test the Hugging Face recipe: scripts/test_transformers.sh [pytest arguments]
exec "$(dirname "${BASH_SOURCE[0]}")/test.sh" --in transformers "$@"
