"""The memory-bound kernels on tensors of more than 2**31 elements.

A small case is judged as usual, and then repeated until it is that large: every repeat must give
the same bits. No case's size is a power of two, so an offset that wraps lands on other data.
"""

import numpy as np
import pytest

import cudaops_cli as ops
from cudaops_cli.ops import limits
from tests.kernels.harness import case, check
from tests.kernels.libraries import Torch

pytestmark = pytest.mark.large

OVERLAPPING = {"size": 3, "stride": 2, "padding": 1}
POOLING = [
    ("3,112,112", OVERLAPPING),
    ("3,11,13", {"size": 4, "stride": 1, "padding": 2}),  # More than 2**31 threads.
    ("3,8,96", {"size": "2,32"}),
]
CASES = [
    ("gelu-bwd", "3,7,101", {}),
    ("lse", "3,101,2", {}),
    *(("softmax", f"3,64,{width}", {}) for width in (3, 33, 1024, 8192, 50257)),
    *(("softmax", f"3,1,{width}", {}) for width in (262144, 1000000)),
    *(("softmax", f"3,{width},100", {"axis": 1}) for width in (10, 1100)),
    *((op, shape, options) for op in ("maxpool", "maxpool-bwd") for shape, options in POOLING),
]


@pytest.fixture
def torch():
    library = Torch().torch
    if library.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    yield library
    library.cuda.empty_cache()


@pytest.mark.parametrize(("op", "shape", "options"), CASES, ids=[":".join(x[:2]) for x in CASES])
def test_every_repeat_gives_the_same_bits(gpu, torch, op, shape, options):
    small = case(op, shape, "float16", **options)
    (want,) = check(gpu, small).outputs.values()
    repeats = 2**31 // max(x.size for x in small.inputs.values()) + 2
    inputs = [torch.from_numpy(x).cuda().repeat(repeats, 1, 1) for x in small.inputs.values()]
    got = torch.as_tensor(getattr(ops, op.replace("-", "_"))(*inputs, **options), device="cuda")
    assert (got.view(repeats, -1) == torch.from_numpy(want).cuda().view(-1)).all()


def test_a_row_of_a_billion_like_values_does_not_drift(torch):
    period = np.random.default_rng(0).random(1001, np.float32)
    repeats = limits.LENGTH // period.size
    want = np.exp(np.float64(period)) / (np.exp(np.float64(period)).sum() * repeats)
    y = torch.as_tensor(ops.softmax(torch.from_numpy(period).cuda().repeat(repeats)), device="cuda")
    for extreme in y.view(repeats, -1).aminmax(dim=0):
        np.testing.assert_allclose(extreme.cpu().numpy(), want, rtol=1e-6)
