"""The weight's `main_grad`, and what Megatron's DDP expects of a layer that adds into it."""

from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_xent._inputs.arguments import FLOATS, check_tensor
from megatron_xent._inputs.tensor_kinds import readable
from megatron_xent._torch_private import backward_keeps_graph, will_engine_execute_node

QUEUE = "megatron_xent_queue"  # the attribute of a weight whose dW may wait
YIELDS_TO_HOOKS = "megatron_xent_yields_to_hooks"  # and of one whose hooks get an ordinary gradient


def has_hooks(parameter: Tensor) -> bool:
    """On the tensor or its AccumulateGrad node, other than that of Megatron's DDP."""
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return True
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    hooks: list[object] = []
    for register in (node.register_prehook, node.register_hook):
        # A node can't list its hooks, but the handle of a new one leads to the others.
        handle = register(lambda *gradients: None)
        handle.remove()
        hooks += (handle.hooks_dict_ref() or {}).values()
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return not all(module.startswith("megatron.core.distributed.") for module in modules)


class Queue(Protocol):
    """Takes dW products, and adds them to `main_grad` before anyone reads it."""

    def is_sure_to_drain(self) -> bool:
        """Asked in forward."""

    def has_room(self) -> bool:
        """Asked in backward. Every rank of the group gets the same answer."""

    def append(self, product: Any) -> None: ...


class MainGrad:
    """Holds the parameter itself, since a saved tensor may come back without its attributes."""

    def __init__(self, parameter: Tensor) -> None:
        if getattr(parameter, "main_grad", None) is None:
            raise ValueError("accumulate_into_main_grad=True, but weight has no main_grad")
        self._parameter = parameter
        self._check_buffer()
        queue: Queue | None = getattr(parameter, QUEUE, None)
        self._queue = queue if queue is not None and queue.is_sure_to_drain() else None
        self._was_to_wait = self._queue is not None and not self._yields_to_a_hook()

    @property
    def buffer(self) -> Tensor:
        return self._parameter.main_grad  # type: ignore[attr-defined]

    def writable_buffer(self) -> Tensor:
        """Asked in backward, since it may be offloaded until then, or replaced."""
        self._check_buffer()
        if readable("weight.main_grad", self.buffer) is not self.buffer:
            raise TypeError(
                "megatron_xent: weight.main_grad is a lazy view or a pending result, "
                "which kernels can't add into"
            )
        return self.buffer

    def _check_buffer(self) -> None:
        shape, device = self._parameter.shape, self._parameter.device
        check_tensor("weight.main_grad", self.buffer, FLOATS, shape=shape, device=device)

    def _yields_to_a_hook(self) -> bool:
        return getattr(self._parameter, YIELDS_TO_HOOKS, False) and has_hooks(self._parameter)

    def is_accumulated_now(self, gathers_hidden: bool) -> bool:
        """False in `autograd.grad` and `backward(inputs=...)`, which must leave main_grad alone.

        Asked in backward, since a hook can be added until then.
        """
        if self._yields_to_a_hook():
            if self._was_to_wait and gathers_hidden:  # other ranks would gather only in the flush
                raise RuntimeError(
                    "megatron_xent: the head's weight was hooked after forward, but its gradient "
                    "is deferred under sequence parallelism: add the hook before the step"
                )
            return False
        node = torch.autograd.graph.get_gradient_edge(self._parameter).node
        try:
            return will_engine_execute_node(node)
        except RuntimeError:  # autograd.grad is asking for this very gradient
            return False

    def queue_for(self, target: Tensor | None) -> Queue | None:
        """Where a product that adds into `target` may wait."""
        queue = self._queue
        if queue is None or target is not self.buffer or not queue.has_room():
            return None
        # Another backward through a retained graph would overwrite the slab.
        return None if backward_keeps_graph() else queue

    def mark_added(self, weight: Tensor) -> Tensor:
        """Tell Megatron's DDP, and return the placeholder gradient that makes its hook run."""
        parameter = self._parameter
        parameter.grad_added_to_main_grad = True  # type: ignore[attr-defined]
        # Without this, DDP drops a gradient that reaches a tied weight from its other use.
        parameter.zero_out_wgrad = True  # type: ignore[attr-defined]
        # `mcore` allows this where it is safe. Autocast's cast can't pass it on.
        if getattr(parameter, "sparse_placeholder_grad", False) and weight.dtype == parameter.dtype:
            # Dense zeros would be copied, then added to main_grad: two passes over [V, H].
            dtype, device = weight.dtype, weight.device
            return torch.empty(weight.shape, dtype=dtype, device=device, layout=torch.sparse_coo)
        return weight.new_zeros(()).expand_as(weight)
