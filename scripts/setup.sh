#!/usr/bin/env bash
# Prepare .venv-xent (Python 3.12, torch, Megatron, this package) and print its interpreter's path.
# With MEGATRON_XENT_PYTHON set, install nothing and print that interpreter's path instead.
# MEGATRON_XENT_TORCH, a version, "oldest" or "newest", takes that torch in an environment of its own.
set -euo pipefail

case ${MEGATRON_XENT_TORCH:-} in
"") torch=torch==2.11.0 ;;
oldest) torch=torch==2.9.1 ;;
newest) torch=torch ;;
*) torch=torch==$MEGATRON_XENT_TORCH ;;
esac

fail() {
  echo "error: $*" >&2
  exit 1
}

if [[ -n ${MEGATRON_XENT_PYTHON:-} ]]; then
  "$MEGATRON_XENT_PYTHON" -c 'import sys; print(sys.executable)' ||
    fail "cannot run MEGATRON_XENT_PYTHON=$MEGATRON_XENT_PYTHON"
  exit
fi

cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=$PWD/.venv-xent${MEGATRON_XENT_TORCH:+-$MEGATRON_XENT_TORCH} # not .venv, which may be the user's own

find_uv() {
  local own=$PWD/.venv-uv
  if uv --version &>/dev/null; then
    echo uv
    return
  fi
  export PIP_ROOT_USER_ACTION=ignore
  [[ -x $own/bin/uv ]] ||
    python3 -m pip install --quiet --upgrade --target "$own" uv >&2 ||
    { python3 -m venv --clear "$own" && "$own/bin/pip" install --quiet uv; } >&2 ||
    fail "cannot install uv with python3's pip. Install uv or pip, and run this again."
  echo "$own/bin/uv"
}

# Megatron needs 3.12, and Triton compiles its launchers against Python's headers.
find_python() {
  local candidate
  for candidate in python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python3; do
    "$candidate" 2>/dev/null <<'PYTHON' && return
import os, sys, sysconfig
headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
if sys.version_info[:2] != (3, 12) or not headers:
    sys.exit(1)
print(sys.executable)
PYTHON
  done
  return 1
}

install() {
  echo "Setting up $venv. The first time, this downloads about 3 GB."
  local uv python
  uv=$(find_uv)
  export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}
  if [[ ! -x $venv/bin/python ]]; then
    rm -rf "$venv"
    if python=$(find_python); then
      "$uv" venv --quiet --python "$python" "$venv"
    else
      "$uv" venv --managed-python --python 3.12 "$venv" ||
        fail "found no Python 3.12 with headers, and could not download one."
    fi
  fi
  "$uv" pip install --quiet --python "$venv/bin/python" --editable ".[test]" "$torch" pip
  # Proves the install, and leaves the bytecode that makes every later start three times as fast.
  PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -W ignore -c \
    'import matplotlib.figure, megatron.training, pytest, triton'
}

wanted=$(echo "$PWD" | cat - pyproject.toml scripts/setup.sh | cksum)
if [[ ! -x $venv/bin/python || $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
  install >&2
  echo "$wanted" >"$venv/installed"
fi
echo "$venv/bin/python"
