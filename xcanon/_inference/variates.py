"""The canonical variates of two tables ``(b, n, ·)``.

`_by_bases` is the formula: the principal axes of the products of the two orthonormal bases. The
fast path takes those products from one Gram matrix, and flags the data sets that it cannot serve.
"""

import math
from functools import partial
from typing import Any, NamedTuple

from .._backend import Array, Backend, Tree, jit, tree_map
from .._core.cholesky_qr import FactorInput, cholesky_qr
from .._core.diagonal import Diagonal, keeps_every_direction
from .._core.factor import factor, orthonormal
from .._core.factorization import Factorization, scalings
from .._core.factorize import standardised_wide
from .._core.fast_path import with_fallback
from .._core.location import apply, column_rounding
from .._core.moments import moments
from .._core.regression import at_most_one, products
from .._core.relations import factor_for_any_rows
from .._core.shared import (
    Shared,
    crossed_products,
    flat,
    for_pairs,
    for_tables,
    recompute_rows,
    unflat,
)
from .._core.shrinkage import with_variances_kept
from .._core.sums import present_rows, reciprocal, weigh
from .._core.tolerances import ROUNDING, Tolerance, precision
from .._core.triangular import Triangular, amplification
from .._core.wide_ridge import block_cholesky, is_wide
from .angles import Axes, leading_sign, principal_axes, project_narrower, roots, weighted

_STRONG = 0.995
"""Beyond this correlation, ``1 - θ`` loses too many digits by subtraction."""


class Tables(NamedTuple):
    x: Array
    y: Array
    weights: Array | None
    diagonal: Diagonal | None
    share: Array | None  # (b, 1, 1), if the diagonal's ridge stands for shrinkage


class Variates(NamedTuple):
    correlations: Array  # (b, m)
    x_weights: Array  # (b, p, m)
    y_weights: Array  # (b, q, m)
    odds: Array  # (b, m): ``θ / (1 - θ)``, with no derivative; None with a diagonal
    ranks: tuple[Array, Array]  # (b,)


def variates(be: Backend, tables: Tables, **options: Any) -> tuple[Variates, bool]:
    """The leading `pairs`, and whether both tables surely have full rank and no perfect pair.

    `tolerances` holds one for each table.
    """
    x, y = tables[:2]
    if isinstance(x, Shared):
        # Where each table meets several others, its basis costs little, and needs no fallback.
        several = all(math.prod(own.tables[0].shape[:-2]) < x.shape[0] for own in (x, y))
        if several or be.is_differentiated(tuple(tables)):
            found = _by_bases(be, *tables, **options)
            short = (found.ranks[0] < x.shape[2]) | (found.ranks[1] < y.shape[2])
            perfect = found.odds is not None and be.xp.isinf(found.odds[:, 0])
            return found, x.shape[2] + y.shape[2] < x.shape[1] and be.any(short | perfect) is False
    if x.shape[2] + y.shape[2] >= x.shape[1]:
        return _by_bases(be, *tables, **options), False
    diagonal = tree_map(lambda term: term[(*[None] * (3 - term.ndim), ...)], tables.diagonal)
    arrays = tuple(tables._replace(diagonal=diagonal))
    return with_fallback(be, _by_moments, _by_bases, arrays, **options)


def _basis(be: Backend, x: Array, qr: Factorization, weights: Array | None) -> Tree:
    """The orthonormal basis, and the factor with a transform of 0 for invalid data."""
    invalid = (qr.rank < 0)[:, None, None]
    qr = qr.with_root(transform=be.xp.where(invalid, 0.0, qr.transform))
    absent = invalid if weights is None else invalid | (weights == 0)
    return be.overwrite(apply(be, x, qr, qr.transform), absent, 0.0), qr


def _live(be: Backend, factors: Tree, pairs: int) -> Tree:
    """The flags that `principal_axes` takes."""
    live = [be.xp.any(qr.transform != 0, axis=1) for qr in factors]
    most = be.xp.minimum(*(be.xp.count_nonzero(flags, axis=-1) for flags in live))
    return *live, be.arange(pairs) < most[:, None]


def _by_bases(be: Backend, *arrays: Tree, tolerances: Tree, pairs: int) -> Variates:
    """For any data. Differentiable."""
    x, y, weights, diagonal, share = tables = Tables(*arrays)
    factors = tuple(_factor(be, *own, tables) for own in zip((x, y), tolerances, strict=True))
    tested = diagonal is None
    known = keeps_every_direction(be, x, diagonal, tolerances[0])
    full = known and not is_wide(x.shape[1], max(x.shape[2], y.shape[2]), diagonal)
    options: Tree = {"pairs": pairs, "tested": tested, "full": full}
    of_bases = _of_shared_bases if isinstance(x, Shared) else _of_bases
    axes, factors, odds = of_bases(be, (x, y), weights, factors, **options)
    if not tested:
        cosines, axes = axes.cosines, _within_ranks(be, axes, factors, tables, tolerances)
        if known:
            # Only the weights wait for the ranks, so a loss of the correlations never finds them.
            axes = axes._replace(cosines=_above_rounding(be, cosines, factors))
    cosines, left, right = _in_variables(be, axes, factors, share)
    return Variates(at_most_one(be, cosines), left, right, odds, (factors[0].rank, factors[1].rank))


@jit
def _by_moments(be: Backend, *arrays: Tree, tolerances: Tree, pairs: int) -> tuple[Variates, Array]:
    """For two tables that each need only one pass of Cholesky QR, and flags for the others."""
    x, y, weights, diagonal, share = arrays
    both, p = moments(be, x, weights, beside=y), x.shape[2]

    def of_table(rows: Array, columns: slice, tolerance: Tolerance) -> Tree:
        sample = FactorInput(rows, weights, diagonal, both.of_columns(columns))
        qr, needs_second, needs_fallback = cholesky_qr(be, sample, tolerance=tolerance, centre=True)
        qr = qr if share is None else with_variances_kept(be, qr, diagonal.ridge)
        return qr, needs_second | needs_fallback

    first, bad_x = of_table(x, slice(p), tolerances[0])
    second, bad_y = of_table(y, slice(p, None), tolerances[1])
    factors, flags = (first, second), bad_x | bad_y
    cross = be.product(first.transform.mT, be.product(both.gram[:, :p, p:], second.transform))
    axes = principal_axes(be, be.xp.where(flags[:, None, None], 0.0, cross), pairs)
    cosines, odds = axes.cosines, None
    flags = flags | (cosines[:, 0] > _STRONG)
    if diagonal is None:
        odds = cosines**2 / (1 - cosines**2)
    else:
        flags = flags | (cosines[:, -1] <= _noise(be, cosines, factors, tolerances=tolerances))
    cosines, left, right = _in_variables(be, axes, factors, share)
    return Variates(cosines, left, right, odds, (first.rank, second.rank)), flags


def _factor(be: Backend, x: Array, tolerance: Tolerance, tables: Tables) -> Factorization:
    _, _, weights, diagonal, share = tables
    if isinstance(x, Shared):
        x, weights = flat(be, x.tables[0]), for_tables(be, weights, x.tables[0].shape[:-2])
    if diagonal is None:
        return factor_for_any_rows(be, x, weights, tolerance)
    if is_wide(x.shape[1], x.shape[2], diagonal):
        qr = _factor_wide(be, present_rows(be, x, weights), weights, diagonal, tolerance=tolerance)
    else:
        qr = factor(be, x, weights, diagonal, tolerance=tolerance)
    return qr if share is None else with_variances_kept(be, qr, diagonal.ridge)


@jit
def _factor_wide(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal, *, tolerance: Tolerance
) -> Factorization:
    """With a ridge the best weights are combinations of the rows, so n directions hold them."""
    centring, y, ridge, _, rank = standardised_wide(be, x, weights, diagonal, tolerance=tolerance)
    span = orthonormal(be, y.mT, Tolerance(tolerance.rtol))[0]
    length, m = centring.length, span.shape[-1]
    root = block_cholesky(be, y @ span, ridge, None, in_turn=True)  # of one block
    upper, inverse = root.upper[:, 0, :m, :m], root.inverse[:, 0, :m, :m]
    transform = (span @ inverse) * reciprocal(be, length, length > 0).mT
    return Factorization(centring, Triangular(transform, upper @ span.mT * length), rank)


@jit
def _of_bases(
    be: Backend,
    tables: Tree,
    weights: Array | None,
    factors: Tree,
    *,
    pairs: int,
    tested: bool,
    full: bool,
) -> Tree:
    """The axes; the factors, with a transform of 0 for invalid data; and if `tested`, the odds."""
    bases, cleared = zip(*map(partial(_basis, be), tables, factors, [weights] * 2), strict=True)
    cross = products(be, bases[0], bases[1], weights)
    axes = principal_axes(be, cross, pairs, None if full else _live(be, cleared, pairs))
    if not tested:
        return axes, cleared, None
    return axes, cleared, _odds(be, *be.stop_gradient((*bases, weights)))


def _of_shared_bases(
    be: Backend, tables: Tree, weights: Array | None, factors: Tree, *, pairs: int, **known: bool
) -> Tree:
    """The same from the factors of `Shared` tables. The odds of a weak pair need no rows."""
    outline, weights = tables[0].outline, None if weights is None else weights[:1, ...]
    full = all(be.any(qr.rank < qr.transform.shape[1]) is False for qr in factors)
    (x, first), (y, second) = (
        unflat(be, _basis(be, flat(be, own.tables[0]), qr, weights), own.tables[0])
        for own, qr in zip(tables, factors, strict=True)
    )
    cross, *factors = for_pairs(
        be, (crossed_products(be, weigh(x, weights), y), first, second), outline.shape
    )
    axes = principal_axes(
        be, cross, pairs, None if full and known["tested"] else _live(be, factors, pairs)
    )
    if not known["tested"]:
        return axes, tuple(factors), None
    cosines, rows = be.stop_gradient(
        (axes.cosines, (Shared((x,), outline), Shared((y,), outline), weights))
    )
    odds = cosines**2 / (1 - cosines**2)
    return axes, tuple(factors), recompute_rows(be, cosines[:, 0] > _STRONG, odds, _odds, rows)


def _odds(be: Backend, x: Array, y: Array, weights: Array | None) -> Array:
    return roots(be, project_narrower(be, *weighted(be, weights, x, y)))


@jit
def _noise(be: Backend, cosines: Array, factors: Tree, *, tolerances: Tree) -> Array:
    """With a ridge, the largest cosine ``(b,)`` that a direction which the data lack could get."""
    lengths = []
    for qr, tolerance in zip(factors, tolerances, strict=True):
        noise = tolerance.rtol * qr.length + column_rounding(be, qr, tolerance.coarsest())
        lengths.append(be.xp.sqrt(amplification(be, noise, qr.transform)))
    return (lengths[0] + lengths[1]) * (1 + cosines[:, 0])


@jit
def _above_rounding(be: Backend, cosines: Array, factors: Tree) -> Array:
    """0 for a cosine that is within the rounding of the bases, and so within the promised error."""
    xp, fixed = be.xp, be.stop_gradient(factors)
    growth = [xp.max(be.squares(qr.length.mT * qr.transform), axis=1) for qr in fixed]
    rounding = ROUNDING * precision(be, cosines).eps * (xp.sqrt(growth[0]) + xp.sqrt(growth[1]))
    return xp.where(cosines <= rounding[:, None], 0.0, cosines)


def _within_ranks(be: Backend, axes: Axes, factors: Tree, tables: Tables, tolerances: Tree) -> Axes:
    """Drop the pairs that are only rounding. A ridge hides the ranks, so find them if needed."""
    xp, (b, m) = be.xp, axes.cosines.shape
    cosines, exists = be.stop_gradient(axes.cosines), xp.any(axes.left != 0, axis=1)
    noise = _noise(be, cosines, be.stop_gradient(factors), tolerances=tolerances)
    needs_fallback = xp.any(exists & (cosines <= noise[:, None]), axis=1)
    if be.any(needs_fallback) is False:
        return axes
    arrays = be.stop_gradient(tables[:3])
    most = recompute_rows(
        be, needs_fallback, be.full((b,), m), _smaller_rank, arrays, tolerances=tolerances
    )
    kept = (be.arange(m) < most[:, None])[:, None, :]
    left, right = (xp.where(kept, one, 0.0) for one in (axes.left, axes.right))
    return Axes(left, xp.where(kept[:, 0, :], axes.cosines, 0.0), right)


def _smaller_rank(
    be: Backend, x: Array, y: Array, weights: Array | None, *, tolerances: Tree
) -> Array:
    first, second = tolerances
    return be.xp.minimum(
        factor(be, x, weights, tolerance=first).rank, factor(be, y, weights, tolerance=second).rank
    )


@jit
def _in_variables(be: Backend, axes: Axes, factors: Tree, share: Array | None) -> Tree:
    """The correlations, and the weights of each set."""
    x, y = factors
    structure = be.product(axes.left.mT, x.loadings) * reciprocal(be, x.length, x.length > 0)
    scale = leading_sign(be, structure) * be.xp.sqrt(x.df(be))
    cosines = axes.cosines if share is None else axes.cosines * (1 - share[:, 0, :])
    left, right = be.product(scalings(x), axes.left), be.product(scalings(y), axes.right)
    return cosines, left * scale, right * scale
