"""`suite`, and fitting its cases to an assignment's limits."""

from pathlib import Path

import pytest

from cudaops_cli.commands.suite import NAMES
from cudaops_cli.jobs.suites.catalog import SUITES
from cudaops_cli.jobs.testing import discovery
from cudaops_cli.ops import OPERATIONS


def shapes(folder, tensor):
    found = {}
    for case in discovery.find(Path(folder), None, {}):
        with case.opened() as (given, _):
            found[case.name] = given.call.inputs[tensor].shape
    return found


def test_the_small_suites_cover_every_operation():
    assert tuple(SUITES) == NAMES
    for name in ("smoke", "edge"):
        assert {recipe.op for recipe in SUITES[name]} == OPERATIONS.keys()


def test_fitted_cases_keep_their_values_and_have_only_the_allowed_sizes(cli):
    cli("suite edge cases --op flash-attn --multiple N=16 --allow d=8,32,48,40 --backend cpu")
    for tensor in "qkv":
        found = shapes("cases", tensor)
        assert {shape[-2] % 16 for shape in found.values()} == {0}
        assert {shape[-1] for shape in found.values()} == {8, 32, 40, 48}
    assert found["flash-attn-1x1008x32"] == (1, 1008, 32)
    assert {"flash-attn-low-scores", "flash-attn-nan", "flash-attn-masked"} < found.keys()
    assert not {"flash-attn-n127", "flash-attn-d20"} & found.keys()
    cli("test cases --backend cpu")


def test_a_case_that_cannot_be_fitted_is_named(cli):
    finished = cli("suite smoke cases --allow d=32 --backend cpu")
    assert "1 case cannot have the allowed sizes: lse" in finished.err
    assert finished.out == f"cases: {len(OPERATIONS) - 1} cases\n"
    assert "also holds" in cli("suite smoke cases --op softmax").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("course cases --op softmax", "has no softmax cases"),
        ("edge cases --op softmax --multiple k=2", "has no size k"),
        ("edge cases --multiple N", "SIZE=STEP"),
        ("edge cases --allow 32,64", "d=32,64"),
        ("edge cases --allow d=3 --multiple d=2", "no allowed value of d"),
        ("edge cases --op flash-attn --allow d=512", "no input of the allowed sizes"),
    ],
)
def test_bad_limits_are_refused_and_nothing_is_written(cli, words, message):
    assert message in cli(f"suite {words}", code=2).err
    assert not Path("cases").exists()
