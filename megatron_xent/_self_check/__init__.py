"""`python -m megatron_xent --check`: is the fused layer right on this machine, and how fast?"""

import importlib.metadata
import os
import platform

import torch
import torch.distributed as dist

from megatron_xent._self_check.cases import GRADIENT_LIMIT, VALUE_LIMIT, comparisons, why_not_fp8
from megatron_xent._self_check.devices import claim_device
from megatron_xent._self_check.speed import report_speed
from megatron_xent.kernels import uses_triton
from megatron_xent.kernels.machine import machine_obstacle

_PACKAGES = ("megatron-xent", "torch", "triton", "megatron-core", "transformer-engine")


def run_check(**sizes: int) -> int:
    """Print the report on rank 0, and return the exit status. `sizes` are fields of a `Shape`."""
    device = claim_device()
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on, which is coarser
    status = _report_on_all_ranks(device) if "RANK" in os.environ else _report(device, None)
    if status or int(os.environ.get("RANK", 0)):
        return status
    return report_speed(device, **sizes)


def _report_on_all_ranks(device: torch.device) -> int:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    status = _report(device, dist.group.WORLD)
    dist.barrier()  # torchrun stops rank 0, report or not, as soon as another rank fails
    dist.destroy_process_group()
    return status


def _report(device: torch.device, group: dist.ProcessGroup | None) -> int:
    def say(line: str) -> None:
        if group is None or group.rank() == 0:
            print(line, flush=True)

    for name, value in _set_up(device, group).items():
        say(f"{name:<20}{value}")
    if obstacle := _obstacle_on_any_rank(device, group):
        say(f"\nFAILED: {obstacle}. A patched model stays stock here.")
        return 1
    say(f"\n{'Error against unsharded fp64':<38}{'values':>10}{'gradients':>12}")
    say(f"{'':<38}{'(largest)':>10}{'(relative)':>12}")
    mismatches = 0
    for name, compare in comparisons(device, group).items():
        errors = compare().nan_to_num(torch.inf, torch.inf)
        if group is not None:
            dist.all_reduce(errors, dist.ReduceOp.MAX, group)
        value, gradient = errors.tolist()
        matches = value <= VALUE_LIMIT and gradient <= GRADIENT_LIMIT
        mismatches += not matches
        say(f"{name:<38}{value:>10.1e}{gradient:>12.1e}  {'ok' if matches else 'MISMATCH'}")
    say(f"{'limit':<38}{VALUE_LIMIT:>10.1e}{GRADIENT_LIMIT:>12.1e}")
    say("\nFAILED: do not train with the fused head here." if mismatches else "\nAll match.")
    return int(mismatches > 0)


def _obstacle_on_any_rank(device: torch.device, group: dist.ProcessGroup | None) -> str | None:
    own = machine_obstacle(torch.empty(0, device=device))
    if group is None:
        return own
    found: list[str | None] = [None] * group.size()
    dist.all_gather_object(found, own, group)
    return next((f"on rank {rank}, {it}" for rank, it in enumerate(found) if it), None)


def _set_up(device: torch.device, group: dist.ProcessGroup | None) -> dict[str, str]:
    gpu, probe = "none", torch.empty(0, device=device)
    no_fp8 = machine_obstacle(probe) or why_not_fp8(device)
    if device.type == "cuda" and torch.version.hip is not None:
        gpu = f"{torch.cuda.get_device_name(device)}, ROCm {torch.version.hip}"
    elif device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        gpu = f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}), CUDA {torch.version.cuda}"
    return {
        "Python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        "GPU": gpu,
        "back end": "Triton" if uses_triton(probe) else "plain torch",
        "FP8 backward": f"can't run: {no_fp8}" if no_fp8 else "is checked",
        "ranks": "1" if group is None else f"{group.size()}, over {dist.get_backend(group)}",
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
