"""How far each variable takes part in the linear relations of its data set."""

from .._backend import Array, Backend
from .factorization import Factorization
from .regression import residual
from .tolerances import ROUNDING, precision


def share_in_relations(be: Backend, factorization: Factorization) -> Array:
    """The share ``(b, p)`` of each variable that lies in the relations; 0 if that is only noise.

    Let A be the data over their noise, whose directions are kept above a singular value of 1.
    The share is the squared distance of axis j from the span of A's rows. Without variable j, the
    least of those values falls to about that distance over the length of row j of A's
    pseudo-inverse.
    """
    xp, span, placement = be.xp, factorization.span.basis, factorization.root.placement
    p, width = span.shape[1:]
    noise = be.squares(factorization.span.noise.mT * factorization.transform)
    if placement is None or p <= 2 * width:
        share = be.squares(residual(be, be.eye(p, span.dtype)[None, :, :], span, None), -2)
    else:
        # Wide data get no p x p array. A variable that is in no relation is a pivot in any order
        # of the variables, so only the pivots' shares need all their digits.
        exact = placement @ be.squares(residual(be, placement, span, None), -2)[:, :, None]
        is_pivot = xp.any(placement != 0, axis=-1)
        share = xp.where(is_pivot, exact[:, :, 0], 1 - be.squares(span))
        noise = xp.where(is_pivot, noise, noise + ROUNDING * width**0.5 * precision(be, span).eps)
    return xp.where(share <= noise, 0.0, share)
