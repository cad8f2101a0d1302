"""Single calls of a Megatron model, outside any schedule."""

from tests.support.megatron_models import SHARDED, build_model, make_batch, without

# isort: split
from megatron_xent.mcore import patch_model


def inputs_of(batch):
    return without(batch, "labels", "loss_mask")


def logits_of(model):
    return model(**without(make_batch(), "labels", "loss_mask"))


def lazy_model(setup=SHARDED, **options):
    model = build_model(setup)
    patch_model(model, lazy_logits=True, announce=True, **options)
    return model


def step(model, batch, weights, entry="__call__"):
    model.zero_grad(set_to_none=True)
    losses = getattr(model, entry)(**batch)
    ((losses * weights).sum() / 37).backward()
    return losses.detach(), [p.grad.clone() for p in model.parameters() if p.grad is not None]
