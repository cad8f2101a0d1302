"""How far a sampler or scorer with 16-bit logits is from the trainer, on the same hidden states.

python -m scripts.accuracy.rounding --model smollm2   # needs transformers, and downloads the model
python -m scripts.accuracy.rounding --states F.pt     # reads the states from F.pt, or saves them

Ratios are those of actions drawn from the sampler at temperature 1. For DPO margins, the text is
cut into responses, and every two of them are a pair. Both are taken before any training, so a
ratio should be 1 and a margin 0.
"""

import argparse

import torch
from torch import Tensor

import megatron_xent as mx
from scripts.accuracy.states import add_arguments, load_states

RESPONSE = 512  # tokens


def report(
    title: str, trainer: mx.LinearLogits | mx.DenseLogits, other: Tensor, text: Tensor
) -> None:
    """`other` holds the logits of the sampler or scorer."""
    log_probs = other.float().log_softmax(1)
    generator = torch.Generator(other.device).manual_seed(0)
    ids = torch.cat([log_probs.exp().multinomial(1, generator=generator), text[:, None]], 1)
    ours = mx.token_stats(trainer, None, log_probs_at=ids).log_probs_at
    assert ours is not None
    of_actions, of_text = (ours - log_probs.gather(1, ids)).double().unbind(1)
    off = of_actions.expm1().abs()
    rewards = of_text.view(-1, RESPONSE).sum(1)
    print(
        f"{title:34} ratio off 1 by {off.mean():.1e} on average and {off.max():.1e} at most; "
        f"largest DPO margin {rewards.max() - rewards.min():.1e} nats"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden, weight, text = load_states(parser.parse_args(argv), device)

    fused = mx.LinearLogits(hidden, weight)
    in_fp32, in_bf16 = hidden.float() @ weight.float().T, hidden @ weight.T
    report("bf16 logits", fused, in_bf16, text)
    report("fp16 logits", fused, in_fp32.half(), text)
    report("fp32 logits", fused, in_fp32, text)
    rounded = mx.DenseLogits(mx.LazyLogits(fused).materialize())
    report("bf16 logits, in the trainer too", rounded, in_bf16, text)


if __name__ == "__main__":
    main()
