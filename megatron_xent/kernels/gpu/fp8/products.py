"""The tail's two GEMMs, and whether this GPU and this Triton can run them."""

import functools

import torch
from torch import Tensor

from megatron_xent.kernels.fp8 import BLOCK, Operand
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.fp8.split import whole_blocks
from megatron_xent.kernels.gpu.jit import cannot_build
from megatron_xent.kernels.sizes import ceil_div

_TRIAL_DTYPES = torch.float32, torch.bfloat16
# Each piece of dX takes 4 N H bytes. These bound them at a few, and at about 100 MiB.
_MOST_PIECES, _MOST_TILES_AN_SM = 4, 6
_PIECE_COST = 24  # starting and storing a tile takes about as long as multiplying so many blocks


def why_not_fp8(weight: Tensor) -> str | None:
    if tile_table.gpu_of(weight.device).major != 9:
        return "the GPU is not a Hopper"
    return _build_failure(weight.device)


@functools.cache
def _build_failure(device: torch.device) -> str | None:
    """Multiplies one block, since a plan can't go back to bf16 once its slab is overwritten."""
    out, tail = (torch.zeros(BLOCK, BLOCK, dtype=it, device=device) for it in _TRIAL_DTYPES)
    operand = Operand(torch.zeros_like(out, dtype=torch.float8_e4m3fn), out.new_ones(BLOCK))
    try:
        with torch.cuda.device_of(out):
            _multiply(out, tail, False, operand.tops, operand, True)
    except (torch.OutOfMemoryError, OSError):
        raise  # these pass, and other ranks would plan otherwise
    except Exception as error:  # Gluon is experimental, and its compiler raises errors of any type
        return cannot_build("the FP8 kernel", error)
    return None


def add_tail_hidden_product(out: Tensor, tail: Tensor, units: Tensor, weight: Operand) -> None:
    """With few tokens or a small H, dX has too few tiles for the SMs. So its sum is cut up."""
    blocks, sms = ceil_div(tail.shape[1], BLOCK), tile_table.gpu_of(out.device).sms
    most = min(_MOST_PIECES, _MOST_TILES_AN_SM * sms // _tiles(out), blocks)
    pieces = min(
        range(1, max(most, 1) + 1),
        key=lambda count: ceil_div(count * _tiles(out), sms) * (blocks / count + _PIECE_COST),
    )
    if pieces == 1:
        return _multiply(out, tail, False, units, weight, True)
    parts = out.new_empty(pieces, *out.shape)
    _multiply(parts.flatten(0, 1), tail, False, units, weight, False, pieces)
    out += parts.sum(0)


def tail_weight_product(out: Tensor, tail: Tensor, hidden: Operand, add: bool) -> None:
    _multiply(out, tail, True, None, hidden, add)


def _tiles(out: Tensor, pieces: int = 1) -> int:
    return ceil_div(len(out) // pieces, 2 * BLOCK) * ceil_div(out.shape[1], BLOCK) * pieces


def _multiply(
    out: Tensor, tail: Tensor, transposed: bool, units: Tensor | None, operand: Operand, add: bool,
    pieces: int = 1,
) -> None:  # fmt: skip
    from megatron_xent.kernels.gpu.fp8 import hopper

    blocks = whole_blocks(tail).view(torch.float8_e5m2)
    programs = min(_tiles(out, pieces), tile_table.gpu_of(out.device).sms)
    claims = out.new_zeros(1, dtype=torch.int32)
    hopper.multiply_on_hopper(
        out, blocks, transposed, units, operand, add, pieces, programs, claims
    )
