"""Every public call, on every kind of data: the table behind the tests of derivatives.

An entry takes a `Case`, reads the arguments that it needs, and returns its results under their
public names. A record stands for all its fields and properties. Text after a space tells apart two
results of one name.
"""

import dataclasses
import itertools
from functools import cache

import numpy as np

import xcanon as xc
from tests.support.geometry import normal
from xcanon import laws

SHAPES = {"tall": (12, 4), "square": (6, 6), "wide": (6, 8), "very wide": (6, 150)}
"""Each is a batch of the `KINDS`. With a ridge, very wide data have a route of their own."""

KINDS = ["plain", "singular", "singular, far from 0", "dead", "repeated", "constant in groups"]

MULTIPLES = np.arange(1.0, 4)[:, None, None]
"""Of one covariance, to give each class its own."""


@cache
def arguments_of(shape):
    """What is differentiated. The data are made of these so that they keep their rank."""
    (n, p), b = SHAPES[shape], len(KINDS)
    sizes = {"x": (n, p), "mixing": (p, p), "y": (n, 2), "covariates": (n, 1), "new": (4, p)}
    sizes |= {"mean": (p,), "root": (p, p), "other root": (p, p), "weights": (n,)}
    sizes |= {"means": (3, p), "bases": (3, p, 2), "design": (3, 2), "counts": (3,), "priors": (3,)}
    found = {name: normal(b, *size, seed=at) for at, (name, size) in enumerate(sizes.items())}
    return found | {"ridge": np.array(0.3), "count": np.array(2.0), "level": np.array(0.3)}


class Case:
    """The arguments of one shape of data, from any library. It notes which are read."""

    def __init__(self, shape, arguments, ridge=None, constant=np.asarray):
        """`constant` makes of a NumPy array one that can meet the arguments in arithmetic."""
        self.shape, self.arguments, self._ridge, self.read = shape, arguments, ridge, set()
        self.constant = constant
        self.n, self.p = SHAPES[shape]
        # Few rows tell only two groups apart along an axis that is unique.
        self.c = 3 if shape == "tall" else 2
        self.groups = np.arange(self.n) % self.c

    def __getitem__(self, name):
        self.read.add(name)
        return self.arguments[name]

    def _variables(self, z, groups):
        """Rows that keep the relations of each kind, which turn as the mixing moves."""
        p, identity = self.p, np.eye(self.p)
        used, columns = np.ones((len(KINDS), 1, p)), np.tile(identity, (len(KINDS), 1, 1))
        offset = np.ones((len(KINDS), len(groups), p))
        used[1:3, :, 3:] = 0
        offset[2] *= 4e3 * (np.arange(p) % 2)  # there the noise is the offset's, not the spread's
        columns[3, 1, 1] = columns[5, 1, 1] = 0
        columns[4, :, 1] = 2 * identity[0]
        offset[5, :, 1] = groups == 1
        fixed = identity + np.eye(p, k=-1) + np.tri(p, 1) @ np.ones((1, p))
        used, fixed, columns, offset = map(self.constant, (used, fixed, columns, offset))
        return (z * used) @ (fixed + self["mixing"] / (2 * p**0.5)) @ columns + offset

    @property
    def x(self):
        return self._variables(self["x"], self.groups)

    @property
    def new(self):
        """Two rows in the span of `x`, and two off it."""
        shares = np.r_[
            np.eye(2, self.n) - np.eye(2, self.n, 2) / 2 + np.eye(2, self.n, 4) / 2,
            np.eye(2, self.n),
        ]
        return self.constant(shares) @ self.x + self["new"] * self.constant(np.c_[[0, 0, 1, 1]])

    @property
    def weights(self):
        """Square data go without, which is another route. Some tall ones have an absent row."""
        if self.shape == "square":
            return None
        absent = (np.arange(self.n) == 5) & (np.arange(len(KINDS))[:, None] % 2 == 1)
        return self.positive("weights") * self.constant(~(absent & (self.shape == "tall")))

    @property
    def options(self):
        if self._ridge is None:
            return {"weights": self.weights}
        if self._ridge == "reg_covar":
            return {"weights": self.weights, "ridge": self["ridge"], "reg_covar": self["level"]}
        return {
            "weights": self.weights,
            "ridge": "auto" if self._ridge == "auto" else self["ridge"],
        }

    def positive(self, name):
        return 1 + self[name] ** 2 / 2

    def definite(self, name="root"):
        return self[name].mT @ self[name] / self.p + self.constant(np.eye(self.p))


@dataclasses.dataclass(frozen=True)
class Entry:
    call: object
    shape: str
    ridge: str | None

    def __str__(self):
        return "-".join(filter(None, [self.call.__name__, self.shape, self.ridge]))


TABLE = []
"""The entries that are worth compiling."""
EVERY_SHAPE = []
"""The same calls on all the shapes that they accept, for a library that compiles nothing."""
PLAIN = [("tall", None), ("square", None), ("wide", None)]
RIDGED = [(shape, ridge) for shape in ("tall", "very wide") for ridge in ("number", "auto")]
RIDGED += [("tall", "reg_covar")]
TALL, WIDE = PLAIN[:1], PLAIN[2:]


def entry(cases, shapes=("tall", "square", "wide")):
    def add(call):
        TABLE.extend(Entry(call, *case) for case in cases)
        ridges = dict.fromkeys(ridge for _, ridge in cases)
        every = dict.fromkeys([*cases, *itertools.product(shapes, ridges)])
        EVERY_SHAPE.extend(Entry(call, *case) for case in every)
        return call

    return add


def members(results):
    """The results with each record opened: arrays of any dtype, and None."""
    found = {}
    for name, result in results.items():
        if not dataclasses.is_dataclass(result):
            found[name] = result
            continue
        found[name], kind, tag = None, type(result), name.partition(" ")[2]
        for member in public_members(kind):
            if not callable(getattr(kind, member, None)):
                found[f"{kind.__name__}.{member} {tag}".strip()] = getattr(result, member)
    return found


def public_members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {name for name in (*dir(kind), *(item.name for item in fields)) if name[0] != "_"}


@entry(PLAIN)
def own_rows(case):
    functions = xc.canonical_form, xc.projection, xc.squared_distances, xc.centered_leverage
    x, weights = case.x, case.weights
    return {function.__name__: function(x, weights=weights) for function in functions}


@entry(PLAIN + RIDGED)
def whitening(case):
    x, new, options = case.x, case.new, case.options
    fitted = xc.fit(x, **options)
    found = {
        "whiten": xc.whiten(x, **options),
        "fit": fitted,
        "Whitener.whiten": fitted.whiten(new),
        "Whitener.unwhiten": fitted.unwhiten(case["new"]),
        "Whitener.centered_leverage": fitted.centered_leverage(new),
        "Whitener.squared_mahalanobis": fitted.squared_mahalanobis(new),
        "Whitener.log_prob": fitted.log_prob(new),
        "pairwise_mahalanobis": xc.pairwise_mahalanobis(x, **options),
        "pairwise_mahalanobis to new rows": xc.pairwise_mahalanobis(
            x, new, squared=True, **options
        ),
    }
    if "ridge" not in options:
        found["Whitener.canonical_form"] = fitted.canonical_form(new)
        found["Whitener.from_canonical"] = fitted.from_canonical(case["new"][..., : case.n - 1])
    return found


@entry([*TALL, *WIDE, ("very wide", "number"), ("tall", "reg_covar")])
def symmetric_whitening(case):
    x, options = case.x, case.options
    fitted = xc.fit(x, **options)
    return {
        "whiten symmetric": xc.whiten(x, symmetric=True, **options),
        "Whitener.whiten symmetric": fitted.whiten(case.new, symmetric=True),
        "Whitener.unwhiten symmetric": fitted.unwhiten(case["new"], symmetric=True),
    }


@entry([*TALL, ("tall", "number"), *WIDE])
def running_moments(case):
    """The first two rows alone are singular, whatever the rest are."""
    x, weights, ridge = case.x, case.weights, case.options.get("ridge", 0.0)
    empty = xc.Moments.empty(case.p, batch=(len(KINDS),))
    first, second, third = (
        {"x": x[:, rows], "weights": None if weights is None else weights[:, rows]}
        for rows in (slice(2), slice(2, 4), slice(4, None))
    )
    updated = empty.update(**first).update(**second, decay=case["level"])
    merged = updated.merge(empty.update(**third))
    fitted = merged.fit(ridge=ridge, reg_covar=ridge)
    return {
        "Moments.empty": None,
        "Moments.update": updated,
        "Moments.merge": merged,
        "Moments.fit": fitted,
        "Whitener.whiten": fitted.whiten(case.new),
        "Whitener.unwhiten": fitted.unwhiten(case["new"]),
    }


@entry(TALL)
def given_covariances(case):
    x, new = case.x, case.new
    centred = x - x[:, :1]
    singular, options = centred.mT @ centred, {"ridge": case["ridge"], "squared": True}
    return {
        "pairwise_mahalanobis": xc.pairwise_mahalanobis(x, new, covariance=case.definite()),
        "pairwise_mahalanobis singular": xc.pairwise_mahalanobis(x, new, covariance=singular),
        "pairwise_mahalanobis ridged": xc.pairwise_mahalanobis(x, covariance=singular, **options),
    }


@entry(TALL)
def known_moments(case):
    x, new = case.x, case.new
    centred = x - x[:, :1]
    known = xc.Whitener.from_moments(x[:, 0], centred.mT @ centred, count=3 + case["count"])
    return {
        "Whitener.from_moments": known,
        "Whitener.whiten": known.whiten(new),
        "Whitener.unwhiten": known.unwhiten(case["new"]),
        "Whitener.centered_leverage": known.centered_leverage(new),
        "Whitener.log_prob": known.log_prob(new),
        "pairwise_mahalanobis": xc.pairwise_mahalanobis(
            x, new, covariance=xc.fit(x, weights=case.weights), squared=True
        ),
    }


@entry([*TALL, *WIDE, ("tall", "number")])
def divergences(case):
    """The second fit is of combinations of the same rows, so the two share their span."""
    mixing = np.eye(case.n) + normal(case.n, case.n) / (2 * case.n**0.5)
    mixing = case.constant(mixing + (1 - mixing.sum(1, keepdims=True)) / case.n)
    a, b = (
        xc.fit(case.x, **case.options),
        xc.fit(mixing @ case.x, ridge=case.options.get("ridge", 0)),
    )
    kinds = "kl", "bhattacharyya", "riemann", "frechet"
    return {f"divergence {kind}": xc.divergence(a, b, kind=kind) for kind in kinds}


@entry(PLAIN)
def variables(case):
    x, weights, order = case.x, case.weights, list(range(case.p))[::-1]
    return {
        "stepwise": xc.stepwise(x, order, weights=weights),
        "contributions after all others": xc.contributions(x, weights=weights),
        "block_form": xc.block_form(x, [order], weights=weights),
    }


@entry(PLAIN)
def groups(case):
    x, groups, weights = case.x, case.groups, case.weights
    functions = xc.center, xc.scatter, xc.group_distances
    return {function.__name__: function(x, groups, weights=weights) for function in functions}


@entry(PLAIN)
def affine_maps(case):
    x, weights = case.x, case.weights
    return {
        "affine_map": xc.affine_map(x, case["y"], weights=weights),
        "affine_map to an image": xc.affine_map(x, x @ case.definite(), weights=weights),
    }


@entry(TALL)
def shapes(case):
    x, weights, plain = case.x, case.weights, case["x"][..., :4]
    d2 = xc.squared_distances(plain, weights=weights)
    return {
        "match": xc.match(x, plain[..., 2:], top=2, weights=weights),
        "match by projection": xc.match(plain, x[1:], top=2, metric="projection"),
        "form_from_distances": xc.form_from_distances(d2, 4, weights=weights),
    }


@entry(PLAIN + RIDGED)
def axes(case):
    x, y, options = case.x, case["y"], case.options
    # Few rows give correlations of 1, and then only a single pair has unique weights.
    y = y + x[..., :1] if case.shape == "tall" or "ridge" in options else y[..., :1]
    fitted = xc.discriminant(x, case.groups, **{"ridge": 0.0} | options)
    found = {
        "canonical_correlations": xc.canonical_correlations(x, y, **options),
        "discriminant": fitted,
        "Discriminant.transform": fitted.transform(case.new),
    }
    if case.shape == "wide":
        found["discriminant shrunk by default"] = xc.discriminant(x, case.groups, **options)
    if "ridge" in options:  # more pairs than the rank of `x`
        found["canonical_correlations of many"] = xc.canonical_correlations(x, case["x"], **options)
    return found


@entry(TALL)
def linear_tests(case):
    x, y, weights = case.x, case["y"], case.weights
    adjusted = {"covariates": case["covariates"], "weights": weights}
    found = {
        f"linear_test {test}": xc.linear_test(x, y, test=test, **adjusted).f
        for test in ("wilks", "hotelling_lawley", "roy")
    }
    return found | {
        "linear_test": xc.linear_test(x, y, **adjusted),
        "hotelling of one": xc.hotelling(x, mean=case.new[:, 0], weights=weights),
        "hotelling of two": xc.hotelling(x[:, : case.n // 2], x[:, case.n // 2 :]).statistic,
    }


@entry(TALL, shapes=("tall",))
def linear_model(case):
    data = {"a": case.groups % 2 == 1, "age": normal(case.n)}
    model = xc.linear_model(case.x, "a * age", data, weights=case.weights)
    within = {"day": range(case.p)}
    repeated = xc.linear_model(case["x"], "a", data, within=within, weights=case.weights)
    return {
        "linear_model": model,
        "LinearModel.pairwise": model.pairwise("a", test="wilks"),
        "LinearModel.univariate": model.univariate(),
        "LinearModel.anova within": repeated.anova(type=3),
        "LinearModel.univariate within": repeated.univariate(),
    }


@entry(TALL + WIDE)
def manova(case):
    return {"manova": xc.manova(case.x, case.groups, test="wilks", weights=case.weights)}


@entry([*TALL, ("tall", "reg_covar"), ("very wide", "auto")], shapes=())
def held_out(case):
    """Data that are constant in groups would have distances with no finite limit."""
    x = case.x + case["x"] * case.constant(np.arange(len(KINDS))[:, None, None] == 5)
    x = x[..., 1:5] if case.shape == "tall" else x  # so that no fold has too few rows
    return {"cross_validate": xc.cross_validate(x, case.groups, folds=4, **case.options)}


@entry([*TALL, ("tall", "reg_covar")], shapes=())
def windows(case):
    x, options = case.x[..., :4], {"window": case.n - 2, "weights": case.weights}
    fitted, found = xc.fit(x, **options | case.options), xc.outliers(x, **options)
    return {
        "Whitener.covariance of windows": fitted.covariance,
        "Whitener.whiten of windows": fitted.whiten(case.new[:, None, :, :4]),
        "Outliers.log_pvalue of windows": found.log_pvalue[:, -2:],
        "Outliers.drop of windows": found.drop[:, -2:],
    }


@entry(TALL, shapes=())
def own_covariances(case):
    x, halves, weights = case.x, np.arange(case.n) // 6, case.weights
    own = {"equal_covariance": False, "weights": weights}
    return {
        "box_m": xc.box_m(x[..., :3], halves, weights=weights),
        "manova of own covariances": xc.manova(x, halves, **own).log_pvalue,
        "manova of six groups": xc.manova(x[..., :1], np.arange(case.n) % 6, **own).log_pvalue,
    }


@entry(TALL + WIDE)
def outliers(case):
    x, weights = case.x, case.weights
    known = xc.Whitener.from_moments(case["mean"], case.definite())
    return {
        "outliers": xc.outliers(x, weights=weights, robust=False),
        "outliers among new rows": xc.outliers(x, case.new, weights=weights),
        "outliers against a whitener": xc.outliers(xc.fit(x, weights=weights), case.new),
        "outliers against known moments": xc.outliers(known, case.new),
    }


@entry(TALL + WIDE)
def components(case):
    options = {"n_components": 2, "robust": False, "weights": case.weights}
    return {
        "outliers by components": xc.outliers(case.x, **options),
        "outliers among new rows by components": xc.outliers(case.x, case.new, **options),
    }


@entry(TALL, shapes=["tall"])
def missing_variables(case):
    x, policy = case.x, {"nan_policy": "marginalize"}
    new = case.new[:, :2] + case.constant(np.where([[0, 1, 0, 0], [1, 0, 0, 1]], np.nan, 0))
    lines = xc.ManifoldClassifier(
        case["bases"][..., :1], offsets=case["means"], covariance=case.definite()
    )
    populations = xc.PopulationClassifier.from_samples(x, case.groups)
    return {
        "outliers with gaps": xc.outliers(x, new, weights=case.weights, **policy),
        "ManifoldClassifier.log_scores with gaps": lines.log_scores(new, spread=2.0, **policy),
        "ManifoldClassifier.nearest_points with gaps": lines.nearest_points(new, **policy),
        "PopulationClassifier.predict_proba with gaps": populations.predict_proba(new, **policy),
    }


@entry(TALL, shapes=["tall"])
def robust(case):
    """Twice the rows, so that there are enough. Four are far out, and one absent in some sets."""
    twice, far = np.tile(np.eye(case.n), (2, 1)), np.arange(2 * case.n) % 7 == 0
    mixing = twice + normal(*twice.shape) / 3
    mixing[far] *= 300
    x = case.constant(mixing + (1 - mixing.sum(axis=1, keepdims=True)) / case.n) @ case.x
    weights = case.weights @ case.constant(twice.T)
    found = xc.robust_fit(x, weights=weights)
    return {
        "robust_fit": found,
        "robust_fit mean": found.whitener.mean,
        "robust_fit covariance": found.whitener.covariance,
        "outliers robust": xc.outliers(x, weights=weights),
    }


@entry(TALL + WIDE)
def normality(case):
    x, weights = case.x, case.weights
    return {f.__name__: f(x, weights=weights) for f in (xc.mardia, xc.henze_zirkler)}


@entry(TALL, shapes=["tall", "square"])  # wide data with unequal weights have no signs
def rank_scores(case):
    x, weights = case.x, case.weights
    return {
        f"rank_scores {kind}": xc.rank_scores(x, kind=kind, weights=weights)
        for kind in ("rank", "sign")
    }


@entry(TALL, shapes=["tall"])  # saturated data have no unique axes
def invariant_coordinates(case):
    return {"invariant_coordinates": xc.invariant_coordinates(case.x, weights=case.weights)}


def population_methods(name, classifier, new, case, **options):
    tag = name.partition(" ")[2]
    options["count"] = case["count"]
    return {
        name: classifier,
        f"PopulationClassifier.squared_distances {tag}": classifier.squared_distances(
            new, **options
        ),
        f"PopulationClassifier.predict_proba {tag}": classifier.predict_proba(
            new, priors=case.positive("priors")[:, : classifier.counts.shape[-1]], **options
        ),
    }


@entry(PLAIN + RIDGED)
def sampled_populations(case):
    options = {"ridge": 0.0} | case.options
    fitted = xc.PopulationClassifier.from_samples(case.x, case.groups, **options)
    found = population_methods("PopulationClassifier.from_samples", fitted, case.new, case)
    if case.shape == "very wide":
        return found
    error = {"error_covariance": case.definite()}
    return found | population_methods(
        "PopulationClassifier with error", fitted, case.new, case, **error
    )


@entry(TALL)
def given_populations(case):
    means, new, known = case["means"], case["new"], {"covariance": case.definite()}
    counted = xc.PopulationClassifier(
        means, counts=case.positive("counts"), design=case["design"], **known
    )
    uncertain = case.definite("other root")[:, None] * case.constant(MULTIPLES)
    spread = xc.PopulationClassifier(means, mean_covariances=uncertain, **known)
    stacked = counted.as_manifolds(count=case["count"], error_covariance=uncertain[:, 0])
    return {
        **population_methods("PopulationClassifier counted", counted, new, case),
        **population_methods("PopulationClassifier uncertain", spread, new, case),
        "PopulationClassifier.as_manifolds": stacked.squared_distances(
            new.reshape(-1, 1, 4 * case.p)
        ),
    }


@entry(TALL)
def manifolds(case):
    new, covariance = case["new"], case.definite()
    # The third class has a dependent column.
    bases = case["bases"] @ case.constant(np.array([np.eye(2), np.eye(2), [[1, 2], [0, 0]]]))
    spanned = xc.ManifoldClassifier(
        bases, offsets=case["means"], covariance=covariance, nuisance=case["mean"][..., None]
    )
    each = covariance[:, None] * case.constant(MULTIPLES)
    constrained = xc.ManifoldClassifier.from_constraints(
        case["bases"].mT, case["design"], class_covariances=each
    )
    scores = spanned.log_scores(new, spread=case["count"], priors=case.positive("priors"))
    found = {"ManifoldClassifier": spanned, "ManifoldClassifier.from_constraints": constrained}
    for tag, classifier in [("spanned", spanned), ("constrained", constrained)]:
        for method in ("squared_distances", "nearest_points", "decide"):
            found[f"ManifoldClassifier.{method} {tag}"] = getattr(classifier, method)(new)
    return found | {"ManifoldClassifier.log_scores": scores}


@entry(TALL)
def densities(case):
    w = xc.canonical_form(case["x"][..., :4])
    return {"laws.log_ratio_dispersion": laws.log_ratio_dispersion(w, case.positive("weights"))}


def law_methods(kind, law):
    return {
        f"{kind.__name__}.{name}": lambda case, name=name: getattr(law, name)(case["level"])
        for name in public_members(kind)
        if callable(getattr(law, name)) and name != "pdf_joint"
    }


def resampled(function, *names, **options):
    def call(case):
        return function(case["x"], *map(vars(case).get, names), n_resamples=9, rng=0, **options)

    return call


REFUSED = {
    **law_methods(laws.Law, laws.centered_leverage(9, 2)),
    **law_methods(laws.ThreePoints, laws.ThreePoints(1.0, 2.0)),
    "ThreePoints.pdf_joint": lambda case: laws.ThreePoints(1.0, 2.0).pdf_joint(case["level"], 0.1),
    "ThreePoints.shift": lambda case: laws.ThreePoints(case["level"], 2.0).pdf_w(0.1),
    "ThreePoints.variance": lambda case: laws.ThreePoints(1.0, case["level"]).pdf_w(0.1),
    "laws.centered_leverage": lambda case: laws.centered_leverage(9 + case["level"], 2).sf(0.1),
    "laws.squared_distance": lambda case: laws.squared_distance(9, 2).sf(case["level"]),
    "laws.new_centered_leverage": lambda case: laws.new_centered_leverage(9, 2).sf(case["level"]),
    "laws.log_uniform_density": lambda case: laws.log_uniform_density(9 + case["level"], 2),
    "laws.log_ratio_location": lambda case: laws.log_ratio_location(
        xc.canonical_form(case["x"]), case.groups % 2, case["level"]
    ),
    "LinearTest.permutation_pvalue": lambda case: (
        resampled(xc.manova, "groups")(case).permutation_pvalue
    ),
    "LinearTest.fwer_pvalue": lambda case: (
        resampled(xc.manova, "groups", family_axis=0)(case).fwer_pvalue
    ),
    "LinearTest.cluster_pvalue": lambda case: (
        resampled(xc.manova, "groups", family_axis=0, adjacency="grid")(case).cluster_pvalue
    ),
    "CrossValidation.permutation_pvalue": lambda case: (
        resampled(xc.cross_validate, "groups", folds=2)(case).permutation_pvalue
    ),
    "CrossValidation.fwer_pvalue": lambda case: (
        resampled(xc.cross_validate, "groups", folds=2, family_axis=0)(case).fwer_pvalue
    ),
    "Mardia.skewness_pvalue": lambda case: resampled(xc.mardia)(case).skewness_pvalue,
    "Mardia.kurtosis_log_pvalue": lambda case: resampled(xc.mardia)(case).kurtosis_log_pvalue,
    "HenzeZirkler.pvalue": lambda case: resampled(xc.henze_zirkler)(case).pvalue,
    "LinearTest.pvalue": lambda case: xc.manova(case["x"], case.groups, test="roy").pvalue,
    "fit_chunks": lambda case: xc.fit_chunks([case["x"][0]]).mean,
    "PopulationClassifier.predict_jointly": lambda case: joint(case).objective,
    "JointPrediction.objective": lambda case: joint(case).objective,
    "ManifoldClassifier.confusion": lambda case: confusion(case).probabilities,
    "Confusion.probabilities": lambda case: confusion(case).probabilities,
    "Confusion.standard_errors": lambda case: confusion(case).standard_errors,
}
"""Floating results with no derivative. Asking for one is an error."""


def joint(case):
    classifier = xc.PopulationClassifier(case["means"], covariance=case.definite())
    return classifier.predict_jointly(case["new"])


def confusion(case):
    classifier = xc.ManifoldClassifier(case["bases"], covariance=case.definite())
    return classifier.confusion(case["means"], n_samples=9, rng=0)


EXEMPT = {
    *["rank", "equivalent", "Whitener.off_span", "ManifoldClassifier.predict"],  # not floating
    *["PopulationClassifier.predict", "JointPrediction.labels", "JointPrediction.optimal"],
    *["helmert", "two_way_design", "laws.sample_forms"],  # functions of sizes alone
    *["save", "load", "to_dict", "from_dict"],  # they copy to the host, and refuse a trace
    *["Law.n", "Law.p"],  # the arguments as they were given
}
