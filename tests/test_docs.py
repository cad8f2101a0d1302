"""The docs' samples run, and their links lead somewhere. Megatron's samples run under torchrun."""

import re

import pytest
import torch

from tests.support import reference
from tests.support.doc_samples import DOCUMENTS, REPOSITORY, fenced_blocks, run_sample, samples
from tests.support.reference import assert_gradients, assert_values, make_problem, uneven


@pytest.mark.parametrize("text", samples(with_megatron=False))
def test_a_sample_trains_its_weight(text):
    gradient = run_sample(text)["weight"].grad
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("offset", [0, -100])
def test_the_method_that_opens_the_design_matches_fp64(offset):
    (_, text), *_ = fenced_blocks(REPOSITORY / "docs" / "design.md")
    problem = make_problem((64,), 48, 900, torch.bfloat16, "cpu")
    problem.shift_logits(offset)
    exact = problem.exact()
    losses = run_sample(text)["Head"].apply(*problem.inputs, problem.labels)
    expected = reference.cross_entropy(exact.logits(), problem.labels)
    torch.autograd.backward([losses, expected], [uneven(losses), uneven(losses).double()])
    assert_values(losses, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs)


def anchors(document):
    headings = re.findall(r"^#+ (.*)", document.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_no_sample_escapes_and_no_link_is_dead(document):
    assert all(language for language, _ in fenced_blocks(document))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", document.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = document.parent / path if path else document
        assert target.exists() and (not anchor or anchor in anchors(target)), link
