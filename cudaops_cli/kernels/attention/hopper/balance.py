"""Keeping persistent blocks equally busy where a head's last work tile has idle slabs."""

import math

from cudaops_cli.kernels.attention.params import SLAB, Side
from cudaops_cli.plan import ceil_div, round_up

_IDLE_SLAB = 0.4  # Its time beside that of one with rows, fitted on an H200.
_LEAST_GAIN = 0.01  # Any less is not worth a block.


def mean_load(side: Side, rows: int) -> float:
    """The mean time of a head's work tiles of so many rows, beside that of a full one."""
    filled = round_up(side.rows, SLAB) / round_up(side.rows, rows)
    return filled + _IDLE_SLAB * (1 - filled)


def even_blocks(side: Side, rows: int, most: int) -> int:
    """How many blocks should take the work tiles, one at a time.

    If that count shares a factor with that of a head's tiles, the light ones all fall to the same
    few blocks. A lower count avoids that, but may take another wave.
    """
    load = mean_load(side, rows)
    if load > 1 - _LEAST_GAIN:
        return most
    tiles = ceil_div(side.rows, rows)
    fewer = next(count for count in range(most, 0, -1) if math.gcd(count, tiles) == 1)
    count = side.all_heads * tiles
    return fewer if ceil_div(count, fewer) * load < ceil_div(count, most) else most
