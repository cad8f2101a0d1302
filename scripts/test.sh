#!/usr/bin/env bash
# Set up, then run the tests: in one process, and under torchrun.
#   scripts/test.sh                       all but those marked slow, with 2 ranks, and a few with 4
#   scripts/test.sh --all                 everything, and with 1 to 4 ranks
#   scripts/test.sh <pytest arguments>    just pytest, with those arguments
#   scripts/test.sh --in <environment>    with other packages; without a name, it lists them
set -euo pipefail

scripts=$(dirname "${BASH_SOURCE[0]}")
python=$("$scripts/setup.sh")
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

if [[ ${1:-} == --in ]]; then
  exec "$python" -u "$scripts/environments.py" "${@:2}"
fi
cd "$scripts/.."

if (($#)) && [[ $* != --all ]]; then
  exec "$python" -m pytest "$@"
fi

under_torchrun() {
  local ranks=$1
  shift
  echo "== torchrun --nproc-per-node $ranks"
  "$python" -m torch.distributed.run --standalone --nproc-per-node "$ranks" \
    -m pytest -q --disable-warnings tests/distributed "$@"
}

echo "== Without torchrun"
if (($#)); then
  "$python" -m pytest -q -n 2 --dist worksteal
  under_torchrun 1
  # More ranks than cores are slow, so these leave out the Megatron tests that two ranks settle.
  under_torchrun 3 -k "not mcore or test_modelopt.py or test_layer.py"
  four="test_trains_as_stock or test_checkpoints.py or test_deferred_dw.py"
  under_torchrun 4 -k "not mcore or test_modelopt.py or $four"
else
  "$python" -m pytest -q -n 2 --dist worksteal -m "not slow"
  # What takes a pipeline and a second kind of parallelism.
  under_torchrun 4 -k "test_dw_waits_for_the_flush[sp] or overlapped_reduction[aligned-sharded-tied]"
fi
under_torchrun 2
echo "All tests passed, in $((SECONDS / 60)) min $((SECONDS % 60)) s."
