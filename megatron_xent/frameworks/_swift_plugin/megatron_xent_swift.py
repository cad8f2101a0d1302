"""The file for ms-swift's --external_plugins. Checkpoints record its path, so it must not move."""

import sys
from typing import Any

# `swift infer` and `swift deploy` load a checkpoint's plugins too, and may have no Megatron.
if "swift.megatron" in sys.modules:
    from megatron_xent.frameworks.swift._adapter import register

    register()
elif factory := getattr(sys.modules.get("swift.trainers.trainer_factory"), "TrainerFactory", None):
    _stock = factory.get_trainer_cls

    def _get_trainer_cls(args: Any) -> Any:
        """Inference never gets here, so it needs nothing of this package."""
        from megatron_xent.frameworks._environment import report_other_backend

        if args.task_type == "causal_lm":
            report_other_backend("the command is `swift`, not `megatron`")
        return _stock(args)

    factory.get_trainer_cls = _get_trainer_cls
