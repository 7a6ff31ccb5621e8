"""Attention on Hopper's tensor cores: which problems it takes, with which tiles and launches."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cudaops_cli.gpu.plan import C_TYPES, Kernel, Launch, Plan, Pointer, TensorMap, Traits, ceil_div
from cudaops_cli.kernels import attention_portable
from cudaops_cli.kernels.divisor import divisor
from cudaops_cli.ops.problems import ITEM_BYTES, Attention, Strides

_SLAB = 64  # The queries of one consumer warpgroup.
_WARP_ROWS = 16
_PANEL_BYTES = 128
_NOTE_BYTES = 16
_TILE_BYTES = 224 * 1024  # All of a block's tiles.
_BOOKKEEPING_BYTES = 3072
_MERGE_THREADS = 128
_LEAST_PART = 512  # Keys.

# What the pre-pass costs: microseconds to start, and bytes of K and V in a microsecond.
_PRESPLIT_START = 2.0
_PRESPLIT_RATE = 1.9e6


class Config(NamedTuple):
    """The choices that cuda_src/attention/forward_hopper.cu leaves to the plan, and their cost."""

    keys: int
    consumers: int
    query_in_registers: bool
    presplit: bool
    tile_time: float  # Microseconds that a block takes for a tile of keys, fitted on an H200...
    item_time: float  # ...and to begin and end an item.


# By the size of an element and the padded depth.
_CONFIGS = {
    (4, 32): (
        Config(128, 2, True, False, 1.75, 1.3),
        Config(128, 3, False, False, 2.41, 0.9),
        Config(128, 3, True, True, 2.07, 0.8),
    ),
    (4, 64): (
        Config(128, 2, True, False, 2.8, 1.5),
        Config(128, 2, True, True, 2.3, 1.3),
        Config(128, 3, False, True, 3.15, 2.0),
    ),
    (4, 128): (Config(64, 2, False, False, 3.2, 3.0), Config(64, 2, True, True, 2.05, 2.6)),
    (2, 32): (Config(128, 3, False, False, 1.17, 1.4),),
    (2, 64): (Config(128, 2, True, False, 1.07, 1.5), Config(128, 3, False, False, 1.37, 2.2)),
    (2, 128): (Config(128, 2, True, False, 1.45, 2.0),),
    (2, 256): (Config(64, 2, False, False, 1.33, 3.0),),
}


class _Work(NamedTuple):
    """A problem cut into items: for each head, blocks of queries times parts of the keys."""

    problem: Attention
    config: Config
    blocks: int
    parts: int
    multiprocessors: int

    @classmethod
    def cut(cls, problem: Attention, traits: Traits, config: Config) -> "_Work":
        """Keys are cut only where the queries alone would leave the GPU idle."""
        blocks = ceil_div(problem.queries, config.consumers * _SLAB)
        seen = min(problem.keys, problem.queries + problem.highest - problem.lowest)
        room = traits.multiprocessors // (problem.batch * problem.heads * blocks)
        parts = max(min(room, seen // _LEAST_PART), 1)
        return cls(problem, config, blocks, parts, traits.multiprocessors)

    @property
    def heads(self) -> int:
        """Counted through the whole batch."""
        return self.problem.batch * self.problem.heads

    @property
    def items(self) -> int:
        return self.heads * self.blocks * self.parts

    @property
    def slabs(self) -> int:
        return self.heads * ceil_div(self.problem.queries, _SLAB)

    @property
    def head_tiles(self) -> int:
        return ceil_div(self.problem.keys, self.config.keys)

    @property
    def split_tiles(self) -> int:
        """How many tiles K and V have together."""
        return 2 * self.problem.batch * self.problem.kv_heads * self.head_tiles

    @property
    def tile_bytes(self) -> int:
        return self.config.keys * _row_bytes(self.problem, ITEM_BYTES[self.problem.dtype])

    @property
    def time(self) -> float:
        """An estimate in microseconds, good enough to rank the configs."""
        problem, config = self.problem, self.config
        rows = min(config.consumers * _SLAB, problem.queries)
        middle = (problem.queries - rows) // 2  # The first query of a typical item.
        seen = min(middle + rows + problem.highest, problem.keys) - max(middle + problem.lowest, 0)
        tiles = ceil_div(max(seen, 0), config.keys * self.parts)
        waves = ceil_div(self.items, self.multiprocessors)
        presplit = _PRESPLIT_START + self.split_tiles * self.tile_bytes / _PRESPLIT_RATE
        return waves * (config.item_time + tiles * config.tile_time) + config.presplit * presplit


def plans(problem: Attention, traits: Traits) -> Iterator[Plan]:
    """The Hopper plans for the problem, the fastest first; none where the kernel does not suit."""
    if traits.hopper and _suits(problem):
        problem = _fold_groups(problem)
        configs = _CONFIGS[ITEM_BYTES[problem.dtype], _depth(problem)]
        choices = [_Work.cut(problem, traits, config) for config in configs]
        for work in sorted(choices, key=lambda work: work.time):
            yield _plan(work, traits)


def _suits(problem: Attention) -> bool:
    size = ITEM_BYTES[problem.dtype]
    return (
        problem.mask is None
        and max(problem.depth, problem.value_depth) * size <= 512
        and problem.value_depth * size % 16 == 0
        # The kernel takes maxima before it scales, and multiplies the scale by powers of two.
        and 2.0**-40 < problem.scale / (problem.softcap or 1) < 2.0**40
        and problem.queries + problem.keys < 2**30
        and problem.batch * problem.heads * ceil_div(max(problem.queries, problem.keys), _SLAB)
        < 2**30
        and all(
            0 < stride < 2**40 and stride % 16 == 0
            for name in "qkv"
            for stride in tensor_map(problem, name, _SLAB).strides
        )
    )


def _fold_groups(problem: Attention) -> Attention:
    """Treat the query heads of one key head as one long head, so that they share its tiles."""
    group, (batch, head, row) = problem.heads // problem.kv_heads, problem.q_strides
    if problem.queries == 1:
        row = head
    if group == 1 or problem.banded or head != problem.queries * row:
        return problem
    queries = group * problem.queries
    strides = Strides(batch, group * head, row)
    folded = replace(
        problem, heads=problem.kv_heads, queries=queries, lowest=-queries, q_strides=strides
    )
    return folded if _suits(folded) else problem


def _depth(problem: Attention) -> int:
    return next(x for x in (32, 64, 128, 256) if x >= max(problem.depth, problem.value_depth))


def _row_bytes(problem: Attention, size: int) -> int:
    """In shared memory."""
    return max(_depth(problem) * size, _PANEL_BYTES)


def tensor_map(problem: Attention, name: str, rows: int) -> TensorMap:
    """q, k or v as [batch, head, row, channel], in boxes of `rows` rows and one panel."""
    size = ITEM_BYTES[problem.dtype]
    sizes, strides = {
        "q": ((problem.depth, problem.queries, problem.heads), problem.q_strides),
        "k": ((problem.depth, problem.keys, problem.kv_heads), problem.k_strides),
        "v": ((problem.value_depth, problem.keys, problem.kv_heads), problem.v_strides),
    }[name]
    shape = (*sizes, problem.batch)
    # An axis of one element is never stepped along, so any stride that TMA accepts will do.
    steps = (
        x * size if count > 1 else 16 for count, x in zip(shape[1:], strides[::-1], strict=True)
    )
    return TensorMap(Pointer(name), size, shape, tuple(steps), (_PANEL_BYTES // size, rows, 1, 1))


def _plan(work: _Work, traits: Traits) -> Plan:
    """The optional pre-pass, the kernel, the merge if keys were cut into parts, and the repair."""
    problem, config = work.problem, work.config
    launches, scratch = [_attend(work)], {"redo": 4 * work.slabs}
    if config.presplit:
        launches.insert(0, _split_keys(work))
        scratch["split_tiles"] = work.split_tiles * work.tile_bytes
        scratch["split_notes"] = work.split_tiles * _NOTE_BYTES
    if work.parts > 1:
        launches.append(_merge_parts(work))
        rows = work.parts * work.heads * problem.queries
        scratch["part_o"] = 4 * rows * problem.value_depth
        scratch["part_rows"] = 8 * rows
        scratch["part_redo"] = 4 * work.parts * work.slabs
    launches.append(attention_portable.repair(problem, traits))
    variant = f"{config.consumers * _SLAB}x{config.keys}" + ", presplit" * config.presplit
    return Plan("hopper", variant, tuple(launches), scratch, fallback="redo")


def _split_keys(work: _Work) -> Launch:
    problem, keys = work.problem, work.config.keys
    return Launch(
        Kernel.of("attention/split_keys.cu", "split_keys", DEPTH=_depth(problem), KEYS=keys),
        grid=(work.split_tiles,),
        threads=128,
        arguments=(
            *(tensor_map(problem, name, keys) for name in "kv"),
            *map(Pointer, ("split_tiles", "split_notes")),
            *map(np.int32, (problem.kv_heads, work.head_tiles)),
        ),
        shared_bytes=work.tile_bytes + 1024,
    )


def _attend(work: _Work) -> Launch:
    problem, config, partial = work.problem, work.config, work.parts > 1
    split = ("split_tiles", "split_notes") if config.presplit else (None, None)
    maps = [tensor_map(problem, name, config.keys) for name in "qkv"]

    run = 2 if problem.banded and work.items > work.multiprocessors else 1
    runs = ceil_div(work.items, run)
    log2e = math.log2(math.e)
    shape = (
        np.int32(work.heads),
        *map(divisor, (problem.heads, problem.heads // problem.kv_heads)),
        (divisor(work.blocks), np.int32(run)),
        *map(np.int32, (problem.queries, problem.keys, problem.lowest, problem.highest)),
        divisor(work.parts),
        np.float32(problem.scale / problem.softcap if problem.softcap else problem.scale * log2e),
        np.float32((problem.softcap or 0) * log2e),
    )

    size = 4 if partial else ITEM_BYTES[problem.dtype]
    sizes = (problem.value_depth, problem.queries, work.heads, work.parts)
    strides = tuple(size * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    box = (_PANEL_BYTES // size, _WARP_ROWS, 1, 1)
    o = TensorMap(Pointer("part_o" if partial else "o"), size, sizes, strides, box)
    lse = "lse" if problem.with_lse else None
    others = (None, "part_rows", "part_redo") if partial else (lse, None, "redo")

    own_bytes = config.consumers * _SLAB * _row_bytes(problem, size)
    stages = (_TILE_BYTES - own_bytes) // work.tile_bytes
    splits_here = problem.dtype == "float32" and not config.presplit
    return Launch(
        Kernel.of(
            "attention/forward_hopper.cu",
            "attention_forward_hopper",
            ELEMENT=C_TYPES[problem.dtype],
            DEPTH=_depth(problem),
            KEYS=config.keys,
            STAGES=stages,
            CONSUMERS=config.consumers,
            QUERY_IN_REGISTERS=config.query_in_registers,
            PRESPLIT=config.presplit,
            PARTIAL=partial,
            SOFTCAP=problem.softcap is not None,
        ),
        # The fewest blocks that end as soon as more would: each gets its first tiles sooner.
        grid=(ceil_div(runs, ceil_div(runs, work.multiprocessors)),),
        threads=128 * (config.consumers + 1 + splits_here),
        arguments=((*maps, *map(Pointer, split)), shape, (o, *map(Pointer, others))),
        shared_bytes=stages * work.tile_bytes + own_bytes + _BOOKKEEPING_BYTES,
        dependent=config.presplit,
    )


def _merge_parts(work: _Work) -> Launch:
    problem = work.problem
    rows = work.heads * problem.queries
    lse = "lse" if problem.with_lse else None
    return Launch(
        Kernel.of("attention/merge_parts.cu", "merge_parts", ELEMENT=C_TYPES[problem.dtype]),
        grid=(ceil_div(rows * problem.value_depth // 4, _MERGE_THREADS),),
        threads=_MERGE_THREADS,
        arguments=(
            *map(Pointer, ("part_o", "part_rows", "part_redo", "o", lse, "redo")),
            *map(np.int32, (work.parts, rows, problem.value_depth, work.slabs)),
        ),
        dependent=True,
    )
