#!/usr/bin/env bash
# Test megatron-core releases or checkouts: scripts/test_releases.sh [--patch] [version | path ...]
exec "$(dirname "${BASH_SOURCE[0]}")/test.sh" --in megatron "$@"
