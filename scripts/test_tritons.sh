#!/usr/bin/env bash
# Test the kernels with each supported Triton, or with those named. Every variant is built
# ahead of time, which takes most of it. With a GPU, the tests marked `gpu` run too.
#   scripts/test_tritons.sh [version ...]
set -euo pipefail

SUPPORTED=(3.4.0 3.5.1 3.6.0 3.7.1 3.8.0 3.9.0)

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
(($#)) || set -- "${SUPPORTED[@]}"

# Each release sits in a folder of its own, ahead of the installed one on the path.
for version; do
  echo "== Triton $version"
  folder=$PWD/.venv-triton/$version
  [[ -d $folder/triton-$version.dist-info ]] ||
    "$python" -m pip install --quiet --no-deps --upgrade --target "$folder" "triton==$version"
  PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} "$python" -m pytest -q -n 2 --dist worksteal \
    --disable-warnings tests/kernels
done
echo "Passed on Triton $*."
