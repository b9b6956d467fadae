"""Designs and data sets that leave nothing to test."""

from dataclasses import replace

from ..._backend import Array, Backend
from ..._core.shared import expanded
from ..._inputs.checks import either
from ..._inputs.datasets import DataSets
from .design import design_of
from .terms import Factor, Regressors, Terms


def too_small(be: Backend, counts: Array, rank: Array) -> Array:
    """Flags ``(b,)`` for a group that has rows, but too few for a covariance of this rank."""
    return be.xp.any((counts > 0) & (counts <= rank[:, None]), axis=1)


def require_effect(data: DataSets, terms: Terms) -> None:
    """Refuse terms that the batch shares, if they test nothing under the weights that it shares."""
    be, xp, rows = data.be, data.be.xp, None
    if data.x.shape[0] == 0 or (data.invalid is not None and be.any(~data.invalid) is not True):
        return
    if be.is_traced(data.weights, terms.arrays):
        return
    if data.weights is not None:
        if data.omitted is not None and not be.any(data.weights > 0):
            return  # the missing values are to blame, and give NaN
        # Rows that were omitted still count, unless the terms themselves lack their values.
        rows = either(data.weights[:, :, 0] > 0, data.omitted)
        for term in terms.given:
            if isinstance(term, Regressors) and term.missing is not None:
                rows = rows & ~term.missing
        rows = xp.astype(xp.any(rows, axis=0, keepdims=True), data.x.dtype)[:, :, None]
    data = replace(data, x=expanded(be, data.x))
    df = design_of(data, terms, rows, with_rounding=False).hypothesis_df
    if isinstance(df, int) or be.any(df > 0) is not False:
        return
    name = "groups" if isinstance(terms.tested, Factor) else "predictors"
    if terms.covariates is not None:
        beside = "`covariates`" if terms.strata is None else "`covariates` and `strata`"
        raise ValueError(
            f"`{name}` are confounded with {beside}: after those, nothing of them is left "
            "to test. Drop the covariates that determine them."
        )
    if terms.strata is not None:
        raise ValueError(
            f"`{name}` are constant within each of the `strata`, so nothing of them is left to "
            "test. Use strata in which they vary, or test the means of the strata as the rows."
        )
    raise ValueError(
        "`groups` holds a single group among the rows that count. Keep rows of at least two."
        if name == "groups"
        else "`predictors` are constant, so there is nothing to test. Give one that varies."
    )
