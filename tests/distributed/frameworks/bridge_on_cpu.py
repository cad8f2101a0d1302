"""Lets Megatron-Bridge's trainer run without what its other model families need, and where there
is no GPU with Transformer Engine, on the CPU."""

import builtins
import contextlib
import functools
import importlib
import types
from unittest import mock

import torch

from scripts.shims import cpu_megatron
from tests.support.megatron_models import WITH_TE

# Bridge imports these for every model that it knows. Megatron must go on finding them absent.
ABSENT = (
    *("diffusers.", "torchvision.", "fla.", "datasets.", "hydra."),
    *("megatron.energon.", "webdataset.", "nvidia_resiliency_ext.", "torch.utils.tensorboard."),
    *(() if WITH_TE else ("transformer_engine.",)),
)


class Absent(types.ModuleType):
    """A package whose every class is an empty one."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if name[0].isupper() else Absent(name))
        return getattr(self, name)


@contextlib.contextmanager
def importing_absent_packages():
    from megatron.core.extensions import transformer_engine as megatrons_te

    real = builtins.__import__
    # Megatron's placeholders for Transformer Engine's layers can't be subclassed.
    layers = Absent(megatrons_te.__name__)
    for name, value in vars(megatrons_te).items():
        if not name.startswith("TE"):
            setattr(layers, name, value)

    def load(name, globals=None, locals=None, fromlist=(), level=0):
        if not level and (globals or {}).get("__name__", "").startswith("megatron.bridge"):
            if f"{name}.".startswith(ABSENT):
                return Absent(name)
            if name == layers.__name__ and fromlist and not WITH_TE:
                return layers
        return real(name, globals, locals, fromlist, level)

    with mock.patch.object(builtins, "__import__", load):
        yield


def with_one_device(function):
    return mock.patch.object(torch.cuda, "device_count", lambda: 1)(function)


@functools.cache
def install():
    if WITH_TE:
        torch.compiler.set_stance("force_eager")  # or Megatron compiles anew for each shape
    else:
        cpu_megatron.install()
    with importing_absent_packages():
        for name in ("training.distill", "training.finetune", "data.megatron_mimo", "peft.lora"):
            importlib.import_module(f"megatron.bridge.{name}")
    _adapt_data()
    if not WITH_TE:
        _adapt_set_up()
        _do_without_transformer_engine()


def _adapt_data():
    from megatron.bridge.training import initialize
    from megatron.core.tokenizers.text.text_tokenizer import MegatronTokenizerText

    initialize.compile_helpers = lambda: None  # the wheel has them built, and has no Makefile
    # The SFT dataset asks for these, which NullTokenizer lacks.
    MegatronTokenizerText.space_sensitive, MegatronTokenizerText.eos_id = False, 0


def _adapt_set_up():
    from megatron.bridge.training import initialize, setup
    from megatron.core.models.common.embeddings import rotary_pos_embedding

    setup.initialize_megatron = functools.partial(setup.initialize_megatron, allow_no_cuda=True)
    initialize._set_random_seed = with_one_device(initialize._set_random_seed)
    setup.set_jit_fusion_options = lambda *args: None
    initialize._bind_cuda_context_on_autograd_worker = lambda: None
    # From 0.21 on it names a device by `current_device()`, which is no index here.
    rotary_pos_embedding.torch = types.SimpleNamespace(
        **{**vars(torch), "device": lambda *args: torch.device("cpu")}
    )


def _do_without_transformer_engine():
    from megatron.bridge.peft import utils
    from megatron.core.models.gpt import gpt_layer_specs

    for name, value in vars(utils).items():
        if name.startswith("TE") and isinstance(value, mock.Mock | None):
            setattr(utils, name, type(name, (), {}))
    utils.TECL = utils.TERL = ()
    mtp_spec = gpt_layer_specs.get_gpt_mtp_block_spec
    gpt_layer_specs.get_gpt_mtp_block_spec = lambda *args, **kwargs: mtp_spec(
        *args, **{**kwargs, "use_transformer_engine": False}
    )
