"""One switch for each framework that drives Megatron. Importing this package imports none."""
