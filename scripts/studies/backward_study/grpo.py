"""GRPO on a task with a checkable answer: say the prompt's tokens backwards."""

import copy
import functools

import torch
from torch import Tensor

import megatron_xent as mx
from scripts.backward_study.heads import Head
from scripts.backward_study.model import Gpt
from scripts.backward_study.regimes import Recipe
from scripts.backward_study.training import Objective, adamw, update

WORDS = 4  # in a prompt, and in its answer
POOL = 1024  # ids that prompts are made of: more than a sampled backward could keep exact
SEPARATOR = 0
GROUP = 8  # answers to each prompt
ENTROPY_BONUS = 0.01
START_REWARD = 0.1
WARM_UP_RATE, WARM_UP_RAMP, WARM_UP_LIMIT = 5e-4, 20, 3000


class Grpo:
    """One on-policy update for each batch. Prompts are drawn anew, so the reward is held out."""

    def __init__(self, pretrained: Gpt, recipe: Recipe, seed: int) -> None:
        start, steps = warmed_up(pretrained, recipe.batch * GROUP)
        self.model, self.batch = copy.deepcopy(start), recipe.batch
        self.facts = {"warm_up_steps": steps}
        self.random = torch.Generator(start.head.device).manual_seed(seed + 1)
        self.rewards: list[Tensor] = []

    def objective(self, step: int) -> Objective:
        prompts, right = draw_problems(self.model, self.batch, self.random)
        prompts, right = prompts.repeat_interleave(GROUP, 0), right.repeat_interleave(GROUP, 0)
        answers = generate(self.model, prompts, self.random)
        rewards = (answers == right).all(1).float().view(-1, GROUP)
        self.rewards.append(rewards.mean())
        spread, mean = torch.std_mean(rewards, 1, keepdim=True)
        advantages = ((rewards - mean) / (spread + 1e-6)).view(-1, 1)
        hidden, weight = answer_states(self.model, prompts, answers)

        def loss(head: Head) -> Tensor:
            stats = mx.token_stats(head.logits(hidden, weight), answers, entropy=True)
            self.entropy = stats.entropy.detach().mean()
            return -(advantages * stats.log_prob + ENTROPY_BONUS * stats.entropy).mean()

        return Objective(hidden, loss)

    def evaluate(self) -> dict[str, Tensor]:
        """The mean reward since the last evaluation, and the last batch's entropy."""
        rewards, self.rewards = self.rewards, []
        return {"reward": torch.stack(rewards).mean(), "entropy": self.entropy}


@functools.cache
def warmed_up(pretrained: Gpt, batch: int) -> tuple[Gpt, int]:
    """Teach a copy the right answers, with the exact head, until it would earn START_REWARD."""
    model = copy.deepcopy(pretrained)
    optimizer = adamw(model, Recipe().epsilon)
    random = torch.Generator(model.head.device).manual_seed(0)
    for step in range(WARM_UP_LIMIT):
        prompts, right = draw_problems(model, batch, random)
        states = answer_states(model, prompts, right)
        losses = mx.linear_cross_entropy(*states, right, reduction="none")
        if (-losses.sum(1)).exp().mean() >= START_REWARD:
            return model, step
        losses.mean().backward()
        update(model, optimizer, WARM_UP_RATE * min((step + 1) / WARM_UP_RAMP, 1))
    raise RuntimeError(f"{WARM_UP_LIMIT} supervised steps gave no reward of {START_REWARD}")


def draw_problems(model: Gpt, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Prompts, and their right answers."""
    vocab_size = len(model.head)
    pool = min(POOL, vocab_size // 16)
    words = pool + torch.randint(pool, (count, WORDS), generator=random, device=random.device)
    return torch.nn.functional.pad(words, (0, 1), value=SEPARATOR), words.flip(1)


@torch.no_grad()
def generate(model: Gpt, prompts: Tensor, random: torch.Generator) -> Tensor:
    """Sample answers from the whole vocabulary, at a temperature of 1."""
    ids = prompts
    for _ in range(WORDS):
        hidden, weight = model(ids)
        probabilities = (hidden[:, -1] @ weight.T).softmax(1, dtype=torch.float32)
        ids = torch.cat([ids, probabilities.multinomial(1, generator=random)], 1)
    return ids[:, -WORDS:].contiguous()


def answer_states(model: Gpt, prompts: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """X at the places that predict the answers, and W."""
    hidden, weight = model(torch.cat([prompts, answers[:, :-1]], 1))
    return hidden[:, -WORDS:].contiguous(), weight
