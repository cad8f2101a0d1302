"""Integer arithmetic for cutting matrices into pieces."""

MIB = 1 << 20
SLAB_STEP = 256  # slabs start at multiples of this many columns, so that no tile straddles two


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def spans(length: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(start, length, step)]
