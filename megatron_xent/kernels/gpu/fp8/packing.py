"""Works on FP8 a word at a time.

Transposing byte by byte through shared memory would halve a pass's speed. So a block is held as
four quarters, each of every fourth row: a thread then has the same columns of four adjacent rows.
"""

import triton
import triton.language as tl

from megatron_xent.kernels import fp8

BLOCK = tl.constexpr(fp8.BLOCK)
QUARTER = tl.constexpr(fp8.BLOCK // 4)


@triton.jit
def widened(rounded: tl.tensor) -> tl.tensor:
    """e5m2 as fp32. It is the high byte of an fp16.

    Not a cast: if a pair that was just rounded is both stored and cast back, the ptxas of
    Triton 3.6 reads it from a wrong register.
    """
    halves = tl.inline_asm_elementwise(
        asm="prmt.b32 $0, 0, $2, 0x5040; prmt.b32 $1, 0, $2, 0x7060;",
        constraints="=&r,=r,r",
        args=[rounded],
        dtype=tl.float16,
        is_pure=True,
        pack=4,
    )
    return halves.to(tl.float32)


@triton.jit
def store_transposed(
    out: tl.tensor, row_stride: tl.tensor, quarters: tl.tuple, rows_inside: tl.tensor
) -> None:
    """Store the columns of the quarters' block as rows of `out`."""
    # A 4 x 4 transpose of bytes. Shifts and masks would compile to five times the instructions.
    words = tl.inline_asm_elementwise(
        asm="""{ .reg .b32 a, b, c, d;
        prmt.b32 a, $4, $5, 0x5140; prmt.b32 b, $4, $5, 0x7362;
        prmt.b32 c, $6, $7, 0x5140; prmt.b32 d, $6, $7, 0x7362;
        prmt.b32 $0, a, c, 0x5410; prmt.b32 $1, a, c, 0x7632;
        prmt.b32 $2, b, d, 0x5410; prmt.b32 $3, b, d, 0x7632; }""",
        constraints="=r,=r,=r,=r,r,r,r,r",
        args=[quarters[0], quarters[1], quarters[2], quarters[3]],
        dtype=tl.uint32,
        is_pure=True,
        pack=4,
    )
    rows = tl.arange(0, BLOCK)[:, None]
    at = (out + rows.to(tl.int64) * row_stride).to(tl.pointer_type(tl.uint32))
    tl.store(at + tl.arange(0, QUARTER)[None, :], words.T, rows < rows_inside)
