#!/usr/bin/env bash
# Test the Hugging Face recipe on real models. Without `-m "not slow"`, this downloads SmolLM2.
# transformers is installed into a folder of its own, since Megatron imports it wherever it can.
set -euo pipefail

TRANSFORMERS=5.27.1
PEFT=0.22.0
ACCELERATE=1.16.0

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

folder=$PWD/.venv-transformers
install() {
  [[ -d $folder/$1-$2.dist-info ]] || UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true} \
    "$python" -m uv pip install --quiet --python "$python" --target "$folder" "$1==$2" "${@:3}"
}
install transformers $TRANSFORMERS
# Their dependencies are all here by now, and would include a second torch.
install peft $PEFT --no-deps
install accelerate $ACCELERATE --no-deps

PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
  "$python" -m pytest -q --disable-warnings tests/recipes/test_transformers.py "$@"
