"""Runs part of a model's first call again, as if for the first time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor

from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._torch_private import tree_map_only
from megatron_xent.mcore._obstacles import is_ours
from megatron_xent.mcore._training.offline_distillation import saver_checkpoint
from megatron_xent.patching import assigned

# These log routers' losses, and talk to ranks outside the head's group.
_BODY = ("embedding", "decoder", "mtp")


class Recording:
    """Keeps what a run changes: its arguments, the random state, MTP's metrics and the logits
    saver. With `replays_body` it also keeps the outputs of the model's body, which runs once."""

    def __init__(self, model: Any, args: tuple, kwargs: dict[str, Any], replays_body: bool) -> None:
        self._has_random_state = not is_capturing(next(model.parameters()))
        self._random_state = self._get_random_state()
        self._metrics = tree_map_only(Tensor, Tensor.clone, MTPLossLoggingHelper.tracker)
        self._restore_saver = saver_checkpoint()
        self._written: list[tuple[Tensor, Tensor]] = []
        self.args = tuple(map(self._spare, args))
        self.kwargs = {name: self._spare(value) for name, value in kwargs.items()}
        self._outputs: dict[Any, tuple] = {}
        parts = filter(None, map(model._modules.get, _BODY if replays_body else ()))
        self._hooks = [part.register_forward_hook(self._keep, prepend=True) for part in parts]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def replaying(self, is_outermost: bool) -> Iterator[None]:
        """The outermost method may collect from hooks in the body, which must then run too."""
        MTPLossLoggingHelper.tracker.clear()
        MTPLossLoggingHelper.tracker.update(self._metrics)
        self._restore_saver()
        for given, before in self._written:
            if not torch.equal(given, before):
                given.data.copy_(before)  # the second run will write the same again
        self._set_random_state(self._random_state)
        with contextlib.ExitStack() as stack:
            for part in self._outputs:
                hooks = (hook for inner in part.modules() for hook in inner._forward_hooks.values())
                if not is_outermost or all(map(is_ours, hooks)):
                    replay = functools.partial(self._replay, part, part.forward)
                    stack.enter_context(assigned(part, "forward", replay))
            yield

    def _spare(self, value: Any) -> Any:
        """The argument for a second run. An attention mask has more dimensions, and may be huge."""
        if type(value) is not Tensor or value.dim() > 3:
            return value
        if value.requires_grad:
            return value.clone()
        self._written.append((value, value.clone()))
        return value

    def _keep(self, part: Any, args: tuple, output: Any) -> None:
        if part not in self._outputs:  # a copy, since the model's own code may write to it
            copy = tree_map_only(Tensor, Tensor.clone, output)
            self._outputs[part] = copy, self._get_random_state()

    def _replay(self, part: Any, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if part not in self._outputs:
            return forward(*args, **kwargs)
        output, random_state = self._outputs.pop(part)
        self._set_random_state(random_state)
        return output

    def _get_random_state(self) -> tuple | None:
        return random._get_all_rng_states() if self._has_random_state else None

    def _set_random_state(self, state: tuple | None) -> None:
        if state is not None:
            random._set_all_rng_states(*state)
