"""miles' own actor, stock against fused."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.register_assert_rewrite("tests.distributed.frameworks.slime_cases")

from tests.distributed.frameworks.slime_actor import LONG, Driver  # noqa: E402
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

    def test_true_on_policy_stays_stock(self, driver):
        fused, _ = compare(driver, f"{TP} {GRPO}", true_on_policy_mode=True, lengths=LONG, **BF16)
        assert_stock(fused, "--true-on-policy-mode")
