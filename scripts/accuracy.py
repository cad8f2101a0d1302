"""Errors against fp64 on GPT-2's real hidden states, beside logits rounded to bf16 as in stock.

python -m scripts.accuracy                 # needs transformers, and downloads GPT-2
python -m scripts.accuracy --states F.pt   # reads the states from F.pt, or saves them there
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

import megatron_xent as mx

TEMPERATURE = 0.6
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def gpt2_states() -> dict[str, Tensor]:
    from transformers import AutoModel, AutoTokenizer

    name = "openai-community/gpt2"
    text = " ".join(topics["specialnames"].split()[:3000])
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :2049]
    model = AutoModel.from_pretrained(name)
    with torch.no_grad():
        hidden = model(ids[:-1].view(2, -1)).last_hidden_state.flatten(0, 1)
        return {
            "hidden": hidden.bfloat16(),
            "weight": model.wte.weight.bfloat16(),
            "labels": ids[1:],
        }


def plain_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(plain_logits(hidden, weight), labels, reduction="none")


def plain_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    log_probs = (plain_logits(hidden, weight) / TEMPERATURE).log_softmax(1)
    return -(log_probs.exp() * log_probs).sum(1)


def fused_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return mx.linear_cross_entropy(hidden, weight, labels, reduction="none")


def fused_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = mx.LinearLogits(hidden, weight, temperature=TEMPERATURE)
    return mx.token_stats(logits, labels, entropy=True).entropy


def compare(
    title: str, plain: Loss, fused: Loss, hidden: Tensor, weight: Tensor, labels: Tensor
) -> None:
    generator = torch.Generator().manual_seed(0)
    upstream = torch.rand(len(labels), generator=generator).to(hidden.device) - 0.5

    def run(loss: Loss, dtype: torch.dtype) -> list[Tensor]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in (hidden, weight)]
        values = loss(*leaves, labels)
        return [values.detach(), *torch.autograd.grad((values * upstream).sum(), leaves)]

    print(f"{title}, {len(labels)} tokens")
    exact_values, *exact = run(plain, torch.float64)
    for name, loss in (("bf16 logits", plain), ("fused", fused)):
        values, *gradients = run(loss, torch.bfloat16)
        pairs = list(zip(gradients, exact, strict=True))
        dx, dw = ((ours - theirs).norm() / theirs.norm() for ours, theirs in pairs)
        outliers = sum((~ours.double().isclose(theirs, 0.04, 0.02)).sum() for ours, theirs in pairs)
        worst = (values - exact_values).abs().max()
        print(
            f"  {name:12} worst value {worst:.1e}, dX {dx:.1e}, dW {dw:.1e}, "
            f"{outliers} elements beyond 0.02 + 4%"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--states", type=Path)
    path = parser.parse_args().states
    if path and not path.exists():
        torch.save(gpt2_states(), path)
    states = torch.load(path) if path else gpt2_states()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden, weight, labels = (states[key].to(device) for key in ("hidden", "weight", "labels"))
    compare("Cross-entropy", plain_loss, fused_loss, hidden, weight, labels)
    compare(
        f"Entropy at temperature {TEMPERATURE}",
        plain_entropy,
        fused_entropy,
        hidden,
        weight,
        labels,
    )
    top = (plain_logits(hidden.float(), weight.float()) / TEMPERATURE).softmax(1).amax(1)
    rows = top > 0.99
    compare(
        "The same, where the top token has over 99%",
        plain_entropy,
        fused_entropy,
        hidden[rows],
        weight,
        labels[rows],
    )


if __name__ == "__main__":
    main()
