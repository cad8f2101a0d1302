"""What a call is given, and the checks of it: logits, tokens, shard and `main_grad`."""
