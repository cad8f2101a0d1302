"""The docs' tables of times, which are made from the benchmark's results."""

import pytest

from scripts.benchmark import pages
from scripts.benchmark.inputs import SHAPES
from scripts.benchmark.records import json_line


@pytest.mark.parametrize("page", pages.PAGES)
def test_a_page_shows_the_results_in_the_repository(page):
    text = (pages.ROOT / page).read_text("utf-8")
    assert "<!-- results: " in text
    fresh = pages.with_tables(text, pages.Results(pages.ROOT / "docs" / "results"))
    assert text == fresh, "run python -m scripts.benchmark.pages"


def results_at_a(folder, *ratios):
    known = {"case": "cross_entropy", "shape": SHAPES["A"], "peak_mib": 7}
    records = [known | {"name": name, "ratio": it, "milliseconds": 10 * it} for name, it in ratios]
    records.append(known | {"name": "Liger", "left_out": "not installed"})
    (folder / "results.jsonl").write_text("".join(map(json_line, records)))
    return pages.Results(folder)


def test_a_stale_table_is_replaced_by_the_latest_records(tmp_path):
    results = results_at_a(tmp_path, ("default budget", 2.0), ("default budget", 1.004))
    page = "Before\n<!-- results: cross_entropy -->\nstale\n<!-- end -->\nAfter"
    *_, last_row, _, _, after = pages.with_tables(page, results).splitlines()
    assert last_row == "| **Ours** | 1.00 / 7 |  |  |  |  |" and after == "After"


def test_a_table_without_a_figure_is_left_out(tmp_path):
    assert pages.losses(results_at_a(tmp_path, ("default budget", 1.0))) == ""
