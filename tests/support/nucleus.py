"""A sampler's top-k and top-p cuts, made on whole logits."""

import math

import torch

from tests.support import reference


def allowed_ids(logits, top_k=None, top_p=1.0):
    """As samplers do it: drop the least likely ids while they hold no more than 1 - top_p."""
    rising, order = logits.detach().sort()
    if top_k is not None:
        rising[..., :-top_k] = -math.inf
    kept = rising.softmax(-1).cumsum(-1) > 1 - top_p
    return torch.empty_like(kept).scatter(-1, order, kept)


def log_prob(logits, actions, allowed):
    """An action outside the cut joins it."""
    with_actions = allowed.scatter(-1, actions.clamp(min=0)[..., None], True)
    return reference.log_prob(logits, actions, with_actions)


def temperatures(shape, device):
    """From so peaked that a nucleus has a few ids, to so flat that it has most of them."""
    return torch.logspace(-0.5, 1.5, math.prod(shape), device=device).view(shape)
