"""How the blocks of the forward kernels share a problem's work, and how long that takes them."""

from typing import NamedTuple

from cudaops_cli.kernels.attention.forward_steps import Tiling
from cudaops_cli.kernels.attention.hopper.balance import even_blocks
from cudaops_cli.kernels.attention.hopper.forward_configs import Config
from cudaops_cli.kernels.attention.params import SLAB, Side
from cudaops_cli.kernels.divisor import divisor_of
from cudaops_cli.ops.problems import Attention
from cudaops_cli.plan import Struct, Traits, ceil_div

# Microseconds for the pre-pass to start, and bytes of K and V that it splits in each.
_PRESPLIT_START = 2.0
_PRESPLIT_RATE = 1.9e6
# The bytes that a block's spare warps split in a microsecond, for each load that they keep in
# flight; and those whose split costs the consumers a microsecond.
_AHEAD_RATE = 1550
_AHEAD_COST = 30_000
_MOST_AHEAD_STRIDE = 2**22  # split_ahead.cuh steps through a tile with 32 bits.


class LastWave(NamedTuple):
    """The work tiles that are left over after whole waves, and how many blocks share each."""

    tiles: int
    blocks: int

    @classmethod
    def of(cls, tiling: Tiling, blocks: int) -> "LastWave":
        """As many blocks as the wave has room for, if each gets a slab or more."""
        problem, left = tiling.problem, tiling.work_tiles % blocks
        if problem.ragged or problem.queries <= SLAB or tiling.work_tiles <= blocks or not left:
            return _UNSHARED
        slabs = tiling.rows // SLAB
        sharing = ceil_div(slabs, ceil_div(slabs, blocks // left))
        return cls(left, sharing) if sharing > 1 else _UNSHARED

    def slabs(self, tiling: Tiling) -> int:
        """The most that a block takes of a work tile."""
        return ceil_div(tiling.rows // SLAB, self.blocks)

    def fields(self, tiling: Tiling) -> Struct:
        """A `struct LastWave`."""
        return {
            "first": tiling.work_tiles - self.tiles,
            "blocks": divisor_of(self.blocks),
            "rows": self.slabs(tiling) * SLAB,
        }


_UNSHARED = LastWave(0, 1)


class Schedule(NamedTuple):
    """Work tiles dealt out to persistent blocks, `run` at a time."""

    config: Config
    tiling: Tiling
    blocks: int
    run: int
    last_wave: LastWave

    @classmethod
    def of(cls, problem: Attention, config: Config, traits: Traits) -> "Schedule":
        """The schedule for these tiles."""
        rows, blocks = config.consumers * SLAB, traits.multiprocessors
        tiling = Tiling.cut(problem, rows, config.keys, config.presplit, blocks)
        uneven = problem.banded or problem.mask is not None
        run = 2 if uneven and tiling.work_tiles > blocks else 1
        runs, last_wave = ceil_div(tiling.work_tiles, run), _UNSHARED
        if runs > blocks and run == 1:
            blocks = even_blocks(Side.of(problem, keys=False), rows, blocks)
            last_wave = LastWave.of(tiling, blocks)
        if last_wave.blocks == 1 and blocks == traits.multiprocessors:
            # The fewest blocks that end as soon as more would: each gets its first tiles sooner.
            blocks = ceil_div(runs, ceil_div(runs, blocks))
        schedule = cls(config, tiling, blocks, run, last_wave)
        return schedule._replace(tiling=tiling._replace(late_heads=schedule._late_heads()))

    @property
    def ahead_loads(self) -> int:
        """The macro AHEAD_LOADS. Even idle, its code would add a microsecond to a call."""
        return self.config.ahead_loads if self.tiling.late_heads > 0 else 0

    @property
    def time(self) -> float:
        """An estimate in microseconds, good enough to rank the configs."""
        problem, late = self.tiling.problem, self.tiling.late_heads
        if not self.config.presplit:
            return self._main_time
        early = (problem.batch * problem.kv_heads - late) / _PRESPLIT_RATE
        splitting = self._head_bytes * (early + late / (_AHEAD_COST * self.blocks))
        return self._main_time + _PRESPLIT_START + splitting

    @property
    def _head_bytes(self) -> int:
        return self.tiling.problem.keys * sum(self.tiling.dims.row_bytes)

    @property
    def _wave_nanoseconds(self) -> int:
        """A whole number, since rounding a traced size would tie the trace to it."""
        problem, config = self.tiling.problem, self.config
        rows = min(self.tiling.rows, problem.queries)
        middle = (problem.queries - rows) // 2  # The first query of a typical work tile.
        first = max(middle - problem.window_left, 0)
        end = min(middle + rows + problem.window_right, problem.keys)
        tiles = ceil_div(max(end - first, 0), config.keys * self.tiling.parts)
        return round(1000 * config.work_time) + tiles * round(1000 * config.tile_time)

    @property
    def _main_time(self) -> float:
        # Fewer consumers cover less of each other's waits, and a splitter has no less to do.
        fixed = 2 if self.config.presplit else 3
        last = (self.last_wave.slabs(self.tiling) + fixed) / (self.config.consumers + fixed)
        waves = ceil_div(self.tiling.work_tiles, self.blocks) - 1 + last
        return waves * self._wave_nanoseconds / 1000

    def _late_heads(self) -> int:
        """The key heads that the spare warps can split before the consumers come to them."""
        problem, tiling = self.tiling.problem, self.tiling
        widest = max(problem.k_strides.row, problem.v_strides.row)
        if not self.config.presplit or problem.ragged or widest > _MOST_AHEAD_STRIDE:
            return 0
        heads = problem.batch * problem.kv_heads
        first_wave = ceil_div(self.blocks * self.run * heads, tiling.work_tiles)
        # The last head is needed this many microseconds after the first.
        lead = (tiling.work_tiles // self.blocks - self.run) * self._wave_nanoseconds // 1000
        if problem.mask:
            lead //= 2  # It may hide whole tiles.
        in_time = lead * self.blocks * self.config.ahead_loads * _AHEAD_RATE // self._head_bytes
        return max(min(heads - first_wave, in_time), 0)
