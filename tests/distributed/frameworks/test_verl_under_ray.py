"""verl's workers in a Ray cluster on this machine, which starts before the user's shell has set
any variable.

scripts/test.sh --in verl --ray
"""

import json
import os
import re
import tempfile
from importlib.metadata import entry_points
from unittest import mock

import pytest
import ray
import torch

from megatron_xent.frameworks._environment import BUDGET, FP8, SAMPLES, STRICT
from tests.distributed.frameworks.verl_on_cpu import (
    SWITCH,
    engine_arguments,
    save_model,
    sft_arguments,
)
from tests.support import jobs
from tests.support.megatron_training import TOLERANCES, assert_close_in_norm

pytestmark = pytest.mark.slow
SHELL = {BUDGET: "0.25", STRICT: "1"}
DRIVERS, SHIMS = f"{__package__}.verl_ray_drivers", f"{__package__}.verl_ray_shims"
LOSS_TOLERANCE, TOLERANCE = TOLERANCES[torch.float32]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    plugins = entry_points(group="verl.plugins", module="megatron_xent.frameworks._verl_plugin")
    assert plugins, "this package is not installed with its entry point in verl.plugins"
    shell = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join([str(jobs.REPOSITORY), os.getenv("PYTHONPATH", "")]),
        "CUDA_VISIBLE_DEVICES": "98,99",  # Ray counts these, and torch finds neither
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on the loopback address
        "RAY_USAGE_STATS_ENABLED": "0",
        "VERL_USE_EXTERNAL_MODULES": SHIMS,
    }
    with (
        tempfile.TemporaryDirectory() as folder,  # pytest's are too long for a socket's name
        mock.patch.dict(os.environ, shell, clear=True, RAY_TMPDIR=folder),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage statistics off, it would still ask for a cloud's metadata.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        sizes = {"num_cpus": 24, "num_gpus": 2, "object_store_memory": 2**27}
        idle = {"_system_config": {"enable_worker_prestart": False}, "log_to_driver": False}
        started = ray.init("local", include_dashboard=False, **sizes, **idle)
        os.environ["RAY_ADDRESS"] = started["gcs_address"]
        yield
        ray.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen"), tied=False)


def launch(trainer, folder, *arguments, **variables):
    """Returns what the launcher printed, and what it saved."""
    folder.mkdir(exist_ok=True)
    places = f"trainer.default_local_dir={folder}", f"hydra.run.dir={folder}"
    line = trainer, *arguments, *places, "trainer.n_gpus_per_node=2"
    result = jobs.python("-m", DRIVERS, *line, **variables)
    assert result.code == 0, result.output
    return result.output, torch.load(folder / "runs.pt", weights_only=False)


def assert_fused_and_as_stock(runs, stock_runs):
    for run, stock in zip(runs, stock_runs, strict=True):
        assert stock.logits_made > 0 and not stock.lines and SWITCH not in stock.modules
        assert (run.logits_made, run.warnings) == (0, [])
        assert "strict mode" in run.other_engine and "strict mode" not in stock.other_engine
        assert SHIMS in run.modules
        assert stock.gradients and run.gradients.keys() == stock.gradients.keys()
        for name, gradient in stock.gradients.items():
            assert_close_in_norm(run.gradients[name], gradient, TOLERANCE, name)
    (line,) = (line for run in runs for line in run.lines if "budget" in line)
    assert "the LM head is fused" in line and "a 0.25 MiB budget" in line


@pytest.fixture(scope="module")
def ppo(model):
    actor = ["ppo_mini_batch_size=4", "ppo_micro_batch_size_per_gpu=2", "use_kl_loss=True"]
    actor += ["entropy_coeff=0.05", "optim.total_training_steps=10"]
    settings = [
        *(f"model.path={model}", "rollout.name=vllm", *(f"actor.{it}" for it in actor)),
        *(f"{it}.log_prob_micro_batch_size_per_gpu=2" for it in ("rollout", "ref")),
    ]
    return [
        *("model_engine=megatron", "algorithm.adv_estimator=grpo", "data.train_batch_size=4"),
        *(f"actor_rollout_ref.{it}" for it in settings),
        *engine_arguments("actor_rollout_ref.actor.megatron"),
    ]


@pytest.fixture(scope="module")
def stock_ppo(ppo, tmp_path_factory):
    return launch("ppo", tmp_path_factory.mktemp("stock"), *ppo)[1]


def test_the_readmes_line_fuses_the_actor_and_the_reference(ppo, stock_ppo, tmp_path):
    readme = (jobs.REPOSITORY / "README.md").read_text()
    switch = re.search(r"actor_rollout_ref\.model\.external_lib=[\w.]+", readme)[0]
    _, (results, runs) = launch("ppo", tmp_path, *ppo, switch, **SHELL)
    expected, stock_runs = stock_ppo
    assert_fused_and_as_stock(runs, stock_runs)
    assert expected["old"]["log_probs"].all() and expected["ref"]["log_probs"].all()
    assert "actor/pg_loss" in expected["update"]
    torch.testing.assert_close(results, expected, atol=LOSS_TOLERANCE, rtol=LOSS_TOLERANCE)


@pytest.fixture(scope="module")
def sft(model, tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "chat.parquet"
    return [*sft_arguments(model, data), "trainer.total_training_steps=1"]


@pytest.fixture(scope="module")
def stock_sft(sft, tmp_path_factory):
    return launch("sft", tmp_path_factory.mktemp("stock"), *sft)


def test_external_lib_reaches_the_sft_trainers_workers(sft, stock_sft, tmp_path):
    output, runs = launch("sft", tmp_path, *sft, f"model.external_lib={SWITCH}", **SHELL)
    stock_output, stock_runs = stock_sft
    assert_fused_and_as_stock(runs, stock_runs)
    ours, theirs = (re.search(r"train/loss:([0-9.]+)", it)[1] for it in (output, stock_output))
    assert float(ours) == pytest.approx(float(theirs), abs=LOSS_TOLERANCE)


SHOW = """
import os, ray, verl
ray.init({})
print("got", *ray.get([ray.remote(os.getenv).remote(name) for name in {}]))
"""
OWN = {"env_vars": {BUDGET: "7", "OTHER": "kept"}}
SUBMITTED = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": OWN})}


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        pytest.param(f"runtime_env={OWN}", {}, id="runtime_env"),
        pytest.param(f"job_config=ray.job_config.JobConfig(runtime_env={OWN})", {}, id="config"),
        pytest.param("", SUBMITTED, id="submitted"),
    ],
)
def test_a_runtime_environment_wins_over_the_shell(options, variables):
    names = [BUDGET, "OTHER", STRICT, SAMPLES, FP8]
    shell = {**SHELL, SAMPLES: "64", FP8: "0", "VERL_USE_EXTERNAL_MODULES": ""}
    result = jobs.python("-c", SHOW.format(options, names), **shell, **variables)
    assert "got 7 kept 1 64 0" in result.output.splitlines(), result.output
