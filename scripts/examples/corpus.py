"""Text to train on, and its tokens. Nothing here is downloaded."""

import ast
import re
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

BUILT_IN_CREDIT = (
    "Python's language reference and standard-library docstrings "
    "(Python Software Foundation, PSF License)"
)
BYTE_TOKENS = 256

_PIECE = re.compile(r" ?\w{1,24}| ?[^\w\s]|\s+")
_NOT_PROSE = {"dist-packages", "encodings", "idlelib", "site-packages", "test", "tests"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class UnusableText(Exception):
    """The message names the file and what is wrong with it."""


def load_text(path: Path | None) -> str:
    """Return a UTF-8 file's text with plain line ends, or the built-in text for None."""
    if path is None:
        return _python_prose()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UnusableText(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UnusableText(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    if not text.strip():
        raise UnusableText(f"{path} is empty")
    return text


def tokenize(text: str, vocab_size: int) -> list[int]:
    """Give the commonest words, marks and spaces an id each, and spell the rest in bytes."""
    if vocab_size < BYTE_TOKENS:
        raise ValueError(f"vocab_size must be at least {BYTE_TOKENS}, got {vocab_size}")
    pieces = _PIECE.findall(text)
    commonest = Counter(pieces).most_common(vocab_size - BYTE_TOKENS)
    ids = {piece: [BYTE_TOKENS + rank] for rank, (piece, _) in enumerate(commonest)}
    return [token for piece in pieces for token in ids.get(piece) or piece.encode()]


def require_length(tokens: list[int], needed: int, path: Path | None) -> None:
    if len(tokens) < needed:
        raise UnusableText(
            f"{path or 'the built-in text'} is too short: it has {len(tokens)} tokens "
            f"(about one a word), and training needs {needed}"
        )


def _python_prose() -> str:
    passages = [*topics.values(), *_docstrings(Path(sysconfig.get_path("stdlib")))]
    # Rules and indentation would be most of what a model learns first.
    tidied = (" ".join(re.sub(r"[-=*+~]{4,}", " ", passage).split()) for passage in passages)
    return "\n".join(dict.fromkeys(tidied))


def _docstrings(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name not in _NOT_PROSE:
            yield from _docstrings(path)
        elif path.suffix == ".py" and path.is_file():
            with warnings.catch_warnings(action="ignore"):
                yield from _docstrings_under(ast.parse(path.read_bytes()))


def _docstrings_under(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        yield ast.get_docstring(node, clean=False) or ""
        for child in node.body:
            yield from _docstrings_under(child)
