"""The head's options from environment variables, for frameworks whose hooks take no arguments."""

import math
import os
from typing import Any

BUDGET, STRICT = "MEGATRON_XENT_BUDGET_MB", "MEGATRON_XENT_STRICT"
_TRUTH = {"": False, "0": False, "false": False, "1": True, "true": True}


def head_options() -> dict[str, Any]:
    """`strict`, and `memory_budget` if one is set."""
    strict, budget = (os.environ.get(name, "").strip() for name in (STRICT, BUDGET))
    if strict.lower() not in _TRUTH:
        raise ValueError(f"{STRICT} must be 0 or 1, got {strict!r}")
    options: dict[str, Any] = {"strict": _TRUTH[strict.lower()]}
    if budget:
        options["memory_budget"] = _in_bytes(budget)
    return options


def may_read_logits(reader: str) -> str:
    """Why a head stays stock where only a run could show whether lazy logits would do."""
    return f"{reader} may read the logits. If it doesn't, set {STRICT}=1 to fuse it"


def _in_bytes(mebibytes: str) -> int:
    try:
        if (size := math.ceil(float(mebibytes) * 2**20)) > 0:
            return size
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{BUDGET} must be a positive number of MiB, got {mebibytes!r}")
