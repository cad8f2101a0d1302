"""ms-swift's own pipelines, from the command line to the optimizer, stock against fused.

Transformer Engine's layers are plain torch, whose attention ignores packing's borders and other
ranks' tokens. vLLM is stubbed, and so are Ray and swift's Ray driver, around its real worker.
"""

import functools
import json
import os
import pkgutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from megatron_xent.frameworks import swift as switch
from tests.distributed.frameworks.swift_runs import (
    STEPS,
    as_ray_worker,
    command_line,
    rollouts_of,
    train,
    write_inputs,
)
from tests.support import jobs
from tests.support.megatron_models import (
    PIPELINED,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    Setup,
    needs,
)
from tests.support.megatron_training import (
    TOLERANCES,
    assert_close_in_norm,
    assert_fused,
    assert_sampled,
    assert_stock_because,
)

slow = pytest.mark.slow

SFT = "sft --dataset {0}/chat.jsonl"
WITH_PROMPTS = f"{SFT} --loss_scale all"  # so many tokens that a small budget can't keep them
DPO = "rlhf --rlhf_type dpo --dataset {0}/pairs.jsonl"
KTO = "rlhf --rlhf_type kto --dataset {0}/rated.jsonl"
GKD = """
    rlhf --rlhf_type gkd --dataset {0}/chat.jsonl --lmbda 0 --use_vllm false
    --teacher_model {0}/other --teacher_model_type qwen3
"""
# The second step is off-policy, so that its ratios are not 1.
GRPO = """
    rlhf --rlhf_type grpo --dataset {0}/prompts.jsonl --vllm_mode server --reward_funcs vowels
    --num_generations 2 --steps_per_generation 2 --temperature 0.7 --log_entropy true
"""
REFERENCE = "--ref_model {0}/other"
TEACHER = "--teacher_model {0}/other --teacher_model_type qwen3"
LORA = "--tuner_type lora"
PADDED = "--padding_free false"
# No updates, after which two runs' weights would be rounded differently.
BF16 = "--torch_dtype bfloat16 --bf16 true --lr 0"
EVALUATED = "--split_dataset_ratio 0.25 --eval_iters 1"
CONTEXT_PARALLEL = Setup(cp=RANKS)
DATA_PARALLEL = Setup()


@pytest.fixture(scope="module")
def folder(device):
    with tempfile.TemporaryDirectory() as own:
        if dist.get_rank() == 0:
            write_inputs(Path(own))
        names = [own]
        dist.broadcast_object_list(names, src=0)
        yield Path(names[0])
        dist.barrier()


def assert_same_training(actual, expected, dtype=torch.float32):
    absolute, relative = TOLERANCES[dtype]
    assert len(expected.gradients) == STEPS <= len(expected.metrics)
    assert "loss" in expected.metrics[0] or not expected.has_head
    torch.testing.assert_close(actual.metrics, expected.metrics, atol=absolute, rtol=relative)
    for ours, theirs in zip(actual.gradients, expected.gradients, strict=True):
        assert ours.keys() == theirs.keys() and any(it.any() for it in theirs.values())
        for name, gradient in theirs.items():
            assert_close_in_norm(ours[name], gradient, relative, name)


def check_parity(folder, line, setup=SHARDED, dtype=torch.float32):
    stock, fused = train(folder, line, setup, plugins=()), train(folder, line, setup)
    assert_fused(fused, stock)
    assert_same_training(fused, stock, dtype)
    assert len(fused.lines) == 1 and "the LM head is fused" in fused.lines[0]
    return fused


def cases(**named):
    values = [case if isinstance(case, tuple) else (case, SHARDED) for case in named.values()]
    return pytest.mark.parametrize(("flags", "setup"), values, ids=list(named))


def test_grpo_trains_as_stock_does(folder):
    metrics = check_parity(folder, f"{GRPO} {REFERENCE}").metrics[-1]
    assert min(metrics[name] for name in ("kl", "entropy/entropy_mean")) > 0


@slow
@cases(
    packed=EVALUATED,
    padded=PADDED,
    dft="--enable_dft_loss true",
    loss_scale="--dataset {0}/weighted.jsonl --is_binary_loss_scale false",
    channels="--enable_channel_loss true",
    padded_channels=f"--enable_channel_loss true --enable_dft_loss true {PADDED}",
    lora=LORA,
    lora_with_trained_head=f"{LORA} --modules_to_save output_layer",
    tied="--model {0}/tied",
    sequence_parallel=("", SEQUENCE_PARALLEL),
    pipelined=("--model {0}/tied", PIPELINED),
    context_parallel=("", CONTEXT_PARALLEL),
    data_parallel=("--overlap_grad_reduce true --overlap_param_gather true", DATA_PARALLEL),
)
def test_sft(folder, flags, setup):
    check_parity(folder, f"{SFT} {flags}", setup)


@slow
def test_mtp(folder):
    from mcore_bridge import ModelConfig

    flags = "--mtp_num_layers 1"
    if hasattr(ModelConfig, "mtp_allow_random_init"):  # from 1.8 on
        flags += ' --megatron_extra_kwargs {{"mtp_allow_random_init":true}}'
    metrics = check_parity(folder, f"{SFT} {flags}").metrics[0]
    assert metrics["mtp_1_loss"] > 0


@slow
def test_pretraining(folder):
    check_parity(folder, "pt --dataset {0}/text.jsonl")


@slow
@cases(
    reference=f"{REFERENCE} --rpo_alpha 0.5 {EVALUATED}",
    padded=f"{REFERENCE} --label_smoothing 0.1 {PADDED}",
    lora=LORA,
    lora_with_trained_head=f"{LORA} --modules_to_save output_layer",
    sequence_parallel=(REFERENCE, SEQUENCE_PARALLEL),
    pipelined=(REFERENCE, PIPELINED),
    context_parallel=(REFERENCE, CONTEXT_PARALLEL),
)
def test_dpo(folder, flags, setup):
    assert check_parity(folder, f"{DPO} {flags}", setup).metrics[1].get("rewards/margins") != 0


@slow
@cases(reference=REFERENCE, lora=LORA)
def test_kto(folder, flags, setup):
    check_parity(folder, f"{KTO} {flags}", setup)


@slow
@cases(
    padded=f"{REFERENCE} {PADDED} {EVALUATED}",
    plain="--temperature 1 --log_entropy false --beta 0",
    entropy_mask=f"{REFERENCE} --top_entropy_quantile 0.4",
    sequence_level=f"{REFERENCE} --importance_sampling_level sequence --loss_type dapo",
    lora=LORA,
    teacher=TEACHER,
    tied="--model {0}/tied",
    sequence_parallel=(REFERENCE, SEQUENCE_PARALLEL),
    pipelined=(REFERENCE, PIPELINED),
    context_parallel=(REFERENCE, CONTEXT_PARALLEL),
    data_parallel=(f"{REFERENCE} --overlap_grad_reduce true", DATA_PARALLEL),
)
def test_grpo(folder, flags, setup):
    check_parity(folder, f"{GRPO} {flags}", setup)


@slow
@needs(RANKS == 4, "four ranks")
@pytest.mark.parametrize("line", [SFT, DPO, GRPO], ids=["sft", "dpo", "grpo"])
def test_a_sharded_head_at_the_end_of_a_pipeline(folder, line):
    check_parity(folder, line, Setup(tp=2, pp=2, sp=True))


@slow
@pytest.mark.parametrize("is_own", [False, True])
def test_only_swifts_grpo_trainer_skips_the_prompts_entropy(folder, is_own, monkeypatch):
    from swift.megatron import trainers

    from megatron_xent.frameworks.swift import _adapter

    class OnPromptsToo(trainers.MegatronGRPOTrainer):
        def loss_func(self, output_tensor, data):
            loss, metrics = super().loss_func(output_tensor, data)
            return loss + data["per_token_entropy"].nanmean(), metrics

    if is_own:
        monkeypatch.setattr(trainers, "MegatronGRPOTrainer", OnPromptsToo)
    with mock.patch.object(_adapter, "token_stats", wraps=_adapter.token_stats) as calls:
        check_parity(folder, f"{GRPO} {REFERENCE}")
    skips = {(it.kwargs["entropy"], bool((it.args[1] < 0).any())) for it in calls.call_args_list}
    assert skips == {(False, True), (True, not is_own)}


@slow
@pytest.mark.parametrize("under_ray", [False, True], ids=["trainer", "ray"])
def test_a_custom_forward_step_is_fused_only_under_strict(folder, under_ray, monkeypatch):
    from swift.megatron import trainers

    class Custom(trainers.MegatronGRPOTrainer):
        def forward_step(self, data_iterator, model):
            return super().forward_step(data_iterator, model)

    line, main = f"{GRPO} {REFERENCE}", None
    if under_ray:
        loss = f"{__name__}.CustomRayLoss"
        main = functools.partial(as_ray_worker, rollouts_of(folder, line), loss=loss)
    else:
        monkeypatch.setattr(trainers, "MegatronGRPOTrainer", Custom)
    stock, unsure = train(folder, line, plugins=(), main=main), train(folder, line, main=main)
    assert_stock_because(unsure, "a custom forward_step may read")
    assert_same_training(unsure, stock)
    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    strict = train(folder, line, main=main)
    assert_fused(strict, stock)
    assert_same_training(strict, stock)


class CustomRayLoss:
    def __init__(self, args):
        from swift.ray.megatron.loss.grpo import GRPOLoss

        self.swifts = GRPOLoss(args)

    def forward_step(self, data_iterator, model):
        return self.swifts.forward_step(data_iterator, model)


@slow
def test_a_ray_worker_fuses_all_but_its_teacher(folder):
    line = f"{GRPO} {REFERENCE}"
    main = functools.partial(as_ray_worker, rollouts_of(folder, line))
    stock, fused = train(folder, line, plugins=(), main=main), train(folder, line, main=main)
    assert_fused(fused, stock)
    assert_same_training(fused, stock)
    taught = train(folder, f"{line} {TEACHER}", main=main)
    assert_stock_because(taught, "the teacher")
    assert (taught.logits_made, len(taught.lines)) == (1, 1)


@slow
def test_sft_in_bf16(folder):
    check_parity(folder, f"{SFT} {BF16} --cross_entropy_loss_fusion true", dtype=torch.bfloat16)


@slow
def test_grpo_in_bf16(folder, monkeypatch):
    """Against stock with fp32 logits: rounding those moves its gradients by up to 3%."""

    def unrounded(model, hidden, **ignored):
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden.float())
        return hidden @ model.output_layer.weight.float().T

    line = f"{GRPO} {REFERENCE} {BF16}"
    fused = train(folder, line)
    assert (fused.logits_made, fused.warnings) == (0, [])
    monkeypatch.setattr("mcore_bridge.model.GPTModel._forward_output_layer", unrounded)
    assert_same_training(fused, train(folder, line, plugins=()), torch.bfloat16)


@slow
@pytest.mark.parametrize(
    "line",
    [WITH_PROMPTS, f"{WITH_PROMPTS} --enable_dft_loss true", GRPO],
    ids=["sft", "dft", "grpo"],
)
def test_a_small_budget(folder, line, monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_BUDGET_MB", "0.25")
    (said,) = check_parity(folder, line).lines
    assert "0.25 MiB budget" in said and "keep schedule" not in said


@slow
@pytest.mark.parametrize("line", [SFT, f"{GRPO} {REFERENCE}"], ids=["sft", "grpo"])
def test_a_variable_samples_the_backward(folder, line, monkeypatch):
    exact = train(folder, line)
    monkeypatch.setenv("MEGATRON_XENT_BACKWARD_SAMPLES", "32")
    run = train(folder, line)
    assert run.metrics[0]["loss"] == exact.metrics[0]["loss"]
    assert_sampled(run.gradients[0], exact.gradients[0], 32)
    # GRPO's first pass has no backward, and its reference says nothing.
    assert len(run.lines) == 1 + (line != SFT) and "32 samples a token" in run.lines[-1]


@slow
def test_a_variable_permits_fp8(folder, monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_FP8_BACKWARD", "1")
    (said,) = train(folder, SFT).lines
    assert "no FP8 backward, since the head is in float32" in said


@slow
@pytest.mark.parametrize("line", [SFT, DPO, GRPO], ids=["sft", "dpo", "grpo"])
def test_strict_passes_what_is_fused(folder, line, monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    assert train(folder, line).logits_made == 0


@slow
@pytest.mark.parametrize(
    ("line", "task"),
    [
        (
            "sft --task_type seq_cls --num_labels 2 --problem_type single_label_classification "
            "--dataset {0}/classes.jsonl",
            "seq_cls",
        ),
        ("rlhf --rlhf_type rm --dataset {0}/pairs.jsonl", "seq_cls"),
        ("sft --task_type embedding --loss_type infonce --dataset {0}/similar.jsonl", "embedding"),
        (
            "sft --task_type generative_reranker --loss_type pointwise_reranker "
            "--dataset {0}/similar.jsonl",
            "generative_reranker",
        ),
    ],
    ids=["classifier", "reward_model", "embedding", "reranker"],
)
def test_other_tasks_only_warn_even_under_strict(folder, line, task, monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    monkeypatch.setenv("GENERATIVE_RERANKER_POSITIVE_TOKEN", "y")
    monkeypatch.setenv("GENERATIVE_RERANKER_NEGATIVE_TOKEN", "n")
    run = train(folder, line)
    assert_same_training(run, train(folder, line, plugins=()))
    assert len(run.warnings) == 1 and f"task_type {task}" in run.warnings[0] and not run.lines


@slow
def test_gkd_stays_stock(folder, monkeypatch):
    run = train(folder, GKD)
    assert_same_training(run, train(folder, GKD, plugins=()))
    assert_stock_because(run, "rlhf_type gkd")
    assert not run.lines
    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    with pytest.raises(RuntimeError, match="would stay stock.*rlhf_type gkd"):
        train(folder, GKD)


def change_logits(monkeypatch, change):
    """Through the method that mcore-bridge's models, such as Gemma's, override."""
    from mcore_bridge.model import GPTModel

    stock = GPTModel._forward_output_layer
    monkeypatch.setattr(
        GPTModel, "_forward_output_layer", lambda *args, **kwargs: change(stock(*args, **kwargs))
    )


@slow
@pytest.mark.parametrize("line", [SFT, GRPO], ids=["sft", "grpo"])
def test_a_model_that_caps_its_logits(folder, line, monkeypatch):
    change_logits(monkeypatch, lambda logits: torch.tanh(logits / 3) * 3)
    check_parity(folder, line)


@slow
@pytest.mark.parametrize("line", [SFT, f"{GRPO} --beta 0 --tuner_type lora"], ids=["sft", "grpo"])
def test_a_model_that_reads_its_logits_stays_stock(folder, line, monkeypatch):
    change_logits(monkeypatch, lambda logits: logits.clamp(min=-1))
    run = train(folder, line)
    assert_same_training(run, train(folder, line, plugins=()))
    assert_stock_because(run, "clamp")
    assert not run.lines
    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    with pytest.raises(RuntimeError, match="would stay stock.*clamp"):
        train(folder, line)


def moved(function):
    """The same function, but its body no longer shows what it relies on."""
    return lambda *args, **kwargs: function(*args, **kwargs)


@slow
@pytest.mark.parametrize(
    ("line", "place"),
    [
        (SFT, "base.BaseMegatronTrainer.__init__"),
        (SFT, "base.BaseMegatronTrainer.prepare_model"),
        (DPO, "rlhf_mixin.MegatronRLHFTrainer.null_ref_context"),
        (GRPO, "utils.compute_per_token_logps_fn"),
        (GRPO, "grpo_trainer.MegatronGRPOTrainer.forward_step"),
        (GRPO, "vocab_parallel_utils.compute_logps_and_entropy_from_logits"),
    ],
    ids=lambda value: "" if " " in value else value.rpartition(".")[2],
)
def test_a_moved_hook_is_refused(folder, line, place, monkeypatch):
    path = f"swift.megatron.trainers.{place}"
    monkeypatch.setattr(path, moved(pkgutil.resolve_name(path)))
    with (
        mock.patch("megatron_xent.frameworks.swift._adapter.patch_model") as patch_model,
        pytest.raises(RuntimeError, match=rf"{place.rpartition('.')[2]}.*tried with ms-swift 4\.6"),
    ):
        train(folder, line)
    patch_model.assert_not_called()


@slow
def test_a_bad_budget_is_refused(folder, monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_BUDGET_MB", "lots")
    with pytest.raises(ValueError, match="MEGATRON_XENT_BUDGET_MB"):
        train(folder, SFT)


@slow
def test_the_module_itself_is_refused_as_a_plugin(folder):
    with pytest.raises(ImportError, match=f"Pass --external_plugins {switch.PLUGIN}"):
        train(folder, SFT, plugins=[switch.__file__])


@slow
def test_the_plugin_hides_no_package_and_leaves_inference_alone():
    script = f"""
import importlib.util, sys
from swift.utils import import_external_file
before = importlib.util.find_spec("verl")
import_external_file({switch.PLUGIN!r})
assert importlib.util.find_spec("verl") == before
assert not [name for name in sys.modules if name.startswith(("megatron", "swift.megatron"))]
"""
    assert [file.stem for file in Path(switch.PLUGIN).parent.glob("*.py")] == [
        "megatron_xent_swift"
    ]
    if dist.get_rank() == 0:
        result = jobs.python("-c", script)
        assert result.code == 0, result.output


WITHOUT_MEGATRON = """
import sys
from swift.pipelines import sft_main
from swift.trainers import Seq2SeqTrainer
Seq2SeqTrainer.__init__ = lambda *args, **kwargs: sys.exit("has its trainer")
sft_main(sys.argv[1:])
"""


@slow
@pytest.mark.parametrize("strict", ["0", "1"])
def test_swifts_own_trainer_warns_or_under_strict_fails(folder, tmp_path, strict):
    if dist.get_rank() > 0:
        return
    flags = f"--model {folder}/policy --dataset {folder}/chat.jsonl --output_dir {tmp_path}"
    flags += " --model_type qwen3 --template qwen3_nothinking --use_hf true --check_model false"
    flags += f" --use_cpu true --report_to none --external_plugins {switch.PLUGIN}"
    with outside_torchrun():
        result = jobs.python("-c", WITHOUT_MEGATRON, *flags.split(), MEGATRON_XENT_STRICT=strict)
    kind = "RuntimeError" if strict == "1" else "UserWarning"
    line = f"{kind}: megatron_xent: the LM head stays stock: the command is `swift`"
    assert result.output.count(line) == 1, result.output[-5000:]
    assert result.output.endswith("has its trainer\n") == (strict == "0")


def outside_torchrun():
    launchers = ("TORCHELASTIC", "RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_")
    outside = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    return mock.patch.dict(os.environ, outside, clear=True)


@slow
def test_the_megatron_command(folder, tmp_path):
    """As a user runs it: swift starts its own ranks and data workers, and saves a checkpoint."""
    expected = train(folder, SFT, plugins=()).metrics
    if dist.get_rank() > 0:
        return
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if 'RANK' in os.environ:\n"
        "    from tests.distributed.frameworks import swift_on_cpu\n"
        "    swift_on_cpu.install()\n"
    )
    flags = f"--dataset {{0}}/chat.jsonl --output_dir {tmp_path}/out --dataloader_num_workers 1"
    flags += " --dataloader_multiprocessing_context spawn --no_save_optim true --no_save_rng true"
    with outside_torchrun():
        plugin = jobs.python("-m", "megatron_xent.frameworks.swift").output.rstrip("\n")
        result = jobs.python(
            *("-m", "swift.cli._megatron.main", "sft", *command_line(folder, flags)),
            *("--external_plugins", plugin),
            path=[tmp_path],
            NPROC_PER_NODE=str(RANKS),
            PET_STANDALONE="1",  # a free port
        )
    assert result.code == 0, result.output[-5000:]
    assert len(result.plugin_lines) == 1 and "the LM head is fused" in result.plugin_lines[0]
    logged = map(json.loads, (tmp_path / "out" / "logging.jsonl").read_text().splitlines())
    for ours, theirs in zip(logged, expected, strict=False):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-5)
    assert (tmp_path / "out" / f"checkpoint-{STEPS}" / "model.safetensors").exists()
