"""Max pooling, one element of every window at a time."""

from collections.abc import Iterator

import numpy as np

from cudaops_cli.arrays import Array
from cudaops_cli.ops.problems import Pooling, PoolingBackward, Window
from cudaops_cli.reference.blocks import Arrays, Precision, Tap, blocks, taps


def forward(problem: Pooling, inputs: Arrays, precision: Precision) -> dict[str, Array]:
    """y [planes,H',W']."""
    y = np.full((problem.planes, *problem.window.output), -np.inf, precision)
    for planes, x in _planes(problem, inputs, precision):
        for tap in _taps(problem.window):
            best = y[planes, *tap.windows]
            np.maximum(best, x[:, *tap.pixels], out=best)
    return {"y": y}


def backward(problem: PoolingBackward, inputs: Arrays, precision: Precision) -> dict[str, Array]:
    """dx [planes,H,W]."""
    window = problem.forward.window
    dx = np.empty((problem.forward.planes, *window.image), precision)
    gradients = inputs["dy"].reshape(-1, *window.output)
    for planes, x in _planes(problem.forward, inputs, precision):
        winner, dy = _winners(x, window), gradients[planes].astype(precision, copy=False)
        total = np.zeros(x.shape)
        for tap in _taps(window):
            won = winner[:, *tap.windows] == tap.number
            total[:, *tap.pixels] += np.where(won, dy[:, *tap.windows], 0)
        dx[planes] = total
    return {"dx": dx}


def _winners(x: Array, window: Window) -> Array:
    """The tap of each window's first maximum or, as in PyTorch, of its last NaN."""
    best = np.full((len(x), *window.output), -np.inf, x.dtype)
    winner = np.full(best.shape, -1)
    for tap in _taps(window):
        value, so_far, holder = x[:, *tap.pixels], best[:, *tap.windows], winner[:, *tap.windows]
        wins = (value > so_far) | np.isnan(value) | (holder < 0)
        np.copyto(so_far, value, where=wins)
        np.copyto(holder, tap.number, where=wins)
    return winner


def _planes(
    problem: Pooling, inputs: Arrays, precision: Precision
) -> Iterator[tuple[slice, Array]]:
    x = inputs["x"].reshape(-1, *problem.window.image)
    for (planes,) in blocks((problem.planes,), x[0].size):
        yield planes, x[planes].astype(precision, copy=False)


def _taps(window: Window) -> Iterator[Tap]:
    return taps(window, slice(0, window.output[0]), slice(0, window.output[1]))
