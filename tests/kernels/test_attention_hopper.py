"""The Hopper forward kernel's own: its variants, its parts, and what it hands to the fallback."""

import numpy as np
import pytest

from cudaops_cli import kernels, ops
from cudaops_cli.ops import sizes
from tests.kernels import harness
from tests.kernels.attention_cases import BANDS, as_views, changed, check

pytestmark = pytest.mark.hopper


def case(shape, dtype="float32", **options):
    return harness.case("flash-attn", shape, dtype, wanted=("o", "lse"), **options)


def who_ran(gpu, case):
    """Check every Hopper plan, and give the set of families that did the work."""
    terms = {"lse": np.ones(case.call.outputs["lse"].shape)}
    return {x.ran for x in harness.check_every_plan(gpu, case, "hopper", terms=terms).values()}


def first_plan(shape, dtype="float32", **options):
    call = sizes.from_shape(ops.find("flash-attn"), shape, options, dtype)
    return next(kernels.plans(call.problem, harness.H100))


def sources(plan):
    return [launch.kernel.source.rpartition("/")[2] for launch in plan.launches]


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        *(("float32", d, dv) for d, dv in [(32, 4), (36, 64), (64, 68), (128, 128)]),
        *(("bfloat16", d, dv) for d, dv in [(32, 8), (40, 64), (128, 72), (136, 256)]),
        ("float16", 64, 64),
    ],
)
def test_head_sizes(gpu, dtype, head_dim, value_dim):
    shape = f"B=3,Nq=200,Nk=270,d={head_dim},dv={value_dim}"
    assert who_ran(gpu, case(shape, dtype)) == {"hopper"}


def test_it_leaves_odd_scales_to_the_portable_kernel(gpu):
    for scale in (0, -1, 1e-13):
        assert check(gpu, case("1,40,8", scale=scale), None).ran == "portable"


@pytest.mark.parametrize(
    ("shape", "presplit"),
    [
        ("13600,128,32", False),
        ("2000,256,64", False),
        ("30,8192,32", True),
        ("100,2048,64", True),
        ("B=64,H=8,Nq=1,Nk=8192,d=64", False),
    ],
)
def test_keys_are_split_beforehand_if_many_blocks_read_them(shape, presplit):
    assert ("split_kv.cu" in sources(first_plan(shape))) == presplit


@pytest.mark.parametrize(
    ("heads", "keys", "cut"), [(66, 1024, True), (67, 1024, False), (66, 1023, False)]
)
def test_keys_are_cut_into_parts_if_the_gpu_would_idle(heads, keys, cut):
    plan = first_plan(f"B={heads},Nq=1,Nk={keys},d=128", "bfloat16")
    assert ("combine.cu" in sources(plan)) == cut


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("B=1,H=4,Hkv=1,Nq=1,Nk=2100,d=32", {}),
        ("B=2,Nq=70,Nk=1100,d=24", BANDS["bottom-right"]),
        ("B=1,Nq=3,Nk=2100,d=32", {"window": (1600, 0), "causal_align": "bottom-right"}),
    ],
)
def test_parts(gpu, dtype, shape, options):
    few = case(shape, dtype, **options)
    assert all("combine.cu" in sources(plan) for plan in harness.plans(gpu, few, "hopper"))
    assert who_ran(gpu, few) == {"hopper"}
    harness.check_same_bits(gpu, few, "hopper")


@pytest.mark.parametrize(
    ("shape", "dtype", "short"),
    [
        ("B=160,Nq=512,Nk=128,d=64", "float32", True),
        ("160,129,64", "float32", False),
        ("160,128,68", "float32", False),
        ("B=160,Nq=64,Nk=128,d=64", "bfloat16", True),
        ("B=160,Nq=65,Nk=128,d=64", "bfloat16", False),
        ("B=160,Nq=513,Nk=128,d=64", "float32", False),
        ("B=160,Nq=15,Nk=128,d=64", "float32", False),
    ],
)
def test_which_problems_are_short(shape, dtype, short):
    assert ("forward_short.cu" in sources(first_plan(shape, dtype))) == short


@pytest.mark.parametrize("band", [{}, *BANDS.values()], ids=["none", *BANDS])
@pytest.mark.parametrize(
    "shape", ["3,128,64", "B=2,H=4,Hkv=2,Nq=300,Nk=77,d=24", "B=2,Nq=16,Nk=50,d=60,dv=12"]
)
def test_keys_in_one_tile(gpu, shape, band):
    assert who_ran(gpu, case(shape, **band)) == {"hopper"}


def test_a_fault_in_one_part_reaches_the_portable_kernel(gpu):
    few = case("B=2,Nq=2,Nk=1100,d=32")
    few.inputs["v"][1, 1000, 0] = np.inf
    assert who_ran(gpu, few) == {"hopper+portable"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("band", [{}, *BANDS.values()], ids=["none", *BANDS])
def test_grouped_heads_and_bands(gpu, dtype, band):
    assert who_ran(gpu, case("B=2,H=4,Hkv=2,Nq=210,Nk=280,d=8", dtype, **band)) == {"hopper"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [100, 200])
def test_soft_cap(gpu, dtype, length):
    assert who_ran(gpu, case(f"2,{length},32", dtype, softcap=4, causal=True)) == {"hopper"}


@pytest.mark.parametrize(("dtype", "padding"), [("float32", 4), ("bfloat16", 8)])
def test_views(gpu, dtype, padding):
    assert who_ran(gpu, as_views(case("B=2,H=4,Hkv=2,N=70,d=16", dtype), padding)) == {"hopper"}


@pytest.mark.parametrize("kind", ["low-scores", "tiny", "huge", "unbalanced", "positive"])
def test_magnitude_alone_needs_no_fallback(gpu, kind):
    assert who_ran(gpu, case("1,300,32", kind=kind)) == {"hopper"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("growth", [0.02, 0.5])
def test_scores_that_grow_from_tile_to_tile(gpu, dtype, growth):
    rising = case("B=5,Nq=8,Nk=600,d=64", dtype)
    rising.inputs["q"][..., 0] = 8
    rising.inputs["k"][..., 0] = growth * np.arange(600)
    assert who_ran(gpu, rising) == {"hopper"}


@pytest.mark.parametrize("factors", [(1, 1e3, 1e-3, 1), (0, 1, 0, 1e-2), (1e-30, 1e-30, 0, 1e-29)])
def test_each_tile_of_values_has_its_own_scale(gpu, factors):
    uneven = case("B=5,Nq=8,Nk=512,d=32", scale=0.01)
    uneven.inputs["v"] *= np.repeat(np.float32(factors), 128)[:, None]
    assert who_ran(gpu, uneven) == {"hopper"}


def test_zeros_need_no_fallback(gpu):
    zeros = case("5,140,32")
    zeros.inputs["q"][0] = zeros.inputs["k"][1] = zeros.inputs["v"][2] = 0
    zeros.inputs["v"][3, :, 5] = zeros.inputs["q"][4, 7] = 0
    assert who_ran(gpu, zeros) == {"hopper"}


@pytest.mark.parametrize("length", [65, 129])
def test_one_tiny_value_in_a_tile_of_one_row_needs_no_fallback(gpu, length):
    chance = case(f"2,{length},64")
    chance.inputs["v"][1, -1, 7] = 1e-7
    assert who_ran(gpu, chance) == {"hopper"}


def tiny_channel(q, k, v):
    v[:, 21] *= 1e-9


def huge_value_that_no_query_weighs(q, k, v):
    q[:, 0], k[5, 0], v[5] = 10, -100, 1e10


def huge_key_channel_that_no_query_uses(q, k, v):
    q[:, 3] = 0
    k[:, 3] *= 1e9


def huge_query_channel_that_no_key_uses(q, k, v):
    huge_key_channel_that_no_query_uses(k, q, v)


@pytest.mark.parametrize(
    "spoil",
    [
        tiny_channel,
        huge_value_that_no_query_weighs,
        huge_key_channel_that_no_query_uses,
        huge_query_channel_that_no_key_uses,
    ],
)
@pytest.mark.parametrize("length", [100, 140])
def test_what_the_split_cannot_hold_goes_to_the_portable_kernel(gpu, spoil, length):
    mixed = case(f"3,{length},32")
    spoil(*(mixed.inputs[name][1] for name in "qkv"))
    assert who_ran(gpu, mixed) == {"hopper+portable"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_that_the_band_hides_stays_hidden(gpu, dtype):
    causal = case("1,140,32", dtype, causal=True)
    k = causal.inputs["k"].copy()
    k[0, 100, 0] = np.nan
    o = harness.run(gpu, changed(causal, k=k)).outputs["o"].astype(np.float32)
    assert np.isfinite(o[0, :100]).all()
    assert np.isnan(o[0, 100:]).all()
