"""The inliers of each data set. A row leaves the fit only if a gap separates it from the rest.

`columns` looks for gaps in each column, and `sample` whitens the other rows. `splits` sets clusters
aside, and `growth` goes from the nearest half of the rest to the first gap. `few_inliers` takes
back the rows beyond a gap that may be chance.
"""

import math
from functools import partial
from typing import NamedTuple

from .._backend import HOST, Array, Backend, Tree, jit, tree_map
from .._core.factor import factor
from .._core.factorization import Factorization
from .._core.location import mapped_rows, row_map, squared_lengths
from .._core.tolerances import Tolerance, precision
from .columns import without_far_rows
from .ellipsoid import Ellipsoid, fit_subset
from .growth import first_gap, shrink_and_grow
from .sample import Ranked, SearchSample, count_of, evenly_spaced, least_rows, sample_of
from .splits import set_aside


class Choice(NamedTuple):
    inliers: Array  # (b, n)
    support: Array | None  # (b, n), if it was asked for
    too_few: Array | None  # (b, 1), flags for too few rows to search; None if no data set has


def search(
    be: Backend, x: Array, weights: Array | None, origin: Array | None = None, **options: Tree
) -> Choice:
    """Choose among finite rows with `weights` ``(b, n)``, measured from `origin` ``(b, 1, p)``.

    The options are the `tolerance`, the `fraction` of the rows in the support, and whether the
    result comes `with_support`.
    """
    arrays = be.stop_gradient((x, weights, origin))
    cost = x.shape[1] * (x.shape[2] + 8) // 8
    if be.is_traced(arrays) or not be.on_host(x):
        return _compiled(be, arrays, cost=cost, **options)
    # NumPy reads the host's memory where it lies, and has nothing to compile for a new shape.
    with HOST.context():
        arrays = tree_map(be.to_numpy, arrays)
        choice = HOST.map_blocks(partial(_choose, HOST, **options), arrays, cost=cost)
    choice = _without_empty_flags(HOST, choice)
    return tree_map(lambda flags: be.on_device_of(x, be.asarray(flags)), choice)


@jit
def _compiled(be: Backend, arrays: Tree, *, cost: int, **options: Tree) -> Choice:
    def of_block(*block: Array | None) -> Choice:
        return be.map_entries(_choose, block, **options)

    return _without_empty_flags(be, be.map_blocks(of_block, arrays, cost=cost))


def _without_empty_flags(be: Backend, choice: Choice) -> Choice:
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
    """The search itself, for a block of data sets. A long table is searched by a sample."""
    xp, (b, n, p) = be.xp, x.shape
    present = be.full((b, n), True) if weights is None else weights > 0
    if b == 0 or n < least_rows(1) or fraction == 1:
        return Choice(present, present, be.full((b, 1), fraction != 1))
    total = count_of(be, present, x)
    present, weights = without_far_rows(be, x, weights, origin, present)

    if n >= least_rows(p):  # a fault may lie in a direction that `rtol` drops
        tolerance = tolerance._replace(rtol=min(tolerance.rtol, precision(be, x).eps ** 0.75))
    whole = factor(be, x, None if weights is None else weights[:, :, None], tolerance=tolerance)
    whitening = row_map(whole, whole.transform * xp.sqrt(whole.count))
    rank = xp.astype(whole.rank, x.dtype)[:, None]
    leverage = xp.where(present, mapped_rows(be, x, whitening, lengths=True), math.inf)
    rows = Ranked(x, weights, present, leverage, xp.argsort(leverage, axis=1, stable=False))
    most = max(1024, 32 * p)
    sample = sample_of(be, rows if n <= most else evenly_spaced(be, rows, most), whitening, rank)

    too_few = (sample.count < least_rows(rank)) & (rank > 0)
    searched = ~too_few & (rank > 0)
    if be.on_host(x) and be.any(searched) is False:
        return Choice(present, present if with_support else None, too_few)
    if fraction is not None:
        share = fraction * total / count_of(be, present, x) * (1 + 4 * precision(be, x).eps)
        half = xp.minimum(xp.floor(share * sample.count), sample.count)
        sample = sample._replace(half=xp.maximum(half, sample.half))

    clusters, ties = _clusters(be, sample, whitened=n <= most and sample.weights is None)
    core, grown = shrink_and_grow(be, sample, sample.present & ~clusters, ties)
    inliers, support = grown.inliers, core.rows

    if n > most:  # from the sample to all the rows
        distances = _distances_of_all(be, rows, whole, grown.fit)
        ascending = xp.sort(distances, stable=False) if weights is None else distances
        inside = distances <= xp.minimum(grown.edge, first_gap(be, ascending, weights, grown.gap))
        near = (
            _distances_of_all(be, rows, whole, core.fit) <= core.reach if with_support else inside
        )
        all_sampled, found = count_of(be, present, x) <= most, ((inliers, support), (inside, near))
        inliers, support = be.if_any(
            all_sampled, found[1], _unsorted, rows.order, all_sampled, *found
        )

    # A subset that could not be factored has no distances.
    searched = searched & xp.any(inliers & present, axis=1, keepdims=True)
    inliers = present & (inliers | ~searched)
    return Choice(inliers, inliers & (support | ~searched) if with_support else None, too_few)


def _clusters(be: Backend, sample: SearchSample, *, whitened: bool) -> tuple[Array, Array | None]:
    """Flags for the rows that are split off, and any ties of the distinct rows."""
    if whitened and be.on_host(sample.z):
        return set_aside(be, sample), None
    fit = fit_subset(be, sample.z, sample.distinct, None, ddof=0)
    z = mapped_rows(be, sample.z, fit.whitening, lengths=False)
    return set_aside(be, sample._replace(z=z)), fit.ties


def _distances_of_all(be: Backend, rows: Ranked, whole: Factorization, fit: Ellipsoid) -> Array:
    """The squared distances of a long table's rows from a fit of its whitened sample."""
    root, matrix = be.xp.sqrt(whole.count), fit.whitening.matrix
    mean = whole.mean + be.product(fit.mean(), whole.loadings) / root
    matrix = be.product(whole.transform * root, matrix)
    distances = squared_lengths(be, rows.x, whole.location._replace(mean=mean), matrix)
    return be.xp.where(rows.present, distances, math.inf)


def _unsorted(be: Backend, order: Array, few: Array, of_sample: Tree, of_table: Tree) -> Tree:
    """Where so `few` rows are present that the sample held them all, its own flags stand."""
    xp, places = be.xp, be.xp.argsort(order, axis=1, stable=False)
    places = xp.where(places < of_sample[0].shape[1], places, 0)
    return tuple(
        xp.where(few, xp.take_along_axis(own, places, axis=1), other)
        for own, other in zip(of_sample, of_table, strict=True)
    )
