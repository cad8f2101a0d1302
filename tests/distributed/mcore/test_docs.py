"""The docs' Megatron samples, given the model and the batch that they speak of."""

import pytest
import torch

from tests.support.doc_samples import run_sample, samples
from tests.support.megatron_models import (
    BATCH,
    LENGTH,
    VOCABULARY,
    build_model,
    make_batch,
    token_weights,
)

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.mark.parametrize("text", samples(with_megatron=True))
def test_a_sample_gives_a_loss_to_train_on(device, text):
    model, batch = build_model(), make_batch()
    tokens, positions, labels = batch["input_ids"], batch["position_ids"], batch["labels"]
    width = model.config.hidden_size
    made = run_sample(
        text,
        **dict(model=model, student=model, teacher=build_model(seed=1), config=model.config),
        **dict(tokens=tokens, positions=positions, attention_mask=None, labels=labels),
        **dict(hidden_size=width, padded_vocab_size=VOCABULARY),
        hidden=torch.ones(LENGTH, BATCH, width, device=device),
    )
    if "forward_step" in made:
        batches = iter([(tokens, positions, labels, token_weights(labels))])
        output, loss_func = made["forward_step"](batches, model)
        loss, _ = loss_func(output)
    else:
        loss = made["stats"].log_prob if "stats" in made else made.get("losses", made.get("loss"))
    loss.sum().backward()
    gradient = made.get("layer", model.output_layer).weight.grad
    assert gradient.isfinite().all() and gradient.any()
