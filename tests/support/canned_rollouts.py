"""Runs a module, such as the launcher on `train_rl.py`, with fixed rollouts and no sampler.

python -m tests.support.canned_rollouts MODULE [its arguments]
"""

import random
import runpy
import sys

import torch

from scripts.shims import cpu_megatron
from tests.support.megatron_rl import mock_unused_packages, rl_utils

PAD, EOD = 298, 299


def rollouts(model, inference_model, optimizer, prompts, group_size):
    from megatron.rl.agent.api import RolloutGroup, TokenRollout

    draw = random.Random(0)

    def rollout(reward):
        tokens = [*draw.choices(range(PAD), k=draw.randint(4, 7)), EOD]
        return TokenRollout(
            trajectory=[tokens],
            reward=reward,
            generation_mask=[[place > 1 for place in range(len(tokens))]],
            logprobs=[[-5.0] * (len(tokens) - 2)],
            env_id="canned",
            # Only the dev branch needs these.
            policy_epoch=[[(0, 0)]],
            kv_cache_epoch=[[(0, 0)]],
            num_evictions=[0],
        )

    each = [[rollout(float(it)) for it in range(group_size)] for _ in range(prompts)]
    groups = [RolloutGroup(rollouts=group) for group in each]
    has_ledger = hasattr(rl_utils().get_rl_runtime_state(), "request_ledger")
    return (groups, {}) if has_ledger else groups


def attend_across_sequences():
    """Only Transformer Engine's attention takes packed sequences."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    stock = DotProductAttention.forward

    def forward(self, query, key, value, mask, packed_seq_params=None, **options):
        operands = (it[:, None] for it in (query, key, value))
        return stock(self, *operands, mask, **options)

    DotProductAttention.forward = forward


if __name__ == "__main__":
    mock_unused_packages()
    if not torch.cuda.is_available():
        cpu_megatron.install(pretrain=True)
        attend_across_sequences()
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

    NullTokenizer.bos_id = None
    module = rl_utils()
    module.get_environment_rollouts = rollouts
    module.maybe_log_training_metrics = module.rl_inference_interface_shutdown = lambda **_: None
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
