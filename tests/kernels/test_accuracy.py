"""The assertion that all kernel tests rest on passes honest results, and fails the rest."""

import numpy as np
import pytest

from cudaops_cli import reference
from cudaops_cli.arrays import rounded
from tests.kernels import plain_attention
from tests.kernels.accuracy import Answer
from tests.kernels.harness import case, case_of


def answer_and_result(dtype):
    """Batch entries of very different sizes, and one NaN."""
    call, inputs = case("gelu-bwd", "3,40,50", dtype)
    inputs["dy"][1] /= 1000
    inputs["x"][2, 0, 0] = np.nan
    answer = Answer(call, inputs)
    return answer, rounded(answer.exact["dx"], dtype)


@pytest.mark.parametrize(
    ("dtype", "drift"), [("float32", 3e-6), ("float16", 2e-3), ("bfloat16", 2e-2)]
)
def test_drift_in_the_smallest_entry_fails(dtype, drift):
    answer, dx = answer_and_result(dtype)
    answer.check({"dx": dx})
    dx[1] = answer.exact["dx"][1] * (1 + drift)
    with pytest.raises(AssertionError, match="entry 1 has error"):
        answer.check({"dx": dx})


def test_a_baseline_that_fails_excuses_nothing():
    call, inputs = case("gelu-bwd", "1,40,50")
    dx = reference.compute(call, inputs, np.float32)["dx"]
    Answer(call, inputs, baseline={"dx": dx * 1.01}).check({"dx": dx * 1.01})
    with pytest.raises(AssertionError, match="has error"):
        Answer(call, inputs, baseline={"dx": dx * 2}).check({"dx": dx * 1.01})


@pytest.mark.parametrize(("batch", "value"), [(0, np.nan), (0, np.inf), (2, 0), (2, np.inf)])
def test_added_or_hidden_nan_fails(batch, value):
    answer, dx = answer_and_result("float32")
    dx[batch, 0, 0] = value
    with pytest.raises(AssertionError, match="NaN or infinite"):
        answer.check({"dx": dx})


@pytest.mark.parametrize("op", ["flash-attn", "flash-attn-bwd"])
@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-6), ("bfloat16", 4e-3)])
def test_attention_baseline_errs_only_by_rounding(op, dtype, most):
    """A wrong baseline would excuse a wrong kernel."""
    options = {"window": (20, 3), "softcap": 4, "causal_align": "bottom-right"}
    inputs = case(op, "B=2,H=4,Hkv=2,Nq=50,Nk=40,d=16,dv=8", dtype, kind="normal").inputs
    mask = np.random.default_rng(0).random((4, 50, 40)) < 0.8
    call, inputs = case_of(op, inputs | {"mask": mask}, **options)
    exact = reference.compute(call, inputs)
    for name, plain in plain_attention.results(call, inputs).items():
        assert np.linalg.norm(plain - exact[name]) < most * np.linalg.norm(exact[name])
