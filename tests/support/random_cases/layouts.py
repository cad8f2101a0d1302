"""Puts a tensor's values into memory with random strides and a random offset."""

import math

import torch


def relaid(values, dtype, device, rng):
    """The gaps hold NaN or a large number, so that reading one spoils the answer."""
    style = rng.choice(["plain", "plain", "aligned rows", "any", "any", "any"])
    order, strides, size = list(range(values.dim())), [0] * values.dim(), 1
    if style == "any" and rng.random() < 0.5:
        rng.shuffle(order)
    stored = values
    for dim in reversed(order):
        if style != "plain" and _repeats_along(values, dim):
            stored = stored.narrow(dim, 0, 1)
            continue
        strides[dim] = size * (rng.choice([1, 1, 1, 2]) if style == "any" else 1)
        size = strides[dim] * max(values.shape[dim], 1)
        if style == "any":
            size += rng.choice([0, 0, 1, 3, 8])
        elif style == "aligned rows" and dim == order[-1]:
            size += 16 - size % 16
    offset = {"plain": 0, "aligned rows": 16, "any": rng.choice([0, 1, 3, 8])}[style]
    memory = torch.full((offset + size,), _junk(dtype), dtype=torch.float64)
    memory.as_strided(stored.shape, strides, offset).copy_(stored)
    return memory.to(dtype).to(device).as_strided(values.shape, strides, offset)


def _repeats_along(values, dim):
    return values.shape[dim] > 1 and bool((values == values.narrow(dim, 0, 1)).all())


def _junk(dtype):
    if dtype.is_floating_point:
        return math.nan
    return 1 if dtype == torch.bool else min(torch.iinfo(dtype).max - 1, 2**40)
