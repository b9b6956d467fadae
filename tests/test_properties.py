"""Three properties of every public call: batches, units, and columns that hardly vary."""

import inspect
from functools import cache

import numpy as np
import pytest

import xcanon as xc
from tests.support.derivative_table import members, public_members
from tests.support.geometry import normal
from tests.support.property_table import GROUPS, IN_UNITS, TABLE, WITHOUT_DATA, N, P, Study

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

KINDS = ["plain", "singular", "constant", "dead", "rare", "by group", "NaN", "huge", "outliers"]


def batch_of_kinds():
    x = normal(len(KINDS), N, P, seed=1)
    x[1, :, 3] = x[1, :, 0] - 2 * x[1, :, 1]
    x[2], x[3, :, 1], x[4, :, 2], x[5, :, 0] = 3, 0.1, np.arange(N) == 7, GROUPS == 1
    x[6, 5, 1] = np.nan
    x[7] = (x[7] + 1e4) * 1e100
    x[8, :3] += 50
    return x


WEIGHTS = np.random.default_rng(0).integers(0, 3, (len(KINDS), N)) + 1.0 * (np.arange(N) == 5)
STUDIES = {
    "propagated": Study.of(batch_of_kinds()),
    "weighted and omitted": Study.of(batch_of_kinds(), WEIGHTS, nan_policy="omit"),
}


def results(name, study):
    found = members(TABLE[name](study))
    return {
        key: np.asarray(a) for key, a in found.items() if isinstance(a, np.ndarray | np.generic)
    }


@cache
def of_whole_batch(name, study):
    found = results(name, STUDIES[study])
    return {key: array for key, array in found.items() if array.shape[:1] == (len(KINDS),)}


def assert_same(found, expected, what):
    assert found.shape == expected.shape, what
    expected = expected.astype(float)
    largest = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    np.testing.assert_allclose(found, expected, 1e-6, 1e-7 * largest + 1e-10, err_msg=what)


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("name", TABLE)
def test_a_result_is_the_same_alone_and_in_a_batch(name, study):
    """With no batch axis, data that leave nothing to test may be an error."""
    for at, kind in enumerate(KINDS):
        index = slice(at, at + 1) if kind == "constant" else at
        alone = results(name, STUDIES[study][index])
        for key, whole in of_whole_batch(name, study).items():
            assert_same(alone[key], whole[index], f"{key} of {kind} data")


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("name", TABLE)
def test_a_result_without_units_does_not_move_with_those_of_any_argument(name, study):
    moved = results(name, STUDIES[study].in_other_units())
    for key, expected in of_whole_batch(name, study).items():
        if key.partition(" ")[0] not in IN_UNITS:
            for at, kind in enumerate(KINDS):
                assert_same(moved[key][at], expected[at], f"{key} of {kind} data")


def hardly_varying(b=24):
    """Data sets with no effect, whose last columns are constant, or 1 in a few rows at random."""
    x, ones = normal(b, N, P, seed=9), np.arange(b)[:, None] % 4
    rng = np.random.default_rng(1)
    x[:, :, 3] = 7 + 0.1 * rng.permuted(np.arange(N) < ones, axis=1)
    x[b // 2 :, :, 2] = rng.permuted(np.arange(N) < ones[: b // 2] + 1, axis=1)
    return x


@pytest.mark.parametrize("name", ["groups", "linear_tests", "resampling", "formulas"])
def test_columns_that_hardly_vary_give_no_tiny_pvalue(name):
    """The tests of normality and of outliers are left out: they rightly object to such columns."""
    study = Study.of(hardly_varying())
    study.means[:] = study.x.mean(axis=1, keepdims=True) * [0, 0, 1, 1]
    found = results(name, study)
    for key, array in found.items():
        if "pvalue" in key and "log_" not in key:
            assert not (array < 1e-4).any(), key
    assert any("pvalue" in key and np.isfinite(array).any() for key, array in found.items())


@pytest.mark.parametrize("name", ["groups", "linear_tests", "outliers", "robust", "normality"])
def test_the_value_of_a_constant_column_changes_no_pvalue(name):
    def pvalues(value):
        study = Study.of(normal(3, N, P))
        study.means[:] = 0
        study.x[..., 1] = study.new[..., 1] = study.means[..., 1] = value
        return {key: a for key, a in results(name, study).items() if "pvalue" in key}

    expected = pvalues(0)
    for key, array in pvalues(1e9 + 0.1).items():
        assert_same(array, expected[key], key)
        assert "log_" in key or not (array < 1e-6).any(), key


def test_no_public_call_is_left_out():
    named = {
        key.partition(" ")[0] for call in TABLE.values() for key in call(STUDIES["propagated"][0])
    }
    public = set()
    for prefix, module in (("", xc), ("laws.", xc.laws)):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                public.add(prefix + name)
            elif module is xc and inspect.isclass(value) and not issubclass(value, Warning):
                methods = (own for own in public_members(value) if callable(getattr(value, own, 0)))
                public |= {f"{name}.{own}" for own in methods if own != "to_table"}
    assert public - named == WITHOUT_DATA
