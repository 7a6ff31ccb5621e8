"""Attention on Hopper's tensor cores: which kernel takes a problem, and its launch."""

from collections.abc import Iterator

from cudaops_cli.kernels.attention import forward_steps, params
from cudaops_cli.kernels.attention.forward_steps import Tiling
from cudaops_cli.kernels.attention.hopper.forward_configs import Config, configs
from cudaops_cli.kernels.attention.hopper.forward_schedule import LastWave, Schedule
from cudaops_cli.kernels.attention.hopper.tensors import can_map, scratch_map, tensor_map
from cudaops_cli.kernels.attention.params import SLAB, Dims
from cudaops_cli.ops.problems import Attention
from cudaops_cli.plan import Kernel, Launch, Plan, Struct, Traits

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
    schedules = [Schedule.of(problem, config, traits) for config in configs(problem)]
    for schedule in sorted(schedules, key=lambda x: x.time):
        yield plan(schedule, traits)


def plan(schedule: Schedule, traits: Traits) -> Plan:
    """The persistent kernel."""
    config, tiling = schedule.config, schedule.tiling
    key_bytes, own_bytes = _tile_bytes(tiling)
    stages = (_TILE_BYTES - own_bytes) // key_bytes
    splits_here = tiling.problem.dtype == "float32" and not config.presplit
    macros = {**_macros(tiling, config, stages), "AHEAD_LOADS": schedule.ahead_loads}
    kernel = Kernel.of("attention/hopper/forward.cu", "attention_forward_hopper", **macros)
    fields: Struct = {
        "common": _params(tiling, config.keys, schedule.last_wave, schedule.run),
        "split_job": tiling.split_job(),
    }
    threads = 128 * (config.consumers + 1 + splits_here)
    shared_bytes = stages * key_bytes + own_bytes + _BOOKKEEPING_BYTES
    launch = Launch(kernel, (schedule.blocks,), threads, fields, shared_bytes)
    variant = f"{tiling.rows}x{config.keys}" + ", presplit" * config.presplit
    return tiling.plan("hopper", variant, launch, traits)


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
    rows = config.consumers * SLAB
    tiling = Tiling.cut(problem, rows, config.keys, False, traits.multiprocessors)
    key_bytes, own_bytes = _tile_bytes(tiling)
    macros = _macros(tiling, config, stages=2)
    last_wave = LastWave.of(tiling, traits.multiprocessors)
    launch = Launch(
        Kernel.of("attention/hopper/forward_short.cu", "attention_forward_short", **macros),
        grid=(tiling.work_tiles + last_wave.tiles * (last_wave.blocks - 1),),
        threads=128 * config.consumers,
        params={
            "common": _params(tiling, SLAB, last_wave),
            "resident": 4 // config.consumers * traits.multiprocessors,
        },
        shared_bytes=2 * key_bytes + own_bytes + 2048,
    )
    return tiling.plan("hopper", f"{rows}x{config.keys}, short", launch, traits)


def _tile_bytes(tiling: Tiling) -> tuple[int, int]:
    """The bytes of one stage, and of all the consumers' own tiles."""
    row_bytes, _ = tiling.dims.row_bytes
    return tiling.keys * row_bytes, tiling.rows * row_bytes


def _macros(tiling: Tiling, config: Config, stages: int) -> dict[str, int | str]:
    return {
        **params.macros(tiling.problem, tiling.dims),
        "KEYS": config.keys,
        "STAGES": stages,
        "CONSUMERS": config.consumers,
        "QUERY_IN_REGISTERS": config.query_in_registers,
        "PRESPLIT": config.presplit,
    }


def _params(tiling: Tiling, query_rows: int, last_wave: LastWave, run: int = 1) -> Struct:
    """A `struct Params`."""
    problem, operands = tiling.problem, params.operands(tiling.problem)
    maps = {"q": tensor_map(problem, operands["q"], query_rows)}
    for name in "kv":
        if tiling.presplit:
            maps[name] = scratch_map(problem, tiling.dims, operands[name], tiling.keys)
        else:
            maps[name] = tensor_map(problem, operands[name], tiling.keys)
    maps["o"] = tensor_map(problem, operands["o"], _WARP_ROWS)
    return {**maps, **tiling.fields(run), "last_wave": last_wave.fields(tiling)}
