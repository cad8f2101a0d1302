"""Whether FP8 makes a backward faster. Pure, like the plan that asks."""

from typing import NamedTuple

from megatron_xent.kernels.sizes import ceil_div

# From profiles of an H100 and an H200, erring towards bf16. Time is counted in the flops that a
# bf16 GEMM does meanwhile on those.
_FP8_GEMM = 0.54  # of a bf16 one
_FLOPS_PER_BYTE = 240
_FLOPS_PER_SLAB = 4e11  # its launches, and their Python
_FLOPS_PER_OPERAND = 3e10
_HIDDEN_BYTES = 56  # for each entry of X and each GEMM: heavy entries, rounding X, adding up dX


class Fp8Offer(NamedTuple):
    """A loss that FP8 can serve, in a call that permits it."""

    hidden_size: int
    needs_hidden: bool
    needs_weight: bool
    obstacle: str | None = None
    is_forced: bool = False
    slowdown: int = 1  # of the GEMMs against an H100's. Memory and the host are taken to be as fast

    @property
    def column_bytes(self) -> int:
        """Of W in FP8, which only dX needs."""
        return self.hidden_size * self.needs_hidden

    def gain(self, rows: int, columns: int, slab_columns: int, operand_columns: int) -> float:
        """The time that FP8 saves, in bf16 GEMMs."""
        gemms, gemm = self.needs_hidden + self.needs_weight, 2 * rows * self.hidden_size * columns
        slabs = ceil_div(columns, slab_columns)
        moved = 4 * rows * columns + 5 * self.column_bytes * columns
        moved += slabs * gemms * _HIDDEN_BYTES * rows * self.hidden_size
        operands = self.needs_hidden * slabs * ceil_div(slab_columns, operand_columns)
        spent = moved * _FLOPS_PER_BYTE + slabs * _FLOPS_PER_SLAB + operands * _FLOPS_PER_OPERAND
        return gemms * (1 - _FP8_GEMM) - spent / (gemm * self.slowdown)
