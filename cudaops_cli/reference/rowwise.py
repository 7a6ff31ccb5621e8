"""GELU backward, softmax and log-sum-exp. With no matrix product, each block is done in float64."""

import math

import numpy as np

from cudaops_cli.arrays import Array
from cudaops_cli.ops.problems import GeluBackward, LogSumExp, Softmax
from cudaops_cli.reference.blocks import Arrays, Precision, blocks

_CUBIC = 0.044715
_FLAT = 100.0  # Beyond this, both forms of GELU have a slope of exactly 0 or 1 in float64.


def gelu_backward(problem: GeluBackward, inputs: Arrays, precision: Precision) -> dict[str, Array]:
    """dx [count]."""
    x, dy = inputs["x"].reshape(-1), inputs["dy"].reshape(-1)
    slope = _tanh_slope if problem.approximate == "tanh" else _exact_slope
    dx = np.empty(problem.count, precision)
    for block in blocks(dx.shape, cost=8):
        bounded = x[block].astype(np.float64).clip(-_FLAT, _FLAT)
        dx[block] = dy[block].astype(np.float64) * slope(bounded)
    return {"dx": dx}


def _tanh_slope(x: Array) -> Array:
    """The derivative of x sigmoid(z), which is the tanh form without its cancelling 1 + tanh."""
    gain, square = 2 * math.sqrt(2 / math.pi), x * x
    z = gain * x * (1 + _CUBIC * square)
    small = np.exp(-np.abs(z))
    sigmoid = np.where(z < 0, small, 1) / (1 + small)
    return np.asarray(sigmoid + x * gain * (1 + 3 * _CUBIC * square) * small / (1 + small) ** 2)


def _exact_slope(x: Array) -> Array:
    # NumPy has no erfc, and 1 + erf loses every digit in the left tail.
    erfc = np.fromiter(map(math.erfc, (-x / math.sqrt(2)).tolist()), np.float64, len(x))
    return np.asarray(erfc / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def softmax(problem: Softmax, inputs: Arrays, precision: Precision) -> dict[str, Array]:
    """y [outer,width,inner]."""
    x = inputs["x"].reshape(problem.outer, problem.width, problem.inner)
    y = np.empty(x.shape, precision)
    for outer, inner in blocks((problem.outer, problem.inner), problem.width):
        block = x[outer, :, inner].astype(np.float64)
        block *= problem.scale
        block -= block.max(axis=1, keepdims=True)
        np.exp(block, out=block)
        y[outer, :, inner] = block / block.sum(axis=1, keepdims=True)
    return {"y": y}


def log_sum_exp(problem: LogSumExp, inputs: Arrays, precision: Precision) -> dict[str, Array]:
    """lse [count]."""
    pairs = inputs["md"].reshape(-1, 2)
    unit = math.log(2) if problem.base == "2" else 1.0
    lse = np.empty(problem.count, precision)
    for block in blocks(lse.shape, cost=2):
        maximum, total = pairs[block].astype(np.float64).T
        lse[block] = (maximum + np.log(total)) / unit
    return {"lse": lse}
