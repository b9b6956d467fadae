"""What the manifold classifier accepts, and what it says of the rest."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import xcanon as xc
from tests.classify.manifolds.test_classifier import methods
from tests.support.compare import assert_close
from tests.support.manifold_problems import (
    QUICK,
    C,
    N,
    P,
    assert_measures,
    build,
    least_squares,
    measure,
    problem,
    stored,
)

CASE = problem()
NAMES = list("abcdef")


def test_a_numpy_classifier_follows_the_library_and_dtype_of_x(xp):
    """Its float64 offset, which float32 cannot hold, still costs no accuracy."""
    case = CASE | {"x": xp.stored(CASE["x"] + 1e5), "offsets": CASE["offsets"] + 1e5}
    squares, labels, _ = xp(methods, build(case), case["x"])
    expected = least_squares(**case)[0]
    assert_close(squares, expected, rtol=xp.floor, atol=xp.floor)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1))


@pytest.mark.only(*QUICK, "jax-float32")
def test_lists_and_numpy_arrays_move_to_the_library_beside_them(xp):
    case = stored(xp, CASE)
    given = case | {"bases": xp.array(case["bases"]), "offsets": case["offsets"].tolist()}
    classifier = build(given)
    for x in (xp.array(case["x"]), case["x"].astype(xp.dtype)):
        assert_measures(xp, xp.host((classifier.dims, *methods(classifier, x))), case)


@pytest.mark.parametrize(
    ("own", "given", "result"), [("f4", "f8", "f8"), ("f8", "f2", "f4"), ("f4", "i2", "f8")]
)
def test_results_have_the_floating_dtype_of_x(own, given, result):
    case = {name: value.astype(given if name == "x" else own) for name, value in CASE.items()}
    squares, _, points = methods(build(case), case["x"])
    assert squares.dtype == points.dtype == result
    exact = {name: value.astype(float) for name, value in case.items()}
    np.testing.assert_allclose(squares, least_squares(**exact)[0], rtol=5e-5)


def test_two_other_libraries_are_refused():
    jnp, strict = pytest.importorskip("jax.numpy"), pytest.importorskip("array_api_strict")
    with pytest.raises(TypeError, match=r"`bases` is a array_api_strict.*`offsets` is a jax"):
        xc.ManifoldClassifier(strict.ones((1, 2, 1)), offsets=jnp.asarray([[0.0, 1.0]]))
    with pytest.raises(TypeError, match=r"`x` is a jax.*`classifier` is a array_api_strict"):
        xc.ManifoldClassifier(strict.ones((1, 2, 1))).predict(jnp.asarray([0.0, 1.0]))


def nearest_of_points(x, offsets):
    classifier = xc.ManifoldClassifier(np.zeros((2, 1, 0), np.int8), offsets=offsets)
    return classifier.squared_distances(x), classifier.predict(x)


@pytest.mark.only("numpy-float64", "strict-float64", "cupy-float64", "torch", "jit-float32")
@pytest.mark.parametrize(("start", "dtype"), [(0, "uint8"), (1_700_000_000, "int32")])
def test_integers_are_as_in_exact_arithmetic(xp, start, dtype):
    steps, marks = np.arange(200)[:, None], np.array([[50], [151]])
    squares, labels = xp(nearest_of_points, *((start + a).astype(dtype) for a in (steps, marks)))
    assert_close(squares, (steps - marks.T) ** 2, rtol=xp.floor, atol=xp.floor)
    np.testing.assert_array_equal(labels, steps[:, 0] > 100)


def test_nanosecond_timestamps_and_booleans():
    start = 1_700_000_000_000_000_000
    squares, labels = nearest_of_points([[start + 1], [start + 4]], [[start], [start + 5]])
    assert (squares.tolist(), labels.tolist()) == ([[1, 16], [16, 1]], [0, 1])
    assert nearest_of_points([[True], [False]], [[False], [True]])[1].tolist() == [1, 0]


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("name", ["offsets", "covariance"])
def test_a_classifier_made_from_a_table_matches_columns_by_name(table, name):
    def named(array, names=NAMES):
        return table({column: array[:, NAMES.index(column)] for column in names})

    classifier, expected = build(CASE | {name: named(CASE[name])}), least_squares(**CASE)[0]
    assert classifier.columns == tuple(NAMES)
    for x in (named(CASE["x"], NAMES[::-1]), CASE["x"]):
        np.testing.assert_allclose(classifier.squared_distances(x), expected)
    np.testing.assert_allclose(build(CASE).squared_distances(named(CASE["x"])), expected)
    with pytest.raises(ValueError, match=r"`x` lacks the fitted columns \['a'\]"):
        classifier.predict(named(CASE["x"], NAMES[1:]))


def test_lists_of_tables_name_the_variables_too():
    x = pd.DataFrame({"b": [3.0], "a": [1.0]})
    lines = xc.ManifoldClassifier.from_constraints([pd.DataFrame({"a": [1], "b": [0]})])
    np.testing.assert_allclose(lines.squared_distances(x), [[1]])
    np.testing.assert_allclose(lines.squared_distances(x.iloc[0]), [1])
    spreads = [pd.DataFrame({"a": [1, 0], "b": [0, 9]})]
    point = xc.ManifoldClassifier(np.zeros((1, 2, 0)), class_covariances=spreads)
    np.testing.assert_allclose(point.squared_distances(x), [[2]])


def test_the_tables_of_a_constructor_are_matched_to_the_first():
    offsets, x = (pd.DataFrame(CASE[name], columns=NAMES) for name in ("offsets", "x"))
    covariance = pd.DataFrame(CASE["covariance"][::-1, ::-1], columns=NAMES[::-1])
    classifier = build(CASE | {"offsets": offsets, "covariance": covariance})
    np.testing.assert_allclose(classifier.squared_distances(x), least_squares(**CASE)[0])
    with pytest.raises(ValueError, match=r"`offsets` and `covariance`.*same variables"):
        build(CASE | {"offsets": offsets.assign(g=0), "covariance": covariance})

    axes = [pd.DataFrame({"a": [1], "b": [0]}), pl.DataFrame({"b": [1], "a": [0]})]
    spreads = [pl.DataFrame({"b": [9, 0], "a": [0, 4]}), pd.DataFrame({"a": [4, 0], "b": [0, 9]})]
    lines = xc.ManifoldClassifier.from_constraints(axes, class_covariances=spreads)
    np.testing.assert_allclose(lines.squared_distances([4, 9]), [4, 9])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_bad_row_affects_only_itself(xp, value):
    x = CASE["x"].copy()
    x[4, 2] = value
    if xp.traced:
        found = [xp(measure, **CASE | {"x": x})[1:]]
    else:
        with pytest.raises(ValueError, match=r"`x` holds .* at row 4, column 2.*nan_policy"):
            xp(measure, **CASE | {"x": x})
        classifier = build({name: xp.array(array) for name, array in CASE.items()})
        calls = classifier.squared_distances, classifier.predict, classifier.nearest_points
        found = [[xp(call, x, nan_policy=how) for call in calls] for how in ("omit", "propagate")]
    clean = xp(measure, **CASE)[1:]
    for results in found:
        for result, expected, mark in zip(results, clean, (np.nan, -1, np.nan), strict=True):
            expected = expected.copy()
            expected[4] = mark
            assert_close(result, expected, rtol=xp.floor, atol=xp.floor)


def test_masks_and_nulls_are_missing_values():
    classifier, mask = build(CASE), np.arange(N * P).reshape(N, P) == P + 2
    nulls = pl.DataFrame(np.where(mask, np.nan, CASE["x"]), schema=NAMES).fill_nan(None)
    for x in (np.ma.array(CASE["x"], mask=mask), nulls):
        np.testing.assert_array_equal(classifier.predict(x, nan_policy="omit") < 0, mask.any(1))
    with pytest.raises(ValueError, match="row 1, column 'c'"):
        classifier.predict(nulls)
    with pytest.raises(ValueError, match="in data set 1 at row 1, column 2"):
        classifier.predict([CASE["x"], np.where(mask, np.nan, CASE["x"])])


def spoiled(name, index, value):
    array = CASE[name].copy()
    array[index] = value
    return {name: array}


SINGULAR = np.cov(CASE["x"] - CASE["x"].mean(axis=1, keepdims=True), rowvar=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoiled("bases", (1, 2, 0), np.nan), r"`bases\[1, 2, 0\]` is not finite"),
        (spoiled("offsets", (1, 2), np.inf), r"`offsets\[1, 2\]` is not finite"),
        (spoiled("nuisance", (3, 0), np.nan), r"`nuisance\[3, 0\]` is not finite"),
        (spoiled("covariance", (0, 0), np.nan), "`covariance` holds NaN"),
        (spoiled("covariance", (0, 1), 0.9), "`covariance` is not symmetric"),
        (spoiled("covariance", (2, 2), -1.0), "`covariance` is not (symmetric|positive definite)"),
        ({"covariance": np.diag([1.0, 1, 1, 1, 1, 0])}, "`covariance` is not positive definite"),
        ({"covariance": 2 * np.eye(P) - 1}, "`covariance` is not positive definite"),
        ({"covariance": SINGULAR}, "`covariance` is not positive definite.*redundant"),
    ],
)
def test_bad_values_raise_or_under_a_trace_give_nan(xp, change, message):
    if not xp.traced:
        with pytest.raises(ValueError, match=message):
            xp(measure, **CASE | change)
        return
    dims, squares, labels, points = xp(measure, **CASE | change)
    assert np.all(dims == -1) and np.all(labels == -1)
    assert np.isnan(squares).all() and np.isnan(points).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bases": []}, "`bases` is empty"),
        ({"bases": np.ones((P, 2))}, r"`bases` must have shape \(\.\.\., c, p, r\).*\(6, 2\)"),
        ({"bases": np.ones((0, P, 2))}, "c >= 1"),
        ({"bases": np.ones((C, 0, 2)), "offsets": None}, "at least one variable"),
        ({"bases": [np.ones(P)] * C}, r"`bases\[0\]` has shape \(6,\).*\(p, r\)"),
        ({"bases": [np.ones((P, 1)), np.ones((5, 2))]}, r"`bases\[1\]` has shape \(5, 2\)"),
        ({"bases": [np.ones((2, P, 1)), np.ones((2, P, 2))]}, "`bases`.*one array.*zeros"),
        ({"offsets": np.ones(P)}, r"`offsets` must have shape \(\.\.\., 3, 6\)"),
        ({"nuisance": np.ones(P)}, r"`nuisance` must have shape \(\.\.\., 6, q\)"),
        ({"covariance": np.ones(P)}, r"`covariance` must end in shape \(6, 6\)"),
        ({"class_covariances": np.ones((C, P, P))}, "not both"),
        ({"covariance": None, "class_covariances": np.eye(P)}, "a matrix for each manifold"),
        (
            {"covariance": None, "class_covariances": np.eye(P) * [[[1]], [[0]], [[1]]]},
            r"`class_covariances\[1\]` is not positive definite",
        ),
        (
            {"offsets": np.ones((2, C, P)), "nuisance": np.ones((5, P, 1))},
            r"`offsets` has \(2,\), `nuisance` has \(5,\)",
        ),
        ({"rtol": 1.5}, "`rtol`"),
    ],
)
def test_the_constructor_names_what_is_wrong(change, message):
    with pytest.raises(ValueError, match=message):
        build(CASE | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[[1, 1]], [[1, 0], [2, 0]]], [[0], [1, 3]]), "manifold 1 contradict each other"),
        (([[[0, 0]]], [[1]]), "manifold 0 contradict each other"),
        (([[[1, 1]], [[1, 0], [0, 1]]], [[0, 1], [1]]), r"have \[1, 2\] rows, and \[2, 1\] values"),
        ((np.ones((2, 1, 3)), np.ones((3, 1))), "one number for each row"),
        ((np.ones((2, 3)),), r"`constraints` must have shape \(\.\.\., c, m, p\)"),
        (([[[1, 1]]], [[np.nan]]), r"`values\[0, 0\]` is not finite"),
    ],
)
def test_from_constraints_names_what_is_wrong(arguments, message):
    with pytest.raises(ValueError, match=message):
        xc.ManifoldClassifier.from_constraints(*arguments)


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        ("predict", {"x": CASE["x"].T}, ValueError, r"6 columns.*\(6, 12\)"),
        ("predict", {"x": np.ones(5)}, ValueError, r"6 columns.*\(5,\)"),
        ("predict", {"x": 1.0}, ValueError, "6 columns"),
        ("predict", {"x": np.ones((3, N, P))}, ValueError, r"`x` has \(3,\), `classifier` has"),
        ("predict", {"x": CASE["x"] * 1j}, TypeError, "`x` is complex"),
        ("predict", {"x": [NAMES]}, TypeError, "`x` holds text"),
        ("predict", {"x": scipy.sparse.eye(P)}, TypeError, "`x` is sparse"),
        ("predict", {"x": pd.DataFrame({"a": ["s"]})}, TypeError, "Column 'a' of `x`"),
        ("predict", {"rule": "bayes"}, ValueError, "`rule` must be one of 'likelihood'"),
        ("squared_distances", {"nan_policy": "drop"}, ValueError, "`nan_policy` must be one of"),
        ("nearest_points", {"labels": np.ones(N)}, TypeError, "`labels` must be integers"),
        ("nearest_points", {"labels": [0, 1]}, ValueError, r"`labels` must have shape.*12"),
        ("nearest_points", {"labels": [C] * N}, ValueError, "`labels` holds 3.*0 to 2"),
        ("nearest_points", {"labels": [-3] * N}, ValueError, "`labels` holds -3"),
    ],
)
def test_the_methods_name_what_is_wrong(method, options, error, message):
    with pytest.raises(error, match=message):
        getattr(build(problem(0, (2,))), method)(**{"x": CASE["x"], **options})


def test_nesting_names_the_data_set():
    bases = np.array([np.eye(2), np.ones((2, 2))])[..., None]
    with pytest.raises(ValueError, match="Manifold 0 lies inside manifold 1 in data set 1"):
        xc.ManifoldClassifier(bases).predict([1.0, 2.0])


@pytest.mark.timeout(20)
@pytest.mark.parametrize("method", ["squared_distances", "nearest_points"])
def test_a_result_beyond_memory_is_refused_at_once(method):
    x = np.broadcast_to(CASE["x"][0], (10**12, P))
    with pytest.raises(MemoryError, match=r"GB.*fewer rows"):
        getattr(build(CASE), method)(x)


def test_the_record_is_immutable_and_keeps_no_view_of_its_arguments():
    case = copy.deepcopy(CASE)
    classifier = build(case)
    for array in (*case.values(), classifier.dims):
        array[...] = 0
    assert classifier.dims.tolist() == [3, 3, 3]
    np.testing.assert_allclose(classifier.squared_distances(CASE["x"]), least_squares(**CASE)[0])
    for name in ("dims", "anything"):
        with pytest.raises(AttributeError):
            setattr(classifier, name, 0)


@pytest.mark.only("numpy", "jax", "torch", "cupy")
def test_the_record_pickles_and_prints(xp):
    classifier = pickle.loads(pickle.dumps(build({k: xp.array(v) for k, v in CASE.items()})))
    assert repr(classifier) == "ManifoldClassifier(c=3, p=6, dims=[3, 3, 3])"
    assert_measures(xp, (xp.host(classifier.dims), *xp(methods, classifier, CASE["x"])), CASE)
    assert repr(build(problem(0, (2,)))) == "ManifoldClassifier(c=3, p=6, batch=(2,))"
