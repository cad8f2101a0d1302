"""The Hugging Face recipe against models' own losses. `scripts/test_transformers.sh` runs this."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.doc_samples import RECIPES, fenced_blocks, run_sample
from tests.support.reference import GRADIENT_ERROR, VALUE_ERROR

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, IMAGE = 301, 300
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "initializer_range": 0.3,
}
TEXT = {**SIZES, "vocab_size": VOCAB, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}

BLOCKS = run_sample("".join(text for _, text in fenced_blocks(RECIPES) if "FusedHead" in text))
causal_lm_loss, FusedTrainer = BLOCKS["causal_lm_loss"], BLOCKS["FusedTrainer"]


def own_loss(model, **batch):
    return model(**batch).loss


def exact_loss(model, labels, **inputs):
    """The model's own loss rounds even fp64 logits to fp32."""
    return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:])


def build(kind="llama", auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {} if "text_config" in options else TEXT
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **options})
    return auto.from_config(config).to(DEVICE).eval()


def with_labels(input_ids, attention_mask):
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    labels[:, :3] = -100  # a prompt
    labels[:, 1:].masked_fill_(attention_mask[:, :-1] == 0, -100)  # padding predicts nothing
    batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    return {name: x.to(DEVICE) for name, x in batch.items()}


@pytest.fixture
def batch():
    ids = torch.randint(1, IMAGE, (2, 12), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[0, :4] = mask[1, -3:] = 0
    return with_labels(ids, mask)


def step(loss_of, model, batch):
    """The loss, and the gradient of each parameter that gets one."""
    model.zero_grad()
    loss = loss_of(model, **batch)
    loss.backward()
    return loss.item(), [p.grad.clone() for p in model.parameters() if p.grad is not None]


def errors(actual, expected):
    """Of the loss, and of all gradients as one vector."""
    pairs = list(zip(actual[1], expected[1], strict=True))
    differences = torch.stack([(ours - exact).norm() for ours, exact in pairs])
    norms = torch.stack([exact.norm() for _, exact in pairs])
    return abs(actual[0] - expected[0]), (differences.norm() / norms.norm()).item()


def state_of(model):
    """Each module's class, attributes and hooks."""
    return [
        (type(m), {k: list(v) if isinstance(v, dict) else id(v) for k, v in vars(m).items()})
        for m in model.modules()
    ]


def assert_own_loss(model, batch):
    expected, before = step(own_loss, model, batch), state_of(model)
    actual = step(causal_lm_loss, model, batch)
    assert state_of(model) == before
    assert max(errors(actual, expected)) < GRADIENT_ERROR[torch.float32]


def assert_refused(model, batch, message):
    expected, before = step(own_loss, model, batch), state_of(model)
    with pytest.raises(RuntimeError, match=message):
        causal_lm_loss(model, **batch)
    assert state_of(model) == before
    assert max(errors(step(own_loss, model, batch), expected)) < GRADIENT_ERROR[torch.float32]


@pytest.mark.slow
def test_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    words = topics["assert"].split()
    texts = [" ".join(words[start:stop]) for start, stop in ((0, 30), (30, 45), (45, 60))]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    padding = int((batch.attention_mask[2] == 0).sum())
    for values in batch.values():  # the last row's padding goes to the left
        values[2] = values[2].roll(padding)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model.dtype == torch.bfloat16 and padding and not batch.attention_mask[1, -1]

    batch = with_labels(**batch)
    exact, found = step(exact_loss, model.to(DEVICE, torch.float64), batch), {}
    for dtype in (torch.float32, torch.bfloat16):
        for name, loss_of in (("own", own_loss), ("recipe", causal_lm_loss)):
            found[name, dtype] = errors(step(loss_of, model.to(dtype), batch), exact)
            print(name, dtype, "loss {:.1e}, gradients {:.1e}".format(*found[name, dtype]))
    assert all(
        found[name, torch.float32][0] < VALUE_ERROR[torch.float32] for name in ("own", "recipe")
    )
    assert found["recipe", torch.float32][1] < GRADIENT_ERROR[torch.float32]
    # In bf16 the decoder's rounding, which both share, outweighs the head's.
    assert found["recipe", torch.bfloat16][1] < 1.1 * found["own", torch.bfloat16][1]


GEMMA4 = {
    **TEXT,
    "final_logit_softcapping": 2.0,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}
MODELS = {
    "gpt2": {},
    "phi": {},  # an untied head, with a bias
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma4": {"text_config": GEMMA4},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "t5": {  # it calls CrossEntropyLoss itself, and doesn't shift the labels
        "auto": transformers.AutoModelForSeq2SeqLM,
        "d_ff": 64,
        "num_decoder_layers": 1,
        "decoder_start_token_id": 0,
    },
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_small_random_model(kind, batch):
    assert_own_loss(build(kind, **MODELS[kind]), batch)


def test_images(batch):
    model = build(
        "llava",
        transformers.AutoModelForImageTextToText,
        text_config={"model_type": "llama", **TEXT},
        vision_config={**SIZES, "image_size": 8, "patch_size": 4},
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    batch["input_ids"][:, 4:8], batch["labels"][:, 4:8] = IMAGE, -100
    assert_own_loss(model, {**batch, "pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)})
    assert model.model.multi_modal_projector.linear_1.weight.grad.any()


def test_the_arguments_of_the_models_loss(batch):
    model = build()
    assert_own_loss(model, {**batch, "num_items_in_batch": torch.tensor(50)})
    assert_own_loss(model, {**batch, "shift_labels": batch["labels"].flip(1)})
    assert_own_loss(model, {**batch, "labels": batch["labels"].clamp(min=7), "ignore_index": 7})


def test_packed_sequences_do_not_see_each_other(batch):
    """transformers finds their bounds in `position_ids` only if there is no cache."""
    ids, labels = batch["input_ids"], batch["input_ids"].clone()
    labels[:, 0] = -100
    model, positions = build(), torch.arange(12, device=DEVICE).repeat(1, 2)
    packed = {"input_ids": ids.view(1, -1), "labels": labels.view(1, -1), "position_ids": positions}
    expected = step(own_loss, model, {"input_ids": ids, "labels": labels})
    actual = step(causal_lm_loss, model, packed)
    assert max(errors(actual, expected)) < GRADIENT_ERROR[torch.float32]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(batch, reentrant):
    model = build().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_own_loss(model, batch)


def test_autocast(batch):
    def under_autocast(loss_of):
        return step(torch.autocast(DEVICE, torch.bfloat16)(loss_of), model, batch)

    model = build()
    exact = step(own_loss, model, batch)
    own, ours = (errors(under_autocast(loss_of), exact) for loss_of in (own_loss, causal_lm_loss))
    assert 1e-3 < ours[1] < 1.1 * own[1]


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)


VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
ADAPTERS = {
    "lora": lora(target_modules="all-linear"),
    "dora": lora(target_modules=["q_proj"], use_dora=True),
    "modules_to_save": lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "prompt": peft.PromptTuningConfig(**VIRTUAL),
    "prefix": peft.PrefixTuningConfig(**VIRTUAL),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, batch):
    model = peft.get_peft_model(build(), ADAPTERS[name]).eval()
    if name == "modules_to_save":
        model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(0.5)
    assert_own_loss(model, batch)


def test_lora_on_the_head_is_refused_until_it_is_merged(batch):
    model = peft.get_peft_model(build(), lora(target_modules=["q_proj", "lm_head"]))
    assert_refused(model, batch, "add.*LazyLogits")
    assert_own_loss(model.merge_and_unload().requires_grad_(), batch)


def test_trainable_tokens_in_a_tied_head_are_refused(batch):
    adapter = lora(target_modules=["q_proj"], trainable_token_indices=[1, 2])
    model = peft.get_peft_model(build(tie_word_embeddings=True), adapter)
    assert_refused(model, batch, "never called F.linear on its head's weight")


def test_the_heads_hooks_run(batch):
    model = build()
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * 3)
    assert_own_loss(model, batch)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.clamp(max=1))
    assert_refused(model, batch, "clamp")


def test_a_subclass_of_the_head_runs_or_is_refused(batch):
    class Scaled(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.sin()) / 3

    class Normalised(torch.nn.Linear):
        def forward(self, hidden):
            return torch.nn.functional.linear(hidden, torch.nn.functional.normalize(self.weight))

    model = build()
    model.lm_head = Scaled(32, VOCAB, device=DEVICE)
    assert_own_loss(model, batch)
    model.lm_head = Normalised(32, VOCAB, device=DEVICE)
    assert_refused(model, batch, "never called F.linear on its head's weight")


def test_a_custom_loss_function_runs_or_is_refused(batch):
    def loss_with(**options):
        loss = torch.nn.CrossEntropyLoss(**options)
        return lambda logits, labels, **_: loss(logits.flatten(0, 1), labels.flatten())

    model = build()
    model.loss_function = loss_with(label_smoothing=0.2)
    assert_own_loss(model, batch)
    model.loss_function = loss_with(weight=torch.rand(VOCAB, device=DEVICE))
    assert_refused(model, batch, "takes no weight")


@pytest.fixture
def one_rank():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp_reduces_the_gradients(batch, find_unused):
    """The reduction triples them here, which shows on one rank that it ran."""

    def triple(_, bucket):
        return (
            dist.all_reduce(bucket.buffer().mul_(3), async_op=True)
            .get_future()
            .then(lambda done: done.value()[0])
        )

    model = build()
    loss, gradients = step(own_loss, model, batch)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=find_unused)
    wrapped.register_comm_hook(None, triple)
    for _ in range(2):
        found = errors(step(causal_lm_loss, wrapped, batch), (loss, [3 * g for g in gradients]))
        assert max(found) < GRADIENT_ERROR[torch.float32]


@pytest.mark.usefixtures("one_rank")
def test_fsdp_needs_a_module_that_returns_only_the_loss(batch):
    class OnlyLoss(torch.nn.Sequential):
        def forward(self, **batch):
            return causal_lm_loss(self[0], **batch)

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (1,))
    with pytest.raises(RuntimeError, match="register_hook"):
        causal_lm_loss(fully_shard(build(), mesh=mesh), **batch)
    sharded = fully_shard(OnlyLoss(build()), mesh=mesh)
    loss, gradients = step(torch.nn.Module.__call__, sharded, batch)
    found = errors((loss, [g.to_local() for g in gradients]), step(own_loss, build(), batch))
    assert max(found) < GRADIENT_ERROR[torch.float32]


@pytest.mark.slow
def test_a_compiled_model(batch):
    model = build("gemma2", **MODELS["gemma2"])
    actual = step(causal_lm_loss, torch.compile(model, backend="aot_eager"), batch)
    assert max(errors(actual, step(own_loss, model, batch))) < GRADIENT_ERROR[torch.float32]


@pytest.fixture
def trainers(tmp_path):
    """Makes a stock Trainer and a fused one. The rows have different numbers of labels."""
    ids = torch.randint(1, VOCAB, (16, 12), generator=torch.Generator().manual_seed(2))
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) <= index % 11, -100)}
        for index, row in enumerate(ids)
    ]

    def make(**options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
            **options,
        )
        return [
            kind(build("granite", logits_scaling=2.0), arguments, None, rows, rows)
            for kind in (transformers.Trainer, FusedTrainer)
        ]

    return make


def train(trainer):
    """The mean loss, and how far each parameter has moved."""
    start = copy.deepcopy(trainer.model)
    loss = trainer.train().training_loss
    pairs = zip(trainer.model.parameters(), start.parameters(), strict=True)
    return loss, [after - before for after, before in pairs]


class NoStockLoss(TorchDispatchMode):
    """Fails if PyTorch's own cross-entropy runs."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "nll_loss" not in str(func)
        return func(*args, **(kwargs or {}))


def test_the_trainer_accumulates_evaluates_and_predicts(trainers):
    stock, fused = trainers()
    expected, evaluated = train(stock), stock.evaluate()["eval_loss"]
    with NoStockLoss():
        assert max(errors(train(fused), expected)) < GRADIENT_ERROR[torch.float32]
        assert fused.evaluate()["eval_loss"] == pytest.approx(evaluated, abs=1e-5)
    ours, theirs = (each.predict(each.eval_dataset).predictions for each in (fused, stock))
    torch.testing.assert_close(ours, theirs, atol=VALUE_ERROR[torch.float32], rtol=0)


def test_the_function_serves_as_compute_loss(trainers):
    def compute_loss(model, inputs, num_items_in_batch):
        return causal_lm_loss(model, **inputs, num_items_in_batch=num_items_in_batch)

    (stock, _), (fused, _) = trainers(), trainers()
    fused.compute_loss = compute_loss
    assert max(errors(train(fused), train(stock))) < GRADIENT_ERROR[torch.float32]


def test_the_trainer_in_mixed_precision(trainers):
    exact = train(trainers()[0])
    own, ours = (errors(train(trainer), exact) for trainer in trainers(bf16=True))
    assert 1e-3 < ours[1] < 1.1 * own[1]


def test_the_trainers_own_smoothing_is_refused(trainers):
    with pytest.raises(RuntimeError, match="log_softmax"):
        trainers(label_smoothing_factor=0.1)[1].train()
