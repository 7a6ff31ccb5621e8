"""Launches of the Hopper kernel that computes y, or dx by the transposed convolution."""

from math import prod
from typing import NamedTuple

from cudaops_cli.gpu.plan import (
    C_TYPES,
    Argument,
    Kernel,
    Launch,
    Pointer,
    TensorMap,
    Traits,
    ceil_div,
    round_up,
)
from cudaops_cli.kernels import conv_hopper, conv_portable, conv_schedule
from cudaops_cli.kernels.conv_hopper import CHUNK, ROW_BYTES, THREADS
from cudaops_cli.kernels.conv_portable import ints
from cudaops_cli.kernels.conv_schedule import Schedule
from cudaops_cli.kernels.divisor import divisor
from cudaops_cli.ops.problems import Convolution

MOST_TAPS = 64
MOST_PHASES = 16
MOST_FOLDED_TERMS = 256
LEAST_TARGETS = 3  # With fewer, a pixel's results too often all cancel and call the fallback.
_MOST_HALO = 128
_RESERVED_BYTES = 3 * 1024  # Shared memory beside the weights and patches.
_TERM_BYTES = 8
_SPARE_ROWS = 5  # In a turned patch, beside its pixels.
MOST_MERGED_PLANES = 8

_SINGLE, _PAIRED, _SPREAD, _MERGED = range(4)  # The kernel's Writing.
_FOLDED = 0  # In place of a run's length.


class Work(NamedTuple):
    """A convolution or its transpose, seen as a sum over source planes into target planes."""

    conv: Convolution
    transposed: bool

    @property
    def planes(self) -> int:
        """Those written."""
        return self.conv.channels if self.transposed else self.conv.filters

    @property
    def squares(self) -> bool:
        """Whether the target's phases make whole 2x2 squares."""
        window = self.conv.window
        even = all(length % 2 == 0 for length in window.image)
        return self.transposed and even and (window.stride, window.dilation) == ((2, 2), (1, 1))

    @property
    def merged(self) -> bool:
        """Whether so few planes are written that their phases share one tile."""
        return self.squares and self.planes <= MOST_MERGED_PLANES

    @property
    def targets(self) -> int:
        """The columns of the product."""
        return 4 * self.planes if self.merged else self.planes

    @property
    def folded(self) -> bool:
        """Whether whole windows take fewer chunks than the taps do one by one."""
        terms = conv_portable.filter_size(self.conv)
        return (
            not self.transposed
            and self.conv.channels <= CHUNK // 2
            and self.conv.channels < terms <= MOST_FOLDED_TERMS
            and conv_hopper.gathers(self.conv)
        )

    @property
    def sources(self) -> int:
        """The terms of each tap."""
        if self.folded:
            return conv_portable.filter_size(self.conv)
        return self.conv.filters if self.transposed else self.conv.channels

    @property
    def tap_axes(self) -> list[tuple[int, int, int, int]]:
        """How the kernel's taps map to the filter's; see TapAxis in conv/pack_weights.cu."""
        window = self.conv.window
        if not self.merged:
            return [(size, 0, 1, size) for size in ((1, 1) if self.folded else window.size)]
        shifts = [conv_schedule.merged_shifts(window, axis) for axis in (0, 1)]
        return [
            (len(shift), before - 2 * shift.start, -2, size)
            for shift, before, size in zip(shifts, window.before, window.size, strict=True)
        ]

    @property
    def taps(self) -> int:
        """Those that the kernel goes through."""
        return prod(axis[0] for axis in self.tap_axes)

    @property
    def suits(self) -> bool:
        """Whether the kernel takes this shape."""
        return (
            conv_hopper.suits(self.conv)
            and self.taps <= MOST_TAPS
            and prod(self.conv.window.stride) <= MOST_PHASES
            and self.targets >= LEAST_TARGETS
        )


class Tile(NamedTuple):
    """The kernel's macros."""

    pieces: int
    copies: bool
    columns: int
    weight_stages: int
    patch_stages: int

    def __str__(self) -> str:
        return f"{self.pixels}x{self.columns}"

    @property
    def pixels(self) -> int:
        """Its height."""
        return 192 if self.copies else 128

    def patch_bytes(self, slots: int) -> int:
        """The shared memory of a patch of this many pixels."""
        if self.copies:
            return slots * self.pieces * ROW_BYTES
        return (slots + _SPARE_ROWS) * (ROW_BYTES + 16)

    def shared_bytes(self, slots: int) -> int:
        """That of the block, but for a folded filter's terms."""
        weights = self.weight_stages * self.pieces * self.columns * ROW_BYTES
        return weights + _RESERVED_BYTES + self.patch_stages * self.patch_bytes(slots)


def tiles(work: Work, traits: Traits) -> list[Tile]:
    """The tiles worth trying, the fastest first."""
    pieces, plain = conv_hopper.pieces(work.conv), _schedule(work, _MOST_HALO)
    runs = min(plain.run(plain.source), plain.run(plain.target))
    copies = pieces == 2 or (plain.pointwise and runs >= 4 and not work.folded)
    widths = (128, 96, 64) if pieces == 2 else (128, 64)
    if work.targets <= 64:
        widths = (32,) if work.targets <= 32 else (64,)

    def tile(columns: int) -> Tile:
        stages = (3, 2) if pieces == 2 else (4 if columns == 128 else 6, 4)
        return Tile(pieces, copies, columns, *stages)

    def cost(tile: Tile) -> int:
        return ceil_div(_items(work, plain, tile), traits.multiprocessors) * (tile.columns + 48)

    return sorted(map(tile, widths), key=cost)


def add(steps: conv_hopper.Steps, work: Work, tile: Tile) -> None:
    """Queue the launches for these tiles."""
    conv, traits, pieces, columns = work.conv, steps.traits, tile.pieces, tile.columns
    halos = range(_MOST_HALO, -1, -64 // pieces)
    fitting = (x for x in halos if tile.shared_bytes(tile.pixels + x) <= traits.shared_bytes)
    schedule = _schedule(work, next(fitting))
    run = _FOLDED if work.folded else _run(schedule, tile)
    unit = 64 if pieces == 1 and run > 1 else 32
    slots = round_up(tile.pixels + max(group.halo for group in schedule.groups), unit)
    items = _items(work, schedule, tile)
    blocks = min(items, traits.multiprocessors)

    weights, scales = _pack(steps, work)
    row = round_up(work.sources, 8) * 2
    weight_map = TensorMap(
        weights,
        item_bytes=2,
        sizes=(work.sources, work.targets, pieces, work.taps),
        strides=(row, row * work.targets, row * work.targets * pieces),
        box=(CHUNK, columns, pieces, 1),
    )
    source, bias, target = conv_portable.operands(conv, work.transposed)
    fallback = steps.flags(blocks if pieces == 2 or work.merged else 0)
    description = (
        conv_hopper.raster(conv.batch, schedule.grid),
        ints(work.sources, *schedule.source.size, *schedule.source.step),
        ints(work.planes, *schedule.target.size, *schedule.target.step),
        divisor(len(schedule.phases)),
        divisor(ceil_div(work.targets, columns)),
        *ints(items, ceil_div(work.sources, CHUNK), slots, tile.patch_bytes(slots), run),
        *ints(_writing(work, schedule, tile), work.targets),
        *_tables(schedule, tile),
    )
    kernel = Kernel.of(
        "conv/apply_hopper.cu",
        "conv_apply_hopper",
        ELEMENT=C_TYPES[conv.dtype],
        COLUMNS=columns,
        COPIES=tile.copies,
        WEIGHT_STAGES=tile.weight_stages,
        PATCH_STAGES=tile.patch_stages,
    )
    tensors = weight_map, source, scales, bias, target, fallback.flags if fallback else Pointer(None)
    arguments = *tensors, conv_portable.geometry(conv), description
    shared_bytes = tile.shared_bytes(slots) + work.folded * MOST_FOLDED_TERMS * _TERM_BYTES
    steps.launches.append(
        Launch(kernel, (blocks,), THREADS, arguments, shared_bytes, dependent=True)
    )
    if fallback:
        steps.launches.append(conv_portable.apply(conv, traits, work.transposed, fallback))


def _schedule(work: Work, most_halo: int) -> Schedule:
    if work.folded:
        return conv_schedule.folded(work.conv.window)
    if work.merged:
        return conv_schedule.merged(work.conv.window, most_halo)
    schedule = conv_schedule.schedule(work.conv.window, work.transposed, most_halo)
    if work.squares and schedule.groups == schedule.phases[0, 0]:
        return schedule._replace(phases={(0, 0): schedule.groups})
    return schedule


def _run(schedule: Schedule, tile: Tile) -> int:
    """The pixels in one read: the most that the source allows and the loaders have code for."""
    lengths = (4, 1) if tile.pieces == 2 else (8, 4) if tile.copies else (2, 1)
    return next(length for length in lengths if length <= schedule.run(schedule.source))


def _writing(work: Work, schedule: Schedule, tile: Tile) -> int:
    if work.squares and len(schedule.phases) == 1:
        return _MERGED if work.merged else _SPREAD
    pairs = schedule.run(schedule.target) > 1 and (schedule.pointwise or not tile.copies)
    return _PAIRED if pairs else _SINGLE


def _items(work: Work, schedule: Schedule, tile: Tile) -> int:
    rows = ceil_div(work.conv.batch * prod(schedule.grid), tile.pixels)
    return rows * ceil_div(work.targets, tile.columns) * len(schedule.phases)


def _tables(schedule: Schedule, tile: Tile) -> tuple[Argument, ...]:
    """The kernel's arrays of phases, groups and taps."""
    phases: list[Argument] = []
    groups: list[Argument] = []
    taps: list[Argument] = []
    for phase, members in schedule.phases.items():
        first_group, first_tap = len(groups), len(taps)
        for group in members:
            groups.append(ints(*group.source_phase, group.start, tile.pixels + group.halo))
            for tap in group.taps:
                inside = tap.rows.start, len(tap.rows), tap.columns.start, len(tap.columns)
                closes = tap is group.taps[-1]
                taps.append(ints(tap.number, tap.shift - group.start, *inside, closes))
        phases.append(ints(*phase, first_group, len(groups), first_tap, len(taps)))
    # A phase without taps still looks at the entry after the last.
    tables = (phases, MOST_PHASES), (groups, MOST_TAPS), (taps, MOST_TAPS + 1)
    return tuple((*table, *table[:1] * (length - len(table))) for table, length in tables)


def _pack(steps: conv_hopper.Steps, work: Work) -> tuple[Pointer, Pointer]:
    """Queue the weights' change of layout if they need one. Returns them and their scales."""
    conv, pieces = work.conv, conv_hopper.pieces(work.conv)
    if pieces == 1 and work.taps == 1 and not work.transposed and work.sources % 8 == 0:
        return Pointer("w"), Pointer(None)

    runs = work.taps * ceil_div(work.sources, 8)
    steps.scratch["weights"] = runs * 16 * pieces * work.targets
    steps.scratch["scales"] = 4 * work.targets
    plane = 1 if work.folded else prod(conv.window.size)
    pitches, width = (conv_portable.filter_size(conv), plane), 1
    if work.transposed:
        pitches, width = (plane, pitches[0]), 16 // pieces if plane == 1 else 1
    axes = (ints(*axis) for axis in work.tap_axes)
    layout = *ints(work.targets, work.sources, *pitches, work.merged), *axes, *ints(width)
    steps.launches.append(
        Launch(
            Kernel.of("conv/pack_weights.cu", "conv_pack_weights", ELEMENT=C_TYPES[conv.dtype]),
            grid=(ceil_div(work.targets, width),),
            threads=min(round_up(runs * width, 32), 1024 if width > 1 else 320),
            arguments=(Pointer("w"), Pointer("weights"), Pointer("scales"), layout),
        )
    )
    return Pointer("weights"), Pointer("scales")
