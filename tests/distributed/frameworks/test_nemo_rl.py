"""The adapter that docs/frameworks.md shows, in NeMo-RL's own training step, stock against fused.

Its packing, `megatron_forward_backward`, temperature, post-processors and losses are real. They get
a tiny GPT in place of a worker's model. Its workers, Ray and Megatron-Bridge are
mocks, and the model has no attention where sequences are packed or split.
"""

import contextlib
from unittest import mock

import pytest
import torch

from tests.distributed.frameworks.absent import mock_packages
from tests.support.doc_samples import FRAMEWORKS, fenced_blocks, run_sample
from tests.support.megatron_models import LENGTH, RANKS, VOCABULARY, Setup
from tests.support.megatron_training import (
    TOLERANCES,
    Trainer,
    assert_close_in_norm,
    assert_fused,
    watching,
)

# isort: split
from megatron.core import parallel_state

mock_packages(["fastapi", "PIL", "pynvml", "ray", "requests", "rich", "tqdm", "transformers"])
mock_packages(["megatron.bridge", "uvicorn"])
mock_packages(["nemo_rl.models.dtensor", "nemo_rl.models.policy", "nemo_rl.utils.logger"])

from nemo_rl.algorithms.logits_sampling_utils import TrainingSamplingParams  # noqa: E402
from nemo_rl.algorithms.loss import loss_functions  # noqa: E402
from nemo_rl.distributed import model_utils  # noqa: E402
from nemo_rl.distributed.batched_data_dict import BatchedDataDict  # noqa: E402
from nemo_rl.models.megatron import data, train  # noqa: E402

pytestmark = pytest.mark.usefixtures("megatron")
LENGTHS = [LENGTH // 4 + 1, 3, LENGTH // 4 + 5, 6]


@contextlib.contextmanager
def adapted(model):
    """Runs the manual's sample, and undoes its wrapping afterwards."""
    (text,) = (text for _, text in fenced_blocks(FRAMEWORKS) if "from nemo_rl" in text)
    with contextlib.ExitStack() as stack:
        for function in (model_utils.DistributedLogprob, model_utils.ChunkedDistributedLogprob):
            stack.enter_context(mock.patch.object(function, "apply", function.apply))
        run_sample(text)["fuse"](model)
        yield


def rollouts(seed, lengths):
    """Two sequences, whose first two tokens are the prompt."""
    generator = torch.Generator().manual_seed(seed)
    lengths, shape = torch.tensor(lengths), (len(lengths), LENGTH // 2)
    places = torch.arange(shape[1])
    noise = torch.randn(4, *shape, generator=generator)
    return BatchedDataDict(
        input_ids=torch.randint(VOCABULARY, shape, generator=generator),
        input_lengths=lengths,
        token_mask=((places >= 2) & (places < lengths[:, None])).float(),
        sample_mask=torch.ones(len(lengths)),
        advantages=noise[0],
        prev_logprobs=noise[1] - 8,
        generation_logprobs=noise[2] - 8,
        reference_policy_logprobs=noise[3] - 8,
    )


def causal_mask_and_positions(data, **options):
    """Megatron-LM's function for this is not in megatron-core."""
    return None, None, torch.arange(data.shape[1]).expand_as(data).cuda()


def run(setup, loss, fused, *, fuse_loss=False, chunk_size=None, top_k=None):
    """A log-prob pass and a training step, over two micro-batches."""
    trainer = Trainer(setup, None)
    (model,), record = trainer.models, trainer.run
    packing = {"enabled": setup.packed, "fuse_loss": fuse_loss}
    config = {"sequence_packing": packing, "logprob_chunk_size": chunk_size}
    sampling = TrainingSamplingParams(temperature=0.7, top_k=top_k)

    def step(post_processor, forward_only):
        batches = data.make_processed_microbatch_iterator(
            (rollouts(seed, LENGTHS[seed : seed + 2]) for seed in (0, 2)),
            config,
            seq_length_key="input_lengths",
            pad_individual_seqs_to_multiple_of=2 * setup.cp * setup.tp,
            pad_packed_seq_to_multiple_of=1,
            straggler_timer=None,
            pad_full_seq_to=LENGTH if setup.pp > 1 else None,
        )
        return train.megatron_forward_backward(
            model,
            batches,
            num_microbatches=2,
            seq_length=LENGTH,
            mbs=1 if setup.packed else 2,
            post_processing_fn=post_processor,
            forward_only=forward_only,
            global_valid_seqs=torch.tensor(len(LENGTHS)).cuda(),
            global_valid_toks=torch.tensor(sum(LENGTHS)).cuda(),
            sampling_params=sampling,
        )

    with (
        watching(record, VOCABULARY // setup.tp),
        adapted(model) if fused else contextlib.nullcontext(),
        mock.patch.object(data, "get_ltor_masks_and_position_ids", causal_mask_and_positions),
    ):
        with torch.no_grad():
            record.losses = step(train.LogprobsPostProcessor(config, sampling), True)
        model.zero_grad_buffer()
        record.metrics = step(train.LossPostProcessor(loss, config, 2, True, sampling), False)
    record.gradients = {name: x.main_grad.clone() for name, x in model.named_parameters()}
    return record


GRPO = loss_functions.ClippedPGLossFn(loss_functions.ClippedPGLossConfig())
PACKED = Setup(tp=RANKS, packed=True, model={"position_embedding_type": "none"})
CASES = {
    "padded": (Setup(tp=RANKS), GRPO, {}),
    "padded-sp-chunked": (Setup(tp=RANKS, sp=True), GRPO, {"chunk_size": 4}),
    "packed": (PACKED, GRPO, {}),
    "packed-sp": (PACKED.but(sp=True), GRPO, {}),
    "packed-sp-one-loss": (PACKED.but(sp=True), GRPO, {"fuse_loss": True}),
    "packed-chunked": (PACKED, GRPO, {"chunk_size": 4}),
    "packed-sft": (PACKED.but(sp=True, tied=True), loss_functions.NLLLossFn(), {}),
    "packed-context": (PACKED.but(tp=RANKS // 2, cp=2), GRPO, {}),
    "packed-pipeline": (PACKED.but(tp=RANKS // 2, pp=2), GRPO, {}),
}


@pytest.mark.parametrize(("setup", "loss", "options"), CASES.values(), ids=CASES)
def test_it_trains_as_stock_does(setup, loss, options):
    stock, fused = (run(setup, loss, it, **options) for it in (False, True))
    assert_fused(fused, stock)
    token_tolerance, tolerance = TOLERANCES[setup.dtype]
    assert len(stock.losses) == len(stock.metrics) == 2 * parallel_state.is_pipeline_last_stage()
    torch.testing.assert_close(fused.losses, stock.losses, atol=token_tolerance, rtol=0)
    torch.testing.assert_close(fused.metrics, stock.metrics, atol=token_tolerance, rtol=tolerance)
    assert any(gradient.any() for gradient in stock.gradients.values())
    for name, gradient in stock.gradients.items():
        assert_close_in_norm(fused.gradients[name], gradient, tolerance, name)


def test_what_the_adapter_does_not_cover_is_an_error():
    with pytest.raises(RuntimeError, match="materialize"):
        run(PACKED, GRPO, True, top_k=5)
