#!/usr/bin/env bash
# Set up, then run the tests: in one process, and under torchrun with 1 to 4 ranks.
#   scripts/test.sh                       everything
#   scripts/test.sh <pytest arguments>    just pytest, with those arguments
set -euo pipefail

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

if (($#)); then
  exec "$python" -m pytest "$@"
fi

echo "== Without torchrun"
"$python" -m pytest -q -n 2
for ranks in 1 2 3 4; do
  echo "== torchrun --nproc-per-node $ranks"
  "$python" -m torch.distributed.run --standalone --nproc-per-node "$ranks" \
    -m pytest -q --disable-warnings tests/distributed
done
echo "All tests passed, in $((SECONDS / 60)) min $((SECONDS % 60)) s."
