"""Every public call on data, for the property tests.

An entry takes a `Study` and returns its results under their public names, as in the table of
derivatives. Unlike those, a study may have any batch shape, or none.
"""

import dataclasses

import numpy as np

import xcanon as xc
from tests.support.geometry import normal
from xcanon import laws

N, P = 48, 4
GROUPS, BLOCKS = np.arange(N) % 3, np.arange(N) // (N // 2)
RESAMPLED = {"n_resamples": 19, "rng": 0}


@dataclasses.dataclass
class Study:
    """The arguments of every call. All but `age` have the batch's axes first."""

    x: np.ndarray  # (N, P)
    new: np.ndarray  # (5, P)
    means: np.ndarray  # (3, P)
    bases: np.ndarray  # (3, P, 1)
    covariance: np.ndarray  # (P, P)
    y: np.ndarray  # (N, 2)
    covariates: np.ndarray  # (N, 2)
    weights: np.ndarray | None
    age: np.ndarray  # (N, 2): covariates of a formula
    nan_policy: str = "propagate"

    @classmethod
    def of(cls, x, weights=None, **options):
        def drawn(*shape, seed):
            return normal(*x.shape[:-2], *shape, seed=seed)

        root = drawn(P + 3, P, seed=5)
        points = drawn(5, P, seed=2), drawn(3, P, seed=3), drawn(3, P, 1, seed=4)
        tables = drawn(N, 2, seed=6), drawn(N, 2, seed=7)
        return cls(x, *points, root.mT @ root, *tables, weights, normal(N, 2, seed=8), **options)

    def __getitem__(self, index):
        names = ["x", "new", "means", "bases", "covariance", "y", "covariates", "weights"]
        arrays = {name: getattr(self, name) for name in names}
        return dataclasses.replace(
            self, **{k: a[index] for k, a in arrays.items() if a is not None}
        )

    def in_other_units(self):
        units, origin = np.array([1e-6, 3, 1e7, 0.1]), np.array([50, -200, 1000, 0])

        def moved(rows, columns=slice(None)):
            return (rows + origin[columns]) * units[columns]

        return dataclasses.replace(
            self,
            **{name: moved(getattr(self, name)) for name in ("x", "new", "means")},
            bases=self.bases * units[:, None],
            covariance=self.covariance * np.outer(units, units),
            y=moved(self.y, [2, 0]),
            covariates=moved(self.covariates, [0, 2]),
            age=moved(self.age, [2, 1]),
        )

    @property
    def policy(self):
        return {"nan_policy": self.nan_policy}

    @property
    def options(self):
        return {"weights": self.weights, **self.policy}

    def half(self, which):
        rows = which == BLOCKS
        return {
            "x": self.x[..., rows, :],
            "weights": None if self.weights is None else self.weights[..., rows],
        }


TABLE = {}


def entry(call):
    TABLE[call.__name__] = call
    return call


def methods(model, names, *arguments, tag="", **options):
    kind = type(model).__name__
    return {
        f"{kind}.{name} {tag}".strip(): getattr(model, name)(*arguments, **options)
        for name in names.split()
    }


@entry
def own_rows(s):
    functions = xc.canonical_form, xc.projection, xc.squared_distances, xc.centered_leverage
    functions += xc.rank, xc.whiten, xc.stepwise, xc.contributions, xc.pairwise_mahalanobis
    return {function.__name__: function(s.x, **s.options) for function in functions} | {
        "whiten symmetric": xc.whiten(s.x, symmetric=True, **s.options),
        "whiten with a ridge": xc.whiten(s.x, ridge=0.1, **s.options),
        "whiten shrunk": xc.whiten(s.x, ridge="auto", **s.options),
        "block_form": xc.block_form(s.x, [[0, 2], [1, 3]], **s.options),
    }


@entry
def whiteners(s):
    fitted, given = (
        xc.fit(s.x, **s.options),
        xc.Whitener.from_moments(s.means[..., 0, :], s.covariance),
    )
    rows = normal(2, P)
    return {
        "fit": fitted,
        "Whitener.from_moments given": given,
        **methods(
            fitted,
            "whiten canonical_form centered_leverage off_span squared_mahalanobis log_prob",
            s.new,
            **s.policy,
        ),
        **methods(fitted, "unwhiten from_canonical", rows, **s.policy),
        **methods(given, "whiten", s.new, tag="given"),
        "divergence": xc.divergence(fitted, given),
        "pairwise_mahalanobis": xc.pairwise_mahalanobis(
            s.x, s.new, covariance=s.covariance, **s.policy
        ),
    }


def fit_in_chunks(s):
    """It takes no batch, so each data set is fitted in turn."""
    if s.x.ndim > 2:
        return np.stack([fit_in_chunks(s[at]) for at in range(len(s.x))])
    weights = None if s.weights is None else np.split(s.weights, 3)
    return xc.fit_chunks(np.split(s.x, 3), weights=weights, **s.policy).whiten(s.new)


@entry
def streams(s):
    empty = xc.Moments.empty(P, batch=s.x.shape[:-2])
    first, second = (empty.update(**s.half(which), **s.policy) for which in (0, 1))
    merged = first.merge(second)
    return {
        "Moments.empty": None,
        "Moments.update": merged,
        "Moments.merge": None,
        "Moments.fit": merged.fit().whiten(s.new),
        "fit_chunks": fit_in_chunks(s),
    }


@entry
def shapes(s):
    d2 = xc.squared_distances(s.y, **s.options)
    return {
        "affine_map": xc.affine_map(s.x, s.y, **s.options),
        "equivalent": xc.equivalent(s.x, s.x[..., ::-1], **s.options),
        "form_from_distances": xc.form_from_distances(d2, 2, **s.options),
        "match": xc.match(s.x, normal(3, N, 2), metric="projection", **s.policy),
    }


@entry
def groups(s):
    functions = xc.center, xc.scatter, xc.group_distances, xc.box_m, xc.discriminant
    found = {function.__name__: function(s.x, GROUPS, **s.options) for function in functions}
    return found | methods(found["discriminant"], "transform", s.new)


@entry
def linear_tests(s):
    adjusted = {"covariates": s.covariates, "strata": BLOCKS}
    halves = s.half(0)["x"], s.half(1)["x"]
    return {
        "manova": xc.manova(s.x, GROUPS, **s.options),
        "manova pvalues of sets": xc.manova(
            s.x, GROUPS, column_sets=[[0], [1, 3]], **s.options
        ).pvalue,
        "manova adjusted": xc.manova(s.x, GROUPS, test="wilks", **adjusted, **s.options),
        "manova wald": xc.manova(s.x, GROUPS, equal_covariance=False, **s.options),
        "hotelling": xc.hotelling(*halves, **s.options),
        "hotelling wald": xc.hotelling(*halves, equal_covariance=False, **s.options),
        "hotelling of one": xc.hotelling(s.x, mean=s.means[..., 0, :], **s.options),
        "linear_test": xc.linear_test(s.x, s.y, test="roy", **adjusted, **s.options),
        "linear_test reversed": xc.linear_test(s.y, s.x, **s.options),
        "canonical_correlations": xc.canonical_correlations(s.x, s.y, **s.options),
    }


@entry
def resampling(s):
    options = {**RESAMPLED, **s.policy}
    return {
        "manova pvalue": xc.manova(
            s.x, GROUPS, covariates=s.covariates, **options
        ).permutation_pvalue,
        "manova wald pvalue": xc.manova(
            s.x, GROUPS, equal_covariance=False, **options
        ).permutation_pvalue,
        "hotelling pvalue": xc.hotelling(
            s.x, mean=s.means[..., 0, :], **options
        ).permutation_pvalue,
    }


@entry
def held_out(s):
    options = {**RESAMPLED, **s.options}
    return {
        "cross_validate": xc.cross_validate(s.x, GROUPS, **s.options),
        "cross_validate loo": xc.cross_validate(s.x, GROUPS, folds="loo", **s.options),
        "cross_validate ridged": xc.cross_validate(s.x, GROUPS, ridge="auto", **s.options),
        "cross_validate pvalue": xc.cross_validate(
            s.x, GROUPS, folds=BLOCKS, **options | {"weights": None, "nan_policy": "propagate"}
        ).permutation_pvalue,
    }


@entry
def formulas(s):
    data = {"a": GROUPS.astype(str), "age": s.age[:, 0], "mass": s.age[:, 1]}
    model = xc.linear_model(s.x, "a * age + age * mass", data, **s.options)
    return {
        "linear_model": model,
        **methods(model, "anova univariate", type=3),
        **methods(model, "anova", tag="of type 2"),
        **methods(model, "pairwise", "a", tag="pairs"),
    }


@entry
def outliers(s):
    gaps = np.where(np.eye(5, P), np.nan, s.new)
    return {
        "outliers plain": xc.outliers(s.x, robust=False, **s.options),
        "outliers windows": xc.outliers(s.x, window=20, **s.options),
        "outliers new": xc.outliers(s.x, s.new, **s.options),
        "outliers components": xc.outliers(s.x, s.new, n_components=2, **s.options),
        "outliers gaps": xc.outliers(xc.fit(s.x, **s.options), gaps, nan_policy="marginalize"),
    }


@entry
def robust(s):
    return {
        "outliers": xc.outliers(s.x, **s.options),
        "robust_fit": xc.robust_fit(s.x, **s.options),
    }


@entry
def normality(s):
    return {
        function.__name__: function(s.x, **s.options) for function in (xc.mardia, xc.henze_zirkler)
    }


@entry
def scores(s):
    return {
        "rank_scores": xc.rank_scores(s.x, **s.options),
        "rank_scores signs": xc.rank_scores(s.x, kind="sign", **s.options),
        "invariant_coordinates": xc.invariant_coordinates(s.x, **s.options),
    }


@entry
def populations(s):
    fitted = xc.PopulationClassifier.from_samples(s.x, GROUPS, **s.options)
    given = xc.PopulationClassifier(s.means, covariance=s.covariance, counts=[3, 4, 5])
    scores = "squared_distances predict predict_proba"
    return {
        "PopulationClassifier.from_samples": fitted,
        "PopulationClassifier given": given,
        **methods(fitted, scores, s.new),
        **methods(given, scores, s.new, tag="given"),
        **methods(given, "predict_jointly", s.new[..., :3, :]),
        "PopulationClassifier.as_manifolds": given.as_manifolds().dims,
    }


@entry
def manifolds(s):
    lines = xc.ManifoldClassifier(s.bases, offsets=s.means, covariance=s.covariance)
    normals = np.linalg.solve(s.covariance[..., None, :, :], s.bases).mT
    planes = xc.ManifoldClassifier.from_constraints(
        normals, (normals @ s.means[..., None])[..., 0], covariance=s.covariance
    )
    return {
        "ManifoldClassifier": lines,
        "ManifoldClassifier.from_constraints": planes.squared_distances(s.x, **s.policy),
        **methods(lines, "squared_distances predict nearest_points decide", s.x, **s.policy),
        **methods(lines, "log_scores", s.x, spread=2.0, **s.policy),
        **methods(lines, "confusion", s.means, n_samples=20, rng=0),
    }


@entry
def densities(s):
    return {
        "laws.log_ratio_location": laws.log_ratio_location(s.x, BLOCKS, 2.0, **s.options),
        "laws.log_ratio_dispersion": laws.log_ratio_dispersion(s.x, 1.0 + BLOCKS, **s.options),
    }


IN_UNITS = {
    *["Whitener.mean", "Whitener.covariance", "Whitener.log_det", "Whitener.unwhiten"],
    *["Whitener.from_canonical", "AffineMap.matrix", "AffineMap.offset", "AffineMap.residual"],
    *["center", "Scatter.total", "Scatter.within", "Scatter.among", "Scatter.by_group"],
    *["Scatter.means", "Discriminant.scalings", "LinearModel.coefficients"],
    *[
        "LinearModel.residuals",
        "CanonicalCorrelations.x_weights",
        "CanonicalCorrelations.y_weights",
    ],
    *["PopulationClassifier.means", "PopulationClassifier.fitted_means"],
    *["PopulationClassifier.covariance", "ManifoldClassifier.nearest_points"],
    *["ManifoldClassifier.log_scores", "Whitener.log_prob"],
}
"""The results that have the units of an argument. All others must not move with them."""

WITHOUT_DATA = {
    *["helmert", "two_way_design", "laws.sample_forms", "laws.log_uniform_density"],
    *["laws.centered_leverage", "laws.new_centered_leverage", "laws.squared_distance"],
    *["save", "load", "to_dict", "from_dict"],
}
