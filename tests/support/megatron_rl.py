"""`megatron.rl.rl_utils`: the real one where a Megatron-LM checkout is on the path.

The wheel lacks it, so there a stand-in of the same shape serves the tests that need no more.
"""

import functools
import importlib.util
import sys
import types

import torch

from tests.distributed.frameworks.absent import mock_packages

NAME = "megatron.rl.rl_utils"
IS_REAL = importlib.util.find_spec("megatron.rl") is not None
# What its servers, agents and logs import.
_UNUSED = ["datasets", "fastapi", "httpx", "openai", "tqdm", "uvicorn", "wandb"]


@functools.cache
def mock_unused_packages():
    missing = [name for name in _UNUSED if not importlib.util.find_spec(name)]
    if not importlib.util.find_spec("tensorboard"):
        missing.append("torch.utils.tensorboard")
    mock_packages(missing)


@functools.cache
def rl_utils():
    if not IS_REAL:
        for name in ("megatron.rl", NAME):
            sys.modules[name] = types.ModuleType(name)
        exec(_STAND_IN, vars(sys.modules[NAME]))
        sys.modules["megatron.rl"].rl_utils = sys.modules[NAME]
        return sys.modules[NAME]
    mock_unused_packages()
    module = importlib.import_module(NAME)
    if not getattr(module, "HAVE_TEX", True):
        module.HAVE_TEX, module.tex = (
            True,
            types.SimpleNamespace(thd_get_partitioned_indices=zigzag),
        )
    return module


def zigzag(starts, length, ranks, rank):
    """Transformer Engine's split: of each sequence's 2 * ranks pieces, the two at either end."""
    sequences = torch.arange(length).tensor_split(starts[1:-1].tolist())
    pieces = [tokens.chunk(2 * ranks) for tokens in sequences]
    return torch.cat([each[place] for each in pieces for place in (rank, -1 - rank)])


_STAND_IN = """
import torch
from megatron.core import parallel_state

get_args = get_nvtx_range = None

def selective_log_softmax(logits, index):
    return logits.log_softmax(-1).take_along_dim(index[..., None], -1)[..., 0]

def get_logprobs(model, tokens, position_ids, no_grad=False, packed_seq_params=None):
    with torch.set_grad_enabled(torch.is_grad_enabled() and not no_grad):
        extra = {"fp32_output": False} if model.config.bf16 else {}
        output = model(tokens, position_ids, None, runtime_gather_output=True, **extra)
    if not parallel_state.is_pipeline_last_stage():
        return output
    return selective_log_softmax(output[:, :-1], tokens[:, 1:])
"""
