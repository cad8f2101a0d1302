"""The verl that its switch was tried with."""

from megatron_xent.frameworks._hooks import Framework

VERL = Framework("verl", "0.9.1")
