"""Attention's backward pass, in both families."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudaops_cli import reference
from cudaops_cli.arrays import rounded
from tests.kernels import harness
from tests.kernels.attention_cases import (
    BANDS,
    DEPTHS,
    FAMILIES,
    HARD_KINDS,
    as_views,
    changed,
    check,
    check_fault_stays_in_its_entry,
    one_key_terms,
    small_cases,
    with_mask,
)
from tests.kernels.harness import DTYPES, few_examples

OP = "flash-attn-bwd"
each_family = pytest.mark.parametrize("family", FAMILIES)
both_sizes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def case(shape, dtype="float32", **options):
    return harness.case(OP, shape, dtype, **options)


def saved(case):
    """The case with the exact o and lse, rounded."""
    inputs = {name: x for name, x in case.inputs.items() if name != "do"}
    forward = harness.case_of("flash-attn", inputs, wanted=("o", "lse"), **case.call.options)
    results = reference.compute(forward.call, inputs)
    return changed(
        case, **{n: rounded(x, forward.call.outputs[n].dtype) for n, x in results.items()}
    )


@each_family
@pytest.mark.parametrize("length", [1, 127, 129])
def test_lengths(gpu, family, length):
    assert check(gpu, case(f"1,{length},20"), family).ran == family


@pytest.mark.parametrize(
    ("depth", "value_depth"), [(1, 1), (32, 33), (65, 80), (20, 129), (256, 256)]
)
def test_portable_depths(gpu, depth, value_depth):
    check(gpu, saved(case(f"B=1,Nq=70,Nk=67,d={depth},dv={value_depth}")), "portable")


def test_small_shared_memory(old_gpu):
    check(old_gpu, saved(case("1,40,256", causal=True)), "portable")


@pytest.mark.hopper
@both_sizes
@pytest.mark.parametrize(("depth", "value_depth"), [(32, 40), (64, 64), (72, 8), (128, 128)])
def test_hopper_depths(gpu, dtype, depth, value_depth):
    shape = f"B=1,Nq=140,Nk=270,d={depth},dv={value_depth}"
    assert check(gpu, saved(case(shape, dtype)), "hopper").ran == "hopper"


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ("1,9,132", "float32", {}),
        ("1,9,6", "float32", {}),
        ("B=1,N=9,d=8,dv=12", "bfloat16", {}),
        ("1,9,8", "float32", {"scale": 0}),
    ],
)
def test_what_hopper_does_not_suit(gpu, shape, dtype, options):
    assert check(gpu, saved(case(shape, dtype, **options)), None).ran == "portable"


@each_family
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_hard_values(gpu, family, kind):
    """The low scores also put a ragged last tile beside an lse far below -89."""
    assert check(gpu, case("1,130,32", kind=kind), family).ran == family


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
    """A faint channel or row in one head of the last entry."""
    faint = case("B=2,H=4,Hkv=2,N=70,d=8")
    faint.inputs[name][1, -1][part] *= 1e-7
    faint = saved(faint)
    got = harness.run(gpu, faint)
    portable = check(gpu, faint, "portable").outputs
    assert got.ran == "hopper+portable"
    for output, x in got.outputs.items():
        assert x[1, -1].tobytes() == portable[output][1, -1].tobytes()
        np.testing.assert_allclose(x, portable[output], atol=1e-4)


@each_family
def test_one_channel_far_above_the_rest(gpu, family):
    assert check(gpu, case("1,130,32", kind="outlier"), family).ran == "portable"


@pytest.mark.hopper
def test_scores_too_large_for_base_two_go_to_the_portable_kernels(gpu):
    peaked = case("1,70,32", scale=1e8)
    assert check(gpu, peaked, "hopper", **one_key_terms(peaked)).ran == "portable"


@each_family
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "do"])
def test_a_fault_stays_in_its_entry(gpu, family, name, value):
    check_fault_stays_in_its_entry(gpu, case("3,20,32"), family, name, value)


@each_family
@both_sizes
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("lengths", ["Nq=140,Nk=270", "Nq=270,Nk=140"])
def test_bands(gpu, family, dtype, band, lengths):
    check(gpu, saved(case(f"B=1,{lengths},d=8", dtype, **BANDS[band])), family)


@each_family
def test_rows_outside_the_band_get_zero_gradients(gpu, family):
    narrow = case("B=1,Nq=200,Nk=30,d=8", **BANDS["bottom-right"])
    assert (check(gpu, narrow, family).outputs["dq"][0, :170] == 0).all()
    outputs = check(gpu, case("B=1,Nq=30,Nk=200,d=8", causal=True), family).outputs
    assert (outputs["dk"][0, 30:] == 0).all()
    assert (outputs["dv"][0, 30:] == 0).all()


@each_family
@pytest.mark.parametrize("dtype", DTYPES)
def test_options_together(gpu, family, dtype):
    """On the emulator there are also more items than blocks, so each block takes several."""
    shape = "B=2,H=4,Hkv=2,Nq=130,Nk=140,d=24,dv=16"
    capped = case(shape, dtype, softcap=4, scale=-0.3, window=(20, 0))
    assert check(gpu, as_views(saved(capped), 8), family).ran == family


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 4, 40, 70), "bool"), ((40, 70), "float32"), ((2, 1, 1, 70), "bfloat16")],
)
def test_masks(gpu, shape, dtype):
    masked = with_mask(case("B=2,H=4,Hkv=2,Nq=40,Nk=70,d=8", softcap=5), shape, dtype)
    assert check(gpu, masked, None).ran == "portable"


def test_a_mask_so_low_that_lse_loses_the_sum(gpu):
    """Padding is often masked with the lowest finite number, which evens out all of a row."""
    plain = case("1,40,8")
    mask = np.zeros((40, 40), np.float32)
    mask[30:] = np.finfo(np.float32).min
    check(gpu, changed(plain, mask=mask), "portable")


@each_family
@both_sizes
def test_two_runs_give_the_same_bits(gpu, family, dtype):
    harness.check_same_bits(gpu, case("B=1,H=2,Hkv=1,N=150,d=16", dtype), family)


@each_family
@few_examples
@given(data=st.data())
def test_any_small_case(gpu, family, data):
    check(gpu, data.draw(small_cases(OP, DEPTHS[family])), family)
