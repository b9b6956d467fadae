"""The `Factorization` of rows, ready to be applied to other rows."""

from .._backend import Array, Backend, jit
from .distances import safe_root
from .factor import factor
from .factorization import Factorization, centred, reciprocal, with_scale
from .moments import weigh
from .rank_revealing import locate, without_constants
from .relations import for_any_rows
from .shrinkage import Ridge, Shrinkage, estimated, with_variances_kept
from .tolerances import Tolerance, usable
from .wide_ridge import block_cholesky, is_wide


def factorize(
    be: Backend, x: Array, weights: Array | None, ridge: Ridge, tolerance: Tolerance
) -> Factorization:
    """The mean and the factored covariance of each ``(n, p)`` data set, with any ridge."""
    if isinstance(ridge, Shrinkage):
        shrinkage = estimated(be, x, weights, ridge, tolerance)
        ridge = shrinkage.ridge(be)
        shrunk = with_variances_kept(be, factorize(be, x, weights, ridge, tolerance), ridge)
        return shrunk._replace(shrinkage=shrinkage.share[:, 0, 0])
    if ridge is not None and is_wide(*x.shape[1:]):
        return _factorize_wide(be, x, weights, ridge, tolerance=tolerance)
    found = with_scale(be, factor(be, x, weights, ridge, tolerance=tolerance, by_variable=True))
    return for_any_rows(be, found, tolerance) if ridge is None else found


@jit
def _factorize_wide(
    be: Backend, x: Array, weights: Array | None, ridge: Array, *, tolerance: Tolerance
) -> Factorization:
    xp = be.xp
    finite = xp.all(usable(be, x), axis=(1, 2))
    x = xp.where(finite[:, None, None], x, 0.0)
    location = locate(be, x, weights)
    y = weigh(centred(be, x, location), None if weights is None else safe_root(be, weights))
    length = safe_root(be, xp.sum(y * y, axis=1, keepdims=True))
    centring, rounding = without_constants(be, location, length, tolerance)
    varies = centring.length > 0
    y = y * reciprocal(be, centring.length, varies)
    # Directions that the rows do not span get coordinates of their own, where the ridge is not
    # lost in the rounding of larger numbers.
    wide = block_cholesky(be, be.eigh(be.stop_gradient(y @ y.mT))[1].mT @ y, ridge)
    rank = xp.where(finite, xp.count_nonzero(varies[:, 0, :], axis=-1), -1)
    empty = be.full((x.shape[0], x.shape[2], 0), 0.0, x.dtype)
    return Factorization(
        *centring[:5], empty, empty.mT, rank, empty, None, empty.mT, empty, rounding, wide
    )
