"""Takes the place of the logits processor in verl's Megatron engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_xent import LazyLogits, token_stats
from megatron_xent.compat import score_around
from megatron_xent.frameworks._environment import head_options, may_read_logits, without_backward
from megatron_xent.frameworks._hosts import VERL
from megatron_xent.frameworks.verl._batch import (
    is_verls_distillation,
    tokens_read_by,
    without_masked_outliers,
)
from megatron_xent.frameworks.verl._distillation import top_k_outputs
from megatron_xent.mcore import language_models, leave_stock, patch_model
from megatron_xent.patching import assigned, is_from, unwrapped, wrap_once

_ENGINE = "verl.workers.engine.megatron.transformer_impl:MegatronEngineWithLMHead"
_WORKER = "verl.workers.engine_workers:TrainingWorker"
_REGISTRY = "verl.models.mcore.registry"
_PROCESSOR, _FORWARD = "_lm_head_logits_processor", "gptmodel_forward_model_engine"
_GREEDY = 1e-8  # what verl takes for a temperature of 0
_HAS_CHOSEN = "_megatron_xent_has_chosen_a_head"
DROPS_RESULTS = "_megatron_xent_drops_results"
# The engine's methods that a training step's per-token results pass through.
_SEE_RESULTS = (
    *("train_batch", "forward_backward_batch", "forward_step"),
    *("prepare_model_outputs", "postprocess_micro_batch_func"),
)

_unwrap = VERL.require("verl.utils.megatron_utils:unwrap_model")


def install() -> None:
    VERL.require(f"{_WORKER}.train_batch", uses=["train_batch", "pop"])
    VERL.require(f"{_ENGINE}.initialize", uses=["module", "forward_only"])
    VERL.require(
        f"{_ENGINE}.{_PROCESSOR}",
        takes=[
            *("logits", "label", "temperature", "calculate_sum_pi_squared", "calculate_entropy"),
            *("distillation_use_topk", "distillation_only", "logits_processor_func", "batch"),
        ],
    )
    VERL.require(f"{_ENGINE}.forward_step", uses=[_PROCESSOR, "get_mcore_engine_forward_fn"])
    VERL.require(f"{_REGISTRY}:get_mcore_engine_forward_fn", uses=[_FORWARD])
    VERL.require(f"{_REGISTRY}:{_FORWARD}", takes=["logits_processor", "logits_processor_args"])

    wrap_once(VERL.require(_WORKER), "train_batch", _train_batch)
    wrap_once(VERL.require(_ENGINE), "initialize", _initialize)
    wrap_once(VERL.require(_ENGINE), _PROCESSOR, _process_logits)
    wrap_once(VERL.require(_REGISTRY), _FORWARD, _forward)


def _initialize(stock: Callable, engine: Any) -> None:
    options = head_options()
    # verl's own fused kernels would replace the model's forward, and pass the head by.
    engine.engine_config.use_fused_kernels = False
    stock(engine)
    setattr(engine, _HAS_CHOSEN, True)
    if engine.model_config.model_type == "value_model":
        return leave_stock(engine.module, "the critic has a value head")
    for name in ("forward_step", _PROCESSOR):
        if not (options["strict"] or is_from("verl", getattr(engine, name))):
            return leave_stock(engine.module, may_read_logits(f"a custom {name}"))
    is_actor = not engine.engine_config.forward_only
    options = options if is_actor else without_backward(options)
    patch_model(engine.module, lazy_logits=True, announce=is_actor, **options)


def _train_batch(stock: Callable, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """The one caller that drops the per-token results. Every other hands them to the user."""
    with assigned(worker.engine, DROPS_RESULTS, is_from("verl", stock)):
        return stock(worker, *args, **kwargs)


def _only_the_loss_reads(engine: Any) -> bool:
    is_stock = all(is_from("verl", getattr(engine, name, None)) for name in _SEE_RESULTS)
    return is_stock and getattr(engine, DROPS_RESULTS, False)


def _forward(stock: Callable, model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Adds per-token inputs, which verl then packs, pads and splits as it does the labels."""
    processor, inputs = kwargs.get("logits_processor"), kwargs.get("logits_processor_args", {})
    asked = getattr(processor, "keywords", {})
    if not (_unwrap(model).post_process and "batch" in asked and "label" in inputs):
        return stock(model, input_ids, *args, **kwargs)
    batch = asked["batch"]
    for head in language_models(model)[:1]:  # MTP takes these labels too
        inputs["label"] = without_masked_outliers(inputs["label"], batch, head.vocab_size)
    if engine := _engine_if_ours(processor):
        loss = asked["logits_processor_func"]
        if _only_the_loss_reads(engine):
            inputs["is_read"] = tokens_read_by(loss, batch)
        if asked["distillation_use_topk"] and is_verls_distillation(loss):
            inputs["teacher_ids"] = batch["teacher_ids"]
            inputs["teacher_log_probs"] = batch["teacher_logprobs"]
    return stock(model, input_ids, *args, **kwargs)


def _engine_if_ours(processor: Any) -> Any:
    method = processor.func
    function = getattr(method, "__func__", None)
    return None if unwrapped(function) is function else method.__self__


def _process_logits(
    stock: Callable,
    engine: Any,
    logits: Tensor,
    label: Tensor,
    temperature: Tensor,
    *,
    is_read: Tensor | None = None,
    teacher_ids: Tensor | None = None,
    teacher_log_probs: Tensor | None = None,
    **asked: Any,
) -> dict[str, Tensor | None]:
    loss = asked["logits_processor_func"]
    if not (isinstance(logits, LazyLogits) or hasattr(engine, _HAS_CHOSEN)):
        cause = "the engine was initialised before the switch was imported, or by code of its own"
        leave_stock(engine.module, cause, head_options()["strict"])
    if isinstance(logits, LazyLogits) and asked["distillation_use_topk"] and teacher_ids is None:
        cause = "the top-k distillation loss is not verl's own"
        leave_stock(engine.module, cause, head_options()["strict"])
        logits = logits.materialize()
    if not isinstance(logits, LazyLogits):
        return stock(engine, logits, label, temperature, **asked)

    temperature = temperature.where(temperature > 0, _GREEDY)
    if teacher_ids is not None:  # verl leaves out the ids that the student lacks
        vocabulary = logits.shape[-1] * engine.engine_config.tensor_model_parallel_size
        teacher_ids = teacher_ids.where((teacher_ids >= 0) & (teacher_ids < vocabulary), -1)
    score = partial(
        token_stats,
        logits.with_temperature(temperature),
        loss_mask=is_read,
        entropy=asked["calculate_entropy"],
        log_probs_at=teacher_ids,
        top_k=None if teacher_ids is None else teacher_ids.shape[-1],
    )
    stats = score(None) if asked["distillation_only"] else score_around(label < 0, label, score)
    outputs = {"log_probs": stats.log_prob, "entropy": stats.entropy}
    if asked["calculate_sum_pi_squared"]:
        squared = token_stats(logits.with_temperature(temperature / 2), loss_mask=is_read)
        assert squared.logsumexp is not None and stats.logsumexp is not None
        outputs["sum_pi_squared"] = torch.exp(squared.logsumexp - 2 * stats.logsumexp)
    if teacher_ids is not None and teacher_log_probs is not None:
        floor = loss.keywords["distillation_config"].distillation_loss.log_prob_min_clamp
        outputs |= top_k_outputs(stats, teacher_ids, teacher_log_probs, floor)
    return {name: value for name, value in outputs.items() if value is not None}
