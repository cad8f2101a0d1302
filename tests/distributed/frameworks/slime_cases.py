"""The tests that slime and miles share. Each file subclasses `Cases`, and supplies `driver`."""

import contextlib
import functools
import gc
import importlib
import inspect
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_xent import LazyLogits
from tests.distributed.frameworks import slime_actor
from tests.distributed.frameworks.slime_actor import LONG, MIXED, PROMPT_HEAVY, ROLLOUTS, VOCABULARY

TP, CP, PP = (f"--{kind}-parallel-size 2" for kind in ("tensor-model", "context", "pipeline-model"))
GRPO = "--use-kl-loss --kl-loss-coef 0.1 --entropy-coef 0.05 --rollout-temperature 0.7"
SFT = "--loss-type sft_loss --disable-compute-advantages-and-returns --calculate-per-token-loss"
OVERLAP = "--overlap-grad-reduce"
RECOMPUTE = "--recompute-loss-function"
INTERLEAVED = "--num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
MTP = "--mtp-num-layers 1 --enable-mtp-training"
TIED = {"untie_embeddings_and_output_weights": False}
BF16 = {"dtype": torch.bfloat16}
EMPTY_RANK = {"lengths": PROMPT_HEAVY}
# On the command line, slime takes it only for models with sparse attention.
ALL_GATHER = {"allgather_cp": True}
STEPS = 2  # of a rollout


def custom_loss(name):
    return f"{GRPO} --loss-type custom_loss --custom-loss-function-path {__name__}.{name}"


policy_loss = None  # the framework's, during a test


def loss_of_log_probs(args, batch, logits, reduce):
    loss, metrics = policy_loss(args, batch, logits, reduce)
    return loss + logits.sum() * 0.0 + 0 * logits.sum(dtype=torch.float32), metrics


def loss_that_reads_first(args, batch, logits, reduce):
    penalty = logits.square().mean()
    loss, metrics = policy_loss(args, batch, logits, reduce)
    return loss + penalty, {**metrics, "penalty": penalty.detach()}


def loss_that_sums_last(args, batch, logits, reduce):
    loss, metrics = policy_loss(args, batch, logits, reduce)
    penalty = 1e-3 * logits.sum() + 1e-3 * logits.sum(-1).square().mean()
    return loss + penalty, {**metrics, "penalty": penalty.detach()}


def loss_that_logs_on_one_rank(args, batch, logits, reduce):
    result = policy_loss(args, batch, logits, reduce)
    if dist.get_rank() == 0:
        print(logits.detach().abs().max())
    return result


def loss_that_scales_the_sum(args, batch, logits, reduce):
    loss, metrics = policy_loss(args, batch, logits, reduce)
    return loss + 1e-3 * logits.sum(), metrics


def loss_that_adds_the_sum(args, batch, logits, reduce):
    loss, metrics = policy_loss(args, batch, logits, reduce)
    return loss + logits.sum(), metrics


def loss_that_sums_rows(args, batch, logits, reduce):
    loss, metrics = policy_loss(args, batch, logits, reduce)
    return loss + (0 * logits.sum(-1)).mean(), metrics


def loss_that_materializes(args, batch, logits, reduce):
    real = logits.materialize() if isinstance(logits, LazyLogits) else logits
    loss, metrics = policy_loss(args, batch, logits, reduce)
    return loss + real.square().mean(), metrics


@contextlib.contextmanager
def images_where(is_image, image_id=VOCABULARY):
    """Puts that id in each prompt, and where `is_image` holds of the response's mask."""
    from megatron.core.tensor_parallel import VocabParallelEmbedding

    def make_rollout(*args, make=slime_actor.make_rollout):
        rollout = make(*args)
        for tokens, mask in zip(rollout["tokens"], rollout["loss_masks"], strict=True):
            tokens[-len(mask) - 1] = tokens[-len(mask) :][is_image(mask)] = image_id
        return rollout

    def embed(layer, ids, stock=VocabParallelEmbedding.forward):
        return stock(layer, ids % VOCABULARY)  # a real model has the image's features there

    with (
        mock.patch.object(slime_actor, "make_rollout", make_rollout),
        mock.patch.object(VocabParallelEmbedding, "forward", embed),
    ):
        yield


def assert_same(actual, expected):
    from tests.support.megatron_training import TOLERANCES, assert_close_in_norm

    token_tolerance, tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual.passes, expected.passes, atol=token_tolerance, rtol=0)
    assert all(bool(metrics) == expected.has_head for metrics in expected.metrics)
    torch.testing.assert_close(actual.metrics, expected.metrics, atol=token_tolerance, rtol=0)
    assert len(expected.gradients) == ROLLOUTS * STEPS
    for step, (ours, theirs) in enumerate(zip(actual.gradients, expected.gradients, strict=True)):
        assert ours.keys() == theirs.keys() and any(x.any() for x in theirs.values())
        for key, gradient in theirs.items():
            assert_close_in_norm(ours[key], gradient, tolerance, f"{key}, step {step}")


def assert_fused(fused, stock, budget=4096):
    assert (stock.logits_made > 0) == stock.has_head, "the watch for logits does not work"
    assert (fused.logits_made, fused.warnings, stock.lines) == (0, [], [])
    (line,) = fused.lines
    assert "the LM head is fused" in line
    has_top_p = any(asked["support"] for *_, asked in fused.fused_calls)
    assert f"{budget} MiB" in line or has_top_p and "no pass over the vocabulary" in line
    sweeps = len(stock.passes) + ROLLOUTS
    assert len(fused.fused_calls) == sweeps * stock.micro_batches * stock.has_head


def assert_stock(run, cause):
    (warning,) = run.warnings
    assert cause in warning
    assert (run.fused_calls, run.lines) == ([], [])


def on_policy_kls(run):
    """Between the actor's pass and the loss, in each rollout's first step."""
    return [metrics["ppo_kl"] for metrics in run.metrics[::STEPS]]


def compare(driver, flags, **options):
    stock = driver.run(flags, **options)
    fused = driver.run(f"{flags} {driver.both_flags}", **options)
    assert_same(fused, stock)
    return fused, stock


@pytest.mark.slow
class Cases:
    @pytest.fixture(autouse=True)
    def _policy_loss(self, driver, monkeypatch):
        monkeypatch.setitem(globals(), "policy_loss", driver.losses.policy_loss_function)

    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            pytest.param(f"{TP} {GRPO} --use-rollout-entropy", {}, id="tp"),
            pytest.param(f"{TP} {GRPO} --sequence-parallel", {}, id="sp"),
            # The tolerance is for stock's rounding of unscaled logits, at equal weights.
            pytest.param(
                f"{TP} {GRPO} --sequence-parallel --rollout-temperature 1 --lr 0", BF16, id="bf16"
            ),
            pytest.param(f"{TP} {GRPO}", TIED, id="tied"),
            pytest.param(f"{TP} {GRPO} --entropy-coef 0", {}, id="no entropy loss"),
            pytest.param(f"{TP} {GRPO} --advantage-estimator gspo --use-tis", {}, id="gspo"),
            pytest.param(f"{TP} {GRPO} {RECOMPUTE}", {}, id="recompute"),
            pytest.param(f"{TP} {GRPO}", {"offload_train": True}, id="groups are reloaded"),
            pytest.param(f"{TP} {SFT}", {}, id="sft"),
            pytest.param(f"{PP} {GRPO}", {}, id="pp"),
            pytest.param(f"{PP} {GRPO} {INTERLEAVED}", {}, id="interleaved"),
            pytest.param(f"{TP} {GRPO} {MTP}", {}, id="mtp"),
            pytest.param(f"{TP} {GRPO} {MTP} --sequence-parallel", TIED, id="mtp tied"),
            pytest.param(f"{CP} {GRPO}", {}, id="zigzag"),
            pytest.param(f"{CP} {GRPO} --advantage-estimator gspo", {}, id="zigzag gspo"),
            pytest.param(f"{CP} {GRPO} {OVERLAP}", EMPTY_RANK, id="zigzag empty"),
            pytest.param(f"{CP} {SFT} {RECOMPUTE}", EMPTY_RANK, id="zigzag empty sft"),
            pytest.param(f"{CP} {GRPO}", ALL_GATHER, id="all-gather"),
            pytest.param(f"{CP} {GRPO} {OVERLAP}", ALL_GATHER | EMPTY_RANK, id="all-gather empty"),
            pytest.param(
                f"{CP} {GRPO} {RECOMPUTE} --entropy-coef 0",
                ALL_GATHER | EMPTY_RANK,
                id="all-gather empty recompute",
            ),
        ],
    )
    def test_it_trains_as_stock_does(self, driver, flags, options):
        fused, stock = compare(driver, flags, **options)
        assert_fused(fused, stock)
        if "lengths" in options:
            is_empty = torch.stack([(labels < 0).all() for _, labels, _ in fused.fused_calls]).any()
            dist.all_reduce(is_empty, dist.ReduceOp.MAX)
            assert is_empty, "every rank held a response token"

    @pytest.mark.parametrize("layout", [{}, ALL_GATHER], ids=["zigzag", "all-gather"])
    @pytest.mark.parametrize("lengths", [MIXED, PROMPT_HEAVY], ids=["mixed", "empty"])
    def test_tensor_with_context_parallelism(self, driver, layout, lengths):
        if dist.get_world_size() != 4:
            pytest.skip("needs four ranks")
        flags = f"{TP} {CP} {GRPO} --sequence-parallel {driver.sampling}"
        assert_fused(*compare(driver, flags, lengths=lengths, **layout))

    def test_only_response_tokens_count(self, driver):
        run = driver.run(f"{TP} {SFT} {driver.both_flags}")
        counted = sum(int((labels >= 0).sum()) for _, labels, _ in run.fused_calls)
        assert counted == ROLLOUTS * sum(response for _, response in MIXED)

    @pytest.mark.parametrize(
        ("flags", "options"),
        [(TP, {}), (CP, {}), (CP, ALL_GATHER)],
        ids=["tp", "zigzag", "all-gather"],
    )
    def test_a_masked_id_beyond_the_head_reads_0(self, driver, flags, options):
        flags = f"{flags} {GRPO} {driver.sampling}"
        with images_where(lambda mask: mask == 0, 0):  # stock's top-p would give NaN for that id
            stock = driver.run(flags, **options)
        with images_where(lambda mask: mask == 0):
            fused = driver.run(f"{flags} {driver.both_flags}", **options)
        assert_fused(fused, stock)
        zeros = 0
        for ours, theirs in zip(fused.passes, stock.passes, strict=True):
            for name in (name for name in ours if name.endswith("log_probs")):
                for own, other in zip(ours[name], theirs[name], strict=True):
                    zeros += int(((own == 0) & (other != 0)).sum())
                    other[own == 0] = 0
        assert zeros
        assert_same(fused, stock)

    def test_a_counted_id_beyond_the_head_is_an_error(self, driver):
        with images_where(lambda mask: mask != 0), pytest.raises(ValueError, match="labels"):
            driver.run(f"{TP} {GRPO} {driver.both_flags}")

    def test_hidden_states_are_freed_without_the_garbage_collector(self, driver):
        from megatron_xent.frameworks.slime import _responses

        held, score = [], _responses.Responses.score

        def noting(responses, logits, *args, **kwargs):
            assert not any(
                earlier() is not None for earlier in held[:-1]
            )  # the schedule may hold one
            held.append(weakref.ref(logits))
            return score(responses, logits, *args, **kwargs)

        gc.disable()
        try:
            with mock.patch.object(_responses.Responses, "score", noting):
                driver.run(f"{CP} {GRPO} {driver.both_flags}", **ALL_GATHER)
        finally:
            gc.enable()
        assert held

    @pytest.mark.parametrize("flag", ["both_flags", "pass_flag", "init_flag"])
    def test_the_ratio_is_exactly_one_on_policy(self, driver, flag):
        run = driver.run(f"{TP} {GRPO} {getattr(driver, flag)}", **BF16)
        assert on_policy_kls(run) == [0, 0] and run.metrics[1]["ppo_kl"] != 0
        assert (run.logits_made, run.warnings, len(run.lines)) == (0, [], 1)

    def test_the_step_flag_alone_waits_for_the_second_rollout(self, driver):
        run = driver.run(f"{TP} {GRPO} {driver.step_flag}", **BF16)
        assert on_policy_kls(run) == [0, 0]
        assert run.logits_made == len(run.fused_calls) == 3 * run.micro_batches
        (warning,) = run.warnings
        assert "before-log-prob-hook-path" in warning

    def test_the_step_flag_alone_reports_a_teachers_pass(self, driver):
        def add_teacher(actor):
            vars(actor.args).update(use_opd=True, opd_type="megatron")
            actor.weights_backuper.backup("teacher")

        run = driver.run(f"{TP} --use-rollout-logprobs {driver.step_flag}", prepare=add_teacher)
        assert [[*results] for results in run.passes] == [["teacher_log_probs"]] * ROLLOUTS
        (warning,) = run.warnings
        assert "before-log-prob-hook-path" in warning

    def test_the_step_flag_alone_fuses_a_run_without_passes(self, driver):
        flags = f"{TP} {SFT}"
        assert_fused(driver.run(f"{flags} {driver.step_flag}"), driver.run(flags))

    @pytest.mark.parametrize(
        "loss",
        [
            *("loss_that_reads_first", "loss_that_sums_last", "loss_that_logs_on_one_rank"),
            f"loss_that_reads_first {RECOMPUTE}",
        ],
    )
    def test_a_custom_loss_gets_real_logits(self, driver, loss):
        fused, _ = compare(driver, f"{TP} {custom_loss(loss)}")
        assert_stock(fused, "a custom loss may read the logits")

    def test_passes_follow_a_custom_loss_to_the_stock_head(self, driver):
        run = driver.run(f"{TP} {custom_loss('loss_that_reads_first')} {driver.both_flags}", **BF16)
        assert on_policy_kls(run) == [0, 0]

    @pytest.mark.parametrize("flags", ["", RECOMPUTE])
    def test_strict_fuses_a_custom_loss(self, driver, monkeypatch, flags):
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        assert_fused(*compare(driver, f"{TP} {custom_loss('loss_of_log_probs')} {flags}"))

    def test_under_strict_a_custom_loss_may_materialize(self, driver, monkeypatch):
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        fused, _ = compare(driver, f"{TP} {custom_loss('loss_that_materializes')}")
        assert fused.fused_calls and not fused.warnings

    @pytest.mark.parametrize(
        "loss",
        [
            *("loss_that_reads_first", "loss_that_scales_the_sum"),
            *("loss_that_adds_the_sum", "loss_that_sums_rows"),
        ],
    )
    def test_under_strict_any_other_read_is_an_error(self, driver, monkeypatch, loss):
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        with pytest.raises(RuntimeError, match="materialize"):
            driver.run(f"{TP} {custom_loss(loss)} {driver.both_flags}")

    def test_a_custom_callback_of_a_pass_gets_real_logits(self, driver, monkeypatch):
        def scorer(logits, stock=driver.scorers.get_log_probs_and_entropy, **arguments):
            return stock(logits.clamp(min=-1e4), **arguments)

        monkeypatch.setattr(driver.actor, "get_log_probs_and_entropy", scorer)
        fused, _ = compare(driver, f"{TP} {GRPO}")
        (warning,) = fused.warnings
        assert "callback of forward_only may read" in warning

    def test_a_schedule_plan_stays_stock(self, driver):
        """The plan itself needs a GPU, so the ordinary schedule runs in its place."""
        from megatron.core.pipeline_parallel import schedules

        def ask_for_a_plan(actor):
            actor.model[0].config.overlap_moe_expert_parallel_comm = True

        def without_plan(*, model, forward_only, **options):
            with mock.patch.object(model[0].config, "overlap_moe_expert_parallel_comm", False):
                return schedule(model=model, forward_only=forward_only, **options)

        schedule = schedules.forward_backward_no_pipelining
        with mock.patch.object(schedules, "forward_backward_no_pipelining", without_plan):
            fused, _ = compare(driver, f"{TP} {GRPO}", prepare=ask_for_a_plan)
        assert_stock(fused, "--overlap-moe-expert-parallel-comm")

    def test_a_critic_only_warns_even_under_strict(self, driver, monkeypatch):
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        fused, _ = compare(driver, TP, role="critic", advantage_estimator="ppo")
        assert_stock(fused, "critic")

    def test_strict_lets_a_fused_run_pass(self, driver, monkeypatch):
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        assert_fused(*compare(driver, f"{CP} {GRPO}", **ALL_GATHER, **EMPTY_RANK))

    def test_strict_refuses_the_stock_head(self, driver, monkeypatch):
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        with pytest.raises(RuntimeError, match="would stay stock.*first rollout"):
            driver.run(f"{TP} {GRPO} {driver.step_flag}")

    def test_the_budget_reaches_the_head(self, driver, monkeypatch):
        monkeypatch.setenv("MEGATRON_XENT_BUDGET_MB", "0.5")
        fused, stock = compare(driver, f"{TP} {GRPO}", lengths=LONG)
        assert_fused(fused, stock, budget=0.5)
        assert {logits._source.linear.memory_budget for logits, *_ in fused.fused_calls} == {2**19}
        assert all(
            4 * labels.numel() * VOCABULARY // 2 > 2**19 for _, labels, _ in fused.fused_calls
        )

    def test_a_variable_samples_the_backward(self, driver, monkeypatch):
        from tests.support.megatron_training import assert_sampled

        exact = driver.run(f"{TP} {GRPO} {driver.both_flags}")
        monkeypatch.setenv("MEGATRON_XENT_BACKWARD_SAMPLES", "32")
        run = driver.run(f"{TP} {GRPO} {driver.both_flags}")
        torch.testing.assert_close(run.passes[0], exact.passes[0], atol=0, rtol=0)
        assert_sampled(run.gradients[0], exact.gradients[0], 32)
        _, of_the_loss = run.lines  # the first is of a log-prob pass
        assert "32 samples a token" in of_the_loss

    def test_a_variable_permits_fp8(self, driver, monkeypatch):
        monkeypatch.setenv("MEGATRON_XENT_FP8_BACKWARD", "1")
        _, of_the_loss = driver.run(f"{TP} {GRPO} {driver.both_flags}").lines
        assert "no FP8 backward, since the head is in float32" in of_the_loss

    @pytest.mark.parametrize(
        ("owner", "name", "moved"),
        [
            ("steps", "forward_only", lambda f: None),
            ("steps", "train_one_step", lambda: None),
            ("losses", "policy_loss_function", lambda: None),
            ("scorers", "get_responses", lambda logits: None),
            ("scorers", "get_log_probs_and_entropy", None),
        ],
    )
    def test_another_version_is_refused(self, driver, monkeypatch, owner, name, moved):
        if moved is None:  # the same, with one more option
            stock = getattr(driver.scorers, name)
            moved = functools.partial(stock)
            signature = inspect.signature(stock)
            *old, last = signature.parameters.values()
            moved.__signature__ = signature.replace(
                parameters=[*old, last, last.replace(name="new")]
            )
        monkeypatch.setattr(getattr(driver, owner), name, moved)
        before = dict(vars(driver.steps)), dict(vars(driver.losses))
        with driver.as_a_new_process():
            adapter = importlib.import_module(f"megatron_xent.frameworks.{driver.name}")
            assert adapter.__all__ == ["hook"]
            with pytest.raises(RuntimeError, match=f"{name}.*tried with {driver.name} 0"):
                adapter.hook(mock.Mock(), [], "")
            assert (vars(driver.steps), vars(driver.losses)) == before
