"""Attention's gradients on Hopper's tensor cores: which problems they take, and their launches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudaops_cli.gpu.plan import (
    C_TYPES,
    Argument,
    Kernel,
    Launch,
    Plan,
    Pointer,
    TensorMap,
    Traits,
    ceil_div,
)
from cudaops_cli.kernels import attention_backward_portable, attention_hopper
from cudaops_cli.kernels.divisor import divisor
from cudaops_cli.ops.problems import ITEM_BYTES, Attention

_DEPTHS = (32, 64, 128)
_SLAB = 64  # The own rows of one consumer warpgroup.
_ITEM = 128  # Those of a block.
_PANEL_BYTES = 128
_NOTE_BYTES = 16
_TERM_BYTES = 12  # For each query.
_BARRIER_BYTES = 512


class Config(NamedTuple):
    """The choices that cuda_src/attention/backward_hopper.cu leaves to the plan."""

    step: int
    stages: int
    own_stages: int
    held: int
    extra: tuple = ()


# By the size of an element and the padded depth: for the kernel by query, and the one by key.
_CONFIGS = {
    (2, 32): (Config(128, 4, 2, 0), Config(128, 4, 2, 0)),
    (2, 64): (Config(128, 4, 2, 0), Config(128, 4, 2, 0)),
    (2, 128): (Config(64, 3, 2, 0), Config(64, 3, 2, 0)),
    (4, 32): (Config(64, 6, 2, 4), Config(64, 6, 2, 4)),
    (4, 64): (Config(64, 3, 2, 4), Config(64, 3, 2, 0)),
    (4, 128): (Config(32, 3, 1, 0), Config(32, 3, 1, 0)),
}


class _Side(NamedTuple):
    """The queries or the keys. Its tensors are named as in backward_layout.cuh."""

    scored: str
    weighted: str
    batch: int
    heads: int
    rows: int

    @property
    def items(self) -> int:
        """In a head."""
        return ceil_div(self.rows, _ITEM)

    @property
    def head_slabs(self) -> int:
        return self.items * _ITEM // _SLAB

    @property
    def slabs(self) -> int:
        return self.batch * self.heads * self.head_slabs

    @property
    def notes(self) -> str:
        return f"{self.scored}_notes"


def plans(problem: Attention, traits: Traits) -> Iterator[Plan]:
    """The Hopper plan, given o and lse; none where the kernels do not suit the problem."""
    if traits.hopper and _suits(problem):
        if problem.dtype != "float32":
            from cudaops_cli.kernels import attention_backward_relay

            yield attention_backward_relay.plan(problem, traits)
            return
        yield plan(problem, traits, *_CONFIGS[ITEM_BYTES[problem.dtype], _depth(problem)])


def _suits(problem: Attention) -> bool:
    size = ITEM_BYTES[problem.dtype]
    depths = (problem.depth, problem.value_depth)
    return (
        problem.mask is None
        and all(depth <= _DEPTHS[-1] and depth * size % 16 == 0 for depth in depths)
        # The kernels multiply the scale by powers of two.
        and 2.0**-40 < abs(problem.scale) / (problem.softcap or 1) < 2.0**40
        and problem.queries + problem.keys < 2**30
        and sum(side.slabs for side in _sides(problem)) < 2**30
        and all(
            0 < stride < 2**40 and stride % 16 == 0
            for name in "qkv"
            for stride in _map(problem, name).strides
        )
    )


def _depth(problem: Attention) -> int:
    return next(x for x in _DEPTHS if x >= max(problem.depth, problem.value_depth))


def _sides(problem: Attention) -> tuple[_Side, _Side]:
    return (
        _Side("q", "do", problem.batch, problem.heads, problem.queries),
        _Side("k", "v", problem.batch, problem.kv_heads, problem.keys),
    )


def _map(problem: Attention, name: str, rows: int = _SLAB) -> TensorMap:
    """An input or an output, in boxes of `rows` rows and one panel."""
    if name in ("q", "k", "v"):
        return attention_hopper.tensor_map(problem, name, rows)
    side = _sides(problem)[name in ("dk", "dv")]
    depth = problem.depth if name in ("dq", "dk") else problem.value_depth
    return _dense_map(name, ITEM_BYTES[problem.dtype], side, depth, rows)


def _operand_map(problem: Attention, name: str, rows: int = _SLAB) -> TensorMap:
    """q, do, k or v as the tensor cores read it: in float32, the pieces that the pre-pass wrote."""
    if problem.dtype != "float32":
        return _map(problem, name, rows)
    side = _sides(problem)[name in ("k", "v")]
    return _dense_map(f"split_{name}", 4, side, _depth(problem), rows)


def _dense_map(name: str, size: int, side: _Side, depth: int, rows: int) -> TensorMap:
    sizes = (depth, side.rows, side.heads, side.batch)
    strides = tuple(size * math.prod(sizes[:axis]) for axis in (1, 2, 3))
    return TensorMap(Pointer(name), size, sizes, strides, (_PANEL_BYTES // size, rows, 1, 1))


def plan(problem: Attention, traits: Traits, by_query: Config, by_key: Config) -> Plan:
    """The two kernels; in float32, between the pre-pass and the repair."""
    queries, keys = _sides(problem)
    launches = (
        _gradients(problem, traits, by_query, by_key=False),
        _gradients(problem, traits, by_key, by_key=True),
    )
    scratch = {"terms": queries.slabs * _SLAB * _TERM_BYTES}
    if problem.dtype != "float32":
        return Plan("hopper", "two passes", launches, scratch)

    scratch["redo_heads"] = keys.batch * keys.heads * 4
    for side in (queries, keys):
        split_bytes = side.batch * side.heads * side.rows * _depth(problem) * 4
        scratch |= {f"split_{name}": split_bytes for name in (side.scored, side.weighted)}
        scratch[side.notes] = side.slabs * _NOTE_BYTES
    scratch["step_notes"] = queries.slabs * _NOTE_BYTES
    scratch |= attention_backward_portable.scratch(problem)
    repair = attention_backward_portable.repair(problem, traits, "redo_heads")
    return Plan(
        "hopper",
        "two passes",
        (_split(problem), *launches, *repair),
        scratch,
        fallback="redo_heads",
    )


def _split(problem: Attention) -> Launch:
    def describe(side: _Side) -> Argument:
        names = (side.scored, side.weighted)
        return (
            *(_map(problem, name) for name in names),
            *(_operand_map(problem, name) for name in names),
            Pointer(side.notes),
            divisor(side.heads),
            divisor(side.head_slabs),
        )

    queries, keys = _sides(problem)
    return Launch(
        Kernel.of("attention/backward_split.cu", "attention_backward_split", DEPTH=_depth(problem)),
        grid=(queries.slabs + keys.slabs,),
        threads=128,
        arguments=(
            describe(queries),
            describe(keys),
            _map(problem, "o"),
            Pointer("terms"),
            Pointer("redo_heads"),
            np.int32(queries.slabs),
        ),
        shared_bytes=3 * _SLAB * _depth(problem) * 4 + 1024,
        dependent=True,
    )


def _gradients(problem: Attention, traits: Traits, config: Config, *, by_key: bool) -> Launch:
    own, streamed = _sides(problem)[:: -1 if by_key else 1]
    band = (-problem.highest, -problem.lowest) if by_key else (problem.lowest, problem.highest)
    items = own.batch * own.heads * own.items
    run = 2 if problem.banded and items > traits.multiprocessors else 1
    log2e = math.log2(math.e)
    maps = (
        *(_operand_map(problem, name) for name in (own.scored, own.weighted)),
        *(
            _operand_map(problem, name, config.step)
            for name in (streamed.scored, streamed.weighted)
        ),
        _map(problem, f"d{own.scored}"),
        _map(problem, "dv") if by_key else _map(problem, "o", config.step),
    )
    shape = (
        (divisor(own.items), np.int32(run)),
        np.int32(own.batch * own.heads),
        *map(divisor, (own.heads, problem.heads // problem.kv_heads)),
        *map(np.int32, (own.rows, streamed.rows, streamed.head_slabs, *band)),
        np.float32(problem.scale / problem.softcap if problem.softcap else problem.scale * log2e),
        np.float32((problem.softcap or 0) * log2e),
        np.float32(problem.scale),
    )
    of_split = (
        (own.notes, "k_notes", "step_notes", "redo_heads")
        if problem.dtype == "float32"
        else (None,) * 4
    )
    row_bytes = max(_depth(problem) * ITEM_BYTES[problem.dtype], _PANEL_BYTES)
    tile_rows = config.stages * config.step + config.own_stages * _ITEM
    return Launch(
        Kernel.of(
            "attention/backward_hopper.cu",
            "attention_backward_hopper",
            ELEMENT=C_TYPES[problem.dtype],
            DEPTH=_depth(problem),
            SOFTCAP=problem.softcap is not None,
            BY_KEY=by_key,
            STEP=config.step,
            STAGES=config.stages,
            OWN_STAGES=config.own_stages,
            HELD=config.held,
            **dict(config.extra),
        ),
        grid=(min(ceil_div(items, run), traits.multiprocessors),),
        threads=3 * 128,
        arguments=(maps, shape, tuple(map(Pointer, ("lse", "terms", *of_split)))),
        shared_bytes=2 * tile_rows * row_bytes
        + by_key * config.stages * config.step * _TERM_BYTES
        + _BARRIER_BYTES,
        dependent=True,
    )
