"""Generated inputs are repeatable, and are what their kind promises."""

import numpy as np
import pytest

from cudaops_cli import InputError, reference
from cudaops_cli.ops import OPERATIONS
from cudaops_cli.ops.kinds import KINDS
from cudaops_cli.ops.tensors import Spec
from cudaops_cli.reference.values import generate
from tests.kernels.harness import DTYPES, case

NOT_FINITE = {"nan", "inf", "masked"}
PINNED = [1, 2, 2, 1, 1, 2, -3, -1]


def values(op, shape, kind, **options):
    return case(op, shape, kind=kind, **options).inputs


def test_a_seed_always_gives_these_values():
    assert values("softmax", "8", "integers")["x"].tolist() == PINNED
    assert values("softmax", "8", "integers", seed=1)["x"].tolist() != PINNED


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS)
def test_every_kind_whole_and_by_entry(op, dtype):
    for kind in KINDS:
        call, whole = case(
            op.name, "3,6,2" if len(op.raw.header) == 3 else op.example, dtype, kind=kind
        )
        for name, part in generate(call, kind, entries=range(1, 2)).items():
            assert (whole[name].shape, whole[name].dtype.name) == call.inputs[name][:2]
            same = whole[name][1:2] if op.tensor(name).batched else whole[name]
            assert part.tobytes() == same.tobytes()
        if kind not in NOT_FINITE:
            results = whole | reference.compute(call, whole)
            assert all(np.isfinite(x).all() for x in results.values()), kind


@pytest.mark.parametrize(
    ("kind", "low", "high", "mean", "spread"),
    [
        ("uniform", -3, 3, 0, 3**0.5),
        ("normal", -7, 7, 0, 1),
        ("positive", 0, 1, 0.5, 12**-0.5),
        ("integers", -3, 3, 0, 2),
    ],
)
def test_distributions(kind, low, high, mean, spread):
    x, dy = values("gelu-bwd", "100000", kind).values()
    assert low <= x.min() < x.max() <= high
    assert (x.mean(), x.std()) == pytest.approx((mean, spread), abs=0.02)
    assert abs(np.corrcoef(x, dy)[0, 1]) < 0.02


@pytest.mark.parametrize(("d", "scale"), [(1, 1), (20, -0.2), (64, 0.125)])
@pytest.mark.parametrize(
    ("kind", "level"), [("low-scores", -200), ("very-low-scores", -1e5), ("large", 1e4)]
)
def test_score_levels(kind, level, d, scale):
    q, k, _ = values("flash-attn", f"1,50,{d}", kind, scale=scale).values()
    scores = scale * q @ k.mT
    assert np.abs(scores - level).max() < 20
    assert scores.std(-1).min() > 1


def test_hard_kinds():
    def largest(op, shape, kind):
        return [round(np.log10(abs(x).max() / 3)) for x in values(op, shape, kind).values()]

    assert largest("flash-attn", "2,9,8", "tiny") == [0, 0, -20]
    assert largest("flash-attn", "2,9,8", "unbalanced") == [-12, 12, 0]
    assert largest("conv-bwd", "2,5,5,3,2,3", "huge") == [0, 0, 20]
    x = values("conv-fwd", "2,5,5,3,2,3", "outlier")["x"]
    assert (abs(x).max((0, 2, 3)) > 1e6).tolist() == [True, False, False]
    assert np.isnan(values("flash-attn", "3,9,8", "nan")["q"]).sum((1, 2)).tolist() == [1, 0, 0]
    assert values("maxpool", "2,9,9", "negative")["x"].max() < 0
    hidden = np.isinf(values("softmax", "3,200", "masked")["x"])
    assert hidden.all(-1).tolist() == [False, True, False]
    assert [-np.inf, 0] in values("lse", "1,4,2", "masked")["md"][0].tolist()
    assert {-6, 12, -100} < set(values("gelu-bwd", "9", "tails")["x"].tolist())


def test_saved_results_belong_to_the_inputs():
    call = case("flash-attn-bwd", "2,9,4", causal=True).call
    extra = {
        "mask": Spec((2, 9, 9), "bool"),
        "o": call.inputs["do"],
        "lse": Spec((2, 9), "float32"),
    }
    saved = call.op.validate(call.inputs | extra, call.options)
    inputs = generate(saved)
    bare = {name: x for name, x in inputs.items() if name not in ("o", "lse")}
    fresh = call.op.validate({name: saved.inputs[name] for name in bare}, call.options)
    got, want = reference.compute(saved, inputs), reference.compute(fresh, bare)
    np.testing.assert_allclose(got["dq"], want["dq"], atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("kind", "seed"), [("gaussian", 0), ("normal", -1)])
def test_refusals(kind, seed):
    with pytest.raises(InputError):
        values("softmax", "8", kind, seed=seed)
