"""The docs' samples run, and their links lead somewhere. Megatron's samples run under torchrun."""

import re

import pytest

from tests.support.doc_samples import DOCUMENTS, fenced_blocks, run_sample, samples


@pytest.mark.parametrize("text", samples(with_megatron=False))
def test_a_sample_trains_its_weight(text):
    gradient = run_sample(text)["weight"].grad
    assert gradient.isfinite().all() and gradient.any()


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
