"""Distil one Megatron GPT into a smaller one, without making either model's logits.

    python -m scripts.examples.distill
    torchrun --standalone --nproc-per-node 2 -m scripts.examples.distill    # tensor-parallel

The teacher first learns a little from Python's documentation, so that it has something to teach.
"""

import torch
from torch import Tensor

import megatron_xent as mx
from megatron_xent.mcore import model_logits, patch_model
from scripts.examples.corpus import load_text, tokenize
from scripts.examples.small_gpt import DEVICE, build_gpt, gpt_inputs, print_once, tensor_parallel

VOCAB_SIZE, BATCH_SIZE, SEQUENCE_LENGTH, STEPS = 2048, 8, 32, 60


def draw_batch(text: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their labels, as [batch, sequence]."""
    passages = text.unfold(0, SEQUENCE_LENGTH + 1, 1)
    batch = passages[torch.randint(len(passages), (BATCH_SIZE,))].to(DEVICE)
    return batch[:, :-1], batch[:, 1:]


def pretrain(teacher: torch.nn.Module, text: Tensor) -> None:
    optimizer = torch.optim.Adam(teacher.parameters(), lr=3e-3)
    for step in range(1, STEPS + 1):
        tokens, labels = draw_batch(text)
        loss = teacher(*gpt_inputs(tokens), labels=labels).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print_once(f"teacher step {step:2}   loss {loss:.3f}")


def distill(student: torch.nn.Module, teacher: torch.nn.Module, text: Tensor) -> None:
    optimizer = torch.optim.Adam(student.parameters(), lr=3e-3)
    for step in range(1, STEPS + 1):
        tokens, labels = draw_batch(text)
        with torch.no_grad():
            teacher_logits = model_logits(teacher, *gpt_inputs(tokens))
        result = mx.distillation_loss(
            model_logits(student, *gpt_inputs(tokens)),
            teacher_logits,
            kind="forward_kl",
            labels=labels.T,  # Megatron's hidden states are [sequence, batch, hidden]
            label_weight=0.1,
        )
        optimizer.zero_grad()
        result.loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print_once(
                f"student step {step:2}   KL {result.divergence:.3f}   loss {result.label_loss:.3f}"
            )


def main() -> None:
    text = torch.tensor(tokenize(load_text(None), VOCAB_SIZE))
    teacher = build_gpt(layers=2, hidden_size=128, vocab_size=VOCAB_SIZE)
    student = build_gpt(layers=1, hidden_size=64, vocab_size=VOCAB_SIZE)
    patch_model(teacher)
    patch_model(student)
    pretrain(teacher, text)
    distill(student, teacher.eval(), text)


if __name__ == "__main__":
    with tensor_parallel():
        main()
