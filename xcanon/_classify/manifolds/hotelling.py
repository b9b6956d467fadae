"""The law of a squared distance that is measured in an estimated covariance.

With q constraints and a covariance on df degrees of freedom, it is Hotelling's T²::

    d² (df - m + 1) / (q df)  ~  F(q, df - m + 1),   m = q

In the stacked vector of `as_manifolds`, one estimate for p variables serves every block, and
``m = min(q, p)``. With q = h p, d² is a sum of h terms that each have the law T² on p variables.
The F law gives them one denominator, which keeps the mean and errs towards a longer tail.
"""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._core.special.tails import chi2_log_tail, f_log_tail
from ..._inputs.checks import Index, in_data_set, require


class Estimate(NamedTuple):
    """How a classifier's covariance was estimated. Both are floats ``(..., 1)``."""

    df: Array  # inf where the covariance is known, and 0 where it was shrunk
    variables: Array  # the order of the estimated matrix


def estimate_of(be: Backend, df: Array | None, variables: int, batch: Index) -> Estimate | None:
    if df is None:
        return None
    df = be.xp.broadcast_to(df, batch)[..., None]
    return Estimate(df, be.xp.full_like(df, variables))


def _denominator_df(be: Backend, constraints: Array, estimate: Estimate) -> Array:
    return estimate.df - be.xp.minimum(constraints, estimate.variables) + 1


def require_law(be: Backend, dims: Array, p: int, estimate: Estimate) -> Array | None:
    """Refuse an estimate that leaves some manifold no law; under a trace, flag it ``(...)``."""
    left = _denominator_df(be, be.xp.astype(p - dims, estimate.df.dtype), estimate)
    return require(
        be,
        be.xp.any((left <= 0) & (dims >= 0), axis=-1),
        lambda at: (
            f"The covariance{in_data_set(at)} was shrunk, or has fewer degrees of freedom than "
            "a manifold has constraints, so no test of fit would hold its level. Estimate it with "
            "`ridge=0` or a positive number, from more rows than variables. To take it as known, "
            "pass its matrix as `covariance`."
        ),
    )


def log_pvalues(be: Backend, squares: Array, constraints: Array, estimate: Estimate) -> Array:
    """The log of the chance of a larger squared distance."""
    xp, known = be.xp, be.xp.isinf(estimate.df)
    left = _denominator_df(be, constraints, estimate)
    usable = ~known & (left > 0)
    df, left = xp.where(usable, estimate.df, 1.0), xp.where(usable, left, 1.0)
    tails = f_log_tail(be, squares * (left / (constraints * df)), constraints, left)
    if be.any(known) is False:
        return tails
    return xp.where(known, chi2_log_tail(be, squares, constraints), tails)
