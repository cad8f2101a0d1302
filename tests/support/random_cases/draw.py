"""Chooses a call's shapes, dtypes and options."""

import itertools
import math
import os
import random
from dataclasses import dataclass, field, replace

import torch

from tests.support.reference import KINDS

BF16, FP16, FP32, FP64 = FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
SIGNED = torch.int64, torch.int32, torch.int16, torch.int8
INTEGERS = *SIGNED, torch.uint8, torch.uint16, torch.uint32
LOSSES = "cross_entropy", "token_stats", "distillation"


@dataclass(frozen=True)
class Model:
    """A student or a teacher."""

    form: str  # "linear" or "dense"; for a teacher also "probabilities" or "top_k"
    dtype: torch.dtype
    width: int  # on each rank
    hidden_size: int = 16
    logit_range: str = "usual"  # or "tiny", "peaked", "offset", "minus infinity"
    bias: torch.dtype | None = None
    temperature: float = 1.0
    temperature_as: str = "number"  # or "scalar tensor", "per token"
    softcap: float | None = None
    sequence_parallel: bool = False
    top_k: int = 5


@dataclass(frozen=True)
class Case:
    seed: int
    loss: str
    shape: tuple[int, ...]
    vocab_size: int
    student: Model
    ranks: int = 1
    teacher: Model | None = None
    options: dict = field(default_factory=dict)  # the loss's plain keyword arguments
    support: str | None = None  # "short lists", "lists" or "mask"
    include_label: bool = False
    listed_ids: int | None = None  # how many a token, for log_probs_at
    labels: torch.dtype | None = torch.int64
    ignore_index: int = -100
    ignored_share: float = 0.0
    loss_mask: torch.dtype | None = None
    trained: tuple[str, ...] = ("source", "weight", "bias")  # the source is hidden, or values
    main_grad: torch.dtype | None = None
    reduce_hidden_grad: bool = True
    autocast: bool = False
    budget: str = "roomy"  # or "least", "some slabs", "a chunk"
    backward_passes: int = 1  # 0 runs under no_grad
    fp8: bool = False  # the FP8 backward is forced
    samples: int | None = None  # of a sampled backward

    @property
    def tokens(self):
        return math.prod(self.shape)

    @property
    def statistics(self):
        """The differentiable results of `token_stats`. Each column of a list counts as one."""
        names = ["entropy"] * self.options["entropy"]
        names += [f"log_probs_at {place}" for place in range(self.listed_ids or 0)]
        names += [f"top_k {place}" for place in range(self.options.get("top_k") or 0)]
        is_whole = names or self.options["argmax"] or self.support in (None, "mask")
        return ["log_prob"] * bool(self.labels) + ["logsumexp"] * bool(is_whole) + names


def seeds(quick, is_quick=lambda seed: True):
    """So many that are quick; or XENT_EXAMPLES of any, from XENT_FIRST_SEED on."""
    candidates = itertools.count(int(os.environ.get("XENT_FIRST_SEED", 0)))
    if "XENT_EXAMPLES" in os.environ:
        return list(itertools.islice(candidates, int(os.environ["XENT_EXAMPLES"])))
    return list(itertools.islice(filter(is_quick, candidates), quick))


def draw_case(seed, ranks=1):
    rng = random.Random(f"{seed} of {ranks}")
    loss = LOSSES[seed % len(LOSSES)]
    budget = rng.choice(["roomy", "roomy", "least", "some slabs", "some slabs", "a chunk"])
    streams = budget == "a chunk"  # that takes a few tiles of tokens, and a few slabs of columns
    student = _draw_model(rng, "linear" if streams or rng.random() < 0.75 else "dense")
    if budget != "roomy":
        student = replace(student, width=max(student.width, rng.randint(257, 800)))
    if streams:
        student = replace(student, width=rng.randint(600, 800), hidden_size=rng.randint(1, 24))
    padded = student.width * ranks
    sizes = [padded, padded, max(padded - rng.randint(1, 9), 1), rng.randint(1, padded)]
    vocab_size = rng.choice(sizes + [rng.randint(1, student.width)] * (ranks > 1))
    autocast = student.form == "linear" and student.dtype.itemsize == 2 and rng.random() < 0.1

    options, support, teacher, has_labels, listed_ids = {}, None, None, True, None
    if loss == "token_stats":
        options = {"entropy": rng.random() < 0.5, "argmax": rng.random() < 0.3}
        support = _maybe(rng, 0.6 * (not streams), ["short lists", "lists", "mask"])
        options["top_k"] = _maybe(rng, 0.4 * (not streams), [1, 2, 5, 17, 40])
        listed_ids = _maybe(rng, 0.4 * (not streams), [1, 3, 9, 20])
        has_labels = bool(support) or rng.random() < 0.7
    else:
        options["reduction"] = rng.choice(["none", "sum", "mean"])
    if loss == "cross_entropy":
        options["label_smoothing"] = rng.choice([0.0, 0.0, 0.0, 0.1, 0.1, 1.0])
        options["z_loss"] = rng.choice([0.0, 0.0, 1e-4, 0.01])
    if loss == "distillation":
        has_labels = rng.random() < 0.7
        options["kind"] = rng.choice(KINDS)
        options["beta"] = rng.choice([0.5, 0.1, 0.99])
        options["label_weight"] = rng.choice([0.0, 0.3, 0.3, 1.0]) * has_labels
        teacher = _draw_teacher(rng, student, vocab_size, ranks, autocast)
    # `check_case` masks the tokens with a near-tie. Between two flat rows that is every token.
    has_ties = options.get("kind") == "total_variation"
    if has_ties and student.logit_range == teacher.logit_range == "tiny":
        teacher = replace(teacher, logit_range="usual")
    is_infinite = teacher or options.get("label_smoothing")  # where a logit is -inf
    if is_infinite and student.logit_range == "minus infinity":
        student = replace(student, logit_range="usual")

    is_sliced = any(model and model.sequence_parallel for model in (student, teacher))
    most_tokens = 140 if loss == "cross_entropy" else 24  # the others are slow to interpret
    tokens = rng.randint(257, 300) if streams else _size(rng, 0, most_tokens)
    is_linear = student.form == "linear"
    trained = [("source", "weight", "bias")] * 6 + [("source",), ("weight",), ("bias",)]
    trained += [("source", "bias"), ("source", "weight"), ("weight", "bias")]
    return Case(
        seed,
        loss,
        _draw_shape(rng, tokens, ranks if is_sliced else None),
        vocab_size,
        student,
        ranks,
        teacher,
        options,
        support,
        include_label=support in ("short lists", "lists") and rng.random() < 0.4,
        listed_ids=listed_ids,
        labels=rng.choice([torch.int64] * 3 + [*INTEGERS]) if has_labels else None,
        ignore_index=rng.choice([-100, -100, -100, -1, 0, 127]),
        ignored_share=rng.choice([0.0, 0.0, 0.02, 0.02, 0.1, 0.3, 0.3, rng.choice([0.9, 1.0])]),
        loss_mask=_maybe(rng, 1 if has_ties else 0.5, (torch.bool, *FLOATS, *SIGNED)),
        trained=rng.choice(trained) if is_linear else ("source",),
        main_grad=_maybe(rng, 0.3 * is_linear, [FP32, FP32, student.dtype]),
        reduce_hidden_grad=student.sequence_parallel or not is_linear or rng.random() < 0.7,
        autocast=autocast,
        budget=budget,
        backward_passes=rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2]),
    )


def draw_fp8_case(seed, ranks=1):
    """Any case, bent into one that FP8 serves."""
    case = draw_case(seed // 2 * len(LOSSES) + seed % 2, ranks)
    student = replace(case.student, form="linear", dtype=BF16)
    if student.logit_range == "minus infinity":
        student = replace(student, bias=student.bias or BF16)
    options = {name: value for name, value in case.options.items() if name != "top_k"}
    trained = case.trained if case.student.form == "linear" else Case.trained
    return replace(
        case, student=student, options=options, support=None, include_label=False, listed_ids=None,
        trained=trained, main_grad=BF16 if case.main_grad in (FP16, FP64) else case.main_grad,
        fp8=True,
    )  # fmt: skip


def draw_sampled_case(seed, ranks=1):
    """Any case whose student is linear, with a sampled backward."""
    cases = (draw_case(seed + 3000 * skipped, ranks) for skipped in itertools.count(1))
    case = next(it for it in cases if it.student.form == "linear" and it.backward_passes)
    # The more samples, the less noise there is for a fault to hide in.
    samples = random.Random(seed).choice([16, 17, 100, 128, 128, 500, 500])
    return replace(case, samples=samples)


def _draw_model(rng, form):
    is_linear, has_options = form == "linear", form in ("linear", "dense")
    dtype = rng.choice([BF16, BF16, BF16, *FLOATS])
    logit_range = rng.choice(["usual"] * 4 + ["tiny", "peaked", "offset", "minus infinity"])
    needs_bias = logit_range == "minus infinity"
    return Model(
        form,
        dtype,
        # The rare sizes are past one tile of a row kernel, and many steps of a GEMM.
        width=rng.randint(2049, 4400) if rng.random() < 0.04 else _size(rng, 1, 900),
        hidden_size=rng.randint(1025, 1100) if rng.random() < 0.02 else _size(rng, 1, 130),
        logit_range=logit_range,
        bias=_maybe(rng, max(0.4, needs_bias) * is_linear, [dtype, dtype, *FLOATS]),
        temperature=rng.choice([1.0, 1.0, 0.5, 0.7, 2.0]) if has_options else 1.0,
        temperature_as=_maybe(rng, 0.3 * has_options, ["scalar tensor", "per token", "per token"])
        or "number",
        softcap=_maybe(rng, 0.25 * has_options, [2.0, 10.0, 30.0]),
        sequence_parallel=is_linear and rng.random() < 0.4,
        top_k=_size(rng, 1, 40),
    )


def _draw_teacher(rng, student, vocab_size, ranks, autocast):
    teacher = _draw_model(rng, rng.choice(["linear", "dense", "probabilities", "top_k"]))
    dtype = teacher.dtype
    if FP64 in (student.dtype, dtype) or (autocast and teacher.form == "linear"):
        dtype = student.dtype
    return replace(
        teacher,
        dtype=dtype,
        width=rng.choice([student.width, *(-(-vocab_size // ranks) + more for more in (0, 3, 64))]),
        top_k=min(teacher.top_k, vocab_size),
    )


def _draw_shape(rng, tokens, slices):
    """About so many tokens, in a first dimension that splits into `slices` if that is given."""
    if tokens == 1 and not slices and rng.random() < 0.5:
        return ()
    others = rng.choice([(), (), (1,), (2,), (3,), (2, 2)])
    step = (slices or 1) * math.prod(others)
    return -(-tokens // step) * (slices or 1), *others


def _size(rng, least, most):
    """Often at or next to a power of two, where tiles end."""
    if rng.random() < 0.65:
        return rng.randint(least, most)
    edge = 2 ** rng.randint(0, most.bit_length() - 1) + rng.choice([-1, 0, 0, 1])
    return min(max(edge, least), most)


def _maybe(rng, chance, choices):
    return rng.choice(choices) if rng.random() < chance else None
