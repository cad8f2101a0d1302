"""Hardware instructions that the compiler doesn't pick by itself."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 22 bits. `tl.log2` takes about twenty."""
    return libdevice.fast_log2f(x)


@triton.jit
def fast_reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, good to the last bit but one. A division also scales its operands."""
    return tl.inline_asm_elementwise(
        asm="rcp.approx.ftz.f32 $0, $1;",
        constraints="=r,r",
        args=[x],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def saturated_difference(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a - b * c, clamped to [0, 1] in the same instruction. NaN gives 0."""
    return tl.inline_asm_elementwise(
        asm="{ .reg .f32 b; neg.f32 b, $2; fma.rn.sat.f32 $0, b, $3, $1; }",
        constraints="=r,r,r,r",
        args=[a, b, c],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def high_halves(words: tl.tensor) -> tl.tensor:
    """The upper 16 bits of each int32, with one instruction for two."""
    return tl.inline_asm_elementwise(
        asm="prmt.b32 $0, $1, $2, 0x7632;",
        constraints="=r,r,r",
        args=[words],
        dtype=tl.int16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """fp32 `x` rounded to `dtype`, and the same values as fp32 again."""
    if dtype == tl.bfloat16:
        # Two casts would compile to scalar conversions, which compete with exp2 for the SFU.
        rounded, widened = tl.inline_asm_elementwise(
            asm="cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;",
            constraints="=r,=r,=r,r,r",
            args=[x],
            dtype=(tl.bfloat16, tl.float32),
            is_pure=True,
            pack=2,
        )
    else:
        rounded = x.to(dtype)
        widened = rounded.to(tl.float32)
    return rounded, widened


@triton.jit
def barrier_in_pipeline() -> None:
    """Triton pipelines no loop that holds its own `debug_barrier`."""
    tl.inline_asm_elementwise(
        asm="bar.sync 0; mov.b32 $0, 0;",
        constraints="=r",
        args=[],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
