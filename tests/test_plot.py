"""What the plots draw, read back from their artists."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.distance import cdist

import xcanon as xc
from xcanon import plot

X = np.random.default_rng(0).standard_normal((30, 3))
X[7, 1] = 9
GROUPS = np.arange(30) % 3
D2 = cdist(X, X, "mahalanobis", VI=np.linalg.inv(29 * np.cov(X.T))) ** 2
SQUARES = cdist(X, [X.mean(axis=0)], "mahalanobis", VI=np.linalg.inv(np.cov(X.T)))[:, 0] ** 2
ANY_LIBRARY = pytest.mark.only("numpy-float64", "strict-float32", "jax-float32", "cupy-float32")


@pytest.fixture
def ax():
    return Figure().subplots()


def points(ax):
    return [np.ma.compress_rows(marks.get_offsets()) for marks in ax.collections]


def texts(artists):
    return [artist.get_text() for artist in artists]


@ANY_LIBRARY
def test_form_draws_mahalanobis_geometry_by_group(xp, ax):
    assert plot.form(xp.array(X[:, :2]), xp.array(GROUPS), ax=ax) is ax
    drawn, x = np.concat(points(ax)), X[np.argsort(GROUPS, kind="stable"), :2]
    expected = cdist(x, x, "mahalanobis", VI=np.linalg.inv(29 * np.cov(x.T)))
    assert_allclose(cdist(drawn, drawn), expected, atol=1e-5)
    assert texts(ax.get_legend().get_texts()) == ["0", "1", "2"]
    assert ax.get_aspect() == 1


def test_form_by_kurtosis_puts_an_outlier_across(ax):
    plot.form(X, axes="kurtosis", ax=ax)
    (drawn,) = points(ax)
    assert_allclose(np.cov(drawn.T), np.eye(2), atol=1e-12)
    assert drawn[7, 0] > 0.99 * SQUARES[7] ** 0.5
    assert ax.get_xlabel() == "Invariant coordinates, column 0"
    with pytest.raises(ValueError, match="`axes`"):
        plot.form(X, axes="variance", ax=ax)


@ANY_LIBRARY
def test_stepwise_draws_the_shares_in_order_of_entry(xp, ax):
    plot.stepwise(xp.array(np.c_[X[:, :2], X[:, 0] + X[:, 1]]), [1, 0, 2], ax=ax)
    new = 1 - np.corrcoef(X[:, :2].T)[0, 1] ** 2
    assert_allclose([bar.get_width() for bar in ax.patches], [1, new, 0], atol=1e-5)
    assert texts(ax.get_yticklabels()) == ["column 1", "column 0", "column 2"]
    assert ax.texts[-1].get_text() == "redundant"


@ANY_LIBRARY
def test_outliers_stand_against_the_beta_limit(xp, ax):
    plot.outliers(xp.array(X), alpha=0.001, robust=False, ax=ax)
    inside, outside, _ = points(ax)
    assert_allclose(ax.lines[0].get_ydata(), 29**2 / 30 * stats.beta(1.5, 13).isf(0.001))
    assert_allclose(outside, [[7, SQUARES[7]]], rtol=1e-5)
    assert_allclose(inside[:, 1], np.delete(SQUARES, 7), rtol=1e-4)
    assert texts(ax.texts) == ["7: column 1"]


def test_outliers_that_hide_one_another_stand_out_by_default(ax):
    plot.outliers(np.r_[np.delete(X, 7, 0), np.full((6, 3), 20.0)], alpha=0.001, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), 28**2 / 29 * stats.beta(1.5, 12.5).isf(0.001))
    assert points(ax)[1][:, 0].tolist() == list(range(29, 35))


@ANY_LIBRARY
def test_distances_are_sorted_by_group(xp, ax):
    plot.distances(xp.array(X), GROUPS, ax=ax)
    order = np.argsort(GROUPS, kind="stable")
    assert_allclose(ax.images[0].get_array(), D2[np.ix_(order, order)], atol=1e-5)
    assert_allclose(ax.get_xticks(), [4.5, 14.5, 24.5])


def test_new_rows_meet_the_f_limit_and_those_off_the_span_stay_in_view(ax):
    x = np.c_[X, np.ones(30)]
    plot.outliers(x, [[0, 0, 0, 1], [0, 0, 0, 2]], ax=ax)
    limit = 3 * (30**2 - 1) / (30 * 27) * stats.f(3, 27).isf(0.01)
    assert_allclose(ax.lines[0].get_ydata(), limit)
    ((row, height),) = points(ax)[2]
    assert row == 1 and limit < height < ax.get_ylim()[1]


def test_absent_and_omitted_rows_are_not_drawn(ax):
    x = np.r_[X, [[np.nan, 0, 0], [5, 5, 5]]]
    options = {"weights": np.arange(32) != 31, "nan_policy": "omit"}
    assert len(points(plot.form(x, ax=ax, **options))[0]) == 30
    ax.clear()
    assert sum(map(len, points(plot.outliers(x, ax=ax, **options))[:2])) == 30


@pytest.mark.parametrize("name", plot.__all__)
def test_names_are_plain_text(name):
    names = [r"$\bad$", r"$5 to $\worse", "_hidden"]  # as mathematics, two would fail to draw
    grouped = [np.take(names, GROUPS)] if name in ("form", "distances") else []
    pyplot.switch_backend("agg")
    ax = getattr(plot, name)(pd.DataFrame(X, columns=names), *grouped)
    ax.figure.canvas.draw()
    pyplot.close(ax.figure)
    if name == "outliers":
        assert f"7: {names[1]}" in texts(ax.texts)
    else:
        shown = ax.get_legend().get_texts() if name == "form" else ax.get_yticklabels()
        assert sorted(texts(shown)) == sorted(names)


@pytest.mark.parametrize("name", plot.__all__)
def test_a_batch_is_refused(name, ax):
    with pytest.raises(ValueError, match="one data set"):
        getattr(plot, name)(np.stack([X, X]), ax=ax)


def test_one_variable_lies_on_the_first_axis(ax):
    assert not points(plot.form(X[:, :1], ax=ax))[0][:, 1].any()
    with pytest.raises(ValueError, match="`components`"):
        plot.form(X, components=(0, 3), ax=ax)


def test_outliers_by_components_are_drawn_by_their_pvalues():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20, 1)) + 0.1 * rng.standard_normal((20, 30))
    x[4, 7] += 3
    ax = plot.outliers(x, n_components=1, alpha=0.001, ax=Figure().subplots())
    height = -np.log10(xc.outliers(x, n_components=1).pvalue[4])
    np.testing.assert_allclose(ax.collections[1].get_offsets(), [[4, height]])
    assert ax.lines[0].get_ydata()[0] == 3 and ax.texts[0].get_text() == "4: column 7"
