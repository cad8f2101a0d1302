#!/usr/bin/env bash
# Run every kernel on ragged shapes under compute-sanitizer. Needs a GPU, and that tool on the path.
#   scripts/sanitize.sh [memcheck | initcheck]    both by default
# Each tool runs in parts side by side: one for each core, up to 16, or MEGATRON_XENT_PARTS.
set -euo pipefail

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Otherwise tensors share large blocks that are used again, in which no access looks wrong.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
export OMP_NUM_THREADS=1
parts=${MEGATRON_XENT_PARTS:-$(($(nproc --all) < 16 ? $(nproc --all) : 16))}
reports=$(mktemp -d)
trap 'rm -rf "$reports"' EXIT

sanitized() {
  local options=(--tool "$1" --error-exitcode 1 --show-backtrace device)
  if [[ $1 == initcheck ]]; then # not cuBLAS: see announce_unseen_writes
    options+=(--kernel-name-exclude 'regex=nvjet|cutlass|cublas|gemm|gemv|splitK')
  fi
  compute-sanitizer "${options[@]}" "$python" -m tests.support.sanitized "${@:2}"
}

(($#)) || set -- memcheck initcheck
for tool; do
  echo "== $tool, in $parts parts"
  folder=$reports/$tool jobs=() failed=0
  mkdir "$folder"
  for ((part = 0; part < parts; part++)); do
    sanitized "$tool" $part "$parts" "$folder" &>"$folder/$part" &
    jobs+=($!)
  done
  if sanitized "$tool" "$tool" &>"$folder/fault" || ! grep -q "at _scale_rows" "$folder/fault"; then
    cat "$folder/fault" >&2
    echo "error: $tool did not find a planted fault" >&2
    failed=1
  fi
  for part in "${!jobs[@]}"; do
    if wait "${jobs[part]}"; then
      echo "part $part, after $SECONDS s: $(tail -n 1 "$folder/$part")"
    else
      cat "$folder/$part" >&2
      failed=1
    fi
  done
  ((!failed)) || exit 1
  "$python" -m tests.support.sanitized "$folder"
done
