"""`defer_embedding_wgrad_compute`, in Megatron's own schedules and DDP, against a stock run
without it. A head's dW is traced as "b" where its backward ends, and "w" where its GEMM runs."""

import contextlib
import dataclasses
import weakref
from unittest import mock

import pytest
import torch

from tests.support import megatron_training
from tests.support.custom_heads import read_logits
from tests.support.megatron_models import (
    BATCH,
    LENGTH,
    ON_GPU,
    RANKS,
    VOCABULARY,
    Setup,
    build_model,
    make_batch,
    needs,
    needs_release,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_close_in_norm,
    assert_fused,
    assert_same_training,
    assert_sampled,
    assert_stock_because,
    call_model,
    light_prompts,
)
from tests.support.schedules import watching_streams

# isort: split
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from megatron.core.pipeline_parallel import schedules

import megatron_xent as mx
from megatron_xent._backward.linear import LinearGradients
from megatron_xent._backward.products import WeightProduct
from megatron_xent._inputs.shard import Shard
from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent.mcore import (
    FusedOutputLayer,
    _deferred_dw,
    _main_grad,
    model_logits,
    patch_model,
    unpatch_model,
)

pytestmark = [pytest.mark.usefixtures("megatron"), needs(RANKS in (2, 4, 8), "2, 4 or 8 ranks")]
needs_four = needs(RANKS >= 4, "four ranks")

PP = Setup(pp=2)  # ranks beyond two are data-parallel
TP = Setup(pp=2, tp=max(RANKS // 2, 1))
SP = TP.but(sp=True)
MOE = {
    "num_moe_experts": 4,
    "add_bias_linear": False,
    "moe_token_dispatcher_type": "alltoall",
    "overlap_moe_expert_parallel_comm": True,
}
FINE_GRAINED = PP.but(vp=2, ep=2, dtype=torch.bfloat16, config=MOE)
MICROBATCHES = 4
WAITS, AT_ONCE = "b" * MICROBATCHES + "w" * MICROBATCHES, "wb" * MICROBATCHES
OVERLAP = {"overlap_grad_reduce": True}
SHARDED_OVERLAP = {**OVERLAP, "use_distributed_optimizer": True, "overlap_param_gather": True}


def deferring(setup, limit=0):
    """Unchecked, since without the flag Megatron also wants gradient_accumulation_fusion."""
    options = {"defer_embedding_wgrad_compute": True, "wgrad_deferral_limit": limit}
    return setup.but(unchecked=options)


def trainer_of(setup, options, aligned=False, microbatches=MICROBATCHES, **keywords):
    trainer = Trainer(setup, options, **keywords)
    trainer.microbatches = microbatches
    if aligned:  # as pretrain() does by default
        syncs = [model.start_grad_sync for model in trainer.models]
        trainer.config.grad_sync_func = syncs if setup.vp else syncs[0]
    return trainer


@contextlib.contextmanager
def tracing():
    events, run, finish = [], WeightProduct.run, LinearGradients.finish
    with (
        mock.patch.object(WeightProduct, "run", lambda it: events.append("w") or run(it)),
        mock.patch.object(LinearGradients, "finish", lambda it: events.append("b") or finish(it)),
    ):
        yield events


def check(setup, expected, limit=0, options=None, stock_call=None, **keywords):
    """Every gradient is stock's, and each step's trace is `expected`."""
    plain = {**keywords, "call": stock_call} if stock_call else keywords
    stock = trainer_of(setup, None, **plain).train()
    trainer = trainer_of(deferring(setup, limit), options or {}, **keywords)
    with tracing() as events:
        run = trainer.train()
    assert_same_training(run, stock, setup.dtype)
    assert "".join(events) == (expected * setup.steps if stock.has_head else "")
    return run, stock


def case(name, *values, marks=()):
    return pytest.param(*values, id=name, marks=marks)


@pytest.mark.parametrize(
    "setup",
    [
        case("pp", PP.but(steps=2)),
        case("tied-bf16", PP.but(tied=True, dtype=torch.bfloat16)),
        case("bf16-main-grad", PP.but(dtype=torch.bfloat16, ddp={"grad_reduce_in_fp32": False})),
        case("interleaved", PP.but(vp=2, tied=True)),
        case("hybrid", PP.but(kind="hybrid"), marks=needs_release(0, 18)),
        case("tp", TP, marks=needs_four),
        case("sp", SP.but(steps=2), marks=needs_four),
        case("sp-interleaved", SP.but(vp=2, tied=True, dtype=torch.bfloat16), marks=needs_four),
    ],
)
def test_dw_waits_for_the_flush(setup):
    assert_fused(*check(setup, WAITS))


@pytest.mark.parametrize("setup", [case("pp", PP), case("sp", SP, marks=needs_four)])
@pytest.mark.usefixtures("fp8_kernels")
def test_dw_waits_in_fp8(setup):
    with ForcedFp8() as forced:
        run, stock = check(setup.but(dtype=torch.bfloat16), WAITS, options={"fp8_backward": True})
    assert forced.slabs == MICROBATCHES * stock.has_head
    assert_fused(run, stock)


@pytest.mark.parametrize(
    "setup",
    [
        case("pp", PP),
        case("tied-bf16", PP.but(tied=True, dtype=torch.bfloat16)),
        case("fp16", PP.but(dtype=torch.float16)),
        case("sp", SP, marks=needs_four),
    ],
)
def test_a_sampled_dw_waits(setup):
    """Also for masked tokens that get a gradient."""
    sampled = {"backward_samples": 32}
    exact, at_once = (trainer_of(setup, it, call=light_prompts).train() for it in ({}, sampled))
    with tracing() as events:
        run = trainer_of(deferring(setup), sampled, call=light_prompts).train()
    assert "".join(events) == WAITS * run.has_head
    assert_same_training(run, at_once)
    assert_sampled(run.gradients[0], exact.gradients[0], 32, setup.dtype)


@pytest.mark.parametrize("setup", [case("pp", PP), case("sp", SP, marks=needs_four)])
def test_dw_waits_but_for_masked_tokens_that_get_a_gradient(setup):
    assert_fused(*check(setup, AT_ONCE + "w" * MICROBATCHES, call=light_prompts))


@needs_four
def test_dw_waits_under_the_fine_grained_plan():
    """Against the fused head: this plan takes 16 bits, and four MoE layers magnify the rounding of
    stock's logits."""
    plain = trainer_of(FINE_GRAINED, {}).train()
    with tracing() as events:
        run = trainer_of(deferring(FINE_GRAINED), {}).train()
    assert_same_training(run, plain, FINE_GRAINED.dtype)
    assert "".join(events) == WAITS * run.has_head


def test_dw_waits_under_accumulation_fusion():
    stock, trainer = trainer_of(SP, None).train(), trainer_of(deferring(SP), {})
    # Set late, since the model's other stock layers would ask for Apex.
    trainer.config.gradient_accumulation_fusion = True
    with tracing() as events:
        assert_same_training(trainer.train(), stock)
    assert "".join(events) == WAITS * stock.has_head


def test_the_last_gradient_is_sent_before_the_drain():
    trainer, backward = trainer_of(deferring(PP), {}), schedules.P2PCommunicator.send_backward
    with tracing() as events:

        def send(*args, **kwargs):
            events.append("s")
            return backward(*args, **kwargs)

        with mock.patch.object(schedules.P2PCommunicator, "send_backward", send):
            trainer.step()
    assert not trainer.run.has_head or "".join(events) == "bbbbswwww"


@pytest.mark.parametrize(("limit", "expected"), [(1, "b" + "wb" * 3 + "w"), (9, WAITS)])
def test_the_limit_counts_calls_in_each_step(limit, expected):
    check(SP.but(steps=2), expected, limit)


@pytest.mark.parametrize("tied", [False, True])
def test_each_mtp_head_is_a_call(tied):
    setup = SP.but(tied=tied, config={"mtp_num_layers": 1})
    check(setup, "bbb" + "wb" + "www", limit=3, microbatches=2)


@needs_release(0, 21)
@pytest.mark.parametrize(
    ("option", "expected"),
    [("mtp_loss_early_backward", "bbbbwwww"), ("mtp_detach_heads", "bbbbww")],
)
def test_mtp_heads_with_a_backward_of_their_own(option, expected):
    check(SP.but(config={"mtp_num_layers": 1, option: True}), expected, microbatches=2)


def test_a_call_that_skips_every_token_queues_nothing():
    def masking_the_second():
        calls = iter(range(MICROBATCHES))

        def call(model, batch):
            if next(calls) == 1:
                batch["loss_mask"].zero_()
            return call_model(model, batch)

        return call

    check(SP, "bbbbwww", call=masking_the_second(), stock_call=masking_the_second())


@pytest.mark.parametrize(
    ("setup", "aligned", "expected"),
    [
        case("aligned", PP.but(ddp=OVERLAP), True, WAITS),
        case("aligned-sharded-tied", PP.but(ddp=SHARDED_OVERLAP, tied=True), True, WAITS),
        case("from-backward", PP.but(ddp=SHARDED_OVERLAP), False, AT_ONCE),
        case("interleaved", PP.but(ddp=OVERLAP, vp=2), True, AT_ONCE),
    ],
)
def test_dw_is_in_before_an_overlapped_reduction(setup, aligned, expected, monkeypatch):
    """Over three steps, since DDP overlaps only from the second on. With one replica a late dW
    leaves the gradient right, so each reduction also counts the products that are missing."""
    missing, reduce = [], _ParamAndGradBucketGroup.start_grad_sync

    def counting(*args, **kwargs):
        missing.append(events.count("b") - events.count("w"))
        return reduce(*args, **kwargs)

    monkeypatch.setattr(_ParamAndGradBucketGroup, "start_grad_sync", counting)
    with tracing() as events:
        check(setup.but(steps=3), expected, aligned=aligned)
    assert set(missing) == {0}


def test_a_reduction_in_mid_step_drains_and_closes_the_queue():
    """The schedule's own reduction then finds equal sums on all ranks, plus the later calls."""

    def reducing_before_the_third():
        calls = iter(range(MICROBATCHES))

        def call(model, batch):
            if model.module.post_process and next(calls) == 2:
                model.start_grad_sync()
            return call_model(model, batch)

        return call

    calls = {"call": reducing_before_the_third(), "stock_call": reducing_before_the_third()}
    check(PP, "bbww" + "wbwb", **calls)


def test_under_another_wrapper_the_reduction_is_unknown_and_dw_is_added_at_once():
    class Foreign:
        def __init__(self, *arguments):
            self._ddp = DistributedDataParallel(*arguments)

        def __getattr__(self, name):
            return getattr(self._ddp, name)

        def __call__(self, **batch):
            return self._ddp(**batch)

    check(PP, AT_ONCE, wrapper=Foreign)


@pytest.mark.parametrize("guess", ["right", "wrong"])
def test_what_is_not_kept_is_added_at_once(guess, monkeypatch, cheap_streaming):
    """After a wrong guess, backward streams again, and the next call recomputes."""
    batch = 1024 // LENGTH
    monkeypatch.setattr(megatron_training, "BATCH", batch)
    if guess == "right":
        monkeypatch.setattr(megatron_training, "token_weights", torch.ones_like)
    options = {"memory_budget": 3 * batch * LENGTH * VOCABULARY // SP.tp}
    stock = trainer_of(SP, None, microbatches=2).train()
    with tracing() as events, watching_streams() as streams:
        assert_same_training(trainer_of(deferring(SP), options, microbatches=2).train(), stock)
    if stock.has_head:
        assert len(streams) == (2 if guess == "right" else 1)
        assert events[-1] == "b"


@pytest.mark.usefixtures("triton_device")  # plain torch keeps its slabs in fp32
def test_dw_waits_in_fp16():
    check(PP.but(dtype=torch.float16), "bw", microbatches=1)


@needs_four
def test_a_rank_of_only_padding_makes_all_add_at_once():
    options = {"vocab_size": VOCABULARY // SP.tp - 4}

    def call(model, batch):
        return call_model(model, {**batch, "labels": batch["labels"] % options["vocab_size"]})

    plain = trainer_of(SP, options, call=call).train()
    with tracing() as events:
        assert_same_training(trainer_of(deferring(SP), options, call=call).train(), plain)
    has_columns = parallel_state.get_tensor_model_parallel_rank() == 0
    assert "".join(events) == (AT_ONCE if has_columns else "b" * MICROBATCHES) * plain.has_head


def test_a_frozen_head_queues_nothing():
    def freeze(chunk):
        if chunk.post_process:
            chunk.output_layer.weight.requires_grad_(False)

    check(PP.but(prepare=freeze), "b" * MICROBATCHES)


@pytest.mark.parametrize(
    ("dtype", "skips"),
    [case("bf16", torch.bfloat16, False), case("fp32-skipping", torch.float32, True)],
)
@pytest.mark.usefixtures("no_cycle_collector")
def test_it_holds_what_stock_would_and_frees_it(dtype, skips, monkeypatch, request):
    """Stock holds the logits' gradient and the layer's input. 1024 ids need no padded rows."""
    setup = SP.but(dtype=dtype, model={"vocab_size": 1024})
    is_interpreted = dtype.itemsize == 2 and request.getfixturevalue("triton_device").type == "cpu"
    held, drain = [], _deferred_dw.drain

    def call(model, batch):
        mask = batch["loss_mask"]
        return call_model(model, batch | {"loss_mask": mask if skips else torch.ones_like(mask)})

    def measuring(products):
        for product in products:
            tensors = torch.utils._pytree.tree_leaves(product._replace(out=None))
            storages = [it.untyped_storage() for it in tensors if torch.is_tensor(it)]
            assert product.nbytes == sum(it.nbytes() for it in storages)
            held.append((product.nbytes, len(product.slab), [*map(weakref.ref, storages)]))
        drain(products)

    if ON_GPU:  # a kernel's compilation may leave its first arguments in a reference cycle
        trainer_of(deferring(setup), {}, call=call, microbatches=2).step()
    monkeypatch.setattr(_deferred_dw, "drain", measuring)
    run, _ = check(setup, "bbww", call=call, microbatches=2)
    tokens, hidden = BATCH * LENGTH, 32 * max(setup.tp, 2)
    stock = dtype.itemsize * tokens * (1024 + hidden) // setup.tp
    scales = 4 * tokens if setup.tp > 1 else 0
    assert len(held) == 2 * run.has_head
    for nbytes, rows, storages in held:
        assert (rows < tokens and nbytes < stock) if skips else nbytes == stock + scales
        # Triton's interpreter leaves its arguments in reference cycles.
        assert is_interpreted or all(storage() is None for storage in storages)


@needs_four
def test_x_is_gathered_as_often_as_in_stock(monkeypatch):
    """Once in forward, and once for dW."""
    shapes, gather = [], Shard.start_gather
    monkeypatch.setattr(
        Shard, "start_gather", lambda *it: shapes.append(it[1].shape) or gather(*it)
    )
    trainer = trainer_of(deferring(SP, limit=2), {})
    trainer.step()
    local = BATCH * LENGTH // SP.tp, trainer.config.hidden_size
    assert shapes.count(local) == 2 * MICROBATCHES * trainer.run.has_head


def test_calls_on_the_stock_path_add_at_once_beside_queued_ones():
    calls = iter(range(MICROBATCHES))

    def call(model, batch):
        if not (model.module.post_process and next(calls) % 2):
            return call_model(model, batch)
        with model.module.output_layer.register_forward_hook(read_logits):
            return call_model(model, batch)

    run, _ = check(SP, "bbww", call=call, stock_call=call_model)
    assert_stock_because(run, "the hook read_logits")


def test_a_step_with_nothing_to_drain():
    def hook_layer(chunk):
        if chunk.post_process:
            chunk.output_layer.register_forward_hook(read_logits)

    assert_stock_because(check(PP.but(prepare=hook_layer), "")[0], "the hook read_logits")


def test_a_hook_on_the_weight_gets_its_gradient_at_once():
    def double(chunk):
        if chunk.post_process:
            chunk.output_layer.weight.register_hook(lambda gradient: 2 * gradient)

    check(PP.but(prepare=double), AT_ONCE)


@needs_four
def test_a_hook_on_one_rank_makes_all_add_at_once():
    """As a logger's would be. Otherwise that rank alone would gather X in backward."""

    def watch_on_one_rank(chunk):
        if chunk.post_process and parallel_state.get_tensor_model_parallel_rank() == 1:
            chunk.output_layer.weight.register_hook(lambda gradient: None)

    check(SP.but(prepare=watch_on_one_rank), AT_ONCE)


def test_a_retained_graph_keeps_its_slab():
    """The first backward can't queue a slab that the second, with other signs, will overwrite."""

    def call(model, batch):
        logits = model_logits(model, **without(batch, "labels", "loss_mask"))
        if torch.is_tensor(logits):
            return logits, None
        hidden = logits.hidden.detach().requires_grad_()
        stats = mx.token_stats(
            dataclasses.replace(logits, hidden=hidden), batch["labels"].T, entropy=True
        )
        stats.entropy.sum().backward(retain_graph=True)
        stats.log_prob.sum().backward()
        return logits, lambda logits: -mx.token_stats(logits, batch["labels"].T).log_prob.T

    plain = trainer_of(SP, {}, call=call, microbatches=1).train()
    with tracing() as events:
        run = trainer_of(deferring(SP), {}, call=call, microbatches=1).train()
    assert_same_training(run, plain)
    assert "".join(events) == "wb" + "bb" + "ww" if run.has_head else not events


@pytest.mark.parametrize("loss", ["entropy", "support", "teacher"])
def test_other_losses_through_model_logits(loss):
    def losses_of(logits, labels):
        if loss == "teacher":
            teacher = dataclasses.replace(logits, hidden=logits.hidden.detach().roll(1, -1))
            return mx.distillation_loss(logits, teacher, labels=labels, reduction="none").loss
        support = None
        if loss == "support":  # short lists, whose dW is no GEMM
            ids = torch.stack([labels.flatten(), (labels.flatten() + 431) % VOCABULARY], 1)
            offsets = 2 * torch.arange(labels.numel() + 1, device=labels.device)
            support = mx.Support(ids.flatten(), offsets)
        stats = mx.token_stats(logits, labels, entropy=True, support=support)
        return stats.entropy - stats.log_prob

    def call(model, batch):
        logits = model_logits(model, **without(batch, "labels", "loss_mask"))
        return logits, lambda logits: losses_of(logits, batch["labels"].T).T

    options = {"softcap": 5.0}  # with entropy, backward then makes the logits again
    plain = trainer_of(SP, options, call=call).train()
    with tracing() as events:
        run = trainer_of(deferring(SP), options, call=call).train()
    assert_same_training(run, plain)
    assert "".join(events) == WAITS * run.has_head


def test_a_fused_output_layer_in_an_unpatched_model():
    def replace_layer(chunk):
        _deferred_dw.provide_missing_buffers(
            chunk
        )  # for local layers, which stock can't run like this
        if chunk.post_process:
            stock, config = chunk.output_layer, chunk.config
            chunk.output_layer = FusedOutputLayer(
                config.hidden_size, VOCABULARY, config=config, init_method=config.init_method,
                bias=False,
            )  # fmt: skip
            chunk.output_layer.weight = stock.weight

    def call(model, batch):
        chunk = model.module
        if not chunk.post_process:
            return call_model(model, batch)
        with mock.patch.object(chunk, "post_process", False):
            hidden = model(**without(batch, "labels", "loss_mask"))
        losses = chunk.output_layer(hidden, labels=batch["labels"])
        return losses, lambda losses: losses * batch["loss_mask"]

    stock = trainer_of(PP, None).train()
    with tracing() as events:
        run = trainer_of(deferring(PP.but(prepare=replace_layer)), None, call=call).train()
    assert_same_training(run, stock)
    assert "".join(events) == WAITS * run.has_head


def own_loop(trainer):
    """One micro-batch on the last stage alone, outside any schedule. Returns the head's dW."""
    chunk, shape = trainer.chunks[0], (LENGTH, BATCH, trainer.config.hidden_size)
    chunk.output_layer.weight.main_grad.zero_()
    hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    chunk.set_input_tensor(hidden.cuda())
    trainer.models[0](**without(make_batch(), "loss_mask")).sum().backward()
    return chunk.output_layer.weight.main_grad.clone()


def test_evaluation_and_steps_that_never_drain_queue_nothing():
    runs, gradients = [], []
    with tracing() as events:
        for setup, options in ((PP, None), (deferring(PP), {})):
            trainer = trainer_of(setup, options)
            trainer.step(evaluate=True)
            trainer.config.finalize_model_grads_func = None  # then the schedule doesn't drain
            runs.append(trainer.step())
            gradients += [own_loop(trainer)] if trainer.run.has_head else []
    assert_same_training(runs[1], runs[0])
    if gradients:
        assert_close_in_norm(gradients[1], gradients[0], 1e-4)
        assert "".join(events) == AT_ONCE + "wb"
        assert trainer.chunks[0].embedding_activation_buffer == []


@pytest.mark.parametrize("zeroes", ["zero_grad_buffer", "by hand"])
def test_a_failed_step_leaves_nothing_behind(zeroes):
    """Both stages raise where they would send or receive the last gradient."""
    stock, trainer = trainer_of(PP, None), trainer_of(deferring(PP), {})
    name = "send_backward" if trainer.run.has_head else "recv_backward"
    with (
        tracing() as events,
        mock.patch.object(schedules.P2PCommunicator, name, side_effect=KeyError),
        pytest.raises(KeyError),
    ):
        trainer.step()
    assert "".join(events) == "b" * MICROBATCHES * trainer.run.has_head
    model = trainer.models[0]
    if trainer.run.has_head:
        assert_close_in_norm(own_loop(trainer), own_loop(stock), 1e-4)
    if zeroes == "zero_grad_buffer":
        model.zero_grad_buffer()
        model.finish_grad_sync()
        assert not any(it.main_grad.any() for it in model.parameters())
    else:
        model.zero_grad_buffer = lambda: [it.reset() for it in model.buffers]
    assert_same_training(trainer.step(), stock.step())


def test_a_backward_that_is_captured_without_its_drain_adds_at_once(monkeypatch):
    """As if a CUDA graph's capture began within the step."""
    is_capturing = mock.Mock(return_value=False)
    monkeypatch.setattr(_deferred_dw, "is_capturing", is_capturing)

    def call(model, batch):
        is_capturing.return_value = True
        return call_model(model, batch)

    check(PP, AT_ONCE, call=call, stock_call=call_model)


@needs_four
def test_a_captured_step_waits_as_its_warm_up_did(monkeypatch):
    """The ranks can't ask each other about hooks then, since the host would have to wait."""
    trainer = trainer_of(deferring(SP), {})
    trainer.step()
    monkeypatch.setattr(_main_grad, "is_capturing", lambda _: True)
    monkeypatch.setattr(_main_grad, "dist", None)
    with tracing() as events:
        trainer.step()
    assert "".join(events) == WAITS * trainer.run.has_head


def test_unpatching_gives_the_layer_its_buffers_back():
    model = unpatch_model(patch_model(build_model(deferring(PP))))
    if model.post_process:
        assert model.output_layer.grad_output_buffer is model.grad_output_buffer
        assert model.output_layer.embedding_activation_buffer is model.embedding_activation_buffer
        with pytest.raises(AssertionError, match="Length of activation"):  # stock's drain runs
            schedules.drain_embedding_wgrad_compute(model.config, [None], [], None, None)


@pytest.mark.parametrize(
    ("setup", "news"),
    [
        case("waits", PP, "dW waits for the pipeline's flush in 3 of the head's calls"),
        case("at-once", PP.but(ddp=OVERLAP), "dW is added at once: overlap_grad_reduce"),
    ],
)
def test_the_first_step_says_what_came_of_it(setup, news, parse, capsys):
    parse("--fused-lm-head")
    trainer = trainer_of(deferring(setup.but(steps=2), limit=3), None)
    trainer.train()
    speaks = trainer.run.has_head and parallel_state.get_data_parallel_rank() == 0
    printed = capsys.readouterr().out
    assert printed.count("megatron_xent: dW") == printed.count(news) == speaks


def test_the_flag_lifts_the_need_for_accumulation_fusion(parse):
    setup = PP.but(vp=2, config={"defer_embedding_wgrad_compute": True})
    stock = trainer_of(PP.but(vp=2), None).train()
    parse("--fused-lm-head --fused-lm-head-strict")
    with tracing() as events:
        trainer = trainer_of(setup, None)
        assert_same_training(trainer.train(), stock)
    assert "".join(events) == WAITS * stock.has_head
    assert not trainer.config.gradient_accumulation_fusion
    parse("")
    with pytest.raises(ValueError, match="gradient accumulation fusion is not used"):
        build_model(setup)
