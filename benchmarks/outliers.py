"""How many good rows `outliers` flags, how many outliers it finds, and what that costs.

Rates are percentages at the 1% level. The run fails if one misses its target.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import datasets

import xcanon as xc

from .harness import peak_bytes, seconds, table_row
from .jobs.outliers import plain_test

CLASSIC = Path(__file__).parents[1] / "tests" / "robust" / "robustbase.json"
KNOWN = {"hbk": range(1, 15), "bushfire": [*range(7, 12), *range(31, 39)], "wood": [4, 6, 8, 19]}

SIZES = [(15, 5), (20, 2), (30, 10), (60, 5), (59, 20), (200, 10), (400, 48), (5000, 4)]


def normal(rng, n, p, sets=None):
    return rng.standard_normal((sets or max(40_000 // n, 20), n, p))


def with_rows(x, rows, value, column=slice(None)):
    x[:, rows, column] = value
    return x


def awkward(rng):
    """Names of data with no outliers, the data, and any weights."""
    draw = partial(normal, rng)
    yield "70 equal rows among 200 x 8", with_rows(x := draw(200, 8), slice(70), x[:, :1]), None
    yield "30 x 5 with weights from 1 to 10", (x := draw(30, 5)), rng.integers(1, 11, x.shape[:2])
    picks = rng.integers(0, 50, (len(x := draw(50, 10)), 50, 1))
    yield "A bootstrap sample of 50 x 10", np.take_along_axis(x, picks, axis=1), None
    yield (
        "500 x 4, one column 0 in all but 30 rows",
        with_rows(draw(500, 4), slice(30, None), 0, 0),
        None,
    )
    rare = with_rows(draw(500, 4), slice(None), np.arange(500) < 10, 0)
    yield "The same with a 0/1 column of ten 1s", rare, None
    ratings = np.clip(np.round(5 + 0.7 * (draw(200, 1) + draw(200, 6))), 1, 5)
    yield "Ratings at a ceiling, 200 x 6", ratings, None
    yield "Lognormal, 200 x 5", np.exp(draw(200, 5)), None
    yield "Student's t with 3 df, 100 x 3", rng.standard_t(3, (400, 100, 3)), None
    yield "0/1 columns, 200 x 8", 1.0 * (draw(200, 8) > 1), None
    for n, p in (50, 4), (50, 8), (100, 4):
        yield f"Sparse: `max(z - 0.5, 0)`, {n} x {p}", np.maximum(draw(n, p) - 0.5, 0), None
    for name in ("breast_cancer", "digits"):
        yield f"scikit-learn's `{name}`", getattr(datasets, f"load_{name}")().data, None


def real():
    """Tables of statsmodels, with skewed, discrete and sparse columns. They have no target."""
    import statsmodels.api as sm

    for name in ("anes96", "ccard", "fair", "macrodata", "modechoice", "randhie", "star98"):
        yield name, getattr(sm.datasets, name).load_pandas().data.to_numpy(float)
    for name in ("engel", "grunfeld", "statecrime"):
        yield (
            name,
            getattr(sm.datasets, name).load_pandas().data.select_dtypes("number").to_numpy(float),
        )


def cluster(rng, n, p, share, far=12.0, spread=1.0):
    x, count = normal(rng, n, p, 200), round(share * n)
    x[:, :count] *= spread
    x[:, :count, 0] += far(len(x), count) if callable(far) else far
    return x, slice(count)


def contaminated(rng):
    """Names of data, the data and their outliers, and the percentage that must be found."""
    moved, draw = partial(cluster, rng), partial(normal, rng, sets=200)
    yield "A tight fifth of 200 x 10", moved(200, 10, 0.2, spread=0.1), 90
    yield "A tight 35% of 400 x 40", moved(400, 40, 0.35, spread=0.1), 90
    yield "A third of 400 x 20", moved(400, 20, 1 / 3), 90
    yield "A fifth of 400 x 40", moved(400, 40, 0.2), 80
    zeros = with_rows(draw(500, 20) + 3, slice(50), 0)
    yield "50 rows of zeros in 500 x 20", (zeros, slice(50)), 95
    shifted = draw(59, 20) + 30 * (np.arange(59) < 5)[:, None]
    yield "5 rows of 59 x 20, moved by 30 in each column", (shifted, slice(5)), 95
    for name, rows in KNOWN.items():
        x = np.array([json.loads(CLASSIC.read_text())["sets"][name]["x"]], float)
        yield f"robustbase's `{name}`", (x, np.array(rows) - 1), 100
    yield "A fifth of 200 x 5 at 8σ", moved(200, 5, 0.2, 8), 80
    spread_out = moved(200, 5, 0.2, lambda *shape: rng.uniform(4, 40, shape))
    yield "The same, spread from 4σ to 40σ", spread_out, 70
    opposite = moved(200, 10, 0.3, np.repeat([12, -12], 30))
    yield "Two opposite clusters of 15% each, 200 x 10", opposite, 80
    yield "A fifth of 200 x 5 at 1e9", moved(200, 5, 0.2, 1e9), 100
    coded = with_rows(draw(200, 40), slice(40), -999, 0)
    yield "-999 in one column of 200 x 40, in a fifth", (coded, slice(40)), 100
    parts = 10 + draw(200, 4)
    totals = np.concatenate([parts, parts.sum(axis=2, keepdims=True)], axis=2)
    totals[:, :20, 0] *= 1000
    yield "Four parts and their total; one part times 1,000 in 20 rows", (totals, slice(20)), 100
    yield "A fifth of 25 x 5", moved(25, 5, 0.2), 95
    yield "A fifth of 100 x 20", moved(100, 20, 0.2), 80
    sparse = np.maximum(draw(100, 8) - 0.5, 0) + 1.74 * (np.arange(100) < 10)[:, None]
    yield "A tenth of the sparse 100 x 8", (sparse, slice(10)), 75
    yield "45% of 200 x 5", moved(200, 5, 0.45), 90
    long = normal(rng, 100_000, 10, 2) + 12 * (np.arange(100_000) < 10_000)[:, None] * np.eye(10)[0]
    yield "A tenth of 100,000 x 10", (long, slice(10_000)), 95


def both_pvalues(x, weights=None):
    return [xc.outliers(x, weights=weights, robust=flag).pvalue for flag in (False, None)]


def percent(pvalues):
    return 100 * np.mean(pvalues < 0.01)


def good_rows(rng):
    for n, p in SIZES:
        rates = list(map(percent, both_pvalues(normal(rng, n, p))))
        yield f"Normal, {n:,} x {p}", *rates, "0.7 to 1.5", 0.7 <= rates[1] <= 1.5
    for name, x, weights in awkward(rng):
        theirs, ours = both_pvalues(x, weights)
        met = percent(ours) <= percent(theirs) + 3 and not np.any((ours == 0) & (theirs > 0))
        yield name, percent(theirs), percent(ours), "plain + 3, and no new p of 0", met


def outliers_found(rng):
    for name, (x, rows), target in contaminated(rng):
        rates = [percent(pvalues[:, rows]) for pvalues in both_pvalues(x)]
        yield name, *rates, target, rates[1] >= target


def real_data(rng):
    for name, x in real():
        (n, p), count = x.shape, len(x) // 10
        planted = np.stack([rng.permutation(x) for _ in range(30)])
        directions = rng.standard_normal((len(planted), 1, p))
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        planted[:, :count] += 20 * directions @ np.linalg.qr(x - x.mean(0))[1] / n**0.5
        found = [percent(pvalues[:, :count]) for pvalues in both_pvalues(planted)]
        yield f"`{name}`, {n:,} x {p}", *map(percent, both_pvalues(x)), *found


def costs(rng):
    def best(function):
        return min(seconds(function) for _ in range(4))

    for shape in [(2000, 60, 5), (500, 100, 16), (100, 400, 48), (200_000, 10)]:
        x = rng.standard_normal(shape)
        x[..., : shape[-2] // 10, 0] += 12
        robust = partial(xc.outliers, x)
        components = partial(xc.outliers, x, robust=False, n_components=2)
        yield (
            " x ".join(f"{size:,}" for size in shape),
            best(robust) / best(partial(plain_test, np, x)),
            peak_bytes(robust)[0] / x.nbytes,
            best(components) / best(partial(np.linalg.svd, x, full_matrices=False)),
        )


def print_table(headings, rows):
    """Returns the names of the rows that end in False."""
    print(table_row(*headings), table_row(*["---"] * len(headings)), sep="\n")
    missed = []
    for row in rows:
        cells = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row]
        print(table_row(*cells[: len(headings)]), flush=True)
        missed += [row[0]] * (not all(row[len(headings) :]))
    print()
    return missed


def main():
    rng = np.random.default_rng(2027)
    missed = print_table(["Good rows flagged", "Plain", "Default", "Target"], good_rows(rng))
    missed += print_table(["Outliers found", "Plain", "Default", "Target"], outliers_found(rng))
    headings = [
        "Data",
        "Flagged: plain",
        "Default",
        "Found, of a tenth moved by 20σ: plain",
        "Default",
    ]
    print_table(headings, real_data(rng))
    headings = ["Shape", "Time over the plain test by hand", "Memory over the input"]
    print_table([*headings, "`n_components=2`, plain, over one SVD"], costs(rng))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
