"""`reg_covar` is a variance that is added to the diagonal of the covariance, after any ridge."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal

pytestmark = pytest.mark.usefixtures("no_kernels")


def features(n, p, seed=0):
    """Live columns, a dead one at 0, a dead one far from it, a nearly dead one and a repeat."""
    x = normal(n, p, seed=seed).astype(np.float32).astype(np.float64)
    x[:, 1], x[:, 2], x[:, 3], x[:, 4] = 0, 10_000.125, x[:, 3] * 2.0**-80, x[:, 0]
    return x


def regularised(covariance, ridge, reg_covar, share=0.0):
    variances = np.diag(covariance)
    return (1 - share) * covariance + np.diag((share + ridge) * variances + reg_covar)


def whitened(rows, covariance):
    return np.linalg.solve(np.linalg.cholesky(covariance), rows.T).T


def members(x, new, weights, **options):
    fitted = xc.fit(x, weights=weights, **options)
    z = fitted.whiten(new)
    back = fitted.unwhiten(z)
    return z, back, fitted.covariance, fitted.log_det, fitted.rank, fitted.off_span(new)


@pytest.mark.only("numpy", "jit-float32", "strict-float64", "torch-float32", "cupy-float32")
@pytest.mark.parametrize(("n", "p"), [(30, 6), (5, 1030)])
def test_a_fit_has_full_rank_whatever_its_columns(xp, n, p):
    x = np.stack([features(n, p), normal(n, p, seed=1)])
    new, weights = x[:, :3] + 0.25, 1 + np.arange(n) % 3.0
    reg_covar = 0.5 + np.arange(p) % 3 / 4
    found = xp(members, x, new, weights, reg_covar=reg_covar, ridge=0.125)
    for at, (z, back, covariance, log_det, rank, off) in enumerate(zip(*found, strict=True)):
        expected = regularised(np.cov(x[at].T, fweights=weights), 0.125, reg_covar)
        gaps = new[at] - np.average(x[at], axis=0, weights=weights)
        assert_close(z, whitened(gaps, expected), atol=20 * xp.floor)
        assert_close(back, new[at], atol=20 * xp.floor, rtol=xp.floor)
        assert_close(covariance, expected, of_largest=xp.floor)
        assert_close(log_det, np.linalg.slogdet(expected)[1], atol=p * xp.floor)
        assert rank == p and not off.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("reg_covar", [1.0, 1e-4, 1e-7])  # one pass, two, and the fallback
@pytest.mark.parametrize(("n", "p"), [(40, 6), (6, 140)])
def test_a_small_variance_is_not_taken_for_rounding(dtype, reg_covar, n, p):
    x = features(n, p)
    gaps = x - x.mean(axis=0)
    upper = np.linalg.qr(np.vstack([gaps / (n - 1) ** 0.5, reg_covar**0.5 * np.eye(p)]), mode="r")
    expected = np.linalg.solve(upper.T, gaps.T).T * np.sign(np.diag(upper))
    allowed = max(200 * np.finfo(dtype).eps * (p / reg_covar) ** 0.5 / p**0.5, 1e-12)
    assert_close(xc.whiten(x.astype(dtype), reg_covar=reg_covar), expected, atol=allowed)


def test_a_column_without_one_can_still_be_constant():
    fitted = xc.fit(features(30, 6), reg_covar=[0, 0.5, 0, 0.5, 0.5, 0])
    assert fitted.rank == 5
    assert fitted.off_span(fitted.mean + np.eye(6)).tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("p", [6, 1030])
def test_it_is_added_after_shrinkage_and_leaves_the_share_alone(p):
    x = features(12, p) + normal(12, 1) * (np.arange(p) > 4)
    fitted, share = xc.fit(x, ridge="auto", reg_covar=0.3), xc.fit(x, ridge="auto").shrinkage
    assert fitted.shrinkage == share
    assert_close(fitted.covariance, regularised(np.cov(x.T), 0, 0.3, share), atol=1e-10)


def test_every_way_to_fit_gives_one_whitener():
    da = pytest.importorskip("dask.array")
    x, options = features(9000, 6), {"ridge": 0.1, "reg_covar": np.linspace(0.1, 0.6, 6)}
    expected = regularised(np.cov(x.T), **options)
    z = whitened(x - x.mean(axis=0), expected)
    fits = [
        xc.fit_chunks(np.split(x, 3), **options),
        xc.from_dict(xc.to_dict(xc.fit(x, **options))),
    ]
    for rows in (3000, 9000):
        lazy = da.from_array(x, (rows, 6))
        fits.append(xc.fit(lazy, **options).compute())
        assert_close(xc.whiten(lazy, **options).compute(), z, atol=1e-10)
    for fitted in fits:
        assert_close(fitted.covariance, expected, atol=1e-12)
        assert_close(fitted.whiten(x), z, atol=1e-10)


def test_a_very_wide_fit_is_saved():
    x = features(5, 1030)
    loaded = xc.from_dict(xc.to_dict(xc.fit(x, reg_covar=0.1)))
    assert_close(loaded.covariance, regularised(np.cov(x.T), 0, 0.1), atol=1e-12)


def test_a_series_goes_by_its_labels():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(normal(9, 3), columns=list("abc"))
    reg_covar = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
    for fitted in (xc.fit(table, reg_covar=reg_covar), xc.fit_chunks([table], reg_covar=reg_covar)):
        assert_close(fitted.covariance, table.cov() + np.diag([1, 2, 3]), atol=1e-12)


def test_distances():
    x, y = features(20, 6), features(4, 6, seed=1) + 0.5
    expected = regularised(np.cov(x.T), 0.2, 0.1)
    for other, covariance in [(None, None), (y, None), (y, np.cov(x.T))]:
        gaps = x[:, None] - (x if other is None else y)
        found = xc.pairwise_mahalanobis(
            x, other, covariance=covariance, ridge=0.2, reg_covar=0.1, squared=True
        )
        assert_close(found, np.sum(gaps @ np.linalg.inv(expected) * gaps, -1), of_largest=1e-11)


def by_class(x, groups):
    """The class means, and the pooled covariance."""
    means = np.stack([x[groups == group].mean(axis=0) for group in range(3)])
    residuals = x - means[groups]
    return means, residuals.T @ residuals / (len(x) - 3)


@pytest.mark.parametrize("ridge", [0.0, 0.2, "auto", None])
@pytest.mark.parametrize(("n", "p"), [(60, 7), (9, 14), (9, 1030)])
def test_the_pooled_covariance(ridge, n, p):
    x, groups = features(n, p), np.arange(n) % 3
    x[:, 5] = groups
    model = xc.PopulationClassifier.from_samples(x, groups, ridge=ridge, reg_covar=0.25)
    shrunk = ridge == "auto" or (ridge is None and p > n)
    share = xc.PopulationClassifier.from_samples(x, groups, ridge="auto").shrinkage * shrunk
    assert_close(model.shrinkage, share, atol=1e-12)
    expected = regularised(by_class(x, groups)[1], 0.2 * (ridge == 0.2), 0.25, share)
    assert_close(model.covariance, expected, atol=1e-9)


def test_a_covariance_that_a_classifier_is_given():
    x, groups = normal(12, 3), np.arange(12) % 3
    for covariance in (np.cov(x.T), xc.fit(x)):
        model = xc.PopulationClassifier.from_samples(x, groups, covariance=covariance, reg_covar=2)
        assert_close(model.covariance, np.cov(x.T) + 2 * np.eye(3), atol=1e-12)


@pytest.mark.parametrize("ridge", [0.0, 0.2, "auto"])
@pytest.mark.parametrize(("n", "p"), [(30, 7), (9, 1030)])
def test_discriminant_axes(ridge, n, p):
    x, groups = features(n, p), np.arange(n) % 3
    x[:, 5] = groups
    found = xc.discriminant(x, groups, ridge=ridge, reg_covar=0.25)
    means, pooled = by_class(x, groups)
    within = regularised(pooled, 0.2 * (ridge == 0.2), 0.25, found.shrinkage)
    among = whitened(means - x.mean(axis=0), within) * (n / 3 / (n - 3)) ** 0.5
    assert_close(found.eigenvalues, np.linalg.svdvals(among)[:2] ** 2, rtol=1e-9)
    assert_close(found.scalings.T @ within @ found.scalings, np.eye(2), atol=1e-9)


@pytest.mark.parametrize("ridge", [0.0, 0.2, "auto"])
@pytest.mark.parametrize("p", [6, 1030])
def test_canonical_correlations(ridge, p):
    x, y = features(12, p), normal(12, 2, seed=3)
    found = xc.canonical_correlations(x, y, ridge=ridge, reg_covar=0.25)
    whole = regularised(np.cov(x.T, y.T), 0.2 * (ridge == 0.2), 0.25, found.shrinkage)
    cross = whitened(whitened(whole[p:, :p], whole[:p, :p]).T, whole[p:, p:])
    assert_close(found.correlations, np.linalg.svdvals(cross), atol=1e-9)
    assert_close(found.x_weights.T @ whole[:p, :p] @ found.x_weights, np.eye(2), atol=1e-9)


def test_the_estimators():
    pytest.importorskip("sklearn")
    from xcanon.estimators import CanonicalTransformer, PopulationDiscriminant

    x, groups, reg_covar = features(30, 6), np.arange(30) % 3, np.linspace(0.1, 0.6, 6)
    model = CanonicalTransformer(reg_covar=reg_covar).fit(x[:20]).partial_fit(x[20:])
    assert_close(model.whitener_.covariance, np.cov(x.T) + np.diag(reg_covar), atol=1e-11)
    model = PopulationDiscriminant(reg_covar=0.5).fit(x, groups)
    assert_close(model.classifier_.covariance, by_class(x, groups)[1] + np.eye(6) / 2, atol=1e-11)
    with pytest.raises(ValueError, match="`reg_covar`"):
        CanonicalTransformer("canonical", reg_covar=0.5).fit(x)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf, "auto", None, [1, 2], [1, -1, 1], np.eye(3)])
def test_bad_values_are_named(bad):
    for function in (xc.whiten, xc.fit, xc.fit_chunks):
        with pytest.raises(ValueError, match="`reg_covar`"):
            function(normal(9, 3), reg_covar=bad)


def test_what_cannot_take_it_says_so():
    x, wide = normal(9, 3), normal(6, 1030)
    all_but_one = np.sign(np.arange(1030.0))
    fitted = xc.fit(x, reg_covar=0.1)
    for call in (
        lambda: fitted.canonical_form(x),
        lambda: xc.outliers(fitted, x),
        lambda: xc.pairwise_mahalanobis(x, covariance=xc.fit(x), reg_covar=0.1),
        lambda: xc.canonical_correlations(x, x, reg_covar=np.ones(3)),
        lambda: xc.whiten(wide, reg_covar=all_but_one),
        lambda: xc.discriminant(wide, np.arange(6) % 2, ridge=0, reg_covar=all_but_one),
    ):
        with pytest.raises(ValueError, match="`reg_covar`"):
            call()
    assert_close(
        xc.fit(x, reg_covar=np.zeros(3)).canonical_form(x), xc.canonical_form(x), atol=1e-12
    )


@pytest.mark.only("jit-float32")
def test_a_bad_traced_value_gives_nan(xp):
    assert np.isnan(xp(xc.whiten, normal(9, 3), reg_covar=np.array([1.0, -1.0, 1.0]))).all()


@pytest.mark.only("jit-float64")
def test_the_derivative_of_a_very_wide_fit(xp):
    import jax

    x, step, target = features(4, 1030), normal(4, 1030, seed=1), normal(4, 1030, seed=2)

    def loss(t):
        return (xc.whiten(x + t * step, reg_covar=0.3 + t) * target).sum()

    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(loss)))(0.0)
    assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-6)
    assert_close(curvature, (loss(1e-4) - 2 * loss(0.0) + loss(-1e-4)) / 1e-8, rtol=1e-4)


@pytest.mark.only("float32")
def test_one_that_rounding_would_lose_still_sets_new_rows_apart(xp):
    x, new = xp.stored(1e4 * normal(6, 20)), xp.stored(1e4 * normal(2, 20, seed=1))

    def results(x, new):
        fitted = xc.fit(x, reg_covar=1e-6)
        return fitted.rank, fitted.covariance, fitted.whiten(x), fitted.whiten(new)

    rank, covariance, own, others = xp(results, x, new)
    assert rank == 20
    assert_close(covariance, np.cov(x.T), of_largest=20 * xp.eps)
    assert_close(own @ own.T, 5 * (np.eye(6) - 1 / 6), atol=0.01)
    assert (np.sum(others**2, axis=1) > 1e8).all()


@pytest.mark.only("numpy-float32", "jit-float32", "strict-float32", "torch-float32")
@pytest.mark.slow
def test_the_usual_setting_serves_wide_float32_features(xp):
    """1,030 columns take the same way as 2,048, and their reference is quicker."""
    x = xp.stored(3 * np.maximum(normal(64, 1030) + normal(1, 1030, seed=1), 0))
    new = xp.stored(np.abs(normal(3, 1030, seed=2)))

    def results(x, new):
        fitted = xc.fit(x, reg_covar=1e-5)
        z = fitted.whiten(new)
        return fitted.whiten(x), z, fitted.unwhiten(z), fitted.log_det, fitted.rank

    own, others, back, log_det, rank = xp(results, x, new)
    covariance = regularised(np.cov(x.T), 0, 1e-5)
    allowed = 20 * xp.eps * 1e3  # the promise, for a κ that is larger still
    assert rank == 1030
    assert_close(back, new, of_largest=xp.floor)
    assert_close(own, whitened(x - x.mean(axis=0), covariance), of_largest=allowed)
    assert_close(others, whitened(new - x.mean(axis=0), covariance), of_largest=allowed)
    assert_close(log_det, np.linalg.slogdet(covariance)[1], atol=0.1)


def test_the_usual_setting_serves_whatever_takes_wide_float32_features():
    x = np.maximum(3 * (normal(12, 2, 4100) + normal(1, 1, 4100, seed=1)), 0).astype(np.float32)
    x, groups = x.transpose(1, 0, 2), np.arange(12) % 3
    x[..., :200] *= np.arange(12)[:, None] < 2  # so that the first blocks are singular

    def results(x):
        options, new = {"ridge": 0, "reg_covar": 1e-5}, x[::-1, :3]
        fitted = xc.from_dict(xc.to_dict(xc.fit(x, **options)))
        classes = xc.PopulationClassifier.from_samples(x, groups, **options)
        pairs = xc.canonical_correlations(x, x[::-1, :, 300:302], **options)
        axes = xc.discriminant(x, groups, **options)
        return (
            fitted.whiten(new),
            classes.squared_distances(new),
            abs(axes.scalings),
            pairs.correlations,
        )

    for found, expected in zip(results(x), results(x.astype(np.float64)), strict=True):
        assert found.dtype == np.float32
        assert_close(found, expected, of_largest=1e-3)


@pytest.mark.only("numpy-float32", "jit-float32")
def test_a_constant_far_beyond_it_keeps_its_direction(xp):
    x = xp.stored(np.column_stack([normal(30, 2), np.full(30, 2.0**90)]))

    def results(x):
        fitted = xc.fit(x, reg_covar=1e-5)
        return fitted.rank, fitted.whiten(x)

    rank, z = xp(results, x)
    gaps = x[:, :2] - x[:, :2].mean(axis=0)
    assert rank == 3 and not z[:, 2].any()
    assert_close(z[:, :2], whitened(gaps, regularised(np.cov(gaps.T), 0, 1e-5)), atol=xp.floor)


@pytest.mark.only("numpy", "jit-float32")
def test_pairs_beyond_the_rank_of_the_rows_do_not_exist(xp):
    x, y = 10 * normal(40, 4), normal(40, 4, seed=1)
    x[:, 1], x[:, 3] = 0, x[:, 0] - x[:, 2]

    def results(x, y):
        found = xc.canonical_correlations(x, y, reg_covar=1e-3)
        return found.correlations, found.x_weights, found.y_weights

    correlations, *weights = xp(results, x, y)
    whole = regularised(np.cov(x.T, y.T), 0, 1e-3)
    cross = whitened(whitened(whole[4:, :4], whole[:4, :4]).T, whole[4:, 4:])
    assert_close(correlations[:2], np.linalg.svdvals(cross)[:2], atol=10 * xp.floor)
    assert not correlations[2:].any() and not np.any(np.array(weights)[..., 2:])


@pytest.mark.only("jit-float32")
def test_distances_under_a_gradient_keep_their_digits_beside_far_classes(xp):
    import jax

    means = xp.stored(normal(5, 16) + np.array([0, 0, 1e4, 1e4, 1e4])[:, None])
    rows, covariance = xp.stored(means + normal(5, 16, seed=1)), np.cov(normal(60, 16, seed=2).T)
    model = xc.PopulationClassifier(means.astype("f4"), covariance=covariance.astype("f4"))
    found, pull_back = jax.vjp(jax.jit(model.squared_distances), rows.astype("f4"))
    gaps = rows[:, None] - means
    slopes = gaps @ np.linalg.inv(covariance)
    assert_close(found, np.sum(gaps * slopes, axis=-1), rtol=xp.floor)
    assert_close(pull_back(np.eye(5, dtype="f4"))[0], 2 * slopes.diagonal().T, of_largest=xp.floor)


@pytest.mark.only("numpy-float32", "torch-float32")
@pytest.mark.parametrize("p", [260, 1030])
def test_rows_of_low_rank_come_out_white(xp, p):
    """The first 12 columns are nearly dependent, which a plain triangular inverse amplifies."""
    loadings = 10 * normal(12, p, seed=1)
    loadings[:, 11] = loadings[:, :11].sum(axis=1) + 0.01 * loadings[:, 11]
    z = xp(xc.whiten, normal(64, 12) @ loadings, reg_covar=1e-4)
    assert_close(np.linalg.svd(z / 63**0.5, compute_uv=False)[:12], np.ones(12), atol=1e-3)


def test_one_that_underflows_beside_wide_data_is_not_refused():
    x = (1e25 * normal(5, 1030)).astype(np.float32)
    found = xc.fit(x, reg_covar=1e-5).squared_mahalanobis(x)
    assert_close(found, np.full(5, 16 / 5), rtol=0.01)
