"""Trains a small GPT with each head, to see whether a faster backward changes what it learns."""
