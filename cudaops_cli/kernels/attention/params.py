"""A problem in the structs of cuda_src/attention/params.cuh and the macros of config.cuh."""

import math
from typing import NamedTuple

from cudaops_cli.kernels.divisor import divisor_of
from cudaops_cli.ops.problems import ITEM_BYTES, Attention, AttentionBackward, Strides
from cudaops_cli.plan import C_TYPES, Int64, Pointer, Struct, UInt32, ceil_div, round_up
from cudaops_cli.reference import dropout

SLAB = 64  # The rows that four warps hold, and the side of a block of a packed mask.
SCRATCH_ROWS = 2 * SLAB
PANEL_BYTES = 128

_DIMS = (32, 48, 64, 80, 96, 128, 160, 192, 256)
_MOST_ROWS = 2**30


class Operand(NamedTuple):
    """One of the tensors of the form [batch, head, row, channel]."""

    name: str
    strides: Strides
    channels: int
    of_keys: bool


def operands(problem: Attention | AttentionBackward) -> dict[str, Operand]:
    """All such tensors that the problem reads or writes, by name."""
    forward = problem.forward if isinstance(problem, AttentionBackward) else problem
    found = [
        Operand("q", forward.q_strides, forward.head_dim, False),
        Operand("k", forward.k_strides, forward.head_dim, True),
        Operand("v", forward.v_strides, forward.value_dim, True),
        Operand("o", forward.o_strides, forward.value_dim, False),
    ]
    if isinstance(problem, AttentionBackward):
        found += [
            Operand("do", problem.do_strides, forward.value_dim, False),
            Operand("dq", problem.dq_strides, forward.head_dim, False),
            Operand("dk", problem.dk_strides, forward.head_dim, True),
            Operand("dv", problem.dv_strides, forward.value_dim, True),
        ]
    return {operand.name: operand for operand in found}


class Side(NamedTuple):
    """The queries or the keys of a problem."""

    batch: int
    heads: int
    rows: int  # The most that an entry has.
    packed_rows: int | None

    @classmethod
    def of(cls, problem: Attention, keys: bool) -> "Side":
        """The keys if `keys`, and otherwise the queries."""
        packed = problem.packed[keys] if problem.packed else None
        if keys:
            return cls(problem.batch, problem.kv_heads, problem.keys, packed)
        return cls(problem.batch, problem.heads, problem.queries, packed)

    @property
    def all_heads(self) -> int:
        """The heads of the whole batch."""
        return self.batch * self.heads

    @property
    def extents(self) -> tuple[int, int, int]:
        """The sizes of a tensor's batch, head and row axes."""
        if self.packed_rows is None:
            return self.batch, self.heads, self.rows
        return 1, self.heads, self.packed_rows

    @property
    def scratch_rows(self) -> int:
        """The rows of all heads in scratch memory, as Rows::scratch_row lays them out."""
        if self.packed_rows is None:
            return self.all_heads * round_up(self.rows, SCRATCH_ROWS)
        return self.heads * (self.packed_rows // SCRATCH_ROWS + self.batch) * SCRATCH_ROWS


class Dims(NamedTuple):
    """The channels that a tensor-core kernel multiplies. Few pairs are built, so most are equal."""

    head: int
    value: int
    item_bytes: int

    @classmethod
    def of(cls, problem: Attention, without: tuple[int, ...] = ()) -> "Dims":
        """The least that hold the problem's, from a kernel that lacks some sizes."""
        size = ITEM_BYTES[problem.dtype]
        without = (*without, 160) if size == 4 else without
        widest = max(problem.head_dim, problem.value_dim)
        head = next(x for x in _DIMS if x >= widest and x not in without)
        if head in (160, 192) and problem.value_dim <= 128:
            return cls(192, 128, size)
        return cls(head, head, size)

    @property
    def stored(self) -> "Dims":
        """The channels of a row in shared or scratch memory."""
        head, value = (32 if x <= 32 else round_up(x, 64) for x in self[:2])
        return Dims(head, value, self.item_bytes)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The bytes of a row of Q or K, and of one of V or O, in shared memory."""
        head, value = (max(x * self.item_bytes, PANEL_BYTES) for x in self.stored[:2])
        return head, value


def suits_tensor_cores(problem: Attention) -> bool:
    """Whether the kernels' 32-bit counters and their powers of two can hold the problem."""
    sides = Side.of(problem, keys=False), Side.of(problem, keys=True)
    blocks = ceil_div(problem.queries, SLAB) * ceil_div(problem.keys, SLAB) if problem.mask else 0
    return (
        2.0**-40 < abs(problem.scale) / (problem.softcap or 1) < 2.0**40
        and problem.queries + problem.keys < _MOST_ROWS
        and all(side.scratch_rows < 2 * _MOST_ROWS for side in sides)
        and all(side.all_heads * ceil_div(side.rows, SLAB) < _MOST_ROWS for side in sides)
        and sides[0].all_heads * blocks < _MOST_ROWS
    )


def entry_lines(problem: Attention) -> int | None:
    """The stride of an entry over that of a row, if that is one small integer for both K and V."""
    k, v = problem.k_strides, problem.v_strides
    if problem.batch == 1:
        return 0
    if problem.keys == 1 or k.row <= 0 or k.batch % k.row or k.batch // k.row * v.row != v.batch:
        return None
    return k.batch // k.row if problem.batch * (k.batch // k.row) < _MOST_ROWS else None


def bias_type(problem: Attention) -> str | None:
    """The type in which the kernels hold an additive mask and its gradient."""
    if problem.mask is None or problem.mask.dtype == "bool":
        return None
    return problem.dtype if problem.mask.dtype == problem.dtype else "float32"


def mask_macro(problem: Attention) -> str:
    """The C type of the packed mask."""
    bias = bias_type(problem)
    return C_TYPES[bias] if bias else "bool" if problem.mask else "void"


def macros(problem: Attention, dims: Dims) -> dict[str, int | str]:
    """Those of config.cuh."""
    return {
        "ELEMENT": C_TYPES[problem.dtype],
        "HEAD_DIM": dims.head,
        "VALUE_DIM": dims.value,
        "SOFTCAP": problem.softcap is not None,
        "DROPOUT": problem.dropout is not None,
        "RAGGED": problem.ragged,
        "MASK": mask_macro(problem),
    }


def tensor(name: str | None, strides: Strides = Strides(0, 0, 0)) -> Struct:  # noqa: B008
    """A `struct Tensor`."""
    return {
        "data": Pointer(name),
        "batch_stride": Int64(strides.batch),
        "head_stride": Int64(strides.head),
        "row_stride": Int64(strides.row),
    }


def tensors(problem: Attention | AttentionBackward) -> dict[str, Struct]:
    """A `struct Tensor` for each operand."""
    return {name: tensor(name, x.strides) for name, x in operands(problem).items()}


def mask_tensor(problem: Attention) -> Struct:
    """A `struct MaskTensor`."""
    strides = problem.mask.strides if problem.mask else (0, 0, 0, 0)
    axes = ("batch_stride", "head_stride", "query_stride", "key_stride")
    fields = dict(zip(axes, map(Int64, strides), strict=True))
    return {"data": Pointer("mask" if problem.mask else None), **fields}


def mask_blocks(problem: Attention) -> tuple[int, int, int, int]:
    """How many blocks a packed mask has along batch, head, query and key."""
    assert problem.mask
    batch, head, query, _ = problem.mask.strides
    return (
        problem.batch if batch else 1,
        problem.heads if head else 1,
        ceil_div(problem.queries, SLAB) if query else 1,
        ceil_div(problem.keys, SLAB),
    )


def shape(problem: Attention, *, natural: bool = False, mask: str | None = None) -> Struct:
    """A `struct Shape`. `mask` names the buffer of packed blocks, if the kernel reads any."""
    log_factor = 1.0 if natural or bias_type(problem) else math.log2(math.e)
    gain = problem.scale / problem.softcap if problem.softcap else problem.scale * log_factor
    return {
        "batch": problem.batch,
        "heads": divisor_of(problem.heads),
        "kv_heads": divisor_of(problem.kv_heads),
        "group": divisor_of(problem.heads // problem.kv_heads),
        "queries": problem.queries,
        "keys": problem.keys,
        "head_dim": problem.head_dim,
        "value_dim": problem.value_dim,
        "window_left": problem.window_left,
        "window_right": problem.window_right,
        "scale": problem.scale,
        "log_factor": log_factor,
        "gain": 0.0 if natural else gain,
        "cap": (problem.softcap or 0.0) * log_factor,
        "lengths": _lengths(problem),
        "dropout": _dropout(problem),
        "mask": _packed_mask(problem, mask if problem.mask else None),
    }


def scheduler(side: Side, rows: int, parts: int = 1, run: int = 1) -> Struct:
    """A `struct TileScheduler` for work tiles of so many rows."""
    tiles = ceil_div(side.rows, rows)
    return {
        "count": side.all_heads * tiles * parts,
        "tiles": divisor_of(tiles),
        "parts": divisor_of(parts),
        "heads": divisor_of(side.heads),
        "run": run,
    }


def _lengths(problem: Attention) -> Struct:
    packed = problem.packed
    return {
        "kv_lengths": Pointer("kv_lengths" if problem.with_kv_lengths else None),
        "cu_seqlens_q": Pointer("cu_seqlens_q" if packed else None),
        "cu_seqlens_k": Pointer("cu_seqlens_k" if packed else None),
        "total_queries": packed.queries if packed else 0,
        "total_keys": packed.keys if packed else 0,
        "entry_lines": (entry_lines(problem) or 0) if problem.with_kv_lengths else 0,
        "bottom_right": int(problem.bottom_right),
    }


def _dropout(problem: Attention) -> Struct:
    probability, seed = problem.dropout or (0.0, 0)
    return {
        "seed_pointer": Pointer("dropout_seed" if seed is None else None),
        "seed_low": UInt32(0 if seed is None else seed % 2**32),
        "seed_high": UInt32(0 if seed is None else seed // 2**32),
        "threshold": UInt32(dropout.threshold(probability)),
        "rescale": dropout.rescale(probability),
    }


def _packed_mask(problem: Attention, blocks: str | None) -> Struct:
    steps = (0, 0, 0)
    if problem.mask and blocks:
        _, heads, queries, keys = mask_blocks(problem)
        batch, head, query, _ = problem.mask.strides
        steps = (
            heads * queries * keys if batch else 0,
            queries * keys if head else 0,
            keys if query else 0,
        )
    return {
        "kinds": Pointer("mask_kinds" if blocks else None),
        "blocks": Pointer(blocks),
        **dict(zip(("batch_step", "head_step", "query_step"), steps, strict=True)),
    }
