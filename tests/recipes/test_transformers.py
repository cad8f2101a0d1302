"""The Hugging Face recipe against models' own losses. `scripts/test_transformers.sh` runs this."""

from pydoc_data.topics import topics

import pytest
import torch

from tests.support.doc_samples import recipe
from tests.support.reference import GRADIENT_ERROR, VALUE_ERROR

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def own_loss(model, **batch):
    return model(**batch).loss


def exact_loss(model, labels, **inputs):
    """The model's own loss rounds even fp64 logits to fp32."""
    return torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:])


def step(loss_of, model, dtype, input_ids, attention_mask):
    """The loss, and each parameter's gradient."""
    model.to(DEVICE, dtype).eval()
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    labels[:, :3] = -100  # a prompt
    labels[:, 1:].masked_fill_(attention_mask[:, :-1] == 0, -100)  # padding predicts nothing
    batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    loss = loss_of(model, **{name: x.to(DEVICE) for name, x in batch.items()})
    return loss.item(), torch.autograd.grad(loss, list(model.parameters()))


def errors(actual, expected):
    """Of the loss, and of all gradients as one vector."""
    pairs = list(zip(actual[1], expected[1], strict=True))
    differences = torch.stack([(ours - exact).norm() for ours, exact in pairs])
    norms = torch.stack([exact.norm() for _, exact in pairs])
    return abs(actual[0] - expected[0]), (differences.norm() / norms.norm()).item()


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

    exact, found = step(exact_loss, model, torch.float64, **batch), {}
    for dtype in (torch.float32, torch.bfloat16):
        for name, loss_of in (("own", own_loss), ("recipe", recipe("causal_lm_loss"))):
            found[name, dtype] = errors(step(loss_of, model, dtype, **batch), exact)
            print(name, dtype, "loss {:.1e}, gradients {:.1e}".format(*found[name, dtype]))
    assert all(
        found[name, torch.float32][0] < VALUE_ERROR[torch.float32] for name in ("own", "recipe")
    )
    assert found["recipe", torch.float32][1] < GRADIENT_ERROR[torch.float32]
    # In bf16 the decoder's rounding, which both share, outweighs the head's.
    assert found["recipe", torch.bfloat16][1] < 1.1 * found["own", torch.bfloat16][1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0, "num_key_value_heads": 2, "head_dim": 16}),
        ("phi", {}),  # an untied head, with a bias
    ],
)
def test_a_small_random_model(kind, options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=301, num_hidden_layers=1, initializer_range=0.3, **sizes, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    ids, mask = torch.randint(301, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[0, :4] = mask[1, -3:] = 0

    ours = step(recipe("causal_lm_loss"), model, torch.float32, ids, mask)
    assert (
        max(errors(ours, step(own_loss, model, torch.float64, ids, mask)))
        < GRADIENT_ERROR[torch.float32]
    )
