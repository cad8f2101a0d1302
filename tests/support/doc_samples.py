"""The documents, and the Python samples in them."""

import re
from pathlib import Path

import pytest
import torch

REPOSITORY = Path(__file__).parents[2]
DOCUMENTS = [REPOSITORY / it for it in ("README.md", "CHANGELOG.md", "patches/README.md")]
DOCUMENTS += sorted(REPOSITORY.glob("docs/*.md"))
RECIPES = REPOSITORY / "docs" / "recipes.md"  # functions, which tests/recipes calls
FRAMEWORKS = REPOSITORY / "docs" / "frameworks.md"  # each needs its framework's environment


def fenced_blocks(document):
    """(language, text) of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", document.read_text("utf-8"), re.M | re.S)


def samples(with_megatron):
    return [
        pytest.param(text, id=f"{document.stem}-{index}")
        for document in DOCUMENTS
        if document not in (RECIPES, FRAMEWORKS)
        for index, (language, text) in enumerate(fenced_blocks(document))
        if language == "python" and ("megatron_xent.mcore" in text) == with_megatron
    ]


def run_sample(text, **given):
    """The names that the sample has set."""
    names = dict(given)
    exec(text, names)
    made = {name: value for name, value in names.items() if value is not given.get(name)}
    assert all(x.isfinite().all() for x in made.values() if type(x) is torch.Tensor)
    return made


def recipe(name):
    """The function of that name, from a run of its block alone."""
    (text,) = (text for _, text in fenced_blocks(RECIPES) if f"def {name}(" in text)
    return run_sample(text)[name]
