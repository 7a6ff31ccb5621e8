"""Faults with a number in them, which is estimated from the result and then tested like any."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cudaops_cli.judge.blocks import Floats
from cudaops_cli.judge.bounds.scores import Operands
from cudaops_cli.judge.compare import Comparison
from cudaops_cli.judge.faults import base
from cudaops_cli.judge.faults.attention import without_keys
from cudaops_cli.judge.faults.base import Fault, Site

_STEPS = 8


def fitted(site: Site, name: str, seen: Comparison) -> Iterator[Fault]:
    """Guesses at what is wrong with the tensor `name`, whose comparison at the site failed."""
    counted = seen.error != 0
    if not counted.any():
        return
    # Elements count by their own bounds, but not so much that exact zeros would rule the fit.
    weights = np.where(counted, 1 / (seen.allowed + np.median(seen.allowed[counted]) + 1e-300), 0)
    if factor := 1 + _slope(seen.error, seen.want, weights):
        yield Fault(
            "scaled-result",
            f"the result is {_digits(factor, 1)} times the right one",
            lambda other: {name: base.scaled(other.right[name], factor)},
        )
    if hasattr(site.piece.forward, "scale"):
        yield _score_scale(site, name, seen.got, weights)
    if name == "o":
        yield _dropped_key(_key_behind(site, seen))
    if name in ("dk", "dv"):
        # A key that is left out gets no gradient.
        idle = ((seen.got == 0) & (seen.want != 0)).reshape(-1, *seen.got.shape[-2:])
        yield _dropped_key(int(idle.sum(axis=(0, 2)).argmax()))


def _slope(y: Floats, x: Floats, weights: Floats) -> float:
    """The least-squares a in y = a x."""
    x, y = (np.nan_to_num(z * weights, posinf=0, neginf=0) for z in (x, y))
    return float(np.nan_to_num(np.vdot(x, y) / np.vdot(x, x)))


def _digits(value: float, beside: float) -> str:
    """With enough digits to tell it from `beside`."""
    gap = abs(value - beside) / (abs(beside) or 1)
    return f"{value:.{3 + min(6, max(0, round(-np.log10(gap + 1e-30))))}g}"


def _score_scale(site: Site, name: str, got: Floats, weights: Floats) -> Fault:
    def result(scale: float) -> Floats:
        return site.oracle.solve(site.piece.changed(scale=scale))[name].value.reshape(got.shape)

    scale = right = site.piece.forward.scale
    for _ in range(_STEPS):
        here = result(scale)
        step = _slope(got - here, (result(scale * (1 + 1e-6)) - here) * 1e6, weights)
        scale *= float(np.exp(np.clip(step, -1, 1)))
        if abs(step) < 1e-6:
            break
    text = f"the scores are scaled by {_digits(scale, right)} instead of {_digits(right, scale)}"
    return Fault("wrong-scale", text, base.with_scale(lambda _: scale))


def _key_behind(site: Site, seen: Comparison) -> int:
    """Without key j a row moves straight away from v[j], so the worst row points at j."""
    o = site.right["o"].value
    error = seen.error.reshape(o.shape)
    batch, kv_head, *_ = row = np.unravel_index(np.vecdot(error, error).argmax(), o.shape[:-1])
    away = o[row] - Operands(site.piece, site.oracle.arithmetic).v[batch, kv_head, 0]
    return int(np.nan_to_num(away @ error[row] / np.linalg.norm(away, axis=-1)).argmax())


def _dropped_key(key: int) -> Fault:
    plant = base.on_piece(partial(without_keys, slice(key, key + 1)))
    return Fault("dropped-key", f"key {key} is left out", plant)
