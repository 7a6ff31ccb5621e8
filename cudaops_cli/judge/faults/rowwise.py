"""The known faults of GELU backward, softmax and log-sum-exp."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from cudaops_cli.arrays import Array
from cudaops_cli.judge.blocks import Floats, shape_of
from cudaops_cli.judge.bounds import Expectations
from cudaops_cli.judge.faults import base
from cudaops_cli.judge.faults.base import TILES, Fault, Plant, Site, with_fields, with_inputs

_SQUARE_OVERFLOWS = 1.9e19


def _using(**fields: str) -> Plant:
    return with_fields(lambda _: fields)


def _overflowing_tails(site: Site) -> Expectations:
    far = np.abs(site.piece.read("x").reshape(-1)) > _SQUARE_OVERFLOWS
    return {"dx": base.overwritten(site.right["dx"], far, np.nan, False)}


def gelu_backward() -> Iterator[Fault]:
    """The faults of `gelu-bwd`."""
    for form, text in (("none", "the exact (erf) form"), ("tanh", "the tanh form")):
        plant = _using(approximate=form)
        yield Fault("gelu-form", f"this is {text} of GELU: --approximate {form}", plant)
    yield Fault("missing-factor", "the slope is not multiplied by dy", with_inputs(dy=np.ones_like))
    yield base.swapped("x", "dy")
    yield Fault("overflow", "for a huge x, x * x overflows and 0 * inf is NaN", _overflowing_tails)


def _scores(site: Site) -> Floats:
    problem = site.piece.problem
    x = site.piece.read("x").reshape(problem.outer, problem.width, problem.inner)
    scores: Floats = x * problem.scale
    return scores


def _lse(site: Site) -> Floats:
    lse: Floats = np.logaddexp.reduce(_scores(site), axis=1, keepdims=True)
    return lse


def _short_sum(tile: int, site: Site) -> Expectations | None:
    """A divisor that lacks the last partial tile, or with a tile of 1 the last element."""
    y, width = site.right["y"], site.piece.problem.width
    kept = width - 1 if tile == 1 else width // tile * tile
    if kept in (0, width):
        return None
    return {"y": base.scaled(y, 1 / y.value[:, :kept].sum(axis=1, keepdims=True))}


def _other_axis(site: Site) -> Expectations | None:
    shape, piece = site.shapes["x"], site.piece
    if len(shape) < 2 or shape_of(piece.reads["x"], shape)[-2:] != shape[-2:]:
        return None
    rows, columns = shape[-2:]
    size = piece.problem.outer * piece.problem.width * piece.problem.inner
    width, inner = (rows, columns) if piece.problem.inner == 1 else (columns, 1)
    return site.oracle.solve(piece.changed(outer=size // (width * inner), width=width, inner=inner))


def softmax() -> Iterator[Fault]:
    """The faults of `softmax`."""
    yield from base.exp_faults(_lse, "y")
    yield Fault("missing-scale", "--scale is ignored", base.with_scale(lambda _: 1.0))
    plant = base.with_scale(lambda problem: problem.scale * math.log(2))
    yield Fault("wrong-scale", "exp2 stands in for exp without the factor log2(e)", plant)
    yield Fault("wrong-axis", "the softmax runs along another axis", _other_axis)
    yield Fault(
        "dropped-term", "the sum leaves out each row's last element", partial(_short_sum, 1)
    )
    for tile in (*TILES, 4):
        text = f"the sum leaves out the elements beyond the last multiple of {tile}"
        yield Fault("dropped-term", text, partial(_short_sum, tile))
    yield base.from_first_entry("x")


def _in_base_e(part: int, pairs: Array) -> Array:
    """Pairs that give, in base 2, what the true ones give with one part left in base e."""
    maximum, total = np.moveaxis(pairs.astype(np.float64), -1, 0)
    changed = (maximum * math.log(2), total) if part == 0 else (maximum, total ** math.log(2))
    return np.stack(changed, axis=-1)


def log_sum_exp() -> Iterator[Fault]:
    """The faults of `lse`."""
    for used, meant in (("e", "2"), ("2", "e")):
        text = f"the logarithm is in base {used} instead of {meant}"
        yield Fault("log-base", text, _using(base=used))
    yield Fault(
        "log-base", "m is not multiplied by log2(e)", with_inputs(md=partial(_in_base_e, 0))
    )
    yield Fault("log-base", "log(s) stands in for log2(s)", with_inputs(md=partial(_in_base_e, 1)))
    yield Fault("swapped-operands", "m and s are swapped", with_inputs(md=lambda x: x[..., ::-1]))
