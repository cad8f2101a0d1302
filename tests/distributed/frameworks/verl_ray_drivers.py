"""verl's launchers, which here also save what their workers did.

    python -m tests.distributed.frameworks.verl_ray_drivers (ppo | sft) [verl's arguments]

`main_ppo` gets a task runner without a rollout server, which starts the workers as verl's does.
"""

import contextlib
import io
import re
import sys

import ray
import torch
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.trainer import main_ppo, sft_trainer_ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker

from tests.distributed.frameworks.verl_on_cpu import (
    VOCABULARY,
    last_gradients,
    metrics_of,
    per_token,
    rollouts,
)
from tests.support.megatron_training import Run, watching


@contextlib.contextmanager
def watching_workers(group, engine_of):
    """Yields a list that ends up with each worker's `Run`."""

    def start(worker):
        run, printed, stack = Run(), io.StringIO(), contextlib.ExitStack()
        stack.enter_context(watching(run, VOCABULARY // 2))
        stack.enter_context(contextlib.redirect_stdout(printed))
        run.gradients = last_gradients(engine_of(worker))
        worker.watch = run, printed, stack

    def stop(worker):
        run, printed, stack = worker.watch
        stack.close()
        run.lines = re.findall(r"megatron_xent: .*", printed.getvalue())
        run.modules = set(sys.modules)
        try:
            EngineRegistry.new("language_model", "another")
        except Exception as error:
            run.other_engine = str(error)
        return run

    runs = []
    ray.get([worker.__ray_call__.remote(start) for worker in group.workers])
    yield runs
    runs += ray.get([worker.__ray_call__.remote(stop) for worker in group.workers])


@ray.remote
class TaskRunner:
    def run(self, config):
        omega_conf_to_dataclass(config.actor_rollout_ref.model)  # for the tokenizer, in verl's
        worker, settings = ray.remote(ActorRolloutRefWorker), config.actor_rollout_ref
        roles = {it: RayClassWithInitArgs(worker, settings, role=it) for it in ("actor", "ref")}
        group = RayWorkerGroup(
            RayResourcePool([2], max_colocate_count=1),
            create_colocated_worker_cls(roles),
            device_name="cpu",
        )
        groups = group.spawn(roles)
        actor, reference = groups["actor"], groups["ref"]
        actor.init_model()
        reference.init_model()
        with watching_workers(group, lambda it: it.worker_dict["actor"].actor.engine) as runs:
            results = {
                "old": per_token(actor.compute_log_prob(rollouts(compute_loss=False))),
                "ref": per_token(reference.compute_ref_log_prob(rollouts(compute_loss=False))),
                "update": metrics_of(actor.update_actor(rollouts(num_mini_batch=1))),
            }
        torch.save((results, runs), f"{config.trainer.default_local_dir}/runs.pt")


class SFTTrainer(sft_trainer_ray.SFTTrainer):
    def fit(self):
        with watching_workers(self.training_client, lambda worker: worker.engine) as runs:
            super().fit()
        torch.save(runs, f"{self.config.trainer.default_local_dir}/runs.pt")


if __name__ == "__main__":
    main_ppo.TaskRunnerV1, sft_trainer_ray.SFTTrainer = TaskRunner, SFTTrainer
    {"ppo": main_ppo, "sft": sft_trainer_ray}[sys.argv.pop(1)].main()
