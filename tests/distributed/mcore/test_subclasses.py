"""Code between the product and the loss: scalars, casts and one tanh fuse; the rest is right."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import megatron_xent as mx
from tests.support.custom_heads import (
    Halve,
    cap,
    extend,
    hook_layer,
    in_forward,
    in_layer,
    in_loss_method,
    take_address,
)
from tests.support.megatron_layers import unsharded_losses
from tests.support.megatron_models import (
    MTP,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    build_model,
    make_batch,
    needs_ranks,
    token_weights,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_close_in_norm,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    check_parity,
    watch,
)
from tests.support.policy_losses import policy_loss_fused, policy_loss_stock

# isort: split
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    gather_from_tensor_model_parallel_region,
)

from megatron_xent.mcore import model_logits, patch_model, unpatch_model

pytestmark = pytest.mark.usefixtures("megatron")


def in_model_method(change):
    """As mcore-bridge does."""

    class Mixin(torch.nn.Module):
        def _project(self, hidden):
            is_tied = self.share_embeddings_and_output_weights
            weight = self.shared_embedding_or_output_weight() if is_tied else None
            return change(self.output_layer(hidden, weight=weight)[0])

        def _postprocess(self, hidden_states, labels, loss_mask=None, **_):
            logits = self._project(hidden_states)
            if labels is None:
                return logits.transpose(0, 1).contiguous()
            return self.compute_language_model_loss(labels, logits)

    return lambda chunk: extend(chunk, Mixin)


PLACES = [in_layer, in_model_method, in_forward, in_loss_method]


def cap_in_place(logits):
    logits = logits.clone()  # stock's product returns a view, which autograd lets nobody change
    logits /= 3
    logits.tanh_()
    return logits * 3


def scale_through_a_view(logits):
    logits = logits.clone()
    logits.transpose(0, 1).mul_(0.5)
    logits *= 1.5
    return logits


def scale_a_copy(logits):
    logits.transpose(1, 0).contiguous().mul_(5)
    logits.clone().div_(5)
    return logits


FUSED = {
    "passed-on": lambda z: z,
    "operators": lambda z: (z * 0.25 / 2).tanh() * 7,
    "functions": lambda z: torch.mul(4, torch.tanh(torch.div(z, 2))),
    "keywords": lambda z: torch.multiply(input=torch.tanh(input=z.divide(other=3)), other=2.5),
    "methods": lambda z: z.true_divide(5).mul(2).tanh().multiply(3),
    "modules": lambda z: 3 * torch.nn.Tanh()(torch.nn.Identity()(z)),
    "functional": lambda z: 2 * F.tanh(z),
    "in-place": cap_in_place,
    "view": scale_through_a_view,
    "copy": scale_a_copy,
    "casts": lambda z: cap(z.double()).to(z.device, torch.float64).type_as(z).float().to(z.dtype),
}


class StraightThrough(torch.autograd.Function):
    """Its forward alone would fuse, but its backward is not the derivative."""

    @staticmethod
    def forward(ctx, logits):
        return cap(logits)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class DampGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, in_place):
        if in_place:
            ctx.mark_dirty(logits)
            logits.mul_(0.5)
        return logits

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 4, None


def write_then_function(logits):
    logits = logits.clone()
    logits[..., ::2] *= 0.5
    return Halve.apply(logits)


def write_without_grad(logits):
    logits = logits.clone()
    with torch.no_grad():
        logits.mul_(0.5)
    return logits


def write_after_deriving(logits):
    logits = logits.clone()
    derived = logits * 0.5
    logits.clamp_(max=1)
    return derived + logits


def hook_gradient(logits):
    logits.register_hook(lambda gradient: gradient / 2)
    return logits * 1


STOCK = {
    "tensor-factor": lambda z: z * torch.tensor(0.5),
    "tensor-divisor": lambda z: z / torch.tensor(2.0),
    "two-tanhs": lambda z: cap(cap(z)),
    "negative": lambda z: z / -2,
    "zero-then-shift": lambda z: z * 0 + z,
    "reciprocal": lambda z: torch.div(1, z.square() + 1),
    "floor": lambda z: z + torch.div(z, 2, rounding_mode="floor").detach(),
    "square": lambda z: z * z / 8,
    "integer-cast": lambda z: z + z.long(),
    "tiny-factor": lambda z: z * 1e-35 * 1e35,
    "straight-through": StraightThrough.apply,
    "identity-function": lambda z: DampGradient.apply(z, False) * 1,
    "in-place-function": lambda z: DampGradient.apply(z.clone(), True),
    "write-then-function": write_then_function,
    "write-without-grad": write_without_grad,
    "write-after-deriving": write_after_deriving,
    "gradient-hook": hook_gradient,
    "address": take_address,
}
if hasattr(torch.jit, "trace"):  # gone from torch 2.16
    STOCK["traced"] = torch.jit.trace(cap, torch.ones(1))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", FUSED.values(), ids=FUSED)
def test_scalars_casts_and_one_tanh_are_fused(change, place):
    check_parity(SEQUENCE_PARALLEL.but(prepare=place(change)))


@pytest.mark.parametrize(
    "setup",
    [
        SEQUENCE_PARALLEL.but(tied=True, config=MTP),
        SHARDED.but(dtype=torch.bfloat16),
        SHARDED.but(kind="mamba"),
    ],
    ids=["tied-mtp", "bf16", "mamba"],
)
def test_gemmas_cap_is_fused_in_any_model(setup):
    check_parity(setup.but(prepare=in_layer(lambda logits: cap(logits.float()))))


@pytest.mark.parametrize("change", STOCK.values(), ids=STOCK)
def test_anything_else_is_right_on_the_stock_path(change):
    setup = SEQUENCE_PARALLEL.but(tied=True, prepare=in_layer(change))
    stock, run = (Trainer(setup, options).train() for options in (None, {}))
    assert_stock_because(run, "Mixin.forward")
    assert_same_training(run, stock)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("change", [cap, lambda z: z.clamp(min=0)], ids=["cap", "clamp"])
def test_a_layer_may_compile_what_it_does(change, fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(change, backend="aot_eager", fullgraph=fullgraph)
    setup = SEQUENCE_PARALLEL.but(prepare=in_layer(torch.compiler.set_stance("default")(compiled)))
    run = Trainer(setup, {}).train()
    assert all("Mixin.forward" in text for text in run.warnings)
    assert_same_training(run, Trainer(setup.but(prepare=in_layer(change)), None).train())


def test_compiling_a_subclass_keeps_its_decoder_compiled_and_its_head_fused():
    class Passing(torch.nn.Module):
        def forward(self, **arguments):
            return super().forward(**arguments)

    model, batch, traced = build_model(), make_batch(), []
    extend(model, Passing)
    model.decoder.forward = lambda hidden_states, **_: hidden_states.tanh()

    def backend(graph, _):
        traced.append(graph.code)
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance("default"), watch(model) as run:
        losses = torch.compile(patch_model(model), backend=backend)(**batch)
    assert (run.logits_made, run.warnings) == (0, [])
    assert any("tanh" in code for code in traced)
    torch.testing.assert_close(losses, model(**batch))


@pytest.mark.parametrize(
    ("place", "method"),
    [
        (in_model_method, "Mixin._postprocess"),
        (in_forward, "Mixin.forward"),
        (in_loss_method, "Mixin.compute_language_model_loss"),
    ],
)
@pytest.mark.parametrize("name", ["tensor-factor", "straight-through", "write-then-function"])
def test_the_warning_names_the_models_method(name, place, method):
    setup = SEQUENCE_PARALLEL.but(prepare=place(STOCK[name]))
    run = Trainer(setup, {}).train()
    assert_stock_because(run, method)
    assert_same_training(run, Trainer(setup, None).train())


@pytest.mark.parametrize("seed", range(20))
def test_a_random_chain_matches_the_unsharded_layer_in_fp64(seed):
    draw = random.Random(seed)
    factors = [draw.uniform(0.4, 2.0) for _ in range(4)]
    spellings = [torch.mul, torch.div, lambda z, x: x * z, lambda z, x: z.clone().mul_(x)]
    steps = [(draw.choice(spellings), factor) for factor in factors]
    steps += draw.sample([(lambda z, _: z.tanh(), 0), (lambda z, _: z.double(), 0)], seed % 3)
    draw.shuffle(steps)

    def change(logits):
        for step, factor in steps:
            logits = step(logits, factor)
        return logits

    model, batch = build_model(SHARDED.but(prepare=draw.choice(PLACES[:3])(change))), make_batch()
    layer, seen = model.output_layer, []
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(args[0] if args else kwargs["input_"]), with_kwargs=True
    )
    with watch(model) as run:
        losses = patch_model(model)(**without(batch, "loss_mask"))
    weight = gather_from_tensor_model_parallel_region(layer.weight.T).T
    exact = [tensor.detach().double().requires_grad_() for tensor in (seen[0], weight)]
    expected = unsharded_losses(change(F.linear(*exact)), batch["labels"])
    expected.backward(token_weights(expected).double())
    gradients = torch.autograd.grad(losses, (seen[0], layer.weight), token_weights(losses))

    assert (run.logits_made, run.warnings) == (0, [])
    torch.testing.assert_close(losses.double(), expected, atol=1e-4, rtol=0)
    assert_close_in_norm(gradients[0], exact[0].grad, 1e-5)
    assert_close_in_norm(gradients[1], exact[1].grad.chunk(RANKS)[dist.get_rank()], 1e-5)


@pytest.mark.parametrize("place", PLACES[:3])
@pytest.mark.parametrize("name", ["operators", "in-place", "two-tanhs"])
def test_model_logits_follow_the_models_own_steps(name, place):
    setup = SEQUENCE_PARALLEL.but(prepare=place({**FUSED, **STOCK}[name]))
    stock = Trainer(setup, None, call=policy_loss_stock).train()
    run = Trainer(setup, None, call=policy_loss_fused).train()
    assert_same_training(run, stock)
    if name in FUSED:
        assert_fused(run, stock)
    else:
        assert_stock_because(run, "tanh")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["fused", "hooked", "tensor-cap", "logits", "model_logits"])
def test_a_cap_is_never_applied_twice(place, way):
    change = (lambda z: cap(z * torch.tensor(1.0))) if way == "tensor-cap" else cap
    model, batch = build_model(SHARDED.but(prepare=place(change))), make_batch()
    if way == "hooked":
        hook_layer(model)
    if "logits" in way and place is in_loss_method:
        pytest.skip("without labels, that method does not run")
    arguments = without(batch, "labels") if "logits" in way else batch
    with watch(model), pytest.raises(ValueError, match="Mixin.* caps the logits, and softcap"):
        patch_model(model, softcap=3.0)
        model_logits(model, **arguments) if way == "model_logits" else model(**arguments)
    assert torch.ones(1, VOCABULARY).tanh().all()  # the guard is gone
    assert unpatch_model(model)(**batch).isfinite().all()


def test_softcap_follows_the_layers_own_factor():
    batch = without(make_batch(), "loss_mask")
    expected = build_model(SHARDED.but(prepare=in_layer(lambda z: cap(z * 2))))(**batch)
    model = build_model(SHARDED.but(prepare=in_layer(lambda z: z * 2)))
    with watch(model) as run:
        torch.testing.assert_close(patch_model(model, softcap=3.0)(**batch), expected)
    assert run.logits_made == 0


@pytest.mark.parametrize("place", PLACES[:3])
@pytest.mark.parametrize("name", ["operators", "two-tanhs"])
def test_a_models_own_cap_does_not_revive_the_padding(name, place):
    real = VOCABULARY - 300
    model = build_model(SHARDED.but(prepare=place({**FUSED, **STOCK}[name])))
    batch = without(make_batch(vocabulary=real), "loss_mask")

    def whole_logits():
        logits = model(**without(batch, "labels"))
        return gather_from_tensor_model_parallel_region(logits).transpose(0, 1)

    expected = unsharded_losses(whole_logits(), batch["labels"], vocab_size=real).float()
    with watch(model):
        torch.testing.assert_close(patch_model(model, vocab_size=real)(**batch), expected)
    torch.testing.assert_close(unsharded_losses(whole_logits(), batch["labels"]).float(), expected)


def test_logits_that_a_layer_keeps_have_the_values_of_their_step():
    kept = []
    setup = SEQUENCE_PARALLEL.but(steps=2, prepare=in_layer(lambda z: kept.append(z * 1) or z))
    stock, run = (Trainer(setup, options).train() for options in (None, {}))
    assert_stock_because(run, "Mixin.forward keeps the logits")
    assert_same_training(run, stock)
    torch.testing.assert_close([logits + 0 for logits in kept[4:]], kept[:4], atol=1e-4, rtol=0)


def test_a_layer_that_swaps_its_weight_for_the_call_stays_stock():
    class Rounding(ColumnParallelLinear):
        def forward(self, *args, **kwargs):
            exact, self.weight.data = self.weight.data, self.weight.data.round(decimals=1)
            try:
                return super().forward(*args, **kwargs)
            finally:
                self.weight.data = exact

    model, batch = build_model(), without(make_batch(), "loss_mask")
    model.output_layer.__class__ = Rounding
    expected = model(**batch)
    with pytest.warns(UserWarning, match="Rounding.forward changes the operands"):
        assert torch.equal(patch_model(model)(**batch), expected)


def test_a_layer_may_change_its_operands_first():
    class Normalising(ColumnParallelLinear):
        def forward(self, input_, weight=None, **kwargs):
            return super().forward(input_.relu(), 3 * F.normalize(self.weight), **kwargs)

    def prepare(chunk):
        chunk.output_layer.__class__ = Normalising

    check_parity(SEQUENCE_PARALLEL.but(prepare=prepare))


def test_a_layer_with_a_product_of_its_own_is_named():
    class Plain(ColumnParallelLinear):
        def forward(self, input_, **_):
            return F.linear(input_, self.weight), None

    model, batch = build_model(), without(make_batch(), "loss_mask")
    model.output_layer.__class__ = Plain
    expected = model(**batch)
    with pytest.warns(UserWarning, match="Plain.forward does not pass on the product"):
        assert torch.equal(patch_model(model)(**batch), expected)


def test_an_autograd_function_sees_a_write_through_a_view():
    def change(logits):
        logits = logits.clone()
        logits.view(-1).mul_(0.5)
        return Halve.apply(logits)

    setup = SHARDED.but(prepare=in_layer(change))
    assert_same_training(Trainer(setup, {}).train(), Trainer(setup, None).train())


def mask_on_last_rank(logits):
    if dist.get_rank() < RANKS - 1:
        return logits
    return logits.masked_fill(torch.arange(logits.shape[-1]).cuda() % 7 == 1, -5.0)


@needs_ranks
@pytest.mark.parametrize("config", [{}, MTP], ids=["plain", "mtp"])
def test_when_one_rank_needs_the_logits_all_form_them(config):
    setup = SEQUENCE_PARALLEL.but(steps=2, config=config, prepare=in_layer(mask_on_last_rank))
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "masked_fill")
    assert_same_training(run, Trainer(setup, None).train())


@needs_ranks
def test_model_logits_are_dense_on_all_ranks_when_one_needs_them():
    model = build_model(SEQUENCE_PARALLEL.but(prepare=in_layer(mask_on_last_rank)))
    with watch(model):
        kinds = [type(model_logits(model, **without(make_batch(), "labels"))) for _ in range(2)]
    assert kinds == [mx.DenseLogits] * 2
