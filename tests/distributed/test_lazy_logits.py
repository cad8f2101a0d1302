"""LazyLogits under tensor and sequence parallelism, against the unsharded layer in fp64."""

import pytest
import torch
import torch.distributed as dist

import megatron_xent as mx
from megatron_xent._inputs.shard import Shard
from tests.support import reference
from tests.support.full_size import own_part
from tests.support.lazy_chains import run_chain, score
from tests.support.lazy_losses import LOSSES
from tests.support.reference import GRADIENT_ERROR, assert_values, uneven
from tests.support.sharded import WIDTH, Sharded

FP32, FP64 = torch.float32, torch.float64

# Each gives the logits of a product of shape [S, B], or its labels if those get a last dimension.
VIEWS = {
    "whole": lambda x: x,
    "flat": lambda x: x.flatten(0, 1)[None],  # sequence parallelism needs no gather for this
    "batch first": lambda x: x.transpose(0, 1)[:, :-1],
}


@pytest.fixture(params=[False, True], ids=["tp", "sp"])
def make_case(request, device, group):
    def make(**options):
        return Sharded(device, group, **{"sequence_parallel": request.param, **options})

    return make


def lazy_of(case, **options):
    return mx.LazyLogits(case.logits(**options))


def labels_of(case, view):
    return VIEWS[view](case.labels[..., None])[..., 0]


def losses_of(lazy, labels):
    return mx.cross_entropy(lazy, labels, reduction="none")


@pytest.mark.parametrize("writes", [False, True])
def test_random_chains(make_case, group, writes):
    for seed in range(10):
        case = make_case(shape=(6, 2), width=20, dtype=FP64, seed=seed)
        pairs, log = run_chain(seed, lazy_of(case), case.exact_logits().clone(), writes)
        ours, expected = score(pairs, log, 20 * group.size(), group.size())
        torch.testing.assert_close(ours, expected, atol=1e-10, rtol=0, msg=str(log))
        if expected.requires_grad:
            case.compare(ours, expected)


@pytest.mark.parametrize("view", ["flat", "batch first"])
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss(make_case, group, name, view):
    real_ids = WIDTH * group.size() - 7
    case = make_case(softcap=9.0, temperature=0.8, vocab_size=real_ids)
    teacher = make_case(seed=3, vocab_size=real_ids)
    logits = (lazy_of(case), lazy_of(teacher), case.exact_logits(), teacher.exact_logits())
    case.compare(*LOSSES[name](*(VIEWS[view](x) * 1.5 for x in logits), labels_of(case, view)))
    assert teacher.leaves[1].grad is None


@pytest.mark.parametrize("view", VIEWS)
def test_a_teacher_whose_hidden_states_are_laid_out_the_other_way(make_case, view):
    case = make_case()
    teacher = make_case(seed=3, sequence_parallel=not case.options["sequence_parallel"])
    logits = (lazy_of(case), lazy_of(teacher), case.exact_logits(), teacher.exact_logits())
    case.compare(*LOSSES["jsd"](*map(VIEWS[view], logits), labels_of(case, view)))


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("view", VIEWS)
def test_streaming_and_skipping(make_case, view):
    case = make_case(shape=(240, 2))
    case.labels[100:130] = -100
    labels = labels_of(case, view)
    loss = mx.cross_entropy(VIEWS[view](lazy_of(case, memory_budget=WIDTH * 900)), labels)
    expected = reference.cross_entropy(VIEWS[view](case.exact_logits()), labels)
    case.compare(loss[None], expected[labels >= 0].mean()[None])


def test_packed_sequences_gather_the_hidden_states_once(make_case, group, monkeypatch):
    """One sequence is empty, and one crosses the ranks' slices."""
    case, gathered, start_gather = make_case(shape=(24, 1)), [], Shard.start_gather

    def counting(shard, tensor, *args, **kwargs):
        gathered.append(tensor.dtype == torch.bfloat16 and tensor.shape[-1] == 48)
        return start_gather(shard, tensor, *args, **kwargs)

    monkeypatch.setattr(Shard, "start_gather", counting)
    lazy, labels = lazy_of(case).transpose(0, 1), case.labels.T
    parts = [
        losses_of(lazy.narrow(1, start, length), labels.narrow(1, start, length))
        for start, length in ((0, 5), (5, 0), (5, 14), (19, labels.shape[1] - 19))
    ]
    case.compare(torch.cat(parts, 1).T, reference.cross_entropy(case.exact_logits(), case.labels))
    assert sum(gathered) == (case.options["sequence_parallel"] and group.size() > 1)


def test_each_sequence_may_have_its_own_backward(make_case):
    case = make_case(dtype=FP32)
    lazy, upstream = lazy_of(case), uneven(case.labels)
    for part in (slice(0, 5), slice(5, None)):
        losses_of(lazy[part], case.labels[part]).backward(upstream[part])
    reference.cross_entropy(case.exact_logits(), case.labels).backward(upstream.double())
    case.assert_gradients()


@pytest.mark.parametrize("view", VIEWS)
def test_a_temperature_for_each_token(make_case, view):
    case = make_case()
    labels = labels_of(case, view)
    each = 0.5 + uneven(labels).abs()
    lazy = VIEWS[view](lazy_of(case)).with_temperature(each)
    real = VIEWS[view](case.exact_logits()) / each[..., None]
    ours = torch.cat([losses_of(lazy, labels), losses_of(lazy[:, 1:], labels[:, 1:])], 1)
    expected = reference.cross_entropy(real, labels)
    case.compare(ours, torch.cat([expected, expected[:, 1:]], 1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_metric_first_leaves_the_gradient_whole(make_case, mode):
    case = make_case()
    lazy, labels = lazy_of(case), case.labels[1:]
    with mode():
        old = losses_of(lazy[1:], labels)
    ours = losses_of(lazy[1:], labels) - old / 4 - losses_of(lazy.detach()[1:], labels) / 4
    new = reference.cross_entropy(case.exact_logits()[1:], labels)
    case.compare(ours, new - new.detach() / 2)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("into_main_grad", [False, True])
def test_materialize(make_case, group, view, into_main_grad):
    """Where there are several ranks, the last has only padding."""
    real_ids = max(WIDTH * (group.size() - 1), WIDTH) - 7
    case = make_case(dtype=FP32, softcap=9.0, vocab_size=real_ids)
    weight = case.leaves[1]
    weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False
    values = VIEWS[view](lazy_of(case, accumulate_into_main_grad=into_main_grad)).materialize()
    whole = VIEWS[view](case.exact.logits(softcap=9.0))
    is_real = torch.arange(whole.shape[-1], device=whole.device) < real_ids
    upstream = uneven(whole)

    def own(x):
        return own_part(x.movedim(-1, 0), group).movedim(0, -1)

    values.backward(own(upstream))
    whole.backward(upstream.double() * is_real)
    assert_values(values[..., own(is_real)], own(whole)[..., own(is_real)], FP32)
    assert not values[..., ~own(is_real)].exp().any()
    if into_main_grad:
        assert weight.grad_added_to_main_grad and not weight.grad.any()
        weight.grad = weight.main_grad
    case.assert_gradients()


def test_the_caller_may_sum_the_hidden_states_gradient(device, group):
    case = Sharded(device, group, dtype=FP32, reduce_hidden_grad=False)
    labels = labels_of(case, "batch first")
    losses_of(VIEWS["batch first"](lazy_of(case)), labels).sum().backward()
    reference.cross_entropy(VIEWS["batch first"](case.exact_logits()), labels).sum().backward()
    dist.all_reduce(case.leaves[0].grad, group=group)
    case.assert_gradients()


def test_autocast_is_kept_through_a_gather(make_case, device):
    case = make_case()
    case.leaves = [x.detach().float().requires_grad_() for x in case.leaves]
    with torch.autocast(device.type, torch.bfloat16):
        lazy = lazy_of(case)
    with torch.no_grad():
        assert lazy[1:].materialize().dtype == torch.bfloat16
    expected = reference.cross_entropy(case.exact_logits(), case.labels)[1:]
    case.compare(losses_of(lazy[1:], case.labels[1:]), expected, GRADIENT_ERROR[torch.bfloat16])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("index", range(3), ids=["hidden", "weight", "bias"])
def test_a_write_on_one_rank_is_an_error_on_all(make_case, group, view, index):
    case = make_case()
    lazy = VIEWS[view](lazy_of(case))
    if group.rank() == group.size() - 1:
        case.leaves[index].data.mul_(2)
    with pytest.raises(RuntimeError, match="has been overwritten"):
        mx.cross_entropy(lazy, labels_of(case, view)).backward()


def test_one_rank_alone_may_take_views_and_be_refused(make_case, group):
    case = make_case()
    lazy = lazy_of(case)
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="`max` needs the values of LazyLogits"):
            (lazy.transpose(0, 1).reshape(-1, WIDTH)[[3, 1]].float() / 2).max()
    expected = reference.cross_entropy(case.exact_logits(), case.labels)
    case.compare(losses_of(lazy, case.labels), expected)


def test_ranks_that_take_other_tokens_or_factors_are_refused(make_case, several_ranks):
    case, rank = make_case(), min(several_ranks.rank(), 1)
    lazy = lazy_of(case)
    for differing in (lazy[rank : rank + 4], lazy[:4] * (1 + rank)):
        with pytest.raises(ValueError, match="rank"):
            mx.cross_entropy(differing, case.labels[:4]).backward()
