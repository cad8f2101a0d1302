"""Which of a product's tokens some lazy logits show, and in what shape.

Operations run on meta tensors, so torch itself checks their arguments. They start no collective,
and touch no hidden state before a loss asks for them.
"""

from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
VIEWS = {
    *("__getitem__", "select", "narrow", "split", "chunk", "unbind", "squeeze", "unsqueeze"),
    *("transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"),
}


class TokenView(NamedTuple):
    layout: Tensor  # meta, with the strides and the storage that real logits would have
    order: Tensor  # meta, with strides over the rows of `rows`, or of the product if that is None
    rows: Tensor | None = None  # the product's token in each row

    def apply(self, name: str, operation: Callable[[Tensor], Any], device: torch.device) -> Any:
        """The view, or views, that one of RESHAPES or VIEWS gives. None if it touches the ids."""
        layout = operation(self.layout)
        parts = layout if isinstance(layout, tuple) else (layout,)
        if not all(map(self._keeps_the_ids, parts)):
            return None
        if isinstance(layout, tuple):
            orders = operation(self.order)
            return [TokenView(*pair, self.rows) for pair in zip(layout, orders, strict=True)]
        if name in VIEWS:
            return TokenView(layout, operation(self.order), self.rows)
        order = self.order.reshape(layout.shape)
        if shares_storage(order, self.order):
            return TokenView(layout, order, self.rows)
        return TokenView(layout, order, self.places(device).flatten().contiguous())

    def gather(self, index: tuple, device: torch.device) -> "TokenView | None":
        """The copy that an index with tensors gives. None if it touches the ids."""
        entries = [it for it in index if it is not None and it is not ...]
        dims = sum(it.dim() if getattr(it, "dtype", None) == torch.bool else 1 for it in entries)
        is_from_the_left = not any(it is ... for it in index[:-1])
        takes_all_ids = isinstance(index[-1], slice) and index[-1] == slice(None)
        if not (takes_all_ids or (is_from_the_left and dims < self.layout.dim())):
            return None
        places = self.places(device)[..., None][index]
        layout = self.layout.new_empty(*places.shape[:-1], self.layout.shape[-1])
        return TokenView(layout, layout, places.flatten().contiguous())

    def span(self) -> slice | None:
        """The product's tokens, if these are some of them in a row."""
        if self.rows is not None or not self.order.is_contiguous():
            return None
        width = self.order.shape[-1]
        start = self.order.storage_offset() // width
        return slice(start, start + self.order.numel() // width)

    def places(self, device: torch.device) -> Tensor:
        """The product's token at each place of the leading shape."""
        order, rows, width = self.order, self.rows, self.order.shape[-1]
        if rows is None:
            row_bytes = width * order.itemsize
            rows = torch.arange(order.untyped_storage().nbytes() // row_bytes, device=device)
        strides = [stride // width for stride in order.stride()[:-1]]
        start = rows.storage_offset() + order.storage_offset() // width
        return rows.as_strided(order.shape[:-1], strides, start)

    def _keeps_the_ids(self, result: Tensor) -> bool:
        width = self.layout.shape[-1]
        return result.shape[-1:] == (width,) and (result.stride(-1) == 1 or width == 1)


def shares_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def as_index(index: Any) -> tuple:
    """An index as torch reads it: a tuple, with tensors for lists and integers for 0-dim ones."""

    def entry(value: Any) -> Any:
        if isinstance(value, bool | Sized) and not isinstance(value, Tensor):
            value = torch.as_tensor(value)
            value = value if value.numel() else value.long()
        if isinstance(value, Tensor) and not value.dim() and value.dtype != torch.bool:
            return value.__index__()
        return value

    return tuple(map(entry, index if isinstance(index, tuple) else (index,)))
