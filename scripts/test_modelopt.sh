#!/usr/bin/env bash
# Test against NVIDIA's ModelOpt, with two ranks. It is installed into a folder of its own, since
# Megatron's training loop changes course wherever it can import it.
set -euo pipefail

VERSION=0.49.0

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

folder=$PWD/.venv-modelopt
if [[ ! -d $folder/nvidia_modelopt-$VERSION.dist-info ]]; then
  export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}
  install=("$python" -m uv pip install --quiet --python "$python" --target "$folder")
  # Its requirements, but for torch and what comes with torch and Megatron.
  "${install[@]}" nvidia-ml-py omegaconf 'pulp<4' pydantic regex requests rich safetensors tqdm
  "${install[@]}" --no-deps scipy "nvidia-modelopt==$VERSION"
fi
PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
  "$python" -m torch.distributed.run --standalone --nproc-per-node 2 \
  -m pytest -q --disable-warnings tests/distributed/mcore/test_modelopt.py
