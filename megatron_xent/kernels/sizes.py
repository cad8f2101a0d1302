"""Integer arithmetic for cutting matrices into pieces."""

MIB = 1 << 20
SLAB_STEP = 256  # slabs start at multiples of this many columns, so that no tile straddles two
TOPS_ALIGNMENT = 64  # columns


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def with_tops(columns: int) -> int:
    """The width of a 16-bit slab that keeps so many logits a row, and then their tiles' tops.

    A top takes two columns, and no 16-bit tile is under 128 wide.
    """
    return round_up(columns, TOPS_ALIGNMENT) + round_up(ceil_div(columns, 64), 128)


def spans(length: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(start, length, step)]
