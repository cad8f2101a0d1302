"""Trains a small GPT with each head, to see whether the FP8 backward changes what it learns."""
