"""A pretrained model on disk, which the later regimes start from."""

from pathlib import Path
from typing import NamedTuple

import torch

from scripts.backward_study.model import Gpt
from scripts.backward_study.regimes import MODEL_SIZES, Recipe


class Checkpoint(NamedTuple):
    model: Gpt
    sizes: dict[str, int]


def save(model: Gpt, recipe: Recipe, path: Path) -> None:
    sizes = {name: getattr(recipe, name) for name in MODEL_SIZES}
    partial = path.with_name(f"{path.name}.partial")  # another process may be waiting for it
    torch.save({"sizes": sizes, "weights": model.state_dict()}, partial)
    partial.replace(path)


def load(path: Path, device: torch.device) -> Checkpoint:
    """The head is untied from here on, however it was trained."""
    saved = torch.load(path, map_location=device)
    with device:
        model = Gpt(Recipe(**saved["sizes"]))
    model.load_state_dict(saved["weights"])
    return Checkpoint(model, saved["sizes"])
