"""The demo's text handling and its report."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts.examples import corpus
from scripts.examples.demo_report import comparison
from scripts.examples.step_log import Step

SCRIPTS = Path(corpus.__file__).parent
TEXT = "Ünïcode, naïve 日本語!\n\nthe cat and the dog\n\tand the end\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_line_ends_and_byte_order_mark_make_no_difference(tmp_path, encoding, line_end):
    path = tmp_path / "my text.txt"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert corpus.load_text(path) == TEXT


def test_without_room_for_words_the_tokens_are_the_bytes():
    assert bytes(corpus.tokenize(TEXT, 256)) == TEXT.encode()


def test_the_commonest_words_get_the_ids():
    assert corpus.tokenize("a dog cat cat dog cat", 258) == [ord("a"), 257, 256, 256, 257, 256]


def test_a_vocabulary_too_small_for_bytes_is_refused():
    with pytest.raises(ValueError, match="vocab_size must be at least 256, got 255"):
        corpus.tokenize(TEXT, 255)


def test_the_built_in_text_is_long_and_varied():
    tokens = corpus.tokenize(corpus.load_text(None), 128256)
    assert len(tokens) > 300_000
    assert len(set(tokens)) > 10_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        ("café ".encode("latin-1") * 500, "is not UTF-8"),
        (b"one two three", "is too short: it has 3 tokens"),
    ],
    ids=["missing", "empty", "blank", "utf-16", "latin-1", "short"],
)
def test_the_demo_says_what_is_wrong_with_a_file(tmp_path, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    command = [sys.executable, SCRIPTS / "demo.py", path, "--cpu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert str(path) in line
    assert message in line
    assert not (tmp_path / "demo-output").exists()


def test_the_report_compares_window_means_and_median_steps():
    stock = [Step(4.0, 0.5, 8 << 20)] * 20 + [Step(2.0, 0.5, 8 << 20)] * 20
    fused = [Step(3.8, 60.0, 6 << 20)] + [Step(3.8, 0.25, 2 << 20)] * 19
    fused += [Step(2.02, 0.25, 2 << 20)] * 20
    _, loss, speed, memory, _, gap = comparison(stock, fused, 100, on_gpu=True).splitlines()
    assert loss.split()[-3:] == ["2.0000", "2.0200", "1.010"]
    assert speed.split()[-3:] == ["200", "400", "2.000"]
    assert memory.split()[-3:] == ["8", "6", "0.750"]
    assert gap.endswith(" 5.0000%")
