"""The GELU gradient kernel."""

import numpy as np
import pytest

from cudaops_cli import reference
from tests.kernels.harness import DTYPES, case, case_of, check, check_every_plan, run

FORMS = ("tanh", "none")


def slopes(x, form):
    x = np.asarray(x, np.float32)
    return case_of("gelu-bwd", {"x": x, "dy": np.ones_like(x)}, approximate=form)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_block_size(gpu, dtype, form):
    check_every_plan(gpu, case("gelu-bwd", "3,7,401", dtype, approximate=form))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("count", [1, 3, 4, 7, 8, 9, 2047, 2048, 2049])
def test_the_tail_is_written(gpu, dtype, count):
    check(gpu, case("gelu-bwd", f"1,1,{count}", dtype))


@pytest.mark.parametrize("form", FORMS)
def test_far_from_zero_the_slope_is_zero_or_one(gpu, form):
    far = np.array([12, 100, 1e20, 3e38, np.inf])
    dx = run(gpu, slopes([*far, *-far], form)).outputs["dx"]
    np.testing.assert_allclose(dx, [1] * 5 + [0] * 5, rtol=0, atol=1e-30)


@pytest.mark.parametrize("form", FORMS)
def test_nan_is_not_hidden(gpu, form):
    dx = run(gpu, slopes([0, np.nan, 0, 0, np.nan], form)).outputs["dx"]
    np.testing.assert_allclose(dx, [0.5, np.nan, 0.5, 0.5, np.nan], rtol=1e-6)


def test_the_exact_form_at_minus_six(gpu):
    assert run(gpu, slopes([-6], "none")).outputs["dx"][0] == pytest.approx(-3.546871e-8, 1e-5, 0)


@pytest.mark.parametrize(("form", "lowest"), [("tanh", -9.5), ("none", -13)])
def test_the_left_tail_keeps_its_digits(gpu, form, lowest):
    tail = slopes(np.linspace(lowest, -1, 999), form)
    want = reference.compute(tail.call, tail.inputs)["dx"]
    np.testing.assert_allclose(run(gpu, tail).outputs["dx"], want, rtol=2e-5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["normal", "negative", "tiny", "huge", "tails", "inf"])
def test_hard_values(gpu, form, kind):
    check(gpu, case("gelu-bwd", "2,10,101", kind=kind, approximate=form))
