"""Megatron-Bridge's own `pretrain`, `finetune` and `distill`, stock against fused.

Every logged metric and every gradient is compared. CUDA, Transformer Engine, the resiliency
extension and TensorBoard are stubbed. DPO is Bridge's step and loss under `pretrain`.
"""

import dataclasses
import functools
import itertools
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed.frameworks.bridge_runs import (
    IS_OLD,
    LENGTH,
    LOADER,
    VOCABULARY,
    AtStart,
    RandomText,
    assert_fused,
    assert_same,
    configure,
    distilling,
    instructions,
    provider,
    sample,
    train,
)
from tests.support.doc_samples import FRAMEWORKS, fenced_blocks, run_sample
from tests.support.megatron_models import RANKS, needs
from tests.support.megatron_training import assert_sampled, assert_stock_because
from tests.support.modelopt_plugin import modelopt  # noqa: F401

# isort: split
from megatron.bridge.models.gemma.gemma4_provider import Gemma4DenseProvider
from megatron.bridge.models.hybrid.hybrid_provider import HybridModelProvider
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import callbacks, gpt_step
from megatron.bridge.training import config as configs
from megatron.bridge.training import train as loop
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.model_load_save import load_model_config
from megatron.bridge.training.post_training.distillation import loss_func_kd
from megatron.bridge.training.utils.train_utils import create_value_head_hook
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from modelopt.torch import quantization
from modelopt.torch.distill.plugins.megatron import LogitsKLLoss

from megatron_xent import distillation_loss
from megatron_xent._engine.masked import WithMasked
from megatron_xent.frameworks.bridge import FusedLMHead, _modelopt

slow = pytest.mark.slow
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("STRICT", "BUDGET_MB", "BACKWARD_SAMPLES", "FP8_BACKWARD"):
        monkeypatch.delenv(f"MEGATRON_XENT_{name}", raising=False)


def spare_the_logits(model):
    """Megatron's cross-entropy overwrites fp32 logits, which ModelOpt has yet to read."""
    if hasattr(model, "teacher_model") and model.config.params_dtype == torch.float32:
        loss = model.compute_language_model_loss
        model.compute_language_model_loss = lambda labels, logits: loss(labels, logits.clone())


def check_parity(make_config, *both, options=None, **how):
    config = make_config()
    stock = train(config, *both, AtStart(spare_the_logits), **how)
    fused = train(make_config(), *both, FusedLMHead(strict=True, **options or {}), **how)
    assert_fused(fused, stock)
    assert_same(fused, stock, config.model.params_dtype)
    return fused, stock


def check_stays_stock(make_config, cause, *both, **how):
    stock = train(make_config(), *both, **how)
    run = train(make_config(), *both, FusedLMHead(), **how)
    assert_stock_because(run, cause)
    assert_same(run, stock)
    with pytest.raises(RuntimeError, match=f"strict.*{cause}"):
        train(make_config(), *both, FusedLMHead(strict=True), **how)
    return run


def check_masked_tokens(make_config, saves_work=True, **how):
    """Every sample starts with at least three masked tokens."""
    spy = mock.patch.object(WithMasked, "forward", autospec=True, side_effect=WithMasked.forward)
    with spy as masked:
        fused, stock = check_parity(make_config, **how)
    assert masked.called == saves_work
    assert fused.losses and all(losses[:, :3].all() for losses in fused.losses)
    torch.testing.assert_close(fused.losses, stock.losses, atol=1e-4, rtol=0)
    return fused


def test_pretraining_is_fused_and_masked_tokens_save_work():
    check_masked_tokens(lambda: configure(provider()))


def gemma4(**changes):
    sizes = {"num_layers": 2, "kv_channels": 8, "global_kv_channels": 8, "num_query_groups": 2}
    shared = {"num_kv_shared_layers": 0, "window_attn_skip_freq": 2, "per_layer_embed_dim": 8}
    cap = {"final_logit_softcapping": 3.0, "per_layer_embed_vocab_size": VOCABULARY}
    tied = {"share_embeddings_and_output_weights": True}
    return provider(Gemma4DenseProvider, **sizes, **shared, **cap, **tied, **changes)


def gemma2():
    from megatron.bridge.models.gemma.gemma2_provider import Gemma2ModelProvider

    plain = {"layernorm_zero_centered_gamma": False, "window_size": None}
    return provider(Gemma2ModelProvider, kv_channels=8, final_logit_softcapping=3.0, **plain)


def hybrid(**changes):
    """Attention layers only: Mamba's mixer needs mamba-ssm, and never meets the head."""
    attention = get_gpt_layer_local_spec()
    attention.submodules.pre_mlp_layernorm = attention.submodules.mlp = IdentityOp
    attention.submodules.mlp_bda = IdentityFuncOp
    layers = HybridStackSubmodules(attention_layer=attention)
    spec = ModuleSpec(HybridStack, params={"post_layer_norm": False}, submodules=layers)
    small = {"init_method_std": 0.2, "hybrid_layer_pattern": "*"}  # it has no final norm
    changes["attention_backend"] = AttnBackend.auto  # all models in a process must have the same
    return provider(HybridModelProvider, hybrid_stack_spec=spec, **small, **changes)


MODELS = {
    "tied-sp": lambda: provider(sp=True, share_embeddings_and_output_weights=True),
    "bf16": lambda: provider(dtype=BF16),
    "pipeline": lambda: provider(tp=RANKS // 2, pp=2),
    "interleaved": lambda: provider(
        tp=RANKS // 2, pp=2, num_layers=4, virtual_pipeline_model_parallel_size=2
    ),
    "hybrid": hybrid,
    "gemma4": gemma4,
    "gemma2": pytest.param(gemma2, marks=needs(IS_OLD, "a Bridge that has Gemma 2")),
}


@slow
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_other_models_and_layouts(model):
    check_parity(lambda: configure(model(), steps=1))


@slow
def test_the_mask_leaves_the_mtp_loss_as_it_is():
    check_masked_tokens(lambda: configure(provider(mtp_num_layers=1)))


@slow
def test_evaluation_alone_is_fused():
    check_parity(lambda: configure(provider(), skip_train=True))


@slow
def test_options_come_from_keywords_and_else_from_the_environment(monkeypatch):
    stock = train(configure(provider()))
    monkeypatch.setenv("MEGATRON_XENT_BUDGET_MB", "3")
    (line,) = train(configure(provider(), steps=1), FusedLMHead()).lines
    assert "a 3 MiB budget" in line

    run = train(configure(provider()), FusedLMHead(memory_budget=2**19, skip_masked_tokens=False))
    assert_fused(run, stock)
    assert_same(run, stock)
    assert "a 0.5 MiB budget" in run.lines[0]
    torch.testing.assert_close(run.losses, stock.losses, atol=2e-5, rtol=0)
    with pytest.raises(TypeError, match="budget_mb"):
        FusedLMHead(budget_mb=3)


@slow
@pytest.mark.parametrize(
    ("model", "samples"), [(provider, 32), (distilling, 2048)], ids=["pretraining", "distillation"]
)
def test_a_variable_samples_the_backward(monkeypatch, model, samples):
    """A row of p - t has no large entry for a label, so the same error takes more samples."""
    exact = train(configure(model(), steps=1), FusedLMHead())
    monkeypatch.setenv("MEGATRON_XENT_BACKWARD_SAMPLES", str(samples))
    run = train(configure(model(), steps=1), FusedLMHead())
    assert run.metrics[0] == exact.metrics[0]
    assert_sampled(run.gradients[0], exact.gradients[0], samples)
    (line,) = run.lines
    assert f"{samples} samples a token" in line


@slow
def test_a_variable_permits_fp8_unless_a_keyword_asks_for_samples(monkeypatch):
    monkeypatch.setenv("MEGATRON_XENT_FP8_BACKWARD", "1")
    (line,) = train(configure(provider(), steps=1), FusedLMHead()).lines
    assert "no FP8 backward, since the head is in float32" in line
    (line,) = train(configure(provider(), steps=1), FusedLMHead(backward_samples=32)).lines
    assert "32 samples a token" in line


def saving(folder, **changes):
    return configs.CheckpointConfig(save=str(folder), save_interval=2, **changes)


def finetuning(folder, make_peft):
    train(configure(provider(), checkpoint=saving(folder / "base")))
    return lambda: configure(
        provider(),
        dataset=instructions(folder),
        peft=make_peft(),
        checkpoint=configs.CheckpointConfig(pretrained_checkpoint=str(folder / "base")),
        validation=configs.ValidationConfig(eval_iters=0, eval_interval=9),
    )


@slow
@pytest.mark.parametrize("make_peft", [lambda: None, lambda: LoRA(dim=4)], ids=["sft", "lora"])
def test_finetuning(shared_path, make_peft):
    fused = check_masked_tokens(finetuning(shared_path, make_peft), entry=finetune)
    trains_head = any("output_layer" in name for _, name in fused.gradients[0])
    assert trains_head == (make_peft() is None)


@slow
def test_lora_on_the_head_stays_stock(shared_path):
    on_head = functools.partial(LoRA, dim=4, target_modules=["linear_fc1", "output_layer"])
    check_stays_stock(finetuning(shared_path, on_head), "LoRALinear", entry=finetune)


def step_without_labels(state, batches, model):
    batch = next(batches)

    def loss(output):
        return output.square().mean(), {"size": output.detach().square().mean()}

    return model(batch["tokens"], batch["position_ids"], None), loss


@slow
def test_a_value_head_only_warns_under_strict(monkeypatch):
    def config():
        model = provider()
        model.register_pre_wrap_hook(create_value_head_hook(model.hidden_size, False))
        return configure(model, steps=1)

    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    run = train(config(), FusedLMHead(), step=step_without_labels)
    assert_same(run, train(config(), step=step_without_labels))
    assert not run.lines and len(run.warnings) == 1 and "value or class" in run.warnings[0]


@dataclasses.dataclass
class Pairs(RandomText):
    def build_datasets(self, context):
        reference = {"loss_multiplier": 1.0, "ref_num_tokens": 20}
        splits = super().build_datasets(context)
        for row in itertools.chain(*splits):  # masked, as an image's id in a prompt would be
            row["labels"] = row["labels"].index_fill(0, torch.tensor(1), VOCABULARY + 3)
        return [
            [
                {**row, **reference, "pair_id": index // 2, "ref_logprob_sum": -300.0 - index}
                for index, row in enumerate(split)
            ]
            for split in splits
        ]

    pad_seq_length_to_mult: int = 1


@slow
@needs(not IS_OLD, "a Bridge that has DPO")
def test_dpo_is_fused_and_refuses_what_would_change_its_log_probs():
    from megatron.bridge.training import dpo, dpo_step

    def config():
        dataset = Pairs(dataloader_type="single", **LOADER)
        return configure(provider(), steps=1, dataset=dataset, dpo=dpo.DPOLossConfig())

    stock = train(config(), step=dpo_step.forward_step)
    fused = train(config(), FusedLMHead(strict=True), step=dpo_step.forward_step)
    assert_fused(fused, stock)
    assert_same(fused, stock, tokens=2 * LENGTH)  # it logs weighted sums over a sequence
    with pytest.raises(ValueError, match="z_loss cannot be used with DPO"):
        train(config(), FusedLMHead(z_loss=1e-4), step=dpo_step.forward_step)


def reversed_kl():
    student = provider()
    criterion = LogitsKLLoss(student, temperature=0.7, reverse=True)
    return distilling(student, criterion={("output_layer", "output_layer"): criterion})


MIXED = {"kd_loss_alpha": 0.6, "logit_kl_temperature": 2.0}
DISTILLATIONS = {
    "default": distilling,
    "with-labels-sp": lambda: distilling(provider(sp=True), **MIXED),
    "reverse": reversed_kl,
    "bf16": lambda: distilling(provider(dtype=BF16), **MIXED),
    "pipeline": lambda: distilling(provider(tp=RANKS // 2, pp=2), **MIXED),
    "gemma4": lambda: distilling(gemma4(), gemma4(hidden_size=48), **MIXED),
    "hybrid": lambda: distilling(hybrid(), hybrid(hidden_size=48), **MIXED),
    "mtp": lambda: distilling(provider(mtp_num_layers=1)),
    "mtp-skipped": lambda: distilling(
        provider(mtp_num_layers=1), freeze_mtp=True, skip_frozen_mtp=True, **MIXED
    ),
    "hidden-states": lambda: distilling(
        intermediate_layer_pairs=[("decoder.final_layernorm",) * 2], **MIXED
    ),
}


@slow
@pytest.mark.parametrize("model", DISTILLATIONS.values(), ids=DISTILLATIONS)
def test_distillation_forms_neither_models_logits(model):
    fused, _ = check_parity(lambda: configure(model(), steps=1 + (model is distilling)))
    assert not fused.has_head or all(it["logits distillation loss"] > 0.1 for it in fused.metrics)


@slow
@pytest.mark.parametrize("skips", [True, False])
def test_distillation_takes_the_budget_and_the_mask(skips):
    options = {"memory_budget": 2**16, "skip_masked_tokens": skips}
    with mock.patch.object(_modelopt, "distillation_loss", wraps=distillation_loss) as kl:
        check_masked_tokens(lambda: configure(distilling(**MIXED)), skips, options=options)
    students = [call.args[0]._source for call in kl.call_args_list]
    assert {source.linear.memory_budget for source in students} == {2**16}
    assert any(source.masked is not None for source in students) == skips


@slow
def test_the_mask_reaches_a_hybrid_student():
    check_masked_tokens(lambda: configure(DISTILLATIONS["hybrid"](), steps=1))


@slow
def test_distillation_masks_both_models_padding():
    real = VOCABULARY - 10

    def mask_padding(student):
        width = VOCABULARY // RANKS
        is_padding = torch.arange(width) + width * dist.get_rank() >= real
        for model in (student, student.teacher_model):
            model.output_layer.register_forward_hook(
                lambda layer, args, output: (output[0].masked_fill(is_padding, -1e9), None),
                prepend=True,
            )

    def config():
        return configure(distilling(**MIXED), steps=1)

    stock = train(config(), AtStart(mask_padding), AtStart(spare_the_logits))
    fused = train(config(), FusedLMHead(vocab_size=real))
    assert_fused(fused, stock)
    assert_same(fused, stock)


@slow
def test_distillation_with_overlapped_data_parallelism():
    def config():
        overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
        config = configure(distilling(provider(tp=RANKS // 2), **MIXED))
        config.ddp = configs.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **overlaps)
        config.train.global_batch_size = 8
        config.ddp.use_distributed_optimizer = config.optimizer.use_distributed_optimizer = True
        return config

    check_parity(config)


@slow
@pytest.mark.usefixtures("modelopt")
def test_a_quantised_student_is_fused():
    def quantise(chunks):
        def calibrate(model):
            model(sample(0)["tokens"][None], torch.arange(LENGTH)[None], None)

        return [quantization.quantize(chunks[0], quantization.INT8_DEFAULT_CFG, calibrate)]

    def config():
        student = provider()
        student.register_pre_wrap_hook(quantise)
        return configure(distilling(student), steps=1)

    layers = []
    note_layer = AtStart(lambda student: layers.append(student.output_layer))
    stock = train(config(), AtStart(spare_the_logits))
    fused = train(config(), note_layer, FusedLMHead(strict=True))
    assert hasattr(layers[0], "weight_quantizer")
    assert stock.logits_made > fused.logits_made == 1 and len(fused.lines) == 1  # the calibration's
    assert_same(fused, stock)


@slow
def test_z_loss_goes_with_the_label_loss_of_a_distillation():
    plain, regular = (
        train(configure(distilling(**MIXED), steps=1), FusedLMHead(z_loss=weight)).metrics[0]
        for weight in (0.0, 0.1)
    )
    assert regular["lm loss"] > plain["lm loss"] + 1
    assert regular["logits distillation loss"] == plain["logits distillation loss"]
    with pytest.raises(RuntimeError, match="z_loss cannot be applied"):
        train(configure(distilling()), FusedLMHead(z_loss=0.1))


@slow
def test_a_masked_token_s_divergence_may_be_trained_on():
    def step(state, batches, model):
        output, loss = gpt_step.forward_step_modelopt(state, batches, model)
        everywhere = {**loss.keywords, "loss_mask": torch.ones(2, LENGTH).cuda()}
        return output, functools.partial(loss_func_kd, **everywhere)

    check_parity(lambda: configure(distilling()), step=step)


@slow
def test_a_distilled_model_gives_real_logits_to_a_call_without_labels():
    class Sampling(callbacks.Callback):
        @torch.no_grad()
        def on_train_start(self, context):
            tokens = torch.arange(16).view(2, 8)
            results.append(context.model[0].eval()(tokens, tokens % 8, None))
            context.model[0].train()

    results = []
    train(configure(distilling(), steps=1), Sampling())
    run = train(configure(distilling(), steps=1), FusedLMHead(strict=True), Sampling())
    (warning,) = run.warnings
    assert "without `labels`" in warning and type(results[1]) is torch.Tensor
    torch.testing.assert_close(*results)


@slow
@pytest.mark.parametrize("model", [provider, distilling], ids=["gpt", "student"])
@pytest.mark.parametrize("skip_train", [False, True], ids=["training", "evaluation"])
def test_a_step_that_takes_logits_is_never_silent(model, skip_train):
    def run(*switch):
        config = configure(model(), steps=1, skip_train=skip_train)
        return train(config, *switch, step=step_without_labels)

    ours = run(FusedLMHead())
    assert_stock_because(ours, "without `labels`")
    assert_same(ours, run())
    with pytest.raises(RuntimeError, match="strict.*without `labels`"):
        run(FusedLMHead(strict=True))


@slow
def test_top_k_distillation_stays_stock():
    def config():
        return configure(distilling(logit_kl_topk=8), steps=1)

    assert not check_stays_stock(config, "TopLogitsKLLoss needs the logits").lines
    with pytest.raises(ValueError, match="cannot be applied.*TopLogitsKLLoss"):
        train(config(), FusedLMHead(softcap=30.0))


@slow
@pytest.mark.parametrize("watched", ["student", "teacher"])
def test_a_hook_that_reads_one_head_leaves_the_other_fused(watched):
    def read(layer, args, output):
        output[0].abs()

    def add_hook(student):
        model = student if watched == "student" else student.teacher_model
        model.output_layer.register_forward_hook(read)

    def config():
        no_evaluation = configs.ValidationConfig(eval_iters=0, eval_interval=9)
        return configure(distilling(logit_kl_temperature=2.0), steps=1, validation=no_evaluation)

    run = check_stays_stock(config, "needs the logits for `abs`", AtStart(add_hook))
    assert run.logits_made == 2  # one for each micro-batch
    assert len(run.lines) == (watched == "teacher")


@slow
@pytest.mark.parametrize("model", [provider, lambda: distilling(**MIXED)], ids=["gpt", "student"])
def test_a_checkpoint_knows_nothing_of_the_plugin(shared_path, model):
    folder = shared_path / "run"

    def saved_configuration(*callbacks):
        train(configure(model(), checkpoint=saving(folder)), *callbacks)
        return (folder / "iter_0000002" / "run_config.yaml").read_text()

    stocks = saved_configuration()
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    dist.barrier()
    assert saved_configuration(FusedLMHead(strict=True)) == stocks
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 3 and not any(b"megatron_xent" in path.read_bytes() for path in files)
    assert load_model_config(str(folder / "iter_0000002"))[0].hidden_size == 32

    loading = configs.CheckpointConfig(load=str(folder))
    spare = AtStart(spare_the_logits)
    resumed = train(configure(model(), steps=3, checkpoint=loading), spare)
    unbroken = train(configure(model(), steps=3), spare)
    unbroken.gradients, unbroken.metrics = unbroken.gradients[2:], unbroken.metrics[2:3]
    resumed.metrics = resumed.metrics[:1]
    assert_same(resumed, unbroken)


@slow
def test_a_bridge_whose_hook_has_moved_is_refused(monkeypatch):
    refusal = "does not support this version of Megatron-Bridge.*0.6.2 and 0.8.0"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=refusal):
        patch.delattr(callbacks.Callback, "on_train_start")
        FusedLMHead()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=refusal):
        patch.setattr(loop, "train", lambda forward_step_func, model: None)
        FusedLMHead()
    if IS_OLD:
        monkeypatch.setattr(gpt_step, "_forward_step_common", lambda *args: None)
        with pytest.raises(RuntimeError, match=refusal):
            FusedLMHead()


CHANGED_LOSSES = {
    "value": lambda loss: loss + 0.1,
    "gradient": lambda loss: 2 * loss - loss.detach(),
}


@slow
@pytest.mark.parametrize("change", CHANGED_LOSSES.values(), ids=CHANGED_LOSSES)
def test_a_modelopt_with_another_loss_is_refused(monkeypatch, change):
    finish = LogitsKLLoss.post_forward
    monkeypatch.setattr(
        LogitsKLLoss,
        "post_forward",
        lambda self, loss, **flags: finish(self, change(loss), **flags),
    )
    with pytest.raises(RuntimeError, match="version of nvidia-modelopt.*KL divergence.*0.49"):
        train(configure(distilling()), FusedLMHead())


@slow
def test_the_manuals_lines():
    runs = []

    def entry(*_, callbacks):
        runs.append(train(configure(provider(), steps=1), *callbacks))

    (text,) = (text for _, text in fenced_blocks(FRAMEWORKS) if "FusedLMHead" in text)
    entries = dict.fromkeys(("pretrain", "finetune", "distill"), entry)
    run_sample(text, config=None, forward_step=None, **entries)
    assert [(run.logits_made, len(run.lines)) for run in runs] == [(0, 1)] * 3


@slow
def test_a_launcher_can_pickle_the_callback():
    callback = pickle.loads(pickle.dumps(FusedLMHead(memory_budget=3 << 20)))
    (line,) = train(configure(provider(), steps=1), callback).lines
    assert "3 MiB budget" in line
