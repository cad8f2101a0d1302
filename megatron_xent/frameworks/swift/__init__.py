"""The fused head in ms-swift's `megatron pt`, `sft` and `rlhf`:

    megatron sft ... --external_plugins "$(python -m megatron_xent.frameworks.swift)"

In Python, pass `external_plugins=[PLUGIN]`. MEGATRON_XENT_BUDGET_MB, _STRICT, _BACKWARD_SAMPLES
and _FP8_BACKWARD set the head's options.
"""

from pathlib import Path

__all__ = ["PLUGIN"]

# swift puts a plugin's folder first on sys.path, which spawned workers inherit. So the plugin has
# a folder to itself, where no name can hide a package.
PLUGIN = str(Path(__file__).absolute().parents[1] / "_swift_plugin" / "megatron_xent_swift.py")

if __name__ != "megatron_xent.frameworks.swift":
    raise ImportError(f"{__file__} is not the plugin. Pass --external_plugins {PLUGIN}")
