"""Random calls of the functional API, each a pure function of a seed and a number of ranks.

`draw` chooses a case, `inputs` gives it values, `fused` runs it in odd `layouts`, and `exact`
compares that with fp64.
"""
