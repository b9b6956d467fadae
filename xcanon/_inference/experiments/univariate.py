"""F tests of each response alone, and the repeated-measures table."""

import math
from typing import Any

import numpy as np

from ..._backend import Array, Backend, Record, Tree, backend_of, jit, static
from ..._core.regression import column_squares, products
from ..._core.special.tails import f_log_tail
from ..._core.sums import reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision
from ..._inputs.datasets import DataSets
from ..._inputs.to_table import Library, fields_of, to_table
from ..arguments import warn_saturated
from ..hypothesis.design import design_of
from ..hypothesis.terms import read_terms
from ..linear.summary import explained_share, format_table
from .coding import CodedDesign
from .hypotheses import Hypothesis
from .least_squares import centre, fit_design
from .shared_fit import in_design_basis, ratios, traces


class UnivariateTest(Record):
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

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each data set, term and response.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> model = xc.linear_model([[1], [2], [6], [8]], "g", {"g": list("aabb")})
        >>> model.univariate().to_table()["f"].round(1).tolist()
        [24.2]
        """
        return to_table(library, self._columns(), **self._axes())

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
    residuals = fit.solve(data, centred)[1]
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
        found.append(_f_test(be, *arrays, df, error_df))
    return _table(data, hypotheses, found)


def univariate_by_moments(
    design: CodedDesign, hypotheses: list[Hypothesis], data: DataSets
) -> tuple[UnivariateTest, Array]:
    """The same by the fast path, with its flags."""
    be, questions = data.be, [(one.comparison.directions, one.contrasts) for one in hypotheses]
    error_df, found = data.x.shape[1] - design.rank, []
    if hypotheses[0].contrasts is None:
        shares, flags = in_design_basis(ratios, data, design, questions)
        for (directions, _), ratio in zip(questions, shares, strict=True):
            found.append(_of_ratio(be, ratio, None, df1=len(directions), df2=error_df))
    else:
        rotated = [(*one, _to_orthonormal(one[1])) for one in questions]
        shares, flags = in_design_basis(traces, data, design, rotated)
        for (directions, _, rotation), (ratio, dimensions) in zip(rotated, shares, strict=True):
            k = len(rotation)
            found.append(
                _of_ratio(be, ratio, dimensions / k, df1=k * len(directions), df2=k * error_df)
            )
    return _table(data, hypotheses, found), flags


@jit
def _of_ratio(be: Backend, ratio: Array, epsilon: Array | None, *, df1: int, df2: int) -> Tree:
    """The fields of one term, from its sum of squares over that of the error."""
    f, df = ratio * (df2 / df1), np.array([[df1], [df2]], f"f{be.xp.finfo(ratio.dtype).bits // 8}")
    law = df if epsilon is None else (df1 * epsilon, df2 * epsilon)
    log_p = be.xp.reshape(f_log_tail(be, be.xp.reshape(f, (-1,)), *law), f.shape)
    for_each = (be.xp.broadcast_to(be.asarray(one), f.shape) for one in df)
    return f, *for_each, be.xp.exp(log_p), log_p, epsilon


def _to_orthonormal(contrasts: Array) -> Array:
    return np.linalg.inv(np.linalg.qr(contrasts)[1])


def _table(data: DataSets, hypotheses: list[Hypothesis], found: list[Tree]) -> UnivariateTest:
    xp, repeated = data.be.xp, hypotheses[0].contrasts is not None
    fields = [None if own[0] is None else xp.stack(own, axis=1) for own in zip(*found, strict=True)]
    names = range(data.x.shape[-1]) if data.columns is None else tuple(map(str, data.columns))
    f, df1, df2, pvalue, log_pvalue, epsilon = data.finish(tuple(fields))
    terms_tested, responses = tuple(one.name for one in hypotheses), None if repeated else names
    return UnivariateTest(f, df1, df2, pvalue, log_pvalue, epsilon, terms_tested, responses)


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
def _f_test(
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
    """The fields of one term: ``(b, p)``, or ``(b,)`` with orthonormal contrasts as `rotation`."""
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
    f = xp.where(varies, (effect / df1) / (error / df2), 1.0)
    scale = 1.0 if epsilon is None else epsilon
    log_p = xp.where(varies, f_log_tail(be, f, scale * df1, scale * df2), -math.inf)
    fields = [xp.where(varies, f, math.inf), df1, df2, xp.exp(log_p), log_p]
    tested = tested & (varies | (effect > noise))
    if epsilon is None:
        return (*(xp.where(tested, field, math.nan) for field in fields), None)
    return tuple(xp.where(tested, field, math.nan)[:, 0] for field in [*fields, epsilon])
