"""verl's own worker, engine and losses, with and without the switch."""

import contextlib
import functools
import importlib
import io
import itertools
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed.frameworks.verl_on_cpu import (
    PROMPTS,
    RESPONSES,
    SFT,
    SWITCH,
    VOCABULARY,
    WITH_BRIDGE,
    Engine,
    Job,
    assert_fused,
    batch_for,
    distillation,
    engines_in,
    fresh_process,
    fused_lines,
    log_probs,
    per_token,
    ppo,
    rollouts,
    run_worker,
    save_model,
    sft_arguments,
    update,
    use_groups,
)
from tests.support import jobs
from tests.support.megatron_models import RANKS, needs
from tests.support.megatron_training import (
    TOLERANCES,
    Run,
    assert_close_in_norm,
    assert_sampled,
    watching,
)

# isort: split
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import layers
from verl.utils import tensordict_utils as tu
from verl.workers.config import CriticConfig
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import no_padding_2_padding

import megatron_xent

slow = pytest.mark.slow
PER_SAMPLE = torch.tensor([0.6, 1.0, 1.7, 0.9])
NO_SP = {"sequence_parallel": False, "override_transformer_config": {"sequence_parallel": False}}
PADDED = {"use_remove_padding": False}
TOKENS = sum(PROMPTS + RESPONSES)
IMAGES = [(0, -1), (2, -4), (1, 3), (1, 5)]  # in prompts, and at both ends of the tool's tokens


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {tied: save_model(tmp_path_factory.mktemp("qwen"), tied) for tied in (False, True)}


@pytest.fixture
def run(paths):
    return lambda job, work, fused: run_worker(job, paths[job.tied], work, fused)


def assert_same_update(ours, stock):
    loss_tolerance, tolerance = TOLERANCES[torch.float32]
    (metrics, gradients), (stock_metrics, stock_gradients) = ours.results, stock.results
    assert metrics == pytest.approx(stock_metrics, rel=loss_tolerance, abs=loss_tolerance)
    assert gradients and gradients.keys() == stock_gradients.keys()
    for name, gradient in stock_gradients.items():
        assert gradient.any(), name
        assert_close_in_norm(gradients[name], gradient, tolerance, name)


def case(name, job, *marks, **settings):
    return pytest.param(job, settings, id=name, marks=marks)


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        case("sp", Job(), temperature=PER_SAMPLE),
        case("no-sp", Job(engine=NO_SP), slow),
        case("tied", Job(tied=True), slow, calculate_entropy=False),
        case("nested", Job(), slow, nested=True),
        case("padded", Job(model=PADDED), slow, temperature=PER_SAMPLE),
        case("bucket", Job(engine={"pad_to_length": True, "pad_to_length_bucket": 32}), slow),
        case("dynamic", Job(engine={"use_dynamic_bsz": True, "max_token_len_per_gpu": 24}), slow),
        case("pipeline", Job(tp=RANKS // 2, pp=2, tied=True), slow),
        case("context", Job(tp=RANKS // 2, cp=2), slow, temperature=PER_SAMPLE),
        case("padded-context", Job(tp=RANKS // 2, cp=2, model=PADDED), slow),
    ],
)
def test_the_actors_update(run, job, settings):
    stock, ours = (run(job, update(ppo(), **settings), fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)
    assert not ours.results[0] or "actor/pg_loss" in ours.results[0]


@slow
def test_in_bf16_it_is_no_further_from_fp32_than_stock(run):
    exact = run(Job(), update(ppo()), False)
    stock, ours = (run(Job(dtype="bfloat16"), update(ppo()), fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert ours.results[0] == pytest.approx(stock.results[0], rel=TOLERANCES[torch.bfloat16][1])
    flat = (torch.cat([x.flatten() for x in it.results[1].values()]) for it in (exact, stock, ours))
    exact, stock, ours = flat
    assert (ours - exact).norm() <= (stock - exact).norm()


@slow
@pytest.mark.parametrize(
    ("job", "settings"),
    [
        case("actor", Job(), temperature=PER_SAMPLE, calculate_sum_pi_squared=True),
        case("reference", Job(engine={"forward_only": True}), calculate_entropy=False),
        case("nested", Job(engine=NO_SP), nested=True, calculate_sum_pi_squared=True),
        case("padded", Job(model=PADDED)),
    ],
)
def test_a_log_prob_pass_gives_every_token(run, job, settings):
    stock, ours = (run(job, log_probs(**settings), fused) for fused in (False, True))
    assert_fused(ours, stock, lines=0 if job.engine.get("forward_only") else 1)
    torch.testing.assert_close(ours.results, stock.results, atol=2e-5, rtol=2e-5)
    assert not ours.results or ours.results["log_probs"].count_nonzero() == TOKENS


@contextlib.contextmanager
def counting_tokens():
    """Yields a list that gets the number of tokens that each fused call computes."""
    counts, token_stats = [], megatron_xent.token_stats

    def counting(*args, **kwargs):
        stats = token_stats(*args, **kwargs)
        counts.append(int(stats.logsumexp.count_nonzero()))
        return stats

    with mock.patch.object(megatron_xent, "token_stats", counting):  # each run imports it anew
        yield counts


@slow
@pytest.mark.parametrize(
    ("loss", "settings", "expected"),
    [
        pytest.param(ppo(), {}, sum(RESPONSES), id="ppo"),
        pytest.param(distillation(None), {"distillation_use_topk": True}, sum(RESPONSES), id="kl"),
        pytest.param(SFT, {}, sum(RESPONSES) - 3, id="sft"),
    ],
)
def test_verls_own_update_skips_what_its_loss_does_not_read(run, loss, settings, expected):
    with counting_tokens() as counts:
        run(Job(tp=RANKS), update(loss, **settings), True)
    assert sum(counts) == expected


def engines_train_batch(worker, batch):
    tu.assign_non_tensor(batch, use_dynamic_bsz=False, micro_batch_size_per_gpu=2)
    with worker.engine.train_mode():
        return worker.engine.train_batch(batch, worker.loss_fn)["model_output"]


def own_engine(worker, batch):
    seen = {}

    class Watching(type(worker.engine)):
        def prepare_model_outputs(self, output, data):
            seen.update(output)
            return output

    worker.engine.__class__ = Watching
    worker.train_batch(batch)
    return seen


READERS = {
    "tinker": lambda worker, batch: worker.forward_backward(batch),
    "evaluation": lambda worker, batch: worker.infer_batch(batch),
    "engine": engines_train_batch,
    "own engine": own_engine,
}


@slow
@pytest.mark.parametrize("loss", [ppo(), SFT], ids=["ppo", "sft"])
@pytest.mark.parametrize("reader", READERS)
def test_whoever_gets_per_token_results_gets_stocks(run, loss, reader):
    def work(worker):
        worker.set_loss_fn(loss)
        return per_token(READERS[reader](worker, batch_for(loss)))

    stock, ours = (run(Job(), work, fused) for fused in (False, True))
    assert_fused(ours, stock)
    torch.testing.assert_close(ours.results, stock.results, atol=2e-5, rtol=2e-5)
    assert not ours.results or ours.results["log_probs"].all() and ours.results["entropy"].all()


@slow
def test_a_distillation_mode_of_ones_own_gets_every_token(run):
    from verl.trainer.distillation import losses

    def with_prompts(model_output, stock=losses.compute_forward_kl_topk, **arguments):
        per_token, metrics = stock(model_output=model_output, **arguments)
        return per_token + model_output["distillation_losses"].values().mean(), metrics

    work = update(distillation(None), distillation_use_topk=True)
    with mock.patch.dict(losses.DISTILLATION_LOSS_REGISTRY, forward_kl_topk=with_prompts):
        stock, ours = (run(Job(), work, fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)


@slow
@pytest.mark.parametrize(
    ("loss", "job", "settings"),
    [
        pytest.param(ppo(), Job(), {}, id="ppo"),
        pytest.param(ppo(), Job(), {"nested": True}, id="nested"),
        pytest.param(ppo(), Job(model=PADDED), {}, id="padded"),
        pytest.param(SFT, Job(), {}, id="sft"),
    ],
)
def test_a_masked_id_beyond_the_head_reads_0(run, loss, job, settings):
    def work(worker):
        batch = batch_for(loss, images=IMAGES, calculate_sum_pi_squared=True, **settings)
        worker.set_loss_fn(loss)
        results = per_token(worker.infer_batch(batch))
        return results, batch["input_ids"].values(), update(loss, images=IMAGES, **settings)(worker)

    stock, ours = (run(job, work, fused) for fused in (False, True))
    (results, ids, ours.results), (expected, _, stock.results) = ours.results, stock.results
    assert_fused(ours, stock)
    assert_same_update(ours, stock)
    if expected:
        expected["log_probs"][ids.roll(-1) >= VOCABULARY] = 0
    torch.testing.assert_close(results, expected, atol=2e-5, rtol=2e-5)


@slow
@pytest.mark.parametrize("place", [2, 6], ids=["before", "after"])
def test_a_counted_id_beyond_the_head_is_an_error(run, place):
    with pytest.raises(ValueError, match="labels"):
        run(Job(), update(ppo(), images=[(1, place)]), True)


@slow
def test_a_greedy_rollout_is_scored_on_its_argmax(run):
    work = log_probs(temperature=torch.tensor([0.0, 1.0, 0.0, 0.5]), calculate_sum_pi_squared=True)
    stock, ours = (run(Job(), work, fused) for fused in (False, True))
    for name in stock.results.keys() & {"log_probs", "sum_pi_squared"}:
        responses = (no_padding_2_padding(it.results[name], rollouts()) for it in (ours, stock))
        torch.testing.assert_close(*responses, atol=2e-5, rtol=2e-5)
    assert_fused(ours, stock)


@slow
@pytest.mark.parametrize(
    ("job", "settings"),
    [
        case("with-ppo", Job(), temperature=PER_SAMPLE),
        case("no-sp", Job(engine=NO_SP), calculate_entropy=False),
        case("context", Job(tp=RANKS // 2, cp=2)),
        case("padded", Job(model=PADDED, engine={"pad_bshd_to_minibatch_max": False})),
    ],
)
@pytest.mark.parametrize("floor", [None, -6.0])
def test_top_k_distillation(run, job, settings, floor):
    work = update(distillation(floor), distillation_use_topk=True, **settings)
    stock, ours = (run(job, work, fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)
    assert not ours.results[0] or ours.results[0]["distillation/overlap_ratio"] > 0


@slow
@pytest.mark.parametrize("foreign_id", [-1, VOCABULARY + 5])
def test_a_teachers_id_that_the_student_lacks_is_left_out(run, foreign_id):
    work = update(distillation(-6.0), distillation_use_topk=True, foreign_id=foreign_id)
    stock, ours = (run(Job(), work, fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)


@slow
def test_distillation_alone_needs_no_log_probs(run):
    loss = distillation(-6.0)
    vars(loss.keywords["distillation_config"].distillation_loss)["use_task_rewards"] = False
    settings = {"distillation_only": True, "calculate_entropy": False}
    work = update(loss, distillation_use_topk=True, **settings)
    stock, ours = (run(Job(), work, fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)


@slow
def test_a_loss_of_ones_own_gets_every_token(run):
    def on_prompts_too(model_output, data, dp_group):
        log_probs = torch.cat([sequence[:-1] for sequence in model_output["log_probs"].unbind()])
        return -(log_probs * torch.arange(len(log_probs)).cos()).mean(), {}

    stock, ours = (run(Job(), update(on_prompts_too), fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)


def own_distillation(student_logits=None, **arguments):
    scaled = None if student_logits is None else student_logits * 0.5 + 1
    return distillation(None)(student_logits=scaled, **arguments)


@slow
def test_a_distillation_loss_of_ones_own_gets_real_logits(run):
    work = update(own_distillation, distillation_use_topk=True)
    lazy = megatron_xent.LazyLogits
    with mock.patch.object(
        lazy, "materialize", autospec=True, side_effect=lazy.materialize
    ) as made:
        stock, ours = (run(Job(), work, fused) for fused in (False, True))
    (warning,) = ours.warnings
    assert "not verl's own" in warning and not ours.lines
    assert made.call_count == stock.logits_made
    assert_same_update(ours, stock)
    with (
        mock.patch.dict(os.environ, MEGATRON_XENT_STRICT="1"),
        pytest.raises(RuntimeError, match="strict.*not verl's own"),
    ):
        run(Job(), work, True)


@slow
@pytest.mark.parametrize("name", ["forward_step", "_lm_head_logits_processor"])
def test_a_custom_method_that_gets_the_logits_is_fused_only_under_strict(run, name):
    class Custom(Engine):
        pass

    setattr(Custom, name, lambda *args, **kwargs: getattr(Engine, name)(*args, **kwargs))
    with mock.patch.object(EngineRegistry, "get_engine_cls", lambda *_: Custom):
        stock, unsure = (run(Job(), update(ppo()), fused) for fused in (False, True))
        with mock.patch.dict(os.environ, MEGATRON_XENT_STRICT="1"):
            strict = run(Job(), update(ppo()), True)
    (warning,) = unsure.warnings
    assert f"a custom {name} may read" in warning and unsure.logits_made == stock.logits_made
    assert_fused(strict, stock)
    for ours in (unsure, strict):
        assert_same_update(ours, stock)


@slow
def test_an_engine_that_the_switch_did_not_initialise_is_never_silent(run, monkeypatch):
    def work(worker):
        importlib.import_module(SWITCH)
        return log_probs()(worker)

    (warning,) = run(Job(), work, False).warnings
    assert "before the switch was imported" in warning
    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    with pytest.raises(RuntimeError, match="strict.*before the switch was imported"):
        run(Job(), work, False)


@slow
def test_a_critic_runs_as_stock_even_in_strict_mode(run):
    config = CriticConfig(strategy="megatron", ppo_micro_batch_size_per_gpu=2)
    work, job = update(functools.partial(value_loss, config=config)), Job(kind="value_model")
    with mock.patch.dict(os.environ, MEGATRON_XENT_STRICT="1"):
        stock, ours = (run(job, work, fused) for fused in (False, True))
    (warning,) = ours.warnings
    assert "value head" in warning and not ours.lines
    assert_same_update(ours, stock)


@slow
@needs(WITH_BRIDGE, "Megatron-Bridge")
def test_lora_leaves_the_head_frozen_and_fused(run):
    lora = {"rank": 4, "lora_B_init_method": "xavier", "target_modules": ["linear_fc1"]}
    job = Job(model={"lora": lora})
    stock, ours = (run(job, update(ppo()), fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)
    assert all("adapter" in name for name in ours.results[1])


@slow
def test_it_takes_the_place_of_verls_fused_kernels_within_the_budget(run):
    stock = run(Job(engine=NO_SP), update(ppo()), False)
    with mock.patch.dict(os.environ, MEGATRON_XENT_BUDGET_MB="0.25", MEGATRON_XENT_STRICT="1"):
        ours = run(Job(engine=NO_SP, model={"use_fused_kernels": True}), update(ppo()), True)
    assert_fused(ours, stock)
    assert_same_update(ours, stock)
    assert "0.25 MiB" in ours.lines[0]


@slow
@pytest.mark.parametrize(
    "work",
    [update(ppo()), update(distillation(None), distillation_use_topk=True)],
    ids=["ppo", "top-k"],
)
def test_a_variable_samples_the_backward(run, work, monkeypatch):
    exact = run(Job(tp=RANKS), work, True)
    monkeypatch.setenv("MEGATRON_XENT_BACKWARD_SAMPLES", "32")
    ours = run(Job(tp=RANKS), work, True)
    changed = {name for name, it in exact.results[0].items() if it != ours.results[0][name]}
    assert changed <= {"grad_norm"}  # only one rank has metrics
    assert_sampled(ours.results[1], exact.results[1], 32)
    (line,) = ours.lines
    assert "32 samples a token" in line


@slow
def test_a_variable_permits_fp8_for_the_actor_alone(run, monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_FP8_BACKWARD", "1")
    (line,) = run(Job(tp=RANKS), update(ppo()), True).lines
    assert "no FP8 backward, since the head is in float32" in line
    assert run(Job(engine={"forward_only": True}), log_probs(), True).lines == []


@slow
@needs(not WITH_BRIDGE, "mbridge, into which it puts an MTP layer")
def test_multi_token_prediction_through_verls_postprocess(run):
    from mbridge.core.llm_bridge import LLMBridge
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
    from verl.workers.config import MtpConfig

    arguments = LLMBridge._get_gptmodel_args

    def with_mtp(bridge):
        layers = bridge._get_transformer_layer_spec()
        spec = get_gpt_mtp_block_spec(bridge.config, layers, use_transformer_engine=False)
        return {**arguments(bridge), "mtp_block_spec": spec}

    job = Job(
        engine={"override_transformer_config": {"mtp_num_layers": 1, "init_method_std": 0.3}},
        model={"mtp": MtpConfig(enable=True, enable_train=True)},
    )
    with (
        mock.patch.object(LLMBridge, "_get_gptmodel_args", with_mtp),
        mock.patch.object(LLMBridge, "load_weights"),
        mock.patch("transformers.Qwen3Config.num_nextn_predict_layers", 1, create=True),
    ):
        stock, ours = (run(job, update(ppo(), images=IMAGES), fused) for fused in (False, True))
    assert_fused(ours, stock)
    assert_same_update(ours, stock)
    assert any(".mtp." in name for name in ours.results[1])


@slow
def test_a_moved_hook_is_refused_and_nothing_is_changed():
    def renamed(self, logits, labels, **options):
        raise AssertionError

    with fresh_process(), mock.patch.object(Engine, "_lm_head_logits_processor", renamed):
        initialize = Engine.initialize
        with pytest.raises(RuntimeError, match=r"_lm_head_logits_processor.*verl 0\.9\.1"):
            importlib.import_module(SWITCH)
        assert Engine.initialize is initialize


@slow
def test_another_engine_warns_or_under_strict_fails():
    with fresh_process(), mock.patch.object(EngineRegistry, "get_engine_cls") as engines:
        importlib.import_module(SWITCH)
        with pytest.warns(UserWarning, match="stays stock: verl's engine is fsdp"):
            assert EngineRegistry.new("language_model", "fsdp") is engines()()
        os.environ["MEGATRON_XENT_STRICT"] = "1"
        with pytest.raises(RuntimeError, match="fsdp.*strict"):
            EngineRegistry.new(model_type="language_model", backend="fsdp")


@slow
def test_a_process_without_megatron_can_import_it():
    result = jobs.python("-c", f"import sys; sys.modules['megatron'] = None; import {SWITCH}")
    assert result.code == 0, result.output


@slow
def test_verls_environment_variable_switches_it_on_too():
    show = (
        "from verl.workers.engine import MegatronEngineWithLMHead as Engine;"
        "from megatron_xent.patching import unwrapped;"
        "print('wrapped:', unwrapped(Engine.initialize) is not Engine.initialize)"
    )
    result = jobs.python("-c", show, VERL_USE_EXTERNAL_MODULES=SWITCH)
    assert "wrapped: True" in result.output.splitlines(), result.output


@pytest.fixture
def train_sft(paths, shared_path):
    """Runs verl's SFT trainer for six steps and a validation. With `follows`, each pass takes the
    weights that another run had there."""
    import hydra
    import verl.trainer
    from safetensors.torch import load_file
    from verl.trainer.sft_trainer import SFTTrainer

    line = sft_arguments(paths[False], shared_path / f"chat-{dist.get_rank()}.parquet")
    runs = itertools.count()

    def load(parameters, weights):
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.data.copy_(weight)

    def train(dtype, fused, follows=None):
        record, printed, folder = Run(), io.StringIO(), shared_path / f"run-{next(runs)}"
        record.weights = []

        def step(*, model, forward_only, **options):
            parameters = list(model[0].parameters())
            own = [parameter.detach().clone() for parameter in parameters]
            load(parameters, follows.weights[len(record.weights)] if follows else own)
            output = get_forward_backward_func()(model=model, forward_only=forward_only, **options)
            load(parameters, own)
            record.weights.append(own)
            if not forward_only:
                record.gradients.append(torch.cat([x.main_grad.flatten() for x in parameters]))
            return output

        use_groups(Job())
        with hydra.initialize_config_dir(f"{verl.trainer.__path__[0]}/config", version_base=None):
            switch = [f"model.external_lib={SWITCH}"] * fused
            arguments = [*line, f"trainer.default_local_dir={folder}", *switch]
            config = hydra.compose("sft_trainer_engine", arguments)
        with (
            fresh_process(),
            watching(record, VOCABULARY // 2),
            contextlib.redirect_stdout(printed),
            engines_in(dtype),
            mock.patch(f"{Engine.__module__}.get_forward_backward_func", lambda: step),
        ):
            SFTTrainer(config).fit()
        record.lines = fused_lines(printed.getvalue())
        texts = [printed.getvalue()]
        dist.broadcast_object_list(texts)
        record.losses, record.norms = (
            list(map(float, re.findall(rf"(?:train|val)/{name}:([\d.]+)", texts[0])))
            for name in ("loss", "grad_norm")
        )
        assert (len(record.losses), len(record.norms)) == (7, 6)
        (saved,) = folder.rglob("*.safetensors")
        record.saved = load_file(saved)
        return record

    return train


def assert_same_sft(ours, stock, dtype):
    assert_fused(ours, stock)
    _, tolerance = TOLERANCES[dtype]
    assert ours.losses + ours.norms == pytest.approx(stock.losses + stock.norms, rel=tolerance)
    assert ours.saved.keys() == stock.saved.keys()
    assert_close_in_norm(ours.saved["lm_head.weight"], stock.saved["lm_head.weight"], tolerance)


@slow
@needs(RANKS == 2, "two ranks")
def test_the_whole_sft_trainer(train_sft):
    stock, ours = (train_sft("float32", fused) for fused in (False, True))
    assert_same_sft(ours, stock, torch.float32)


def with_fp32_head():
    """Stock's head, on the same inputs, with no rounding of the logits or of their gradient."""
    name = "linear_with_grad_accumulation_and_async_allreduce"
    stock = getattr(layers, name)

    @functools.wraps(stock)
    def product(hidden, weight, *args, **kwargs):
        if len(weight) == VOCABULARY // 2:
            hidden, weight = hidden.float(), weight.float()
        return stock(hidden, weight, *args, **kwargs)

    return mock.patch.object(layers, name, product)


def gradient_errors(run, exact):
    """For each step, over all ranks, as a share of the exact gradient's norm."""
    ours, theirs = torch.stack(run.gradients), torch.stack(exact.gradients)
    squares = torch.stack([ours - theirs, theirs]).square().sum(-1)
    dist.all_reduce(squares)
    return (squares[0] / squares[1]).sqrt().tolist()


@slow
@needs(RANKS == 2, "two ranks")
def test_the_whole_sft_trainer_in_bf16_is_nearer_to_fp32_than_stock(train_sft):
    """At the same weights: left alone, any two runs drift apart by some percent in six steps.
    The layers below round more than either head, so a head in fp32 on them tells the two apart."""
    ours = train_sft("bfloat16", True)
    stock, exact = (train_sft(dtype, False, follows=ours) for dtype in ("bfloat16", "float32"))
    with with_fp32_head():
        exact_head = train_sft("bfloat16", False, follows=ours)
    our_errors, stock_errors = (gradient_errors(it, exact_head) for it in (ours, stock))
    for name, figures in {
        "gradient norm, fp32": exact.norms,
        "gradient norm, fp32 head": exact_head.norms,
        "gradient norm, stock": stock.norms,
        "gradient norm, fused": ours.norms,
        "error against the fp32 head, stock": stock_errors,
        "error against the fp32 head, fused": our_errors,
    }.items():
        if dist.get_rank() == 0:
            print(f"{name:36}", *(f"{x:.4f}" for x in figures))
    for other in (stock, exact):
        assert_same_sft(ours, other, torch.bfloat16)
    assert sum(our_errors) < sum(stock_errors)
