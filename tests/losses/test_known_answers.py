"""Small inputs whose answers are known in closed form. Each stands for a kind of fault."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_xent as mx
from tests.support.known_answers import (
    BASE,
    BASE_DX,
    BASE_ENTROPY,
    BASE_LOSS,
    BASE_P,
    BASE_ROW_LOSSES,
    Rows,
    assert_gradient,
    assert_value,
)


def lists(device, *ids):
    return mx.Support(torch.tensor(ids, device=device), torch.tensor([0, len(ids)], device=device))


def test_the_base_row(device):
    rows = Rows(device, BASE, [3])
    stats = rows.stats(entropy=True)
    (p,) = torch.autograd.grad(stats.logsumexp, rows.weight, retain_graph=True)
    (-stats.log_prob).backward()
    assert_value(-stats.log_prob, BASE_LOSS)
    assert_value(stats.entropy, BASE_ENTROPY)
    assert_gradient(p[:, 0], BASE_P)
    assert_gradient(rows.hidden.grad[0, 0], BASE_DX)


def test_an_upstream_gradient_for_each_token(device):
    rows = Rows(device, BASE, [3, 3])
    rows.losses().backward(torch.tensor([0.0, 2.0], device=device))
    assert_gradient(rows.dz, [0.064117, 0.174289, 0.473766, -0.712171])


def test_upstream_gradients_that_cancel(device):
    rows = Rows(device, BASE, [3, 3])
    rows.losses().backward(torch.tensor([1.0, -1.0], device=device))
    assert rows.dz.abs().max() < 1e-7
    assert_gradient(rows.hidden.grad[:, 0], [BASE_DX, -BASE_DX])


def test_an_upstream_gradient_of_stride_0(device):
    rows = Rows(device, BASE, [3] * 128)
    rows.losses().sum().backward()
    assert_gradient(rows.dz[3], -45.57897)


def test_a_transposed_upstream_gradient(device):
    rows = Rows(device, BASE, [[3] * 3] * 2)
    weights = torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device)
    (rows.losses().T * weights).sum().backward()
    assert_gradient(rows.hidden.grad[..., 0], (BASE_DX * weights.T).tolist())


@pytest.mark.parametrize(
    ("z", "label", "dz"),
    [
        (BASE, 3, [0.079911, 0.130076, 0.116701, -0.326688]),
        ([20, 0, 0], 1, [-8.2446e-8, 4.1223e-8, 4.1223e-8]),
        ([20, 0, 0], 0, [-8.2446e-8, 4.1223e-8, 4.1223e-8]),
    ],
)
def test_backward_on_entropy_alone(device, z, label, dz):
    rows = Rows(device, z, [label])
    entropy = rows.stats(entropy=True).entropy
    for _ in ("kept", "recomputed"):
        assert_gradient(torch.autograd.grad(entropy, rows.weight, retain_graph=True)[0][:, 0], dz)


class Shapes(TorchDispatchMode):
    """Collects the shapes of the tensors that are made, views of `weight` aside."""

    def __init__(self, weight):
        super().__init__()
        self.seen, self._weight = set(), weight.untyped_storage().data_ptr()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.untyped_storage().data_ptr() != self._weight:
            self.seen.add(out.shape)
        return out


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_weight_gets_no_buffer(device, frozen):
    rows = Rows(device, BASE, [3], torch.float32)  # the CPU's GEMMs would copy bf16 to fp32
    rows.weight.requires_grad_(not frozen)
    with Shapes(rows.weight) as shapes:
        rows.losses().backward()
    assert (rows.weight.shape in shapes.seen) != frozen
    assert_gradient(rows.hidden.grad[0, 0], BASE_DX)


def test_a_frozen_hidden_still_trains_the_weight(device):
    rows = Rows(device, BASE, [3])
    rows.hidden.requires_grad_(False)
    rows.losses().backward()
    assert_gradient(rows.dz, [0.032059, 0.087144, 0.236883, -0.356086])


@pytest.mark.parametrize(("top", "dz"), [(7, -0.000911), (5, -0.006693), (30, -math.exp(-30))])
def test_a_confident_token_keeps_its_gradient(device, top, dz):
    rows = Rows(device, [top, 0], [0])
    rows.losses().backward()
    assert_gradient(rows.dz, [dz, -dz], share=0.01)


def test_logits_are_never_rounded(device):
    assert_value(Rows(device, [32.125, 32], [0]).losses(), 0.632599)


@pytest.mark.slow_if("triton")
def test_the_weight_gradient_is_summed_in_fp32(device, is_interpreted):
    tokens = 2048 if is_interpreted else 65536  # either stalls a bf16 running sum
    rows = Rows(device, [0, 0], [0] * tokens, hidden_size=16)
    rows.losses(reduction="sum", memory_budget=tokens * 260).backward()
    assert_gradient(rows.dz, [-tokens / 2, tokens / 2])


def test_no_small_gradient_is_filtered(device):
    rows = Rows(device, [0] * 8192, [0] * 256)
    rows.losses(reduction="sum").backward()
    assert_gradient(rows.dz[1:], 0.03125)


def test_fp16_gradients_are_scaled_before_they_are_rounded(device):
    tokens, vocab = (4096, 131072) if device.type == "cuda" else (1, 8192)
    rows = Rows(device, [0] * vocab, [0] * tokens, torch.float16)
    # The same 1.22e-4 an entry either way, which would be 0 without the loss scale.
    (rows.losses(reduction="mean") * (tokens * vocab / 2**29) * 65536).backward()
    assert_gradient(rows.dz[1:] / tokens, 1.22e-4)


def test_mixed_dtypes_need_autocast(device):
    rows = Rows(device, BASE, [3])
    rows.hidden = rows.hidden.float()
    with torch.autocast(device.type, torch.bfloat16):
        assert_value(rows.losses(), BASE_LOSS)
    with pytest.raises(TypeError, match="hidden has dtype torch.float32, but weight"):
        rows.losses()


def test_close_models(device):
    student, teacher = Rows(device, [32.125, 32], [0]), Rows(device, [32, 32.125], [0])
    loss = mx.distillation_loss(student.logits(), teacher.logits()).loss
    loss.backward()
    assert_value(loss, 0.007802)
    assert_gradient(student.dz, [0.062419, -0.062419])
    assert teacher.weight.grad is None


def test_a_label_far_below_the_top(device):
    rows = Rows(device, [0, 200], [0])
    loss = rows.losses()
    loss.backward()
    assert_value(loss, 200.0)
    assert_gradient(rows.dz, [-1, 1])


@pytest.mark.parametrize("filler", [-120.0, math.nan, math.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_ignored_row_can_hold_anything(device, filler, dtype):
    rows = Rows(device, BASE, [3, -100], dtype)
    with torch.no_grad():
        rows.weight[:, 2], rows.hidden[1] = 1, 0
        rows.hidden[1, 2] = filler
    losses = rows.losses()
    losses.sum().backward()
    assert_value(losses, [BASE_LOSS, 0])
    assert_gradient(rows.dz, [0.032059, 0.087144, 0.236883, -0.356086])
    assert rows.weight.grad.isfinite().all() and not rows.hidden.grad[1].any()


@pytest.mark.parametrize(
    ("vocab", "hidden_size"), [(130, 128), (1, 8), (257, 100), (50257, 8), (130, 2880)]
)
def test_odd_sizes(device, vocab, hidden_size):
    rows = Rows(device, [-20] * vocab, [vocab - 1], hidden_size=hidden_size)
    stats = rows.stats(entropy=True)
    stats.log_prob.backward()
    assert_value(stats.log_prob, -math.log(vocab))
    assert_value(stats.entropy, math.log(vocab))
    assert_gradient(rows.dz, [-1 / vocab] * (vocab - 1) + [1 - 1 / vocab])


def test_padding_gets_nothing(device):
    rows = Rows(device, [0] * 7 + [100], [0])
    loss = rows.losses(vocab_size=7)
    loss.backward()
    assert_value(loss, 1.945910)
    assert not rows.weight.grad[7].any()


@pytest.mark.gpu
def test_past_two_to_the_31_logits():
    rows = Rows("cuda", [0] * 151936, [5] * 16384)
    losses = rows.losses(memory_budget=6 << 30)
    losses[-1].backward()
    assert_value(losses[-1], 11.931215)
    assert_gradient(rows.dz[6:], 1 / 151936)


@pytest.mark.gpu
def test_past_two_to_the_31_weights():
    rows = Rows("cuda", [0] * 262271 + [16], [262271], hidden_size=8192)
    loss = rows.losses()
    loss.backward()
    assert_value(loss, 0.029088)
    assert_gradient(rows.dz[-1], math.expm1(-0.029088))


@pytest.mark.parametrize(
    ("label", "vocab_size"), [(4, None), (-1, None), (3, 3), (2**32 + 1, None)]
)
def test_a_label_out_of_range(device, label, vocab_size):
    rows = Rows(device, BASE, [0, label])
    rows.weight.main_grad = torch.ones_like(rows.weight, dtype=torch.float32)
    losses = rows.losses(vocab_size=vocab_size, accumulate_into_main_grad=True)
    assert losses.isnan().tolist() == [False, True]
    message = rf"labels must be in \[0, {vocab_size or 4}\).* got {label} at index \[1\]"
    with pytest.raises(ValueError, match=message):
        losses.sum().backward()
    assert (rows.weight.main_grad == 1).all() and rows.hidden.grad is None
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        rows.losses(vocab_size=vocab_size)


def test_the_mean_leaves_ignored_tokens_out(device):
    assert_value(Rows(device, BASE, [3, -100, 3, -100]).losses(reduction="mean"), BASE_LOSS)


@pytest.mark.parametrize("labels", [[-100, -100], []])
def test_nothing_to_learn_from(device, labels):
    rows = Rows(device, BASE, labels)
    loss = rows.losses(reduction="mean")
    loss.backward()
    assert loss == 0 and not rows.weight.grad.any() and not rows.hidden.grad.any()


@pytest.mark.parametrize("masked", [1, 5000])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.bfloat16).min, -1e9])
@pytest.mark.parametrize("source", ["bias", "dense"])
def test_logits_of_minus_infinity(device, masked, fill, source):
    z = torch.tensor(
        [fill] * masked + [0, 0], dtype=torch.bfloat16, device=device, requires_grad=True
    )
    rows = Rows(device, [0] * len(z), [masked])
    logits = rows.logits(bias=z) if source == "bias" else mx.DenseLogits(z[None])
    stats = mx.token_stats(logits, rows.labels, entropy=True)
    stats.entropy.backward()
    assert_value(stats.entropy, 0.693147)
    assert_value(stats.log_prob, -0.693147)
    assert z.grad.abs().max() < 1e-6


def test_a_label_of_probability_0(device):
    rows = Rows(device, [0, -300, -301], [0])
    loss = rows.losses(bias=torch.tensor([-math.inf, 0, 0], device=device))
    loss.backward()
    assert loss == math.inf
    assert_gradient(rows.dz, [-1, 0.731059, 0.268941])


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("place", ["hidden", "label's weight", "other weight"])
def test_an_overflow_shows_in_the_loss_and_the_gradient(device, value, place):
    rows = Rows(device, BASE, [3])
    with torch.no_grad():
        {"hidden": rows.hidden[0], "label's weight": rows.weight[3]}.get(place, rows.weight[1])[
            0
        ] = value
    loss = rows.losses()
    loss.backward()
    assert not loss.isfinite() and not rows.weight.grad.isfinite().all()


@pytest.mark.parametrize(("options", "loss"), BASE_ROW_LOSSES)
def test_options_on_the_base_row(device, options, loss):
    assert_value(Rows(device, BASE, [3]).losses(**options), loss)


def test_the_temperature_divides_the_bias_too(device):
    bias = torch.tensor(BASE, dtype=torch.bfloat16, device=device)
    assert_value(Rows(device, [0] * 4, [3]).losses(bias=bias, temperature=2), 0.787339)


def test_main_grad_is_added_to(device):
    rows = Rows(device, BASE, [3])
    rows.weight.main_grad = torch.ones_like(rows.weight, dtype=torch.float32)
    for _ in range(2):
        rows.losses(accumulate_into_main_grad=True).backward()
    assert_gradient(rows.weight.main_grad[3, 0], 0.287829)


@pytest.mark.gpu
def test_main_grad_is_added_to_once_with_a_cold_kernel_cache(tmp_path):
    """An autotuner would run a kernel, and add, many times."""
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_main_grad_is_added_to[triton]"]
    assert subprocess.call(command, env={**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}) == 0


@pytest.mark.parametrize("label", [0, 1, 3])
def test_a_tie_goes_to_the_lowest_id(device, label):
    assert Rows(device, [3, 0, 0, 3], [label, -100]).stats(argmax=True).argmax.tolist() == [0, -1]


@pytest.mark.parametrize("form", ["linear", "dense"])
def test_a_tie_across_tiles_and_their_halves(device, form):
    ties = [(127, 128), (130, 200), (200, 260), (2047, 2048), (2050, 4000), (3000, 4100)]
    z = torch.zeros(len(ties), 4200, dtype=torch.bfloat16).scatter(1, torch.tensor(ties), 3)
    z, hidden = z.to(device), torch.eye(len(ties), dtype=z.dtype, device=device)
    logits = mx.LinearLogits(hidden, z.T.contiguous()) if form == "linear" else mx.DenseLogits(z)
    stats = mx.token_stats(logits, torch.full((len(ties),), 5, device=device), argmax=True)
    assert stats.argmax.tolist() == [first for first, _ in ties]


def test_the_label_logit_alone(device):
    """log_prob + logsumexp: the factor on p is 0, and the label's is not."""
    rows = Rows(device, BASE, [1])
    stats = rows.stats()
    (stats.log_prob + stats.logsumexp).backward()
    assert_gradient(rows.dz, [0, 1, 0, 0], share=4e-3)


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_labels():
    rows, graph, stream = Rows("cuda", BASE, [3, 3]), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        losses = rows.losses()
        return losses.detach(), torch.autograd.grad(losses.sum(), rows.hidden)[0]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        losses, hidden_grad = step()
    rows.labels[1] = -100
    graph.replay()
    assert_value(losses, [BASE_LOSS, 0])
    assert_gradient(hidden_grad[:, 0], [BASE_DX, 0])
    rows.labels[1] = 4
    graph.replay()
    assert losses.isnan().tolist() == [False, True]


@pytest.mark.parametrize("form", ["lists", "mask"])
@pytest.mark.parametrize(
    ("z", "ids", "label", "log_prob", "dz"),
    [
        (BASE, [1, 3], 3, -0.126928, [0, -0.119203, 0, 0.119203]),
        (BASE, [3, 1, 3, 1], 3, -0.126928, [0, -0.119203, 0, 0.119203]),
        (BASE, [3], 3, 0.0, [0, 0, 0, 0]),
        (BASE, [0, 1], 3, -math.inf, [0, 0, 0, 0]),
        ([0, 1, 200], [0, 1], 0, -1.313262, [0.731059, -0.731059, 0]),
    ],
)
def test_a_support(device, form, z, ids, label, log_prob, dz):
    rows, support = Rows(device, z, [label]), lists(device, *ids)
    if form == "mask":
        support = torch.isin(torch.arange(len(z), device=device), support.ids)[None]
    stats = rows.stats(support=support, entropy=True)
    stats.log_prob.backward()
    assert_value(stats.log_prob, log_prob)
    assert_value(stats.entropy, BASE_ENTROPY if z == BASE else 0.0)
    assert_gradient(rows.dz, dz)


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("cross_entropy", 1.940190),
        ("forward_kl", 0.553895),
        ("reverse_kl", 0.438757),
        ("total_variation", 0.393914),
    ],
)
def test_a_uniform_teacher(device, kind, loss):
    teacher = mx.Probabilities(torch.full((1, 4), 0.25, device=device))
    result = mx.distillation_loss(Rows(device, BASE, [0]).logits(), teacher, kind=kind)
    assert_value(result.loss, loss)


def test_the_rest_of_a_top_k_is_a_bucket(device):
    student = mx.DenseLogits(torch.tensor([[0.7, 0.25, 0.03, 0.02]], device=device).log())
    ids, probabilities = torch.tensor([[0, 1]], device=device), torch.tensor([[0.5, 0.3]])
    teacher = mx.TopK(ids, probabilities.log().to(device))
    assert_value(mx.distillation_loss(student, teacher).loss, 0.163719)
