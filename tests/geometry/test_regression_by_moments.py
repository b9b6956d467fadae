"""`affine_map` and `equivalent` on data of full rank, which are read through their moments."""

import mpmath
import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted
from tests.support.compare import assert_close
from tests.support.exact import condition
from tests.support.geometry import normal
from tests.support.libraries import UNCOMPILED

X, NOISE, MAP = normal(40, 3), normal(40, 3, seed=1), normal(3, 3, seed=2)


def exact_fit(x, y):
    """The matrix and the residual, in 60 digits."""
    with mpmath.workdps(60):
        centring = mpmath.eye(len(x)) - mpmath.ones(len(x)) / len(x)
        x, y = (centring * mpmath.matrix(table.tolist()) for table in (x, y))
        slopes = (x.T * x) ** -1 * (x.T * y)
        residual = (mpmath.mnorm(y - x * slopes, "f") / mpmath.mnorm(y, "f")) ** 2
        return np.array(slopes.T.tolist(), float), float(residual)


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("weak", [0, 0.3], ids=["plain", "collinear"])
@pytest.mark.parametrize("noise", [0, 0.5], ids=["loose", "close"])
def test_the_matrix_and_a_small_residual_keep_their_digits(xp, weak, noise):
    x = xp.stored(X @ np.diag([1, 1, xp.eps**weak]) @ MAP + 7)
    y = xp.stored(x @ MAP + xp.eps**noise * NOISE - 3)
    found = xc.affine_map(xp.array(x), xp.array(y))
    matrix, residual = exact_fit(x, y)
    bound = max(xp.floor, 20 * xp.eps * condition(x))
    assert_close(xp.host(found.matrix), matrix, of_largest=bound)
    assert_close(xp.host(found.residual), residual, rtol=max(bound, 20 * xp.eps / residual**0.5))


@pytest.mark.parametrize("function", [xc.affine_map, xc.equivalent])
@pytest.mark.parametrize("side", [0, 1])
def test_a_missing_value_in_either_table_follows_the_policy(function, side):
    tables = [np.stack([X, X]), np.stack([X @ MAP] * 2)]
    tables[side][1, 5, 2] = np.nan
    name = [["source", "target"], ["x", "y"]][function is xc.equivalent][side]
    with pytest.raises(ValueError, match=f"`{name}` .*NaN.* row 5, column 2"):
        function(*tables)
    found = function(*tables, nan_policy="propagate")
    assert getattr(found, "unique", found).tolist() == [True, False]


def test_a_constant_or_huge_target_takes_the_general_route():
    assert xc.affine_map(X, 0 * X + 0.1).residual == 0
    assert_close(xc.affine_map(X, X @ MAP * 1e200).matrix, MAP.T * 1e200, rtol=1e-12)


@pytest.mark.only("cupy", "float32")
@pytest.mark.parametrize("noise", [1, 0], ids=["loose", "close"])
def test_the_cost_on_cupy(xp, noise):
    x = normal(12, 200, 16)
    x, y = xp.array(x), xp.array(2 * x + noise * normal(12, 200, 16, seed=1))
    cost = counted(lambda: xc.affine_map(x, y))
    assert cost.launches <= 80 and cost.syncs <= 3 and cost.peak <= 2.5 * x.nbytes
