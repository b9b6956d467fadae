"""Box's test of equal covariances."""

import numpy as np
import pytest
from scipy import special, stats

import xcanon as xc
from tests.support.geometry import normal
from tests.support.inference_cases import close, every_library, load, run, uncompiled_double


def textbook(x, groups):
    """M, and the tail of the multiple of a χ² law with its mean and variance."""
    parts, p = [x[groups == label] for label in np.unique(groups)], x.shape[1]
    df = np.array([len(part) - 1.0 for part in parts])
    own = np.array([np.atleast_2d(np.cov(part.T)) for part in parts])
    m = df @ (np.linalg.slogdet(np.average(own, 0, df))[1] - np.linalg.slogdet(own)[1])
    v, sign = np.r_[df, df.sum()], np.r_[np.ones(len(df)), -1]
    halves = (v[:, None] - np.arange(p)) / 2
    mean = sign @ (v * (p * np.log(v / 2) - special.digamma(halves).sum(axis=1)))
    variance = sign @ (v**2 * special.polygamma(1, halves).sum(axis=1))
    return m, stats.chi2.sf(m * 2 * mean / variance, 2 * mean**2 / variance)


@every_library
@pytest.mark.jit_sample("float64")
def test_the_statistic_and_its_law(xp):
    groups = np.repeat([0, 1, 2], [5, 9, 16])
    x = xp.stored(normal(4, 30, 3) * (1 + groups[:, None] / 4) + 10 * groups[:, None])
    found = run(xp, xc.box_m, x, groups, n_groups=3)
    statistic, pvalue = np.transpose([textbook(one, groups) for one in x])
    close(xp, found.statistic, statistic, single=1e-3)
    close(xp, (found.pvalue, np.exp(found.log_pvalue)), [pvalue] * 2, 1e-4, 2e-3)
    close(xp, found.rank, 3)


def test_large_groups_give_boxs_law():
    """For the irises, R's heplots::boxM has χ² = 140.94 on 20 degrees of freedom."""
    found = xc.box_m(*load("iris"))
    assert found.statistic * (1 - 43 / 60 * (3 / 49 - 1 / 147)) == pytest.approx(140.94, abs=0.01)
    assert found.log_pvalue == pytest.approx(stats.chi2.logsf(140.94, 20), rel=0.005)


def test_one_variable_is_close_to_bartletts_test():
    x = normal(3, 30) * [[1], [1.3], [1.6]]
    found = xc.box_m(x.reshape(90, 1), np.arange(90) // 30)
    assert found.pvalue == pytest.approx(stats.bartlett(*x).pvalue, rel=0.005)


@uncompiled_double
def test_redundant_columns_weights_and_empty_groups(xp):
    x, groups, weights = normal(40, 2), np.arange(40) // 14, np.arange(40) % 3
    wide = np.c_[groups * 0.1, x, x @ [1, 2] + 1e3 * groups]
    found = run(xp, xc.box_m, wide, 2 * groups, n_groups=6, weights=weights + 0.0)
    expected = textbook(np.repeat(x, weights, axis=0), np.repeat(groups, weights))
    close(xp, (found.statistic, found.pvalue, found.rank), (*expected, 2), 1e-4)


@every_library
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
def test_a_rare_column_that_leaves_a_group_constant_gives_nan(xp):
    groups, x = np.repeat([0, 1, 2], [5, 9, 16]), normal(4, 30, 3)
    x[:2, :, 2] = np.arange(30) == 7
    x[1] = x[1] @ normal(3, 3)
    found = run(xp, xc.box_m, x, groups, n_groups=3)
    expected = [np.nan, np.nan, *(textbook(one, groups)[0] for one in x[2:])]
    close(xp, found.statistic, expected, single=1e-3)
    assert np.isnan(found.pvalue[:2]).all()


@every_library
def test_a_far_row_makes_no_group_singular(xp):
    groups, x = np.repeat([0, 1, 2], [5, 9, 16]), normal(4, 30, 3)
    x[:3, 20] = np.array([1e2, 3e3, 1e4])[:, None]
    x = xp.stored(x)
    found = run(xp, xc.box_m, x, groups, n_groups=3)
    close(xp, found.statistic, [textbook(one, groups)[0] for one in x], 1e-7, 1e-3)


@pytest.mark.only("torch-float64")
def test_the_derivative_beside_a_far_row(xp):
    import torch

    groups, x = np.repeat([0, 1, 2], [5, 9, 16]), normal(30, 2)
    x[20] = 3e4
    arrays = [xp.send(one).requires_grad_() for one in (x, 1.0 + np.arange(30) % 2)]
    assert torch.autograd.gradcheck(
        lambda x, weights: xc.box_m(x, groups, weights=weights).statistic, arrays, eps=1e-4
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_singular_group_is_found_in_any_coordinates(dtype):
    x, groups = normal(100, 45, 4), np.arange(45) % 3
    x[:, 1::3, 2] = 0.3 * x[:, 1::3, 0] - x[:, 1::3, 1]
    with pytest.warns(xc.SaturatedWarning, match="constant in a direction"):
        assert np.isnan(xc.box_m((x @ normal(100, 4, 4)).astype(dtype), groups).pvalue).all()


def test_singular_groups_and_missing_values():
    x, groups = normal(4, 20, 2), np.arange(20) // 10
    x[0, :10, 1], x[1], x[2, 0, 0] = 0.1, 3, np.nan
    with pytest.warns(xc.SaturatedWarning, match="constant in a direction"):
        found = xc.box_m(x, groups, nan_policy="propagate")
    assert np.isnan([found.statistic[:3], found.pvalue[:3]]).all()
    assert found.statistic[3] == pytest.approx(textbook(x[3], groups)[0])
    assert found.rank.tolist() == [2, 0, -1, 2]
    omitted = xc.box_m(x[2], groups, nan_policy="omit")
    assert omitted.statistic == pytest.approx(textbook(x[2, 1:], groups[1:])[0])
    with pytest.warns(xc.SaturatedWarning, match="no more rows than the rank"):
        assert np.isnan(xc.box_m(x[3, 8:], groups[8:]).pvalue)
    with pytest.raises(ValueError, match="single group"):
        xc.box_m(x[3], np.zeros(20))
    with pytest.raises(ValueError, match=r"finite|NaN|nan"):
        xc.box_m(x, groups)
