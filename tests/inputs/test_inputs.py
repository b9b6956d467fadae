"""What users hand in: integers, half precision, lists, masked arrays, tables, and mistakes."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import (
    FUNCTIONS,
    agree,
    close,
    mixed_batch,
    normal,
    results,
    uncompiled_and,
)
from tests.support.libraries import LIBRARIES

X = normal(12, 3)
NAMED = dict(zip("abc", X.T, strict=True))
tables = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
default_float = pytest.mark.only(
    *[f"{name}-float64" for name in ("numpy", "strict", "cupy")], "torch"
)


@default_float
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers_at_the_ends_of_their_range(xp, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = rng.integers(0, 100, (12, 3)).astype(dtype)
    x[:, 0], x[:, 1] = info.max - x[:, 0], info.min + x[:, 1]
    x[:, 2] = rng.integers(info.min, info.max, 12, dtype)
    agree(results(xp, x), Exact(x), xp.floor)


@default_float
def test_booleans(xp):
    agree(results(xp, X > 0), Exact(X > 0), xp.floor)


@pytest.mark.only("numpy-float64", "torch")
def test_absent_integers_hide_no_differences(xp):
    x = 2**62 + np.arange(12)[:, None] ** 2
    x[0] = 0
    w = xp(xc.canonical_form, x, weights=np.arange(12) > 0)
    close(w[1:], Exact(x[1:]).form, xp.floor)


def half_precision_case(rounded):
    z = normal(200, 3)
    x = rounded(np.c_[z, 0.3 * z[:, 0] + 1.7 * z[:, 1]])
    return x, Exact(np.asarray(x.tolist())[:, :3]).leverage


@pytest.mark.only(*[f"{name}-float32" for name in ("numpy", "torch", "cupy", "jax")])
def test_half_precision_gives_float32_and_keeps_its_own_rounding(xp):
    x, expected = half_precision_case(lambda x: xp.send(x.astype("f2")))
    assert xp.host(xc.rank(x)) == 3
    close(xp.host(xc.centered_leverage(x)), expected, 2e-3)
    x = mixed_batch()[0].astype("f2")
    if not xp.is_jax:
        close(xp.host(xc.whiten(xp.send(x))), Exact(x).whitened, xp.floor)


@pytest.mark.only("torch-float32", "jax-float32")
def test_bfloat16(xp):
    def rounded(x):
        x = xp.array(x)
        return x.astype("bfloat16") if xp.is_jax else x.bfloat16()

    x, expected = half_precision_case(rounded)
    close(xp.host(xc.centered_leverage(x)), expected, 2e-2)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda x: tuple(map(tuple, x)),
        list,
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: x.astype(np.longdouble),
        lambda x: [[Decimal(value) for value in row] for row in x],
        lambda x: x.view(np.matrix),
        np.ma.array,
    ],
)
def test_other_containers_become_numpy(convert):
    w = xc.canonical_form(convert(X))
    assert type(w) is np.ndarray and w.dtype == np.float64
    close(w, Exact(X).form, 1e-12)


def test_python_integers_beyond_64_bits_are_refused_rather_than_rounded():
    with pytest.raises(TypeError, match=r"`x` holds integers beyond 64 bits.*Subtract"):
        xc.rank([[10**30 + row] for row in range(5)])


@uncompiled_and("jax-float32")
def test_lists_and_numpy_arrays_follow_x(xp):
    x, weights = xp.array(X), np.arange(1, 13)
    for given in (weights.tolist(), weights * 1.0):
        close(xp.host(xc.centered_leverage(x, weights=given)), Exact(X, weights).leverage, xp.floor)
    if not xp.is_jax:
        found = xc.pairwise_mahalanobis(x, X.tolist(), covariance=np.cov(X.T), squared=True)
        close(xp.host(found), 11 * Exact(X).squared_distances, xp.floor)
        assert xp.host(xc.rank([x, x])).tolist() == [3, 3]


@pytest.mark.only("strict-float64")
def test_two_libraries_in_one_call(xp):
    pytest.importorskip("jax")
    other = LIBRARIES["jax"]("float64")
    with other.context():
        with pytest.raises(TypeError, match=r"`x` is a array_api_strict.*`weights` is a jax"):
            xc.rank(xp.array(X), weights=other.array(np.ones(12)))
        with pytest.raises(TypeError, match=r"`y` is a jax array\. Convert one"):
            xc.pairwise_mahalanobis(xp.array(X), other.array(X))
        with pytest.raises(TypeError, match="`whitener` is a jax"):
            xc.fit(other.array(X)).whiten(xp.array(X))


@pytest.mark.only("torch")
def test_tensors_keep_their_graph_and_are_not_changed(xp):
    x, weights = xp.array(mixed_batch()).requires_grad_(), xp.array(np.ones(12)).requires_grad_()
    for function in FUNCTIONS:
        for result in (function(x, weights=weights), function(x)):
            assert result.requires_grad == result.is_floating_point()
    assert_array_equal(xp.host(x.detach()), mixed_batch())


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8"])
@pytest.mark.parametrize("batch", [np.ma.stack, list])
def test_a_mask_is_missing_values(dtype, batch):
    values = (100 * X).astype(dtype) + (2**60 if dtype == "i8" else 0)
    masked = np.ma.array(values.copy())
    masked[0, 1] = np.ma.masked
    with pytest.raises(ValueError, match=r"a missing value\) in data set 1 at row 0, column 1"):
        xc.whiten(batch([values, masked]))
    z = xc.whiten(batch([values, masked]), nan_policy="omit")
    assert type(z) is np.ndarray and z.dtype == ("f4" if dtype == "f4" else "f8")
    assert np.isnan(z[1, 0]).all()
    close(z[1, 1:], Exact(values[1:]).whitened, 1e-5 if dtype == "f4" else 1e-12)


def test_none_is_a_missing_value_and_costs_integers_no_digits():
    x = [[None], *[[2**60 + row**2] for row in range(5)]]
    close(xc.whiten(x, nan_policy="omit")[1:], Exact(x[1:]).whitened, 1e-12)


@tables
def test_a_table_of_mixed_columns(table):
    columns = {
        "stamp": 1_700_000_000_000_000_000 + np.arange(12) ** 2,
        "flag": X[:, 0] > 0,
        "single": X[:, 1].astype("f4"),
        "double": X[:, 2],
    }
    z = xc.whiten(table(columns))
    assert type(z) is np.ndarray
    values = np.array([column.tolist() for column in columns.values()], object).T
    close(z, Exact(values).whitened, 1e-12)


@tables
def test_a_table_keeps_the_rounding_of_each_column(table):
    assert xc.whiten(table({name: x.astype("f4") for name, x in NAMED.items()})).dtype == "f4"
    assert xc.rank(table(NAMED | {"sum": (X[:, 0] + X[:, 1]).astype("f4")})) == 3
    assert xc.rank(table(NAMED | {"sum": X[:, 0] + 1e3 + 1e-7 * X[:, 1] ** 2, "n": range(12)})) == 5


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"a": X[:, 0], "b": pd.array([1, 2, None, *range(9)], dtype)})
        for dtype in ("Int64", "Float64", "float64")
    ]
    + [
        pd.DataFrame({"a": X[:, 0], "b": pd.array([True, False, None] + [True] * 9, "boolean")}),
        pl.DataFrame({"a": X[:, 0], "b": [1, 2, None, *range(9)]}),
        pl.DataFrame({"a": X[:, 0], "b": [True, False, None] + [True] * 9}),
        pl.DataFrame({"a": X[:, 0], "b": [Decimal(1), Decimal(2), None] + [Decimal("0.5")] * 9}),
    ],
)
def test_nulls_are_missing_values(frame):
    with pytest.raises(ValueError, match="at row 2, column 'b'"):
        xc.rank(frame)
    leverage = xc.centered_leverage(frame, nan_policy="omit")
    assert np.flatnonzero(np.isnan(leverage)).tolist() == [2]
    close(np.nansum(leverage), 2, 1e-12)


@pytest.mark.parametrize(
    "weights",
    [
        pd.Series([None, *range(1, 12)], dtype="Int64"),
        pd.Series([None] + [True] * 11, dtype="boolean"),
        pl.Series([None, *range(1, 12)]),
        np.ma.masked_equal(np.arange(12), 0),
    ],
)
def test_weights_may_be_a_column_with_nulls(weights):
    leverage = xc.centered_leverage(X, weights=weights, nan_policy="omit")
    assert np.isnan(leverage[0])
    close(leverage[1:], Exact(X[1:], np.array(list(weights[1:]), int)).leverage, 1e-12)


@tables
def test_later_tables_are_matched_by_name(table):
    first, later = table(NAMED), table({"c": X[:, 2], "text": ["z"] * 12} | NAMED)
    fitted = pickle.loads(pickle.dumps(xc.fit(first)))
    assert fitted.columns == ("a", "b", "c")
    close(fitted.whiten(later), xc.whiten(X), 1e-12)
    close(fitted.whiten(X), xc.whiten(X), 1e-12)
    close(xc.pairwise_mahalanobis(first, later), xc.pairwise_mahalanobis(X), 1e-12)
    close(xc.whiten([first, first[["c", "a", "b"]]])[1], xc.whiten(X), 1e-12)
    assert xc.fit([first, first]).columns == ("a", "b", "c")
    with pytest.raises(ValueError, match=r"`new` lacks the fitted columns \['b'\]"):
        fitted.whiten(first[["a", "c"]])


def test_a_covariance_table_is_matched_by_name_on_both_axes():
    frame = pd.DataFrame(NAMED | {"d": X[:, 0] ** 2})
    x, covariance = frame[["c", "a", "b"]], frame.cov()
    for given in (covariance, pl.DataFrame(covariance.to_dict("list"))):
        close(xc.pairwise_mahalanobis(x, covariance=given), xc.pairwise_mahalanobis(X), 1e-12)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X + 1j, r"`x` is complex \(complex128\).*separate columns"),
        (scipy.sparse.csr_array(X), "`x` is sparse.*dense"),
        (scipy.sparse.coo_matrix(X), "`x` is sparse.*dense"),
        (X.astype(str), "`x` holds text.*encode"),
        ([[1, "2"], [3, "4"]], "`x` holds text"),
        (np.array([[1, "2"], [3, None]], object), "`x` holds text"),
        (np.zeros((4, 2), "datetime64[s]"), r"`x` holds values of dtype datetime64\[s\]"),
        (np.zeros((4, 2), "timedelta64[s]"), r"`x` holds values of dtype timedelta64\[s\]"),
        (np.ma.array(X + 1j), "`x` is complex"),
        (NAMED, "`x` holds .*dict"),
        (pd.DataFrame(NAMED | {"city": "Oslo"}), "Column 'city' of `x` holds .*text.*encode"),
        (pl.DataFrame(NAMED | {"city": ["Oslo"] * 12}), "Column 'city' of `x` holds .*text"),
        (pd.DataFrame(NAMED | {"wave": 1j}), "Column 'wave' of `x` .*complex"),
        (pd.DataFrame(NAMED | {"kind": pd.Categorical([1, 2] * 6)}), "Column 'kind' of `x`"),
        (pd.DataFrame(NAMED | {"s": pd.arrays.SparseArray(X[:, 0])}), "Column 's' of `x`.*Sparse"),
        (pl.DataFrame(NAMED).lazy(), "`x` is a lazy table.*collect"),
    ],
)
def test_input_that_is_not_real_numbers(x, message):
    with pytest.raises(TypeError, match=message):
        xc.canonical_form(x)


def test_a_numpy_array_of_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    with pytest.raises(TypeError, match=r"`x` is a NumPy array of bfloat16.*astype"):
        xc.canonical_form(X.astype(bfloat16))


@pytest.mark.only("torch-float32", "jax-float32")
def test_sparse_arrays_of_other_libraries(xp):
    if xp.is_jax:
        from jax.experimental.sparse import BCOO

        x = BCOO.fromdense(xp.array(np.eye(2)), nse=2)
    else:
        x = xp.array(X).to_sparse()
    with pytest.raises(TypeError, match="`x` is sparse"):
        xc.rank(x)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[:, 0], {}, r"shape \(\.\.\., n, p\).*got \(12,\).*`x\[:, None\]` for one variable"),
        (pd.Series(X[:, 0]), {}, r"got \(12,\)"),
        (3.0, {}, r"got \(\)"),
        (X[:0], {}, r"at least one row and one column; got shape \(0, 3\)"),
        (X[:, :0], {}, "at least one row and one column"),
        (pd.DataFrame(), {}, "a table with no columns"),
        (pd.DataFrame(X, columns=["a", "b", "a"]), {}, "`x` .*'a'.*Rename"),
        ([X, X[:5]], {}, "`x` is ragged.*`weights` of 0"),
        ([np.ma.array(X), X[:5]], {}, "`x` is ragged.*`weights` of 0"),
        (X * [1, 1, 5e307], {}, "column 2, which is too large"),
        (X, {"weights": np.ones(3)}, r"`weights` must have shape \(\.\.\., 12\).*got \(3,\)"),
        (X, {"weights": 2}, "`weights` must have shape"),
        (X, {"weights": np.full(12, 1e308)}, "`weights` .*too large"),
        ([X] * 2, {"weights": np.ones((3, 12))}, r"`x` has \(2,\), `weights` has \(3,\)"),
        (X, {"nan_policy": "drop"}, "`nan_policy` must be one of 'raise', 'propagate', 'omit'"),
        (X, {"rtol": -1}, r"`rtol` .* must lie in \[0, 1\); got -1"),
        (X, {"rtol": np.nan}, "`rtol` .* must lie in"),
    ],
)
def test_bad_values_and_shapes(x, options, message):
    for function in (*FUNCTIONS, xc.fit, xc.pairwise_mahalanobis):
        with pytest.raises(ValueError, match=message):
            function(x, **options)


def test_rtol_must_be_a_number():
    with pytest.raises(TypeError, match="`rtol` must be a plain number or None; got str"):
        xc.rank(X, rtol="tight")


@pytest.mark.only("jit-float32", "cupy")
def test_shapes_are_checked_at_the_call(xp):
    with pytest.raises(ValueError, match="for one variable"):
        xp(xc.whiten, X[:, 0])
    with pytest.raises(ValueError, match="`weights` must have shape"):
        xp(xc.whiten, X, weights=np.ones(3))
    with pytest.raises(TypeError, match="`x` is complex"):
        xp(xc.whiten, X + 1j)


@pytest.mark.only("numpy", "torch-float32", "jax-float32")
def test_a_result_larger_than_memory_is_refused(xp):
    x = np.full((3_000_000, 1), np.nan)  # any work would report the NaN
    if xp.is_jax and next(iter(xp.array(0.0).devices())).platform != "cpu":
        pytest.skip("the result would not be on the host")
    size = "72,000.0 GB" if xp.double else "36,000.0 GB"
    for function in (xc.projection, xc.squared_distances, xc.pairwise_mahalanobis):
        with pytest.raises(MemoryError, match=rf"\(3000000, 3000000\) would take {size}.*block"):
            xp(function, x)


def test_other_results_larger_than_memory():
    with pytest.raises(MemoryError, match="The covariance"):
        _ = xc.fit(normal(2, 1_000_000)).covariance
    vast = np.broadcast_to(X, (10**6, 10**6, 12, 3))
    weights = np.broadcast_to(1.0, (10**6, 10**6, 12))
    for call in (
        lambda: xc.whiten(vast),
        lambda: xc.canonical_form(X, weights=weights),
        lambda: xc.squared_distances(X, weights=weights),
        lambda: xc.fit(X).whiten(vast),
    ):
        with pytest.raises(MemoryError, match="GB, and this machine has"):
            call()


def test_an_option_that_would_be_ignored_is_refused():
    means, known = np.eye(2), {"covariance": np.eye(2)}
    with pytest.raises(ValueError, match="`rtol` decides the rank of a `design`"):
        xc.PopulationClassifier(means, rtol=0.1, **known)
    with pytest.raises(ValueError, match="`rtol` decides the rank of a `design`"):
        xc.PopulationClassifier.from_samples(means, [0, 1], rtol=0.1, **known)
    points = xc.ManifoldClassifier(np.zeros((2, 2, 0)), offsets=means, **known)
    with pytest.raises(ValueError, match="`rule` is for the decisions of `predict`"):
        points.confusion(means, alpha=0.1, rule="distance")
