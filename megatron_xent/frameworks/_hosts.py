"""The frameworks, and the versions of them that the switches were tried with."""

from megatron_xent.patching import Host

BRIDGE = Host("Megatron-Bridge", "0.6.2 and 0.8.0")
MODELOPT = Host("nvidia-modelopt", "0.49.0")
SWIFT = Host("ms-swift", "4.6.0, on mcore-bridge 1.6.5 and 1.8.0")
VERL = Host("verl", "0.9.1")
SLIME = Host("slime", "0.3.1, at commit 624b824a89")
MILES = Host("miles", "0.1.0, at commit 31f1ca961a")
