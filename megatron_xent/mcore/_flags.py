"""The command-line flags, and how they reach the models that a script builds."""

import argparse
import functools
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

from megatron.core import ModelParallelConfig
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear

from megatron_xent.kernels.sizes import MIB
from megatron_xent.mcore._flush import provide_missing_buffers
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._override import assigned
from megatron_xent.mcore._patch import Models, head_of, language_models, patch_model
from megatron_xent.mcore._patched_head import PatchedHead
from megatron_xent.mcore._reporter import reporter_of
from megatron_xent.mcore._resume import omitted_flags, on_resume
from megatron_xent.mcore._seam import check_construction_seam, head_methods
from megatron_xent.mcore._stats import log_with_megatron
from megatron_xent.mcore._weight_gradient import construct_without_apex, needs_missing_apex

FLAG = "--fused-lm-head"
# The rest of each flag's name, the option that it sets, its type and its help.
_VALUE_FLAGS = (
    ("budget-mb", "memory_budget", int, "MiB that a call of the head may hold (default: 4096)."),
    ("softcap", "softcap", float, "Turn the output layer's logits z into X * tanh(z / X)."),
    ("label-smoothing", "label_smoothing", float, "Smooth the labels by X, in training only."),
    ("z-loss", "z_loss", float, "Add X * logsumexp(logits)**2 to the loss, in training only."),
)
_SWITCHES = {
    "mask-padding": "Give no probability to the rows that pad the tokenizer's vocabulary.",
    "no-skip": "Expect gradients for tokens whose loss_mask is 0. It changes only speed.",
    "strict": "Fail the first step if the head would stay stock.",
    "log-stats": "Log token accuracy, mean and largest logsumexp, and z-loss on its own.",
    "fp8-backward": "Permit FP8 in the head's two backward GEMMs, where that is faster.",
}

_parsed = argparse.Namespace(fused_lm_head=False)  # the latest arguments that held the flags
_patched_from: weakref.WeakKeyDictionary[PatchedHead, Any] = weakref.WeakKeyDictionary()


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
    for name, description in _SWITCHES.items():
        group.add_argument(f"{FLAG}-{name}", action="store_true", help=description)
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
        watch_checkpoints()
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
    if _value(arguments, "mask-padding"):
        from megatron.training import get_tokenizer

        options["vocab_size"] = get_tokenizer().vocab_size
    for name in ("strict", "fp8-backward"):
        if _value(arguments, name):
            options[name.replace("-", "_")] = True
    if logs_stats := bool(_value(arguments, "log-stats")):
        log_with_megatron()
    patch_model(model, skip_masked_tokens=not _value(arguments, "no-skip"), **options)
    for head in filter(None, map(head_of, language_models(model))):
        head.expects_labels = head.loss.announces = True
        reporter_of(head.model).announces_flush = True
        head.loss.logs_stats = logs_stats
        _patched_from[head] = arguments
    watch_checkpoints()
    return model


def watch_checkpoints() -> None:
    on_resume(_restore_flags)


def _restore_flags(saved: Any) -> None:
    from megatron.training import get_args

    # Megatron's own arguments go into the next checkpoint, so all ranks need them changed.
    omitted = omitted_flags(saved, get_args())
    if not omitted:
        return
    vars(get_args()).update(omitted)
    for head, arguments in list(_patched_from.items()):
        if head_of(model := head.model) is not head:  # patched again since
            continue
        for name, value in omitted.items():
            setattr(arguments, name, getattr(arguments, name, None) or value)
        patch_from_arguments(model, arguments)


def _value(arguments: Any, name: str) -> Any:
    return getattr(arguments, f"fused_lm_head_{name.replace('-', '_')}", None)


def _options_from(arguments: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    values = {name: option for name, option, *_ in _VALUE_FLAGS}
    for name in (*values, *_SWITCHES):
        value = _value(arguments, name)
        if value is None or value is False:
            continue
        if not arguments.fused_lm_head:
            raise ValueError(f"{FLAG}-{name} needs {FLAG}")
        if option := values.get(name):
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
        kind.__init__ = _with_buffers(_without_apex(kind.__init__))  # type: ignore[misc]
    ModelParallelConfig.__post_init__ = _deferring_without_apex(ModelParallelConfig.__post_init__)


def _with_buffers(construct: Callable) -> Callable:
    """A chunk in the middle of a pipeline sets up no embeddings, and so is never patched."""

    @functools.wraps(construct)
    def construct_model(model: Any, *args: Any, **kwargs: Any) -> None:
        construct(model, *args, **kwargs)
        if _parsed.fused_lm_head:
            provide_missing_buffers(model)

    return construct_model


def _deferring_without_apex(validate: Callable) -> Callable:
    """Only stock's drain needs `gradient_accumulation_fusion`, and with it Apex."""

    @functools.wraps(validate)
    def validate_config(config: Any) -> None:
        if not (_parsed.fused_lm_head and config.defer_embedding_wgrad_compute):
            return validate(config)
        with assigned(config, "gradient_accumulation_fusion", True):
            return validate(config)

    return validate_config


def _without_apex(construct: Callable) -> Callable:
    """Let a model build its output layer, which would otherwise refuse for want of Apex."""

    @functools.wraps(construct)
    def construct_model(model: Any, *args: Any, **kwargs: Any) -> None:
        config = args[0] if args else kwargs.get("config")
        if not (_parsed.fused_lm_head and config and needs_missing_apex(config)):
            return construct(model, *args, **kwargs)
        stock = ColumnParallelLinear.__init__

        @functools.wraps(stock)
        def construct_layer(layer: Any, *args: Any, **kwargs: Any) -> None:
            is_output = args[1:2] == (getattr(model, "vocab_size", None),)
            if is_output and "skip_weight_param_allocation" in kwargs:
                return construct_without_apex(stock, layer, *args, **kwargs)
            return stock(layer, *args, **kwargs)

        with mock.patch.object(ColumnParallelLinear, "__init__", construct_layer):
            return construct(model, *args, **kwargs)

    return construct_model
