"""What lets Megatron and verl run without a GPU, or without Transformer Engine."""
