"""Tables against R 4.5.3 and car 3.1.5 (Fox, Weisberg and Price). from_r.R makes the figures."""

import json
from pathlib import Path

import numpy as np
import pytest

import xcanon as xc
from tests.support.inference_cases import TESTS, close, every_library, run

R = json.loads(Path(__file__).with_name("from_r.json").read_text())
FIELDS = ("statistic", "f", "df1", "df2", "pvalue")


def model_of(name, x=None):
    study = R[name]
    x = study["x"] if x is None else x
    return xc.linear_model(x, study["formula"], study["data"], within=study["within"])


def cases(table):
    return [(name, key) for name in R for key in R[name].get(table, ())]


def agree(found, expected):
    np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-8)


@pytest.mark.parametrize(("name", "type"), cases("anova"))
def test_multivariate_tables(name, type):
    model, expected = model_of(name), R[name]["anova"][type]
    for test in TESTS:
        found = model.anova(type=int(type), test=test)
        assert (found.test, found.terms) == (test, tuple(expected))
        table = np.array([row[test] for row in expected.values()])
        for field, column in zip(FIELDS[:4], table.T, strict=False):
            agree(getattr(found, field), column)
        if test != "roy":  # R's is a bound
            agree(found.pvalue, table[:, 4])

        roots = np.minimum(found.rank, [row["pillai"][2] for row in expected.values()] / found.rank)
        value = table[:, 0]
        effect = {
            "pillai": value / roots,
            "wilks": 1 - value ** (1 / roots),
            "hotelling_lawley": value / (value + roots),
            "roy": value / (1 + value),
        }
        agree(found.partial_eta_squared, effect[test])


@pytest.mark.parametrize(("name", "type"), cases("univariate"))
def test_univariate_tables(name, type):
    found, expected = model_of(name).univariate(type=int(type)), R[name]["univariate"][type]
    if R[name]["within"] is None:
        assert found.epsilon is None
        agree(found.f, [expected["f"][term] for term in found.terms])
        agree(found.pvalue, [expected["pvalue"][term] for term in found.terms])
        return
    assert found.terms == tuple(expected["table"])
    effect, df1, error, df2, f, _ = np.array(list(expected["table"].values())).T
    agree([found.f, found.df1, found.df2], [f, df1, df2])
    agree(found.partial_eta_squared, effect / (effect + error))
    rows = expected["table"].items()
    corrected = [expected["corrected"].get(term, [1, row[5]])[:2] for term, row in rows]
    agree(np.c_[found.epsilon, found.pvalue], corrected)


@pytest.mark.parametrize(("name", "factor"), cases("pairs"))
def test_pairs(name, factor):
    found, expected = model_of(name).pairwise(factor), R[name]["pairs"][factor]
    agree(np.transpose([getattr(found, field) for field in FIELDS]), expected["pillai"])
    agree(found.adjusted_pvalue, expected["holm"])


@every_library
def test_a_batch_on_every_library(xp):
    study = R["small"]
    x = np.stack([study["x"], np.multiply(study["x"], -3)])

    def tables(x):
        model = model_of("small", x)
        alone, pairs = model.univariate(type=3), model.pairwise("day")
        return alone.f, pairs.adjusted_pvalue, model.residuals, model.coefficients, model.df_resid

    found = run(xp, lambda x: model_of("small", x).anova(type=3), x)
    close(xp, found.pvalue, [[row["pillai"][4] for row in study["anova"]["3"].values()]] * 2, 1e-8)
    f, holm, *fitted = xp(tables, x)
    close(xp, f, [[row[4] for row in study["univariate"]["3"]["table"].values()]] * 2, 1e-8)
    close(xp, holm, [study["pairs"]["day"]["holm"]] * 2, 1e-8)
    for ours, on_host in zip(fitted, tables(x)[2:], strict=True):
        close(xp, ours, on_host, atol=100 * xp.eps)
