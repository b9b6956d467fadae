"""Least squares of one table on another from their joint moments, with no copy of either.

This is the fast path of `regression.regress`, for predictors of full rank and responses that vary.
It has no derivative.
"""

from typing import NamedTuple

from .._backend import Array, Backend, RowMap, Tree, jit, replayed
from .cholesky_qr import FactorInput, cholesky_qr, noise_bound
from .factor import factor
from .factorization import Factorization
from .location import Location, apply, centred
from .moments import GroupMoments, moments, sums_and_products
from .shared import Shared, expanded, recompute_rows
from .sums import present_rows, sum_products, weigh
from .tolerances import Tolerance, limits

_CLOSE = 1 / 16
"""Where a smaller share of a sum of squares is left, a difference would lose too many digits."""


class Regression(NamedTuple):
    """Of the centred responses on the orthonormal basis of the predictors."""

    predictors: Factorization
    responses: Location
    coefficients: Array  # (b, p, q)
    squares: Array  # (b, 1, q), of the residuals


def joint_moments(be: Backend, x: Array, y: Array, weights: Array | None) -> GroupMoments | None:
    """Those of the columns of x and then y; None where the fast path does not serve or pay."""
    (b, n, p), q = x.shape, y.shape[2]
    if be.is_differentiated(x, y, weights) or b == 0 or n <= p or q > 4 * p + 16:
        return None
    return moments(be, x, weights, beside=y)


def swapped(be: Backend, known: GroupMoments, p: int) -> GroupMoments:
    """The joint moments with the first p columns last."""
    shift, mean = (be.xp.roll(row, -p, axis=-1) for row in (known.shift, known.mean))
    return GroupMoments(known.count, shift, mean, be.xp.roll(known.gram, (-p, -p), axis=(1, 2)))


def regress_by_moments(
    be: Backend,
    x: Array,
    y: Array,
    weights: Array | None,
    known: GroupMoments,
    tolerances: tuple[Tolerance, Tolerance],
) -> Regression | None:
    """None if any data set needs the general route, as one that is not finite does."""
    found, flags = _from_gram(be, x, y, weights, known, tolerances=tolerances)
    unsound, inaccurate, close = be.to_numpy(flags)
    if unsound:
        return None
    if inaccurate:
        x, y = expanded(be, (x, y))
        own = known.of_columns(slice(x.shape[2]))
        qr = factor(be, x, weights, tolerance=tolerances[0], known=own)
        if qr.scale is not None:  # it took the fallback
            return None
        found = _on_basis(be, known, qr, found.responses)
    if not (close or inaccurate):
        return found
    arrays = x, y, weights, known, found
    if not isinstance(x, Shared):
        return Regression(*found[:2], *_refined(be, *arrays))
    flags = be.xp.any(found.squares < _CLOSE * found.responses.length**2, axis=(1, 2))
    return Regression(*found[:2], *recompute_rows(be, flags, found[2:], _refined, arrays))


@jit
def _from_gram(
    be: Backend, x: Array, y: Array, weights: Array | None, known: GroupMoments, *, tolerances: Tree
) -> tuple[Regression, Array]:
    """With three flags, each for the whole batch."""
    xp, p, bound = be.xp, x.shape[2], limits(be, y, tolerances[1])
    sample = FactorInput(x, weights, None, known.of_columns(slice(p)))
    qr, inaccurate, singular = cholesky_qr(be, sample, tolerance=tolerances[0], centre=True)
    count, shift, mean, gram = known.of_columns(slice(p, None))
    total = be.diagonal(gram)[:, None, :]
    responses = Location(shift, None, mean, count, xp.sqrt(total))
    found = _on_basis(be, known, qr, responses)

    noise = noise_bound(be, responses, bound._replace(rtol=0.0), None)
    # A sum of squares must not be mere rounding, nor have cancelled, underflowed or overflowed.
    sound = (noise < responses.length) & (count * mean * mean < total) & (total > bound.floor)
    sound = sound & (total < 1 / bound.floor)
    flags = xp.any(singular) | ~xp.all(sound), xp.any(inaccurate)
    return found, xp.stack([*flags, xp.any(found.squares < _CLOSE * total)])


@replayed
def _on_basis(
    be: Backend, known: GroupMoments, qr: Factorization, responses: Location
) -> Regression:
    p = qr.transform.shape[1]
    coefficients = be.product(qr.transform.mT, known.gram[:, :p, p:])
    squares = be.diagonal(known.gram)[:, p:] - be.squares(coefficients, -2)
    return Regression(qr, responses, coefficients, squares[:, None, :])


@jit
def _refined(
    be: Backend, x: Array, y: Array, weights: Array | None, known: GroupMoments, found: Regression
) -> Tree:
    """Better coefficients and squares: form the residuals in one more pass, and regress them."""
    xp, (b, p, q), transform = be.xp, found.coefficients.shape, found.predictors.transform
    if be.has_kernels_for(y) and not (be.has_kernels_for(known.gram) or be.on_host(x)):
        # Side by side they are too wide for a GPU's kernels, so each table is taken alone.
        z = present_rows(be, apply(be, x, found.predictors.location, transform), weights)
        left = centred(be, y, found.responses) - be.product(z, found.coefficients)
        left = present_rows(be, left, weights)
        step = sum_products(be, lambda z, r, w: [(z, weigh(r, w))], z, left, weights)[0]
        whole = be.squares(weigh(left, None if weights is None else xp.sqrt(weights)), -2)
    else:
        of_x = xp.concat([transform, -be.product(transform, found.coefficients)], axis=2)
        of_y = xp.broadcast_to(be.eye(p + q, x.dtype)[p:, :], (b, q, p + q))
        to_both = RowMap(known.shift, None, known.mean, xp.concat([of_x, of_y], axis=1))
        gram = sums_and_products(be, x, weights, to_both, beside=y, only="gram")[1]
        step, whole = gram[:, :p, p:], be.diagonal(gram)[:, p:]
    squares = (whole - be.squares(step, -2))[:, None, :]
    squares = xp.where(squares > 0, squares, 0.0)
    return found.coefficients + step, squares
