"""The inliers of each data set. A row leaves the fit only if a gap separates it from the rest.

`columns` looks for gaps in each column. The other rows are whitened, with equal ones counted once.
`splits` sets clusters aside, and `growth` goes from the nearest half of the rest to the first gap.
"""

import math
from typing import NamedTuple

from .._backend import HOST, Array, Backend, RowMap, Tree, jit, tree_map
from .._core.factor import factor
from .._core.factorization import Factorization
from .._core.location import mapped_rows, row_map, squared_lengths
from .._core.tolerances import Tolerance, precision
from .columns import far_rows
from .growth import Ellipsoid, Sample, first_gap, fit_subset, shrink_and_grow
from .splits import set_aside


class Choice(NamedTuple):
    inliers: Array  # (b, n)
    support: Array | None  # (b, n), if it was asked for
    too_few: Array | None  # (b, 1), flags for too few rows to search; None if no data set has


class _Ranked(NamedTuple):
    x: Array
    weights: Array | None
    present: Array
    leverage: Array  # inf for an absent row
    order: Array  # by leverage


def least_rows(rank: Array | int) -> Array | int:
    """The distinct rows that a search needs. Fewer leave gaps by chance."""
    return 2 * rank + 4


def search(
    be: Backend, x: Array, weights: Array | None, origin: Array | None = None, **options: Tree
) -> Choice:
    """Choose among finite rows with `weights` ``(b, n)``, measured from `origin` ``(b, 1, p)``.

    The options are the `tolerance`, the `fraction` of the rows in the support, and whether the
    result comes `with_support`.
    """
    arrays = be.stop_gradient((x, weights, origin))
    if be is HOST or be.is_traced(arrays) or not be.on_host(x):
        return _in_blocks(be, *arrays, **options)
    # NumPy reads the host's memory where it lies, and has nothing to compile for a new shape.
    with HOST.context():
        choice = _in_blocks(HOST, *tree_map(be.to_numpy, arrays), **options)
    return tree_map(lambda flags: be.on_device_of(x, be.asarray(flags)), choice)


@jit
def _in_blocks(be: Backend, x: Array, *others: Array | None, **options: Tree) -> Choice:
    def block(*arrays: Array | None) -> Choice:
        return be.map_entries(_choose, arrays, **options)

    choice = be.map_blocks(block, (x, *others), cost=x.shape[1] * (x.shape[2] + 8) // 8)
    return choice._replace(too_few=None) if be.any(choice.too_few) is False else choice


def _choose(
    be: Backend,
    x: Array,
    weights: Array | None,
    origin: Array | None,
    *,
    tolerance: Tolerance,
    fraction: float | None = None,
    with_support: bool = False,
) -> Choice:
    xp, (b, n, p) = be.xp, x.shape
    present = be.full((b, n), True) if weights is None else weights > 0
    if b == 0 or n < least_rows(1) or fraction == 1:
        return Choice(present, present, be.full((b, 1), fraction != 1))
    total = _count(be, present, x)
    present, weights = _pull_in_far_rows(be, x, weights, origin, present)
    if n >= least_rows(p):  # a fault may lie in a direction that `rtol` drops
        tolerance = tolerance._replace(rtol=min(tolerance.rtol, precision(be, x).eps ** 0.75))
    whole = factor(be, x, None if weights is None else weights[:, :, None], tolerance=tolerance)
    whitening = row_map(whole, whole.transform * xp.sqrt(whole.count))
    rank = xp.astype(whole.rank, x.dtype)[:, None]

    leverage = xp.where(present, mapped_rows(be, x, whitening, lengths=True), math.inf)
    order, most = xp.argsort(leverage, axis=1, stable=False), max(1024, 32 * p)
    rows = _Ranked(x, weights, present, leverage, order)
    sample, ranking = _sample(be, rows if n <= most else _spaced(be, rows, most), whitening, rank)
    too_few = (sample.count < least_rows(rank)) & (rank > 0)
    searched = ~too_few & (rank > 0)
    if be.on_host(x) and be.any(searched) is False:
        return Choice(present, present if with_support else None, too_few)
    if fraction is not None:
        share = fraction * total / _count(be, present, x) * (1 + 4 * precision(be, x).eps)
        half = xp.minimum(xp.floor(share * sample.count), sample.count)
        sample = sample._replace(half=xp.maximum(half, sample.half))

    apart, first = _clusters(be, sample, ranking, whitened=n <= most and sample.weights is None)
    (support, core, reach), grown = shrink_and_grow(be, sample, sample.present & ~apart, first)
    inliers = grown.inliers
    if n > most:
        distances = _of_all_rows(be, x, present, whole, grown.fit)
        ascending = xp.sort(distances, stable=False) if weights is None else distances
        inliers = distances <= xp.minimum(grown.edge, first_gap(be, ascending, weights, grown.gap))
        found = grown.inliers, support
        support = _of_all_rows(be, x, present, whole, core) <= reach if with_support else inliers
        few = _count(be, present, x) <= most
        inliers, support = be.if_any(
            few, (inliers, support), _unsorted, order, few, found, (inliers, support)
        )
    # A subset that could not be factored has no distances.
    searched = searched & xp.any(inliers & present, axis=1, keepdims=True)
    inliers = present & (inliers | ~searched)
    return Choice(inliers, inliers & (support | ~searched) if with_support else None, too_few)


def _count(be: Backend, flags: Array, like: Array) -> Array:
    return be.xp.astype(be.xp.count_nonzero(flags, axis=1, keepdims=True), like.dtype)


def _pull_in_far_rows(
    be: Backend, x: Array, weights: Array | None, origin: Array | None, present: Array
) -> tuple[Array, Array | None]:
    """The rows with no entry beyond a gap in its column, and their weights."""
    xp, far = be.xp, far_rows(be, x, None if weights is None else present, origin)
    if be.on_host(x) and be.any(far) is False:
        return present, weights
    weights = xp.astype(present, x.dtype) if weights is None else weights
    lighter = xp.sum(xp.where(far, weights, -weights), axis=1, keepdims=True) < 0
    # Codes in many columns may touch most rows, though each column has few.
    left = _count(be, present & ~far, x)
    far = far & (lighter | ((left <= _count(be, far, x)) & (left >= least_rows(x.shape[2]))))
    return present & ~far, xp.where(far, 0.0, weights)


def _spaced(be: Backend, rows: _Ranked, size: int) -> _Ranked:
    """Rows that are evenly spaced in leverage, which no affine map or shuffle changes."""
    xp, (x, *others, order) = be.xp, rows
    step = _count(be, rows.present, x) / size
    places = (xp.astype(be.arange(size), x.dtype) + 0.5) * xp.where(step > 1, step, 1.0)
    chosen = xp.take_along_axis(order, xp.astype(places, order.dtype), axis=1)
    others = tree_map(lambda each: xp.take_along_axis(each, chosen, axis=1), tuple(others))
    order = xp.broadcast_to(be.arange(size), chosen.shape)
    return _Ranked._make((be.take_rows(x, chosen), *others, order))


def _unsorted(be: Backend, order: Array, few: Array, of_sample: Tree, of_table: Tree) -> Tree:
    """Where so `few` rows are present that the sample held them all, its own flags stand."""
    xp, places = be.xp, be.xp.argsort(order, axis=1, stable=False)
    places = xp.where(places < of_sample[0].shape[1], places, 0)
    return tuple(
        xp.where(few, xp.take_along_axis(own, places, axis=1), other)
        for own, other in zip(of_sample, of_table, strict=True)
    )


def _sample(be: Backend, ranked: _Ranked, whitening: RowMap, rank: Array) -> tuple[Sample, Array]:
    """The rows to search; and their order by leverage, with the repeats moved to its end."""
    xp, (x, weights, present, leverage, order) = be.xp, ranked
    first, ascending = present, xp.take_along_axis(leverage, order, axis=1)
    near = ascending[:, 1:] < ascending[:, :-1] * (1 + precision(be, x).eps ** 0.75) + 1e-30
    if not be.on_host(x) or be.any(near) is not False:  # some rows may be equal
        rows = be.take_rows(x, order)
        differs = xp.any(rows[:, 1:, :] != rows[:, :-1, :], axis=-1)
        del rows
        differs = xp.concat([xp.ones_like(differs[:, :1]), differs], axis=1)
        first = present & xp.take_along_axis(differs, xp.argsort(order, stable=False), axis=1)
        order = xp.argsort(xp.where(first, leverage, math.inf), axis=1, stable=False)
        weights = xp.astype(present, x.dtype) if weights is None else weights
    z = mapped_rows(be, x, whitening, lengths=False)
    if weights is not None:
        z = be.overwrite(z, ~present[:, :, None], 0.0)
    count = _count(be, first, x)
    half = xp.floor((count + rank + 1) / 2)
    return Sample(z, present, xp.astype(first, x.dtype), weights, count, rank, half), order


def _clusters(be: Backend, sample: Sample, order: Array, *, whitened: bool) -> Tree:
    """Flags for the rows that are split off, and the fit of the distinct rows."""
    xp, z = be.xp, sample.z
    if whitened and be.on_host(z) and not be.is_traced(z):
        none = be.full((z.shape[0], z.shape[2], z.shape[2]), 0.0, z.dtype)
        fit = Ellipsoid(sample.count, none[:, :1, :], none, none)
    else:
        fit = fit_subset(be, z, sample.distinct, None)
        gain = xp.sqrt(fit.count / (fit.count - 1))[:, :, None]
        z = mapped_rows(be, z, RowMap(fit.mean, matrix=fit.whitening * gain), lengths=False)
    return set_aside(be, z, sample.distinct, order, sample.rank, sample.half), fit


def _of_all_rows(
    be: Backend, x: Array, present: Array, whole: Factorization, fit: Ellipsoid
) -> Array:
    """The squared distances of a long table's rows from a fit of its whitened sample."""
    root = be.xp.sqrt(whole.count)
    location = whole.location._replace(
        mean=whole.mean + be.product(fit.mean, whole.loadings) / root
    )
    distances = squared_lengths(be, x, location, be.product(whole.transform * root, fit.whitening))
    return be.xp.where(present, distances, math.inf)
