"""The level of every p-value, by seeded simulation under its null hypothesis.

`CASES` is the one table. tests/inference/test_levels.py runs its quick cases, and fails if a public
p-value is missing from it. Run as a script, this prints the whole grid and fails if any is off its
level.
"""

import argparse
import itertools
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats

import xcanon as xc
from xcanon.estimators import OutlierDetector

from .harness import table_row

LEVELS = (0.05, 0.01)

BANDS = {
    "exact": [(0.05, 0.05), (0.01, 0.01)],
    "conservative": [(0.0, 0.05), (0.0, 0.01)],
    "robust": [(0.045, 0.06), (0.007, 0.015)],
    "approximate": [(0.025, 0.075), (0.002, 0.02)],
    "own covariances": [(0.035, 0.07), (0.003, 0.025)],
    "small groups": [(0.0, 0.095), (0.0, 0.05)],  # the docs give the figures
    "held out": [(0.02, 0.08), (0.002, 0.03)],
    "large n": [(0.0, 0.09), (0.0, 0.02)],
}
"""For each kind of law, the least and greatest true level accepted at each of LEVELS."""


class Case(NamedTuple):
    function: str  # public, as "manova" or "ManifoldClassifier.decide"
    setting: str
    simulate: Callable  # (rng, b) -> a record for b null data sets
    laws: dict[str, str]  # for each field that is checked, its key in BANDS
    quick: bool = False
    pick: Callable = lambda pvalues: pvalues  # one p-value for each data set
    share: float = 1.0  # of the usual number of data sets, for a slow case

    @property
    def name(self):
        return f"{self.function}: {self.setting}"


def rejections(case, data_sets):
    """For each field: its name, the shares rejected at LEVELS, and whether they are acceptable."""
    b = int(data_sets * case.share)
    record = case.simulate(np.random.default_rng(zlib.crc32(case.name.encode())), b)
    for field, law in case.laws.items():
        pvalues = case.pick(getattr(record, field))
        assert pvalues.shape == (b,)
        counts = np.array([np.count_nonzero(pvalues <= level + 1e-9) for level in LEVELS])
        least, most = np.transpose(BANDS[law])
        inside = (stats.binom.ppf(1e-5, b, least) <= counts) & (
            counts <= stats.binom.isf(1e-5, b, most)
        )
        yield field, counts / b, bool(inside.all() and not np.isnan(pvalues).any())


def null_data(rng, b, n, p, variant="plain"):
    """Correlated normal data sets of rank p and mean 3, and the options that `variant` needs."""
    x = rng.standard_normal((b, n, p)) @ (np.eye(p) + np.triu(rng.standard_normal((p, p))) / p) + 3
    ignored = np.arange(n) % 5 == 1
    if variant == "singular":
        return np.concatenate([x, x[..., :1] - x[..., -1:] / 2, x[..., :1] * 0 + 7], axis=-1), {}
    if variant == "weights":
        x[:, ignored] += 50
        return x, {"weights": 1.0 - ignored}
    if variant == "omitted":
        x[:, ignored, 0] = np.where(rng.random((b, ignored.sum())) < 0.5, np.nan, x[:, ignored, 0])
        return x, {"nan_policy": "omit"}
    return x.astype(np.float32 if variant == "float32" else float), {}


DATA_VARIANTS = ("singular", "weights", "omitted", "float32")
DESIGN_VARIANTS = ("covariates", "strata", "strata and covariates")


def with_nuisance(rng, x, effect, variant):
    """Add the effects of covariates or strata that are confounded with the rows' `effect`."""
    n, p, options = *x.shape[1:], {}
    if "covariates" in variant:
        options["covariates"] = effect[:, None] + rng.standard_normal((n, 2))
        x = x + options["covariates"] @ rng.standard_normal((2, p))
    if "strata" in variant:
        options["strata"] = (effect > np.median(effect) - 0.01) ^ (np.arange(n) % 4 == 0)
        x = x + 3 * options["strata"][:, None]
    return x, options


def linear(function, sizes, p, variant, rng, b, /, **options):
    """`sizes` are those of the groups; for `linear_test`, the rows and the predictors."""
    if function == "linear_test":
        design = rng.standard_normal(sizes)
        effect = design[:, 0]
    else:
        design = effect = np.repeat(np.arange(len(sizes)), sizes)
    x, of_data = null_data(rng, b, len(effect), p, variant)
    x, of_design = with_nuisance(rng, x, effect, variant)
    options |= of_data | of_design
    if function != "hotelling":
        return getattr(xc, function)(x, design, **options)
    if len(sizes) == 1:
        return xc.hotelling(x, mean=mean_of_null(p, variant), **options)
    return xc.hotelling(x[:, : sizes[0]], x[:, sizes[0] :], **options)


def mean_of_null(p, variant):
    return np.array([3.0] * p + [1.5, 7.0] * (variant == "singular"))


def tabulated(rng, b):
    """Two groups of 100 rows on a 3 x 3 grid, given as the count of each point."""
    points = np.array(list(itertools.product([-1.0, 0.0, 1.0], repeat=2)) * 2)
    counts = rng.multinomial(100, np.outer(*[[0.25, 0.5, 0.25]] * 2).ravel(), (b, 2))
    return xc.manova(points, np.arange(18) // 9, weights=counts.reshape(b, 18))


def linear_cases():
    tests = ("pillai", "wilks", "hotelling_lawley", "roy")
    shapes = {
        "manova": [
            ((20, 20, 20), 5),
            ((3, 4, 30), 3),  # unequal groups
            ((4, 4), 6),  # from here on, few error degrees of freedom
            ((3, 3, 3), 4),
            ((3, 3, 3), 6),
            ((2,) * 6, 4),
            ((5, 5, 5, 5), 12),
            ((2,) * 20, 3),
            ((8,) * 12, 12),
        ],
        "linear_test": [((40, 3), 4), ((8, 1), 5), ((12, 4), 5), ((30, 12), 12)],
        "hotelling": [((15, 20), 4), ((2, 30), 3), ((3, 3), 4), ((20,), 3), ((5,), 4)],
    }

    def case(function, sizes, p, variant, test, quick):
        roots = min(p, sizes[1] if function == "linear_test" else len(sizes) - 1)
        exact = roots <= 1 or test == "roy" or (test == "wilks" and roots == 2)
        options = {} if function == "hotelling" else {"test": test}
        simulate = partial(linear, function, sizes, p, variant, **options)
        rows = f"{len(sizes)} groups of {sizes[0]}" if len(sizes) > 4 else sizes
        setting = ", ".join([f"{rows}, p = {p}", variant, *options.values()])
        return Case(
            function, setting, simulate, {"pvalue": "exact" if exact else "approximate"}, quick
        )

    for function, own in shapes.items():
        for test in tests[:1] if function == "hotelling" else tests:
            for at, (sizes, p) in enumerate(own):
                if (sizes, p, test) == ((3, 3, 3), 6, "hotelling_lawley"):
                    continue  # its F law has no degrees of freedom there, and the call warns
                yield case(function, sizes, p, "plain", test, at in (0, 2, 3))
            for variant in DATA_VARIANTS + DESIGN_VARIANTS:
                yield case(function, *own[0], variant, test, test == "pillai")
    for variant in DATA_VARIANTS:
        yield case("hotelling", (20,), 3, variant, "pillai", False)
    yield Case("manova", "counts of 9 points", tabulated, {"pvalue": "approximate"}, True)


def permutation_cases():
    samples = [("manova", (4, 6, 14)), ("linear_test", (24, 2)), ("hotelling", (8, 16))]
    resampling = {"n_resamples": 199, "rng": 0}
    for (function, sizes), variant in itertools.product(
        [*samples, ("hotelling", (24,))], ("plain", *DATA_VARIANTS, *DESIGN_VARIANTS)
    ):
        if len(sizes) == 1 and variant in DESIGN_VARIANTS:
            continue
        # A batch shares its permutations, and so their chance error.
        laws = {"permutation_pvalue": "approximate"}
        simulate = partial(linear, function, sizes, 3, variant, **resampling)
        setting = f"{sizes}, p = 3, {variant}, permuted"
        yield Case(function, setting, simulate, laws, variant in ("plain", "strata"), share=0.25)
    for function, sizes in samples:
        sets = [[0], [0, 1], [1, 2, 3, 4]]
        simulate = partial(linear, function, sizes, 5, "plain", column_sets=sets, **resampling)
        setting, least = f"{sizes}, a family of 3 column sets", partial(np.min, axis=-1)
        yield Case(function, setting, simulate, {"fwer_pvalue": "approximate"}, True, least, 0.25)


def on_a_grid(function, sizes, rng, b):
    """Families of 2 x 3 tests, whose noise is shared between neighbours."""
    x = rng.standard_normal((b, 2, 4, sum(sizes), 1))
    x, groups = x[:, :, 1:] + x[:, :, :-1], np.repeat(np.arange(len(sizes)), sizes)
    options = {"n_resamples": 199, "rng": 0, "family_axis": (1, 2), "adjacency": "grid"}
    if function == "hotelling":
        return xc.hotelling(x, **options)
    return getattr(xc, function)(x, groups, **options)


def cluster_cases():
    for function, sizes in [("manova", (5, 5, 5)), ("linear_test", (7, 9)), ("hotelling", (16,))]:
        simulate, laws = partial(on_a_grid, function, sizes), {"cluster_pvalue": "approximate"}
        least = partial(np.min, axis=(1, 2))
        yield Case(function, f"{sizes}, clusters on a grid", simulate, laws, True, least, 0.25)


def unequal(function, sizes, deviations, p, variant, rng, b, /, **options):
    """Groups with one mean and these standard deviations, which are used in turn."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    x, of_data = null_data(rng, b, len(groups), p, variant)
    mean = mean_of_null(p, variant).astype(x.dtype)
    x = mean + (x - mean) * np.resize(deviations, len(sizes))[groups, None].astype(x.dtype)
    if function == "box_m":
        return xc.box_m(x + groups[:, None].astype(x.dtype), groups, **of_data)
    samples = (x, groups) if function == "manova" else (x[:, : sizes[0]], x[:, sizes[0] :])
    return getattr(xc, function)(*samples, equal_covariance=False, **of_data, **options)


def unequal_cases():
    def case(sizes, deviations, p, variant="plain", quick=False, law="own covariances", **options):
        function = "hotelling" if len(sizes) == 2 else "manova"
        rows = f"{len(sizes)} groups of {sizes[:2]} in turn" if len(sizes) > 4 else sizes
        setting = f"own covariances, {rows}, SD {deviations}, p = {p}, {variant}"
        simulate = partial(unequal, function, sizes, deviations, p, variant, **options)
        field, share = ("permutation_pvalue", 0.1) if options else ("pvalue", 1.0)
        share = 0.25 if sum(sizes) * p > 1000 else share
        setting += ", permuted" * bool(options)
        return Case(function, setting, simulate, {field: law}, quick, share=share)

    for p, c in itertools.product((1, 2, 4), (2, 3, 4, 5, 10, 30)):
        for larger, deviations in [(1, (1,)), (1, (3, 1)), (4, (3, 1)), (4, (1, 3))]:
            sizes = tuple(np.resize([5 * p, 5 * p * larger], c).tolist())
            yield case(sizes, deviations, p, quick=(p, larger) == (1, 4) and c in (2, 3, 10))
    for variant in DATA_VARIANTS:
        yield case((15, 20, 40), (3, 1, 0.5), 2, variant)
    for p in (4, 5):
        yield case((10, 40), (2, 1), p, quick=p == 4)
    yield case((10, 40), (2, 1), 4, law="approximate", n_resamples=99, rng=0)
    yield case((10, 20, 30), (3, 1, 1), 2, law="approximate", n_resamples=99, rng=0)
    for rows, c in itertools.product((6, 8, 12), (2, 3, 6)):
        yield case((rows,) * c, (1,), 4, law="small groups")
        yield case((rows, *[40] * (c - 1)), (3, *[1] * (c - 1)), 4, law="small groups")
    yield case((6, 40, 40), (3, 1, 1), 4, "float32", quick=True, law="small groups")

    shapes = [((20, 30), 3), ((2, 2), 1), ((5, 5, 5), 4), ((6, 60), 5), ((4,) * 20, 2)]
    grid = [(*shape, "plain") for shape in [*shapes, ((13, 13), 12), ((40, 40, 40), 10)]]
    for sizes, p, variant in grid + [(*shapes[0], variant) for variant in DATA_VARIANTS]:
        rows = f"{len(sizes)} groups of {sizes[0]}" if len(sizes) > 4 else sizes
        simulate = partial(unequal, "box_m", sizes, (1,), p, variant)
        laws, quick = {"pvalue": "approximate"}, variant == "plain" and p in (3, 4)
        yield Case("box_m", f"{rows}, p = {p}, {variant}", simulate, laws, quick)


def experiment(method, term, rng, b, /, **options):
    """One term of an unbalanced ``a * b + age``, whose others have large effects."""
    a, sex = np.divmod(np.repeat(np.arange(6), [3, 9, 4, 5, 12, 3]), 2)
    age, codes, sign = rng.standard_normal(36), np.array([1, 2, -3])[a], 2 * sex - 1
    effects = {"": sign**2, "a": codes, "b": sign, "age": age - age.mean(), "a:b": codes * sign}
    between = term.removesuffix("day").removesuffix(":")
    x = null_data(rng, b, 36, 3)[0] - 3
    for name, effect in effects.items():
        if options.get("type") == 2 and between in ("", *name.split(":")):
            # The hypothesis is not adjusted for the terms that contain it.
            effect = effect - effect.mean() if between == "" else 0 * effect
        if name != between:
            x = x + 20 * effect[:, None] * rng.standard_normal(3)
    data = {"a": a.astype(str), "b": sex == 1, "age": age}
    within = {"day": [1, 2, 3]} if "day" in term else None
    model = xc.linear_model(x, "a * b + age", data, within=within)
    result = getattr(model, method)(**options)
    fields = {name: value for name, value in vars(result).items() if "pvalue" in name}
    if method == "pairwise":
        least = result.adjusted_pvalue.min(axis=-1)
        return argparse.Namespace(pvalue=result.pvalue[:, 0], adjusted_pvalue=least)
    at = result.terms.index(term)
    return argparse.Namespace(
        **{name: p[:, at].reshape(b, -1)[:, 0] for name, p in fields.items() if p is not None}
    )


def experiment_cases():
    def case(method, term, laws, quick, **options):
        simulate = partial(experiment, method, term, **options)
        setting = term + (f", type {options['type']}" if "type" in options else "")
        share = 0.25 if "n_resamples" in options else 1
        return Case(f"LinearModel.{method}", setting, simulate, laws, quick, share=share)

    laws = {"pvalue": "exact", "permutation_pvalue": "approximate"}
    options = {"test": "wilks", "n_resamples": 199, "rng": 0}
    for term, type in itertools.product(["a", "b", "a:b", "age", "day", "a:day"], (2, 3)):
        yield case("anova", term, laws, term in ("a", "day"), type=type, **options)
    yield case("univariate", "a", {"pvalue": "exact"}, True, type=2)
    yield case("univariate", "day", {"pvalue": "approximate"}, True, type=3)
    laws = {"pvalue": "exact", "adjusted_pvalue": "approximate"}
    yield case("pairwise", "a", laws, True, factor="a")


def held_out(rng, b, /, **options):
    """Families of two data sets, of which the first is reported, and the least corrected value."""
    x = null_data(rng, 2 * b, 36, 3)[0].reshape(b, 2, 36, 3)
    groups = np.repeat([0, 1, 2], [9, 12, 15])
    found = xc.cross_validate(x, groups, folds=3, family_axis=1, **options)
    return argparse.Namespace(
        permutation_pvalue=found.permutation_pvalue[:, 0], fwer_pvalue=found.fwer_pvalue.min(axis=1)
    )


def held_out_cases():
    laws = dict.fromkeys(["permutation_pvalue", "fwer_pvalue"], "conservative")  # accuracies tie
    simulate = partial(held_out, n_resamples=99, rng=0)
    yield Case("cross_validate", "unequal classes", simulate, laws, True, share=0.25)


def correlations(n, p, q, variant, shared, rng, b):
    """Two tables with `shared` correlations near 1, where the next test rejects most often."""
    x, options = null_data(rng, b, n, p, variant)
    y = rng.standard_normal((b, n, q)).astype(x.dtype)
    y[..., :shared] += 1e3 * np.nan_to_num(x[..., :shared])
    return xc.canonical_correlations(x, y, **options)


def correlation_cases():
    grid = [(40, 3, 4, variant, 0) for variant in ("plain", *DATA_VARIANTS)]
    edges = [(6, 2, 3, 0), (10, 4, 4, 0), (9, 4, 4, 0), (30, 12, 12, 0), (25, 12, 12, 0)]
    later = [(40, 3, 4, 1), (40, 3, 4, 2), (12, 4, 4, 1), (12, 4, 4, 3), (30, 10, 10, 5)]
    grid += [(n, p, q, "plain", shared) for n, p, q, shared in edges + later]
    for n, p, q, variant, shared in grid:
        law = "exact" if min(p, q) <= 2 and not shared else "approximate"
        yield Case(
            "canonical_correlations",
            f"n = {n}, {p} and {q} variables, {variant}, pair {shared}",
            partial(correlations, n, p, q, variant, shared),
            {"pvalues": law},
            n in (6, 25, 40),
            lambda pvalues, at=shared: pvalues[:, at],
        )


def of_one_table(function, n, p, variant, rng, b, /, **options):
    x, of_data = null_data(rng, b, n, p, variant)
    return function(x, **options, **of_data)


def new_outliers(n, p, variant, rng, b, robust=False):
    x, options = null_data(rng, b, n + 1, p, variant)
    if "weights" in options:
        options["weights"] = options["weights"][:n]
    return xc.outliers(x[:, :n], x[:, n:], robust=robust, **options)


def against_whitener(known, rng, b):
    """A row of rank 3 in 4 variables, against its true moments or a fit of 12 other rows."""
    mixing = rng.standard_normal((3, 4))
    x = rng.standard_normal((b, 13, 3)) @ mixing
    fitted = xc.Whitener.from_moments(np.zeros(4), mixing.T @ mixing) if known else xc.fit(x[:, 1:])
    return xc.outliers(fitted, x[:, :1])


def against_decayed_moments(n, decay, rng, b):
    """After 30 updates of n rows each."""
    x, moments = null_data(rng, b, 30 * n + 1, 4)[0], xc.Moments.empty(4, batch=b)
    for rows in np.split(x[:, 1:], 30, axis=1):
        moments = moments.update(rows, decay=decay)
    return xc.outliers(moments.fit(), x[:, :1])


def of_factors(n, p, new, rng, b, /, **options):
    """Two factors, and a little noise in every variable."""
    x = rng.standard_normal((b, n + 1, 2)) @ np.cos(np.arange(p) * [[2.1], [0.9]])
    x += 0.02 * rng.standard_normal(x.shape)
    return xc.outliers(x[:, :n], x[:, n:] if new else None, **options)


def with_gaps(variant, rng, b):
    x, _ = null_data(rng, b, 21, 4, variant)
    x[:, 20, 1:] = np.where(rng.random(x[:, 20, 1:].shape) < 0.4, np.nan, x[:, 20, 1:])
    return xc.outliers(x[:, :20], x[:, 20:], nan_policy="marginalize")


def detector(novelty, rng, b):
    """The rows of one large sample stand for data sets."""
    x = null_data(rng, 1, 2 * b, 3, "singular")[0][0]
    fitted = OutlierDetector(novelty=novelty).fit(x[:b])
    log_p = fitted.score_samples(x[b:]) if novelty else fitted.log_pvalues_
    return argparse.Namespace(pvalues=np.exp(log_p))


def outlier_cases():
    grid = [(20, 4, variant) for variant in ("plain", *DATA_VARIANTS)]
    grid += [(n, p, "plain") for n, p in [(3, 1), (8, 6), (34, 32)]] + [(8, 6, "float32")]
    for n, p, variant in grid:
        fitted = partial(of_one_table, partial(xc.outliers, robust=False), n, p, variant)
        for rows, simulate in [("fitted", fitted), ("new", partial(new_outliers, n, p, variant))]:
            setting, first = f"{n} x {p}, {variant}, {rows} rows", lambda pvalues: pvalues[:, 0]
            yield Case("outliers", setting, simulate, {"pvalue": "exact"}, n < 30, first)
    robust = [(20, 4, variant) for variant in ("plain", *DATA_VARIANTS)] + [(50, 10, "plain")]
    for n, p, variant in robust:
        fitted = partial(of_one_table, xc.outliers, n, p, variant)
        new = partial(new_outliers, n, p, variant, robust=True)
        for rows, simulate in [("fitted", fitted), ("new", new)]:
            setting = f"{n} x {p}, {variant}, {rows} rows, robust"
            quick = (n, variant, rows) == (20, "plain", "fitted")
            yield Case("outliers", setting, simulate, {"pvalue": "robust"}, quick, first, 0.25)
    for known, setting in [(False, "a fitted whitener"), (True, "known moments")]:
        simulate = partial(against_whitener, known)
        yield Case("outliers", setting, simulate, {"pvalue": "exact"}, True, first)
    for n, decay in [(1, 0.9), (1, 0.97), (8, 0.5)]:
        setting, quick = f"moments of {n} x 4 with decay {decay}", decay == 0.9
        simulate = partial(against_decayed_moments, n, decay)
        yield Case("outliers", setting, simulate, {"pvalue": "approximate"}, quick, first)
    for variant in ("plain", "singular"):
        setting, simulate = f"20 x 4, {variant}, marginalized", partial(with_gaps, variant)
        yield Case("outliers", setting, simulate, {"pvalue": "exact"}, True, first)
    for rows in ("fitted", "new"):
        simulate = partial(of_factors, 30, 6, rows == "new", rtol=0.1, robust=False)
        setting = f"30 x 6, {rows} rows, directions dropped by rtol"
        yield Case("outliers", setting, simulate, {"pvalue": "approximate"}, False, first)
        for n, p in [(20, 6), (30, 100)]:
            simulate = partial(of_factors, n, p, rows == "new", n_components=2)
            laws = dict.fromkeys(["pvalue", "residual_pvalue"], "held out")
            setting, quick = f"{n} x {p}, {rows} rows, 2 components", (n, rows) == (20, "new")
            yield Case("outliers", setting, simulate, laws, quick, first, 0.1)
    for novelty in (False, True):
        simulate = partial(detector, novelty)
        yield Case("OutlierDetector", f"novelty={novelty}", simulate, {"pvalues": "exact"}, True)


def normality_cases():
    grid = [(30, 3, variant) for variant in ("plain", *DATA_VARIANTS)]
    sizes = [(5, 1), (6, 4), (12, 10), (20, 14), (20, 10), (50, 1), (50, 4), (60, 20), (100, 30)]
    grid += [(n, p, "plain") for n, p in sizes]
    fields = {"mardia": ("skewness_pvalue", "kurtosis_pvalue"), "henze_zirkler": ("pvalue",)}
    for name, own in fields.items():
        for n, p, variant in grid:
            simulate = partial(of_one_table, getattr(xc, name), n, p, variant)
            laws, share = dict.fromkeys(own, "large n"), 0.25 if n > 50 else 1
            yield Case(name, f"{n} x {p}, {variant}", simulate, laws, n == 30, share=share)
        for variant in ("plain", "singular", "weights"):
            options = {"n_resamples": 49_999, "rng": 0}
            simulate = partial(of_one_table, getattr(xc, name), 10, 3, variant, **options)
            laws = dict.fromkeys(own, "exact")
            yield Case(name, f"10 x 3, {variant}, simulated", simulate, laws, share=0.25)


def decisions(p, dims, variant, rng, b):
    """Rows about points of the first of two manifolds."""
    axes, offsets = rng.standard_normal((2, p, dims)), rng.standard_normal((2, p))
    roots = np.eye(p) + rng.standard_normal((2, p, p)) / (2 * p)
    x = rng.standard_normal((b, p)) @ roots[0] + 5 * rng.standard_normal((b, dims)) @ axes[0].T
    options = {"covariance": roots[0].T @ roots[0]}
    if variant == "class_covariances":
        options = {"class_covariances": roots.mT @ roots}
    if variant == "singular":
        axes = np.concatenate([axes, axes], axis=-1)
    return xc.ManifoldClassifier(axes, offsets=offsets, **options).decide(x + offsets[0])


def estimated_decisions(n, p, dims, variant, rng, b):
    """A row on a manifold, in the covariance of n other rows."""
    x, axes = null_data(rng, b, n + 1, p)[0], rng.standard_normal((1, p, dims))
    fitted = xc.fit(x[:, :n], ridge=0.05 * (variant == "ridge"))
    new = x[:, n:] - 3 + 5 * rng.standard_normal((b, 1, dims)) @ axes[0].T
    if variant == "marginalized":
        new[..., 1:] = np.where(rng.random((b, 1, p - 1)) < 0.2, np.nan, new[..., 1:])
    return xc.ManifoldClassifier(axes, covariance=fitted).decide(new, nan_policy="marginalize")


def stacked_decisions(rows, p, variant, rng, b):
    """A new row of the first of four classes, with the covariance pooled from `rows` of each."""
    x = null_data(rng, b, 4 * rows + 1, p)[0]
    new, error = x[:, -1:], None
    if variant == "error_covariance":
        error = np.diag(np.linspace(2, 0, p))
        new = new + rng.standard_normal(new.shape) @ error**0.5
    design = np.c_[np.ones(4), np.arange(4)] if variant == "design" else None
    fitted = xc.PopulationClassifier.from_samples(
        x[:, :-1], np.arange(4 * rows) % 4, design=design, ridge=0.05 * (variant == "ridge")
    )
    vector = np.concatenate([new, fitted.means], axis=1).reshape(b, 1, 5 * p)
    return fitted.as_manifolds(error_covariance=error).decide(vector)


def estimated_decision_cases():
    def case(setting, simulate, exact, quick, share=1.0):
        laws, first = {"pvalues": "exact" if exact else "conservative"}, lambda p: p[:, 0, 0]
        return Case("ManifoldClassifier.decide", setting, simulate, laws, quick, first, share)

    for (n, p, dims), variant in itertools.product(
        [(30, 10, 0), (12, 10, 2), (4, 2, 0)], ("plain", "marginalized", "ridge")
    ):
        setting = f"estimated from {n} x {p}, {dims} axes, {variant}"
        simulate = partial(estimated_decisions, n, p, dims, variant)
        yield case(setting, simulate, variant != "ridge", n == 12)
    for (rows, p), variant in itertools.product(
        [(2, 1), (2, 3), (4, 2), (5, 5)], ("plain", "design", "error_covariance", "ridge")
    ):
        setting = f"estimated from 4 classes of {rows} x {p}, as_manifolds, {variant}"
        simulate, exact = partial(stacked_decisions, rows, p, variant), variant == "plain"
        exact |= p == 1 and variant == "design"
        yield case(setting, simulate, exact, rows == 4, 0.25 if p > 1 else 1.0)


def decision_cases():
    for (p, dims), variant in itertools.product(
        [(1, 0), (5, 2), (5, 4), (60, 3)], ("plain", "class_covariances", "singular")
    ):
        setting, simulate = f"p = {p}, {dims} axes, {variant}", partial(decisions, p, dims, variant)
        laws, first = {"pvalues": "exact"}, lambda pvalues: pvalues[:, 0]
        yield Case("ManifoldClassifier.decide", setting, simulate, laws, dims == 2, first)


CASES = [
    *linear_cases(),
    *permutation_cases(),
    *cluster_cases(),
    *unequal_cases(),
    *experiment_cases(),
    *held_out_cases(),
    *correlation_cases(),
    *outlier_cases(),
    *normality_cases(),
    *decision_cases(),
    *estimated_decision_cases(),
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.levels", description=__doc__)
    parser.add_argument("--only", nargs="*", help="run the cases with one of these words")
    parser.add_argument("--data-sets", type=int, default=20_000, help="null data sets in a case")
    options = parser.parse_args()
    headings = ["Case", "Field", "Law", *(f"Rejected at {level:.0%}, %" for level in LEVELS), ""]
    print(table_row(*headings), table_row(*["---"] * len(headings)), sep="\n")
    failures = 0
    for case in CASES:
        if options.only is None or any(text in case.name for text in options.only):
            for field, shares, acceptable in rejections(case, options.data_sets):
                failures += not acceptable
                cells = [*(f"{100 * share:.2f}" for share in shares), "" if acceptable else "OFF"]
                print(table_row(case.name, field, case.laws[field], *cells), flush=True)
    sys.exit(f"{failures} p-values are off their level." if failures else 0)


if __name__ == "__main__":
    main()
