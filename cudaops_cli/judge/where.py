"""Where in a tensor the failures lie, in the words of its axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from cudaops_cli.judge.blocks import Block, Flags, Stored, blocks, read, shape_of, spans
from cudaops_cli.judge.compare import Tally, projected
from cudaops_cli.ops.tensors import Shape, dense_strides

_LISTED = 4
_SMALLEST_TILE = 4


def describe(reach: Sequence[Flags], axes: Sequence[str]) -> str:
    """Say which indices of each axis are set, such as "only rows 896-999 of each batch"."""
    limited = [(flags, axis) for flags, axis in zip(reach, axes, strict=True) if not flags.all()]
    parts = [_indices(flags, axis, alone=len(limited) == 1) for flags, axis in limited]
    if not parts:
        return "everywhere"
    text = "only " + ", ".join(text for text, _ in parts)
    if axes[0] == "batch" and len(reach[0]) > 1 and reach[0].all():
        text += " of each batch"
    return text + (": the last partial tile" if any(partial for _, partial in parts) else "")


def _indices(flags: Flags, axis: str, alone: bool) -> tuple[str, bool]:
    """The set indices of one axis, and whether they are what whole tiles leave over."""
    many = "batches" if axis == "batch" else f"{axis} indices" if " " in axis else f"{axis}s"
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2]
    first, count = int(starts[0]), int(np.count_nonzero(flags))
    to_the_end = first + count == len(flags)
    if to_the_end and first == 1 and (alone or count > 1) and axis in ("batch", "head"):
        return f"{many} after the first", False
    if len(starts) <= _LISTED:
        runs = (f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in zip(starts, stops, strict=True))
        tile = max(1 << count.bit_length(), _SMALLEST_TILE)
        tail = to_the_end and first % tile == 0 and axis not in ("batch", "head")
        return f"{axis if count == 1 else many} {' and '.join(runs)}", tail
    period = int(starts[1] - first)
    if np.array_equal(flags[period:], flags[:-period]):
        run = f"{first} to {stops[0] - 1}" if stops[0] - first > 1 else str(first)
        return f"{many} that are {run} modulo {period}", False
    return f"{count:,} of the {len(flags):,} {many} (from {first} to {stops[-1] - 1})", False


@dataclass(frozen=True)
class Unwritten:
    """Elements that all hold one value, as a buffer does where nothing was stored."""

    fill: float
    shape: Shape
    box: Sequence[Flags]
    slabs: dict[int, Flags]  # Within the box, these indices of these axes.
    tail: int | None = None  # Or else everything from this element on.

    @property
    def is_everything(self) -> bool:
        """Whether it is the whole tensor."""
        if self.tail is not None:
            return self.tail == 0
        return all(flags.all() for flags in self.box) and any(x.all() for x in self.slabs.values())

    def covers(self, block: Block) -> Flags:
        """Which elements of a block belong to it."""
        whole = spans(block, self.shape)
        if self.tail is not None:
            first = sum(
                x.start * step for x, step in zip(whole, dense_strides(self.shape), strict=True)
            )
            shape = shape_of(block, self.shape)
            return np.arange(first, first + prod(shape)).reshape(shape) >= self.tail
        slabs = (_along(flags, axis, whole) for axis, flags in self.slabs.items())
        return _inside(self.box, whole) & reduce(np.logical_or, slabs)

    def describe(self, axes: Sequence[str]) -> str:
        if self.is_everything:
            place = "everywhere"
        elif self.tail is not None:
            count = prod(self.shape) - self.tail
            place = f"the last {count:,} elements" if count > 1 else "the last element"
        else:
            boxes = ([*self.box[:a], flags, *self.box[a + 1 :]] for a, flags in self.slabs.items())
            place = "; ".join(describe(box, axes) for box in boxes).replace("only ", "")
        fill = "NaN" if np.isnan(self.fill) else f"{self.fill:.9g}"
        return f"{place}: never written (all {fill})".replace("tile: never", "tile, never")


def _along(flags: Flags, axis: int, whole: Sequence[slice]) -> Flags:
    return flags[whole[axis]].reshape(-1, *[1] * (len(whole) - axis - 1))


def _inside(box: Sequence[Flags], whole: Sequence[slice]) -> Flags:
    return reduce(np.logical_and, (_along(flags, axis, whole) for axis, flags in enumerate(box)))


def unwritten(got: Stored, tally: Tally) -> Unwritten | None:
    """Look among the failures for a stretch of zeros, of NaN, or of the worst element's value."""
    if not tally.shape or not tally.mismatches or not tally.worst:
        return None
    fills = [0.0, np.nan]
    # Any one element "all holds" its own value, so another fill needs several.
    if tally.worst[1].got and not np.isnan(tally.worst[1].got) and tally.mismatches > _LISTED:
        fills.append(tally.worst[1].got)
    return next(filter(None, (_filled_with(fill, got, tally) for fill in fills)), None)


def _filled_with(fill: float, got: Stored, tally: Tally) -> Unwritten | None:
    shape, box = tally.shape, tally.reach
    written = [np.zeros(size, bool) for size in shape]
    done = tail = 0
    for block in blocks(shape):
        values, whole = read(got, block), spans(block, shape)
        other = ~np.isnan(values) if np.isnan(fill) else values != fill
        if other.any():
            tail = done + other.size - int(other.reshape(-1)[::-1].argmax())
        done += other.size
        other &= _inside(box, whole)
        for axis, span in enumerate(whole):
            written[axis][span] |= projected(other, axis)
    slabs = {a: box[a] & ~flags for a, flags in enumerate(written) if (box[a] & ~flags).any()}
    if slabs and not written[0].any():
        slabs = {0: box[0]}
    counts = [int(np.count_nonzero(flags)) for flags in box]
    left = prod(counts[a] - np.count_nonzero(slabs.get(a, False)) for a in range(len(shape)))
    assert tally.ends
    tail = max(tail, tally.ends[0])
    # Among many failures, a few equal values may be chance.
    in_slabs, in_tail = prod(counts) - left, (tally.ends[1] >= tail) * (done - tail)
    enough = min(tally.mismatches, 2 * _LISTED) if fill == 0 or np.isnan(fill) else 2 * _LISTED
    if max(in_slabs, in_tail) < enough:
        return None
    flat = in_tail > in_slabs or (in_tail == in_slabs and len(slabs) > 1)
    return Unwritten(fill, shape, box, slabs, tail if flat else None)
