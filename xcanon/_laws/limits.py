"""The distance beyond which a row is an outlier."""

from numbers import Real

import numpy as np

from .._backend import backend_of
from .._geometry.whitener import Whitener
from .distances import Law, centered_leverage, new_centered_leverage


def leverage_law(whitener: Whitener, *, new: bool) -> Law:
    """The law of the leverage of one data set's fitted rows, or of `new` ones."""
    be = backend_of(whitener.rank)
    count, rank = float(be.to_numpy(whitener.count)), int(be.to_numpy(whitener.rank))
    # At rank n - 1, only independent variables leave no chance relation for new rows to break.
    enough = count > rank + 1 or (new and rank == whitener.mean.shape[-1] and count > rank)
    if not (rank > 0 and enough):
        raise ValueError(
            f"The data have {count:g} rows of rank {rank}, so their distances have no law to set a "
            "limit by. That takes a variable that is not constant, and 2 more rows than the rank."
        )
    return (new_centered_leverage if new else centered_leverage)(count, rank)


def squared_limit(law: Law, alpha: float) -> float:
    """The squared Mahalanobis distance that a row of normal data exceeds with chance `alpha`."""
    check_alpha(alpha)
    return float((law.n - 1) * law.isf(np.float64(alpha)))


def check_alpha(alpha: float) -> None:
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ValueError(f"`alpha` must be a probability between 0 and 1; got {alpha!r}.")
