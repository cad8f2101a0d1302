"""Runs this folder on every rank: `torchrun --nproc-per-node N -m pytest tests/distributed`.

Ranks use NCCL with a GPU each, share GPUs when there are fewer, and use gloo when there is none.
Rank 0 reports for all. Plain pytest collects this folder only when it is named, and as one rank.
MEGATRON_XENT_TEST_TIMEOUT sets how many seconds a test may take (default: 300).
"""

import argparse
import contextlib
import datetime
import faulthandler
import itertools
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_xent._self_check.devices import claim_device

UNDER_TORCHRUN = "RANK" in os.environ
RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))
PATIENCE = datetime.timedelta(seconds=float(os.environ.get("MEGATRON_XENT_TEST_TIMEOUT", 300)))
# How long a rank that has failed waits for the rest, which may be stuck in a collective.
PATIENCE_AFTER_FAILURE = datetime.timedelta(seconds=10)

_store = None
_phases = itertools.count()


def pytest_ignore_collect(config):
    here = Path(__file__).parent
    named = (config.invocation_params.dir / argument.split("::")[0] for argument in config.args)
    is_named = any(path.resolve().is_relative_to(here.resolve()) for path in named)
    return None if UNDER_TORCHRUN or is_named else True


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if RANK > 0:
        config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115


@pytest.fixture(scope="session", autouse=True)
def device():
    """This rank's device, with torch.distributed initialised."""
    global _store
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    # Transformer Engine would round fp32 products to TF32, which hides small errors.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    # Once a test has captured a CUDA graph, a connection that NCCL makes on first use can hang.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    device = claim_device()
    if UNDER_TORCHRUN:
        store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    else:
        store = dist.HashStore()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=RANK, world_size=SIZE, timeout=PATIENCE)
    _store = dist.PrefixStore("outcomes", store)
    yield device
    # Captured CUDA graphs keep NCCL's communicators busy, and destroying those would hang.
    if device.type == "cpu":
        dist.destroy_process_group()


@pytest.fixture
def group(device):
    return dist.group.WORLD


@pytest.fixture
def several_ranks(device):
    """The same group, for tests that one rank can't run."""
    if SIZE == 1:
        pytest.skip("needs two ranks")
    return dist.group.WORLD


@pytest.fixture
def shared_path(device):
    """One empty folder for all ranks. Across nodes, TMPDIR must be on a shared file system."""
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names, src=0, device=device)
        yield Path(names[0])


@pytest.fixture(scope="session")
def megatron(device):
    """Makes megatron.core usable on this device."""
    from scripts.shims import cpu_megatron

    if device.type == "cpu":
        cpu_megatron.install()
    else:
        cpu_megatron.allow_missing_transformer_engine()
        # Megatron would compile its small fused functions anew for each test's shapes.
        torch.compiler.set_stance("force_eager")


@pytest.fixture
def parse(megatron):
    """Parses a command line, whose flags then reach the models that the test builds."""
    from megatron_xent.mcore import add_arguments

    parser = add_arguments(add_arguments(argparse.ArgumentParser()))
    yield lambda line: parser.parse_args(line.split())
    parser.parse_args([])


@pytest.fixture(scope="session")
def terminal_stderr(pytestconfig):
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        return os.dup(2)


@pytest.fixture(autouse=True)
def deadline(terminal_stderr):
    """A test that hangs, for whatever reason, shows where and ends the run."""
    faulthandler.dump_traceback_later(PATIENCE.total_seconds(), exit=True, file=terminal_stderr)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    """Give every rank the same outcome, and end the run if a failure has left others waiting."""
    report = yield
    if _store is None or SIZE == 1:
        return report
    phase = next(_phases)
    keys = [f"{phase}/{rank}" for rank in range(SIZE)]
    _store.set(keys[RANK], f"on rank {RANK}:\n{report.longreprtext}" if report.failed else "-")
    try:
        _store.wait(keys, PATIENCE_AFTER_FAILURE if report.failed else PATIENCE)
    except dist.DistError:
        reason = report.longreprtext if report.failed else "another rank never finished"
        print(f"\nFAILED {report.nodeid} on rank {RANK}:\n{reason}", file=sys.stderr, flush=True)
        os._exit(1)  # torchrun then stops the other ranks
    failures = [text.decode() for text in _store.multi_get(keys) if text != b"-"]
    if failures and not report.failed:
        report.outcome, report.longrepr = "failed", failures[0]
    return report


def pytest_unconfigure():
    """torchrun stops every rank once one has failed, so let rank 0 finish its report first."""
    if _store is None or SIZE == 1:
        return
    if RANK == 0:
        sys.stdout.flush()
        _store.set("reported", "-")
    with contextlib.suppress(dist.DistError):  # the store may have gone with rank 0
        _store.wait(["reported"], PATIENCE_AFTER_FAILURE)
