"""verl's switch: importing this module fuses the LM head of every Megatron engine in the process.

actor_rollout_ref.model.external_lib=megatron_xent.frameworks.verl
"""

import os
from collections.abc import Callable
from typing import Any

from megatron_xent.frameworks._environment import head_options, report_other_backend
from megatron_xent.frameworks._hosts import VERL
from megatron_xent.patching import wrap_once

__all__: list[str] = []

_ENGINES = "verl.workers.engine"
_GROUP = "verl.single_controller.ray.base:RayWorkerGroup"
_MODULES = "VERL_USE_EXTERNAL_MODULES"


def _new_engine(stock: Callable, model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
    if backend != "megatron" and model_type == "language_model":
        report_other_backend(f"verl's engine is {backend}, not megatron")
    return stock(model_type, backend, *args, **kwargs)


def _create_worker(stock: Callable, group: Any, **kwargs: Any) -> Any:
    """Have a worker import this module if its configuration arrives pickled, as in
    `sft_trainer_ray`. Only building a configuration imports `external_lib`."""
    model = getattr(kwargs["ray_cls_with_init"].kwargs.get("config"), "model_config", None)
    if __name__ in str(getattr(model, "external_lib", None)):
        ray, variables = VERL.require("ray"), kwargs["worker_env"] or {}
        # A task sees what the worker would inherit from the cluster and the job.
        inherited = ray.get(ray.remote(num_cpus=0)(os.getenv).remote(_MODULES))
        modules = filter(None, [variables.get(_MODULES, inherited), __name__])
        kwargs["worker_env"] = {**variables, _MODULES: ",".join(modules)}
    return stock(group, **kwargs)


head_options()  # a bad value fails now, before a model is loaded
VERL.require(f"{_ENGINES}:EngineRegistry.new", takes=["model_type", "backend"])
VERL.require(f"{_GROUP}._create_worker", takes=["ray_cls_with_init", "worker_env"])
# The driver and the rollout servers import this too, and verl lets them do without Megatron.
if VERL.require(f"{_ENGINES}:MegatronEngineWithLMHead") is not None:
    from megatron_xent.frameworks.verl._engine import install

    install()
wrap_once(VERL.require(f"{_ENGINES}:EngineRegistry"), "new", _new_engine)
wrap_once(VERL.require(_GROUP), "_create_worker", _create_worker)
