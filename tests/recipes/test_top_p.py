"""The top-k and top-p recipe, against a sampler's cuts on whole logits in fp64."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_xent as mx
from tests.support import nucleus
from tests.support.doc_samples import recipe
from tests.support.reference import assert_gradients, assert_values, make_problem, uneven

SHAPE, VOCAB = (2, 6), 1190
KINDS = {
    "linear": lambda x, w, **options: mx.LinearLogits(x, w, **options),
    "lazy": lambda x, w, **options: mx.LazyLogits(mx.LinearLogits(x, w, **options)),
    "dense": lambda x, w, **options: mx.DenseLogits(x @ w.T, **options),
}


def compare(
    written, meant, device="cpu", dtype=torch.float32, vocab=VOCAB, kind="linear", **options
):
    """Both are a top-k and a top-p. Returns how many ids each counted token may draw from."""
    problem = make_problem(SHAPE, 32, vocab + 10, dtype, device, vocab_size=vocab)
    formula = {"temperature": nucleus.temperatures(SHAPE, device), "vocab_size": vocab}
    exact, actions = problem.exact(), problem.labels
    actions[0, 2] = actions[1, 3] = -100
    allowed = nucleus.allowed_ids(exact.logits(**formula), *meant)
    is_inside = allowed.gather(-1, actions.clamp(min=0)[..., None])[actions >= 0]
    assert allowed.all() or (is_inside.any() and not is_inside.all())

    logits = KINDS[kind](*problem.inputs, **formula)
    actual = recipe("filtered_log_prob")(logits, actions, *written, **options)
    expected = nucleus.log_prob(exact.logits(**formula), actions, allowed)
    torch.autograd.backward([actual, expected], [uneven(actual), uneven(actual).double()])
    assert_values(actual, expected, dtype)
    assert_gradients(problem.inputs, exact.inputs)
    return allowed.sum(-1)[actions >= 0]


@pytest.mark.slow_if("triton")  # the interpreter takes seconds for a top-k
@pytest.mark.parametrize("cuts", [(8, 0.9), (8, 1.0), (900, 0.95), (None, 0.9)], ids=str)
def test_both_cuts_in_bf16(device, cuts):
    compare(cuts, cuts, device, torch.bfloat16)


@pytest.mark.parametrize("off", [-1, 0, None, VOCAB, VOCAB + 5, 1 << 30])
def test_top_k_is_off(off):
    compare((off, 0.9), (None, 0.9), chunk=2)
    compare((off, 1.0), (None, 1.0))


@pytest.mark.parametrize("off", [1, 1.0, None, 0.0])
@pytest.mark.parametrize("top_k", [8, 900, None])
def test_top_p_is_off(top_k, off):
    compare((top_k, off), (top_k, 1.0), chunk=2)


@pytest.mark.parametrize("kind", KINDS)
def test_nuclei_from_a_few_ids_to_most_of_the_vocabulary(kind):
    options = {"vocab_size": 12000} if kind == "lazy" else {}
    sizes = compare((-1, 0.9), (None, 0.9), vocab=12000, kind=kind, chunk=2, **options)
    assert sizes.min() < 4 and ((sizes > 256) & (sizes < 8192)).any() and (sizes > 8192).sum() > 2


def test_a_vocabulary_that_is_narrower_than_the_first_ranking():
    compare((-1, 0.9), (None, 0.9), vocab=100)


@pytest.mark.parametrize("top_k", [-1, 900])
def test_a_batch_without_actions_still_has_a_backward(top_k):
    problem = make_problem(SHAPE, 32, VOCAB, torch.float32, "cpu")
    actions = torch.full(SHAPE, -100)
    log_prob = recipe("filtered_log_prob")(mx.LinearLogits(*problem.inputs), actions, top_k, 0.9)
    log_prob.sum().backward()
    assert not log_prob.any() and not problem.weight.grad.any()


class Storages(TorchDispatchMode):
    """Follows the bytes of the storages that operations return, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak, self.largest = weakref.WeakKeyDictionary(), 0, 0

    def alive(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else (result,):
            is_real = type(tensor) is torch.Tensor and not tensor.is_meta
            if is_real and (storage := tensor.untyped_storage()).nbytes() > 1024:
                self.sizes[storage] = storage.nbytes()
                self.peak = max(self.peak, self.alive())
                self.largest = max(self.largest, storage.nbytes())
        return result


@pytest.mark.parametrize("temperature", [0.3, 30.0], ids=["peaked", "flat"])
def test_nothing_has_an_entry_for_every_token_and_id(temperature):
    tokens, vocab = 320, 8000  # plain torch works in tiles of 128 tokens
    problem = make_problem((tokens,), 4, vocab, torch.float32, "cpu")
    logits = mx.LinearLogits(*problem.inputs, temperature=temperature, memory_budget=1 << 20)
    with Storages() as storages:
        log_prob = recipe("filtered_log_prob")(logits, problem.labels, -1, 0.95, chunk=5)
        held_for_backward = storages.alive()
        log_prob.sum().backward()
    bool_mask = tokens * vocab
    assert 0 < storages.largest < bool_mask and held_for_backward < bool_mask / 2
    assert storages.peak < 2 * bool_mask  # what bf16 logits would take
