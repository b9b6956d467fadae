"""Small models of every kind, and all that they answer. This file also runs on xcanon 0.2.0."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd

import xcanon as xc

_rng = np.random.default_rng(0)
X, NEW = _rng.normal(size=(12, 3)), _rng.normal(size=(4, 3))
BATCH, WIDE, WIDE_NEW = (_rng.normal(size=shape) for shape in [(2, 12, 3), (6, 131), (2, 131)])
BASES, OFFSETS = _rng.normal(size=(2, 3, 1)), _rng.normal(size=(2, 3))
COVARIANCE, COVARIANCES = np.cov(X.T), BATCH.mT @ BATCH / 12
GROUPS, NAMES = np.arange(12) % 3, ["height", "größe", "age"]
WEIGHTS = np.arange(12) % 4 + 0.5

SINGULAR = np.c_[X[:, 0], 2 * X[:, 0], np.full(12, 7.0), X[:, 1]]
SINGULAR_NEW = np.r_[SINGULAR[:2], SINGULAR[:2] + np.eye(4)[1:3]]
COLLINEAR = X @ [[1, 1, 1], [0, 1e-7, 0], [0, 0, 1e-7]]
TIMES = 1_700_000_000_000_000_000 + (1000 * X).astype(np.int64)
SEPARATED = np.c_[X, GROUPS == 0]
WITH_NAN = np.where(np.arange(2)[:, None, None] > 0, np.nan, BATCH)
TABLE, TABLE_NEW = pd.DataFrame(X, columns=NAMES), pd.DataFrame(NEW, columns=NAMES)[NAMES[::-1]]

Manifolds, Populations = xc.ManifoldClassifier, xc.PopulationClassifier
samples = Populations.from_samples


def dask(x, chunks):
    import dask.array

    return dask.array.from_array(x, chunks=chunks)


def jax(x):
    import jax.numpy

    return jax.numpy.asarray(x)


def running(x, updates, **options):
    moments = xc.Moments.empty(x.shape[-1], batch=x.shape[:-2])
    for _ in range(updates):
        moments = moments.update(x, decay=0.9, **options)
    return moments


def labelled(labels):
    """Three classes with these labels."""
    return np.fromiter(labels, object, 3)[GROUPS]


CASES = {
    "whitener": (lambda: xc.fit(X), NEW),
    "whitener_float32": (lambda: xc.fit((X + 1000).astype("f4")), (NEW + 1000).astype("f4")),
    "whitener_weighted": (lambda: xc.fit(X, weights=WEIGHTS), NEW),
    "whitener_singular": (lambda: xc.fit(SINGULAR), SINGULAR_NEW),
    "whitener_collinear": (lambda: xc.fit(COLLINEAR), COLLINEAR[:4]),
    "whitener_offset": (lambda: xc.fit(X + 1e12), NEW + 1e12),
    "whitener_integer_offset": (lambda: xc.fit(TIMES), TIMES[:4] + 1),
    "whitener_wide": (lambda: xc.fit(WIDE[:, :9]), np.r_[WIDE[:2], WIDE_NEW][:, :9]),
    "whitener_ridged": (lambda: xc.fit(SINGULAR, ridge=0.1), SINGULAR_NEW),
    "whitener_wide_ridged": (lambda: xc.fit(WIDE, ridge=0.1), WIDE_NEW),
    "whitener_batched": (lambda: xc.fit(BATCH), NEW),
    "whitener_invalid": (lambda: xc.fit(WITH_NAN, nan_policy="propagate"), NEW),
    "whitener_named": (lambda: xc.fit(TABLE), TABLE_NEW),
    "whitener_streamed": (lambda: xc.fit_chunks([TIMES[:5], TIMES[5:]]), TIMES[:4] + 1),
    "whitener_streamed_ridged": (lambda: xc.fit_chunks([X[:5], X[5:]], ridge=0.1), NEW),
    "whitener_streamed_wide": (lambda: xc.fit_chunks([X[:1], X[1:2]]), NEW),
    "whitener_dask": (lambda: xc.fit(dask(SINGULAR, (5, 4))).compute(), SINGULAR_NEW),
    "manifolds_euclidean": (lambda: Manifolds(BASES, offsets=OFFSETS), NEW),
    "manifolds_points": (
        lambda: Manifolds(BASES[..., :0], offsets=TIMES[:2], covariance=1e6 * COVARIANCE),
        TIMES[2:6],
    ),
    "manifolds_named_nuisance": (
        lambda: Manifolds(BASES, offsets=TABLE[:2], covariance=COVARIANCE, nuisance=NEW[:1].T),
        TABLE_NEW,
    ),
    "manifolds_batched": (lambda: Manifolds(BASES, covariance=COVARIANCES), NEW),
    "manifolds_class_covariances": (lambda: Manifolds(BASES, class_covariances=COVARIANCES), NEW),
    "manifolds_nested": (lambda: Manifolds([X[:2].T, X[:1].T], covariance=COVARIANCE), NEW),
    "manifolds_constraints": (
        lambda: Manifolds.from_constraints(BASES.mT, [[1.0], [2.0]], covariance=COVARIANCE),
        NEW,
    ),
    "populations_design": (
        lambda: Populations(
            X[:4], covariance=COVARIANCE, counts=[3, 0, 2, 5], design=xc.two_way_design(2, 2)
        ),
        NEW,
    ),
    "populations_mean_covariances": (
        lambda: Populations(X[:2], covariance=COVARIANCE, mean_covariances=COVARIANCES),
        NEW,
    ),
    "populations_design_mean_covariances": (
        lambda: Populations(
            X[:2], covariance=COVARIANCE, mean_covariances=COVARIANCES, design=[[1.0], [2.0]]
        ),
        NEW,
    ),
    "populations_named": (lambda: samples(TABLE, np.array(["b", "ä", "c"])[GROUPS]), TABLE_NEW),
    "populations_singular": (lambda: samples(SEPARATED, GROUPS), SEPARATED[:4]),
    "populations_collinear": (lambda: samples(COLLINEAR, GROUPS), COLLINEAR[:4]),
    "populations_integer_offset": (lambda: samples(TIMES, GROUPS - 5), TIMES[:4] + 1),
    "populations_batched": (lambda: samples(BATCH, GROUPS == 0, ridge=0.1), NEW),
    "populations_invalid": (lambda: samples(WITH_NAN, GROUPS, nan_policy="propagate"), NEW),
    "populations_wide_ridged": (lambda: samples(WIDE, GROUPS[:6], ridge=0.1), WIDE_NEW),
    "populations_float32": (lambda: samples(X.astype("f4"), GROUPS / 2), NEW.astype("f4")),
    "discriminant_named": (lambda: xc.discriminant(TABLE, GROUPS.astype("M8[D]")), TABLE_NEW),
    "discriminant_singular": (lambda: xc.discriminant(SEPARATED, GROUPS), SEPARATED[:4]),
    "discriminant_batched": (lambda: xc.discriminant(BATCH, GROUPS), NEW),
    "discriminant_integer_offset": (lambda: xc.discriminant(TIMES, GROUPS), TIMES[:4] + 1),
}
"""By name: what makes a model, and new rows for it."""

SINCE_0_2_0 = {
    "whitener_shrunk": (lambda: xc.fit(X, ridge="auto"), NEW),
    "whitener_wide_shrunk": (lambda: xc.fit(np.stack([WIDE, WIDE**2]), ridge="auto"), WIDE_NEW),
    "whitener_moments": (lambda: xc.Whitener.from_moments(X[0], COVARIANCE), NEW),
    "whitener_singular_moments": (
        lambda: xc.Whitener.from_moments(SINGULAR.mean(0), np.cov(SINGULAR.T), count=12),
        SINGULAR_NEW,
    ),
    "manifolds_whitener": (lambda: Manifolds(BASES, covariance=xc.fit(X)), NEW),
    "populations_whitener": (lambda: Populations(X[:2], covariance=xc.fit(X)), NEW),
    "populations_shrunk": (lambda: samples(X, GROUPS, ridge="auto"), NEW),
    # By default the first data set is shrunk, and the second, of rank 1, is not.
    "populations_partly_shrunk": (
        lambda: samples(np.stack([WIDE, WIDE[:, :1] * WIDE[:1]]), GROUPS[:6]),
        WIDE_NEW,
    ),
    "robust_named": (lambda: xc.robust_fit(TABLE + 1e3 * np.eye(12, 3, 2)), TABLE_NEW),
    "moments_named": (lambda: running(TABLE, 40), TABLE_NEW),
    "moments_integer_offset": (lambda: running(TIMES, 2), TIMES[:4] + 1),
    "moments_invalid": (lambda: running(WITH_NAN, 2, nan_policy="propagate"), NEW),
    "discriminant_shrunk": (lambda: xc.discriminant(WIDE, GROUPS[:6], ridge="auto"), WIDE_NEW),
}

ONLY_PICKLED = {
    "whitener_jax": (lambda: xc.fit(jax(SINGULAR)), SINGULAR_NEW.astype("f4")),
    "manifolds_jax": (lambda: Manifolds(jax(BASES), covariance=jax(COVARIANCE)), NEW.astype("f4")),
    "populations_jax": (lambda: samples(jax(X), GROUPS), NEW.astype("f4")),
    "discriminant_jax": (lambda: xc.discriminant(jax(X), GROUPS), NEW.astype("f4")),
    "whitener_persisted": (lambda: xc.fit(dask(X, (5, 3))).persist(), NEW),
    "whitener_persisted_batch": (lambda: xc.fit(dask(BATCH, (1, 12, 3))).persist(), NEW),
}

_PARIS = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris", unit="ns")
LABELS = {
    "text": np.array([" a", "naïve", "日本"])[GROUPS],
    "strings": np.array(["a", "b", "c"], "T")[GROUPS],
    "bytes": np.array([b"a", b"b", b"\xff"])[GROUPS],
    "booleans": GROUPS > 0,
    "uint64": np.array([0, 2**63, 2**64 - 1], np.uint64)[GROUPS],
    "float32": np.array([0.1, 0.2, np.inf], np.float32)[GROUPS],
    "nanoseconds": TIMES[GROUPS, 0].astype("M8[ns]"),
    "durations": GROUPS.astype("m8[s]"),
    "objects": labelled([Decimal("0.10"), 0.5, 10**30]),
    "dates": labelled(datetime.date(2024, 1, day) for day in (1, 2, 3)),
    "clock": labelled(datetime.time(hour, 30) for hour in (1, 2, 3)),
    "zoned": labelled(_PARIS.to_pydatetime()),
    "timestamps": labelled(_PARIS + pd.Timedelta(1)),
    "timedeltas": labelled(pd.Timedelta(count) for count in (1, 2, 3)),
    "periods": labelled(pd.period_range("2024-01", periods=3, freq="M")),
}
KEPT_LABELS = LABELS | {"text": np.array(["", "naïve", "日本"])}
"""Those in the files of 0.2.0 and 0.3.0, where blank text could be a class."""
"""Labels of every kind that a file can hold."""

PAIRS = labelled([("a", 1), ("a", 2), ("b", 1)])
INTERVALS = labelled(pd.interval_range(0, 3))


def _questions(model, new):
    if isinstance(model, xc.Whitener):
        yield from ("rank", "count", "mean", "singular_values", "shrinkage")
        yield from ((name, new) for name in ("whiten", "canonical_form", "centered_leverage"))
        yield from (("off_span", new), ("unwhiten", model.whiten(new)), "covariance", "log_det")
    elif isinstance(model, Manifolds):
        yield from ("dims", ("squared_distances", new), ("predict", new), ("nearest_points", new))
        yield from (("log_scores", new), ("decide", new))
    elif isinstance(model, Populations):
        yield from ("counts", "means", "fitted_means", "covariance", "shrinkage", "classes")
        yield from ((name, new) for name in ("squared_distances", "predict", "predict_proba"))
        yield "predict_jointly", new
    else:
        yield from ("eigenvalues", "scores", "scalings", "rank", "shrinkage", "classes")
        yield "transform", new


def _answer(model, question):
    if isinstance(question, str):
        value = getattr(model, question)
        return value[..., :3, :] if question == "covariance" else value
    name, rows = question
    result = getattr(model, name)(rows, **({"spread": 2.0} if name == "log_scores" else {}))
    return getattr(
        result, {"decide": "label", "predict_jointly": "objective"}.get(name, ""), result
    )


def answers(model, new):
    """What each member gives for these rows. A member that refuses gives the word "refused"."""
    if hasattr(model, "update"):
        # The kept answers are for frequencies that were halved, which is how 0.3.0 took a decay.
        arrays = xc.to_dict(model)
        halved = xc.from_dict({**arrays, "counts": arrays["counts"] / 2})
        return answers(halved.update(new).fit(), new)
    if hasattr(model, "inliers"):
        return {**answers(model.whitener, new), "support": model.support, "inliers": model.inliers}
    found = {"columns": np.array(model.columns or (), str)}
    for question in _questions(model, new):
        name = question if isinstance(question, str) else question[0]
        try:
            if hasattr(type(model), name) or name in vars(model):
                found[name] = np.asarray(_answer(model, question))
        except ValueError:
            found[name] = np.array("refused")
    return found
