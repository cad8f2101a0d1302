#!/usr/bin/env bash
# All that CI has no time for. Takes hours on two cores, and needs no GPU.
#   scripts/test_before_release.sh [path ...]    with Megatron-LM checkouts to test too
# slime, miles and NeMo-RL are tested if their checkouts are named: see test_framework.sh.
set -euo pipefail

scripts=$(dirname "${BASH_SOURCE[0]}")
unset PYTHONDONTWRITEBYTECODE # as in .ci/run
skipped=
two_parallelisms="context or pipeline and not pipelined"

stage() {
  printf '\n=== %d:%02d  %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$1"
}

stage "Every test, with 1 to 4 ranks"
"$scripts/test.sh" --all

stage "Parity suite and the patch, on each megatron-core"
"$scripts/test_releases.sh"
"$scripts/test_releases.sh" --patch

if (($#)); then
  stage "Parity suite and the patch, on each checkout"
  "$scripts/test_releases.sh" "$@"
  "$scripts/test_releases.sh" --patch "$@"
fi

stage "The Hugging Face recipe, on real models"
"$scripts/test_transformers.sh"

for environment in $(basename -s .txt "$scripts"/requirements/*.txt); do
  stage "The switch, in $environment"
  checkout=MEGATRON_XENT_${environment^^}
  if [[ $environment =~ ^(slime|miles|nemo_rl)$ && ! ${!checkout:-} ]]; then
    skipped+=" $environment"
    continue
  fi
  "$scripts/test_framework.sh" "$environment"
  MEGATRON_XENT_RANKS=4 "$scripts/test_framework.sh" "$environment" -k "$two_parallelisms"
done

stage "Every variant of the kernels, on each Triton"
"$scripts/test_tritons.sh"

for torch in oldest newest; do
  stage "Autograd, torch.compile and Megatron, on the $torch torch and Triton"
  export MEGATRON_XENT_TORCH=$torch
  "$scripts/test.sh" -q -n 2 --dist worksteal --disable-warnings \
    tests/engine/test_skipping.py tests/losses/test_{compile,cross_entropy}.py
  "$scripts/test_releases.sh" 0.21.0 # the only one that imports with the newest torch
done

stage "Passed${skipped:+, but with no checkout of$skipped}"
