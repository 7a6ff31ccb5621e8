"""Each float64 reference against PyTorch's values and autograd."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cudaops_cli import InputError, ops, reference
from cudaops_cli.arrays import spec_of

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def compute(op, inputs, **options):
    call = ops.find(op).validate({name: spec_of(x) for name, x in inputs.items()}, options)
    return reference.compute(call, inputs)


def leaves(inputs):
    return [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs.values()]


def gradients(result, dy, *tensors):
    return torch.autograd.grad(result, tensors, torch.tensor(dy, dtype=torch.float64))


def assert_same(got, *wanted, atol=1e-11):
    for (name, x), want in zip(got.items(), wanted, strict=True):
        np.testing.assert_allclose(x, want.detach(), 1e-11, atol, err_msg=name, strict=True)


def visible(queries, keys, causal=False, causal_align="top-left", window=(-1, -1), **_):
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    i = i + (keys - queries) * (causal_align == "bottom-right")
    left, right = (10**6 if bound < 0 else bound for bound in window)
    return (j >= i - left) & (j <= i + right) & ((j <= i) | (not causal))


def check_attention(inputs, mask=None, **options):
    q, k, v = tensors = leaves(inputs)
    bias = torch.where(visible(q.shape[-2], k.shape[-2], **options), 0.0, -torch.inf).double()
    if mask is not None:
        bias = bias + torch.tensor(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
        inputs = inputs | {"mask": mask}
    scale = options.get("scale", q.shape[-1] ** -0.5)
    k, v = (x.repeat_interleave(len(q[0]) // len(x[0]), 1) if x.ndim == 4 else x for x in (k, v))
    scores = scale * q @ k.mT
    if cap := options.get("softcap"):
        bias = bias + cap * torch.tanh(scores / cap) - scores
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        o = F.scaled_dot_product_attention(q, k, v, bias.expand(scores.shape), scale=scale)
    forward = compute("flash-attn", inputs, **options)
    assert_same(forward, o, (scores + bias).logsumexp(-1))

    inputs = inputs | normal(do=o.shape)
    wanted = gradients(o, inputs["do"], *tensors)
    assert_same(compute("flash-attn-bwd", inputs, **options), *wanted)
    saved = {name: x.astype(np.float32) for name, x in forward.items()}
    assert_same(compute("flash-attn-bwd", inputs | saved, **options), *wanted, atol=1e-4)


@settings(max_examples=60)
@given(
    st.tuples(*[st.integers(1, 3)] * 3),
    st.tuples(*[st.integers(1, 12)] * 4),
    st.fixed_dictionaries(
        {},
        optional={
            "scale": st.sampled_from([-0.5, 0.0, 1.0]),
            "causal": st.booleans(),
            "causal_align": st.just("bottom-right"),
            "window": st.tuples(st.integers(-1, 12), st.integers(-1, 12)),
            "softcap": st.just(1.5),
        },
    ),
)
def test_attention_options(heads, sizes, options):
    (batch, kv_heads, group), (queries, keys, d, dv) = heads, sizes
    q = (batch, kv_heads * group, queries, d)
    inputs = normal(q=q, k=(batch, kv_heads, keys, d), v=(batch, kv_heads, keys, dv))
    check_attention(inputs, **options)


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize(
    ("heads", "shape"),
    [((4,), shape) for shape in [(), (7,), (5, 1), (4, 5, 7), (2, 1, 1, 7), (2, 4, 5, 7)]]
    + [((), shape) for shape in [(5, 7), (2, 1, 7), (2, 5, 7)]],
)
def test_attention_masks(heads, shape, boolean):
    kv = (2, *(count // 2 for count in heads), 7, 3)
    mask = normal(mask=shape)["mask"]
    inputs = normal(q=(2, *heads, 5, 3), k=kv, v=kv)
    check_attention(inputs, np.asarray(mask > 0 if boolean else mask), causal=True, softcap=2.0)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "causal_align": "bottom-right"}, {"window": (300, 30), "softcap": 3.0}],
)
def test_attention_over_many_tiles(options):
    inputs = normal(q=(2, 2, 600, 4), k=(2, 1, 1100, 4), v=(2, 1, 1100, 3))
    check_attention(inputs, normal(mask=(600, 1100))["mask"] > -1, **options)


def test_attention_over_many_blocks_of_heads():
    check_attention(normal(q=(9, 60, 20, 8), k=(9, 20, 30, 8), v=(9, 20, 30, 8)))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


MARGINS = st.tuples(*[st.integers(0, 3)] * 4)


def padded(x, padding, value):
    top, left, bottom, right = padding
    return F.pad(x, (left, right, top, bottom), value=value)


def check_convolution(inputs, padding, **options):
    x, w, bias = leaves(inputs)
    try:
        y = F.conv2d(padded(x, padding, 0), w, bias, **options)
    except RuntimeError:
        with pytest.raises(InputError, match="larger than"):
            compute("conv-fwd", inputs, padding=padding, **options)
        return
    assert_same(compute("conv-fwd", inputs, padding=padding, **options), y)
    inputs = {"x": inputs["x"], "w": inputs["w"]} | normal(dy=y.shape)
    got = compute("conv-bwd", inputs, padding=padding, **options)
    assert_same(got, *gradients(y, inputs["dy"], x, w, bias), atol=1e-9)


@settings(max_examples=80)
@given(
    st.tuples(*[st.integers(1, 3)] * 4),
    pairs(1, 12),
    pairs(1, 4),
    pairs(1, 4),
    pairs(1, 3),
    MARGINS,
)
def test_convolution(counts, image, size, stride, dilation, padding):
    batch, groups, channels, filters = counts
    x, w = (batch, groups * channels, *image), (groups * filters, channels, *size)
    inputs = normal(x=x, w=w, bias=w[:1])
    check_convolution(inputs, padding, stride=stride, dilation=dilation, groups=groups)


@pytest.mark.parametrize("x", [(2, 16, 150, 140), (1, 16, 3, 16000), (300, 16, 9, 9)])
def test_convolution_over_many_blocks(x):
    check_convolution(normal(x=x, w=(2, 16, 3, 3), bias=2), (1, 2, 0, 1))


def check_pooling(x, y, inputs, **options):
    assert_same(compute("maxpool", inputs, **options), y)
    inputs = inputs | normal(dy=y.shape)
    assert_same(compute("maxpool-bwd", inputs, **options), *gradients(y, inputs["dy"], x))


@settings(max_examples=100)
@given(pairs(7, 12), pairs(1, 4), pairs(1, 4), pairs(1, 2), pairs(0, 2), st.booleans())
def test_pooling_with_ties_and_nans(image, size, stride, dilation, padding, ceil_mode):
    padding = tuple(min(margin, side // 2) for margin, side in zip(padding, size, strict=True))
    values = normal(x=(2, 3, *image))["x"].round()
    values[values == -2] = np.nan
    (x,) = leaves({"x": values})
    options = {"stride": stride, "dilation": dilation, "padding": padding, "ceil_mode": ceil_mode}
    check_pooling(x, F.max_pool2d(x, size, **options), {"x": values}, size=size, **options)


@settings(max_examples=150)
@given(pairs(1, 6), pairs(1, 4), pairs(1, 3), pairs(1, 3), MARGINS)
def test_pooling_takes_any_padding_that_leaves_an_element(image, size, stride, dilation, padding):
    inputs = normal(x=(2, *image))
    (x,) = leaves(inputs)
    framed = padded(x, padding, -torch.inf)
    assume(all(dilation[i] * (size[i] - 1) < framed.shape[i + 1] for i in (0, 1)))
    y = F.max_pool2d(framed, size, stride, dilation=dilation)
    options = {"size": size, "stride": stride, "dilation": dilation, "padding": padding}
    if y.isfinite().all():
        check_pooling(x, y, inputs, **options)
    else:
        with pytest.raises(InputError, match="no element"):
            compute("maxpool", inputs, **options)


def test_pooling_over_many_blocks():
    inputs = normal(x=(70, 64, 65))
    (x,) = leaves(inputs)
    check_pooling(x, F.max_pool2d(x, 2), inputs)


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_gelu_backward(approximate):
    inputs = {"x": np.linspace(-15, 15, 70001, dtype=np.float32)}
    (x,) = leaves(inputs)
    inputs |= normal(dy=x.shape)
    wanted = gradients(F.gelu(x, approximate=approximate), inputs["dy"], x)
    assert_same(compute("gelu-bwd", inputs, approximate=approximate), *wanted)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((), -1), ((5,), 0), ((3, 4, 5), 0), ((3, 4, 5), -2), ((300, 1000), 1), ((2, 300, 1000), 1)],
)
def test_softmax(shape, axis):
    inputs = normal(x=shape)
    (x,) = leaves(inputs)
    assert_same(compute("softmax", inputs, axis=axis, scale=-0.7), (-0.7 * x).softmax(axis))


@pytest.mark.parametrize(("base", "unit"), [("2", np.log(2)), ("e", 1)])
def test_lse(base, unit):
    rows = torch.tensor(normal(x=(3, 5, 40))["x"])
    top = rows.amax(-1, keepdim=True)
    md = torch.cat([top, (rows - top).exp().sum(-1, keepdim=True)], -1).numpy()
    got = compute("lse", {"md": md}, base=base)
    assert_same(got, rows.double().logsumexp(-1) / unit, atol=1e-6)
