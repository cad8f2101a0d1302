"""A patched model's forward never waits for what its decoder has queued."""

import pytest
import torch

from tests.support.megatron_models import LENGTH, SHARDED, build_chunks, make_batch, without

# isort: split
from megatron_xent._inputs.read_back import ReadBack
from megatron_xent.mcore import patch_model
from tests.support.schedules import watching_streams

pytestmark = pytest.mark.usefixtures("megatron", "cheap_streaming")
VARIANTS = ["mask", "no mask", "stream", "frozen stream", "mtp", "no_grad"]


def patched_call(variant, monkeypatch):
    monkeypatch.setattr(
        "megatron_xent._inputs.tokens.SHORT_SUM", 0
    )  # so that the weight is sampled
    setup = SHARDED.but(config={"mtp_num_layers": 1} if variant == "mtp" else {})
    (model,), batch = build_chunks(setup), make_batch(0, batch=800 // LENGTH)
    rows = len(model.output_layer.weight)
    if "stream" in variant and rows < 400:
        pytest.skip("the least budget already keeps so narrow a shard")
    tight = {"memory_budget": 4 * rows * (model.config.hidden_size + 540)}
    patch_model(model, **(tight if "stream" in variant else {}))
    model.output_layer.requires_grad_(variant != "frozen stream")

    def call():
        with torch.set_grad_enabled(variant != "no_grad"), watching_streams() as streams:
            model(**(without(batch, "loss_mask") if variant == "no mask" else batch))
        assert bool(streams) == ("stream" in variant)

    return model, call


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_reads_only_what_was_sent_before_the_decoder(monkeypatch, variant):
    model, call = patched_call(variant, monkeypatch)
    sent, early, read, send, wait = [], [], set(), ReadBack.__init__, ReadBack.by_rank
    monkeypatch.setattr(ReadBack, "__init__", lambda *it: sent.append(it[0]) or send(*it))
    monkeypatch.setattr(ReadBack, "by_rank", lambda self: read.add(self) or wait(self))
    model.decoder.register_forward_pre_hook(lambda *_: early.extend(sent))
    call()
    assert len(early) == 1 and read == set(early)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [it for it in VARIANTS if it != "mtp"])
def test_it_returns_while_the_decoder_is_still_running(monkeypatch, variant):
    model, call = patched_call(variant, monkeypatch)
    call()  # loading a kernel may wait
    finished = torch.cuda.Event()

    def keep_the_gpu_busy(*_):
        torch.cuda._sleep(1 << 31)
        finished.record()

    model.decoder.register_forward_hook(keep_the_gpu_busy)
    call()
    assert not finished.query()


def test_labels_that_change_after_they_were_counted_are_counted_again():
    (model,), batch = build_chunks(SHARDED), without(make_batch(0), "loss_mask")
    expected = model(**batch | {"labels": batch["labels"].flip(1)})

    def flip_labels(*_):
        batch["labels"].copy_(batch["labels"].flip(1))

    patch_model(model).decoder.register_forward_hook(flip_labels)
    torch.testing.assert_close(model(**batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("place", ["forward", "_postprocess", "pre-hook"])
def test_users_code_may_fill_the_labels_in_unseen(place):
    """As a broadcast does, which leaves their version as it was."""
    (model,), batch = build_chunks(SHARDED), without(make_batch(0), "loss_mask")
    expected, given = model(**batch), torch.full_like(batch["labels"], 1 << 20)

    def fill_in(*_):
        given.data.copy_(batch["labels"])

    def method(self, *args, **kwargs):
        fill_in()
        return getattr(stock, place)(self, *args, **kwargs)

    stock = type(model)
    if place == "pre-hook":
        model.register_forward_pre_hook(fill_in)
    else:
        model.__class__ = type("Filling", (stock,), {place: method})
    patch_model(model, strict=True)
    torch.testing.assert_close(model(**batch | {"labels": given}), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_mtp_refuses_a_bad_label_before_any_of_its_heads_runs(monkeypatch, entry):
    (model,), batch = build_chunks(SHARDED.but(config={"mtp_num_layers": 1})), make_batch(0)
    batch["labels"][0, 3], batch["loss_mask"][0, 3] = 1 << 20, 1
    monkeypatch.setattr(
        "megatron_xent.mcore._loss.token_losses", lambda *_, **__: pytest.fail("a head ran")
    )
    with pytest.raises(ValueError, match="labels must be in"):
        getattr(patch_model(model), entry)(**batch)
