"""`cross_validate` against loops over the classifier, and against formulas in plain NumPy."""

import itertools

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close

N, P = 36, 3
GROUPS = np.random.default_rng(1).permutation(np.repeat([0, 1, 2], [17, 12, 7]))
RUNS = np.arange(N) % 3
FIELDS = ("predictions", "accuracy", "confusion", "distances")


def table(shape=(2, N, P), groups=GROUPS, seed=0):
    x = np.random.default_rng(seed).normal(size=shape)
    return (x + 0.7 * groups[:, None] * (np.arange(shape[-1]) % 2)) * (1 + np.arange(shape[-1])) + 5


def scored(x, groups=tuple(GROUPS), fields=FIELDS, **options):
    result = xc.cross_validate(x, groups, **options)
    return tuple(getattr(result, name) for name in fields)


def fold_labels(folds, groups):
    if isinstance(folds, str):
        return np.arange(len(groups))
    if not isinstance(folds, int):
        return np.asarray(folds)
    labels = np.empty(len(groups), int)
    for j in np.unique(groups):
        for at, rows in enumerate(np.array_split(np.flatnonzero(groups == j), folds)):
            labels[rows] = at
    return labels


def by_classifier(x, groups, labels, **options):
    found = np.empty(x.shape[:-1], int)
    for held in labels == np.unique(labels)[:, None]:
        fitted = xc.PopulationClassifier.from_samples(x[..., ~held, :], groups[~held], **options)
        found[..., held] = fitted.predict(x[..., held, :])
    return found


def by_formula(x, groups, labels, ridge=0.0, reg_covar=0.0):
    """The predictions and the distances of one data set."""
    classes, found, products = np.unique(groups), np.empty(len(x), int), []
    for held in labels == np.unique(labels)[:, None]:
        rows, own = x[~held], groups[~held]
        counts, means = np.bincount(own), np.array([rows[own == j].mean(0) for j in classes])
        within, totals = (
            (rows - means[own]).T @ (rows - means[own]),
            np.diag(rows.var(0) * len(own)),
        )
        if ridge == "auto":
            from sklearn.covariance import ledoit_wolf_shrinkage

            share = ledoit_wolf_shrinkage(rows / rows.std(0))
            within = (1 - share) * within + share * totals
        else:
            within = within + ridge * totals
        inverse = np.linalg.inv(within / (len(own) - len(classes)) + reg_covar * np.eye(x.shape[1]))
        gaps = x[held, None] - means
        found[held] = (((gaps @ inverse) * gaps).sum(-1) * counts / (counts + 1)).argmin(-1)
        tested = [x[held & (groups == j)] for j in classes]
        new = np.array([one.mean(0) if len(one) else np.nan * x[0] for one in tested])
        products.append((((means[:, None] - means) @ inverse) * (new[:, None] - new)).sum(-1))
    return found, np.ma.masked_invalid(products).mean(0).filled(np.nan)


def balanced(predictions, groups):
    return np.mean([(predictions[..., groups == j] == j).mean(-1) for j in np.unique(groups)], 0)


@pytest.mark.parametrize("folds", [5, tuple(RUNS), "loo"], ids=["number", "labels", "loo"])
def test_it_is_a_loop_over_the_classifier(xp, folds):
    x, labels = xp.stored(table()), fold_labels(folds, GROUPS)
    predictions, accuracy, confusion, distances = xp(scored, x, folds=folds)
    expected = by_classifier(x, GROUPS, labels)
    assert (predictions == expected).all()
    assert_close(accuracy, balanced(expected, GROUPS), atol=xp.floor)
    assert (confusion == np.eye(3)[GROUPS].T @ np.eye(3)[expected]).all()
    if folds == "loo":
        assert np.isnan(distances).all()
    else:
        plain = np.array([by_formula(one, GROUPS, labels)[1] for one in x])
        assert_close(distances, plain, of_largest=xp.floor)


@pytest.mark.parametrize("folds", [4, "loo"])
@pytest.mark.parametrize(
    ("p", "options", "meant"),
    [
        (P, {"ridge": 0.3}, None),
        (P, {"ridge": "auto", "reg_covar": np.array([0.5, 0, 2])}, None),
        (20, {}, {"ridge": "auto"}),
        (50, {"reg_covar": 3.0}, {"ridge": "auto", "reg_covar": 3.0}),
        (150, {}, {"ridge": "auto"}),
        (150, {"ridge": 0.01}, None),
    ],
)
def test_a_ridge_is_sized_from_the_training_rows_alone(p, options, meant, folds):
    pytest.importorskip("sklearn")
    x = table((N, p)) + np.random.default_rng(2).normal(size=(N, 1)) * (1 + np.arange(p))
    predictions, distances = by_formula(x, GROUPS, fold_labels(folds, GROUPS), **meant or options)
    result = xc.cross_validate(x, GROUPS, folds=folds, **options)
    assert (result.predictions == predictions).all()
    if folds != "loo":
        assert_close(result.distances, distances, of_largest=1e-9)


@pytest.mark.parametrize(
    "options",
    [{"ridge": 0.02}, {"ridge": 3.0}, {"ridge": 0.5, "reg_covar": 2.0}, {"reg_covar": 1.0}],
)
@pytest.mark.only("numpy", "strict", "torch", "jax-float64", "cupy")
def test_leaving_out_a_row_takes_its_part_out_of_the_ridge(xp, options):
    """Heavy tails give single rows a large part in it."""
    x = xp.stored(np.random.default_rng(0).standard_t(2, (12, N, P)))
    expected = [by_formula(one, GROUPS, np.arange(N), **options)[0] for one in x]
    found = xp(scored, x, fields=("predictions",), folds="loo", **options)[0]
    assert (found == expected).all()


@pytest.mark.only("jax-float64")
@pytest.mark.parametrize("options", [{"n_resamples": 19, "rng": 0}, {"folds": "loo", "ridge": 0.3}])
def test_vmap_gives_what_a_batch_gives(xp, options):
    import jax

    def found(x):
        result = xc.cross_validate(x, GROUPS, **options)
        return result.predictions, result.distances, result.permutation_pvalue

    x = table()
    for own, expected in zip(xp(jax.jit(jax.vmap(found)), x), found(x), strict=True):
        if expected is not None:
            assert_close(own, expected, rtol=1e-9, atol=1e-12)


def test_a_share_of_one_leaves_the_variances(xp):
    pytest.importorskip("sklearn")
    x = xp.stored(np.random.default_rng(0).normal(size=(N, 40)))
    predictions, distances = by_formula(x, GROUPS, RUNS, "auto")
    found = xp(scored, x, folds=tuple(RUNS))
    assert (found[0] == predictions).all()
    assert_close(found[3], distances, of_largest=20 * xp.floor)


@pytest.mark.parametrize("folds", [5, "loo"])
@pytest.mark.parametrize("kind", ["far", "constant within", "rare", "redundant", "outlier"])
def test_hard_columns_give_the_classifiers_labels(xp, kind, folds):
    x = table()
    x[..., 2] = {
        "far": x[..., 2] + (1e7 if xp.double else 3e3) * (GROUPS == 1),
        "constant within": GROUPS == 1,
        "rare": np.arange(N) == 4,
        "redundant": x[..., 0],
        "outlier": np.where(np.arange(N) == 4, 1e9, x[..., 2]),
    }[kind]
    x = xp.stored(x)
    expected = by_classifier(x, GROUPS, fold_labels(folds, GROUPS))
    kept = np.arange(N) != (4 if kind == "outlier" else -1)  # its distances differ by rounding
    assert (xp(scored, x, folds=folds)[0] == expected)[:, kept].all()


@pytest.mark.parametrize("folds", [RUNS, "loo"], ids=["labels", "loo"])
def test_weights_repeat_rows(folds):
    x, weights = table(), np.random.default_rng(3).integers(0, 3, N)
    rows, options = np.repeat(np.arange(N), weights), {"n_resamples": 50, "rng": 0}
    fields = ("accuracy", "confusion", "distances", "permutation_pvalue")
    found = scored(x, fields=fields, folds=folds, weights=weights, **options)
    folds = folds if isinstance(folds, str) else folds[rows]
    for own, plain in zip(
        found, scored(x[:, rows], GROUPS[rows], fields, folds=folds, **options), strict=True
    ):
        np.testing.assert_allclose(own, plain, atol=1e-12)


def test_each_data_set_cuts_its_own_rows(xp):
    x, kept = xp.stored(table()), np.arange(N) % 7 != 2
    x[1, ~kept, 0] = np.nan
    found = xp(scored, x, nan_policy="omit")
    assert (found[0][1, ~kept] == -1).all()
    for at, rows in enumerate([np.ones(N, bool), kept]):
        labels = fold_labels(5, GROUPS[rows])
        predictions, distances = by_formula(x[at, rows], GROUPS[rows], labels)
        assert (found[0][at, rows] == predictions).all()
        assert_close(found[3][at], distances, of_largest=xp.floor)


def test_a_bad_data_set_changes_no_other(xp):
    x = xp.stored(table())
    x[1, 3, 0] = np.nan
    fields, options = (*FIELDS, "fwer_pvalue"), {"n_resamples": 20, "rng": 0, "family_axis": 0}
    found = xp(scored, x, fields=fields, nan_policy="propagate", **options)
    assert (found[0][1] == -1).all()
    for own, alone in zip(found[1:], scored(x[:1], fields=fields, **options)[1:], strict=True):
        assert np.isnan(own[1]).all()
        assert_close(own[:1], alone, of_largest=xp.floor)


def test_column_sets_are_data_sets_of_their_own(xp):
    x, sets, variances = xp.stored(table()), [[0, 2], [1], [1, 2]], np.array([0.5, 1, 2])
    found = xp(scored, x, column_sets=sets, reg_covar=tuple(variances))
    for at, columns in enumerate(sets):
        alone = scored(x[..., columns], reg_covar=variances[columns])
        for own, expected in zip(found, alone, strict=True):
            assert_close(own[:, at], expected, of_largest=xp.floor)


def test_codes_may_be_traced_and_batched(xp):
    x, codes = xp.stored(table()), np.stack([GROUPS, GROUPS[::-1]])
    found = xp(scored, x, codes, n_groups=4, n_resamples=9, rng=0)[0]
    for one, own, predictions in zip(x, codes, found, strict=True):
        assert (predictions == by_classifier(one, own, fold_labels(5, own))).all()


@pytest.mark.parametrize(
    ("folds", "p", "ridge"), [((0, 1) * 4, 2, 0.0), ("loo", 2, 0.0), ("loo", 12, 0.5)]
)
def test_few_arrangements_are_all_used(xp, folds, p, ridge):
    groups = np.array([0, 0, 1, 1, 0, 1, 1, 1])
    x, labels = xp.stored(table((3, 8, p), groups)), fold_labels(folds, groups)
    blocks = np.zeros(8, int) if folds == "loo" else labels
    every = [np.array(one) for one in itertools.product([0, 1], repeat=8)]
    every = [g for g in every if (np.bincount(blocks, g) == np.bincount(blocks, groups)).all()]
    null = np.array(
        [[balanced(by_formula(one, g, labels, ridge)[0], g) for one in x] for g in [groups, *every]]
    )
    fields = ("permutation_pvalue", "fwer_pvalue")
    options = {"folds": folds, "ridge": ridge, "n_resamples": 99, "family_axis": 0, "rng": 0}
    single, joint = xp(scored, x, tuple(groups), fields, **options)
    assert_close(single, (null[1:] >= null[0] - 1e-9).mean(0), atol=xp.floor)
    assert_close(joint, (null[1:].max(1)[:, None] >= null[0] - 1e-9).mean(0), atol=xp.floor)


@pytest.mark.parametrize(
    ("p", "folds", "holes"), [(4, 5, 0), (4, "loo", 0), (60, 3, 0), (4, 3, 0.1)]
)
def test_level_and_mean_distance_under_the_null(p, folds, holes):
    rng, sets = np.random.default_rng(5), 600
    x = rng.normal(size=(sets, N, p)) + rng.normal(size=(sets, N, 1))
    x[rng.random((sets, N)) < holes] = np.nan
    options = {"folds": folds, "n_resamples": 39, "rng": 0, "nan_policy": "omit"}
    result = xc.cross_validate(x.reshape(-1, 3, N, p), GROUPS, family_axis=1, **options)
    assert 0.06 < (result.permutation_pvalue <= 0.1).mean() < 0.135
    assert 0.04 < (result.fwer_pvalue <= 0.1).any(axis=1).mean() < 0.16
    if folds != "loo":
        distances = result.distances.reshape(sets, 9)
        assert (np.abs(distances.mean(0)) <= 3.5 * distances.std(0) / sets**0.5).all()


def test_strata_keep_a_confound_from_passing_for_an_effect():
    rng, site = np.random.default_rng(0), np.arange(N) // 18
    groups = np.where(np.arange(N) % 6 == 0, 1 - site, site)
    x, options = rng.normal(size=(200, N, 2)) + 3 * site[:, None], {"n_resamples": 39, "rng": 0}
    for weights in (None, np.arange(N) != rng.integers(N, size=(200, 1))):
        options |= {"folds": "loo", "weights": weights}
        assert (xc.cross_validate(x, groups, **options).permutation_pvalue <= 0.1).mean() > 0.8
        within = xc.cross_validate(x, groups, strata=site, **options)
        assert (within.permutation_pvalue <= 0.1).mean() < 0.16


def test_labels_and_names_reach_the_table():
    pd = pytest.importorskip("pandas")
    frame, names = pd.DataFrame(table()[0], columns=list("uvw")), np.array(list("abc"))[GROUPS]
    result = xc.cross_validate(frame, names, column_sets=[["u"], ["v", "w"]], n_resamples=9, rng=0)
    assert result.classes.tolist() == list("abc")
    assert set(result.predictions[1]) == set("abc")
    shown = result.to_table()
    assert list(shown) == ["column_set", "accuracy", "permutation_pvalue", "fwer_pvalue"]
    assert shown["column_set"].tolist() == ["u", "v, w"]


def test_a_constant_data_set_is_at_chance():
    result = xc.cross_validate(np.ones((N, 2)), GROUPS, n_resamples=9, rng=0)
    assert (result.accuracy, result.permutation_pvalue) == (pytest.approx(1 / 3), 1)


def test_no_ridge_for_too_few_rows_warns():
    with pytest.warns(xc.SaturatedWarning):
        xc.cross_validate(table((N, 40)), GROUPS, ridge=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"folds": np.where(GROUPS == 2, "a", np.where(RUNS, "a", "b"))},
            "'a' holds all of class 2",
        ),
        ({"groups": np.arange(N) == 0}, "Class True has one row"),
        ({"groups": np.arange(N) == 0, "folds": "loo"}, "no training row"),
        ({"folds": 1}, "`folds`"),
        ({"folds": 2.5}, "`folds`"),
        ({"folds": 99}, "has 36 rows"),
        ({"folds": "LOO"}, "a number, 'loo'"),
        ({"folds": None}, "a number, 'loo'"),
        ({"folds": [0] * N}, "single label"),
        ({"folds": [0, 1]}, "each of the 36 rows"),
        ({"strata": RUNS}, "only to resampling"),
        ({"rng": 0}, "only to resampling"),
        ({"folds": 3 * GROUPS + RUNS, "n_resamples": 9}, "none of those holds two"),
        ({"x": np.where(np.arange(N)[:, None] == 3, np.nan, table())}, "row 3"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xc.cross_validate(**{"x": table(), "groups": GROUPS} | options)
