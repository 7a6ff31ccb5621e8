"""Attention's gradients in two passes: the launches of hopper/backward_two_pass."""

from collections.abc import Iterator
from typing import NamedTuple

from cudaops_cli.kernels.attention import params
from cudaops_cli.kernels.attention.backward_steps import TERM_BYTES, Backward
from cudaops_cli.kernels.attention.hopper.balance import even_blocks, mean_load
from cudaops_cli.kernels.attention.hopper.tensors import scratch_map, tensor_map
from cudaops_cli.kernels.attention.params import SLAB, Dims, Side
from cudaops_cli.ops.problems import Attention, AttentionBackward
from cudaops_cli.plan import Kernel, Launch, Plan, Struct, TensorMap, Traits, ceil_div, round_up


class Config(NamedTuple):
    """The choices that kernel.cuh leaves to the plan."""

    step: int
    stages: int
    own_stages: int
    held: int = 0
    slices: int = 1
    consumers: int = 2
    # These two are fitted on an H200: a slab's time beside that of two consumers, and the streamed
    # rows that take as long as it does to begin and end a work tile.
    slab_time: float = 1
    work_rows: int = 110

    @property
    def rows(self) -> int:
        """The own rows of a work tile."""
        return self.consumers * SLAB // self.slices


Pair = tuple[Config, Config]  # The pass by query, and that by key.

# By the size of an element and the stored channels of K and V.
_CONFIGS = {
    (2, 32, 32): (Config(128, 4, 2), Config(128, 4, 2)),
    (2, 64, 64): (Config(128, 4, 2), Config(128, 4, 2)),
    (2, 128, 128): (Config(64, 3, 2), Config(64, 3, 2)),
    (2, 192, 128): (Config(64, 3, 1), Config(32, 6, 1)),
    (2, 192, 192): (Config(32, 5, 1), Config(64, 2, 1, slices=2)),
    (2, 256, 256): (Config(32, 3, 1), Config(32, 4, 1, slices=2)),
    (4, 32, 32): (Config(64, 6, 2, held=2), Config(64, 6, 2, held=2)),
    (4, 64, 64): (Config(64, 3, 2, held=1), Config(64, 3, 2, held=1)),
    (4, 128, 128): (Config(32, 3, 1), Config(32, 3, 1)),
    (4, 192, 128): (Config(32, 2, 1, slices=2),) * 2,
    (4, 192, 192): (Config(32, 2, 1, slices=2),) * 2,
    (4, 256, 256): (Config(16, 2, 1, slices=2),) * 2,
}
# A mask, lengths or dropout need registers of their own, which float32 cannot spare.
_ROOMY_CONFIGS = _CONFIGS | {
    (4, 32, 32): (Config(64, 6, 2, held=1), Config(64, 6, 2, held=1)),
    (4, 64, 64): (Config(64, 3, 2), Config(64, 3, 2)),
}
# A tile of a bias needs many.
_BIASED_CONFIGS = _ROOMY_CONFIGS | {
    (2, 32, 32): (Config(64, 6, 2), Config(64, 6, 2)),
    (2, 64, 64): (Config(64, 6, 2), Config(64, 6, 2)),
    (2, 128, 128): (Config(64, 3, 2), Config(32, 6, 2)),
    (2, 192, 128): (Config(32, 6, 1), Config(32, 6, 1, slices=2)),
    (2, 192, 192): (Config(32, 5, 1), Config(32, 5, 1, slices=2)),
    (4, 64, 64): (Config(32, 6, 2, held=1), Config(32, 6, 2, held=1)),
}
# Without any of those, the work on each element bounds narrow heads, and a third consumer pays.
_TALL_CONFIGS = {
    (4, 32, 32): (
        Config(64, 6, 2, held=2, consumers=3, slab_time=0.955, work_rows=64),
        Config(64, 6, 2, held=1, consumers=3, slab_time=0.985, work_rows=64),
    ),
}

_BOOKKEEPING_BYTES = 640


def plans(problem: AttentionBackward, traits: Traits) -> Iterator[Plan]:
    """The two kernels between their pre-passes and the fallback, with the fastest tiles first."""
    forward = problem.forward
    dims = Dims.of(forward, without=(80,) if forward.dtype == "float32" else (160,))
    for configs in sorted(_configs(forward, dims), key=lambda x: _time(forward, x, traits)):
        yield _plan(problem, dims, configs, traits)


def _plan(problem: AttentionBackward, dims: Dims, configs: Pair, traits: Traits) -> Plan:
    prepared = dims.item_bytes == 4 and configs[0].slices > 1
    backward = Backward(problem, dims, prepared)
    steps = backward.begin()
    for by_key, config in enumerate(configs):
        steps.add(_launch(backward, config, traits, bool(by_key)))
    variant = "two passes" + ", tall" * (configs[0].consumers > 2)
    return backward.end(steps, "hopper", variant, traits)


def _configs(problem: Attention, dims: Dims) -> list[Pair]:
    key = (dims.item_bytes, *dims.stored[:2])
    if params.bias_type(problem):
        return [_BIASED_CONFIGS[key]]
    if problem.mask or problem.ragged or problem.dropout:
        return [_ROOMY_CONFIGS[key]]
    if problem.banded or key not in _TALL_CONFIGS:  # A band's edge would leave more slabs idle.
        return [_CONFIGS[key]]
    return [_CONFIGS[key], _TALL_CONFIGS[key]]


def _time(problem: Attention, configs: Pair, traits: Traits) -> float:
    """An estimate of both passes' time, good enough to rank the configs."""
    sides = Side.of(problem, keys=False), Side.of(problem, keys=True)
    streamed = problem.keys, problem.queries * (problem.heads // problem.kv_heads)
    return sum(
        _own_rows(own, config, traits) * (rows + config.work_rows) * config.slab_time
        for own, rows, config in zip(sides, streamed, configs, strict=True)
    )


def _own_rows(own: Side, config: Config, traits: Traits) -> float:
    """The own rows of the block that ends last. After its first work tile, they are an average."""
    waves = ceil_div(_work_tiles(own, config), traits.multiprocessors)
    return config.rows * (1 + (waves - 1) * mean_load(own, config.rows))


def _work_tiles(own: Side, config: Config) -> int:
    return own.all_heads * ceil_div(own.rows, config.rows)


def _launch(backward: Backward, config: Config, traits: Traits, by_key: bool) -> Launch:
    forward, own = backward.problem.forward, backward.side(by_key)
    rows, count = config.rows, _work_tiles(own, config)
    uneven = forward.banded or forward.mask is not None
    run = 2 if uneven and count > traits.multiprocessors else 1
    splits_queries = backward.split and not by_key and not backward.prepared
    stem = "dkdv" if by_key else "dq"
    kernel = Kernel.of(
        f"attention/hopper/backward_two_pass/{stem}.cu",
        f"attention_backward_{stem}_hopper",
        **params.macros(forward, backward.dims),
        CONSUMERS=config.consumers,
        STEP=config.step,
        STAGES=config.stages,
        OWN_STAGES=config.own_stages,
        HELD=config.held,
        SLICES=config.slices,
        SPLITS_QUERIES=splits_queries,
        DMASK=by_key and backward.problem.with_dmask,
    )
    fields: Struct = {
        **_maps(backward, config.step, by_key, splits_queries),
        "shape": backward.shape(by_key),
        "scheduler": params.scheduler(own, rows, run=run),
        "buffers": backward.buffers(),
    }
    streamed = config.stages * config.step
    tile_bytes = (streamed + config.own_stages * rows) * sum(backward.dims.row_bytes)
    tile_bytes += 4 * 4 * SLAB * config.step if config.slices > 1 else 0  # The shares of S and dP.
    small_bytes = (streamed if by_key else 16) * TERM_BYTES + _BOOKKEEPING_BYTES
    most = traits.multiprocessors
    blocks = min(ceil_div(count, run), most)
    if run == 1 and count > most:
        blocks = even_blocks(own, rows, most)
    threads, shared_bytes = 128 * (config.consumers + 1), round_up(tile_bytes + small_bytes, 1024)
    return Launch(kernel, (blocks,), threads, fields, shared_bytes, dependent=True)


def _maps(backward: Backward, step: int, by_key: bool, splits_queries: bool) -> Struct:
    forward, operands = backward.problem.forward, params.operands(backward.problem)

    def plain(name: str, rows: int = SLAB) -> TensorMap:
        return tensor_map(forward, operands[name], rows)

    def pieces(name: str, rows: int = SLAB) -> TensorMap:
        """An operand as the tensor cores read it."""
        if not backward.split:
            return plain(name, rows)
        return scratch_map(forward, backward.dims, operands[name], rows)

    own, streamed = (("k", "v"), ("q", "do")) if by_key else (("q", "do"), ("k", "v"))
    own_map = plain if splits_queries else pieces
    maps = {
        "own_scored": own_map(own[0]),
        "own_weighted": own_map(own[1]),
        "scored": pieces(streamed[0], step),
        "weighted": pieces(streamed[1], step),
        "scored_gradient": plain(f"d{own[0]}"),
        "extra": plain("dv" if by_key else "o"),
    }
    return {**maps, "split_q": pieces("q"), "split_do": pieces("do")} if splits_queries else maps
