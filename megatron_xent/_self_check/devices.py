"""Which device a rank of a check or a test takes."""

import os

import torch


def claim_device() -> torch.device:
    """A GPU of its own, a shared one where there are too few, or the CPU where there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
    torch.cuda.set_device(device)
    return device
