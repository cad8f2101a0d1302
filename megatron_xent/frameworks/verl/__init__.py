"""verl's switch: importing this module fuses the LM head of every Megatron engine in the process.

actor_rollout_ref.model.external_lib=megatron_xent.frameworks.verl
"""

import warnings
from collections.abc import Callable
from typing import Any

from megatron_xent.frameworks._environment import head_options
from megatron_xent.frameworks._hosts import VERL
from megatron_xent.patching import wrap_once

__all__: list[str] = []

_ENGINES = "verl.workers.engine"


def _new_engine(stock: Callable, model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
    if backend != "megatron" and model_type == "language_model":
        message = (
            f"megatron_xent: the LM head stays stock: verl's engine is {backend}, not megatron"
        )
        if head_options()["strict"]:
            raise RuntimeError(f"{message}, which strict mode forbids")
        warnings.warn(message, stacklevel=3)
    return stock(model_type, backend, *args, **kwargs)


head_options()  # a bad value fails now, before a model is loaded
VERL.require(f"{_ENGINES}:EngineRegistry.new", takes=["model_type", "backend"])
# The driver and the rollout servers import this too, and verl lets them do without Megatron.
if VERL.require(f"{_ENGINES}:MegatronEngineWithLMHead") is not None:
    from megatron_xent.frameworks.verl._engine import install

    install()
wrap_once(VERL.require(f"{_ENGINES}:EngineRegistry"), "new", _new_engine)
