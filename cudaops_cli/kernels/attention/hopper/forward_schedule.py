"""How the blocks of forward.cu share a problem's work, and how long that takes them."""

from typing import NamedTuple

from cudaops_cli.kernels.attention import params
from cudaops_cli.kernels.attention.forward_steps import Tiling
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


class Schedule(NamedTuple):
    """Work tiles dealt out to persistent blocks, `run` at a time."""

    config: Config
    tiling: Tiling
    blocks: int
    run: int
    last_slabs: int  # A block takes so many slabs of a work tile in the last wave.

    @classmethod
    def of(cls, problem: Attention, config: Config, traits: Traits) -> "Schedule":
        """The schedule for these tiles."""
        slabs = config.consumers
        rows, blocks = slabs * SLAB, traits.multiprocessors
        tiling = Tiling.cut(problem, rows, config.keys, config.presplit, blocks)
        uneven = problem.banded or problem.mask is not None
        run = 2 if uneven and tiling.work_tiles > blocks else 1
        runs = ceil_div(tiling.work_tiles, run)
        if runs > blocks and run == 1:
            blocks = params.even_blocks(Side.of(problem, keys=False), rows, blocks)
            if not problem.ragged and problem.queries > SLAB and runs % blocks:
                slabs = ceil_div(slabs, blocks // (runs % blocks))
        if slabs == config.consumers and blocks == traits.multiprocessors:
            # The fewest blocks that end as soon as more would: each gets its first tiles sooner.
            blocks = ceil_div(runs, ceil_div(runs, blocks))
        schedule = cls(config, tiling, blocks, run, slabs)
        return schedule._replace(tiling=tiling._replace(late_heads=schedule._late_heads()))

    @property
    def ahead_loads(self) -> int:
        """The macro AHEAD_LOADS. It is 0 where the pre-pass must split every head."""
        return self.config.ahead_loads * (self.config.presplit and not self.tiling.problem.ragged)

    @property
    def time(self) -> float:
        """An estimate in microseconds, good enough to rank the configs."""
        problem, late = self.tiling.problem, self.tiling.late_heads
        if not self.config.presplit:
            return self._main_time
        early = (problem.batch * problem.kv_heads - late) / _PRESPLIT_RATE
        splitting = self._head_bytes * (early + late / (_AHEAD_COST * self.blocks))
        return self._main_time + _PRESPLIT_START + splitting

    def last_wave(self) -> Struct:
        """A `struct LastWave`."""
        count, sharing = self.tiling.work_tiles, ceil_div(self.config.consumers, self.last_slabs)
        return {
            "first": count - count % self.blocks if sharing > 1 else count,
            "blocks": divisor_of(sharing),
            "rows": self.last_slabs * SLAB,
        }

    @property
    def _head_bytes(self) -> int:
        return self.tiling.problem.keys * sum(self.tiling.dims.row_bytes)

    @property
    def _wave_time(self) -> float:
        problem, config = self.tiling.problem, self.config
        rows = min(self.tiling.rows, problem.queries)
        middle = (problem.queries - rows) // 2  # The first query of a typical work tile.
        first = max(middle - problem.window_left, 0)
        end = min(middle + rows + problem.window_right, problem.keys)
        tiles = ceil_div(max(end - first, 0), config.keys * self.tiling.parts)
        return config.work_time + tiles * config.tile_time

    @property
    def _main_time(self) -> float:
        # Fewer consumers cover less of each other's waits.
        last = (self.last_slabs + 2) / (self.config.consumers + 2)
        return (ceil_div(self.tiling.work_tiles, self.blocks) - 1 + last) * self._wave_time

    def _late_heads(self) -> int:
        """The key heads that the spare warps can split before the consumers come to them."""
        problem, tiling = self.tiling.problem, self.tiling
        widest = max(problem.k_strides.row, problem.v_strides.row)
        if not self.ahead_loads or widest > _MOST_AHEAD_STRIDE:
            return 0
        heads = problem.batch * problem.kv_heads
        first_wave = ceil_div(self.blocks * self.run * heads, tiling.work_tiles)
        # The last head is needed this many microseconds after the first.
        lead = (tiling.work_tiles // self.blocks - self.run) * int(self._wave_time)
        if problem.mask:
            lead //= 2  # It may hide whole tiles.
        in_time = lead * self.blocks * self.ahead_loads * _AHEAD_RATE // self._head_bytes
        return max(min(heads - first_wave, in_time), 0)
