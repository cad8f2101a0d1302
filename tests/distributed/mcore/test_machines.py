"""Where the kernels can't run, a head stays stock with one warning, and keeps its options."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent._self_check import _report
from tests.support.machines import pretend_rocm
from tests.support.megatron_models import (
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    build_model,
    make_batch,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_same_training,
    assert_stock_because,
    watch,
)

# isort: split
from megatron_xent.mcore import FusedOutputLayer, model_logits, patch_model
from megatron_xent.mcore._training import flags as _flags
from megatron_xent.mcore._training import stats as _stats

pytestmark = pytest.mark.usefixtures("megatron")


def assert_one_warning(run, cause):
    (warning,) = run.warnings
    assert cause in warning and run.logits_made == 1


def test_a_patched_model_trains_as_stock(monkeypatch):
    cause = pretend_rocm(monkeypatch)
    run = Trainer(SEQUENCE_PARALLEL, {"fp8_backward": True}).train()
    assert_stock_because(run, cause)
    assert_same_training(run, Trainer(SEQUENCE_PARALLEL, None).train())


def test_its_options_give_what_the_fused_head_does(monkeypatch):
    options = {"z_loss": 0.01, "label_smoothing": 0.1, "softcap": 5.0}
    fused, cause = Trainer(SHARDED, options).train(), pretend_rocm(monkeypatch)
    run = Trainer(SHARDED, options).train()
    assert_stock_because(run, cause)
    assert_same_training(run, fused)


def test_strict_is_an_error(monkeypatch):
    cause, trainer = pretend_rocm(monkeypatch), Trainer(SHARDED, {"strict": True})
    with pytest.raises(RuntimeError, match=f"would stay stock.*{cause}"):
        trainer.step()


def test_the_flag_still_logs_its_figures(monkeypatch, parse):
    monkeypatch.setattr(_flags, "log_with_megatron", lambda: None)
    monkeypatch.setattr(_stats, "STEP_STATS", _stats._StepStats())
    parse("--fused-lm-head --fused-lm-head-log-stats")
    build_model()(**make_batch())
    expected, cause = _stats.STEP_STATS.take(), pretend_rocm(monkeypatch)
    with watch(model := build_model()) as run:
        model(**make_batch())
    assert_one_warning(run, cause)
    assert expected["mean logsumexp"] > 0
    torch.testing.assert_close(_stats.STEP_STATS.take(), expected)


def test_model_logits_gives_dense_logits_that_a_loss_takes(monkeypatch):
    cause, model, batch = pretend_rocm(monkeypatch), build_model(), make_batch()
    with watch(model) as run:
        logits = model_logits(model, **without(batch, "labels", "loss_mask"))
    assert_one_warning(run, cause)
    losses = mx.cross_entropy(logits, batch["labels"].T, reduction="none")
    torch.testing.assert_close(losses.T, model(**batch))


def test_a_frameworks_switch_gets_real_logits(monkeypatch):
    cause, model = pretend_rocm(monkeypatch), build_model()
    inputs = without(make_batch(), "labels", "loss_mask")
    expected = model(**inputs)
    with watch(model) as run:
        patch_model(model, lazy_logits=True, announce=True)
        logits = model(**inputs)
    assert_one_warning(run, cause)
    assert type(logits) is torch.Tensor and torch.equal(logits, expected)


def test_the_fused_layer_takes_the_stock_path(monkeypatch):
    config, labels = build_model().config, make_batch()["labels"]
    layer = FusedOutputLayer(
        config.hidden_size, VOCABULARY, config=config, init_method=config.init_method, bias=False
    )
    hidden = torch.ones(*labels.T.shape, config.hidden_size, device=labels.device)
    expected, cause = layer(hidden, labels=labels), pretend_rocm(monkeypatch)
    with pytest.warns(Warning, match=f"stays stock: .*{cause}"):
        torch.testing.assert_close(layer(hidden, labels=labels), expected)


def test_the_self_check_fails_on_every_rank_if_one_cannot_run(monkeypatch, device, group, capsys):
    if group.rank() == group.size() - 1:
        pretend_rocm(monkeypatch)
    assert _report(device, group) == 1
    assert group.rank() or "ROCm" in capsys.readouterr().out.splitlines()[-1]
