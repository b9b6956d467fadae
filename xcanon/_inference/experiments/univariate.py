"""F tests of each response alone, and the repeated-measures table."""

import math
from typing import Any

import numpy as np

from ..._backend import Array, Backend, Tree, backend_of, jit, static, tree_map
from ..._core.regression import column_squares, products
from ..._core.special.tails import f_log_tail
from ..._core.sums import reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision
from ..._inputs.checks import mark
from ..._inputs.datasets import DataSets
from ..._inputs.to_table import Tabular, fields_of
from ..arguments import warn_saturated
from ..hypothesis.design import design_of
from ..hypothesis.terms import read_terms
from ..linear.summary import explained_share, format_table
from .coding import CodedDesign
from .hypotheses import Hypothesis
from .least_squares import centre, fit_design
from .shared_fit import in_design_basis, ratios, traces


class UnivariateTest(Tabular):
    """The outcome of `LinearModel.univariate`. It prints as a table.

    Each array has the shape of the batch, and then ``(terms, p)``; with `within`, ``(terms,)``.

    Attributes
    ----------
    terms : tuple of str
    f, df1, df2 : array
        The F statistic, and its degrees of freedom before any correction.
    pvalue, log_pvalue : array
        From the F law. With `within`, both its degrees of freedom are multiplied by `epsilon`.
    epsilon : array or None
        With `within`, Greenhouse and Geisser's estimate. It is 1 for a term with one contrast.
    """

    f: Array
    df1: Array
    df2: Array
    pvalue: Array
    log_pvalue: Array
    epsilon: Array | None
    terms: tuple[str, ...] = static()
    _responses: range | tuple[str, ...] | None = static(repr=False)

    @property
    def partial_eta_squared(self) -> Array:
        """The effect size: the term's sum of squares, over that and the error's together."""
        return explained_share(backend_of(self.f), self.f, self.df1, self.df2)

    def _columns(self) -> dict[str, Array]:
        return fields_of(self) | {"partial_eta_squared": self.partial_eta_squared}

    def _axes(self) -> dict[str, Any]:
        responses = {} if self._responses is None else {"response": self._responses}
        return {"term": self.terms, **responses}

    def __repr__(self) -> str:
        return format_table(self) or super().__repr__()


def univariate_by_bases(
    design: CodedDesign, hypotheses: list[Hypothesis], data: DataSets
) -> UnivariateTest:
    """The F test of each hypothesis, for each response or summed over its orthonormal contrasts."""
    be, xp, dtype, fit = data.be, data.be.xp, data.x.dtype, fit_design(data, design)
    repeated = hypotheses[0].contrasts is not None
    largest = xp.max(
        xp.abs(be.stop_gradient(data.x)), axis=(1, 2) if repeated else 1, keepdims=True
    )
    x = data.x * reciprocal(be, largest, largest > precision(be, largest).tiny)  # for the squares
    centred = centre(data, x)[1]
    residuals = fit.project(data, centred)[1]
    noise = _rounding(be, x, centred, data.weights, tolerance=data.tolerance)
    error_df = data.count[:, 0, :] - xp.astype(fit.rank, dtype)[:, None]
    saturated = error_df[:, 0] <= 0
    warn_saturated(be, saturated if data.invalid is None else saturated & ~data.invalid)

    found = []
    for _, (_, tables_for, intercept), contrasts in hypotheses:
        covariates, predictors, _ = tables_for(data)
        tables = {"covariates": covariates, "predictors": predictors}
        terms = read_terms(data, tables, design.rtol, intercept=intercept)
        model = design_of(data, terms, data.weights, with_rounding=False)
        basis, df = model.design.basis[:, :, terms.nuisance :], model.hypothesis_df
        df = xp.reshape(xp.astype(be.asarray(df), dtype), (-1, 1))
        rotation = None if contrasts is None else be.asarray(np.linalg.qr(contrasts)[0], dtype)
        arrays = (centred if intercept else x, residuals, noise, basis, rotation, data.weights)
        found.append(_ratio_of_term(be, *arrays, df, error_df))
    return _table(data, hypotheses, *tree_map(lambda *own: xp.stack(own, axis=1), *found))


def univariate_by_moments(
    design: CodedDesign, hypotheses: list[Hypothesis], data: DataSets
) -> tuple[UnivariateTest, Array]:
    """The same by the fast path, with its flags."""
    xp, questions = data.be.xp, [one.question for one in hypotheses]
    df = np.array([[len(directions), data.x.shape[1] - design.rank] for directions, _ in questions])
    if hypotheses[0].contrasts is None:
        found, flags = in_design_basis(ratios, data, design, questions)
    else:
        rotated = [(*one, np.linalg.inv(np.linalg.qr(one[1])[1])) for one in questions]
        found, flags = in_design_basis(traces, data, design, rotated)
        df = df * [[len(rotation)] for *_, rotation in rotated]
    ratio, epsilon = tree_map(lambda *own: xp.stack(own, axis=1), *found)
    df1, df2 = df.T[:, :, None].astype(f"f{xp.finfo(ratio.dtype).bits // 8}")
    return _table(data, hypotheses, ratio, epsilon, df1, df2), flags


def _table(data: DataSets, hypotheses: list[Hypothesis], *arrays: Array | None) -> UnivariateTest:
    """The record, from the arguments of `_f_tests`."""
    fields, terms = _f_tests(data.be, *arrays), tuple(one.name for one in hypotheses)
    names = range(data.x.shape[-1]) if data.columns is None else tuple(map(str, data.columns))
    if repeated := hypotheses[0].contrasts is not None:
        fields = tuple(field[:, :, 0] for field in fields)
    arguments: Any = *data.finish(fields), terms, None if repeated else names
    return UnivariateTest(*arguments)


@jit
def _f_tests(
    be: Backend,
    ratio: Array,
    epsilon: Array | None,
    df1: Array,
    df2: Array,
    no_error: Array | None = None,
    untested: Array | None = None,
) -> Tree:
    """The fields ``(b, terms, p or 1)``, from the sums of squares of the terms over the error's."""
    xp, f = be.xp, ratio * be.asarray(df2 / df1)
    law = (df1, df2) if epsilon is None else (be.asarray(df) * epsilon for df in (df1, df2))
    log_p = mark(be, f_log_tail(be, f, *law), no_error, -math.inf)
    df1, df2 = (xp.broadcast_to(be.asarray(df), f.shape) * 1 for df in (df1, df2))
    fields = mark(be, f, no_error, math.inf), df1, df2, xp.exp(log_p), log_p, epsilon
    return mark(be, fields, untested)


@jit
def _rounding(
    be: Backend, x: Array, centred: Array, weights: Array | None, *, tolerance: Tolerance
) -> Array:
    """The sum of squares ``(b, p)`` of each column under which an effect or an error is 0."""
    least = ROUNDING * precision(be, x).eps
    levels = be.asarray([max(level, least) for level in tolerance.stored], x.dtype)
    stored, varying = (column_squares(be, rows, weights)[:, 0, :] for rows in (x, centred))
    return be.stop_gradient(levels**2 * stored + tolerance.rtol**2 * varying)


@jit
def _ratio_of_term(
    be: Backend,
    x: Array,
    residuals: Array,
    noise: Array,
    basis: Array,
    rotation: Array | None,
    weights: Array | None,
    df1: Array,
    df2: Array,
) -> Tree:
    """What `_f_tests` takes: ``(b, p)``, or ``(b, 1)`` summed over the contrasts `rotation`."""
    xp, epsilon = be.xp, None
    if rotation is not None:
        x, residuals = x @ rotation, residuals @ rotation
    cross = products(be, xp.broadcast_to(basis, (*x.shape[:2], basis.shape[2])), x, weights)
    effect, error = be.squares(cross, axis=-2), column_squares(be, residuals, weights)[:, 0, :]
    k = 1 if rotation is None else rotation.shape[1]
    if rotation is not None:
        effect, error, noise = (xp.sum(a, axis=1, keepdims=True) for a in (effect, error, noise))
    varies, tested = error > noise, (df1 > 0) & (df2 > 0)
    error = xp.where(varies, error, 1.0)
    if rotation is not None:  # tr(E)² / (k tr(E²))
        shares = products(be, residuals, residuals, weights) / error[:, :, None]
        epsilon = 1 / xp.where(varies, k * xp.sum(shares * shares, axis=(1, 2))[:, None], 1.0)

    df1, df2 = (xp.where(tested, k * df, xp.ones_like(error)) for df in (df1, df2))
    untested = ~(tested & (varies | (effect > noise)))
    return xp.where(varies, effect / error, 1.0), epsilon, df1, df2, ~varies, untested
