"""Plans for softmax: who holds a row, by its width.

A row of the last axis is held by some lanes of a warp, by a block, or by a cluster, and is read
once. Wider rows, and long columns of another axis, are cut into slices and read twice.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from cudaops_cli.gpu.plan import (
    C_TYPES,
    Argument,
    Kernel,
    Launch,
    Plan,
    Pointer,
    Traits,
    ceil_div,
    round_up,
)
from cudaops_cli.kernels.vectors import vector_items
from cudaops_cli.ops.problems import ITEM_BYTES, Softmax

Team = Literal["kLanes", "kBlock", "kCluster"]
Stage = Literal["kWhole", "kSummarize", "kNormalize"]
_Launcher = Callable[[Stage, Pointer], Launch]

_NULL = Pointer(None)
_WARP = 32
_THREADS = 256
_SUMMARY_BYTES = 8
_CLUSTER_WARPS = 256  # Meeting::kMostWarps.
_LINE_BYTES = 128
# The registers of a thread that holds this many elements, and the largest block of such threads.
_REGISTERS = {8: 32, 16: 40, 32: 56, 64: 80}
_MOST_THREADS = {8: 1024, 16: 1024, 32: 1024, 64: 768}
# From this width on, rows that do not start on a vector are still read in vectors.
RAGGED_WIDTH = 128


def plans(problem: Softmax, traits: Traits) -> Iterator[Plan]:
    """Every way to hold a row, the best for its width first."""
    if problem.inner > 1:
        yield from (
            _columns(problem, items) for items in ((8, 32) if problem.width <= 64 else (32, 8))
        )
        return
    if problem.width <= 1024:
        yield _lanes(problem, 16 if problem.width <= 512 else 32, 128)
    elif problem.width <= 16384:
        yield _block(problem, 32)
    elif problem.width <= 262144 and traits.capability >= (9, 0):
        yield _cluster(problem, 64, _power_of_two(ceil_div(problem.width, 16384)))
    yield _sliced_rows(problem)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _scale(problem: Softmax) -> Argument:
    """The kernels' Scale."""
    limits = np.finfo(np.float32)
    rate = 2 * abs(problem.scale) * math.log2(math.e)
    rate = min(max(rate, float(limits.tiny)), float(limits.max))
    return np.float32(np.sign(problem.scale) / 2), np.float32(rate)


def _vector(problem: Softmax) -> int:
    """How many elements an access to a row moves."""
    widest = vector_items(problem.dtype)
    return widest if problem.width % widest == 0 or problem.width >= RAGGED_WIDTH else 1


def _rows(
    problem: Softmax,
    team: Team,
    items: int,
    threads: int,
    *,
    lanes: int = _WARP,
    slices: int = 1,
    stage: Stage = "kWhole",
    summaries: Pointer = _NULL,
) -> Launch:
    vector = _vector(problem)
    kernel = Kernel.of(
        "rowwise/softmax_rows.cu",
        "softmax_rows",
        ELEMENT=C_TYPES[problem.dtype],
        TEAM=team,
        STAGE=stage,
        ITEMS=items,
        VECTOR=vector,
        RAGGED=problem.width % vector != 0,
        REGISTERS=_REGISTERS[items],
    )
    # Where there are threads enough for the longer head, warps read and write whole cache lines.
    line = _LINE_BYTES // ITEM_BYTES[problem.dtype]
    roomy = team != "kLanes" and min(threads * slices, problem.width) >= line + vector
    alignment = line if roomy else vector
    shape: Argument = (
        np.int64(problem.outer),
        *map(np.int32, (problem.width, lanes, slices, alignment)),
    )
    blocks = (
        ceil_div(problem.outer * lanes, threads) if team == "kLanes" else problem.outer * slices
    )
    return Launch(
        kernel,
        (blocks,),
        threads,
        (Pointer("x"), Pointer("y"), summaries, shape, _scale(problem)),
        shared_bytes=0 if team == "kLanes" else _SUMMARY_BYTES * (1 + _CLUSTER_WARPS),
        cluster=slices if team == "kCluster" else 1,
    )


def _lanes(problem: Softmax, items: int, threads: int) -> Plan:
    vector = _vector(problem)
    ends = 2 * vector if problem.width % vector else 1
    lanes = _power_of_two(max(ceil_div(problem.width, items), ends))
    launch = _rows(problem, "kLanes", items, threads, lanes=lanes)
    return Plan("portable", f"{lanes} lanes x {items}, {threads} threads", (launch,))


def _block(problem: Softmax, items: int) -> Plan:
    threads = round_up(ceil_div(problem.width, items), _WARP)
    launch = _rows(problem, "kBlock", items, threads)
    return Plan("portable", f"block of {threads} x {items}", (launch,))


def _cluster(problem: Softmax, items: int, blocks: int) -> Plan:
    threads = round_up(ceil_div(problem.width, items * blocks), _WARP)
    launch = _rows(problem, "kCluster", items, threads, slices=blocks)
    return Plan("hopper", f"cluster of {blocks} x {threads} x {items}", (launch,))


def _sliced_rows(problem: Softmax) -> Plan:
    items = 32
    slices = ceil_div(problem.width, _THREADS * items)

    def launcher(stage: Stage, summaries: Pointer) -> Launch:
        return _rows(
            problem, "kBlock", items, _THREADS, slices=slices, stage=stage, summaries=summaries
        )

    return _in_slices(problem, f"{slices} slices of {_THREADS} x {items}", slices, launcher)


def _columns(problem: Softmax, items: int) -> Plan:
    columns = problem.outer * problem.inner
    # As many threads along the width as it needs, but not at the cost of coalescing.
    adjacent = _power_of_two(min(problem.inner, _WARP))
    parts = min(_power_of_two(ceil_div(problem.width, items)), _THREADS // adjacent)
    block_columns = _THREADS // parts
    slices = ceil_div(problem.width, parts * items)
    sizes = problem.width, block_columns, slices
    shape: Argument = np.int64(columns), np.int64(problem.inner), *map(np.int32, sizes)

    def launcher(stage: Stage, summaries: Pointer) -> Launch:
        kernel = Kernel.of(
            "rowwise/softmax_columns.cu",
            "softmax_columns",
            ELEMENT=C_TYPES[problem.dtype],
            STAGE=stage,
            ITEMS=items,
        )
        blocks = ceil_div(columns, block_columns) * slices
        arguments = Pointer("x"), Pointer("y"), summaries, shape, _scale(problem)
        return Launch(kernel, (blocks,), _THREADS, arguments, _SUMMARY_BYTES * _THREADS)

    variant = f"columns of {parts} x {items}"
    if slices == 1:
        return Plan("portable", variant, (launcher("kWhole", _NULL),))
    return _in_slices(problem, f"{variant}, {slices} slices", slices, launcher)


def _in_slices(problem: Softmax, variant: str, slices: int, launcher: _Launcher) -> Plan:
    """Summarize each slice, merge the summaries of each row, and normalize."""
    rows = problem.outer * problem.inner
    of_slices, of_rows = Pointer("slice_summaries"), Pointer("row_summaries")
    merge = Launch(
        Kernel.of("rowwise/softmax_merge.cu", "softmax_merge"),
        (ceil_div(rows * _WARP, _THREADS),),
        _THREADS,
        (of_slices, of_rows, np.int64(rows), np.int32(slices), _scale(problem)),
        dependent=True,
    )
    normalize = replace(launcher("kNormalize", of_rows), dependent=True)
    scratch = {
        "slice_summaries": _SUMMARY_BYTES * rows * slices,
        "row_summaries": _SUMMARY_BYTES * rows,
    }
    return Plan("portable", variant, (launcher("kSummarize", of_slices), merge, normalize), scratch)
