"""verl's switch: importing this module fuses the LM head of every Megatron engine in the process.

actor_rollout_ref.model.external_lib=megatron_xent.frameworks.verl
"""

import warnings
from typing import Any

from megatron_xent.frameworks._environment import head_options
from megatron_xent.frameworks._verl_version import VERL

__all__: list[str] = []

_ENGINES = "verl.workers.engine"
_stock_new = VERL.require(f"{_ENGINES}:EngineRegistry.new", takes=["model_type", "backend"])


def _new_engine(model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
    if backend != "megatron" and model_type == "language_model":
        message = (
            f"megatron_xent: the LM head stays stock: verl's engine is {backend}, not megatron"
        )
        if head_options()["strict"]:
            raise RuntimeError(f"{message}, which strict mode forbids")
        warnings.warn(message, stacklevel=2)
    return _stock_new(model_type, backend, *args, **kwargs)


head_options()  # a bad value fails now, before a model is loaded
# The driver and the rollout servers import this too, and verl lets them do without Megatron.
if VERL.require(f"{_ENGINES}:MegatronEngineWithLMHead") is not None:
    from megatron_xent.frameworks._verl_engine import install

    install()
VERL.require(f"{_ENGINES}:EngineRegistry").new = staticmethod(_new_engine)
