"""No weight trains by accident, or on other values than the model had, or past a hook."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.megatron_models import (
    RANKS,
    SHARDED,
    build_model,
    make_batch,
    needs_ranks,
    without,
)
from tests.support.megatron_training import (
    TOLERANCES,
    Trainer,
    assert_close_in_norm,
    assert_same_training,
    call_model,
    watch,
)

# isort: split
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

import megatron_xent as mx
from megatron_xent.mcore import model_logits, patch_model

pytestmark = pytest.mark.usefixtures("megatron")


def inputs_and_labels():
    batch = make_batch()
    return without(batch, "labels", "loss_mask"), batch["labels"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_old_policy_that_is_scored_later_does_not_train(mode):
    def log_prob(logits, labels):
        if torch.is_tensor(logits):
            return -vocab_parallel_cross_entropy(logits.clone(), labels)
        return mx.token_stats(logits, labels.T).log_prob.T

    def ppo(logits_of):
        def call(model, batch):
            inputs, labels = without(batch, "labels", "loss_mask"), batch["labels"]
            with mode():
                old = logits_of(model, **inputs)

            def ratio(new):
                return (log_prob(new, labels) - log_prob(old, labels)).exp()

            return logits_of(model, **inputs), ratio

        return Trainer(SHARDED, None, call=call).train()

    assert_same_training(ppo(model_logits), ppo(lambda model, **inputs: model(**inputs)))


WRITES = {
    "data": lambda weight, trainer: weight.data.mul_(1.01),
    "one row": lambda weight, trainer: weight.data[101].zero_(),
    "assignment": lambda weight, trainer: setattr(weight, "data", weight.data * 2),
    "the last rank's": lambda weight, _: dist.get_rank() == RANKS - 1 and weight.data.neg_(),
    "optimizer": lambda weight, trainer: trainer.step(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_write_that_autograd_cannot_see_is_an_error(write, mode):
    trainer = Trainer(SHARDED.but(dtype=torch.bfloat16, steps=2), None, optimizer={"lr": 0.5})
    (inputs, labels), weight = inputs_and_labels(), trainer.chunks[0].output_layer.weight
    with mode():
        logits = model_logits(trainer.models[0], **inputs)
    before = mx.cross_entropy(logits, labels.T)
    WRITES[write](weight, trainer)
    if write == "assignment" and mode is torch.no_grad:  # which has left it the old storage
        assert mx.cross_entropy(logits, labels.T) == before
        return
    with pytest.raises(RuntimeError, match="the weight of `logits` has been overwritten"):
        mx.cross_entropy(logits, labels.T)


def test_and_so_is_one_to_the_hidden_states():
    inputs, labels = inputs_and_labels()
    logits = model_logits(build_model(), **inputs)
    logits.hidden.data.mul_(2)
    with pytest.raises(RuntimeError, match="the hidden of `logits` has been overwritten"):
        mx.cross_entropy(logits, labels.T)


@pytest.mark.parametrize("use", [mx.token_stats, lambda logits, _: logits.materialize()])
def test_and_one_behind_a_framework_s_logits(use):
    model, (inputs, labels) = build_model(), inputs_and_labels()
    patch_model(model, lazy_logits=True)
    logits = model(**inputs)
    model.output_layer.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="has been overwritten"):
        use(logits, labels)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow_if("inductor")
@torch.no_grad()
def test_and_one_within_the_loss_s_compiled_graph(backend):
    def write_and_score(logits, labels):
        logits.weight.mul_(2)
        return mx.cross_entropy(logits, labels)

    inputs, labels = inputs_and_labels()
    logits = model_logits(build_model(), **inputs)
    with torch.compiler.set_stance("default"), pytest.raises(RuntimeError, match="overwritten"):
        torch.compile(write_and_score, backend=backend, fullgraph=True)(logits, labels.T)


REPLACEMENTS = {
    "shifted": lambda it: (dataclasses.replace(it, hidden=it.hidden[:-1]), slice(1, None)),
    "normalised": lambda it: (dataclasses.replace(it, weight=F.normalize(it.weight)), slice(None)),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
@pytest.mark.parametrize("compiled", ["nothing", "the loss", "both"])
def test_an_operand_may_be_replaced_on_purpose(replacement, compiled):
    def loss(logits, rows):
        return mx.cross_entropy(logits, labels.T[rows])

    def both(logits):
        return loss(*REPLACEMENTS[replacement](logits))

    (inputs, labels), options = inputs_and_labels(), {"backend": "aot_eager", "fullgraph": True}
    logits = model_logits(build_model(), **inputs)
    expected = both(mx.LinearLogits(logits.hidden, logits.weight, group=logits.group))
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        if compiled == "the loss":
            actual = torch.compile(loss, **options)(*REPLACEMENTS[replacement](logits))
        else:
            actual = (torch.compile(both, **options) if compiled == "both" else both)(logits)
    assert actual == expected


@torch.inference_mode()
def test_and_one_to_an_inference_tensor():
    model, (inputs, labels) = build_model(), inputs_and_labels()
    logits = model_logits(model, **inputs)
    kept = dataclasses.replace(logits, weight=logits.weight.clone())
    before = mx.cross_entropy(logits, labels.T)
    model.output_layer.weight.mul_(2)
    assert mx.cross_entropy(kept, labels.T) == before
    with pytest.raises(RuntimeError, match="has been overwritten"):
        mx.cross_entropy(logits, labels.T)


@pytest.mark.parametrize("term", ["z_loss", "label_smoothing"])
def test_a_term_of_the_patch_is_never_dropped(term):
    model, (inputs, labels) = patch_model(build_model(), **{term: 0.1}), inputs_and_labels()
    with pytest.raises(RuntimeError, match=f"{term} cannot be applied"):
        model_logits(model, **inputs)
    with watch(model):  # handed back to the model's own loss, they get it
        model.compute_language_model_loss(labels, model(**inputs).transpose(0, 1)).sum().backward()
    model.zero_grad()
    logits = model(**inputs)
    with pytest.raises(RuntimeError, match=f"{term} cannot be applied"):
        vocab_parallel_cross_entropy(logits, labels).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.no_grad():
        model_logits(model, **inputs)
    model_logits(model.eval(), **inputs)


def node_of(weight):
    return torch.autograd.graph.get_gradient_edge(weight).node


def double_in_place(weight):
    weight.grad.mul_(2)


HOOKS = {
    "tensor": lambda weight: weight.register_hook(lambda gradient: 2 * gradient),
    "accumulated": lambda weight: weight.register_post_accumulate_grad_hook(double_in_place),
    "node": lambda weight: node_of(weight).register_prehook(lambda gradients: (2 * gradients[0],)),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("tied", [False, True])
def test_a_hook_that_comes_after_forward_changes_the_gradient(hook, tied):
    def train(options):
        handles = []

        def call(model, batch):
            for handle in handles:
                handle.remove()
            result, chunk = call_model(model, batch), model.module
            own = chunk.shared_embedding_or_output_weight() if tied else chunk.output_layer.weight
            handles[:] = [HOOKS[hook](own)]
            return result

        return Trainer(SHARDED.but(tied=tied), options, call=call).train()

    assert_same_training(train({}), train(None))


def test_a_hook_after_the_node_sees_the_gradient():
    trainer, seen = Trainer(SHARDED, {}), []
    weight = trainer.chunks[0].output_layer.weight
    node_of(weight).register_hook(lambda _, gradients: seen.append(gradients[0].to_dense().clone()))
    trainer.step()
    assert_close_in_norm(sum(seen), weight.main_grad, TOLERANCES[torch.float32][1])


@needs_ranks
@pytest.mark.parametrize("what", ["labels", "loss_mask", "hidden", "hidden, by forward"])
def test_ranks_of_a_patched_model_that_differ_are_refused(what):
    trainer, batch = Trainer(SHARDED, {}), make_batch()
    (model,), (chunk,) = trainer.models, trainer.chunks
    if dist.get_rank() and what in batch:
        batch[what] = batch[what].flip(1)
    elif dist.get_rank():
        chunk.decoder.register_forward_hook(lambda module, args, hidden: hidden.flip(0))
    with pytest.raises(ValueError, match="must be the same on every rank"):
        (chunk.forward if "forward" in what else model)(**batch).sum().backward()
    assert not any(parameter.main_grad.any() for parameter in model.parameters())
