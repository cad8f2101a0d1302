"""miles' own actor, stock against fused."""

import contextlib
import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_xent.frameworks import miles_backend

pytest.register_assert_rewrite("tests.distributed.frameworks.slime_cases")

from tests.distributed.frameworks.slime_actor import LONG, VOCABULARY, Driver  # noqa: E402
from tests.distributed.frameworks.slime_cases import (  # noqa: E402
    ALL_GATHER,
    BF16,
    CP,
    EMPTY_RANK,
    GRPO,
    PP,
    TP,
    Cases,
    assert_fused,
    assert_stock,
    compare,
)

BSHD = "--qkv-format bshd"
LAYOUTS = [
    pytest.param(f"{TP} --sequence-parallel", {}, id="sp"),
    pytest.param(f"{TP} {BSHD}", {}, id="bshd"),
    # Stock's masks fail on a rank that holds none of a sample's response.
    pytest.param(CP, {"lengths": LONG}, id="zigzag"),
    pytest.param(f"{CP} {BSHD}", {"lengths": LONG}, id="bshd zigzag"),
    pytest.param(f"{CP} --micro-batch-size 1", ALL_GATHER | {"lengths": LONG}, id="all-gather"),
]


def nuclei(all_tokens, response_lengths):
    """Each sample's ids and offsets. A set holds its label, and some take the masked product."""
    for tokens, size in zip(all_tokens, response_lengths, strict=True):
        ids, offsets = [], [0]
        for label in tokens[len(tokens) - size :].tolist():
            others = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(label))
            ids += {label, *others[: [3, 40, 0, 900, 7][label % 5]].tolist()}
            offsets.append(len(ids))
        yield torch.tensor(ids, dtype=torch.int32), torch.tensor(offsets)


def loss_with_records(args, batch, logits, reduce):
    """Commit c602bcd8c takes the records, although its own losses pass none."""
    from miles.backends.training_utils.loss_hub import logit_processors

    class Record(logit_processors.RolloutSamplingMask):
        def _as_tensors(self):  # as in later commits
            return self.ids, self.offsets

    names = ("unconcat_tokens", "total_lengths", "response_lengths", "max_seq_lens")
    sets = nuclei(batch["unconcat_tokens"], batch["response_lengths"])
    results = logit_processors.get_log_probs_and_entropy(
        logits,
        args=args,
        **{name: batch.get(name) for name in names},
        rollout_sampling_mask=[Record(*own) for own in sets],
    )
    loss = reduce(torch.cat(results["log_probs"]).sin()) + 0 * logits.sum()
    return loss, {"loss": loss.detach()}


class Miles(Driver):
    name = "miles"
    scorers_module = "backends.training_utils.loss_hub.logit_processors"
    losses_module = "backends.training_utils.loss_hub.losses"

    def __init__(self):
        super().__init__()
        torch.cuda.mem_get_info = lambda *_: (1 << 34, 1 << 34)
        self.init_arguments = {"indep_dp_info": self.actor.IndepDPInfo.create_trivial()}

    def replacements(self, dtype):
        from megatron.core import tensor_parallel
        from megatron.core.fusions import fused_cross_entropy

        def exact_cross_entropy(logits, labels, group):
            return tensor_parallel.vocab_parallel_cross_entropy(logits, labels)

        def gather_object(*args, group, real=dist.gather_object, **kwargs):
            """For logs. miles leaves their gloo groups unwrapped, but here all are wrapped."""
            return real(*args, group=getattr(group, "group", group), **kwargs)

        def fetch(args, data, *_, **__):
            return data, contextlib.nullcontext()

        yield self.module("backends.training_utils.data"), "process_rollout_data", fetch
        yield dist, "gather_object", gather_object
        yield self.module("utils.arguments"), "sglang_validate_args", mock.Mock()
        yield (
            self.module("backends.megatron_utils.initialize"),
            "register_hf_config_aliases",
            mock.Mock(),
        )
        for name in ("load_hf_config", "load_tokenizer", "log_perf_data"):
            yield self.actor, name, mock.Mock()
        if dtype == torch.float32:
            # Megatron's fused function rounds the logits' gradient to bf16, even in fp32.
            yield fused_cross_entropy, "fused_vocab_parallel_cross_entropy", exact_cross_entropy


@pytest.fixture(scope="module")
def driver(megatron):
    return Miles()


class TestMiles(Cases):
    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            pytest.param(f"{TP} --sequence-parallel", {}, id="sp"),
            pytest.param(PP, {}, id="pp"),
            pytest.param(CP, {}, id="zigzag"),
            pytest.param(CP, EMPTY_RANK, id="zigzag empty"),
            # With more samples, stock fails in this layout.
            pytest.param(f"{CP} --micro-batch-size 1", ALL_GATHER, id="all-gather"),
        ],
    )
    def test_padded_batches(self, driver, flags, options):
        assert_fused(*compare(driver, f"{GRPO} {BSHD} {flags}", **options))

    @pytest.mark.parametrize(
        "flags", ["--rollout-temperature 0", "--entropy-coef 0 --observe-training-entropy"]
    )
    def test_its_own_options(self, driver, flags):
        assert_fused(*compare(driver, f"{TP} {GRPO} {flags}"))

    @pytest.mark.parametrize(("flags", "options"), LAYOUTS)
    def test_top_p_is_replayed(self, driver, monkeypatch, flags, options):
        scorer = driver.scorers.get_log_probs_and_entropy
        if "rollout_sampling_mask" not in inspect.signature(scorer).parameters:
            pytest.skip("needs a miles whose log-probs take rollout_sampling_mask")
        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        loss = f"--loss-type custom_loss --custom-loss-function-path {__name__}.loss_with_records"
        fused, stock = compare(driver, f"{GRPO} {loss} {flags}", **options)
        assert_fused(fused, stock)
        assert any(asked["support"] for *_, asked in fused.fused_calls)

    def test_true_on_policy_stays_stock(self, driver):
        fused, _ = compare(driver, f"{TP} {GRPO}", true_on_policy_mode=True, lengths=LONG, **BF16)
        assert_stock(fused, "--true-on-policy-mode")

    @pytest.mark.parametrize("backend", ["megatron", "fsdp"])
    def test_the_fsdp_back_end_warns_once_or_under_strict_fails(self, driver, monkeypatch, backend):
        arguments, metrics = map(driver.module, ("utils.arguments", "ray.rollout.metrics"))
        flags = f"train.py --rollout-batch-size 4 --train-backend {backend} {driver.init_flag} "
        flags += f"--custom-rollout-log-function-path {miles_backend.__name__}.check"
        monkeypatch.setattr("sys.argv", flags.split())
        parse = driver.module("backends.fsdp_utils.arguments").load_fsdp_args
        args = parse(arguments.get_miles_extra_args_provider())
        args.load_debug_rollout_data = "a file"  # so that miles computes no metrics

        def end_a_rollout():
            metrics.log_rollout_data(0, args, [], {}, 0.0)

        monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
        refused = pytest.raises(RuntimeError, match="back end is fsdp.*strict")
        with refused if backend == "fsdp" else contextlib.nullcontext():
            end_a_rollout()
        monkeypatch.delenv("MEGATRON_XENT_STRICT")
        with warnings.catch_warnings(record=True, action="always") as caught:
            end_a_rollout()
            end_a_rollout()
        assert ["stays stock" in str(it.message) for it in caught] == [True] * (backend == "fsdp")
        assert miles_backend.check(0, args) is False
