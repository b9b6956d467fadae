"""Scoring rows against a fitted model composes with PyTorch's transformations and compilers."""

import numpy as np
import pytest
import torch

import xcanon as xc
from tests.support import scoring
from tests.support.compare import assert_close
from tests.support.geometry import normal

pytestmark = [
    pytest.mark.only("torch-float64"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning"),
]


def exported(function, like):
    class Module(torch.nn.Module):
        def forward(self, rows):
            return function(rows)

    any_rows = ({0: torch.export.Dim("n")},)
    return torch.export.export(Module(), (like,), dynamic_shapes=any_rows)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


TRANSFORMATIONS = {
    "vmap": lambda function, like: torch.vmap(function),
    "export": lambda function, like: exported(function, like[:3]).module(),
    "compile": lambda function, like: compiled(function),
}


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    assert_close(*(each.double().numpy(force=True) for each in (found, expected)), atol=1e-9)


def summed(scores):
    return sum(score.sin().sum() for score in scores.values())


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_every_score_and_its_gradient_are_the_eager_ones(xp, name):
    models, rows = scoring.models(xp.array), xp.array(normal(5, scoring.P, seed=7))
    transformed = TRANSFORMATIONS[name](lambda rows: scoring.scores(models, rows), rows)
    rows.requires_grad_()
    found, expected = transformed(rows), scoring.scores(models, rows)
    for key in expected:
        assert_same(found[key], expected[key])
    if name == "export":  # it keeps no rule for the derivative of a p-value
        for key in ("p-values", "outliers"):
            del found[key], expected[key]
    assert_same(*(torch.autograd.grad(summed(each), rows)[0] for each in (found, expected)))


def test_second_derivatives_by_torch_func(xp):
    models, rows = scoring.models(xp.array), xp.array(normal(1, scoring.P, seed=7))

    def loss(rows):
        return summed(scoring.smooth_scores(models, rows))

    assert_same(torch.func.hessian(loss)(rows), torch.autograd.functional.hessian(loss, rows))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_bad_row_gets_nan_and_so_does_its_gradient(xp, name):
    model, rows = xc.fit(normal(30, 3)), xp.array(normal(5, 3, seed=1))  # a model from NumPy
    expected = model.log_prob(rows)
    rows[1, 2] = np.inf
    found = TRANSFORMATIONS[name](model.log_prob, rows)(rows.requires_grad_())
    (gradient,) = torch.autograd.grad(found.sum(), rows)
    bad = [False, True, False, False, False]
    assert found.isnan().tolist() == gradient.isnan().any(dim=1).tolist() == bad
    assert_same(found[2:], expected[2:])


def test_a_compiled_function_takes_each_model_as_it_comes(xp):
    rows, score = xp.array(normal(5, 3)), compiled(lambda model, rows: model.whiten(rows))
    score(xc.fit(xp.array(normal(30, 3))), rows)
    model = xc.fit(xp.array(normal(20, 3, seed=1)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(score(model, rows), model.whiten(rows))


def test_an_exported_program_is_saved(xp, tmp_path):
    models, rows = scoring.models(xp.array), xp.array(normal(5, scoring.P, seed=7))

    def score(rows):
        return models["populations"].predict_proba(rows), models["manifolds"].decide(rows).pvalues

    torch.export.save(exported(score, rows[:3]), tmp_path / "score.pt2")
    found = torch.export.load(tmp_path / "score.pt2").module()(rows)
    for each, expected in zip(found, score(rows), strict=True):
        assert_same(each, expected)


def test_a_fit_says_why_it_is_not_exported(xp):
    with pytest.raises(TypeError, match=r"torch\.export.*fitted outside"):
        exported(xc.whiten, xp.array(normal(9, 3)))


@pytest.mark.parametrize("options", [{"ridge": 0.1}, {"reg_covar": 1e-11}], ids=str)
def test_a_wide_fit_scores_under_vmap(xp, options):
    model, rows = xc.fit(xp.array(normal(5, 1030)), **options), xp.array(normal(3, 1030, seed=1))
    found, expected = torch.vmap(model.squared_mahalanobis)(rows), model.squared_mahalanobis(rows)
    assert_same(found / expected, torch.ones_like(expected))
