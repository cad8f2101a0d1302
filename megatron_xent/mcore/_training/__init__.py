"""The fused head in Megatron's trainers: flags, resuming, statistics, RL and distillation."""
