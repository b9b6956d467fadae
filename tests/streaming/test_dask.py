"""Dask arrays: lazy results that equal the eager ones, however the input is chunked."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import (
    FUNCTIONS,
    Results,
    affine_image,
    agree,
    close,
    mixed_batch,
    normal,
)
from tests.support.obenchain import with_peak_bytes

dask = pytest.importorskip("dask", reason="needs the `dask` extra")
da = pytest.importorskip("dask.array")


def refuse(*arguments, **options):
    raise AssertionError("computed too early")


@pytest.fixture(autouse=True)
def lazy_only(monkeypatch):
    """Fail whatever computes, other than through `computed`; and fit small data in parts."""
    monkeypatch.setattr("xcanon._streaming.dask.fit._SMALL", 0)
    with dask.config.set(scheduler=refuse):
        yield


def computed(*arrays):
    """The values of Dask arrays, which must have the shapes and dtypes that they announced."""
    assert all(isinstance(array, da.Array) for array in arrays)
    values = dask.compute(*arrays, scheduler="sync")
    for array, value in zip(arrays, values, strict=True):
        assert (array.shape, array.dtype) == (value.shape, value.dtype)
    return values if len(values) > 1 else values[0]


def same(lazy, expected, error=1e-11):
    found = computed(lazy)
    assert found.dtype == expected.dtype
    close(found, expected, error) if found.dtype.kind == "f" else np.testing.assert_equal(
        found, expected
    )


def everything(x, **options):
    return Results(*computed(*(function(x, **options) for function in FUNCTIONS)))


CHUNKS = {
    "by data set": (2, -1, -1),
    "by row": (-1, (5, 0, 1, 6), -1),
    "by both": (1, 7, -1),
    "by column": (4, -1, 2),
}


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("chunks", CHUNKS)
def test_hard_data_sets_get_their_exact_results(chunks, dtype, monkeypatch):
    x = mixed_batch().astype(dtype)
    if chunks == "by row":  # or else data sets this small would be put together again
        x, chunks = x[:, None], (1, 1, *CHUNKS[chunks][1:])
    lazy = da.from_array(x, CHUNKS.get(chunks, chunks))
    found = everything(lazy)
    for at in np.ndindex(x.shape[:-2]):
        agree(found.of(at), Exact(x[at]), 1e-12 if dtype == "f8" else 2e-4)
    assert found.form.dtype == dtype
    assert np.array_equal(found.squared_distances, found.squared_distances.mT)
    assert not found.squared_distances[4, ..., -1, -2].any()


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8"])
def test_many_chunks_of_tied_dependent_and_offset_rows(dtype):
    x = np.eye(5, dtype=int)[np.arange(150) // 30] @ np.triu(np.ones((5, 5), int))
    stored = affine_image(x, np.random.default_rng(0)) if dtype == "f8" else x.astype(dtype)
    stored = stored + {"f8": 0, "f4": 10_000, "i8": 17 * 10**17}[dtype]
    lazy = da.from_array(stored, (2, -1))
    same(
        xc.canonical_form(lazy),
        Exact(x).form.astype("f4" if dtype == "f4" else "f8"),
        5e-5 if dtype == "f4" else 1e-11,
    )


@pytest.mark.parametrize("chunks", [(2, -1, -1), (1, 5, -1)])
@pytest.mark.parametrize("nan_policy", ["omit", "propagate"])
def test_weights_and_missing_values(chunks, nan_policy):
    x, weights = normal(4, 12, 3), np.arange(48.0).reshape(4, 12) % 5
    x[0, 0, 0] = x[1, 7, 2] = np.nan  # the first has no weight
    x[2, :, 0], weights[3, 5:10] = np.inf, 0
    lazy, options = da.from_array(x, chunks), {"nan_policy": nan_policy}
    for given in (da.from_array(weights, (2, 10)), None):
        eager = None if given is None else weights
        for function in (*FUNCTIONS, xc.pairwise_mahalanobis):
            same(function(lazy, weights=given, **options), function(x, weights=eager, **options))


def test_only_the_weights_need_be_lazy_and_they_may_add_a_batch():
    x, weights = normal(12, 2), np.arange(36).reshape(3, 12) % 4
    expected = xc.whiten(x, weights=weights, ridge=0.1)
    same(xc.whiten(x, weights=da.from_array(weights, (2, 5)), ridge=0.1), expected)
    same(xc.whiten(da.from_array(x, 5), weights=weights, ridge=0.1), expected)


def test_saturated_wide_and_empty_input_is_mapped_in_silence():
    wide = normal(5, 200)
    same(xc.canonical_form(da.from_array(wide, (2, 50))), Exact(wide).form)
    same(xc.whiten(da.from_array(wide, (2, 50)), ridge=0.1), xc.whiten(wide, ridge=0.1))
    same(xc.canonical_form(da.zeros((0, 5, 2), chunks=2)), np.zeros((0, 5, 2)))
    same(xc.fit(wide[:, :2]).whiten(da.zeros((0, 2))), np.zeros((0, 2)))


@pytest.mark.parametrize("chunks", [(1, -1, -1), (1, 5, -1)])
@pytest.mark.parametrize("covariance", [None, "eager", "lazy"])
def test_mahalanobis_distances(chunks, covariance):
    x, y, weights = normal(2, 12, 3) + 50, normal(7, 3, seed=1) + 50, np.arange(12) % 4
    x[1, :, 2], x[0, 9], y[0] = 7, x[0, 1], x[0, 1]
    x[0, 3, 0] = y[2, 1] = np.nan
    eager = covariance and np.stack([np.eye(3) + 1, np.diag([1.0, 2, 0])])
    given = da.from_array(eager, 1) if covariance == "lazy" else eager
    lazy = da.from_array(x, chunks)
    for options in ({"squared": True}, {"weights": weights, "ridge": 0.1}):
        options["nan_policy"] = "omit"
        for first, second in [(lazy, None), (lazy, y), (x, da.from_array(y, 3))]:
            found = computed(xc.pairwise_mahalanobis(first, second, covariance=given, **options))
            queries = None if second is None else y
            expected = xc.pairwise_mahalanobis(x, queries, covariance=eager, **options)
            close(found, expected, 1e-12)
            assert np.array_equal(found == 0, expected == 0)
            assert second is not None or np.array_equal(found, found.mT, equal_nan=True)


def test_blocks_of_pairs_stay_small(monkeypatch):
    assert max(xc.projection(da.ones((200_000, 2), chunks=100_000)).chunksize) <= 4096
    monkeypatch.setattr("xcanon._streaming.dask.form._PAIR_ROWS", 4)
    for chunks in (-1, 9):
        x = normal(14, 2)
        same(xc.squared_distances(da.from_array(x, chunks)), Exact(x).squared_distances)


METHODS = "canonical_form from_canonical whiten unwhiten centered_leverage off_span"


@pytest.mark.parametrize("chunks", [(2, -1, -1), (1, 5, -1)])
def test_a_lazy_whitener_and_its_computed_twin(chunks):
    x, new = mixed_batch()[:5], normal(2, 1, 7, 3).astype("f4")
    lazy, eager = xc.fit(da.from_array(x, chunks)), xc.fit(x)
    assert isinstance(lazy, xc.Whitener)
    assert repr(lazy) == "LazyWhitener(p=3, batch=(5,))"
    kept = pickle.loads(pickle.dumps(lazy)).persist(scheduler="sync")
    twin = lazy.compute(scheduler="sync")
    assert type(twin) is xc.Whitener
    for name in ("mean", "count", "rank", "covariance", "singular_values"):
        same(getattr(lazy, name), getattr(eager, name))
        close(getattr(twin, name), getattr(eager, name), 1e-12)
    for name in METHODS.split():
        expected = getattr(eager, name)(new)
        for whitener, rows in [
            (kept, new),
            (kept, da.from_array(new, 2)),
            (twin, da.from_array(new, 3)),
        ]:
            same(getattr(whitener, name)(rows), expected, 1e-4)
    spread = da.from_array(x, (3, 4, -1))  # not the chunks of the fit
    same(lazy.whiten(spread), eager.whiten(x))
    same(eager.whiten(spread), eager.whiten(x))


def test_a_table_keeps_its_names_and_eager_arguments_are_copied():
    table, weights = pd.DataFrame(normal(12, 2), columns=["a", "b"]), np.arange(12.0)
    lazy = xc.fit(table, weights=da.from_array(weights, 5))
    same(lazy.whiten(table[["b", "a"]]), xc.fit(table, weights=weights).whiten(table))
    expected = xc.whiten(table, weights=weights)
    result = xc.whiten(da.from_array(table.to_numpy(), 5), weights=weights)
    weights[:] = 1
    same(result, expected)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_manifold_classifier(batch):
    classifier = xc.ManifoldClassifier(
        normal(*batch, 3, 4, 1), offsets=normal(3, 4, seed=1), covariance=np.eye(4) + 0.5
    )
    x, labels = 2 * normal(3, 10, 4, seed=2), np.arange(10) % 4 - 1
    x[1, 6, 0] = np.nan
    lazy, omit = da.from_array(x, (2, 4, 3)), {"nan_policy": "omit"}
    for name, options in [
        ("squared_distances", {}),
        ("predict", {"rule": "distance"}),
        ("nearest_points", {}),
        ("nearest_points", {"labels": labels}),
        ("log_scores", {"spread": 2.0, "priors": [1, 2, 3]}),
        ("log_scores", {"spread": np.arange(18.0).reshape(2, 3, 3)}),
    ]:
        method = getattr(classifier, name)
        same(method(lazy, **options, **omit), method(x, **options, **omit))
    same(
        classifier.nearest_points(x[0], da.from_array(labels, 3)),
        classifier.nearest_points(x[0], labels),
    )
    same(classifier.predict(lazy[0, 0]), classifier.predict(x[0, 0]))
    found, expected = (classifier.decide(rows, alpha=0.1, **omit) for rows in (lazy, x))
    for name in ("label", "ambiguous", "pvalues"):
        same(getattr(found, name), getattr(expected, name))
    assert dask.compute(found, scheduler="sync")[0].label.tolist() == expected.label.tolist()


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("classes", [["a", "bb", "ccc"], np.uint8([0, 7, 255])])
def test_the_population_classifier(batch, classes):
    groups = np.repeat(classes, 6)
    classifier = xc.PopulationClassifier.from_samples(normal(*batch, 18, 4), groups)
    x = normal(3, 10, 4, seed=2)
    same(classifier.predict(da.from_array(x, (2, 4, 4))), classifier.predict(x))
    x[1, 6, 0] = np.nan  # only this row's block needs room for a value that is no class
    lazy, errors = da.from_array(x, (2, 4, 4)), np.eye(4) * np.arange(3)[:, None, None]
    for name, options in [
        ("squared_distances", {"count": 2}),
        ("predict", {"error_covariance": errors}),
        ("predict_proba", {"priors": np.arange(9).reshape(3, 3)}),
    ]:
        method = partial(getattr(classifier, name), nan_policy="omit", **options)
        same(method(lazy), method(x))
    with pytest.raises(ValueError, match="in data set 1 at row 6, column 0"):
        computed(classifier.predict(lazy))


@pytest.mark.parametrize("chunks", [(1, 2, -1, -1), (1, 1, 5, -1)])
def test_errors_on_values_wait_for_compute_and_name_the_place_in_the_whole(chunks):
    x, weights = normal(2, 4, 12, 3), np.ones((2, 4, 12))
    good = da.from_array(x.copy(), chunks)
    x[1, 3, 11, 2], weights[1, 2, 7] = np.nan, -1
    bad, place = da.from_array(x, chunks), r"NaN .* in data set \(1, 3\) at row 11, column 2"
    classifier = xc.ManifoldClassifier(normal(2, 3, 1))
    light = np.where(weights.min(-1, keepdims=True) < 0, 0.01, weights)
    for result, words in [
        *((function(bad), f"`x` holds {place}") for function in FUNCTIONS),
        (xc.fit(bad).mean, f"`x` holds {place}"),
        (xc.fit(good).whiten(bad), f"`new` holds {place}"),
        (xc.fit(x[0]).off_span(bad), f"`new` holds {place}"),
        (classifier.predict(bad), f"`x` holds {place}"),
        (xc.pairwise_mahalanobis(good, bad), f"`y` holds {place}"),
        (xc.pairwise_mahalanobis(good, bad, covariance=np.eye(3)), f"`y` holds {place}"),
        (xc.pairwise_mahalanobis(bad, covariance=np.eye(3)), f"`x` holds {place}"),
        (xc.rank(good, weights=weights), r"holds -1 in data set \(1, 2\) at row 7"),
        (xc.whiten(good, weights=light), r"sum to at most 1 in data set \(1, 2\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            computed(result)


X = da.from_array(normal(12, 3), 5)
FITTED = xc.fit(normal(2, 12, 3))
LINES = xc.ManifoldClassifier(normal(2, 3, 1), covariance=np.eye(3))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: xc.whiten(X[:, 0]), ValueError, r"got \(12,\)"),
        (lambda: xc.whiten(X[:1]), ValueError, "1 row"),
        (lambda: xc.rank(X[:0]), ValueError, "at least one row"),
        (lambda: xc.rank(X * 1j), TypeError, "complex"),
        (lambda: xc.rank(X[X[:, 0] > 0]), ValueError, "compute_chunk_sizes"),
        (lambda: xc.rank(X, rtol=2), ValueError, "`rtol`"),
        (lambda: xc.rank(X, nan_policy="skip"), ValueError, "`nan_policy`"),
        (lambda: xc.fit(X, ridge=-1), ValueError, "`ridge`"),
        (lambda: xc.fit(X, weights=X[:5, 0]), ValueError, r"\(\.\.\., 12\).* got \(5,\)"),
        (lambda: xc.fit(da.stack([X] * 2), weights=np.ones((3, 12))), ValueError, "broadcast"),
        (lambda: xc.fit(X, ridge=1).canonical_form(X), ValueError, "not defined with a `ridge`"),
        (lambda: xc.fit(X).whiten(X[:, :2]), ValueError, r"3 columns.* \(12, 2\)"),
        (lambda: FITTED.whiten(X[:, :2]), ValueError, r"3 columns.* \(12, 2\)"),
        (lambda: FITTED.whiten(X[0, :2]), ValueError, r"got shape \(2,\)"),
        (lambda: FITTED.whiten(da.stack([X] * 3)), ValueError, r"`Whitener` has \(2,\)"),
        (lambda: xc.pairwise_mahalanobis(X, X[:, :2]), ValueError, "`y` must have 3 columns"),
        (lambda: xc.pairwise_mahalanobis(X, covariance=np.eye(2)), ValueError, r"\(3, 3\)"),
        (lambda: LINES.predict(X, rule="best"), ValueError, "`rule`"),
        (lambda: LINES.nearest_points(X, [0, 1]), ValueError, "one for each row"),
        (lambda: LINES.decide(X, alpha=2), ValueError, "`alpha`"),
        (lambda: LINES.confusion(X[:2]), TypeError, r"Dask array.*`.compute\(\)`"),
        (lambda: xc.ManifoldClassifier(X[None]), TypeError, "Dask array"),
        (lambda: xc.whiten([X, X]), TypeError, "Dask array"),
        (lambda: xc.whiten(X, ridge=X.sum()), TypeError, "Dask array"),
        (lambda: xc.stepwise(X), TypeError, "Dask array"),
        (lambda: xc.scatter(normal(12, 3), X[:, 0] > 0), TypeError, "Dask array"),
        (lambda: xc.affine_map(normal(12, 3), X), TypeError, "Dask array"),
        (lambda: xc.laws.centered_leverage(9, 2).sf(X), TypeError, "Dask array"),
        (lambda: xc.PopulationClassifier.from_samples(X, [0, 1] * 6), TypeError, "Dask array"),
        (lambda: xc.fit_chunks(X), TypeError, "Dask array"),
        (lambda: xc.fit_chunks([X]), TypeError, "Dask array"),
    ],
)
def test_shapes_options_and_unsupported_calls_are_refused_at_once(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.only("strict-float64")
def test_a_second_library_is_refused(xp):
    with pytest.raises(TypeError, match="one library"):
        xc.whiten(X, weights=xp.array(np.ones(12)))
    with pytest.raises(TypeError, match="one library"):
        xc.fit(xp.array(normal(12, 3))).whiten(X)


def loaded(load, count, shape):
    blocks = [da.from_delayed(dask.delayed(load)(at), shape, float) for at in range(count)]
    return da.concatenate(blocks)


@pytest.mark.parametrize("form", [xc.canonical_form, lambda x: xc.fit(x).canonical_form(x)])
def test_a_large_array_is_read_twice_rather_than_held(form):
    x = loaded(lambda at: normal(4000, 8, seed=at), 60, (4000, 8)) + 1
    with dask.config.set({"array.chunk-size": "1 MB"}):
        w = form(x)
    gram = (w[:, :, None] * w[:, None, :2]).sum(axis=0)
    found, peak = with_peak_bytes(lambda: computed(gram))
    close(found, np.eye(8, 2), 1e-12)
    assert peak < x.nbytes / 3


def test_a_second_reading_serves_a_batch_of_weights():
    x, weights = np.arange(24).reshape(12, 2) ** 2, np.arange(36).reshape(3, 12) % 4
    with dask.config.set({"array.chunk-size": "100 B"}):
        lazy = xc.whiten(da.from_array(x, 5) + 0, weights=da.from_array(weights, (2, 7)))
    same(lazy, xc.whiten(x, weights=weights))


def test_a_source_that_changes_between_the_passes_is_an_error():
    rng = np.random.default_rng(0)
    x = loaded(lambda at: rng.random((20, 2)), 3, (20, 2))
    w = computed(xc.canonical_form(x))  # small, and so read once
    close(w.T @ w, np.eye(2), 1e-12)
    with dask.config.set({"array.chunk-size": "100 B"}):
        with pytest.raises(ValueError, match="read a second time"):
            computed(xc.canonical_form(x))
        w = computed(xc.canonical_form(x.persist(scheduler="sync")))
    close(w.T @ w, np.eye(2), 1e-12)


CHANGES = {
    "drawn again": lambda x: x + normal(20, 2, seed=5),
    "moved": lambda x: x + 1,
    "one inner row": lambda x: x + (np.arange(20) == 7)[:, None],
    "reordered": lambda x: x[[0, *range(18, 0, -1), 19]],
    "a row lost": lambda x: np.where((np.arange(20) == 7)[:, None], np.nan, x),
}


def read_twice(first, second):
    """Two chunks that hold `first` until both have been read, and then `second`."""
    reads = []

    def load(at):
        reads.append(at)
        return first if len(reads) <= 2 else second

    parts = [da.from_delayed(dask.delayed(load)(at), first.shape, first.dtype) for at in range(2)]
    return da.concatenate(parts)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("offset", [0.0, 1e9, 2**60])
def test_a_change_between_the_passes_is_seen_in_any_row_and_at_any_offset(change, offset):
    x = (normal(20, 2) * 100).astype(int) + offset
    with dask.config.set({"array.chunk-size": "100 B"}):
        w = xc.canonical_form(read_twice(x, CHANGES[change](x)), nan_policy="omit")
    with pytest.raises(ValueError, match="read a second time"):
        computed(w)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rounding_and_absent_rows_may_differ_between_the_passes(dtype):
    x = (normal(20, 3) * [1, 1, 0] + [0, 10, 0.3]).astype(dtype)
    again, weights = np.nextafter(x, dtype(99)), np.tile(np.arange(20) > 0, 2)
    again[0] = 1e30
    with dask.config.set({"array.chunk-size": "100 B"}):
        w = xc.canonical_form(read_twice(x, again), weights=weights)
    same(w, xc.canonical_form(np.tile(x, (2, 1)), weights=weights), 1e3 * np.finfo(dtype).eps)


def test_chunks_coarser_than_the_declared_dtype_are_an_error():
    x = (normal(40, 2) @ normal(2, 3)).astype(np.float32)
    lazy = da.from_delayed(dask.delayed(x), x.shape, np.float64).rechunk((20, 3))
    with pytest.raises(ValueError, match="declared as float64, but a chunk of it holds float32"):
        computed(xc.rank(lazy))


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("rows", [5, 12])
def test_a_whitener_serves_as_the_covariance_of_dask_rows(batch, rows):
    fitted, x = np.random.default_rng(0).standard_normal((2, *batch, 12, 3))
    centred = fitted - fitted.mean(axis=-2, keepdims=True)
    gaps = x[..., :, None, :] - x[..., None, :, :]
    precision = np.linalg.inv(centred.mT @ centred / 11)
    expected = np.einsum("...ijk,...kl,...ijl->...ij", gaps, precision, gaps)
    chunked = da.from_array(x, chunks=(*[2] * len(batch), rows, 3))
    found = xc.pairwise_mahalanobis(chunked, covariance=xc.fit(fitted), squared=True)
    np.testing.assert_allclose(found.compute(scheduler="sync"), expected, atol=1e-11)
    with pytest.raises(ValueError, match=r"`covariance` must end in shape \(3, 3\)"):
        xc.pairwise_mahalanobis(chunked, covariance=xc.fit(fitted[..., :2]))
    with pytest.raises(TypeError, match="whitener of a Dask array"):
        xc.pairwise_mahalanobis(chunked, covariance=xc.fit(chunked))


def test_the_log_determinant_of_a_dask_fit():
    x = np.random.default_rng(0).standard_normal((40, 3))
    found = xc.fit(da.from_array(x, chunks=(10, 3))).log_det.compute(scheduler="sync")
    assert found == pytest.approx(np.linalg.slogdet(np.cov(x.T))[1], abs=1e-13)
