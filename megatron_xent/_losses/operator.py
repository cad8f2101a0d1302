"""Under torch.compile, a whole public call is one opaque operator, and its backward another.
So it is for make_fx, torch.export, and fake or meta tensors.

A call chooses its schedule from values that a tracer can't see, so the operator runs the eager
code. Both operators are pure functions of the call's inputs. To spare backward a second forward,
forward's own graph lives as long as a ticket, a tensor that the compiled graph hands across.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.types import Number

from megatron_xent._engine.autograd import refuse_second_derivatives
from megatron_xent._engine.saved import private_graph, without_selective_checkpointing
from megatron_xent._inputs.logits import check_logits, per_token_input, token_shape
from megatron_xent._inputs.tensor_kinds import IS_BATCHED, LazyTensor, check_transforms
from megatron_xent._losses.admission import (
    PLAIN_OPTIONS,
    admitted,
    check_all_fake,
    graph_obstacle,
    is_symbolic,
)
from megatron_xent._losses.call_encoding import Decoder, Inputs, decoder_of, encode
from megatron_xent._torch_private import graph_break, is_any_autocast_enabled
from megatron_xent.kernels.tables import accumulator_dtype

DIFFERENTIABLE, DETACHED, IDS = "differentiable", "detached", "ids"  # the kinds of output

_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe  # a call reads counts on the host
_SEPARATOR = "\t"  # Inductor quotes a call in a comment of its code, which a line end would break


F = TypeVar("F", bound=Callable[..., Any])
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Output(NamedTuple):
    """What a tracer must know of one tensor in a loss's result."""

    kind: str
    each_token: tuple[int, ...] = ()  # dimensions after the tokens', as `top_k` has


def compilable(
    outputs: Callable[[dict[str, Any]], list[Output | None]], result: Callable[..., Any]
) -> Callable[[F], F]:
    """Makes a public loss, whose result `result` builds from its tensors.

    `outputs` describes those tensors for some arguments, by name, with None for one not asked for.
    """

    def decorate(function: F) -> F:
        name, defaults = function.__name__, function.__kwdefaults__ or {}
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]

        def loss(*args: Any, **kwargs: Any) -> Any:
            if len(args) > len(positional):
                raise TypeError(f"{name} takes {len(positional)} positional arguments")
            check_transforms()
            first = args[0] if args else kwargs.get(positional[0])
            if not (torch.compiler.is_dynamo_compiling() or is_symbolic(first)):
                for key, value in kwargs.items():
                    if type(value) not in PLAIN_OPTIONS:
                        kwargs[key] = admitted(key, value)
                values = [*map(admitted, positional, args)]
                with without_selective_checkpointing():
                    return function(*values, **kwargs)
            given = dict(zip(positional[: len(args)], args, strict=True))
            if twice := [key for key in given if key in kwargs]:
                raise TypeError(f"{name} got multiple values for argument '{twice[0]}'")
            arguments = {**dict.fromkeys(positional), **defaults, **given, **kwargs}
            if torch.compiler.is_dynamo_compiling() and _has_lazy_logits(arguments):
                return torch.compiler.disable(_FUNCTIONS[name])(*args, **kwargs)
            check_logits(positional[0], arguments[positional[0]])
            return result(*_call_traced(name, outputs(arguments), arguments))

        # Dynamo counts recompilations by code object, so each loss needs its own.
        loss.__code__ = loss.__code__.replace(co_name=name)
        _FUNCTIONS[name] = functools.wraps(function)(loss)
        return cast(F, loss)

    return decorate


def _has_lazy_logits(arguments: dict[str, Any]) -> bool:
    return any([isinstance(value, LazyTensor) for value in arguments.values()])


def _call_traced(
    function: str, outputs: list[Output | None], arguments: dict[str, Any]
) -> Sequence[Any]:
    """The fields of a public function's result. The first argument is the logits it trains."""
    logits, is_compiling = next(iter(arguments.values())), torch.compiler.is_dynamo_compiling()
    if obstacle := graph_obstacle(logits):
        if not is_compiling:
            raise ValueError(f"megatron_xent: {obstacle}, so it needs real tensors and no tracer")
        graph_break(obstacle)
        return _fields(torch.compiler.disable(_FUNCTIONS[function])(**arguments))

    own: list[Tensor] = []
    encode("logits", logits, own, [])
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    kinds = " ".join([output.kind for output in outputs if output is not None])
    call = _SEPARATOR.join([function, kinds, *encode(function, arguments, tensors, numbers)])
    if not is_compiling:
        check_all_fake(tensors)
    # Detached, so that whatever made the other tensors, such as a teacher, runs no backward.
    tensors = own + [tensor.detach() for tensor in tensors[len(own) :]]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in own)
    device = per_token_input(logits).device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    autocast = torch.get_autocast_dtype(device) if is_cast else None
    tokens = token_shape(logits) if arguments.get("reduction", "none") == "none" else ()
    shapes = [(*tokens, *output.each_token) for output in outputs if output is not None]
    results = iter(forward(call, tensors, numbers, autocast, trains, _flattened(shapes)))
    return [None if output is None else next(results) for output in outputs]


def _flattened(shapes: list[tuple[int, ...]]) -> list[int]:
    """An operator takes no nested lists. So each shape's length comes first, then the shape."""
    return [number for shape in shapes for number in (len(shape), *shape)]


def _unflattened(numbers: list[int]) -> list[list[int]]:
    stream = iter(numbers)
    return [[*islice(stream, length)] for length in stream]


@dataclasses.dataclass(frozen=True)
class _Graph:
    leaves: list[Tensor]
    results: list[Tensor]

    def serves(self, tensors: list[Tensor], needed: Sequence[int]) -> bool:
        """False if the compiler has moved an input, and so may have overwritten the old place.

        Or if an exported graph is asked for a gradient that it was not recorded with.
        """
        return all(self.leaves[index].requires_grad for index in needed) and all(
            (ours.data_ptr(), ours.stride()) == (theirs.data_ptr(), theirs.stride())
            for ours, theirs in zip(self.leaves, tensors, strict=True)
        )


_graphs: weakref.WeakKeyDictionary[torch.UntypedStorage, _Graph] = weakref.WeakKeyDictionary()


def _run(
    call: str,
    tensors: list[Tensor],
    numbers: Sequence[Number],
    autocast: torch.dtype | None,
    trains: bool,
    needed: Sequence[int] = (),
) -> _Graph:
    function, decode, were_leaves = _parsed(call)
    casts: AbstractContextManager[object] = nullcontext()
    if autocast is not None or is_any_autocast_enabled():
        casts = torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None)
    # Leaving inference mode is what turns autograd back on inside an operator.
    with torch.inference_mode(False), private_graph(), torch.set_grad_enabled(trains), casts:
        leaves = [tensor.detach() for tensor in tensors]
        for index in {*were_leaves, *needed}:
            leaves[index].requires_grad_()
        results = _fields(function(**decode(Inputs(iter(leaves), iter(numbers)))))
    return _Graph(leaves, [result for result in results if result is not None])


@functools.lru_cache(maxsize=256)
def _parsed(call: str) -> tuple[Callable[..., Any], Decoder, list[int]]:
    """The public function, what makes its arguments, and which tensors required grad."""
    function, _, *words = call.split(_SEPARATOR)
    trains: list[bool] = []
    decode = decoder_of(iter(words), trains)
    return _FUNCTIONS[function], decode, [index for index, it in enumerate(trains) if it]


def _fields(result: Any) -> Sequence[Tensor | None]:
    """With a record within the result, such as a `TopK`, spread out."""
    if result is None or isinstance(result, Tensor):
        return [result]
    return [tensor for field in vars(result).values() for tensor in _fields(field)]


def _kinds_given(call: str) -> list[str]:
    return call.split(_SEPARATOR)[1].split()


def _operator(function: Callable[..., list[Tensor]]) -> Any:
    """As `torch.library.custom_op`, without the checks and wrappers that it runs in every call."""
    name = f"megatron_xent::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()), tags=_TAGS)
    torch.library.impl(name, "CompositeExplicitAutograd", torch.compiler.disable(function))
    return getattr(torch.ops.megatron_xent, function.__name__).default


@_operator
def forward(
    call: str,
    tensors: list[Tensor],
    numbers: Sequence[Number],
    autocast: torch.dtype | None,
    trains: bool,
    shapes: Sequence[int],
) -> list[Tensor]:
    """The results that are not absent, then the ticket."""
    graph, ticket = _run(call, tensors, numbers, autocast, trains), tensors[0].new_zeros(1)
    if trains:
        _graphs[ticket.untyped_storage()] = graph
    # Copies, since the compiler may overwrite what an operator returns.
    return [
        *(x.detach().clone(memory_format=torch.contiguous_format) for x in graph.results),
        ticket,
    ]


@_operator
def backward(
    call: str,
    tensors: list[Tensor],
    numbers: Sequence[Number],
    autocast: torch.dtype | None,
    needed: Sequence[int],
    ticket: Tensor,
    upstream: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients of the tensors at the indices `needed`."""
    graph = _graphs.pop(ticket.untyped_storage(), None)
    if graph is None or not graph.serves(tensors, needed):
        del graph  # frees its memory first
        graph = _run(call, tensors, numbers, autocast, True, needed)
    reached = [pair for pair in zip(graph.results, upstream, strict=True) if pair[1] is not None]
    results, gradients = zip(*reached, strict=True)
    with torch.inference_mode(False):
        found = torch.autograd.grad(results, [graph.leaves[index] for index in needed], gradients)
    return [gradient.contiguous() for gradient in found]


@torch.library.register_fake(forward)
def _fake_forward(
    call: str, tensors: list[Tensor], numbers: Any, autocast: Any, trains: bool, shapes: list[int]
) -> list[Tensor]:
    like, floats = tensors[0], accumulator_dtype(tensors[0].dtype)
    results = [
        like.new_empty(shape, dtype=torch.int64 if kind == IDS else floats)
        for kind, shape in zip(_kinds_given(call), _unflattened(shapes), strict=True)
    ]
    return [*results, like.new_empty(1)]


@torch.library.register_fake(backward)
def _fake_backward(
    call: str, tensors: list[Tensor], numbers: Any, autocast: Any, needed: list[int], *_: Any
) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, tensors, ctx.numbers, ctx.autocast, *_ = inputs
    ctx.needed = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    kinds = [*_kinds_given(ctx.call), DETACHED]
    ctx.mark_non_differentiable(
        *(x for x, kind in zip(output, kinds, strict=True) if kind != DIFFERENTIABLE)
    )
    ctx.set_materialize_grads(False)  # so that entropy which is only logged costs nothing
    ctx.save_for_backward(*tensors, output[-1])


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivatives()
    *tensors, ticket = ctx.saved_tensors
    found = backward(
        ctx.call, tensors, ctx.numbers, ctx.autocast, ctx.needed, ticket, upstream[:-1]
    )
    gradients = dict(zip(ctx.needed, found, strict=True))
    return None, [gradients.get(index) for index in range(len(tensors))], None, None, None, None


def _refuse_batch(*arguments: Any) -> None:
    raise TypeError(f"megatron_xent: the upstream gradient {IS_BATCHED}")


torch.library.register_autograd(forward, _differentiate, setup_context=_save)
torch.library.register_vmap(backward, _refuse_batch)
torch.library.impl("megatron_xent::backward", "Batched", _refuse_batch)  # is_grads_batched
