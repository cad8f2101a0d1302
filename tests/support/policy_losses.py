"""One policy loss, from a stock model's gathered logits and from `model_logits`."""

import megatron_xent as mx
from tests.support.megatron_calls import inputs_of

# isort: split
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

from megatron_xent.mcore import model_logits

TEMPERATURE = 1.5


def stock_log_probs(logits, temperature=TEMPERATURE):
    """[b, s, V] over the whole vocabulary, from this rank's [b, s, V / tp] logits."""
    return (gather_from_tensor_model_parallel_region(logits).double() / temperature).log_softmax(-1)


def policy_loss_stock(model, batch):
    def losses(logits):
        log_probs = stock_log_probs(logits)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        chosen = log_probs.gather(-1, batch["labels"][..., None])[..., 0]
        return ((-chosen - 0.1 * entropy) * batch["loss_mask"]).float()

    return model(**inputs_of(batch)), losses


def policy_loss_fused(model, batch):
    def losses(logits):
        stats = mx.token_stats(logits, batch["labels"].T, entropy=True)
        return (-stats.log_prob - 0.1 * stats.entropy).T * batch["loss_mask"]

    return model_logits(model, **inputs_of(batch), temperature=TEMPERATURE), losses
