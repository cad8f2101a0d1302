"""What `scripts/sanitize.sh` runs under compute-sanitizer.

python -m tests.support.sanitized 0 8 FOLDER   part 0 of 8: ragged shapes, checked against fp64
python -m tests.support.sanitized FOLDER       that the parts have launched every kernel
python -m tests.support.sanitized memcheck     a fault that this tool has to find; also initcheck
"""

import importlib
import pkgutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton

import megatron_xent as mx
from megatron_xent._backward import products
from megatron_xent._plan import streaming
from megatron_xent.kernels import gpu
from megatron_xent.kernels.gpu import gradient
from megatron_xent.kernels.gpu.forward import general
from megatron_xent.kernels.gpu.jit import Kernel
from tests.support import reference
from tests.support.masked import every, losses_with_masked, upstream_for
from tests.support.random_cases.draw import (
    BF16,
    FP32,
    FP64,
    Case,
    Model,
    draw_case,
    draw_fp8_case,
    draw_sampled_case,
    seeds,
)
from tests.support.random_cases.exact import check_case
from tests.support.reference import make_problem, relative_error

DEVICE = torch.device("cuda")


def random_cases():
    cases = [*map(draw_fp8_case, seeds(quick=10)), *map(draw_case, seeds(quick=60))]
    cases += map(draw_sampled_case, seeds(quick=15))
    return [case for case in cases if case.student.dtype != FP64]


def rare_cases():
    """For the kernels that few random cases reach. The wide ones have more tiles than programs."""
    student, options = Model("linear", BF16, 531, 72), {"entropy": True, "argmax": True}
    stats = Case(0, "token_stats", (13,), 523, student, options=options)
    yield from (replace(stats, support=support) for support in ("short lists", "lists", "mask"))
    listing = replace(stats, listed_ids=9, options=options | {"top_k": 17})
    yield listing
    yield replace(listing, student=replace(student, form="dense"), trained=("source",))
    widest = replace(student, width=140001)  # more groups than a selection holds in registers
    yield replace(listing, vocab_size=139999, student=widest, options=options | {"top_k": 1024})
    mixed = {"reduction": "sum", "kind": "jsd", "beta": 0.5, "label_weight": 0.3}
    yield replace(stats, loss="distillation", options=mixed, teacher=Model("top_k", FP32, 531))
    variation = mixed | {"kind": "total_variation"}
    yield replace(stats, loss="distillation", options=variation, teacher=student, loss_mask=FP32)
    for seed, hidden_size in enumerate([72, 328] * 2):
        wide = replace(student, width=9001, hidden_size=hidden_size)
        yield replace(stats, seed=seed, shape=(517,), vocab_size=8999, student=wide)
    yield replace(stats, fp8=True)
    yield replace(stats, shape=(517,), vocab_size=8999, student=wide, main_grad=FP32, fp8=True)
    yield replace(listing, samples=17)
    capped = replace(student, softcap=10.0, bias=BF16)
    smoothed = {"reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.0}
    yield replace(stats, loss="cross_entropy", student=capped, options=smoothed, samples=100)
    yield replace(stats, loss="distillation", options=mixed, teacher=student, samples=100)
    # So few ids that each is drawn by every token, and so many that most are drawn by none.
    yield replace(stats, shape=(1100,), vocab_size=9, samples=16)
    yield replace(stats, shape=(517,), vocab_size=8999, student=wide, main_grad=FP32, samples=128)


def kernel_names():
    """Of those that this GPU and Triton can launch."""
    names = [it.name for it in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")]
    lacks_gluon = triton.__version__.startswith(("3.4.", "3.5."))
    if torch.cuda.get_device_capability() != (9, 0) or lacks_gluon:
        names = [name for name in names if "hopper" not in name and "gluon" not in name]
        names = [name for name in names if ".fp8" not in name and not name.endswith(".ring")]
    modules = map(importlib.import_module, names)
    values = (it for module in modules for it in vars(module).values())
    return {it.function.__name__ for it in values if isinstance(it, Kernel)}


def announce_unseen_writes():
    """initcheck sees no write by TMA, nor by cuBLAS, which it is told to leave out.

    So just before each, exactly its destination is filled with NaN. That counts as written, and an
    entry that the real write misses still fails the comparison with fp64.
    """

    def filling(function, find_destination):
        def fill_and_call(*args, **kwargs):
            if (out := find_destination(*args, **kwargs)) is not None:
                out.fill_(torch.nan)
            return function(*args, **kwargs)

        return fill_and_call

    for module, name, find_destination in (
        (general, "destination", lambda out, *_: out),
        (gradient, "destination", lambda out, tile: out),
        (products, "matmul_into", lambda out, *_, add: None if add else out),
    ):
        setattr(module, name, filling(getattr(module, name), find_destination))
    if "_summarize_on_hopper" in kernel_names():
        hopper = importlib.import_module("megatron_xent.kernels.gpu.forward.hopper")
        hopper.summarize_on_hopper = filling(hopper.summarize_on_hopper, lambda *args: args[3])


def rare_paths():
    """Branches of kernels that no random case takes."""
    yield from (partial(check_masked_tokens, size) for size in (1.0, 1e-36))
    yield check_flat_logits


def with_exact_twin(tokens, vocab, factor=1.0):
    """The twin is on the CPU, since initcheck would not see what cuBLAS writes for it."""
    problem, twin = (make_problem((tokens,), 72, vocab, BF16, place) for place in (DEVICE, "cpu"))
    problem.weight.data *= factor
    twin.weight.data *= factor
    return problem, twin.exact()


def check_masked_tokens(size):
    problem, exact = with_exact_twin(133, 2501)
    masked = every(3, problem.labels)
    upstream = upstream_for(masked, "some") * size
    logits = mx.LinearLogits(*problem.inputs)
    losses_with_masked(logits, problem.labels, masked).backward(upstream)
    reference.cross_entropy(exact.logits(), exact.labels).backward(upstream.cpu().double())
    assert relative_error(problem.hidden.grad.cpu(), exact.hidden.grad) < 4e-3


def check_flat_logits():
    problem, exact = with_exact_twin(13, 531, 2**-10)
    mx.token_stats(mx.LinearLogits(*problem.inputs), entropy=True).entropy.sum().backward()
    reference.entropy(exact.logits()).sum().backward()
    assert relative_error(problem.weight.grad.cpu(), exact.weight.grad) < 5e-3


def run_part(part, parts, folder):
    launched, cases = set(), [*rare_cases(), *random_cases()]
    if "_tail_product" not in kernel_names():
        cases = [case for case in cases if not case.fp8]
    checks = [*rare_paths(), *(partial(check_case, case, DEVICE) for case in cases)]
    triton.knobs.runtime.launch_enter_hook = lambda it: launched.add(it.get()["name"])
    streaming._SUMMING_COST = streaming._REREADING_COST = 0  # so that short chunks stream
    announce_unseen_writes()
    for index in range(int(part), len(checks), int(parts)):
        print(f"case {index} of {len(checks)}", flush=True)  # names the case of any report below
        checks[index]()
    Path(folder, f"{part}.kernels").write_text(" ".join(launched))


def require_every_kernel(folder):
    launched = {
        name for part in Path(folder).glob("*.kernels") for name in part.read_text().split()
    }
    assert launched == kernel_names(), f"never launched: {kernel_names() - launched}"
    print(f"The parts launched all {len(launched)} kernels.")


def plant_a_fault(tool):
    rows, scale = torch.ones(4, 64, device=DEVICE), torch.ones(4, device=DEVICE)
    if tool == "memcheck":
        scale.untyped_storage().resize_(12)
    else:
        scale = torch.empty_like(scale)
    gpu.scale_rows(rows, scale, torch.empty_like(rows, dtype=BF16))
    torch.cuda.synchronize()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["memcheck" | "initcheck" as tool]:
            plant_a_fault(tool)
        case [folder]:
            require_every_kernel(folder)
        case arguments:
            run_part(*arguments)
