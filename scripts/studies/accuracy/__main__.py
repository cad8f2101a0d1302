"""Errors against fp64 on a model's real hidden states, beside logits rounded to bf16 as in stock.

python -m scripts.accuracy --model smollm2   # needs transformers, and downloads the model
python -m scripts.accuracy --states F.pt     # reads the states from F.pt, or saves them there

Upstream gradients are uniform in ±0.5.
"""

import argparse

import torch
from torch import Tensor

from scripts.accuracy import losses
from scripts.accuracy.errors import compare, compare_rankings, compare_top_gradients
from scripts.accuracy.states import add_arguments, load_states

LISTED = 64


def confident_rows(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = losses.plain_logits(hidden.float(), weight.float())
    return (logits / temperature).softmax(1).amax(1) > 0.99


def report_labels(hidden: Tensor, weight: Tensor, labels: Tensor) -> None:
    compare("Cross-entropy", losses.plain_loss, losses.fused_loss, hidden, weight, labels)
    entropies = losses.plain_entropy, losses.fused_entropy
    compare(f"Entropy at temperature {losses.TEMPERATURE}", *entropies, hidden, weight, labels)
    rows = confident_rows(hidden, weight, losses.TEMPERATURE)
    title = "The same, where the top token has over 99%"
    compare(title, *entropies, hidden[rows], weight, labels[rows])


def report_lists(hidden: Tensor, weight: Tensor, where: str = "") -> None:
    """The teacher is the model itself, with noise on its logits."""
    logits = losses.plain_logits(hidden.float(), weight.float())
    noise = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
    teacher, ids = (logits + losses.TEACHER_NOISE * noise).log_softmax(1).topk(LISTED)
    title = f"Log-probs at a teacher's top {LISTED}{where}"
    compare(title, losses.plain_log_probs, losses.fused_log_probs, hidden, weight, ids)
    kls = losses.plain_truncated_kl, losses.fused_truncated_kl
    compare(f"Truncated forward KL at those ids{where}", *kls, hidden, weight, ids, teacher)
    compare_top_gradients(f"The model's own top {LISTED}{where}", hidden, weight, LISTED)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden, weight, labels = load_states(parser.parse_args(), device)

    report_labels(hidden, weight, labels)
    for k in (LISTED, 1024):
        compare_rankings(hidden, weight, k)
    report_lists(hidden, weight)
    rows = confident_rows(hidden, weight, temperature=1.0)
    report_lists(hidden[rows], weight, ", where the top token has over 99%")


if __name__ == "__main__":
    main()
