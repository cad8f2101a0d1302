"""Hands this package's variables from the shell that launches verl to its Ray workers.

A cluster that was started earlier has an environment of its own, and `main_ppo`'s launcher never
imports `external_lib`. So this is an entry point in `verl.plugins`, which `import verl` loads.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from megatron_xent.frameworks._environment import variables_set
from megatron_xent.frameworks._hosts import VERL
from megatron_xent.patching import wrap_once


def _init(stock: Callable, *args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
    """`ray.init`. A value in the user's own runtime environment wins over the shell's."""
    given = runtime_env or getattr(kwargs.get("job_config"), "runtime_env", None) or {}
    # Ray refuses a variable that `ray job submit` has set too, even to the same value.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    submitted = (job.get("runtime_env") or {}).get("env_vars") or {}
    ours = {name: text for name, text in variables_set().items() if name not in submitted}
    if ours:
        runtime_env = {**given, "env_vars": ours | (given.get("env_vars") or {})}
    return stock(*args, runtime_env=runtime_env, **kwargs)


if variables_set():
    wrap_once(VERL.require("ray"), "init", _init)
