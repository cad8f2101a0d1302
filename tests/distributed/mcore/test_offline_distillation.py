"""Megatron's own saver, files, reader and loss, with a stock and a fused head on either side.

Only the run's arguments, configuration and count of samples are stand-ins.
"""

from types import SimpleNamespace

import pytest
import torch

from tests.support.custom_heads import add_bias, cap, in_layer, in_loss_method
from tests.support.megatron_models import (
    BATCH,
    LENGTH,
    MTP,
    MUP,
    PIPELINED,
    RANKS,
    RELEASE,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    Setup,
    needs_mup,
    needs_ranks,
    needs_release,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_sampled,
    assert_stock_because,
)

# isort: split
from megatron.core import parallel_state

from megatron_xent._backward.linear import LinearGradients

if RELEASE < (0, 19):  # whose own megatron.training, if it has one, lacks this
    pytest.skip("needs megatron-core 0.19", allow_module_level=True)
distillation = pytest.importorskip("megatron.training.distillation")
cached_logits_loss, logits_saver = distillation.cached_logits_loss, distillation.logits_saver
global_vars = pytest.importorskip("megatron.training.global_vars")

pytestmark = pytest.mark.usefixtures("megatron")

K, MICROBATCHES = 12, 2


@pytest.fixture
def configure(monkeypatch):
    """Sets Megatron's globals for a trainer's next step."""

    def configure(trainer, is_frozen=False, alpha=None):
        samples = MICROBATCHES * BATCH * parallel_state.get_data_parallel_world_size()
        train = {"micro_batch_size": BATCH, "global_batch_size": samples, "train_samples": samples}
        dataset = SimpleNamespace(random_seed=0, blend=None, blend_per_split=None)
        config = SimpleNamespace(
            train=SimpleNamespace(**train, freeze_all_layers=is_frozen),
            model=SimpleNamespace(transformer=trainer.config),
            data=SimpleNamespace(dataset=dataset, has_cu_seqlens=lambda: False),
        )
        # Releases before 0.21 read the arguments instead.
        arguments = SimpleNamespace(
            **train,
            **{f"logits_load_{name}": alpha for name in ("loss_alpha", "kd_loss_alpha")},
            mtp_num_layers=trainer.config.mtp_num_layers,
            curr_iteration=0,
            iteration=0,
        )
        set_if_present(global_vars, _GLOBAL_RUN_CONFIG=config, _GLOBAL_ARGS=arguments)

    def set_if_present(module, **values):
        for name in values.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, values[name])

    state = SimpleNamespace(iteration=0, consumed_train_samples=0)
    set_if_present(global_vars, _GLOBAL_TRAIN_STATE=state)
    for module in (logits_saver, cached_logits_loss) if RELEASE < (0, 21) else ():
        set_if_present(module, compute_dataset_hash=lambda *_: ("the same data", {}))
    monkeypatch.setattr(logits_saver, "get_num_microbatches", lambda: MICROBATCHES)
    monkeypatch.setattr(logits_saver, "_ACTIVE_LOGITS_SAVER", None)
    monkeypatch.setattr(cached_logits_loss, "_ACTIVE_STUDENT_LOGITS_CAPTURE", None)
    # A process that only carries a flag, and takes a second to start.
    manager = SimpleNamespace(Event=lambda: None)
    set_if_present(logits_saver, mp=SimpleNamespace(Manager=lambda: manager))
    return configure


def teach(configure, folder, setup, options, is_frozen=False, **saving):
    """Runs a step that saves into `folder`. Returns it, and this rank's log-probs and ids."""
    trainer, rows = Trainer(setup, options), []
    configure(trainer, is_frozen)
    if trainer.run.has_head:
        saver = distillation.LogitsSaverHooks(str(folder), K, **{"save_dtype": "fp32", **saving})
        saver.attach_hooks(trainer.chunks[-1])
        save = saver._save_accumulated_log_probs
        saver._save_accumulated_log_probs = lambda: (
            rows.extend(saver._accumulated_results) or save()
        )
    run = trainer.step()
    if trainer.run.has_head:
        saver._write_batched_tar(*saver.take_pending_data())
        saver.remove_hooks()
    torch.distributed.barrier()
    return run, rows


class Student(Trainer):
    def __init__(self, configure, folder, setup, options, alpha):
        super().__init__(setup, options)
        configure(self, alpha=alpha)
        with torch.no_grad():  # or it would be its own teacher
            for weight in self.chunks[-1].parameters():
                weight.mul_(0.8)
        self.loss = distillation.LossFuncCallable(str(folder), kd_loss_alpha=alpha)
        if self.run.has_head:
            self.capture = distillation.StudentLogitsCapture()
            self.capture.attach_hooks(self.chunks[-1])
        if options is None and self.run.has_head:
            # In fp32, stock's cross-entropy would overwrite the logits that the capture holds.
            layer = self.chunks[-1].output_layer
            layer.register_forward_hook(lambda _, __, output: (output[0].clone(), None))

    def _forward_step(self, batches, model):
        batch = next(batches)

        def loss_func(output):
            loss, count, report = self.loss(batch["loss_mask"], output, model)
            return loss, count, torch.stack([it[0] / it[1] for it in report.values()])

        return model(**batch), loss_func


def assert_same_rows(ours, theirs):
    assert len(ours) == len(theirs)
    for (values, *ids), (expected, *expected_ids) in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            values, expected, atol=2e-5, rtol=2 * torch.finfo(values.dtype).eps
        )
        torch.testing.assert_close(ids, expected_ids, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setup", "saving"),
    [
        (SEQUENCE_PARALLEL, {}),
        (SHARDED, {"p": 0.2, "min_k": 2, "save_dtype": "fp16"}),
        (SHARDED.but(config=MTP), {}),
        (SHARDED.but(prepare=in_layer(cap)), {}),
        (SEQUENCE_PARALLEL, {"is_frozen": True}),
        (SHARDED.but(config=MTP), {"is_frozen": True}),
    ],
    ids=["sp", "top-p", "mtp", "capped", "zero-loss", "zero-loss-mtp"],
)
def test_the_teacher_saves_what_stock_does(configure, shared_path, setup, saving):
    (stock, expected), (run, rows) = (
        teach(configure, shared_path / str(options), setup, options, **saving)
        for options in (None, {})
    )
    assert_fused(run, stock)
    assert len(rows) == MICROBATCHES * (torch.distributed.get_rank() == 0)
    assert_same_rows(rows, expected)
    if not saving.get("is_frozen") and RELEASE >= (0, 21):  # earlier ones never take the loss
        return assert_same_training(run, stock)
    torch.testing.assert_close((run.losses, run.metrics), (stock.losses, stock.metrics))
    torch.testing.assert_close(run.gradients, stock.gradients)


def test_a_frozen_teacher_takes_no_loss(configure, shared_path, monkeypatch):
    trainer = Trainer(SHARDED, {"z_loss": 0.1})  # as when it is given its training run's flags
    configure(trainer, is_frozen=True)
    saver = distillation.LogitsSaverHooks(str(shared_path), K)
    saver.attach_hooks(trainer.chunks[0])
    monkeypatch.setattr("megatron_xent.mcore._loss.token_losses", None)
    with trainer._watching(), torch.no_grad():
        losses = [trainer.chunks[0](**batch) for batch in trainer._batches(0)]
    assert (trainer.run.logits_made, trainer.run.warnings) == (0, [])
    assert len(saver._pending_writes) == (saver.tp_rank == 0) and not torch.stack(losses).any()


@needs_release(0, 21)
def test_a_second_run_saves_no_tokens_twice(configure, shared_path):
    """The loss reads the logits after the saver has seen them, so the head runs again as stock."""
    setup = SHARDED.but(prepare=in_loss_method(lambda z: z.clamp(min=-2)))
    (_, expected), (run, rows) = (
        teach(configure, shared_path / str(options), setup, options) for options in (None, {})
    )
    assert_stock_because(run, "clamp")
    assert_same_rows(rows, expected)


@pytest.mark.parametrize(
    ("setup", "alpha", "saving"),
    [
        pytest.param(SEQUENCE_PARALLEL, 1.0, {"p": 0.2, "save_dtype": "fp16"}, id="sp-top-p"),
        pytest.param(SHARDED.but(tied=True, config=MTP), 0.6, {}, id="tied-mtp"),
        pytest.param(
            SHARDED.but(config=MUP), 0.6, {"save_dtype": "bf16"}, id="mup", marks=needs_mup
        ),
        pytest.param(SHARDED.but(kind="hybrid", prepare=add_bias), 0.6, {}, id="hybrid"),
        pytest.param(PIPELINED, 0.6, {}, id="pp", marks=needs_ranks),
        pytest.param(Setup(cp=RANKS), 1.0, {}, id="cp", marks=needs_ranks),
    ],
)
def test_files_and_losses_pass_between_stock_and_fused(
    configure, shared_path, setup, alpha, saving
):
    runs = {}
    for writer, reader in ((None, {}), ({}, None)):
        folder = shared_path / str(writer)
        teach(configure, folder, setup, writer, **saving)
        runs[reader is None] = Student(configure, folder, setup, reader, alpha).step()
    assert_fused(runs[False], runs[True])
    assert_same_training(runs[False], runs[True])
    for label_loss, kd_loss, _ in runs[False].losses[0]:
        assert 1e-3 < kd_loss < label_loss


def test_ids_that_the_student_lacks_are_left_out_as_in_stock(configure, shared_path):
    wider = SHARDED.but(model={"vocab_size": 2 * VOCABULARY})
    teach(configure, shared_path, wider, {})
    stock, run = (Student(configure, shared_path, SHARDED, it, 1.0).step() for it in (None, {}))
    assert_fused(run, stock)
    assert_same_training(run, stock)


def test_a_student_that_must_stay_stock_says_so(configure, shared_path):
    teach(configure, shared_path, SHARDED, {})
    setup = SHARDED.but(dtype=torch.bfloat16, prepare=in_layer(lambda z: z.clamp(min=-2)))
    stock, run = (Student(configure, shared_path, setup, it, 0.6).step() for it in (None, {}))
    assert_stock_because(run, "clamp")
    assert_same_training(run, stock, torch.bfloat16)


def test_a_student_under_megatron_fsdp_stays_stock(configure, shared_path):
    """FSDP needs a GPU, so the weight only bears its mark."""
    teach(configure, shared_path, SHARDED, {})
    student = Student(configure, shared_path, SHARDED.but(dtype=torch.bfloat16), {}, 1.0)
    student.chunks[0].output_layer.weight.__fsdp_param__ = True
    assert_stock_because(student.step(), "Megatron-FSDP")


def peaked(height):
    def prepare(chunk):
        add_bias(chunk)
        chunk.output_layer.bias.data[:3] = height * (torch.distributed.get_rank() == 0)

    return SHARDED.but(prepare=prepare)


def test_a_student_more_confident_than_its_teacher_has_the_usual_sampling_noise(
    configure, shared_path
):
    teach(configure, shared_path, peaked(8), {})
    exact, sampled = (
        Student(configure, shared_path, peaked(20), options, 1.0).step().gradients[0]
        for options in ({}, {"backward_samples": 32})
    )
    # A shard of the head without the peak has only sampled entries, so look at what dX reaches.
    body = [key for key in exact if "output_layer" not in key[1]]
    assert_sampled(*({key: it[key] for key in body} for it in (sampled, exact)), 32)


def test_a_label_loss_that_is_only_logged_takes_no_backward(configure, shared_path, monkeypatch):
    teach(configure, shared_path, SHARDED, {})
    rows, add = [], LinearGradients.add
    monkeypatch.setattr(
        LinearGradients, "add", lambda *it: rows.append(len(it[1].scale)) or add(*it)
    )
    Student(configure, shared_path, SHARDED, {}, 1.0).step()
    assert sum(rows) == MICROBATCHES * BATCH * LENGTH
