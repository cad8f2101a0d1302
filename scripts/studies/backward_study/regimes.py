"""The kinds of training that the study compares heads in, and each one's defaults."""

from typing import Literal, NamedTuple


class Recipe(NamedTuple):
    steps: int = 1000
    batch: int = 32  # sequences, or GRPO's prompts
    length: int = 512
    width: int = 512
    layers: int = 4
    vocab_size: int = 49152
    rate: float = 1e-3  # at its peak
    epsilon: float = 1e-8  # Adam's
    validation: int = 2048  # at most so many sequences


MODEL_SIZES = ("length", "width", "layers", "vocab_size")


class Regime(NamedTuple):
    title: str
    task: Literal["pretrain", "finetune", "distil", "grpo"]
    recipe: Recipe
    seeds: int
    heads: tuple[str, ...] = ("exact", "sampled", "fp8")
    is_tied: bool = False
    top_k: int | None = None


_SHORT = Recipe(steps=250, batch=16, rate=3e-4, validation=256)
_NO_FP8 = ("exact", "sampled")
REGIMES = {
    "pretrain": Regime("Pretraining", "pretrain", Recipe(), 4, (*_NO_FP8, "fp8", "stock")),
    "tied": Regime("Pretraining, tied", "pretrain", Recipe(), 2, _NO_FP8, is_tied=True),
    "long": Regime("Long pretraining", "pretrain", Recipe(steps=6104), 1, _NO_FP8),
    "finetune": Regime("Fine-tuning", "finetune", _SHORT, 3),
    "distil": Regime("Dense teacher", "distil", _SHORT, 3, _NO_FP8),
    "top-k": Regime("Top-32 teacher", "distil", _SHORT, 3, _NO_FP8, top_k=32),
    "grpo": Regime("GRPO", "grpo", Recipe(steps=100, batch=64, rate=1e-4), 5),
}
