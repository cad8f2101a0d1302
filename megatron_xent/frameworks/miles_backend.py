"""Says so if miles trains with FSDP, which takes the flag for Megatron's hook and never reads it:

    --custom-rollout-log-function-path megatron_xent.frameworks.miles_backend.check

That hook runs under every back end, in a process that needs no Megatron.
"""

import functools
from argparse import Namespace

from megatron_xent.frameworks._environment import report_other_backend

__all__ = ["check"]

_report_once = functools.cache(report_other_backend)


def check(rollout_id: int, args: Namespace, *_: object) -> bool:
    """Warn, or under MEGATRON_XENT_STRICT raise. False leaves the logging to miles."""
    if args.train_backend != "megatron":
        _report_once(f"miles' back end is {args.train_backend}, not megatron")
    return False
