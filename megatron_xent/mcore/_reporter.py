"""Tells the user whether a head is fused, and if not, why."""

import warnings
import weakref
from typing import Any

import torch.distributed as dist
from megatron.core.utils import get_pg_rank
from torch.nn import Module


class Reporter:
    """What has been found out about one head. It outlasts patching the model again."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks  # for all the ranks that hold the head
        self.causes: set[str] = set()
        self.announces_flush = False
        self.surveys: dict[tuple, Any] = {}  # by fingerprint; see _obstacles.py

    def stays_stock(self, cause: str, strict: bool = False) -> None:
        """Warn once for each cause, or with `strict` raise."""
        if strict:
            raise RuntimeError(
                f"megatron_xent: the LM head would stay stock, which strict "
                f"(--fused-lm-head-strict) forbids: {cause}"
            )
        if cause in self.causes:
            return
        self.causes.add(cause)
        # Megatron's scripts mute UserWarning on all ranks but 0, and in a pipeline 0 has no head.
        is_muted = self._speaks and dist.is_initialized() and dist.get_rank() > 0
        category = RuntimeWarning if is_muted else UserWarning
        warnings.warn(f"megatron_xent: the LM head stays stock: {cause}", category, stacklevel=2)

    def say(self, news: str) -> None:
        if self._speaks:
            print(f"megatron_xent: {news}", flush=True)


_REPORTERS: weakref.WeakKeyDictionary[Module, Reporter] = weakref.WeakKeyDictionary()


def reporter_of(model: Any) -> Reporter:
    if model not in _REPORTERS:
        groups = model.pg_collection.tp, replica_group(model)
        _REPORTERS[model] = Reporter(speaks=not any(map(get_pg_rank, groups)))
    return _REPORTERS[model]


def announce_flush(model: Any, outcome: str) -> None:
    """Say once what has come of the option to defer dW, if the flag has patched this model."""
    reporter = _REPORTERS.get(model)
    if reporter is not None and reporter.announces_flush:
        reporter.announces_flush = False
        reporter.say(outcome)


def replica_group(model: Any) -> Any:
    """The ranks that hold the same shard of the head, and see other tokens."""
    groups = model.pg_collection
    return getattr(groups, "dp_cp_gtp_remat", None) or getattr(groups, "dp_cp", None)
