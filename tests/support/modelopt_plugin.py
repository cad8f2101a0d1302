"""A fixture that loads ModelOpt's support for Megatron."""

import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch

from tests.support.megatron_models import WITH_TE

# isort: split
from megatron.core.extensions import transformer_engine as megatrons_te


@pytest.fixture(scope="module")
def modelopt():
    """Its support for Megatron also registers Transformer Engine's layers, so needs their names."""
    if WITH_TE:
        return
    plugins = "modelopt.torch.quantization.plugins"
    kinds = ("_QuantTEGroupedLinear", "_QuantTELayerNormLinear", "_QuantTELinear")
    wrappers = {name: type(name, (), {}) for name in kinds}
    sys.modules[f"{plugins}.transformer_engine"] = types.SimpleNamespace(**wrappers)
    names = (name for name in vars(megatrons_te) if name.startswith("TE"))
    unused = {name: type(name, (torch.nn.Module,), {"forward": lambda _: None}) for name in names}
    with mock.patch.multiple(megatrons_te, **unused):
        importlib.import_module(f"{plugins}.megatron")
