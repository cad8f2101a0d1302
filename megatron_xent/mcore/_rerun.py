"""Runs a model's first call again, without running its body or drawing its random numbers twice."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.tensor_parallel import random
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor

from megatron_xent._call.read_back import is_capturing
from megatron_xent._torch_private import tree_map_only
from megatron_xent.mcore._call import Arguments
from megatron_xent.patching import assigned

# These draw dropout masks, log routers' losses, and talk to ranks outside the head's group.
_BODY = ("embedding", "decoder", "mtp")


class Recording:
    """Keeps copies, since the model's own code may write to its arguments and hidden states."""

    def __init__(self, model: Any, arguments: Arguments) -> None:
        self.arguments = tuple(map(_copies, arguments.args)), _copies(arguments.kwargs)
        self._layer, self._metrics = model.output_layer, _copies(MTPLossLoggingHelper.tracker)
        self._outputs: dict[Any, Any] = {}
        self._random_state: tuple | None = None
        parts = filter(None, map(model._modules.get, _BODY))
        self._hooks = [part.register_forward_hook(self._keep, prepend=True) for part in parts]
        if not is_capturing(next(model.parameters())):
            self._hooks.append(self._layer.register_forward_pre_hook(self._keep_random_state))

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        MTPLossLoggingHelper.tracker.clear()
        MTPLossLoggingHelper.tracker.update(self._metrics)
        with contextlib.ExitStack() as stack:
            for part in list(self._outputs):
                replay = functools.partial(self._replay, part, part.forward)
                stack.enter_context(assigned(part, "forward", replay))
            stack.enter_context(self._layer.register_forward_pre_hook(self._restore_random_state))
            yield

    def _keep(self, part: Any, args: tuple, output: Any) -> None:
        if part not in self._outputs:
            self._outputs[part] = tree_map_only(Tensor, Tensor.clone, output)

    def _replay(self, part: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        return self._outputs.pop(part) if part in self._outputs else forward(*args, **kwargs)

    def _keep_random_state(self, *_: Any) -> None:
        self._random_state = self._random_state or random._get_all_rng_states()

    def _restore_random_state(self, *_: Any) -> None:
        if self._random_state is not None:
            random._set_all_rng_states(*self._random_state)
        self._random_state = None


def _copies(value: Any) -> Any:
    """Of a tensor, or of a dict's. An attention mask has more dimensions, and may be huge."""
    if isinstance(value, dict):
        return {name: _copies(it) if isinstance(it, Tensor) else it for name, it in value.items()}
    if not (type(value) is Tensor and value.dim() <= 3):
        return value
    twin = value.clone()
    vars(twin).update(copy.copy(vars(value)))
    return twin
