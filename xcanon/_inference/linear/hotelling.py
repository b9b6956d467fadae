"""Hotelling's T², for one sample or two."""

from functools import partial
from typing import Any

import numpy as np

from ..._backend import Array, Backend, Tree, common_backend, jit
from ..._core.factorization import Factorization
from ..._core.factorize import factorize
from ..._core.fast_path import Rows, pooled_root, with_fallback
from ..._core.location import apply, centred
from ..._core.moments import moments
from ..._core.parts import Parts, difference, split, total
from ..._core.tolerances import ROUNDING, Tolerance
from ..._inputs.arrays import Received, receive, receive_optional, working_type
from ..._inputs.checks import (
    NanPolicy,
    broadcast_batches,
    broadcast_tree,
    flatten_batch,
    require,
)
from ..._inputs.dispatch import entry_point
from ..._inputs.labels import Groups
from ..._inputs.new_rows import entry_rounding
from ..._inputs.paired import refuse_missing
from ..arguments import cleared
from ..permutation.arrangements import plan_for, sign_flips
from ..permutation.panels import Bases
from .arguments import Options, read_responses, receive_data
from .column_sets import Piece, in_any_set, read_unordered_sets
from .criteria import Dimensions, Score, shared_dimensions
from .design import rounding_bound
from .groups import compare_groups, is_pooled
from .result import Fit, LinearTest, with_pvalues


@entry_point("x+y covariates strata weights")
def hotelling(
    x: Any,
    y: Any = None,
    *,
    mean: Any = None,
    equal_covariance: bool = True,
    covariates: Any = None,
    column_sets: Any = None,
    n_resamples: int = 0,
    strata: Any = None,
    family_axis: int | tuple[int, ...] | None = None,
    adjacency: Any = None,
    cluster_alpha: float = 0.05,
    rng: Any = None,
    progress: bool | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> LinearTest:
    """Test whether two samples have one mean, or whether one sample has a given mean.

    The `statistic` is T², with the pooled covariance for two samples. It is infinite if the
    means differ in a direction in which the samples do not vary. For pairs, pass their
    differences as one sample.

    Parameters
    ----------
    x : array, shape (..., n, p)
    y : array, shape (..., m, p), optional
        A second sample. Two tables are matched by column name.
    mean : array, shape (..., p), or a number, optional
        The mean to test one sample against; 0 by default.
    equal_covariance : bool
        With False, each of two samples has its own covariance, as in Welch's t test. That takes
        no `covariates` or `strata`.
    n_resamples : int
        Permutations for two samples. For one, random changes of sign of the rows of
        ``x - mean``, which assume symmetry about `mean`; all are used if ``2 ** n`` is no more.
    covariates : array, shape (..., n + m, q) or (n + m,), optional
        Numeric variables to adjust two samples for: the rows of `x`, then those of `y`.
    strata : labels, shape (n + m,), optional
        Blocks that two samples are adjusted for, and within which rows are permuted.
    column_sets : list of lists, optional
        Sets of columns, each tested as a data set of its own. The results get a last axis for them.
    family_axis : int or tuple of int, optional
        Batch axes along which data sets form one family for `fwer_pvalue`.
    adjacency : "grid" or SciPy sparse matrix, optional
        The neighbours among a family's members, for a cluster test: those one step apart along one
        axis, or the nonzero entries of a matrix over the members in C order. Not under a trace.
    cluster_alpha : float
        Neighbours with a `pvalue` of at most this form a cluster.
    rng : seed, numpy.random.Generator or JAX key, optional
        One seed gives the same draws on every library. Needed under a JAX trace.
    progress : bool, optional
        Whether to show a progress bar. By default long runs show one on a terminal.
    weights : array, shape (..., n) or (..., n + m), optional
        Frequencies: a row counts as often as its weight says.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.

    Returns
    -------
    LinearTest

    Warns
    -----
    UnequalCovarianceWarning
        If the sizes and spreads of two samples show that the pooled test is far off its level.

    Notes
    -----
    ``T² = k * d @ inv(C) @ d``. For one sample, d is its mean less `mean`, C its covariance and
    k is n. For two, d is the difference of their means, C the pooled covariance and k is
    ``n * m / (n + m)``. T² is unchanged if the samples and `mean` undergo one affine map.

    The pooled test, and its permutations, assume that the samples have one covariance. With
    ``equal_covariance=False``, ``T² = d @ inv(Cx / n + Cy / m) @ d``, with Krishnamoorthy and Yu's
    degrees of freedom.

    References
    ----------
    Hotelling (1931). The generalization of Student's ratio. *Annals of Mathematical Statistics* 2,
    360-378.

    Krishnamoorthy and Yu (2004). Modified Nel and Van der Merwe test for the multivariate
    Behrens-Fisher problem. *Statistics & Probability Letters* 66, 161-169.

    Examples
    --------
    >>> x, y = [[1, 2], [2, 1], [3, 4], [2, 2]], [[6, 1], [7, 3], [8, 2], [7, 1]]
    >>> print(f"{xc.hotelling(x, y).statistic:.1f} {xc.hotelling(x, mean=[2, 2]).pvalue:.2f}")
    116.3 0.92
    """
    first = receive_data(x, "x")
    options = Options(
        column_sets,
        n_resamples,
        family_axis,
        rng,
        progress,
        weights,
        rtol,
        nan_policy,
        adjacency,
        cluster_alpha,
    )
    if y is None:
        if covariates is not None or strata is not None:
            raise ValueError(
                "`covariates` and `strata` need a second sample `y`: one sample is resampled by "
                "changing signs, not by permuting. Leave them out."
            )
        if not is_pooled(equal_covariance):
            raise ValueError(
                "equal_covariance=False needs a second sample `y`: one sample has one covariance. "
                "Leave it out."
            )
        return _one_sample(first, mean, options)
    if mean is not None:
        raise ValueError(
            "`mean` is for one sample, and `y` was given too. To test a difference of means "
            "other than 0, add it to `y`."
        )
    second = receive_data(receive(y, "y", first.columns), "y")
    both, n = _stacked(first, second, options), first.shape[-2]
    groups = Groups((np.arange(both.shape[-2]) >= n).astype(int), np.arange(2), None)
    try:
        return compare_groups(both, groups, "t2", options, equal_covariance, covariates, strata)
    except ValueError as error:
        refused = error
    # The test finds a missing value at no cost, but knows the rows of `y` by another name.
    if options.nan_policy == "raise":
        _refuse_missing_in_second(first, second, options)
    raise refused


def _refuse_missing_in_second(first: Received, second: Received, options: Options) -> None:
    weights, (n, p) = receive_optional(options.weights, "weights"), first.shape[-2:]
    be = common_backend(x=first.parts, y=second.parts, weights=weights and weights.parts)
    counted = be.asarray(in_any_set(options.column_sets or [list(range(p))], p))
    if weights is not None:
        counted = counted & (be.asarray(weights.parts[0])[..., n:, None] != 0)
    refuse_missing(be, split(be, second.parts, working_type(be, first))[0], counted, "y", second)


def _stacked(first: Received, second: Received, options: Options) -> Received:
    """The rows of both samples, as one table."""
    (n, p), m = first.shape[-2:], second.shape[-2]
    if second.shape[-1] != p:
        raise ValueError(
            f"`y` must have the {p} columns of `x`; got shape {second.shape}. "
            "Put individuals in rows and variables in columns."
        )
    weights = receive_optional(options.weights, "weights")
    if weights is not None and weights.shape[-1:] != (n + m,):
        raise ValueError(
            f"`weights` must have shape (..., {n + m}), for the rows of `x` and then those of "
            f"`y`; got {weights.shape}."
        )
    be = common_backend(x=first.parts, y=second.parts, weights=weights and weights.parts)
    batch = broadcast_batches(x=first.shape[:-2], y=second.shape[:-2])
    xp, dtype = be.xp, working_type(be, first)
    samples = [sample.parts for sample in (first, second)]
    halves = first.bits == second.bits == (16,) and first.eps == second.eps
    floats = [split(be, parts, dtype) for parts in samples]
    if all(first.bits) and len(floats[0]) == 1:  # the rounding of `x` hides any further digits
        floats[1] = (total(floats[1]),)
    # Only its dtype tells which half-precision format a number was stored in.
    samples = [tuple(map(be.asarray, parts)) for parts in samples] if halves else floats
    if options.column_sets is not None:
        options.column_sets = read_unordered_sets(options.column_sets, first)
    samples = [broadcast_tree(be, parts, parts[0].shape[:-2], batch) for parts in samples]
    depth = max(map(len, samples))
    padded = [(*own, *(xp.zeros_like(own[0]) for _ in range(depth - len(own)))) for own in samples]
    parts = tuple(xp.concat(pair, axis=-2) for pair in zip(*padded, strict=True))
    # A column is as coarse as its coarser sample, and exact only if both are.
    widths = np.broadcast_arrays(first.bits, second.bits)
    bits = tuple(min(filter(None, map(int, pair)), default=0) for pair in zip(*widths, strict=True))
    return Received(parts, bits * p if bits == (16,) and not halves else bits, first.columns)


def _one_sample(x: Received, mean: Any, options: Options) -> LinearTest:
    p = x.shape[-1]
    if x.columns is not None and hasattr(mean, "keys"):
        if missing := [name for name in x.columns if name not in mean.keys()]:  # noqa: SIM118
            raise ValueError(f"`mean` lacks the columns {missing} of `x`. Give a value for each.")
        mean = [mean[name] for name in x.columns]
    given = receive(0 if mean is None else mean, "mean", x.columns)
    if given.columns is not None and given.shape[0] == 1:  # a table's mean is a table of one row
        given = given._replace(parts=tuple(part[0] for part in given.parts))
    if given.shape[-1:] not in ((), (p,)):
        raise ValueError(
            f"`mean` must be one number or have shape (..., {p}), one for each column of `x`; "
            f"got {given.shape}."
        )

    call = read_responses(x, {"mean": given}, {"mean": given.shape[:-1]}, options)
    data, be, xp = call.data, call.data.be, call.data.be.xp

    def flat(array: Array) -> Array:
        """``(b, 1, p)``, or ``(1, 1, p)`` if the batch shares it."""
        if array.ndim <= 1 and call.sets is None:
            return xp.broadcast_to(array, (1, 1, p))
        array = xp.broadcast_to(array, (*data.batch, p))
        return flatten_batch(be, array, data.batch, 1)[:, None, :]

    parts = split(be, given.parts, data.x.dtype)
    bad = ~xp.isfinite(parts[0])
    if be.any(bad) is False:
        bad = None
    else:
        message = "`mean` holds a value that is not finite. Give a number for each column of `x`."
        if data.nan_policy == "raise":
            require(be, bad, lambda _: message)
        parts, bad = tuple(xp.where(bad, 0.0, part) for part in parts), flat(bad)
    point, plan = tuple(map(flat, parts)), None
    if options.n_resamples:
        arrange = partial(sign_flips, be, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, call.family_axes)
    stored = entry_rounding(be, given, point)
    fit = partial(_fit_one, point, stored, data.origin, bad, plan is not None)
    return with_pvalues(call, map(fit, call.pieces()), plan, options.progress, t2=True)


def _fit_one(
    point: Parts, stored: Array, origin: Parts, bad: Array | None, resampled: bool, piece: Piece
) -> Fit:
    data = piece.data
    be, (b, n, p), regular, bases = data.be, data.x.shape, False, None
    point, stored = tuple(map(piece.pick, point)), piece.pick(stored)
    if origin:
        point = (difference(be, point, tuple(map(piece.pick, origin))),)
    arrays, tolerance = (data.x, data.weights, point, stored), data.tolerance
    if resampled or p >= n:
        (root, rank), fitted, u, off = _by_factorization(be, *arrays, tolerance=tolerance)
    else:
        (root, rank), regular = with_fallback(be, _by_moments, _by_fit, arrays, tolerance=tolerance)
    data.validate_rank(None if regular else rank, saturation=False)
    if bad is not None:
        data.invalidate(be.xp.broadcast_to(be.xp.any(piece.pick(bad), axis=(1, 2)), (b,)))
    if regular and data.weights is None:
        size = shared_dimensions(be, data.x, p, 1, n - 1)
    else:
        rank = be.xp.astype(rank, root.dtype)
        size = Dimensions(rank, be.xp.ones_like(rank), data.count[:, 0, 0] - 1)
    if resampled:
        held = be.stop_gradient((data.x, point[0], fitted, u, off, stored))
        z, rounding = _about_point(be, *held, tolerance=tolerance)
        bases = Bases(cleared(data, z), rounding)
    return Fit(data, "hotelling_lawley", Score(root), size, bases)


@jit
def _by_moments(
    be: Backend, x: Array, weights: Array | None, point: Parts, _: Array, *, tolerance: Tolerance
) -> Tree:
    """The fast path: the root and the rank of the test, and flags for the fallback."""
    known = moments(be, x, weights)
    _upper, whitening, flags = pooled_root(be, known, tolerance, Rows(x, weights))
    gap = difference(be, point, (known.shift,)) - known.mean
    root = (known.count[:, 0, :] * be.squares(be.product(gap, whitening)))[:, 0]
    return (root, be.full(x.shape[:1], x.shape[2])), flags


def _by_fit(be: Backend, *arrays: Tree, tolerance: Tolerance) -> Tree:
    return _by_factorization(be, *arrays, tolerance=tolerance)[0]


def _by_factorization(
    be: Backend,
    x: Array,
    weights: Array | None,
    point: Parts,
    stored: Array,
    *,
    tolerance: Tolerance,
) -> Tree:
    """The root and the rank; the fit, the point's coordinates, and whether it is off the span."""
    fitted = factorize(be, x, weights, None, tolerance)
    # Digits of the point that its first float cannot hold go to the mean.
    rest = sum(part * fitted.scale for part in point[1:])
    first, stored = (be.xp.broadcast_to(one, fitted.mean.shape) for one in (point[0], stored))
    root, rank, u, off = _distance(be, first, stored, fitted.with_location(mean=fitted.mean - rest))
    return (root, rank), fitted, u, off


@jit
def _distance(be: Backend, point: Array, stored: Array, fitted: Factorization) -> Tree:
    """Working about the sample's own mean keeps the rank right however far the point is."""
    xp, count = be.xp, fitted.count[:, 0, 0]
    u = apply(be, point, fitted, fitted.transform)
    leverage = be.squares(u)
    off = fitted.off_span(be, point, leverage, stored)[:, 0] & (count > 0)
    rank = fitted.rank + xp.astype(off & (fitted.rank >= 0), fitted.rank.dtype)
    return xp.where(off, xp.inf, count * leverage[:, 0]), rank, u, off


@jit
def _about_point(
    be: Backend,
    x: Array,
    point: Array,
    fitted: Factorization,
    u: Array,
    off: Array,
    stored: Array,
    *,
    tolerance: Tolerance,
) -> Tree:
    """An orthonormal basis of the rows less the point, over the length of a column of signs.

    Also its `rounding_bound`, with the point's own error, which moves all rows alike.
    """
    xp, count = be.xp, fitted.count
    z = apply(be, x, fitted, fitted.transform)
    off = off[:, None, None]
    u = xp.where(off, 0.0, u)
    # The rows z - u have the Gram matrix I + n u u', whose inverse root is known.
    stretch = xp.sqrt(1 + count * be.squares(u)[:, :, None])
    z = z - ((z @ u.mT) * (count / (1 + stretch)) + 1) * (u / stretch)
    constant = xp.astype(off, z.dtype) / xp.sqrt(count)
    below = centred(be, point, fitted)[:, :, :1] > 0  # clusters of one variable need the sign
    constant = xp.broadcast_to(xp.where(below, -constant, constant), (*z.shape[:2], 1))

    # A far point's error is small beside its distance, by which the basis is shrunk.
    error = (stored * fitted.scale / ROUNDING).mT * fitted.transform * (xp.sqrt(count) / stretch)
    rounding = rounding_bound(be, fitted, tolerance) + xp.sqrt(xp.max(be.squares(error), axis=-1))
    return xp.concat([z, constant], axis=-1) / xp.sqrt(count), rounding
