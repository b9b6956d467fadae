"""Fits to sliding windows, in a time that does not depend on their length.

`_core/windows.py` has the fast path, which takes the windows of a *pair* of blocks together. Its
fallback merges samples, and the derivative of either comes from the windows' moments.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .._backend import Array, Backend, Tree, copied, tree_map
from .._core.diagonal import Diagonal
from .._core.factorization import Factorization, with_explicit_scale
from .._core.factorize import factorize
from .._core.moments import GroupMoments
from .._core.parts import difference
from .._core.relations import with_derivatives_off_span
from .._core.tolerances import Tolerance
from .._core.windows import Series, Windows, by_cholesky, window_moments
from .factorize_sample import factorize_fixed_sample, following_sample
from .sample import Sample, merge_samples, sample_of

_OVERLAP = 8
"""If a row is in no more windows than this, each window is quicker to fit from its rows."""

_RUN = 16
"""The rows in each of the samples that the fallback merges, if the windows are long and tall."""


def over_windows(
    be: Backend,
    series: Series,
    ridge: Diagonal | None,
    tolerance: Tolerance,
    windows: Windows,
    use: Callable[..., Tree] | None = None,
    following: Tree = None,
) -> Tree:
    """The `Factorization` and the origin of each window, with the leading axes ``(b, count)``.

    With `use`, the result is ``use(be, fits, origin, rows)``, a block of windows at a time. `rows`
    has the row after each window, ``(·, 1, ...)``, from each array ``(b, n, ...)`` of `following`.
    """
    arrays, (b, _, p) = (series, ridge, following), series.parts[0].shape
    options: Tree = {"tolerance": tolerance, "windows": windows, "use": use}
    if windows.length <= max(_OVERLAP * windows.step, p) or b == 0:
        return _each_from_rows(be, *arrays, **options)
    return be.shortcut(*_without_and_with_derivative(**options), *arrays)


@cache
def _without_and_with_derivative(**options: Any) -> Tree:
    """Made once, so that a compiled program is found again."""
    return tuple(partial(_sliding, differentiable=flag, **options) for flag in (False, True))


def _rows_at(be: Backend, arrays: Tree, places: Array) -> Tree:
    """Entries of ``(b, n, ...)`` arrays, by their place in the first two axes taken as one."""
    xp = be.xp

    def taken(array: Array) -> Array:
        rest = tuple(array.shape[2:])
        flat = xp.reshape(array, (math.prod(array.shape[:2]), *rest))
        return xp.reshape(xp.take(flat, xp.reshape(places, (-1,)), axis=0), (*places.shape, *rest))

    return tree_map(taken, arrays)


def _first_present(be: Backend, series: Series, places: Array) -> Array:
    """The first ``(·, 1)`` of each row of `places` that has weight, or else its first."""
    if series.weights is None or series.exact is None:
        return places[:, :1]
    xp, weights = be.xp, _rows_at(be, series.weights, places)
    return xp.take_along_axis(places, xp.argmax(xp.astype(weights > 0, xp.int8), axis=1), axis=1)


def _measured(be: Backend, series: Series, places: Array, origins: Array) -> Tree:
    """The rows at `places`, their weights, and the origin that exact columns are measured from.

    That must be a row of each window: differences from a far one would lose the window's digits.
    """
    parts, weights = _rows_at(be, series[:2], places)
    if series.exact is None:
        return parts[0], weights, ()
    origin = _rows_at(be, be.stop_gradient(series.parts), origins)
    origin = tuple(be.xp.where(series.exact, part, 0.0) for part in origin)
    return difference(be, parts, origin), weights, origin


def _each_from_rows(
    be: Backend,
    series: Series,
    ridge: Diagonal | None,
    following: Tree,
    *,
    tolerance: Tolerance,
    windows: Windows,
    use: Any,
) -> Tree:
    xp, (b, n, p), (length, step, count) = be.xp, series.parts[0].shape, windows

    def of_block(starts: Array) -> Tree:
        places = starts + be.arange(length)
        x, weights, origin = _measured(be, series, places, _first_present(be, series, places))
        found = factorize(be, x, weights, ridge, tolerance), origin
        return use(be, *found, _rows_at(be, following, starts + length)) if use else found

    starts = xp.reshape(n * be.arange(b)[:, None] + step * be.arange(count), (-1, 1))
    found = be.map_blocks(of_block, (starts,), cost=length * p // 16)
    return tree_map(lambda array: xp.reshape(array, (b, count, *array.shape[1:])), found)


def _sliding(
    be: Backend,
    series: Series,
    ridge: Diagonal | None,
    following: Tree,
    *,
    windows: Windows,
    **options: Any,
) -> Tree:
    xp, (b, n, _), (length, step, count) = be.xp, series.parts[0].shape, windows
    last = (count - 1) * step
    pairs, each = last // length + 1, min(-(-length // step), count)
    first = length * be.arange(pairs)[:, None]
    places = first + be.arange(2 * length)
    places = n * be.arange(b)[:, None, None] + xp.where(places < n, places, n - 1)
    places = xp.reshape(places, (b * pairs, 2 * length))
    offsets = -first % step + step * be.arange(each)
    offsets = xp.where((offsets < length) & (first + offsets <= last), offsets, -1)
    offsets = xp.reshape(xp.broadcast_to(offsets, (b, pairs, each)), (b * pairs, each))

    # The first block's last row lies in every window of its pair. If that row can be absent, the
    # windows with no row in that block are fitted apart, from the first row of the second.
    origins, early = _first_present(be, series, xp.flip(places[:, :length], axis=1)), None
    if series.exact is not None and series.weights is not None:
        present = _rows_at(be, series.weights, origins)[:, :, 0] > 0
        early = present & (places[:, :1] + offsets <= origins)
        offsets = xp.concat([xp.where(early, offsets, -1), xp.where(early, -1, offsets)])
        origins = xp.concat([origins, _first_present(be, series, places[:, length:])])
        places = xp.concat([places, places])

    rows = _measured(be, series, places, origins)
    arrays = rows, _rows_at(be, following, places[:, length:]), offsets
    options["every"] = step == 1 and each == length
    if options["differentiable"]:
        found = _of_pairs(be, *arrays, ridge, **options)
    else:
        found = be.map_entries(_of_pairs, arrays, (ridge,), **options)

    def in_order(array: Array) -> Array:
        if early is not None:
            flags = early[(..., *[None] * (array.ndim - 2))]
            array = xp.where(flags, array[: b * pairs, ...], array[b * pairs :, ...])
        array = xp.reshape(array, (b, pairs * each, *array.shape[2:]))
        if length % step == 0:
            return array[:, :count, ...]
        starts = step * be.arange(count)
        return xp.take(array, starts // length * each + starts % length // step, axis=1)

    return tree_map(in_order, found)


def _of_pairs(
    be: Backend,
    rows: Tree,
    following: Tree,
    offsets: Array,
    ridge: Diagonal | None,
    *,
    tolerance: Tolerance,
    use: Any,
    every: bool,
    differentiable: bool,
) -> Tree:
    """The results for the windows that start at `offsets` into each pair. One of -1 is unused."""
    xp, (_, twice, p), length = be.xp, rows[0].shape, rows[0].shape[1] // 2

    def of_block(rows: Tree, following: Tree, offsets: Array) -> Tree:
        # An unused fit that had failed would put NaN in a gradient.
        (x, weights, origin), wanted = rows, xp.reshape((offsets >= 0) | differentiable, (-1,))
        own = xp.broadcast_to(be.arange(length), offsets.shape) if every else xp.abs(offsets)
        pair = xp.reshape(be.arange(offsets.shape[0])[:, None] + 0 * own, (-1,))
        own = xp.reshape(own, (-1,))

        def moments_of(x: Array, weights: Array | None) -> GroupMoments:
            known = window_moments(be, x, weights)
            if not every:
                return GroupMoments(*_rows_at(be, known, length * pair + own))
            return GroupMoments(*(xp.reshape(part, (-1, *part.shape[2:])) for part in known))

        fixed, fixed_weights, diagonal = be.stop_gradient((x, weights, ridge))
        of_columns = partial(moments_of, weights=fixed_weights)
        fits, flags = by_cholesky(be, fixed, of_columns, wanted, diagonal, tolerance)
        if be.any(flags) is not False:
            fits = _fall_back(be, flags, fits, pair, own, fixed, fixed_weights, diagonal, tolerance)
        if differentiable:
            fits = _following_moments(be, fits, x, partial(moments_of, weights=weights), ridge)
            fits = with_derivatives_off_span(be, fits, tolerance) if ridge is None else fits
        found = fits, tuple(xp.take(part, pair, axis=0) for part in origin)
        if use:
            found = use(be, *found, _rows_at(be, following, (length * pair + own)[:, None]))
        return tree_map(lambda array: xp.reshape(array, (*offsets.shape, *array.shape[1:])), found)

    if every and use is None:  # the moments are smaller than the result, which blocks would copy
        return of_block(rows, following, offsets)
    return be.map_blocks(of_block, (rows, following, offsets), cost=twice * (p + 4) ** 2 // 20)


def _following_moments(
    be: Backend, fits: Factorization, x: Array, moments_of: Any, ridge: Diagonal | None
) -> Factorization:
    """The same fits, with the derivative of the moments of the pairs `x`."""
    xp, (pairs, _, p) = be.xp, x.shape
    # Columns of extreme size are brought into range, by the mildest scale of their pair.
    scales = xp.reshape(fits.scale, (pairs, -1, p))
    least, most = (extreme(scales, axis=1, keepdims=True) for extreme in (xp.min, xp.max))
    unit = xp.where(least > 1, least, xp.where(most < 1, most, 1.0))
    count, shift, mean, gram = moments_of(x * unit)
    unit = xp.reshape(xp.broadcast_to(unit, scales.shape), fits.scale.shape)
    if ridge is not None and ridge.reg_covar is not None:
        ridge = ridge._replace(reg_covar=ridge.reg_covar * unit * unit)
    sample = Sample(count, shift, mean, xp.zeros_like(mean), gram / xp.where(count > 0, count, 1.0))
    moving = following_sample(be, fits.with_location(scale=fits.scale / unit), sample, ridge)
    return moving.with_location(scale=fits.scale)


def _fall_back(
    be: Backend,
    flags: Array,
    fits: Factorization,
    pair: Array,
    offset: Array,
    x: Array,
    weights: Array | None,
    ridge: Diagonal | None,
    tolerance: Tolerance,
) -> Factorization:
    """Fit the flagged windows at any rank, each from the sample of its middle and a few more rows.

    The middle is a fixed number of runs of rows, and so is shared with the neighbouring windows.
    """
    (pairs, twice, p), length = x.shape, x.shape[1] // 2
    size = max(p, min(_RUN, length // 4))
    runs, middles = (length + 1) // size - 1, None
    if runs > 0:
        shapes = (1, 1), (1, p), (1, p), (p, p)
        none = Sample(*(be.full((pairs, twice // size, *own), 0.0, x.dtype) for own in shapes))
        middles = be.if_any(flags, none, _merged_runs, x, weights, size=size, runs=runs)
    shared, options = ((x, weights), middles, ridge), {"size": size, "runs": max(runs, 0)}
    return be.recompute_where(
        flags, copied(fits), _by_merging, (pair, offset), shared, tolerance=tolerance, **options
    )


def _sample(be: Backend, x: Array, weights: Array | None) -> Sample:
    return Sample(*sample_of(be, x, weights, None)[:4])


def _merged_runs(be: Backend, x: Array, weights: Array | None, *, size: int, runs: int) -> Sample:
    """For each run of `size` rows of each pair, the sample of so many `runs` from it on."""
    xp, pairs, count = be.xp, x.shape[0], x.shape[1] // size

    def by_run(array: Array) -> Array:
        return xp.reshape(array[:, : count * size, :], (pairs * count, size, array.shape[2]))

    def later(sample: Sample, steps: int) -> Sample:  # what wraps round is never used
        return tree_map(lambda array: xp.roll(array, -steps, axis=1), sample)

    single = _sample(be, *tree_map(by_run, (x, weights)))
    single = tree_map(lambda array: xp.reshape(array, (pairs, count, *array.shape[1:])), single)
    found, held = single, 1
    for digit in f"{runs:b}"[1:]:  # double the runs that are held, and perhaps add one
        more = [later(single, 2 * held)] * int(digit)
        found, held = merge_samples(be, [found, later(found, held), *more]), 2 * held + len(more)
    return found


def _by_merging(
    be: Backend,
    pair: Array,
    offset: Array,
    rows: Tree,
    middles: Sample | None,
    ridge: Diagonal | None,
    *,
    size: int,
    runs: int,
    tolerance: Tolerance,
) -> Factorization:
    xp, (_, twice, p), inner = be.xp, rows[0].shape, runs * size

    def of_block(pair: Array, offset: Array) -> Factorization:
        first = (offset + (size - 1)) // size
        places = offset[:, None] + be.arange(twice // 2 - inner)
        places = xp.where(places < size * first[:, None], places, places + inner)
        sample = _sample(be, *_rows_at(be, rows, twice * pair[:, None] + places))
        if middles is not None:
            middle = _rows_at(be, middles, twice // size * pair + first)
            sample = merge_samples(be, [sample, middle])
        stored = be.asarray(tolerance.stored, sample.mean.dtype) + xp.zeros_like(sample.mean)
        return with_explicit_scale(
            be, factorize_fixed_sample(be, sample, ridge, stored, tolerance.rtol)
        )

    return be.map_blocks(of_block, (pair, offset), cost=size * p // 4)
