"""The command-line flags, and how they reach the models that a script builds."""

import argparse
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from megatron.core import ModelParallelConfig
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear

from megatron_xent.kernels.sizes import MIB
from megatron_xent.mcore._deferred_dw import provide_missing_buffers
from megatron_xent.mcore._head import HEAD
from megatron_xent.mcore._main_grad import construct_without_apex
from megatron_xent.mcore._obstacles import MEGATRON
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patch import Models, fusable_models, language_models, patch_model
from megatron_xent.mcore._training.resume import omitted_flags
from megatron_xent.mcore._training.stats import log_with_megatron
from megatron_xent.patching import assigned, wrap_once

FLAG = "--fused-lm-head"
# The rest of each flag's name, the option that it sets, its type and its help.
_VALUE_FLAGS = (
    ("budget-mb", "memory_budget", int, "MiB that a call of the head may hold (default: 4096)."),
    ("softcap", "softcap", float, "Turn the output layer's logits z into X * tanh(z / X)."),
    ("label-smoothing", "label_smoothing", float, "Smooth the labels by X, in training only."),
    ("z-loss", "z_loss", float, "Add X * logsumexp(logits)**2 to the loss, in training only."),
    ("backward-samples", "backward_samples", int, "Sample X logits a token for backward. Try 128."),
)
_SWITCHES = {
    "mask-padding": "Give no probability to the rows that pad the tokenizer's vocabulary.",
    "no-skip": "Expect gradients for tokens whose loss_mask is 0. It changes only speed.",
    "strict": "Fail the first step if the head would stay stock.",
    "log-stats": "Log token accuracy, mean and largest logsumexp, and z-loss on its own.",
    "fp8-backward": "Permit FP8 in the head's two backward GEMMs, where that is faster.",
}

_parsed = argparse.Namespace(fused_lm_head=False)  # the latest arguments that held the flags
# For each model, the head that the flags gave it, and their arguments.
_patched_from: weakref.WeakKeyDictionary[Any, tuple] = weakref.WeakKeyDictionary()
_BUILDING: ContextVar[Any] = ContextVar("megatron_xent_building", default=None)  # a model
_SET_UP = "setup_embeddings_and_output_layer"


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
    options["skip_masked_tokens"] = not _value(arguments, "no-skip")
    for chunk in language_models(patch_model(model, announce=True, **options)):
        if (head := vars(chunk).get(HEAD)) is not None:
            head.logs_stats, _patched_from[chunk] = logs_stats, (weakref.ref(head), arguments)
    watch_checkpoints()
    return model


def watch_checkpoints() -> None:
    """A program that has not imported Megatron's `load_checkpoint` cannot resume with it."""
    if checkpointing := sys.modules.get("megatron.training.checkpointing"):
        wrap_once(checkpointing, "check_checkpoint_args", _restore_flags)  # skipped in fine-tuning


def _restore_flags(stock: Callable, checkpoint_args: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import get_args

    result = stock(checkpoint_args, *args, **kwargs)
    # Megatron's own arguments go into the next checkpoint, so all ranks need them changed.
    omitted = omitted_flags(checkpoint_args, get_args())
    vars(get_args()).update(omitted)
    for model, (head, arguments) in list(_patched_from.items()) if omitted else ():
        if head() is not None and head() is vars(model).get(HEAD):  # not patched again since
            for name, value in omitted.items():
                setattr(arguments, name, getattr(arguments, name, None) or value)
            patch_from_arguments(model, arguments)
    return result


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
    if "backward_samples" in options and _value(arguments, "fp8-backward"):
        raise ValueError(f"{FLAG}-backward-samples can't be used with {FLAG}-fp8-backward")
    if arguments.fused_lm_head and getattr(arguments, "use_legacy_models", False):
        raise ValueError(f"{FLAG} needs megatron.core's models, not --use-legacy-models")
    return options


def check_constructors() -> None:
    """Refuse a release whose models would be built without our hearing of it."""
    stock = MEGATRON.require(f"{LanguageModule.__module__}:LanguageModule.{_SET_UP}")
    for kind in fusable_models():
        if getattr(kind, _SET_UP) is not stock:
            MEGATRON.refuse(f"{kind.__name__} to inherit LanguageModule.{_SET_UP}")
        if not issubclass(kind.__base__ or object, fusable_models()):
            MEGATRON.require(f"{kind.__module__}:{kind.__name__}.__init__", uses=[_SET_UP])


def _patch_models_when_built() -> None:
    check_constructors()
    wrap_once(LanguageModule, _SET_UP, _set_up_and_patch)
    for kind in fusable_models():
        wrap_once(kind, "__init__", _construct_model)
    wrap_once(ColumnParallelLinear, "__init__", _construct_layer)
    wrap_once(ModelParallelConfig, "__post_init__", _validate_config)


def _set_up_and_patch(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    patch_from_arguments(model, _parsed)


def _construct_model(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> None:
    token = _BUILDING.set(model if _parsed.fused_lm_head else None)
    try:
        stock(model, *args, **kwargs)
    finally:
        _BUILDING.reset(token)
    if _parsed.fused_lm_head:  # a chunk in the middle of a pipeline sets up no embeddings
        provide_missing_buffers(model)


def _construct_layer(stock: Callable, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Let a model build its output layer, which would otherwise refuse for want of Apex."""
    is_output = args[1:2] == (getattr(_BUILDING.get(), "vocab_size", None),)
    if is_output and "skip_weight_param_allocation" in kwargs:
        return construct_without_apex(stock, layer, *args, **kwargs)
    return stock(layer, *args, **kwargs)


def _validate_config(stock: Callable, config: Any) -> None:
    """Only stock's drain needs `gradient_accumulation_fusion`, and with it Apex."""
    if not (_parsed.fused_lm_head and config.defer_embedding_wgrad_compute):
        return stock(config)
    with assigned(config, "gradient_accumulation_fusion", True):
        return stock(config)
