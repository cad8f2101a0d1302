"""A teacher whose shards start at other ids than its student's."""

import contextlib
import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_xent as mx
from megatron_xent._terms.divergence import DivergenceTerm
from megatron_xent.kernels import kernels_for
from tests.support import reference
from tests.support.full_size import own_part
from tests.support.reference import KINDS, ROOMY, assert_values, make_problem, uneven
from tests.support.schedules import streaming
from tests.support.sharded import Sharded

FORMS = ["linear", "dense", "probabilities"]
DEPTH = 24

# For so many ranks: the student's width, the teacher's, and vocab_size.
LAYOUTS = {
    "wider": lambda ranks: (600, 607, 600 * ranks - 5),
    "narrower": lambda ranks: (600, 571, 571 * ranks - 1),
    "one teacher shard": lambda ranks: (600, 600 * ranks + 3, 600 * ranks),
    "one student shard": lambda ranks: (300 * ranks, 300, 300 * ranks - 2),
    "last rank is padding": lambda ranks: (600, 450, 450 * (ranks - 1) + 9),
    "nothing moves": lambda ranks: (600, 640, 590),
}


@pytest.fixture
def group(several_ranks):
    return several_ranks


class Pair(Sharded):
    """A student, and a teacher that has NaN in its padding."""

    def __init__(self, device, group, layout, form, shape=(12, 2), **options):
        width, self.their_width, self.real = LAYOUTS[layout](group.size())
        super().__init__(device, group, shape=shape, width=width, vocab_size=self.real, **options)
        rows, dtype = self.their_width * group.size(), self.leaves[0].dtype
        model = make_problem(self.labels.shape, DEPTH, rows, dtype, device, seed=5, bias=True)
        hidden, weight, bias = (x.detach() for x in model.inputs)
        weight[self.real :] = bias[self.real :] = math.nan
        temperature = 1 + uneven(self.labels).abs()
        own = {"temperature": temperature, "softcap": 20.0, "vocab_size": self.real}
        self.theirs = model.exact().logits(**own).detach()
        if form == "linear":
            is_split = options.get("sequence_parallel", False)
            self.teacher = mx.LinearLogits(
                own_part(hidden, group if is_split else None), own_part(weight, group),
                bias=own_part(bias, group), group=group, sequence_parallel=is_split, **own,
            )  # fmt: skip
        elif form == "dense":
            values = model.logits().detach().transpose(0, 1).contiguous().transpose(0, 1)
            self.theirs = reference.transform(values.double(), **own)
            self.teacher = mx.DenseLogits(own_part(values, group, -1), group=group, **own)
        else:
            values = self.theirs.softmax(-1).float()
            values = torch.nn.functional.pad(values, (0, rows - self.real), value=math.nan)
            self.teacher = mx.Probabilities(own_part(values, group, -1))

    def borrowed_columns(self):
        """For each rank, counted id by id."""
        ids = torch.arange(self.real)
        ours, theirs = ids // len(self.leaves[1]), ids // self.their_width
        return ours[ours != theirs].bincount(minlength=self.group.size()).tolist()

    def column_bytes(self):
        if isinstance(self.teacher, mx.LinearLogits):
            return DEPTH * self.teacher.weight.itemsize + 4
        return self.labels.numel() * self.teacher.values.itemsize

    def borrowed_bytes(self):
        return self.borrowed_columns()[self.group.rank()] * self.column_bytes()

    def beside_borrowed(self, budget):
        return budget + max(self.borrowed_columns()) * self.column_bytes()

    def losses(self, kind, budget=ROOMY, reduction="none"):
        student = self.logits(memory_budget=self.beside_borrowed(budget))
        mixing = {"labels": self.labels, "label_weight": 0.3, "reduction": reduction}
        ours = mx.distillation_loss(student, self.teacher, kind=kind, **mixing).loss
        z = self.exact_logits()
        expected = 0.7 * reference.divergence(kind, z, self.theirs) * (self.labels >= 0)
        expected = expected + 0.3 * reference.cross_entropy(z, self.labels)
        return ours, expected if reduction == "none" else expected.sum()


@contextlib.contextmanager
def watching_plans():
    plans, forward = [], DivergenceTerm.forward
    with mock.patch.object(
        DivergenceTerm, "forward", lambda *it: plans.append(it[0].plan) or forward(*it)
    ):
        yield plans


def watching(name):
    return mock.patch.object(dist, name, wraps=getattr(dist, name))


def test_qwen(device, group):
    """151936 rows against 152064."""
    real, options = 151665, {"vocab_size": 151665}
    student, teacher = (
        make_problem((4,), 8, rows, torch.bfloat16, device, seed=rows, vocab_size=real)
        for rows in (151936 + -151936 % group.size(), 152064)
    )
    alone, sharded = (
        mx.distillation_loss(
            *(
                mx.LinearLogits(it.hidden, own_part(it.weight, among), group=among, **options)
                for it in (student, teacher)
            )
        ).loss
        for among in (None, group)
    )
    exact = student.exact()
    expected = reference.divergence(
        "forward_kl", exact.logits(**options), teacher.exact().logits(**options)
    ).mean()
    torch.autograd.backward([sharded, expected])
    dist.all_reduce(student.weight.grad)
    assert sharded.item() == pytest.approx(alone.item(), rel=1e-6)
    assert_values(sharded, expected, torch.bfloat16)
    reference.assert_gradients(student.inputs, exact.inputs, 5e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("schedule", ["keep", "recompute"])
def test_matches_fp64(device, group, schedule, layout, form):
    kind = KINDS[(list(LAYOUTS).index(layout) + FORMS.index(form)) % len(KINDS)]
    pair = Pair(device, group, layout, form, sequence_parallel=schedule == "recompute")
    with watching_plans() as plans:
        losses = pair.losses(kind, ROOMY if schedule == "keep" else 36000)
    assert str(plans[0]).startswith(schedule)
    pair.compare(*losses, 5e-3)


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["wider", "last rank is padding"])
@pytest.mark.parametrize("frozen", [False, True])
def test_streams_and_skips_tokens(device, group, frozen, layout, form):
    pair = Pair(device, group, layout, form, shape=(480, 2), sequence_parallel=not frozen)
    pair.labels[20:60] = -100
    for leaf in pair.leaves[1:]:
        leaf.requires_grad_(not frozen)
    slab = kernels_for(pair.leaves[0]).slab_dtype(pair.leaves[0].dtype)
    budget = pair.labels.numel() * 300 * slab.itemsize
    with streaming(), watching_plans() as plans, watching("all_to_all_single") as exchange:
        losses = pair.losses("jsd", budget, "none" if frozen else "sum")
        pair.compare(*losses, 5e-3)
    received = sum(call.args[0].nbytes for call in exchange.call_args_list)
    assert len(plans) > 1 and received == pair.borrowed_bytes()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes_and_a_second_backward(device, group, dtype):
    pair = Pair(device, group, "narrower", "linear", dtype=dtype)
    ours, expected = pair.losses("reverse_kl")
    torch.autograd.grad(ours.sum(), pair.leaves, retain_graph=True)
    pair.compare(ours, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["wider", "one student shard", "one teacher shard"])
def test_a_dense_student(device, group, layout, form):
    pair = Pair(device, group, layout, form, dtype=torch.float32)
    whole = pair.whole.logits().detach()
    values, exact = own_part(whole, group, -1).requires_grad_(), reference.exact_leaf(whole)
    student = mx.DenseLogits(values, group=group, vocab_size=pair.real)
    ours = mx.distillation_loss(student, pair.teacher, kind="jsd", reduction="none").loss
    expected = reference.divergence("jsd", exact[..., : pair.real], pair.theirs)
    torch.autograd.backward([ours, expected], [uneven(ours), uneven(ours).double()])
    assert_values(ours, expected, torch.float32)
    assert (values.grad - own_part(exact.grad, group, -1)).norm() < 2e-5 * exact.grad.norm()


@pytest.mark.parametrize(
    ("layout", "form", "kind", "budget"),
    [("wider", "linear", "reverse_kl", 12000), ("narrower", "dense", "forward_kl", ROOMY)],
)
def test_interpreted(device, group, request, layout, form, kind, budget):
    if device.type == "cuda":
        pytest.skip("the kernels are the default here")
    request.getfixturevalue("triton_device")
    pair = Pair(device, group, layout, form, shape=(4, 2))
    pair.compare(*pair.losses(kind, budget * pair.labels.numel() // 8), 5e-3)


@pytest.mark.parametrize("form", ["linear", "probabilities"])
def test_compiled(device, group, form):
    pair = Pair(device, group, "wider", form, sequence_parallel=True)

    def losses(student, teacher):
        return mx.distillation_loss(student, teacher, kind="jsd", reduction="none").loss

    torch.compiler.reset()
    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True)
    with torch.compiler.set_stance("default"):  # Megatron's tests turn it off on a GPU
        ours = compiled(pair.logits(), pair.teacher)
    assert "Compiled" in ours.grad_fn.name()
    pair.compare(ours, reference.divergence("jsd", pair.exact_logits(), pair.theirs), 5e-3)


@pytest.mark.parametrize("form", ["linear", "dense"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_what_is_missing_moves_and_within_the_budget(device, group, layout, form):
    pair, budget = Pair(device, group, layout, form), 36000
    with watching("all_to_all_single") as exchange, watching_plans() as plans:
        pair.losses("forward_kl", budget)[0].sum().backward()
    buffers = [call.args[:2] for call in exchange.call_args_list]
    received = sum(out.nbytes for out, _ in buffers)
    assert received == pair.borrowed_bytes()
    assert bool(buffers) == (layout != "nothing moves")
    assert all(out.nbytes + sent.nbytes <= budget for out, sent in buffers)
    assert plans[0].slab_bytes + plans[0].scratch_bytes <= budget


def test_equal_padding_moves_nothing(device, group):
    logits = Sharded(device, group, vocab_size=600 * group.size() - 5).logits()
    with watching("all_to_all_single") as exchange, watching("all_gather_into_tensor") as gather:
        mx.distillation_loss(logits, logits).loss.backward()
    assert not exchange.called and gather.call_count == 3  # census, statistics and divergence


def test_a_budget_without_room_for_the_borrowed_rows_is_refused(device, group):
    pair = Pair(device, group, "one teacher shard", "linear")
    with pytest.raises(ValueError, match="memory_budget=30000 bytes is too small") as refusal:
        mx.distillation_loss(pair.logits(memory_budget=30000), pair.teacher)
    least = int(re.search(r"one slab \((\d+)\)", str(refusal.value))[1])
    assert least > 600 * pair.column_bytes()
    assert mx.distillation_loss(pair.logits(memory_budget=least), pair.teacher).loss.isfinite()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("rows", r"teacher's number of vocabulary rows.* got \[8, 9"),
        ("rows, and no vocab_size", r"teacher's number of vocabulary rows.* got \[8, 9"),
        ("probabilities", r"teacher's number of vocabulary rows.* got \[8, 9"),
        ("vocab_size", "teacher's vocab_size must be the same"),
        ("hidden size", r"teacher's hidden size must be the same .* got \[4, 5"),
        ("dtype", r"teacher's dtype \(torch.* must be the same"),
        ("bias", "whether the teacher has a bias must be the same"),
        ("top k", r"teacher's K must be the same .* got \[2, 3"),
    ],
)
def test_ranks_whose_teachers_differ_all_raise(device, group, fault, message):
    """Rank 0 sees nothing wrong with its own."""
    extra, real = min(group.rank(), 1), 8 * group.size()
    rows = 8 + extra if fault.startswith(("rows", "probabilities")) else 9
    dtype = torch.bfloat16 if extra and fault == "dtype" else torch.float32
    model = make_problem((2,), 4 + extra * (fault == "hidden size"), rows, dtype, device, bias=True)
    teacher = mx.LinearLogits(
        model.hidden, model.weight, bias=None if extra and fault == "bias" else model.bias,
        vocab_size=None if "no vocab_size" in fault else real - extra * (fault == "vocab_size"),
        group=group,
    )  # fmt: skip
    if fault == "probabilities":
        teacher = mx.Probabilities(model.logits().exp())
    elif fault == "top k":
        top = model.logits().log_softmax(1)[:, :8].topk(2 + extra)
        teacher = mx.TopK(top.indices, top.values)
    with pytest.raises(ValueError, match=message):
        mx.distillation_loss(mx.DenseLogits(torch.zeros(2, 8, device=device), group=group), teacher)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["linear", "dense"])
def test_the_budget_holds(device, group, form):
    tokens, depth, width, budget = 2048, 128, 40000, 100 << 20
    student, model = (
        make_problem((tokens,), depth, rows, torch.bfloat16, device)
        for rows in (width, width + 4000)
    )
    student.weight.requires_grad_(False)
    options = {"group": group, "vocab_size": width * group.size()}
    teacher = mx.LinearLogits(*model.inputs, **options)
    if form == "dense":
        teacher = mx.DenseLogits(model.logits().detach(), **options)
    logits = mx.LinearLogits(*student.inputs, memory_budget=budget, **options)
    for _ in range(2):  # cuBLAS allocates its workspace once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        mx.distillation_loss(logits, teacher, kind="jsd").loss.backward()
    # Three [N, H] tensors in fp32, a few hundred bytes a token, and the allocator's rounding.
    allowance = tokens * (12 * depth + 512) + (4 << 20)
    assert torch.cuda.max_memory_allocated() - before <= budget + allowance
