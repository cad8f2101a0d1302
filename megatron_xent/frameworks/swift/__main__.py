"""Prints the path to give to --external_plugins."""

from megatron_xent.frameworks.swift import PLUGIN

print(PLUGIN)
