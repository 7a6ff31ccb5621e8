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
_PANEL_BYTES = 128
_NOTE_BYTES = 16
_RING_BYTES = 224 * 1024
_BOOKKEEPING_BYTES = 3072
_MERGE_THREADS = 128


class Config(NamedTuple):
    """The choices that cuda_src/attention/forward_hopper.cu leaves to the plan."""

    depth: int
    keys: int
    consumers: int
    presplit: bool = False
    overlap: bool = False
    turns: bool = False
    qregs: bool = True
    pregs: int = 24
    slack: int = 3
    loader: bool = False
    extra: tuple = ()


def plans(problem: Attention, traits: Traits) -> Iterator[Plan]:
    """The Hopper plans for the problem, the fastest first; none where the kernel does not suit."""
    if traits.hopper and _suits(problem):
        problem = _fold_groups(problem)
        for config in _configs(problem, traits):
            yield plan(problem, traits, config)


def _suits(problem: Attention) -> bool:
    size = ITEM_BYTES[problem.dtype]
    return (
        problem.mask is None
        and max(problem.depth, problem.value_depth) * size <= 512
        and problem.value_depth % 4 == 0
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
    """Treat the query heads that share a key head as one long head, so that they share its tiles."""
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


def _configs(problem: Attention, traits: Traits) -> Iterator[Config]:
    depth = next(x for x in (32, 64, 128, 256) if x >= max(problem.depth, problem.value_depth))
    if problem.dtype != "float32":
        yield Config(
            depth, 128 if depth < 256 else 64, 2, overlap=True, turns=True, qregs=depth < 256
        )
    else:
        keys = 128 if depth < 128 else 64
        here = Config(depth, keys, 2, qregs=depth < 128, pregs=104)
        before = here._replace(presplit=True, pregs=24)
        yield from (before, here) if problem.queries >= 2048 else (here, before)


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


def _parts(problem: Attention, traits: Traits, config: Config, items: int) -> int:
    """Into how many parts to cut the keys, where the queries alone would leave the GPU idle."""
    seen = min(problem.keys, problem.queries + problem.highest - problem.lowest)
    return max(min(traits.multiprocessors // items, seen // 512), 1)


def plan(problem: Attention, traits: Traits, config: Config) -> Plan:
    """The optional pre-pass, the kernel, the merge if keys were cut into parts, and the repair."""
    heads = problem.batch * problem.heads
    blocks = ceil_div(problem.queries, config.consumers * _SLAB)
    parts = _parts(problem, traits, config, heads * blocks)
    items = heads * blocks * parts
    run = 2 if problem.banded and items > traits.multiprocessors else 1
    slabs = heads * ceil_div(problem.queries, _SLAB)

    row_bytes = max(config.depth * ITEM_BYTES[problem.dtype], _PANEL_BYTES)
    tile_bytes = config.keys * row_bytes
    query_bytes = 0 if config.qregs else config.consumers * _SLAB * row_bytes
    stages = (_RING_BYTES - query_bytes) // tile_bytes
    q, k, v = (tensor_map(problem, name, config.keys) for name in "qkv")
    lse = Pointer("lse" if problem.with_lse else None)

    launches, scratch = [], {"redo": 4 * slabs}
    split_keys = (Pointer(None), Pointer(None))
    if config.presplit:
        head_tiles = ceil_div(problem.keys, config.keys)
        tiles = 2 * problem.batch * problem.kv_heads * head_tiles
        scratch |= {"split_tiles": tiles * tile_bytes, "split_notes": tiles * _NOTE_BYTES}
        split_keys = (Pointer("split_tiles"), Pointer("split_notes"))
        launches.append(
            Launch(
                Kernel.of(
                    "attention/split_keys.cu", "split_keys", DEPTH=config.depth, KEYS=config.keys
                ),
                grid=(tiles,),
                threads=128,
                arguments=(k, v, *split_keys, np.int32(problem.kv_heads), np.int32(head_tiles)),
                shared_bytes=tile_bytes + 1024,
            )
        )

    log2e = math.log2(math.e)
    shape = (
        np.int32(heads),
        *map(divisor, (problem.heads, problem.heads // problem.kv_heads)),
        (divisor(blocks), np.int32(run)),
        *map(np.int32, (problem.queries, problem.keys, problem.value_depth)),
        *map(np.int32, (problem.lowest, problem.highest)),
        divisor(parts),
        np.float32(problem.scale / problem.softcap if problem.softcap else problem.scale * log2e),
        np.float32((problem.softcap or 0) * log2e),
    )
    whole = (Pointer("o"), lse, Pointer(None), Pointer("redo"))
    partial = (Pointer("part_o"), Pointer(None), Pointer("part_rows"), Pointer("part_redo"))
    launches.append(
        Launch(
            Kernel.of(
                "attention/forward_hopper.cu",
                "attention_forward_hopper",
                ELEMENT=C_TYPES[problem.dtype],
                DEPTH=config.depth,
                KEYS=config.keys,
                CONSUMERS=config.consumers,
                STAGES=stages,
                PRESPLIT=config.presplit,
                OVERLAP=config.overlap,
                TURNS=config.turns,
                QREGS=config.qregs,
                PREGS=config.pregs,
                SLACK=config.slack,
                LOADERWG=config.loader,
                SOFTCAP=problem.softcap is not None,
                PARTIAL=parts > 1,
                **dict(config.extra),
            ),
            grid=(min(ceil_div(items, run), traits.multiprocessors),),
            threads=128 * (1 + config.loader + config.consumers),
            arguments=(q, k, v, *split_keys, shape, partial if parts > 1 else whole),
            shared_bytes=stages * tile_bytes + query_bytes + _BOOKKEEPING_BYTES,
            dependent=config.presplit,
        )
    )

    if parts > 1:
        rows = heads * problem.queries
        scratch |= {
            "part_o": 4 * parts * rows * problem.value_depth,
            "part_rows": 8 * parts * rows,
            "part_redo": 4 * parts * slabs,
        }
        launches.append(
            Launch(
                Kernel.of(
                    "attention/merge_parts.cu", "merge_parts", ELEMENT=C_TYPES[problem.dtype]
                ),
                grid=(ceil_div(rows * problem.value_depth // 4, _MERGE_THREADS),),
                threads=_MERGE_THREADS,
                arguments=(
                    *map(Pointer, ("part_o", "part_rows", "part_redo", "o")),
                    lse,
                    Pointer("redo"),
                    *map(np.int32, (parts, rows, problem.value_depth, slabs)),
                ),
                dependent=True,
            )
        )

    launches.append(attention_portable.repair(problem, traits))
    variant = f"{config.consumers * _SLAB}x{config.keys}" + ", presplit" * config.presplit
    return Plan("hopper", variant, tuple(launches), scratch, fallback="redo")
