"""The log-sum-exp kernel."""

import numpy as np
import pytest

from tests.kernels.harness import DTYPES, case, case_of, check, check_every_plan, plans, run

BASES = ("2", "e")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("base", BASES)
def test_every_block_size(gpu, dtype, base):
    check_every_plan(gpu, case("lse", "3,1001,2", dtype, base=base))


@pytest.mark.parametrize("count", [1, 3, 4, 5, 1024, 1025])
def test_the_tail_is_written(gpu, count):
    check(gpu, case("lse", f"1,{count},2"))


@pytest.mark.parametrize("base", BASES)
def test_an_empty_row_gives_minus_infinity(gpu, base):
    pairs = np.float32([[-np.inf, 0], [0, 1], [0, 0], [np.nan, 1], [-np.inf, 0]])
    lse = run(gpu, case_of("lse", {"md": pairs}, base=base)).outputs["lse"]
    np.testing.assert_array_equal(lse, [-np.inf, 0, -np.inf, np.nan, -np.inf])


def test_it_is_a_programmatic_dependent(gpu):
    assert all(plan.launches[0].dependent for plan in plans(gpu, case("lse", "1,8,2")))
