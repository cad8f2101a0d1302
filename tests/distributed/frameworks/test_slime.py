"""slime's own actor, stock against fused."""

import datetime
from unittest import mock

import pytest
import torch

from megatron_xent import Support

pytest.register_assert_rewrite("tests.distributed.frameworks.slime_cases")

from tests.distributed.frameworks.slime_actor import VOCABULARY, Driver  # noqa: E402
from tests.distributed.frameworks.slime_cases import (  # noqa: E402
    ALL_GATHER,
    BF16,
    CP,
    EMPTY_RANK,
    GRPO,
    RECOMPUTE,
    TP,
    Cases,
    assert_fused,
    assert_stock,
    compare,
    on_policy_kls,
)

TOP_P = "--rollout-top-p 0.9"
# A tool's tokens have empty sets, and the longest here takes the head's masked product.
NUCLEUS_SIZES = [3, 40, 0, 1, 900, 7, 17]


def nuclei(data):
    """Sets of random ids. Every other one holds its label, and one sample's record stops early."""
    generator = torch.Generator().manual_seed(0)
    all_ids, all_offsets = [], []
    for sample, (tokens, size) in enumerate(
        zip(data["tokens"], data["response_lengths"], strict=True)
    ):
        ids, offsets = [], [0]
        for place, label in enumerate(tokens[len(tokens) - size :].tolist()):
            count = NUCLEUS_SIZES[(sample + place) % len(NUCLEUS_SIZES)]
            others = torch.randperm(VOCABULARY, generator=generator)[:count].tolist()
            ids += {*others, label} if count and place % 2 else others
            offsets.append(len(ids))
        offsets = offsets[:3] if sample == 4 else offsets
        all_ids.append(torch.tensor(ids, dtype=torch.int32) if sample % 3 else ids)
        all_offsets.append(torch.tensor(offsets, dtype=torch.int32) if sample % 3 else offsets)
    return {"rollout_top_p_token_ids": all_ids, "rollout_top_p_token_offsets": all_offsets}


class Slime(Driver):
    name = "slime"
    scorers_module = losses_module = "backends.megatron_utils.loss"
    sampling = TOP_P

    def __init__(self):
        super().__init__()
        accelerator = self.module("utils.accelerator")

        class Cpu(accelerator.CUDAAccelerator):
            def is_available(self):
                return True

            def device(self, index=None):
                return torch.device("cpu")

            def mem_get_info(self, device=None):
                return 1 << 34, 1 << 34

            current_device = device

        accelerator.set_accelerator(Cpu())
        # Only then does it wrap gloo's groups.
        self.actor.register_default_process_group(datetime.timedelta(minutes=5))

    def replacements(self, dtype):
        def fetch(args, data, *_):
            sizes = [args.global_batch_size] * len(data["num_microbatches"])
            return {**data, **nuclei(data), "global_batch_sizes": sizes}

        self.module("utils.misc").load_function.cache_clear()  # it holds the last run's hook
        yield self.actor, "process_rollout_data", fetch
        yield self.actor.train_metric_utils, "log_perf_data", mock.Mock()
        yield self.actor, "register_default_process_group", mock.Mock()


@pytest.fixture(scope="module")
def driver(megatron):
    return Slime()


class TestSlime(Cases):
    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            pytest.param(f"{TP} --sequence-parallel", {}, id="sp"),
            pytest.param(f"{TP} {RECOMPUTE} --entropy-coef 0", {}, id="recompute"),
            pytest.param(CP, {}, id="zigzag"),
            pytest.param(CP, EMPTY_RANK, id="zigzag empty"),
            pytest.param(CP, ALL_GATHER, id="all-gather"),
            pytest.param(CP, ALL_GATHER | EMPTY_RANK, id="all-gather empty"),
        ],
    )
    def test_top_p_is_replayed_from_lists(self, driver, flags, options):
        fused, stock = compare(driver, f"{GRPO} {TOP_P} {flags}", **options)
        assert_fused(fused, stock)
        assert all(isinstance(asked["support"], Support) for *_, asked in fused.fused_calls)

    def test_a_frozen_head(self, driver):
        flags = f"{TP} {GRPO} {TOP_P} --freeze-params-name-list output_layer"
        assert_fused(*compare(driver, flags))

    def test_the_ratio_is_exactly_one_with_top_p(self, driver):
        run = driver.run(f"{TP} {GRPO} {TOP_P} {driver.both_flags}", **BF16)
        assert on_policy_kls(run) == [0, 0]

    def test_alignment_with_the_sampler_stays_stock(self, driver, monkeypatch):
        """The variable's other effects need SGLang, so the model's layers don't see it."""
        from megatron.core.transformer import transformer_layer

        monkeypatch.setattr(transformer_layer, "os", mock.Mock(environ={}))
        monkeypatch.setenv("MEGATRON_USE_SGLANG_FUSED_RESIDUAL_RMS", "1")
        assert_stock(compare(driver, f"{TP} {GRPO}")[0], "the sampler's own rounding")
