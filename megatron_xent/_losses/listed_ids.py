"""Checks the ids that a call lists for each token: `log_probs_at`, or a teacher's top k."""

from functools import partial

import torch
from torch import Tensor

from megatron_xent._inputs.arguments import FLOATS, INTEGERS, check_tensor
from megatron_xent._inputs.checks import Rule
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.head import Head
from megatron_xent._targets import TopK
from megatron_xent.kernels.divergences import LOG_OF_ZERO
from megatron_xent.kernels.listed import Fault, TopKRows

_PADDING = f"padding has id -1, or a log-prob of {LOG_OF_ZERO:g} or less"
_NO_REPEATS = f"must not be repeated with different log-probs, or as a filler ({_PADDING})"


def read_ids(head: Head, tokens: Tokens, given: Tensor) -> tuple[Tensor, Tokens]:
    """[N, K] ids, and the tokens with NaN results for those that list a bad one."""
    vocab_size = head.shard.vocab_size
    with torch.cuda.device_of(given):
        ids, labels, faults = head.kernels.read_ids(given, tokens.labels, vocab_size)
    demand = f"must be in [0, {vocab_size}), or -1 as padding"
    rule = Rule("log_probs_at", demand, given, partial(faults.where, 0))
    tokens.checks.add_flagged([rule], faults.flags)
    return ids, tokens._replace(labels=labels)


def read_top_k(head: Head, tokens: Tokens, teacher: TopK) -> TopKRows:
    """Drop fillers and second copies, and flag what is contradictory in `tokens.checks`."""
    vocab_size, device = head.shard.vocab_size, tokens.labels.device
    ids, log_probs = teacher.ids, teacher.log_probs
    check_tensor("teacher.ids", ids, INTEGERS, shape=(*tokens.shape, ids.shape[-1]), device=device)
    check_tensor("teacher.log_probs", log_probs, FLOATS, shape=ids.shape, device=device)
    if log_probs.requires_grad:
        log_probs = log_probs.detach()
    with torch.cuda.device_of(ids):
        rows, faults = head.kernels.read_top_k(ids, log_probs, tokens.labels, vocab_size)
    demands = {
        Fault.NOT_A_LOG: ("teacher.log_probs", "must be log-probabilities, at most 0", log_probs),
        Fault.OUT_OF_RANGE: ("teacher.ids", f"must be in [0, {vocab_size}) ({_PADDING})", ids),
        Fault.CONTRADICTS: ("teacher.ids", _NO_REPEATS, ids),
    }
    rules = [Rule(*demand, partial(faults.where, fault)) for fault, demand in demands.items()]
    tokens.checks.add_flagged(rules, faults.flags)
    return rows
