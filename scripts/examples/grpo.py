"""GRPO on a small Megatron GPT, with log-probs and entropy from the fused head.

    python -m scripts.examples.grpo
    torchrun --standalone --nproc-per-node 2 -m scripts.examples.grpo    # tensor-parallel

The prompt is one token. The reward is the share of the answer's tokens that leave the same
remainder as the prompt when divided by four, so a random policy earns about 0.25.
"""

import torch
from torch import Tensor

import megatron_xent as mx
from megatron_xent.mcore import model_logits, patch_model
from scripts.examples.small_gpt import DEVICE, build_gpt, gpt_inputs, print_once, tensor_parallel

VOCAB_SIZE, PROMPTS, GROUP_SIZE, ANSWER_LENGTH = 128, 8, 16, 6
TEMPERATURE, TOP_K = 0.8, 32
STEPS, UPDATES_PER_STEP, CLIP, ENTROPY_BONUS = 20, 2, 0.2, 0.01


@torch.no_grad()
def sample(model: torch.nn.Module, tokens: Tensor) -> tuple[Tensor, mx.Support]:
    """Stand in for an inference engine: extend `tokens`, and say which ids each draw was among."""
    candidates = []
    for _ in range(ANSWER_LENGTH):
        top = model(*gpt_inputs(tokens), runtime_gather_output=True)[:, -1].topk(TOP_K)
        choice = torch.multinomial((top.values / TEMPERATURE).softmax(-1), 1)
        tokens = torch.cat([tokens, top.indices.gather(1, choice)], dim=1)
        candidates.append(top.indices)
    ids = torch.stack(candidates).flatten()  # sequence first, like Megatron's hidden states
    return tokens, mx.Support(ids, offsets=torch.arange(0, len(ids) + 1, TOP_K, device=DEVICE))


def score(model: torch.nn.Module, tokens: Tensor, support: mx.Support) -> mx.TokenStats:
    """Each answer token's log-prob under the sampler's own distribution, as [sequence, batch]."""
    logits = model_logits(model, *gpt_inputs(tokens[:, :-1]), temperature=TEMPERATURE)
    return mx.token_stats(logits, tokens[:, 1:].T, entropy=True, support=support)


def main() -> None:
    model = build_gpt(layers=2, hidden_size=64, vocab_size=VOCAB_SIZE)
    patch_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    prompts = torch.arange(PROMPTS, device=DEVICE).repeat_interleave(GROUP_SIZE)[:, None]

    for step in range(1, STEPS + 1):
        tokens, support = sample(model, prompts)
        rewards = (tokens[:, 1:] % 4 == prompts % 4).float().mean(1).view(PROMPTS, GROUP_SIZE)
        spread, mean = torch.std_mean(rewards, dim=1, keepdim=True)
        advantages = ((rewards - mean) / (spread + 1e-6)).flatten()
        with torch.no_grad():
            old = score(model, tokens, support)

        for _ in range(UPDATES_PER_STEP):
            new = score(model, tokens, support)
            ratio = (new.log_prob - old.log_prob).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (-gain - ENTROPY_BONUS * new.entropy).mean().backward()
            optimizer.step()
        print_once(
            f"step {step:2}   reward {rewards.mean():.3f}   entropy {old.entropy.mean():.3f}"
        )


if __name__ == "__main__":
    with tensor_parallel():
        main()
