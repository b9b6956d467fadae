"""The one fit that a model's tables share, and a data set's independence of its neighbours."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest

import xcanon as xc
from tests.support.geometry import normal
from tests.support.inference_cases import close, every_library, one_hot
from xcanon._inference.experiments import model as model_module

from .test_model import AGE, CORNER, DATA, DAYS, A, B, N, X, results, rows_of, same


def f_by_lstsq(y, tested, others):
    full = np.c_[np.ones(len(y)), others, tested]
    left, error = (
        ((y - part @ np.linalg.lstsq(part, y)[0]) ** 2).sum(axis=0)
        for part in (full[:, : -tested.shape[1]], full)
    )
    return (left - error) / tested.shape[1] / (error / (len(y) - full.shape[1]))


@pytest.mark.parametrize("shape", [(N, 4), (N, 60), (5000, 3), (5000, 20)], ids=str)
def test_each_response_alone_however_many_there_are(shape):
    rows = np.arange(shape[0]) % N
    y = normal(*shape) + 0.01 * AGE[rows, None]
    found = xc.linear_model(y + 1e4, "a + age", rows_of(rows)).univariate().f
    codes, age = one_hot(A[rows])[:, -2:], AGE[rows, None]
    same(found, [f_by_lstsq(y, codes, age), f_by_lstsq(y, age, codes)], rtol=1e-6)


def hard_batch():
    """Plain data, a close fit, a repeated column, a constant one, and extreme units."""
    x = np.stack([X] * 7)
    x[1] = 1e-6 * X + (A == "x")[:, None] * np.arange(4)
    x[2, :, 3] = x[2, :, 0]
    x[3, :, 1] = 0.1
    x[4] *= 1e200
    x[5] *= 1e-200
    x[6] += 1e3 * X[:, :1]
    return x


@pytest.mark.filterwarnings("ignore::xcanon.UnequalCovarianceWarning")
@pytest.mark.parametrize("within", [None, DAYS], ids=["plain", "within"])
def test_hard_data_sets_get_what_the_general_route_gives_them_alone(within):
    x = hard_batch()
    found = results(xc.linear_model(x[None], "a * age + b", DATA, within=within))
    for at, own in enumerate(x):
        alone = xc.linear_model(own, "a * age + b", DATA, within=within, weights=np.ones(N))
        for one, expected in zip(found, results(alone), strict=True):
            np.testing.assert_allclose(one[0, at], expected, rtol=1e-6, atol=1e-8)


@every_library
def test_a_singular_data_set_among_regular_ones(xp):
    x = np.stack([X, X[:, [0, 1, 2, 0]], X[::-1]])
    found = xp(lambda x: xc.linear_model(x, "a", DATA).anova(test="wilks").statistic, x)
    expected = [xc.manova(own, A, test="wilks").statistic for own in (X, X[:, :3], X[::-1])]
    close(xp, found[:, 0], expected)


@pytest.mark.parametrize("how", ["weights", "omit"])
@pytest.mark.parametrize("gone", [CORNER, A == "z", B], ids=["cell", "level", "factor"])
def test_what_every_data_set_of_a_batch_loses_is_lost_as_in_a_mixed_batch(gone, how):
    def tables(kept):
        x, options = np.where(kept[:, :, None], X, np.nan), {"nan_policy": "omit"}
        if how == "weights":
            x, options = X, {"weights": 1.0 * kept}
        model = xc.linear_model(x, "a * b", DATA, **options)
        return [*results(model), model.coefficients]

    mixed = tables(np.stack([~gone, np.ones(N, bool)]))
    for found, expected in zip(tables(np.stack([~gone, ~gone])), mixed, strict=True):
        np.testing.assert_allclose(found[0], expected[0], rtol=1e-9)


def test_weights_that_a_batch_shares_drop_a_level():
    kept = A != "z"
    model = xc.linear_model(np.stack([X, X]), "a * b", DATA, weights=1.0 * kept)
    expected = results(xc.linear_model(X[kept], "a * b", rows_of(kept)))
    same([one[1] for one in results(model)], expected)


def test_one_formula_reads_each_table_afresh():
    for column in (A, AGE, B, np.round(AGE).astype(int), AGE.astype("float32"), A):
        plain, table = (
            xc.linear_model(X, "u", kind({"u": column})) for kind in (dict, pd.DataFrame)
        )
        coded = xc.linear_model(X, "u + I(age)", {"u": column, "age": AGE**2})
        assert plain.coefficient_names == table.coefficient_names == coded.coefficient_names[:-1]
        same([plain.coefficients, plain.anova().f], [table.coefficients, table.anova().f])


def test_rare_labels_of_a_long_column_are_found():
    labels = np.array(["mid", "high"], "U8")[np.arange(3000) % 2]
    labels[[1, 2, 1501, 2999]] = "a", "zz", "middle", "zz"
    x = normal(3000, 2)
    model = xc.linear_model(x, "g", {"g": labels})
    levels, codes = np.unique(labels, return_inverse=True)
    assert model.coefficient_names[1:] == tuple(f"g[T.{level}]" for level in levels[1:])
    same(model.anova().f, [xc.manova(x, codes).f])


@pytest.mark.parametrize("within", [None, DAYS], ids=["plain", "within"])
@pytest.mark.parametrize("weights", [None, np.arange(N) % 3 + 1], ids=["moments", "bases"])
def test_a_table_reads_the_responses_once(within, weights):
    model = xc.linear_model(X, "a * b", DATA, within=within, weights=weights)
    with mock.patch.object(model_module, "read_data", wraps=model_module.read_data) as read:
        model.anova()
    assert read.call_count == 1
