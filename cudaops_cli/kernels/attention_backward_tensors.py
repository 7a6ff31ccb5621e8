"""How the Hopper kernels for attention's gradients see a problem: its sides and its tensors."""

import math
from typing import NamedTuple

import numpy as np

from cudaops_cli.gpu.plan import Pointer, TensorMap, ceil_div
from cudaops_cli.kernels import attention_hopper_launches
from cudaops_cli.ops.problems import ITEM_BYTES, Attention

DEPTHS = (32, 64, 128)
SLAB = 64  # The own rows of one consumer warpgroup.
ITEM = 128  # Those of a block.
PANEL_BYTES = 128


class Side(NamedTuple):
    """The queries or the keys. Its tensors are named as in backward_two_pass/layout.cuh."""

    scored: str
    weighted: str
    batch: int
    heads: int
    rows: int

    @property
    def batch_heads(self) -> int:
        """In the whole batch, like `items` and `slabs`."""
        return self.batch * self.heads

    @property
    def head_items(self) -> int:
        """In one head."""
        return ceil_div(self.rows, ITEM)

    @property
    def head_slabs(self) -> int:
        """In one head, with those that fill up its last item."""
        return self.head_items * ITEM // SLAB

    @property
    def items(self) -> int:
        """Of work, where this side's rows are the own ones."""
        return self.batch_heads * self.head_items

    @property
    def slabs(self) -> int:
        """With those that fill up items."""
        return self.batch_heads * self.head_slabs


def sides(problem: Attention) -> tuple[Side, Side]:
    """The queries and the keys."""
    return (
        Side("q", "do", problem.batch, problem.heads, problem.queries),
        Side("k", "v", problem.batch, problem.kv_heads, problem.keys),
    )


def padded_depth(problem: Attention) -> int:
    """The least depth that the kernels are built for and that holds both of the problem's."""
    return next(x for x in DEPTHS if x >= max(problem.depth, problem.value_depth))


def score_factors(problem: Attention) -> tuple[np.float32, ...]:
    """The kernels' `gain`, `cap` and `scale`."""
    log2e = math.log2(math.e)
    gain = problem.scale / problem.softcap if problem.softcap else problem.scale * log2e
    return tuple(map(np.float32, (gain, (problem.softcap or 0) * log2e, problem.scale)))


def tensor_map(problem: Attention, name: str, rows: int = SLAB) -> TensorMap:
    """An input or an output, in boxes of `rows` rows and one panel."""
    if name in ("q", "k", "v"):
        return attention_hopper_launches.tensor_map(problem, name, rows)
    side = sides(problem)[name in ("dk", "dv")]
    depth = problem.depth if name in ("dq", "dk") else problem.value_depth
    return dense_map(name, ITEM_BYTES[problem.dtype], side, depth, rows)


def dense_map(name: str, size: int, side: Side, depth: int, rows: int) -> TensorMap:
    """A buffer with a row of `depth` items of `size` bytes for each of the side's."""
    sizes = (depth, side.rows, side.heads, side.batch)
    strides = tuple(size * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    return TensorMap(Pointer(name), size, sizes, strides, (PANEL_BYTES // size, rows, 1, 1))
