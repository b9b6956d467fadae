"""Labels as people type them: missing, blank, or spelt in two ways."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xcanon as xc
from tests.support.compare import assert_close
from xcanon._inputs.labels import read_host_groups

N = 30
X = np.random.default_rng(0).standard_normal((N, 2))
CODES, KEPT = np.arange(N) % 3, ~np.isin(np.arange(N), [0, 7])
NAMES = np.array(["a", "b", "c"])[CODES]


def with_gaps(labels, gap):
    return [label if kept else gap for label, kept in zip(labels.tolist(), KEPT, strict=True)]


def two_sample(x, strata, **options):
    return xc.hotelling(x[:-12, :], x[-12:, :], strata=strata, **options).statistic


CALLS = {
    "manova": lambda x, g, **o: xc.manova(x, g, **o).pvalue,
    "wald": lambda x, g, **o: xc.manova(x, g, equal_covariance=False, **o).pvalue,
    "column_sets": lambda x, g, **o: xc.manova(x, g, column_sets=[[0], [0, 1]], **o).pvalue,
    "strata": two_sample,
    "box_m": lambda x, g, **o: xc.box_m(x, g, **o).pvalue,
    "scatter": lambda x, g, **o: xc.scatter(x, g, **o).within,
    "center": lambda x, g, **o: xc.center(x, g, **o)[-5:, :],
    "group_distances": lambda x, g, **o: xc.group_distances(x, g, **o).mean_squared,
    "discriminant": lambda x, g, **o: xc.discriminant(x, g, **o).eigenvalues,
    "from_samples": lambda x, g, **o: xc.PopulationClassifier.from_samples(
        x, g, **o
    ).squared_distances(x[-5:, :]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_row_with_no_label_is_omitted(xp, name):
    found = xp(lambda x: CALLS[name](x, with_gaps(NAMES, None), nan_policy="omit"), X)
    assert_close(found, CALLS[name](xp.stored(X[KEPT]), NAMES[KEPT]), of_largest=100 * xp.floor)


@pytest.mark.parametrize("name", CALLS)
def test_the_other_policies(name):
    call, labels = CALLS[name], with_gaps(NAMES, None)
    assert np.isnan(call(X, labels, nan_policy="propagate")).all()
    with pytest.raises(ValueError, match=r"missing label at row 0.*nan_policy='omit'"):
        call(X, labels)
    assert_allclose(call(X, labels, weights=KEPT), call(X[KEPT], NAMES[KEPT]))


@pytest.mark.parametrize(
    "labels",
    [
        *(with_gaps(NAMES, gap) for gap in ("", " ", "\t", np.nan, pd.NA)),
        np.array(with_gaps(NAMES, "")),
        np.array(with_gaps(NAMES, " "), "S"),
        np.array(with_gaps(CODES, np.nan)),
        np.array(with_gaps(CODES, "NaT"), "M8[D]"),
        np.ma.array(np.where(KEPT, CODES, 99), mask=~KEPT),
        *(pd.Series(with_gaps(NAMES, None), dtype=kind) for kind in (object, "string", "category")),
        pd.Categorical(with_gaps(NAMES, "")),
        pl.Series(with_gaps(NAMES, None)),
        pl.Series(with_gaps(CODES + 2**60, None)),
    ],
)
def test_every_way_to_leave_a_label_out(labels):
    found = xc.scatter(X, labels, nan_policy="omit")
    assert len(found.classes) == 3
    assert_allclose(found.within, xc.scatter(X[KEPT], CODES[KEPT]).within)


def test_the_code_of_a_missing_label_is_minus_one(xp):
    codes = np.array([np.where(KEPT, CODES, -1), CODES])
    found = xp(CALLS["manova"], X, codes, n_groups=3, nan_policy="omit")
    expected = [xc.manova(X[KEPT], CODES[KEPT]).pvalue, xc.manova(X, CODES).pvalue]
    assert_close(found, expected, rtol=100 * xp.floor)


def test_all_arrangements_are_those_of_the_labelled_rows():
    labels = [None, "a", "a", "a", "", "b", "b", "b"]
    found = xc.manova(X[:8], labels, n_resamples=99, rng=0, nan_policy="omit")
    clean = xc.manova(X[[1, 2, 3, 5, 6, 7]], list("aaabbb"), n_resamples=99, rng=0)
    assert_allclose(found.permutation_pvalue, clean.permutation_pvalue)


def test_no_label_at_all_is_an_error():
    with pytest.raises(ValueError, match="missing label at row 0"):
        xc.center(X, [None] * N, nan_policy="omit")


def test_a_plot_leaves_out_a_row_with_no_label():
    figure = pytest.importorskip("matplotlib.figure", reason="Matplotlib is not installed")
    from xcanon import plot

    ax = plot.form(X, with_gaps(NAMES, ""), nan_policy="omit", ax=figure.Figure().subplots())
    expected = xc.canonical_form(X[KEPT])[CODES[KEPT] == 0]
    assert_allclose(ax.collections[0].get_offsets(), expected)


@pytest.mark.parametrize("typo", ["a ", "A"])
def test_labels_that_look_alike_are_named(xp, typo):
    labels = with_gaps(NAMES, typo)
    with pytest.warns(UserWarning, match=f"case or outer spaces.*{typo!r}"):
        xp(lambda x: xc.center(x, labels), X)
    declared = pl.Series(labels, dtype=pl.Categorical)
    for categorical in (pd.Categorical(labels), pd.Series(labels, dtype="category"), declared):
        assert len(xc.scatter(X, categorical).classes) == 4


@pytest.mark.parametrize("dtype", ["U9", ">U3", "S3"])
@pytest.mark.parametrize("common", [["a"], ["s3", "s1", "s2"], ["ab", "bb", "aa"]], ids="-".join)
def test_a_long_column_of_text_is_coded_as_by_sorting(common, dtype):
    labels = np.resize(np.array(common, dtype), 2000)[::2]
    for rare in labels[1], "s1x":
        labels[1] = rare
        found, (classes, codes) = read_host_groups(labels, 1000), np.unique_inverse(labels)
        assert_array_equal(found.classes, classes)
        assert_array_equal(found.codes, codes)


def test_small_integers_keep_their_dtype_and_order():
    labels = np.array([9, 2, 4], np.uint8)[CODES]
    classes = xc.PopulationClassifier.from_samples(X, labels).classes
    assert_array_equal(classes, np.array([2, 4, 9], np.uint8), strict=True)
    assert_allclose(xc.center(X, labels), xc.center(X, NAMES))


def test_rows_dropped_from_each_side_are_refused(xp):
    table, labels = pd.DataFrame(X), pd.Series(NAMES)
    with pytest.raises(ValueError, match="position 0 has 1 in `x` and 0 in `groups`"):
        xc.manova(table.drop(0), labels.drop(20))
    weights = pd.Series(np.ones(N)).drop(3)
    with pytest.raises(ValueError, match="in other places"):
        xp(lambda x: xc.center(x, labels.drop(20), weights=weights), X[1:])
    for renumbered in (labels[1:].reset_index(drop=True), labels[1:].rename(str)):
        assert_allclose(xc.center(table.drop(0), renumbered), xc.center(X[1:], NAMES[1:]))
