#!/usr/bin/env bash
# Run every kernel on ragged shapes under compute-sanitizer. Needs a GPU, and that tool on the path.
#   scripts/sanitize.sh [memcheck | initcheck]    both by default
set -euo pipefail

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Otherwise tensors share large blocks that are used again, in which no access looks wrong.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
report=$(mktemp)
trap 'rm -f "$report"' EXIT

sanitized() {
  local options=(--tool "$1" --error-exitcode 1 --show-backtrace device)
  if [[ $1 == initcheck ]]; then # not cuBLAS: see announce_unseen_writes
    options+=(--kernel-name-exclude 'regex=nvjet|cutlass|cublas|gemm|gemv|splitK')
  fi
  compute-sanitizer "${options[@]}" "$python" -m tests.support.sanitized "${@:2}"
}

(($#)) || set -- memcheck initcheck
for tool; do
  echo "== $tool"
  if sanitized "$tool" "$tool" &>"$report" || ! grep -q "at _scale_rows" "$report"; then
    cat "$report" >&2
    echo "error: $tool did not find a planted fault" >&2
    exit 1
  fi
  sanitized "$tool"
done
