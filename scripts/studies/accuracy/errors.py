"""Prints the errors against fp64 of logits rounded to bf16, and of the fused head."""

import torch
from torch import Tensor

from scripts.accuracy.losses import (
    Loss,
    Ranking,
    fused_top,
    plain_log_probs,
    plain_logits,
    plain_top,
)

CLEAR_GAP = 1e-3
RANKINGS: dict[str, Ranking] = {"bf16 logits": plain_top, "fused": fused_top}


def with_gradients(loss: Loss, hidden: Tensor, weight: Tensor, *targets: object) -> list[Tensor]:
    """The values, dX and dW, for the same uneven upstream gradient every time."""
    leaves = [x.detach().requires_grad_() for x in (hidden, weight)]
    values = loss(*leaves, *targets)
    upstream = torch.rand(values.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    return [values.detach(), *torch.autograd.grad(values, leaves, upstream.to(values))]


def print_errors(name: str, results: list[Tensor], exact: list[Tensor]) -> None:
    pairs = list(zip(results[1:], exact[1:], strict=True))
    dx, dw = ((ours - theirs).norm() / theirs.norm() for ours, theirs in pairs)
    outliers = sum((~ours.double().isclose(theirs, 0.04, 0.02)).sum() for ours, theirs in pairs)
    worst = (results[0] - exact[0]).abs().max()
    print(
        f"  {name:12} worst value {worst:.1e}, dX {dx:.1e}, dW {dw:.1e}, "
        f"{outliers} elements beyond 0.02 + 4%"
    )


def compare(
    title: str, plain: Loss, fused: Loss, hidden: Tensor, weight: Tensor, *targets: Tensor
) -> None:
    print(f"{title}, {len(hidden)} tokens")
    exact = with_gradients(plain, hidden.double(), weight.double(), *targets)
    for name, loss in (("bf16 logits", plain), ("fused", fused)):
        print_errors(name, with_gradients(loss, hidden, weight, *targets), exact)


def compare_top_gradients(title: str, hidden: Tensor, weight: Tensor, k: int) -> None:
    """Against fp64 at the ids that each one chose, since near ties may fall either way."""
    print(f"{title}, {len(hidden)} tokens")
    for name, top in RANKINGS.items():
        ids = top(hidden, weight, k).ids
        exact = with_gradients(plain_log_probs, hidden.double(), weight.double(), ids)
        results = with_gradients(lambda x, w, top: top(x, w, k).log_probs, hidden, weight, top)
        print_errors(name, results, exact)


def clear_ranking(exact: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k ids, and which of their places are too far from both neighbours to swap."""
    ranked, ids = exact.topk(k + 1)
    gaps = -ranked.diff(prepend=torch.full_like(ranked[:, :1], torch.inf))
    return ids[:, :k], torch.minimum(gaps[:, :-1], gaps[:, 1:]) > CLEAR_GAP


def compare_rankings(hidden: Tensor, weight: Tensor, k: int) -> None:
    exact = plain_logits(hidden.double(), weight.double()).log_softmax(1)
    ids, clear = clear_ranking(exact, k)
    print(f"Top {k}: {clear.sum()} of {clear.numel()} places are {CLEAR_GAP} from both neighbours")
    for name, ranking in RANKINGS.items():
        top = ranking(hidden, weight, k)
        wrong = (top.ids != ids)[clear].sum()
        worst = (top.log_probs - exact.gather(1, top.ids)).abs().max()
        print(f"  {name:12} {wrong} of those hold another id, worst log-prob {worst:.1e}")
