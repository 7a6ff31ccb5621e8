"""The answers and error bounds of GELU backward, softmax and log-sum-exp."""

from typing import Any

import numpy as np

from cudaops_cli import reference
from cudaops_cli.judge.bounds.model import Arithmetic, Expected, U, absorbed, weights_alike
from cudaops_cli.judge.pieces import Piece

_GELU_FLAT = 6.0  # From here on, tanh and erf are exactly 1 in float32.


def gelu_backward(piece: Piece[Any], arithmetic: Arithmetic) -> dict[str, Expected]:
    """dx. The usual formulas take 1 + tanh or 1 + erf, so their error is absolute in the tails."""
    x, dy = piece.read("x").reshape(-1), piece.read("dy").reshape(-1)
    dx = reference.solve(piece.problem, {"x": x, "dy": dy})["dx"]
    gain = np.full_like(x, 2.0)
    if piece.problem.approximate == "tanh":
        # An error in tanh reaches the slope through 1 - tanh^2, times x and the inner derivative.
        size = np.minimum(np.abs(x), _GELU_FLAT)
        gain += size * (0.8 + 0.11 * size * size)
    noise = (U * gain + arithmetic.operand) * np.sqrt(arithmetic.square(dy))
    # At an infinite x the slope has a limit, but the formulas give 0 * inf.
    return {"dx": Expected(dx, noise, 0.0, ~np.isfinite(x) | ~np.isfinite(dy))}


def softmax(piece: Piece[Any], arithmetic: Arithmetic) -> dict[str, Expected]:
    """y."""
    problem = piece.problem
    x = piece.read("x").reshape(problem.outer, problem.width, problem.inner)
    y = reference.solve(problem, {"x": x})["y"].mT
    scores = x.mT * problem.scale
    top = scores.max(axis=-1, keepdims=True)
    # Each of scale * x, the maximum and their difference may be rounded on its way into exp.
    rate = U * U + arithmetic.operand**2 / 4
    variance = rate * np.where(y > 0, scores * scores + top * top, 0)
    variance += np.vecdot(y, variance)[..., None]
    one = np.ones_like(top)
    noise, drift = arithmetic.summed(one, one, problem.width, weights_alike(scores), variance)
    return {"y": Expected(y.mT, (y * noise).mT, (y * (drift + absorbed(y))).mT)}


def log_sum_exp(piece: Piece[Any], arithmetic: Arithmetic) -> dict[str, Expected]:
    """lse. A fast logarithm has an absolute error near s = 1."""
    pairs = piece.read("md").reshape(-1, 2)
    lse = reference.solve(piece.problem, {"md": pairs})["lse"]
    size = 1.5 * np.abs(pairs[:, 0]) + np.abs(np.log2(pairs[:, 1])) + 2
    return {"lse": Expected(lse, (2 * U + arithmetic.operand / 2) * size)}
