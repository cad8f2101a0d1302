#!/usr/bin/env bash
# Test each supported megatron-core, or those named: by version, or by a Megatron-LM checkout's path.
#   scripts/test_releases.sh [version | path ...]            the parity suite, with two ranks
#   scripts/test_releases.sh --patch [version | path ...]    the patch applies, trains and reverts
set -euo pipefail

SUPPORTED=(0.16.1 0.17.1 0.18.2 0.19.2 0.20.1 0.21.0)

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
caller=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

if [[ ${1:-} == --patch ]]; then
  shift
  at_once=2
  suite="-m pytest -q tests/mcore/test_patch.py"
else
  at_once=1
  suite="-m torch.distributed.run --standalone --nproc-per-node 2
    -m pytest -q --disable-warnings tests/distributed/mcore
    --ignore tests/distributed/mcore/test_modelopt.py"
fi
(($#)) || set -- "${SUPPORTED[@]}"

# Each release sits in a folder of its own, ahead of the installed one on the path.
test_release() {
  local version=$1 folder=$PWD/.venv-megatron/$1
  if [[ ! $version =~ ^[0-9]+\.[0-9a-z.]+$ ]]; then
    folder=$(cd "$caller" && realpath "$1") && [[ -d $folder/megatron/core ]] ||
      { echo "error: $1 is neither a version nor a Megatron-LM checkout." >&2; return 1; }
    version=$(basename "$folder")
  elif [[ ! -d $folder/megatron_core-$version.dist-info ]]; then
    "$python" -m pip install --quiet --no-deps --upgrade --target "$folder" \
      "megatron-core==$version" || return
  fi
  PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} "$python" $suite 2>&1 | sed -u "s|^|[$version] |"
  return "${PIPESTATUS[0]}"
}

export -f test_release
export caller python suite
printf '%s\0' "$@" | xargs -0 -P "$at_once" -n 1 \
  bash -c 'test_release "$0" || { echo "Failed on megatron-core $0." >&2; exit 1; }'
echo "Passed on megatron-core $*."
