"""The command-line flags, and how they reach the models that a script builds."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule

from megatron_xent._plan import MIB
from megatron_xent.mcore._announce import announce
from megatron_xent.mcore._layer import FusedOutputLayer, needs_missing_apex
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._override import assigned
from megatron_xent.mcore._patch import Models, head_of, language_models, patch_model
from megatron_xent.mcore._seam import check_construction_seam, head_methods

FLAG = "--fused-lm-head"
# The rest of each flag's name, the option that it sets, its type and its help.
_VALUE_FLAGS = (
    ("budget-mb", "memory_budget", int, "MiB that a call of the head may hold (default: 4096)."),
    ("softcap", "softcap", float, "Turn the final logits z into X * tanh(z / X)."),
    ("label-smoothing", "label_smoothing", float, "Smooth the labels by X, in training only."),
    ("z-loss", "z_loss", float, "Add X * logsumexp(logits)**2 to the loss, in training only."),
)
_MASK_FLAG, _NO_SKIP_FLAG = "mask-padding", "no-skip"

_parsed = argparse.Namespace(fused_lm_head=False)  # the latest arguments that held the flags


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--fused-lm-head` and its options, and return the parser.

    Nothing else is needed: once the parser has seen the flag, each Megatron language model is
    patched as it is built. Pass this function as Megatron's `extra_args_provider`.
    """
    if FLAG in parser._option_string_actions:
        return parser
    group = parser.add_argument_group("fused LM head (megatron_xent)")
    group.add_argument(
        FLAG, action="store_true", help="Compute the LM loss without forming the logits."
    )
    for name, _, kind, description in _VALUE_FLAGS:
        group.add_argument(f"{FLAG}-{name}", type=kind, metavar="X", help=description)
    group.add_argument(
        f"{FLAG}-{_MASK_FLAG}",
        action="store_true",
        help="Give no probability to the rows that pad the tokenizer's vocabulary.",
    )
    group.add_argument(
        f"{FLAG}-{_NO_SKIP_FLAG}",
        action="store_true",
        help="Compute the losses of tokens whose loss_mask is 0, which otherwise read 0.",
    )
    parse = parser.parse_known_args

    def parse_and_apply(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
        global _parsed
        arguments, rest = parse(*args, **kwargs)
        try:
            _options_from(arguments)
        except ValueError as error:
            parser.error(str(error))
        if arguments.fused_lm_head:
            _patch_models_when_built()
        _parsed = arguments
        return arguments, rest

    vars(parser)["parse_known_args"] = parse_and_apply
    return parser


def patch_from_arguments(model: Models, arguments: Any) -> Models:
    """Do to an existing model what the flags ask for, and return it.

    `arguments` has an attribute for each flag, as parsed arguments and a patched Megatron's
    configuration do. Without `fused_lm_head` nothing changes.
    """
    options = _options_from(arguments)
    if not arguments.fused_lm_head:
        return model
    if _value(arguments, _MASK_FLAG):
        from megatron.training import get_tokenizer

        options["vocab_size"] = get_tokenizer().vocab_size
    patch_model(model, skip_masked_tokens=not _value(arguments, _NO_SKIP_FLAG), **options)
    for head in filter(None, map(head_of, language_models(model))):
        head.expects_labels = True
        # Of rank 0's interleaved chunks, only one has the embedding.
        if head.model.pre_process and (not dist.is_initialized() or dist.get_rank() == 0):
            head.on_first_call = announce
    return model


def _value(arguments: Any, name: str) -> Any:
    return getattr(arguments, f"fused_lm_head_{name.replace('-', '_')}", None)


def _options_from(arguments: Any) -> dict[str, Any]:
    options = {}
    for name, option, *_ in (*_VALUE_FLAGS, (_MASK_FLAG, None), (_NO_SKIP_FLAG, None)):
        value = _value(arguments, name)
        if value is None or value is False:
            continue
        if not arguments.fused_lm_head:
            raise ValueError(f"{FLAG}-{name} needs {FLAG}")
        if option is not None:
            options[option] = value * MIB if option == "memory_budget" else value
            try:
                HeadOptions(**options)
            except ValueError as error:
                raise ValueError(f"{FLAG}-{name} {value}: {error}") from None
    if arguments.fused_lm_head and getattr(arguments, "use_legacy_models", False):
        raise ValueError(f"{FLAG} needs megatron.core's models, not --use-legacy-models")
    return options


@functools.cache
def _patch_models_when_built() -> None:
    check_construction_seam()
    set_up = LanguageModule.setup_embeddings_and_output_layer

    @functools.wraps(set_up)
    def set_up_and_patch(model: Any, *args: Any, **kwargs: Any) -> None:
        set_up(model, *args, **kwargs)
        patch_from_arguments(model, _parsed)

    LanguageModule.setup_embeddings_and_output_layer = set_up_and_patch
    for kind in head_methods():
        kind.__init__ = _without_apex(kind.__init__)  # type: ignore[misc]


def _without_apex(construct: Callable) -> Callable:
    """Have a model build our layer where the stock one would refuse for want of Apex."""

    @functools.wraps(construct)
    def construct_model(model: Any, *args: Any, **kwargs: Any) -> None:
        config = args[0] if args else kwargs.get("config")
        if not (_parsed.fused_lm_head and config and needs_missing_apex(config)):
            return construct(model, *args, **kwargs)
        # Only the output layer is looked up under this name; the others come from specs.
        with assigned(tensor_parallel, "ColumnParallelLinear", FusedOutputLayer):
            return construct(model, *args, **kwargs)

    return construct_model
