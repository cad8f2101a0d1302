"""Runs the real kernels on CPU tensors, under Triton's interpreter.

The interpreter keeps bf16 as raw bits, and gets some operations on it silently wrong. `repair`
mends those that the kernels use, and a few other gaps. It also checks every access to memory.
"""

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from megatron_xent import kernels
from megatron_xent._plan import signature
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.fp8 import products
from tests.support.fp8 import multiply_in_torch
from tests.support.memory_check import check_accesses

# By compute capability. With so few SMs, small problems have more tiles than programs.
GPUS = {
    80: tile_table.Gpu(major=8, sms=4, shared_bytes=163 << 10),
    86: tile_table.Gpu(major=8, sms=4, shared_bytes=99 << 10),
    90: tile_table.Gpu(major=9, sms=3, shared_bytes=227 << 10),
    100: tile_table.Gpu(major=10, sms=3, shared_bytes=227 << 10),
    120: tile_table.Gpu(major=12, sms=3, shared_bytes=99 << 10),
}
AMPERE, HOPPER = GPUS[80], GPUS[90]
TRITON = ".".join(triton.__version__.split(".")[:2])
LACKS_GLUON_FEATURES = TRITON in ("3.4", "3.5")
_FP8 = {"fp8e5": torch.float8_e5m2, "fp8e4nv": torch.float8_e4m3fn}


def route_to_kernels(patch, gpu=HOPPER):
    """Send CPU tensors to the Triton back end, tiled as for `gpu`."""
    patch.setattr(kernels, "uses_triton", lambda tensor: tensor.dtype != torch.float64)
    patch.setattr(tile_table, "gpu_of", lambda device: gpu)
    patch.setattr(signature, "_plans", {})


def repair(patch):
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, patch_tensor = builder.cast_impl, interpreter._patch_lang_tensor

    binary_op, convert = builder.binary_op, builder.create_fp_to_fp

    def widened(value):
        if value.dtype.scalar == tl.bfloat16:
            return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if value.dtype.scalar == tl.float8e5:
            narrow = torch.from_numpy(value.data.copy()).view(torch.float8_e5m2)
            return handle(narrow.float().numpy(), tl.float32)
        return value

    def rounding_cast(self, value, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(value), to)
        rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def to_or_from_fp8(self, value, to, *options):
        if (dtype := _FP8.get(to.scalar.name)) is not None:
            rounded = torch.from_numpy(value.data.copy()).to(dtype)
            return handle(rounded.view(torch.uint8).numpy(), to.scalar)
        if value.dtype.scalar == tl.float8e5:
            return widened(value)
        return convert(self, value, to, *options)

    def fused_multiply_add(self, a, b, c):
        return handle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype)

    def with_loop_bounds(tensor, *scope):  # before 3.6, Triton has no scope
        patch_tensor(tensor, *scope)
        assign = scope[0].set_attr if scope else setattr
        assign(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def exact_dot(self, a, b, total, *_):
        # In fp32, BLAS would give a row different bits in different places of a tile.
        product = widened(a).data.astype(np.float64) @ widened(b).data.astype(np.float64)
        return handle((product + total.data).astype(np.float32), tl.float32)

    def assembly(*, asm, args, **_):
        if asm.startswith("rcp."):
            return 1.0 / args[0]
        if "fma.rn.sat." in asm:
            return tl.minimum(tl.maximum(tl.fma(-args[1], args[2], args[0]), 0.0), 1.0)
        if asm.startswith("bar."):
            return None
        if asm == "prmt.b32 $0, $1, $2, 0x7632;":
            return (args[0] >> 16).to(tl.int16)
        if asm.startswith("prmt."):
            return args[0].to(tl.float32).to(tl.float16)
        if "prmt." in asm:
            words = np.stack([it.handle.data for it in args], -1).view(np.uint32)[..., 0]
            return tl.tensor(handle(words, tl.uint32), tl.block_type(tl.uint32, args[0].shape))
        assert asm.startswith("cvt.rn.bf16x2.")
        rounded = args[0].to(tl.bfloat16)
        return rounded, rounded.to(tl.float32)

    def typed_binary_op(self, a, b, operation):
        result = binary_op(self, a, b, operation)
        return handle(result.data, tl.int1) if result.data.dtype == bool else result

    patch.setattr(builder, "binary_op", typed_binary_op)
    patch.setattr(builder, "create_dot", exact_dot)
    # Like the GPU, these two drop a NaN.
    patch.setattr(builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patch.setattr(builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    patch.setattr(builder, "cast_impl", rounding_cast)
    patch.setattr(builder, "create_fp_to_fp", to_or_from_fp8)
    patch.setattr(products, "_multiply", multiply_in_torch)
    patch.setattr(builder, "create_fma", fused_multiply_add)
    patch.setattr(interpreter, "_patch_lang_tensor", with_loop_bounds)
    patch.setattr(tl, "inline_asm_elementwise", assembly)
    patch.setattr(libdevice, "fast_log2f", lambda value: tl.log2(value))
    _repair_older_releases(patch)
    _skip_idle_work(patch)
    check_accesses(patch)


def _repair_older_releases(patch):
    addmm, divide = torch.addmm, tl.constexpr.__truediv__

    def validate_in_bytes(self):
        itemsize = self.base.dtype.element_ty.primitive_bitwidth // 8
        *outer, inner = (stride.data.item() for stride in self.strides)
        assert self.base.data.item() % 16 == 0 and inner == 1
        assert all(stride * itemsize % 16 == 0 for stride in outer)

    def addmm_of_copies(total, left, right, **options):
        if left.dtype == torch.bfloat16:
            left, right = (it.clone(memory_format=torch.contiguous_format) for it in (left, right))
        return addmm(total, left, right, **options)

    def load_with_zeros(self, descriptor, offsets, *options):
        pointers, mask = descriptor.materialize_pointers(offsets)
        dtype = pointers.get_element_ty()
        zeros = np.zeros(pointers.data.shape, interpreter._get_np_dtype(dtype))
        other = interpreter.TensorHandle(zeros, dtype)
        return self.create_masked_load(pointers, mask, other, *options, False)

    def divide_constant(self, other):
        return self.value / other if isinstance(other, tl.tensor) else divide(self, other)

    # A constant divided by a tensor stays wrapped as a constant, which they then can't use.
    if TRITON in ("3.7", "3.8"):
        patch.setattr(tl.constexpr, "__truediv__", divide_constant)
    # Their interpreters take a descriptor's strides for bytes.
    if TRITON in ("3.4", "3.5"):
        patch.setattr(interpreter.TensorDescHandle, "validate", validate_in_bytes)
    # It gives no value for what is out of bounds, which the check of accesses would make NaN.
    if TRITON == "3.4":
        patch.setattr(interpreter.InterpreterBuilder, "create_descriptor_load", load_with_zeros)
    # Their CPU product of bf16 gets a strided vector wrong. The plain-torch back end is in fp32.
    if torch.__version__.startswith(("2.9.", "2.10.")):
        patch.setattr(torch, "addmm", addmm_of_copies)


def _skip_idle_work(patch):
    """Saves about a third of the interpreter's time, which pays for the check of accesses."""
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched_modules = set()

    def fresh_launch(self, *args, **kwargs):
        patched_modules.clear()
        return launch(self, *args, **kwargs)

    def patch_language_once(function):
        # Each call of a device function asks for this, but it lasts until the kernel ends.
        names = (
            value for value in function.__globals__.values() if value is tl or value is tl.core
        )
        if (modules := frozenset(names)) in patched_modules:
            return None
        patched_modules.add(modules)
        return patch_language(function)

    patch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
    patch.setattr(interpreter, "_patch_lang", patch_language_once)
    # Overflow checks are computed, and then dropped outside debug mode.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
