"""Lets Megatron, which assumes a GPU, train on the CPU over gloo. For tests, the demo and examples.

Call `install()` before importing Megatron, or put this module in front of a command:

    torchrun --nproc-per-node 2 -m scripts.shims.cpu_megatron -m megatron_xent train.py ...

Training scripts also need the flags in `PRETRAIN_FLAGS`.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

PRETRAIN_FLAGS = [
    *("--distributed-backend", "gloo", "--transformer-impl", "local"),
    *("--no-gradient-accumulation-fusion", "--no-persist-layer-norm"),
    *("--no-masked-softmax-fusion", "--no-rope-fusion"),
]

_CPU = torch.device("cpu")


@functools.cache
def install(*, pretrain: bool = False) -> None:
    """Make Megatron's CUDA calls land on the CPU. With `pretrain`, its training loop's too."""
    if pretrain:
        install()
        _adapt_training_loop()
        return
    # Megatron's small fused functions would each cost seconds of C++ compilation.
    torch.compiler.set_stance("force_eager")
    _redirect_tensors()
    _replace_cuda_runtime()
    _adapt_core()


def allow_sequence_parallel_norm() -> None:
    """Let torch's norms serve under sequence parallelism, where Megatron wants Apex's or TE's."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    build = WrappedTorchNorm.__new__

    def build_for_shards(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = types.SimpleNamespace(**{**vars(config), "sequence_parallel": False})
        norm = build(cls, plain, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = build_for_shards


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _constant(value: Any = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _cpu_for_cuda(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return _CPU if is_cuda else value


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        return function(*map(_cpu_for_cuda, args), **kwargs)

    return call


def _redirect_tensors() -> None:
    for name in ("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # The optimizers compare this string with names such as "torch.cuda.FloatTensor".
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    def unchanged(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self

    _replace(torch.Tensor, cuda=unchanged, pin_memory=unchanged, record_stream=_constant())
    _replace(torch.Tensor, type=cuda_type, to=_on_cpu(torch.Tensor.to))
    _replace(torch.nn.Module, cuda=unchanged)

    all_to_all = dist.all_to_all_single

    def all_to_all_by_lists(*args: Any, **kwargs: Any) -> Any:
        # The MoE dispatcher converts its split sizes only as it moves them off a GPU.
        for name in ("input_split_sizes", "output_split_sizes"):
            if isinstance(kwargs.get(name), torch.Tensor):
                kwargs[name] = kwargs[name].tolist()
        return all_to_all(*args, **kwargs)

    _replace(dist, all_to_all_single=all_to_all_by_lists)


class _Idle:
    """A stream or an event: on the CPU all work is finished when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize = _constant()
    elapsed_time = _constant(0.0)

    def record_event(self) -> "_Idle":
        return self


@dataclasses.dataclass
class _Properties:
    name: str = "cpu"
    uuid: str = "cpu"
    major: int = 9
    minor: int = 0
    total_memory: int = 1 << 34


def _replace_cuda_runtime() -> None:
    _replace(
        torch.cuda,
        Event=_Idle,
        Stream=_Idle,
        current_device=_constant(_CPU),
        current_stream=_Idle,
        default_stream=_Idle,
        stream=_constant(contextlib.nullcontext()),
        is_current_stream_capturing=_constant(False),
        get_device_properties=_constant(_Properties()),
        memory_stats=_constant(collections.defaultdict(int)),
        get_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        set_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
        manual_seed=torch.default_generator.manual_seed,
    )
    for name in ("empty_cache", "reset_peak_memory_stats", "set_device", "synchronize"):
        setattr(torch.cuda, name, _constant())
    for name in ("memory_allocated", "memory_reserved"):
        setattr(torch.cuda, name, _constant(0))
        setattr(torch.cuda, f"max_{name}", _constant(0))
    _replace(torch.cuda, device_memory_used=_constant(0))


def _adapt_core() -> None:
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    # The two generators are one here, which is what this warning is about.
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG" not in record.msg)
    allow_missing_transformer_engine()


def allow_missing_transformer_engine() -> None:
    """Repair what Megatron gets wrong without Transformer Engine, on a GPU too."""
    from megatron.core.transformer import multi_token_prediction
    from megatron.core.transformer.moe import moe_utils

    # This check would call isinstance() on a placeholder, and raise.
    multi_token_prediction.is_inference_column_parallel_linear = _constant(False)
    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 leaves it undefined
    allow_sequence_parallel_norm()


def _with_one_device(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(torch.cuda, "device_count", _constant(1)):
            return function(*args, **kwargs)

    return call


def _adapt_training_loop() -> None:
    initialize = importlib.import_module("megatron.training.initialize")
    training = importlib.import_module("megatron.training.training")

    # Megatron sets up neither its groups nor its random streams when it counts no device.
    for name in ("_initialize_distributed", "_set_random_seed"):
        setattr(initialize, name, _with_one_device(getattr(initialize, name)))
    _replace(
        training,
        initialize_megatron=functools.partial(training.initialize_megatron, allow_no_cuda=True),
        set_jit_fusion_options=_constant(),
        warmup_training_kernels=_constant(),
    )
    _replace(initialize, _compile_dependencies=_constant())

    init_process_group = dist.init_process_group

    def init_without_device(*args: Any, device_id: Any = None, **kwargs: Any) -> None:
        init_process_group(*args, **kwargs)

    _replace(dist, init_process_group=init_without_device)


def main() -> None:
    """Run `script.py ...` or `-m module ...` with the shims in place."""
    del sys.argv[0]
    is_module = sys.argv[:1] == ["-m"]
    if is_module:
        del sys.argv[0]
    if not sys.argv:
        sys.exit("usage: python -m scripts.shims.cpu_megatron (script.py | -m module) [arguments]")
    # A script inside a Megatron-LM checkout must get that checkout's Megatron.
    script = next((argument for argument in sys.argv[:2] if argument.endswith(".py")), None)
    if script:
        sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    install(pretrain=True)
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        # pretrain() leaves its groups open, and a gloo thread that outlives Python aborts the rank.
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
