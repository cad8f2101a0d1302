"""The fused head in Megatron's training scripts: flags, resuming and logged statistics."""
