"""Attention's backward pass, in every family."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudaops_cli import kernels, ops, reference
from cudaops_cli.arrays import rounded
from cudaops_cli.ops import sizes
from cudaops_cli.ops.attention import forward_of
from tests.kernels import harness
from tests.kernels.attention_cases import (
    BANDS,
    DEPTHS,
    FAMILIES,
    HARD_KINDS,
    TENSOR_CORES,
    as_views,
    changed,
    check,
    check_fault_stays_in_its_entry,
    one_key_terms,
    small_cases,
    with_mask,
)
from tests.kernels.harness import few_examples

OP = "flash-attn-bwd"
each_family = pytest.mark.parametrize("family", FAMILIES)
both_sizes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
WAYS = [
    ("portable", "fma", "float32"),
    ("portable", "fma", "bfloat16"),
    ("hopper", "two passes", "float32"),
    ("hopper", "two passes", "bfloat16"),
    ("hopper", "fused", "bfloat16"),
    ("mma", "two passes", "float32"),
    ("mma", "two passes", "bfloat16"),
]
NARROW_WAYS = [way for way in WAYS if way[2] == "bfloat16"]
SHORT_WAYS = [("hopper", "short", dtype) for dtype in ("float32", "bfloat16")]


def each_of(ways):
    marks = {"portable": (), "mma": (), "hopper": pytest.mark.hopper}
    return pytest.mark.parametrize(
        ("family", "variant", "dtype"), [pytest.param(*way, marks=marks[way[0]]) for way in ways]
    )


def case(shape, dtype="float32", **options):
    return harness.case(OP, shape, dtype, **options)


def saved(case):
    """The case with the exact o and lse, rounded."""
    forward = forward_of(case.call, case.call.inputs)
    results = reference.compute(forward, case.inputs)
    return changed(case, **{n: rounded(x, forward.outputs[n].dtype) for n, x in results.items()})


@each_family
@pytest.mark.parametrize("length", [1, 127, 129, 1000])
def test_lengths(gpu, family, length):
    ran = check(gpu, case(f"1,{length},20"), family).ran
    assert ran == family or length == 1  # A dK of zeros cannot be told from one that underflowed.


@each_of(NARROW_WAYS)
@pytest.mark.parametrize("length", [1, 127, 129])
def test_lengths_in_16_bits(gpu, family, variant, dtype, length):
    check(gpu, saved(case(f"1,{length},24", dtype)), family, variant)


@each_of(SHORT_WAYS)
@pytest.mark.parametrize("shape", ["B=5,H=2,N=70,d=32", "B=11,H=1,N=50,d=40"])
def test_a_block_goes_on_to_further_short_heads(gpu, family, variant, dtype, shape):
    many = saved(case(shape, dtype))
    few_blocks = kernels.plans(many.call.problem, gpu.traits._replace(multiprocessors=2))
    got = harness.run(gpu, many, next(x for x in few_blocks if x.variant == variant)).outputs
    for name, x in check(gpu, many, family, variant).outputs.items():
        assert got[name].tobytes() == x.tobytes()


@each_of(SHORT_WAYS)
@pytest.mark.parametrize("band", [{}, *BANDS.values()], ids=["full", *BANDS])
@pytest.mark.parametrize(
    "sizes", ["Nq=49,Nk=64,d=32", "Nq=128,Nk=77,d=40,dv=64", "Nq=3,Nk=128,d=64"]
)
def test_short_heads(gpu, family, variant, dtype, sizes, band):
    check(gpu, as_views(saved(case(f"B=2,H=2,{sizes}", dtype, **band)), 8), family, variant)


@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(1, 1), (32, 33), (65, 80), (20, 129), (256, 256)]
)
def test_portable_head_sizes(gpu, head_dim, value_dim):
    check(gpu, saved(case(f"B=1,Nq=70,Nk=67,d={head_dim},dv={value_dim}")), "portable")


def test_small_shared_memory(old_gpu):
    check(old_gpu, saved(case("1,40,256", causal=True)), "portable")


@pytest.mark.hopper
@pytest.mark.long_tail
@both_sizes
@pytest.mark.parametrize(("head_dim", "value_dim"), [(32, 40), (64, 64), (72, 8), (128, 128)])
def test_hopper_head_sizes(gpu, dtype, head_dim, value_dim):
    shape = f"B=1,Nq=140,Nk=270,d={head_dim},dv={value_dim}"
    outcomes = harness.check_every_plan(gpu, saved(case(shape, dtype)), "hopper")
    assert {outcome.ran for outcome in outcomes.values()} == {"hopper"}
    assert ("fused" in outcomes) == (dtype == "bfloat16" and head_dim <= 64)


@pytest.mark.hopper
@pytest.mark.parametrize("softcap", [None, 30])
@pytest.mark.parametrize(
    "sizes",
    [
        "H=3,Nq=192,Nk=129",
        "H=4,Hkv=2,Nq=200,Nk=256",  # Two slabs of each last tile lie in the next head's rows.
        "H=3,Nq=449,Nk=390",
    ],
)
def test_three_consumers_give_the_bits_of_two(gpu, sizes, softcap):
    problem = saved(case(f"B=1,{sizes},d=20", softcap=softcap))
    two, three = (check(gpu, problem, "hopper", x) for x in ("two passes", "two passes, tall"))
    assert two.ran == three.ran == "hopper"
    for name, result in two.outputs.items():
        np.testing.assert_array_equal(three.outputs[name], result)


@pytest.mark.parametrize(
    ("shape", "variant"),
    [
        ("300,2048,32", "two passes, tall"),
        ("2000,512,32", "two passes, tall"),
        ("6400,256,32", "two passes"),
        ("1,4096,32", "two passes"),
    ],
)
def test_a_third_consumer_comes_unless_too_many_would_idle(shape, variant):
    problem = sizes.from_shape(ops.find(OP), shape, {}, "float32").problem
    assert kernels.choose(problem, harness.H100).variant == variant


@pytest.mark.parametrize(
    ("shape", "options", "variant"),
    [
        ("B=50,N=1024,d=64", {}, "fused"),  # Three steps a block for each work tile in a head.
        ("B=49,N=1024,d=64", {}, "two passes"),
        ("B=88,N=1024,d=64", {"causal": True}, "fused"),
        ("B=87,N=1024,d=64", {"causal": True}, "two passes"),
        ("B=25,H=2,Hkv=1,N=1024,d=64", {}, "fused"),
        ("B=132,Nq=4096,Nk=128,d=64", {}, "fused"),  # A work tile for each block.
        ("B=131,Nq=4096,Nk=128,d=64", {}, "two passes"),
        ("B=50,N=1024,d=72", {}, "two passes"),
        ("B=264,N=128,d=64", {}, "short"),  # Two heads for each multiprocessor.
        ("B=265,N=128,d=64", {}, "two passes"),
        ("B=9000,N=64,d=64", {}, "short"),
        ("B=1,H=2,Hkv=1,N=64,d=64", {}, "two passes"),
    ],
)
def test_each_kernel_comes_first_where_it_pays(shape, options, variant):
    problem = sizes.from_shape(ops.find(OP), shape, options, "bfloat16").problem
    assert kernels.choose(problem, harness.H100).variant == variant


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("B=1,H=2,Hkv=1,Nq=200,Nk=400,d=64", {}),
        ("B=1,H=2,Hkv=1,N=390,d=8", {"causal": True}),
        ("B=1,Nq=650,Nk=520,d=8", {"window": (140, 3), "causal_align": "bottom-right"}),
        ("B=1,Nq=650,Nk=130,d=8", {"window": (70, 3)}),  # The last queries see no key.
        ("B=1,Nq=130,Nk=520,d=8", {"window": (70, 3), "causal_align": "bottom-right"}),
        ("B=3,H=8,Hkv=1,Nq=130,Nk=130,d=8", {}),  # Two heads together and then one.
    ],
)
def test_every_place_in_the_ordered_accumulation(gpu, shape, options):
    check(gpu, saved(case(shape, "bfloat16", **options)), "hopper", "fused")


@pytest.mark.hopper
@pytest.mark.gpu_only
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [32, 64])
def test_the_accumulation_keeps_its_order_when_blocks_run_side_by_side(gpu, head_dim, causal):
    """On the emulator the first block takes every work tile, and so never waits."""
    crowded = saved(
        case(
            f"B=2,H=6,Hkv=3,Nq=512,Nk=3000,d={head_dim}",
            "bfloat16",
            causal=causal,
            causal_align="bottom-right",
        )
    )
    check(gpu, crowded, "hopper", "fused")
    for _ in range(10):
        harness.check_same_bits(gpu, crowded, "hopper", "fused")


def test_a_scale_of_zero_goes_to_the_portable_kernels(gpu):
    assert check(gpu, saved(case("1,9,8", scale=0)), None).ran == "portable"


@each_family
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_hard_values(gpu, family, kind):
    """The low scores also put a ragged last tile beside an lse far below -89."""
    assert check(gpu, case("1,130,32", kind=kind), family).ran == family


@each_of(NARROW_WAYS)
def test_a_ragged_tile_beside_a_low_lse_in_16_bits(gpu, family, variant, dtype):
    low = saved(case("1,130,32", dtype, kind="low-scores"))
    assert low.inputs["lse"].max() < -89
    check(gpu, low, family, variant)


@each_family
@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_any_size_of_upstream_gradient(gpu, family, factor):
    plain = case("1,70,32")
    scaled = changed(plain, do=plain.inputs["do"] * np.float32(factor))
    assert check(gpu, scaled, family).ran == family


@each_family
def test_every_row_of_dq_is_accurate_when_upstream_rows_differ_widely(gpu, family):
    """They do in training, where some tokens are predicted almost perfectly or are padding."""
    uneven = case("1,70,32")
    uneven.inputs["do"][0] *= np.append(np.logspace(0, -12, 69), 0).astype(np.float32)[:, None]
    outcome = check(gpu, uneven, family)
    exact = reference.compute(uneven.call, uneven.inputs)["dq"]
    error = np.linalg.norm(outcome.outputs["dq"] - exact, axis=-1)
    assert (error <= 2e-5 * np.linalg.norm(exact, axis=-1)).all()
    assert outcome.ran == family


@each_family
def test_late_keys_are_accurate_when_late_upstream_rows_are_small_or_zero(gpu, family):
    uneven = case("1,192,32", causal=True)
    uneven.inputs["do"][0] *= np.float32([1, 1e-15, 0]).repeat(64)[:, None]
    outcome = check(gpu, uneven, family)
    exact = reference.compute(uneven.call, uneven.inputs)
    for name in ("dk", "dv"):
        got, want = outcome.outputs[name][0, 64:], exact[name][0, 64:]
        assert np.linalg.norm(got - want) < 2e-6 * np.linalg.norm(want)
        assert (got[64:] == 0).all()
    assert outcome.ran == family


@each_family
def test_one_key_takes_nearly_all_the_weight(gpu, family):
    """Its value is small, as that of a real model's attention sink is."""
    sink = case("B=1,Nq=64,Nk=1024,d=32")
    sink.inputs["q"][..., 0] = 3
    sink.inputs["k"][0, 0, 0] = 40
    sink.inputs["v"][0, 0] *= 1e-3
    assert check(gpu, sink, family).ran == family


@pytest.mark.hopper
@pytest.mark.parametrize(("factor", "ran"), [(1, "hopper"), (1e22, "portable")])
def test_values_without_weight_that_dwarf_the_rest(gpu, factor, ran):
    """Past a ratio of about 1e33 their dP, in the unit of the others' dS, could overflow."""
    dwarfed = case("B=1,Nq=64,Nk=128,d=32")
    dwarfed.inputs["q"][..., 0] = 3
    dwarfed.inputs["k"][0, 64:, 0] = -1000
    dwarfed.inputs["v"][0, :64] *= 1e-20
    dwarfed.inputs["v"][0, 64:] *= factor
    assert check(gpu, saved(dwarfed), "hopper", "two passes").ran == ran


@each_family
@pytest.mark.parametrize("lengths", ["Nq=4,Nk=8192", "Nq=8192,Nk=4", "N=200"])
def test_positive_values(gpu, family, lengths):
    positive = case(f"B=1,{lengths},d=32", kind="positive")
    # The terms of dQ, scale * P * dP * K, all have one sign, and so have those with delta that
    # cancel them. Both sum to about scale * (d / 4) * (1 / 2).
    check(gpu, positive, family, dq=np.full(positive.inputs["q"].shape, 32**0.5 / 8))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "part"),
    [*((name, np.s_[:, 2]) for name in ("q", "k", "v", "do")), *((name, 69) for name in "qkv")],
)
def test_what_the_split_cannot_hold_goes_to_the_portable_kernels(gpu, name, part):
    """A tiny channel or row in one head of the last entry."""
    tiny = case("B=2,H=4,Hkv=2,N=70,d=8")
    tiny.inputs[name][1, -1][part] *= 1e-7
    tiny = saved(tiny)
    got = harness.run(gpu, tiny)
    portable = check(gpu, tiny, "portable").outputs
    assert got.ran == "hopper+portable"
    for output, x in got.outputs.items():
        assert x[1, -1].tobytes() == portable[output][1, -1].tobytes()
        np.testing.assert_allclose(x, portable[output], atol=1e-4)


@pytest.mark.parametrize("family", TENSOR_CORES)
@pytest.mark.parametrize("name", ["q", "k", "v", "do"])
@pytest.mark.parametrize(("channels", "held"), [(np.s_[7], True), (np.s_[1:], False)])
def test_tiny_values_in_a_slab_of_one_row(gpu, family, name, channels, held):
    """One of them is chance. Where most are, the others have set a scale that does not suit."""
    tiny = case("1,129,32")
    tiny.inputs[name][0, -1, channels] *= 1e-7
    assert check(gpu, saved(tiny), family).ran == (family if held else "portable")


@each_family
def test_one_channel_far_above_the_rest(gpu, family):
    assert check(gpu, case("1,130,32", kind="outlier"), family).ran == "portable"


@pytest.mark.hopper
def test_scores_too_large_for_base_two_go_to_the_portable_kernels(gpu):
    peaked = case("1,70,32", scale=1e8)
    assert check(gpu, peaked, "hopper", **one_key_terms(peaked)).ran == "portable"


@each_of(WAYS + SHORT_WAYS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "do"])
def test_a_fault_stays_in_its_entry(gpu, family, variant, dtype, name, value):
    check_fault_stays_in_its_entry(gpu, case("3,20,32", dtype), family, name, value, variant)


@each_of(WAYS)
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("lengths", ["Nq=140,Nk=270", "Nq=270,Nk=140"])
def test_bands(gpu, family, variant, dtype, band, lengths):
    check(gpu, saved(case(f"B=1,{lengths},d=8", dtype, **BANDS[band])), family, variant)


@each_of(WAYS)
def test_rows_outside_the_band_get_zero_gradients(gpu, family, variant, dtype):
    narrow = case("B=1,Nq=200,Nk=30,d=8", dtype, **BANDS["bottom-right"])
    assert (check(gpu, narrow, family, variant).outputs["dq"][0, :170] == 0).all()
    outputs = check(gpu, case("B=1,Nq=30,Nk=200,d=8", dtype, causal=True), family, variant).outputs
    assert (outputs["dk"][0, 30:] == 0).all()
    assert (outputs["dv"][0, 30:] == 0).all()


@pytest.mark.long_tail
@each_of([*WAYS, *((family, variant, "float16") for family, variant, _ in NARROW_WAYS)])
def test_options_together(gpu, family, variant, dtype):
    """On the emulator there are also more work tiles than blocks, so each block takes several."""
    shape = "B=2,H=4,Hkv=2,Nq=130,Nk=140,d=24,dv=16"
    capped = case(shape, dtype, softcap=4, scale=-0.3, window=(20, 0))
    assert check(gpu, as_views(saved(capped), 8), family, variant).ran == family


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 4, 40, 70), "bool"), ((40, 70), "float32"), ((2, 1, 1, 70), "bfloat16")],
)
def test_masks(gpu, shape, dtype):
    masked = with_mask(case("B=2,H=4,Hkv=2,Nq=40,Nk=70,d=8", softcap=5), shape, dtype)
    check(gpu, masked, "portable")


@each_of(WAYS)
def test_two_runs_give_the_same_bits(gpu, family, variant, dtype):
    harness.check_same_bits(gpu, case("B=1,H=2,Hkv=1,N=150,d=16", dtype), family, variant)


@each_family
@few_examples
@given(data=st.data())
def test_any_small_case(gpu, family, data):
    small = data.draw(small_cases(OP, DEPTHS[family]))
    for plan in harness.plans(gpu, small, family):
        check(gpu, small, family, plan.variant)
