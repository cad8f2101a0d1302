"""Makes the device of the tests pass for a machine on which the Triton kernels can't run."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch

from megatron_xent import kernels
from megatron_xent.kernels import machine


def gpu(name, major, minor=0, sms=132):
    return SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=sms)


H100 = gpu("NVIDIA H100 80GB HBM3", 9)
# Each is the arguments of `pretend`, and what the user must be told.
UNSUPPORTED = {
    "rocm": ({"gpu": gpu("AMD Instinct MI300X", 9, 4, 304), "hip": "7.0"}, "a ROCm build of torch"),
    "volta": ({"gpu": gpu("Tesla V100", 7)}, "sm_80 or later, but Tesla V100 is sm_70"),
    "turing": ({"gpu": gpu("Tesla T4", 7, 5)}, "sm_80 or later, but Tesla T4 is sm_75"),
    "no triton": ({"triton": None}, "Triton 3.4 or later, which can't be imported"),
    "old triton": ({"triton": "3.3.1+git96316ce5"}, "Triton 3.4 or later, but this is 3.3.1"),
}


def pretend(patch, gpu=H100, hip=None, triton="3.6.0"):
    """Only `machine` is deceived, and only while it looks. To use a Triton kernel then fails."""
    look = machine._obstacle.__wrapped__

    @functools.cache
    def deceived(device):
        with pytest.MonkeyPatch.context() as brief:
            brief.setattr(torch.version, "hip", hip)
            brief.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
            brief.setitem(sys.modules, "triton", triton and SimpleNamespace(__version__=triton))
            return look(device)

    patch.setattr(machine, "_obstacle", deceived)
    patch.setattr(machine, "is_for_triton", lambda tensor: tensor.dtype != torch.float64)
    patch.setattr(kernels, "_triton_kernels", lambda: pytest.fail("it reached the Triton kernels"))


def pretend_rocm(patch):
    """Returns the cause."""
    arguments, cause = UNSUPPORTED["rocm"]
    pretend(patch, **arguments)
    return cause
