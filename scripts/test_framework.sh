#!/usr/bin/env bash
# Test one framework's switch against the framework itself, over gloo.
#   scripts/test_framework.sh <environment> [pytest arguments]
# An environment is a file in scripts/requirements/, such as verl or swift-1.6. Its packages go into
# a folder of their own, over the torch of scripts/setup.sh. MEGATRON_XENT_RANKS is 2 by default.
# slime and miles run from the checkout that MEGATRON_XENT_SLIME or MEGATRON_XENT_MILES names, on
# their own patched Megatron-LM, which MEGATRON_XENT_SLIME_MEGATRON or ..._MILES_MEGATRON names.
# nemo_rl tests the adapter in docs/frameworks.md, on the checkout that MEGATRON_XENT_NEMO_RL names.
set -euo pipefail

fail() {
  echo "error: $*" >&2
  exit 1
}

scripts=$(dirname "${BASH_SOURCE[0]}")
environment=${1:-}
framework=${environment%%-*}
[[ -f $scripts/requirements/$environment.txt ]] ||
  fail "name one of: $(basename -s .txt "$scripts"/requirements/*.txt | xargs)"

checkout= own=MEGATRON_XENT_${framework^^}
if [[ $framework =~ ^(slime|miles|nemo_rl)$ ]]; then
  [[ -d ${!own:-}/$framework ]] || fail "set $own to a checkout of $framework"
  checkout=$(realpath "${!own}")
fi
if [[ $framework =~ ^(slime|miles)$ ]]; then
  megatron=${own}_MEGATRON
  [[ -d ${!megatron:-}/megatron ]] || fail "set $megatron to the Megatron-LM of its Dockerfile"
  checkout+=:$(realpath "${!megatron}")
fi

python=$("$scripts/setup.sh")
cd "$scripts/.."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
unset PYTHONDONTWRITEBYTECODE # as in .ci/run

# The files list every package, so that none brings its own torch or needs a GPU to build.
folder=$PWD/.venv-$environment requirements=scripts/requirements/$environment.txt
if ! cmp -s "$requirements" "$folder/installed"; then
  rm -rf "$folder"
  UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true} "$python" -m uv pip install --quiet --python "$python" \
    --target "$folder" --no-deps --requirements "$requirements"
  cp "$requirements" "$folder/installed"
fi

CUDA_VISIBLE_DEVICES='' PYTHONPATH=${checkout:+$checkout:}$folder${PYTHONPATH:+:$PYTHONPATH} \
  exec "$python" -m torch.distributed.run --standalone --nproc-per-node "${MEGATRON_XENT_RANKS:-2}" \
  -m pytest -q --disable-warnings "tests/distributed/frameworks/test_$framework.py" "${@:2}"
