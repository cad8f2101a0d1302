"""Run an unmodified Megatron script with the fused head's flags added to its own.

    torchrun ... -m megatron_xent pretrain_gpt.py <its arguments> --fused-lm-head

`-m megatron_xent SCRIPT --help` lists the flags. Without any, the script runs as it would alone.

    python -m megatron_xent --check [--tokens N] [--hidden H] [--vocab V]
"""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from megatron_xent._self_check import run_check
from megatron_xent._self_check.speed import DEFAULT

_COMMAND = "python -m megatron_xent"
_FLAG = "--fused-lm-head"


class _FlagInjector:
    """Adds the flags to whichever parser meets them.

    Waiting for that moment lets the script set up its paths and environment before anything
    imports Megatron.
    """

    def __init__(self) -> None:
        self.parsed = False
        parse = argparse.ArgumentParser.parse_known_args

        def parse_with_flags(
            parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None
        ) -> Any:
            words = sys.argv[1:] if args is None else list(args)
            if _has_flag(words) or {"-h", "--help"} & set(words):
                self.parsed = True
                if _FLAG not in parser._option_string_actions:
                    from megatron_xent.mcore import add_arguments

                    return add_arguments(parser).parse_known_args(words, namespace)
            elif "megatron.training.checkpointing" in sys.modules:
                from megatron_xent.mcore._training.flags import watch_checkpoints

                watch_checkpoints()  # to warn of a softcap that this run would lose
            return parse(parser, words, namespace)

        argparse.ArgumentParser.parse_known_args = parse_with_flags  # type: ignore[assignment]


def _has_flag(words: Sequence[str]) -> bool:
    return any(str(word).startswith(_FLAG) for word in words)


def _run_script(script: str, arguments: list[str]) -> None:
    # As `python script.py` has it: the script's folder in place of the working directory.
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    sys.argv = [script, *arguments]
    injector = _FlagInjector()
    runpy.run_path(script, run_name="__main__")
    if _has_flag(arguments) and not injector.parsed:
        sys.exit(
            f"error: {_FLAG} had no effect, since {script} does not use argparse. "
            "Call megatron_xent.mcore.patch_model on its model instead."
        )


def _size(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be a whole number in [1, 2^31), got {text!r}")
    return int(text)


def _shape_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"{_COMMAND} --check", add_help=False, allow_abbrev=False)
    add = partial(
        parser.add_argument_group("the shape that --check times").add_argument, type=_size
    )
    add("--tokens", metavar="N", help=f"default: {DEFAULT.tokens}, or fewer if memory is short")
    add("--hidden", metavar="H", dest="hidden_size", help=f"default: {DEFAULT.hidden_size}")
    add("--vocab", metavar="V", help=f"vocabulary rows on one GPU; default: {DEFAULT.vocab}")
    return parser


def main() -> None:
    shape_parser = _shape_parser()
    parser = argparse.ArgumentParser(
        prog=_COMMAND,
        parents=[shape_parser],
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("script", nargs="?", help="a training script, such as pretrain_gpt.py")
    job.add_argument(
        "--check",
        action="store_true",
        help="compare the fused layer with the unsharded one on this hardware, over all ranks; "
        "then time it on one GPU, beside the floor and stock Megatron",
    )
    # Everything after the script's name is the script's own.
    words, sizes = sys.argv[1:], {}
    if words and words[0].startswith("-") and not _has_flag(words[:1]):
        shape, words = shape_parser.parse_known_args(words)
        sizes = {name: size for name, size in vars(shape).items() if size is not None}
    own, rest = words[:1], words[1:]
    if _has_flag(own):
        parser.error(f"{own[0]} goes after the script's name")
    chosen = parser.parse_args(own)
    if chosen.check:
        if rest:
            parser.error(f"but for a shape, --check takes no other arguments, got {' '.join(rest)}")
        sys.exit(run_check(**sizes))
    if sizes:
        parser.error("--tokens, --hidden and --vocab go with --check")
    if not os.path.isfile(chosen.script):
        parser.error(f"no such script: {chosen.script}")
    _run_script(chosen.script, rest)


if __name__ == "__main__":
    main()
