"""`diff`: two result files and a fixed tolerance."""

from pathlib import Path

import numpy as np
import pytest

WANT = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def diff(cli):
    def run(got, want, flags="", *, code):
        np.asarray(got, "<f4").tofile("got.bin")
        np.asarray(want, "<f4").tofile("want.bin")
        return cli(f"diff got.bin want.bin {flags}", code=code)

    return run


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([1, np.nan], [1, 2]),
        ([1, 2], [1, np.nan]),
        ([1, np.inf], [1, 3e38]),
        ([1, np.inf], [1, -np.inf]),
        ([1, np.inf], [1, np.nan]),
    ],
)
@pytest.mark.parametrize("flags", ["", "--atol 1e30 --rtol 10"])
def test_nan_or_infinity_on_one_side_is_a_mismatch_at_any_tolerance(diff, got, want, flags):
    assert "1 of 2 elements mismatch" in diff(got, want, flags, code=1).out


def test_nan_or_the_same_infinity_on_both_sides_is_a_match_with_a_count(diff):
    values = [1, np.nan, np.inf, -np.inf]
    assert "all 4 elements match, 3 NaN or infinite on both" in diff(values, values, code=0).out
    assert diff([np.nan], [np.nan], "--json", code=0).json()["tensors"]["result"][
        "nonfinite_matches"
    ]


@pytest.mark.parametrize("size", [1e-6, 1e-30, 1e30])
def test_zeros_do_not_pass_for_answers_of_any_size(diff, size):
    assert "24 of 24 elements mismatch" in diff(0 * WANT, size * WANT, code=1).out


@pytest.mark.parametrize("count", [0, 23, 25])
def test_another_length_is_a_mismatch(diff, count):
    assert f"got.bin has {4 * count} bytes" in diff(np.resize(WANT, count), WANT, code=1).out


def test_the_default_rule_is_rtol_of_the_answer_and_of_its_root_mean_square(diff):
    want = np.array([0, 4, 0, 0, np.inf])  # The finite values have a root mean square of 2.
    diff(np.add(want, [1.9e-4, 5.9e-4, 0, 0, 0]), want, code=0)
    out = diff(np.add(want, [2.1e-4, 6.1e-4, 0, 0, 0]), want, code=1).out
    assert "2 of 5 elements mismatch" in out
    diff(np.add(want, [0.19, 0.59, 0, 0, 0]), want, "--rtol 0.1", code=0)
    diff(want + 4e-3, want, "--atol 5e-3 --rtol 0", code=0)
    diff(want + 6e-3, want, "--atol 5e-3 --rtol 0", code=1)


@pytest.mark.parametrize(("factor", "code"), [(1.01, 0), (1.05, 1)])
def test_16_bit_types_get_a_wider_default(cli, factor, code):
    np.save("got.npy", (WANT * factor).astype(np.float16))
    np.save("want.npy", WANT)
    cli("diff got.npy want.npy", code=code)


def test_a_shape_puts_the_place_in_words(diff):
    got = WANT.copy()
    got[1, 2] += 1
    assert "where: only batch 1, row 2\n" in diff(got, WANT, "--shape 2,3,4", code=1).out
    assert "96 bytes, which is not float32 [2,3,5]" in diff(got, WANT, "--shape 2,3,5", code=2).err
    assert "not a shape" in diff(got, WANT, "--shape 2,0", code=2).err


@pytest.mark.parametrize("op", ["flash-attn", "flash-attn-bwd"])
def test_formats_can_be_mixed(cli, op):
    cli(f"gen {op} in.bin want.bin --shape 2,5,4")
    cli(f"{op} in.bin got.npz --backend cpu")
    cli("diff got.npz want.bin")
    cli("diff want.bin got.npz")


def test_a_missing_tensor_or_another_shape_is_a_mismatch(cli):
    np.savez("want.npz", dx=WANT, dw=WANT)
    np.savez("got.npz", dx=WANT)
    assert "lacks dw" in cli("diff got.npz want.npz", code=1).out
    np.savez("got.npz", dx=WANT, dw=WANT.T)
    assert "[4,3,2] in GOT and [2,3,4] in WANT" in cli("diff got.npz want.npz", code=1).out


def test_an_empty_or_absent_answer_is_bad_input(cli, diff):
    assert "0 bytes" in diff([], [], code=2).err
    Path("want.bin").unlink()
    assert "want.bin" in cli("diff got.bin want.bin", code=2).err
