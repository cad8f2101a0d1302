"""The head's time and memory on one GPU, beside the floor and stock Megatron."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_xent import LinearLogits, cross_entropy, linear_cross_entropy
from megatron_xent._inputs.stamp import stamped
from megatron_xent._self_check.cases import SAMPLES, why_not_fp8
from megatron_xent._self_check.measure import OUT_OF_MEMORY, Measured, measure_steps
from megatron_xent._self_check.timing import Step
from megatron_xent._self_check.workload import Shape, floor, random_inputs
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.sizes import MIB

DEFAULT = Shape(8192, 4096, 128256)  # Llama 3 8B's head
_FEWEST_TOKENS = 512
_ROUNDS, _BLOCK_MILLISECONDS = 6, 500  # three orders, in both directions
_FLOOR, _STOCK, _OURS = "the floor: three bare GEMMs", "stock Megatron", "megatron_xent"
_FP8, _SAMPLED = "the same, with FP8 permitted", f"the same, with {SAMPLES} samples"

_say = partial(print, flush=True)


def report_speed(device: torch.device, **sizes: int) -> int:
    """Print it, and return 1 if the head fails for another reason than memory."""
    if not torch.cuda.is_available():
        _say("\nTime and memory: skipped, since there is no GPU.")
        return 0
    torch.cuda.empty_cache()
    shape = choose_shape(torch.cuda.mem_get_info(device)[0], **sizes)
    _say(f"\nForward and backward on one GPU in bf16, at N x H x V = {shape}")
    try:
        hidden, weight, labels = random_inputs(shape, device)
    except torch.OutOfMemoryError:
        _say("Time and memory: skipped, since the inputs alone run out of memory.")
        return 0

    def step_of(loss: Callable[..., Tensor]) -> Step:
        return lambda: torch.autograd.grad(loss(hidden, weight, labels), (hidden, weight))

    builders: dict[str, Callable[[], Step]] = {
        _FLOOR: partial(floor, hidden, weight),
        _STOCK: lambda: step_of(_stock_loss(shape, device)),
        _OURS: partial(step_of, linear_cross_entropy),
    }
    if weight.is_cuda and why_not_fp8(device) is None:
        builders[_FP8] = partial(step_of, partial(linear_cross_entropy, fp8_backward=True))
    builders[_SAMPLED] = partial(step_of, partial(linear_cross_entropy, backward_samples=SAMPLES))
    measured = measure_steps(builders, _ROUNDS, _BLOCK_MILLISECONDS)
    _say(*_table(list(builders), measured), sep="\n")
    # Only now, since a kernel that fails to build is replaced when it is first used.
    _say(f"\nForward runs {kernels_for(weight).describe_forward(weight)}.")
    if _FP8 in measured.timings:
        logits = LinearLogits(hidden, weight, fp8_backward=True)
        cross_entropy(
            stamped(logits, lambda plan: _say(f"With fp8_backward=True: {plan}.")), labels
        )
    failures = (measured.failures.get(name, OUT_OF_MEMORY) for name in (_OURS, _FP8, _SAMPLED))
    is_broken = any(failure != OUT_OF_MEMORY for failure in failures)
    if is_broken:
        _say("FAILED: the fused head does not run at this shape.")
    elif {_STOCK, _OURS} <= measured.timings.keys():
        _say(_gain(measured))
    if dist.is_initialized():
        dist.destroy_process_group()
    return int(is_broken)


def choose_shape(free_bytes: int, **sizes: int) -> Shape:
    """Unless they are given, as many tokens as leave stock half as much again as it needs."""
    shape = DEFAULT._replace(**sizes)
    while "tokens" not in sizes and shape.tokens > _FEWEST_TOKENS:
        tokens, hidden_size, vocab = shape
        # The inputs and their gradients in bf16, and the logits in both bf16 and fp32.
        if 1.5 * (4 * (tokens + vocab) * hidden_size + 6 * tokens * vocab) <= free_bytes:
            break
        shape = shape._replace(tokens=tokens // 2)
    return shape


def _stock_loss(shape: Shape, device: torch.device) -> Callable[..., Tensor]:
    torch.cuda.empty_cache()  # NCCL allocates outside PyTorch's cache
    from megatron_xent.mcore._self_check import stock_loss

    return stock_loss(shape.hidden_size, shape.vocab, device)


def _table(names: list[str], measured: Measured) -> Iterator[str]:
    yield f"{'':<30}{'ms':>9}{'x floor':>9}{'(range)':>16}{'MiB':>9}"
    for name in names:
        if (timing := measured.timings.get(name)) is None:
            why = measured.failures.get(name) or (
                f"it runs in {measured.peak_bytes[name] / MIB:.0f} MiB, but the floor does not"
            )
            yield f"{name:<30}not timed: {why}"
            continue
        spread = f"({timing.least_ratio:.2f} to {timing.most_ratio:.2f})"
        times = f"{timing.milliseconds:>9.2f}{timing.ratio:>9.2f} {spread:>15}"
        yield f"{name:<30}{times}{measured.peak_bytes[name] / MIB:>9.0f}"
    yield f"Medians of {_ROUNDS} rounds. Memory is the peak beyond inputs and gradients."


def _gain(measured: Measured) -> str:
    time = measured.timings[_OURS].ratio / measured.timings[_STOCK].ratio
    memory = measured.peak_bytes[_OURS] / max(measured.peak_bytes[_STOCK], 1)
    return f"The fused head takes {time:.0%} of stock's time, and {memory:.0%} of its memory."
