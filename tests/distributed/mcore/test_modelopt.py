"""To ModelOpt, a patched layer is the stock one. `scripts/test.sh --in modelopt` runs this."""

import copy
import importlib.util

import pytest
import torch

from tests.support.megatron_calls import step
from tests.support.megatron_models import (
    SEQUENCE_PARALLEL,
    build_model,
    make_batch,
    needs,
    without,
)
from tests.support.megatron_training import TOLERANCES, assert_close_in_norm, watch
from tests.support.modelopt_plugin import modelopt  # noqa: F401

# isort: split
from megatron.core import parallel_state

from megatron_xent.mcore import patch_model, unpatch_model

pytestmark = [
    needs(importlib.util.find_spec("modelopt"), "nvidia-modelopt"),
    pytest.mark.usefixtures("megatron", "modelopt"),
]

QUANTIZERS = {"off": [], "operands": ["input", "weight"], "all": ["input", "weight", "output"]}


def quantize(model, enabled):
    import modelopt.torch.quantization as mtq

    config = copy.deepcopy(mtq.INT8_DEFAULT_CFG)
    config["quant_cfg"] += [
        {"quantizer_name": f"*output_layer.{name}_quantizer", "enable": True} for name in enabled
    ]
    calibration = without(make_batch(seed=1), "loss_mask")
    return mtq.quantize(model, config, lambda model: model(**calibration))


def checkpoint_keys(model):
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.state_dict().keys(), model.sharded_state_dict(
        metadata={"dp_cp_group": replicas}
    ).keys()


@pytest.mark.parametrize("enabled", QUANTIZERS.values(), ids=QUANTIZERS)
@pytest.mark.parametrize("patch_first", [True, False], ids=["patched-first", "quantised-first"])
def test_quantising_gives_stocks_quantizers_keys_and_loss(patch_first, enabled):
    batch = make_batch()
    mask = batch["loss_mask"]
    stock = quantize(build_model(SEQUENCE_PARALLEL), enabled)
    expected_losses, expected_gradients = step(stock, batch, mask)

    model = build_model(SEQUENCE_PARALLEL)
    with watch(model) as run:
        if patch_first:
            quantize(patch_model(model), enabled)
        else:
            patch_model(quantize(model, enabled))
        run.logits_made = 0
        losses, gradients = step(model, batch, mask)

    quantizers = {name for name, _ in model.output_layer.named_children()}
    assert quantizers == {f"{name}_quantizer" for name in QUANTIZERS["all"]}
    assert checkpoint_keys(model) == checkpoint_keys(stock)
    torch.testing.assert_close(model.output_layer.state_dict(), stock.output_layer.state_dict())
    loss_tolerance, tolerance = TOLERANCES[torch.float32]
    torch.testing.assert_close(losses * mask, expected_losses * mask, atol=loss_tolerance, rtol=0)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_close_in_norm(gradient, expected, tolerance)
    # Quantised operands still fuse. A quantised result needs the logits.
    assert (run.logits_made > 0) == bool(run.warnings) == ("output" in enabled)
    assert all("TensorQuantizer" in text for text in run.warnings)
    assert torch.equal(unpatch_model(model)(**batch), expected_losses)
