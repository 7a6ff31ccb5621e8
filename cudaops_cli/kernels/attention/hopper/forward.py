"""Attention on Hopper's tensor cores: with which tiles, and in which launch."""

from collections.abc import Iterator
from typing import NamedTuple

from cudaops_cli.kernels.attention import forward_steps, params
from cudaops_cli.kernels.attention.forward_steps import Tiling
from cudaops_cli.kernels.attention.hopper.tensors import can_map, scratch_map, tensor_map
from cudaops_cli.kernels.attention.params import SLAB, Dims
from cudaops_cli.ops.problems import Attention
from cudaops_cli.plan import Kernel, Launch, Plan, Struct, Traits, ceil_div


class Config(NamedTuple):
    """The choices that forward.cu leaves to the plan, and their cost."""

    keys: int
    consumers: int
    query_in_registers: bool
    presplit: bool
    tile_time: float = 0  # Microseconds that a block takes for a tile of keys, fitted on an H200.
    work_time: float = 0  # Microseconds to begin and end a work tile.


# By the size of an element and the stored channels of K.
_CONFIGS = {
    (4, 32): (
        Config(128, 2, True, False, 1.75, 1.3),
        Config(128, 3, False, False, 2.41, 0.9),
        Config(128, 3, True, True, 2.07, 0.8),
        Config(64, 4, False, False, 1.65, 1.95),
        Config(128, 4, False, True, 2.63, 2.3),
    ),
    (4, 64): (
        Config(128, 2, True, False, 3.0, 1.5),
        Config(128, 2, True, True, 2.3, 1.3),
        Config(128, 3, False, True, 3.15, 2.0),
        Config(64, 3, False, False, 2.25, 2.0),
    ),
    (4, 128): (Config(64, 2, False, False, 3.2, 3.0), Config(64, 2, True, True, 2.05, 2.6)),
    (4, 192): (Config(32, 2, False, True),),
    (4, 256): (Config(32, 2, False, True),),
    (2, 32): (Config(128, 3, False, False, 1.17, 1.4),),
    (2, 64): (
        Config(128, 2, True, False, 1.07, 1.5),
        Config(128, 3, False, False, 1.37, 2.2),
        Config(64, 4, False, False, 0.92, 2.5),
    ),
    (2, 128): (Config(128, 2, True, False, 1.45, 2.0),),
    (2, 192): (Config(128, 2, False, False),),
    (2, 256): (Config(64, 2, False, False, 1.33, 3.0),),
}
# A mask, lengths or dropout need registers of their own, and a tile of a bias needs many.
_ROOMY_CONFIGS = {
    (4, 32): (Config(128, 2, True, False, 1.75, 1.3), Config(128, 2, True, True, 1.5, 1.2)),
    (4, 64): (Config(64, 2, True, False, 1.6, 1.5), Config(128, 2, True, True, 2.3, 1.3)),
    (4, 128): (Config(64, 2, False, True, 2.3, 2.6), Config(32, 2, False, False, 1.8, 3.0)),
    (2, 32): (Config(128, 2, True, False),),
    (2, 64): (Config(128, 2, True, False),),
    (2, 128): (Config(128, 2, False, False),),
    (2, 192): (Config(64, 2, False, False),),
}

# What the pre-pass costs: microseconds to start, and bytes of K and V in a microsecond.
_PRESPLIT_START = 2.0
_PRESPLIT_RATE = 1.9e6
_TILE_BYTES = 224 * 1024  # All of a block's tiles.
_BOOKKEEPING_BYTES = 3072
_WARP_ROWS = 16
_MOST_SHORT_QUERIES = {2: SLAB, 4: 8 * SLAB}  # By the size of an element. Then the ring wins.
_LEAST_SHORT_QUERIES = 16  # Decoding keeps to the kernel that its longer steps will need.


def plans(problem: Attention, traits: Traits) -> Iterator[Plan]:
    """The Hopper plans for the problem, the fastest first; none where the kernels do not suit."""
    if not (forward_steps.suits(problem) and can_map(problem)):
        return
    problem = forward_steps.fold_groups(problem)
    if short := _short_config(problem):
        yield _short_plan(problem, short, traits)
    for config in sorted(_configs(problem), key=lambda x: _time(problem, x, traits)):
        yield plan(problem, config, traits)


def plan(problem: Attention, config: Config, traits: Traits) -> Plan:
    """The persistent kernel with these tiles."""
    tiling = _cut(problem, config, traits)
    key_bytes, own_bytes = _tile_bytes(tiling)
    stages = (_TILE_BYTES - own_bytes) // key_bytes
    uneven = problem.banded or problem.mask is not None
    run = 2 if uneven and tiling.work_tiles > traits.multiprocessors else 1
    runs = ceil_div(tiling.work_tiles, run)
    splits_here = problem.dtype == "float32" and not config.presplit
    launch = Launch(
        _kernel(tiling, config, "forward", stages),
        # The fewest blocks that end as soon as more would: each gets its first tiles sooner.
        grid=(ceil_div(runs, ceil_div(runs, traits.multiprocessors)),),
        threads=128 * (config.consumers + 1 + splits_here),
        params={**_maps(tiling, config.keys), **tiling.fields(run), "resident": 0},
        shared_bytes=stages * key_bytes + own_bytes + _BOOKKEEPING_BYTES,
    )
    variant = f"{tiling.rows}x{config.keys}" + ", presplit" * config.presplit
    return tiling.plan("hopper", variant, launch, traits)


def _configs(problem: Attention) -> tuple[Config, ...]:
    stored = Dims.of(problem).stored
    key = stored.item_bytes, stored.head
    if not (problem.mask or problem.ragged or problem.dropout):
        return _CONFIGS[key]
    configs = _ROOMY_CONFIGS.get(key, _CONFIGS[key])
    wide_bias = params.bias_type(problem) == "float32" and problem.dtype != "float32"
    if wide_bias or (problem.mask and problem.ragged and problem.dropout):
        return tuple(map(_narrowed, configs))
    return configs


def _narrowed(config: Config) -> Config:
    """The config with at most 64 keys in a tile, where 128 would spill registers."""
    keys = min(config.keys, 64)
    return config._replace(keys=keys, tile_time=config.tile_time * keys / config.keys)


def _cut(problem: Attention, config: Config, traits: Traits) -> Tiling:
    rows = config.consumers * SLAB
    return Tiling.cut(problem, rows, config.keys, config.presplit, traits.multiprocessors)


def _time(problem: Attention, config: Config, traits: Traits) -> float:
    """An estimate in microseconds, good enough to rank the configs."""
    tiling = _cut(problem, config, traits)
    rows = min(tiling.rows, problem.queries)
    middle = (problem.queries - rows) // 2  # The first query of a typical work tile.
    seen = min(middle + rows + problem.window_right, problem.keys) - max(
        middle - problem.window_left, 0
    )
    tiles = ceil_div(max(seen, 0), config.keys * tiling.parts)
    waves = ceil_div(tiling.work_tiles, traits.multiprocessors)
    split_bytes = problem.batch * problem.kv_heads * problem.keys * sum(tiling.dims.row_bytes)
    presplit = _PRESPLIT_START + split_bytes / _PRESPLIT_RATE if config.presplit else 0
    return waves * (config.work_time + tiles * config.tile_time) + presplit


def _short_config(problem: Attention) -> Config | None:
    """The tiles of forward_short.cu, if several of its blocks would fit a multiprocessor."""
    stored = Dims.of(problem).stored
    most_queries = _MOST_SHORT_QUERIES[stored.item_bytes]
    if not _LEAST_SHORT_QUERIES <= problem.queries <= most_queries or stored.head > 64:
        return None
    if problem.keys > (SLAB if params.bias_type(problem) else 2 * SLAB):
        return None
    return Config(
        SLAB if problem.keys <= SLAB else 2 * SLAB, 1 if problem.queries <= SLAB else 2, True, False
    )


def _short_plan(problem: Attention, config: Config, traits: Traits) -> Plan:
    tiling = _cut(problem, config, traits)
    key_bytes, own_bytes = _tile_bytes(tiling)
    resident = 4 // config.consumers * traits.multiprocessors
    launch = Launch(
        _kernel(tiling, config, "forward_short", stages=2),
        grid=(tiling.work_tiles,),
        threads=128 * config.consumers,
        params={**_maps(tiling, SLAB), **tiling.fields(), "resident": resident},
        shared_bytes=2 * key_bytes + own_bytes + 2048,
    )
    return tiling.plan("hopper", f"{tiling.rows}x{config.keys}, short", launch, traits)


def _tile_bytes(tiling: Tiling) -> tuple[int, int]:
    """The bytes of one stage, and of all the consumers' own tiles."""
    row_bytes, _ = tiling.dims.row_bytes
    return tiling.keys * row_bytes, tiling.rows * row_bytes


def _kernel(tiling: Tiling, config: Config, stem: str, stages: int) -> Kernel:
    return Kernel.of(
        f"attention/hopper/{stem}.cu",
        "attention_forward_hopper" if stem == "forward" else f"attention_{stem}",
        **params.macros(tiling.problem, tiling.dims),
        KEYS=config.keys,
        STAGES=stages,
        CONSUMERS=config.consumers,
        QUERY_IN_REGISTERS=config.query_in_registers,
        PRESPLIT=config.presplit,
    )


def _maps(tiling: Tiling, query_rows: int) -> Struct:
    problem, operands = tiling.problem, params.operands(tiling.problem)
    maps = {"q": tensor_map(problem, operands["q"], query_rows)}
    for name in "kv":
        if tiling.presplit:
            maps[name] = scratch_map(problem, tiling.dims, operands[name], tiling.keys)
        else:
            maps[name] = tensor_map(problem, operands[name], tiling.keys)
    return {**maps, "o": tensor_map(problem, operands["o"], _WARP_ROWS)}
