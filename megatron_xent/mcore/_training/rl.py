"""Megatron's own RL trainer, `train_rl.py`.

Its training, old-policy and reference passes all go through `get_logprobs`, which asks the model
for gathered logits, and gives them to `selective_log_softmax`. Inside that function a patched
model returns lazy logits instead, and gathers nothing.
"""

import sys
from collections.abc import Callable
from typing import Any

from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor

from megatron_xent import LazyLogits, token_stats
from megatron_xent.mcore._head import HEAD, SCORED
from megatron_xent.mcore._obstacles import MEGATRON
from megatron_xent.patching import unwrapped, wrap_once

_MODULE, _PASS, _SCORER = "megatron.rl.rl_utils", "get_logprobs", "selective_log_softmax"


def install() -> None:
    """Only a Megatron-LM checkout has the module, and `train_rl.py` imports it before any model."""
    if (rl_utils := sys.modules.get(_MODULE)) is None:
        return
    try:
        stock = MEGATRON.require(f"{_MODULE}:{_PASS}", takes=["model"], uses=[_SCORER])
    except RuntimeError:  # pretraining imports it too. A pass that it leaves stock will say so
        return
    if unwrapped(stock) is not stock:  # done before, so later imports have got the wrapper
        return
    wrap_once(rl_utils, _SCORER, _selective_log_softmax)
    for module in list(sys.modules.values()):  # `train_rl.py` has imported the function by name
        if getattr(module, "__dict__", {}).get(_PASS) is stock:
            wrap_once(module, _PASS, _get_logprobs)


def _get_logprobs(stock: Callable, /, model: Any, *args: Any, **kwargs: Any) -> Tensor:
    chunk = get_attr_wrapped_model(model, "post_process", return_model_obj=True)
    token = SCORED.set(vars(chunk).get(HEAD))
    try:
        return stock(model, *args, **kwargs)
    finally:
        SCORED.reset(token)


def _selective_log_softmax(stock: Callable, /, logits: Tensor, index: Tensor) -> Tensor:
    head = SCORED.get()
    if isinstance(logits, LazyLogits):
        log_probs = token_stats(logits, index).log_prob
    elif head is not None and head.group_of(logits) is not None:
        # The head went stock only once its gather had been turned off.
        log_probs = token_stats(head.dense(logits), index).log_prob
    else:
        return stock(logits, index)
    assert log_probs is not None
    return log_probs.to(logits.dtype)  # which the trainer asserts, and its other stages allocate
