#!/usr/bin/env bash
# Test one framework's switch: scripts/test_framework.sh <environment> [pytest arguments]
exec "$(dirname "${BASH_SOURCE[0]}")/test.sh" --in "$@"
