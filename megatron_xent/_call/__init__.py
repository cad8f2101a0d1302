"""What a call is given and decides up front: logits, tokens, shard, plan and checks."""
