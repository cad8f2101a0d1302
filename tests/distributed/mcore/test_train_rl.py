"""The passes of Megatron's `train_rl.py`. Name a checkout to test its real `megatron.rl`:

scripts/test.sh --in megatron /path/to/Megatron-LM
"""

import contextlib
import sys
import types

import pytest
import torch

from tests.support.custom_heads import cap, in_layer, set_on_config, wrap_layer
from tests.support.megatron_models import (
    LENGTH,
    MTP,
    MUP,
    PIPELINED,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    Setup,
    case,
    make_batch,
    needs_mup,
    needs_ranks,
    needs_release,
    token_weights,
    without,
)
from tests.support.megatron_rl import rl_utils
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers

from megatron_xent.patching import unwrapped

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.fixture(autouse=True)
def script(megatron, monkeypatch):
    """Like `train_rl.py`, it has imported `get_logprobs` by name before any model is built."""
    module, utilities = types.ModuleType("train_rl"), rl_utils()
    module.get_logprobs = utilities.get_logprobs = unwrapped(utilities.get_logprobs)
    monkeypatch.setitem(sys.modules, "train_rl", module)
    monkeypatch.setattr(
        utilities, "get_nvtx_range", lambda: lambda *_, **__: contextlib.nullcontext()
    )
    monkeypatch.setattr(utilities, "get_args", lambda: module.args)
    return module


class Policy(Trainer):
    """One packed sequence a micro-batch, which all context-parallel ranks get whole."""

    def __init__(self, setup, options):
        super().__init__(setup.but(packed=True), options)
        sys.modules["train_rl"].args = types.SimpleNamespace(fp16=False, bf16=self.config.bf16)

    def _wrap(self, chunk, wrapper):
        model = super()._wrap(chunk, wrapper)
        if self.setup.dtype == torch.float32:  # only a 16-bit model takes this argument
            model.register_forward_pre_hook(
                lambda _, args, named: (args, without(named, "fp32_output")), with_kwargs=True
            )
        return model

    def _batches(self, step):
        for index in range(self.microbatches):
            yield make_batch(index * RANKS + parallel_state.get_data_parallel_rank(), LENGTH, 1)

    def _forward_step(self, batches, model):
        batch, packing = next(batches), self._packing()
        # The old policy's and the reference's passes are the module's own.
        owner = sys.modules["train_rl"] if model.training else rl_utils()
        arguments = batch["input_ids"], batch["position_ids"]
        output = owner.get_logprobs(
            model, *arguments, no_grad=not model.training, packed_seq_params=packing
        )

        def loss_func(log_probs):
            assert (log_probs.dtype, log_probs.shape) == (self.setup.dtype, (1, LENGTH - 1))
            loss = (log_probs.float() * token_weights(log_probs)).sum()
            return loss, batch["loss_mask"].sum().int(), log_probs.detach().float()

        return output, loss_func

    def all_passes(self):
        self.step(evaluate=True)
        return self.step()


@pytest.mark.parametrize(
    "setup",
    [
        case("tp", SHARDED),
        case("sp-tied", SEQUENCE_PARALLEL.but(tied=True)),
        case("dp", Setup()),
        case("pp", PIPELINED, needs_ranks),
        case("mup", SHARDED.but(config=MUP), needs_mup),
        case("mtp", SEQUENCE_PARALLEL.but(config=MTP), needs_release(0, 21)),
        case("hybrid", SEQUENCE_PARALLEL.but(kind="hybrid"), needs_release(0, 18)),
        case("dp-capped", Setup(prepare=in_layer(cap))),
    ],
)
def test_every_pass_is_stock_s_and_gathers_nothing(setup, monkeypatch):
    stock = Policy(setup, None).all_passes()
    monkeypatch.setattr(layers, "gather_from_tensor_model_parallel_region", None)
    run = Policy(setup, {"strict": True}).all_passes()
    assert_fused(run, stock)
    assert_same_training(run, stock)


@needs_ranks
def test_context_parallelism():
    if not hasattr(rl_utils(), "_scatter_for_context_parallel"):
        pytest.skip("needs a checkout whose trainer has context parallelism")
    stock, run = (Policy(Setup(cp=RANKS), it).all_passes() for it in (None, {"strict": True}))
    assert_fused(run, stock)
    assert_same_training(run, stock)


def test_in_bf16_the_on_policy_ratio_is_1():
    run = Policy(SEQUENCE_PARALLEL.but(dtype=torch.bfloat16), {"strict": True}).all_passes()
    old, new = run.losses
    assert all(map(torch.equal, old, new))


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (set_on_config("batch_invariant_mode", True), "batch_invariant_mode"),
        (SHARDED.but(prepare=wrap_layer), "gathered" if RANKS > 1 else "Adapter.forward"),
    ],
    ids=["invariant", "adapter"],
)
def test_a_pass_without_gradients_is_never_silently_stock(setup, cause):
    stock, run = (Policy(setup, options).step(evaluate=True) for options in (None, {}))
    assert_stock_because(run, cause)
    assert_same_training(run, stock)
    with pytest.raises(RuntimeError, match=f"would stay stock.*{cause}"):
        Policy(setup, {"strict": True}).step(evaluate=True)


def test_a_head_that_goes_stock_at_its_product_scores_its_shards(monkeypatch):
    stock = Policy(SHARDED, None).all_passes()
    monkeypatch.setattr("megatron_xent.mcore._product.machine_obstacle", lambda _: "an old GPU")
    run = Policy(SHARDED, {}).all_passes()
    assert_stock_because(run, "an old GPU")
    assert_same_training(run, stock)
