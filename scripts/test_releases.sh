#!/usr/bin/env bash
# Run the Megatron parity suite with two ranks on each supported megatron-core, or on those named.
#   scripts/test_releases.sh [version ...]
set -euo pipefail

SUPPORTED=(0.16.1 0.17.1 0.18.2 0.19.2 0.20.1 0.21.0)

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
(($#)) || set -- "${SUPPORTED[@]}"

# Each release sits in a folder of its own, ahead of the installed one on the path.
test_release() {
  local version=$1 folder=$PWD/.venv-megatron/$1
  [[ -d $folder/megatron_core-$version.dist-info ]] ||
    "$python" -m pip install --quiet --no-deps --upgrade --target "$folder" \
      "megatron-core==$version" || return
  PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
    "$python" -m torch.distributed.run --standalone --nproc-per-node 2 \
    -m pytest -q tests/distributed/test_megatron_*.py
}

failed=()
for version in "$@"; do
  echo "== megatron-core $version"
  test_release "$version" || failed+=("$version")
done
if ((${#failed[@]})); then
  echo "Failed on megatron-core ${failed[*]}." >&2
  exit 1
fi
echo "Passed on megatron-core $*."
