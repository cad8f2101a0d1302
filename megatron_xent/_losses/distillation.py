"""Distillation from a teacher, with or without the label loss."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_xent._call.arguments import FLOATS, check_choice, check_number, check_tensor
from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.head import Head, make_head, shard_of
from megatron_xent._call.logits import LOGITS, DenseLogits, Logits, check_logits
from megatron_xent._call.tokens import REDUCTIONS, make_tokens, make_unlabelled_tokens
from megatron_xent._engine.run import evaluate
from megatron_xent._engine.stream import Forecast, first_result
from megatron_xent._losses.operator import ABSENT, DETACHED, DIFFERENTIABLE, call_traced
from megatron_xent._losses.top_k import top_k_losses
from megatron_xent._targets import Probabilities, TopK
from megatron_xent._terms.divergence import DivergenceTerm, plan_divergence
from megatron_xent.kernels.blocks import Kind
from megatron_xent.kernels.divergences import Objective

_KINDS = {kind.name.lower(): kind for kind in Kind}


@dataclass(frozen=True, eq=False)
class DistillationLoss:
    """`loss`, and its two parts detached for logs. `label_loss` is None without labels."""

    loss: Tensor
    divergence: Tensor
    label_loss: Tensor | None


def distillation_loss(
    student: Logits,
    teacher: Logits | Probabilities | TopK,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    labels: Tensor | None = None,
    label_weight: float = 0.0,
    ignore_index: int = -100,
    loss_mask: Tensor | None = None,
    reduction: str = "mean",
) -> DistillationLoss:
    """(1 - label_weight) * divergence + label_weight * cross-entropy with `labels`.

    There is no hidden temperature ** 2 factor, and the teacher gets no gradient.

    Args:
        kind: "cross_entropy", "forward_kl" (teacher || student), "reverse_kl" or "jsd".
        beta: The teacher's share of the mixture m in "jsd", which is
            beta * KL(teacher || m) + (1 - beta) * KL(student || m).
        labels: A token whose label is `ignore_index` is left out of both parts.
        loss_mask, reduction: As in `cross_entropy`.
    """
    if torch.compiler.is_dynamo_compiling():
        arguments = dict(
            student=student,
            teacher=teacher,
            kind=kind,
            beta=beta,
            labels=labels,
            label_weight=label_weight,
            ignore_index=ignore_index,
            loss_mask=loss_mask,
            reduction=reduction,
        )
        kinds = DIFFERENTIABLE + DETACHED + (ABSENT if labels is None else DETACHED)
        return DistillationLoss(*call_traced("distillation_loss", kinds, arguments))
    check_logits("student", student)
    check_choice("kind", kind, _KINDS)
    check_choice("reduction", reduction, REDUCTIONS)
    check_number("beta", beta, 0, 1, strict=kind == "jsd")
    check_number("label_weight", label_weight, 0, 1)
    if label_weight and labels is None:
        raise ValueError(f"label_weight={label_weight} needs labels, got labels=None")
    checks = ValueChecks(shard_of(student))
    head = make_head(student, checks)
    if labels is None:
        tokens = make_unlabelled_tokens(head, loss_mask)
    else:
        tokens = make_tokens(head, checks, labels, ignore_index, loss_mask)

    objective = Objective(_KINDS[kind], float(beta), float(label_weight))
    upstream = tokens.upstream(reduction)
    if isinstance(teacher, TopK):
        results = top_k_losses(head, teacher, tokens, checks, objective, upstream)
    else:
        theirs = _teacher_head(head, teacher, checks)
        term = DivergenceTerm(plan_divergence(head, theirs), theirs, tokens.labels, objective)
        forecast = Forecast(first_result, upstream)
        results = evaluate(head, tokens, checks, [term], forecast)[0]  # type: ignore[assignment]
    loss, divergence, label_loss = results
    return DistillationLoss(
        tokens.reduce(loss, reduction),
        tokens.reduce(divergence.detach(), reduction),
        None if labels is None else tokens.reduce(label_loss.detach(), reduction),
    )


@torch.no_grad()
def _teacher_head(student: Head, teacher: object, checks: ValueChecks) -> Head:
    ours = student.shard
    if isinstance(teacher, Probabilities):
        values = teacher.values
        # Without sharding, padding is each model's own affair.
        fits = ours.ranks == 1 and values.shape[-1] >= ours.vocab_size
        shape = (*student.shape, values.shape[-1] if fits else ours.width)
        check_tensor("teacher.values", values, FLOATS, shape=shape)
        dense = DenseLogits(values, vocab_size=ours.vocab_size, group=ours.group)
        head = replace(make_head(dense, checks), are_probabilities=True)
    elif isinstance(teacher, LOGITS):
        head = make_head(teacher, checks)
    else:
        raise TypeError(
            "teacher must be LinearLogits, DenseLogits, Probabilities or TopK, "
            f"got {type(teacher).__name__}"
        )
    _check_matches(student, head)
    source, weight, bias = (None if x is None else x.detach() for x in head.inputs)
    assert source is not None
    head = replace(head, source=source, weight=weight, bias=bias)
    # Gathered once, since every streamed chunk takes its rows from the whole.
    return replace(head, source=head.start_gather()(), sequence_parallel=False)


def _check_matches(student: Head, teacher: Head) -> None:
    ours, theirs = student.shard, teacher.shard
    if (members := _members(teacher)) != _members(student):
        raise ValueError(
            f"the teacher's group has ranks {members}, but the student's group {_members(student)}"
        )
    if theirs.vocab_size != ours.vocab_size:
        raise ValueError(
            f"the teacher's vocab_size is {theirs.vocab_size}, but the student's is "
            f"{ours.vocab_size}: if they differ only in padding, give both the real vocab_size"
        )
    if ours.ranks > 1 and theirs.width != ours.width:
        raise ValueError(
            f"the teacher has {theirs.width} vocabulary rows a rank, but the student has "
            f"{ours.width}: under tensor parallelism both must be padded alike"
        )
    if teacher.shape != student.shape:
        raise ValueError(
            f"the teacher's tokens have shape {teacher.shape}, but the student's {student.shape}"
        )
    check_tensor("teacher", teacher.source, FLOATS, device=student.source.device)
    if teacher.backend is not student.backend:
        raise TypeError(
            f"the teacher has dtype {teacher.source.dtype} and the student {student.source.dtype}: "
            "on a GPU, both or neither must be float64"
        )


def _members(head: Head) -> list[int] | None:
    group = head.shard.group
    if group is None or head.shard.ranks == 1:
        return None
    return torch.distributed.get_process_group_ranks(group)
