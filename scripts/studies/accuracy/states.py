"""A pretrained model's last hidden states on English text, with its head and the labels."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def model_states(name: str) -> dict[str, Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
    text = " ".join(topics["specialnames"].split()[:3000])
    ids = tokenizer(text, return_tensors="pt").input_ids[0, :2049]
    model = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    with torch.no_grad():
        hidden = model.base_model(ids[:-1].view(2, -1)).last_hidden_state.flatten(0, 1)
        return {
            "hidden": hidden.bfloat16(),
            "weight": model.lm_head.weight.bfloat16(),
            "labels": ids[1:],
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=MODELS, default="gpt2", help="unless F.pt exists")
    parser.add_argument("--states", type=Path, metavar="F.pt")


def load_states(args: argparse.Namespace, device: str) -> list[Tensor]:
    """X, W and the labels."""
    if args.states and not args.states.exists():
        torch.save(model_states(args.model), args.states)
    states = torch.load(args.states) if args.states else model_states(args.model)
    return [states[key].detach().to(device) for key in ("hidden", "weight", "labels")]
