"""The file for ms-swift's --external_plugins. Checkpoints record its path, so it must not move."""

import sys

# `swift infer` and `swift deploy` load a checkpoint's plugins too, and may have no Megatron.
if "swift.megatron" in sys.modules:
    from megatron_xent.frameworks.swift._adapter import register

    register()
