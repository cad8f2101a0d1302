"""Tensor subclasses of the two sorts: with storage of their own, and without."""

import torch
from torch.utils._pytree import tree_map_only


class Tagged(torch.Tensor):
    """Has storage, and passes its type on to results through `__torch_function__`."""


class Int8(torch.Tensor):
    """A wrapper without storage that dequantises on use, as quantisation libraries make them."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, codes, step, dtype):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes, step, dtype):
        self.codes, self.step = codes, step

    @classmethod
    def of(cls, tensor):
        step = tensor.detach().abs().max() / 127 if tensor.is_floating_point() else 1
        step = torch.as_tensor(step, device=tensor.device)
        return cls((tensor.detach() / step).round().to(torch.int8), step, tensor.dtype)

    def dequantize(self):
        return (self.codes * self.step).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].step, args[0].dtype)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __tensor_flatten__(self):
        return ["codes", "step"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner, dtype, shape, strides):
        return Int8(inner["codes"], inner["step"], dtype)

    def __repr__(self):
        return f"Int8({tuple(self.shape)})"
