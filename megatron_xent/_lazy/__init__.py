"""`LazyLogits`: a tensor that stands for `LinearLogits` in code that is written for real logits."""
