"""A text's tokens, and their split into training batches and validation sequences."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from scripts.accuracy.states import MODELS
from scripts.backward_study.regimes import Recipe
from scripts.examples.corpus import load_text

RARE = 30  # an id is rare if a whole run has it as a label fewer times than this
HELD_OUT = 20  # one sequence in so many
BLOCK_LINES, BLOCKS_AT_ONCE = 200, 2000


class Split(NamedTuple):
    batches: Tensor  # [steps, batch, length + 1]
    validation: Tensor  # [sequences, length + 1]
    is_rare: Tensor  # for each of validation's labels
    epochs: float


def load_tokens(text: Path | None, cache: Path | None, tokenizer: Path | None) -> Tensor:
    if cache and cache.exists():
        return torch.load(cache)
    lines = [" ".join(line.split()) + "\n" for line in load_text(text).splitlines() if line.strip()]
    blocks = ["".join(lines[at : at + BLOCK_LINES]) for at in range(0, len(lines), BLOCK_LINES)]
    from tokenizers import Tokenizer

    if tokenizer:
        encoder = Tokenizer.from_file(str(tokenizer))
    else:
        encoder = Tokenizer.from_pretrained(MODELS["smollm2"])
    tokens = torch.cat(
        [
            torch.tensor(encoded.ids, dtype=torch.int32)
            for at in range(0, len(blocks), BLOCKS_AT_ONCE)
            for encoded in encoder.encode_batch(blocks[at : at + BLOCKS_AT_ONCE])
        ]
    )
    if cache:
        torch.save(tokens, cache)
    return tokens


def split(tokens: Tensor, recipe: Recipe) -> Split:
    """Shuffle with torch's global seed. No seed trains on a sequence that is held out."""
    sequences = tokens.unfold(0, recipe.length + 1, recipe.length)
    is_held_out = torch.arange(len(sequences), device=tokens.device) % HELD_OUT == 0
    training, held_out = sequences[~is_held_out], sequences[is_held_out]
    validation = held_out[:: -(-len(held_out) // recipe.validation)].long()
    needed = recipe.steps * recipe.batch
    order = torch.cat([torch.randperm(len(training)) for _ in range(0, needed, len(training))])
    batches = training[order[:needed]].unflatten(0, (recipe.steps, recipe.batch)).long()
    seen = batches[..., 1:].flatten().bincount(minlength=recipe.vocab_size)
    return Split(batches, validation, seen[validation[:, 1:]] < RARE, needed / len(training))
