#!/usr/bin/env bash
# Test the Hugging Face recipe on real models, and download SmolLM2 for that. transformers is
# installed into a folder of its own, since Megatron imports it wherever it can.
set -euo pipefail

VERSION=5.27.1

python=$("$(dirname "${BASH_SOURCE[0]}")/setup.sh")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

folder=$PWD/.venv-transformers
if [[ ! -d $folder/transformers-$VERSION.dist-info ]]; then
  export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}
  "$python" -m uv pip install --quiet --python "$python" --target "$folder" "transformers==$VERSION"
fi
PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
  "$python" -m pytest -q -rP --disable-warnings tests/recipes/test_transformers.py "$@"
