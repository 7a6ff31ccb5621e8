"""Attention at sizes that only a real GPU can run. PyTorch holds the data and works in float64."""

import pytest

import cudaops_cli as ops
from tests.kernels.attention_cases import FAMILIES
from tests.kernels.libraries import Torch

pytestmark = [pytest.mark.large, pytest.mark.parametrize("family", FAMILIES)]


@pytest.fixture
def torch():
    library = Torch().torch
    library.manual_seed(0)
    yield library
    library.cuda.empty_cache()


def both_passes(q, k, v, do, family, **options):
    o, lse = ops.flash_attn(q, k, v, return_lse=True, kernel=family, **options)
    return o, *ops.flash_attn_bwd(q, k, v, do, o, lse, kernel=family, **options)


def by_pytorch(torch, q, k, v, do, causal=False):
    """o, dq, dk and dv of [batch, row, channel] tensors, in their type, a few queries at a time."""
    leaves = [x[:, None].detach().requires_grad_() for x in (q, k, v)]
    rows, parts = torch.arange(q.shape[1], device="cuda"), []
    for span in rows.split(4096):
        mask = span[:, None] >= rows if causal else None
        o = torch.nn.functional.scaled_dot_product_attention(
            leaves[0][:, :, span], *leaves[1:], mask
        )
        o.backward(do[:, None, span])
        parts.append(o.detach())
    return [x[:, 0] for x in (torch.cat(parts, dim=2), *(x.grad for x in leaves))]


def errors(results, exact):
    return [float((x - y).norm() / y.norm()) for x, y in zip(results, exact, strict=True)]


def check(torch, results, inputs, **options):
    exact = by_pytorch(torch, *(x.double() for x in inputs), **options)
    plain = errors(by_pytorch(torch, *inputs, **options), exact)
    for error, peer in zip(errors(results, exact), plain, strict=True):
        assert error <= max(2 * peer, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (70_000, 8, 32)),
        ("float32", (2**19 + 8, 128, 32)),
        ("bfloat16", (2**19 + 8, 128, 32)),
    ],
    ids=["batch-above-65535", "float32-above-2^31", "bfloat16-above-2^31"],
)
def test_huge_batches(torch, family, dtype, shape):
    """One tensor serves as all four inputs, to spare memory."""
    x = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda").uniform_(-0.5, 0.5)
    # The results, and for Hopper in float32 the split inputs too.
    if torch.cuda.mem_get_info()[0] < 8.3 * x.nbytes:
        pytest.skip("needs more GPU memory")
    ends = [*range(8), *range(-16, 0)]
    results = both_passes(x, x, x, x, family)
    check(torch, [y[ends] for y in results], [x[ends]] * 4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [32, 64, 128])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_many_items_for_each_block(torch, family, dtype, head_dim, causal):
    """There are enough heads that the fused kernel is chosen wherever it applies."""
    inputs = torch.randn(4, 96, 1000, head_dim, device="cuda").to(getattr(torch, dtype))
    results = both_passes(*inputs, family, causal=causal)
    check(torch, results, inputs, causal=causal)
    assert all(map(torch.equal, results, both_passes(*inputs, family, causal=causal)))


def test_no_drift_over_32768_positive_rows(torch, family):
    inputs = torch.rand(4, 1, 32768, 64, device="cuda")
    results, exact = both_passes(*inputs, family), by_pytorch(torch, *inputs.double())
    o, _, dk, dv = errors(results, exact)
    assert max(o, dk, dv) < 1e-6
    # dQ cancels to about zero from terms that sum to scale * (d / 4) * (1 / 2) = 1.
    assert (results[1] - exact[1]).square().mean().sqrt() < 1e-6
