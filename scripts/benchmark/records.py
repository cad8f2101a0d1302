"""The benchmark's results as it writes them, and tables of them in Markdown."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]
OURS = "default budget"  # the contender that stands for this package in tables and plots


def json_line(record: Record) -> str:
    short = {key: float(f"{it:.5g}") if type(it) is float else it for key, it in record.items()}
    return json.dumps(short, separators=(",", ":")) + "\n"


def read_records(paths: Iterable[Path]) -> list[Record]:
    lines = (line for path in paths for line in path.read_text().splitlines())
    return [json.loads(line) for line in lines if line.strip()]


def markdown(titles: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> str:
    """The first `words` columns are aligned left, and the figures right."""
    rule = ["---"] * words + ["---:"] * (len(titles) - words)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))
