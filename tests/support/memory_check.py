"""Checks each access of an interpreted kernel, as compute-sanitizer's memcheck does on a GPU.

It is stricter in one way: an access must hit the elements of a view, not just its allocation.
Lanes that a load masks off, and gives no `other`, read as NaN or -1.
"""

import numpy as np
import torch
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_xent.kernels.sizes import TOPS_ALIGNMENT, round_up, with_tops

# A slab's rows are padded, so that pointers can address whole groups of so many columns.
_COLUMN_GROUP = 16
_SLAB_ARGUMENTS = "out", "exponentials", "values", "slab"
_TAKE_PADDED_ROWS = "_merge", "_kept_gradient", "_sum_tiles", "_lay_out", "_pick"
# Kernels that cast a pointer, to store bytes or words.
_WRITTEN_AS_FP8 = {"_split": "slab", "_round_operand": "out"}


class OutOfBounds(Exception):
    pass


class _View:
    """The addresses of a tensor's elements."""

    def __init__(self, tensor):
        self.first, self.itemsize = tensor.data_ptr(), tensor.itemsize
        dimensions = zip(tensor.stride(), tensor.shape, strict=True)
        self.steps = sorted(
            ((stride * self.itemsize, size) for stride, size in dimensions if stride and size > 1),
            reverse=True,
        )
        reach, overlaps = 0, False
        for step, size in reversed(self.steps):
            reach, overlaps = reach + step * (size - 1), overlaps or step <= reach
        self.last = self.first + reach if tensor.numel() else -1
        self.has_gaps = not (overlaps or tensor.is_contiguous())  # else only the ends are checked

    def holds(self, addresses, lowest, highest):
        if not self.first <= lowest <= highest <= self.last:
            return False
        if not self.has_gaps:
            return True
        rest = addresses - np.uint64(self.first)
        for step, size in self.steps:
            if step == self.itemsize:
                return rest.max() < step * size
            index = rest // np.uint64(step)
            if index.max() >= size:
                return False
            rest = rest - index * np.uint64(step)
        return not rest.any()


def _tensors_in(argument):
    if isinstance(argument, tuple):
        return [tensor for item in argument for tensor in _tensors_in(item)]
    if isinstance(argument, TensorDescriptor):
        return [argument.base]
    return [argument] if isinstance(argument, torch.Tensor) else []


def _with_row_padding(slab):
    columns = -(-slab.shape[1] // _COLUMN_GROUP) * _COLUMN_GROUP
    # as_strided refuses to leave the allocation.
    return slab.detach().as_strided((len(slab), min(columns, slab.stride(0))), slab.stride())


def _tops_of(slab):
    """The fp32 that follow the columns of a 16-bit slab, if it has room for them."""
    if slab is None or slab.itemsize != 2 or slab.stride(0) < with_tops(slab.shape[1]):
        return []
    whole = slab.detach().as_strided((len(slab), with_tops(slab.shape[1])), slab.stride())
    return [whole[:, round_up(slab.shape[1], TOPS_ALIGNMENT) :].view(torch.float32)]


def check_accesses(patch):
    """Makes a kernel raise before it touches what is in none of its arguments."""
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    launch, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    atomic, views, kernels = builder.create_atomic_rmw, [], []

    def recording_launch(self, *args, **kwargs):
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        tensors = _tensors_in(tuple(named.values()))
        has_bounds = any(isinstance(named.get(it), tuple) for it in ("bounds", "values_bounds"))
        if has_bounds or self.fn.__name__ in _TAKE_PADDED_ROWS:
            slabs = _tensors_in(tuple(map(named.get, _SLAB_ARGUMENTS)))
            tensors += (_with_row_padding(it) for it in slabs if it.dtype != torch.float64)
        if self.fn.__name__ in ("_merge", "_kept_gradient"):
            tensors += _tops_of(named.get("slab", named.get("exponentials")))
        if (narrow := named.get(_WRITTEN_AS_FP8.get(self.fn.__name__))) is not None:
            tensors += narrow.view(torch.uint8), narrow.view(torch.int32)
        views[:], kernels[:] = map(_View, tensors), [self.fn.__name__]
        return launch(self, *args, **kwargs)

    def check(access, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        alike = (view for view in views if view.itemsize == itemsize)
        if not any(view.holds(addresses, lowest, highest) for view in alike):
            raise OutOfBounds(f"a {access} of {kernels[0]} is outside its arguments")

    def checked_load(self, pointers, mask, other, *args, **kwargs):
        check("load", pointers, mask)
        if other is None:  # undefined on a GPU, where the interpreter would give 0
            dtype = pointers.get_element_ty()
            blank = np.empty(pointers.data.shape, interpreter._get_np_dtype(dtype))
            blank.view(np.uint8).fill(0xFF)
            other = interpreter.TensorHandle(blank, dtype)
        return load(self, pointers, mask, other, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        check("store", pointers, mask)
        return store(self, pointers, value, mask, *args, **kwargs)

    def checked_atomic(self, operation, pointers, value, mask, *args, **kwargs):
        check("store", pointers, mask)
        return atomic(self, operation, pointers, value, mask, *args, **kwargs)

    patch.setattr(builder, "create_atomic_rmw", checked_atomic)
    # Unmasked accesses and those of descriptors end in these two as well.
    patch.setattr(builder, "create_masked_load", checked_load)
    patch.setattr(builder, "create_masked_store", checked_store)
    patch.setattr(executor, "__call__", recording_launch)
