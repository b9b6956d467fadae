"""Hotelling's T², for one sample or two."""

from typing import Any

import numpy as np

from ..._backend import common_backend
from ..._core.parts import split, total
from ..._core.shared import Samples, before_expanding
from ..._inputs.arrays import Received, receive, receive_optional, working_type
from ..._inputs.checks import NanPolicy, broadcast_batches, broadcast_tree
from ..._inputs.dispatch import entry_point
from ..._inputs.labels import Groups
from ..._inputs.paired import refuse_missing
from ..._inputs.read_data import receive_data
from .arguments import Options, Resampling, is_pooled
from .classical import classical_test
from .column_sets import in_any_set, read_unordered_sets
from .one_sample import one_sample_test
from .result import LinearTest
from .unequal import unequal_covariance_test


@entry_point("x+y covariates strata weights", matrices=3)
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
    weights : array, shape (..., n) or (..., n + m), optional
        Frequencies: a row counts as often as its weight says.
    column_sets, family_axis, adjacency, cluster_alpha, rng, progress, rtol, nan_policy
        As for `manova`.

    Returns
    -------
    LinearTest

    Warns
    -----
    UnequalCovarianceWarning
        If the sizes and covariances of two samples show that the pooled test is far off its level.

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
    resampling = Resampling(n_resamples, rng, progress, family_axis, adjacency, cluster_alpha)
    options = Options(resampling, column_sets, weights, rtol, nan_policy)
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
        return one_sample_test(first, mean, options)
    if mean is not None:
        raise ValueError(
            "`mean` is for one sample, and `y` was given too. To test a difference of means "
            "other than 0, add it to `y`."
        )
    second = receive_data(receive(y, "y", first.columns), "y")
    plain = options.by_moments and covariates is None and strata is None and weights is None
    both, n = _stacked(first, second, options, plain and nan_policy != "omit"), first.shape[-2]
    groups = Groups((np.arange(both.shape[-2]) >= n).astype(int), np.arange(2), None)
    try:
        if is_pooled(equal_covariance, covariates=covariates, strata=strata):
            return classical_test(both, groups, "t2", options, covariates, strata)
        return unequal_covariance_test(both, groups, options)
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


def _stacked(first: Received, second: Received, options: Options, may_share: bool) -> Received:
    """The rows of both samples, as one table. If they `may_share`, neither is expanded."""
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
    # A column is as coarse as its coarser sample, and exact only if both are.
    widths = np.broadcast_arrays(first.bits, second.bits)
    bits = tuple(min(filter(None, map(int, pair)), default=0) for pair in zip(*widths, strict=True))
    bits = bits * p if bits == (16,) and not halves else bits
    if first.shape[:-2] != second.shape[:-2]:
        whole = all(isinstance(size, int) and size for size in batch) and all(bits) and not halves
        tables = tuple(part for parts in samples for part in parts)
        whole = whole and not (be.is_differentiated(tables) or be.is_sharded(tables))
        if may_share and whole and len(tables) == 2:
            tables = tuple(own[(*[None] * (len(batch) + 2 - own.ndim), ...)] for own in tables)
            return Received((Samples(tables, be.full(batch, False)),), bits, first.columns)
    before_expanding()
    samples = [broadcast_tree(be, parts, parts[0].shape[:-2], batch) for parts in samples]
    depth = max(map(len, samples))
    padded = [(*own, *(xp.zeros_like(own[0]) for _ in range(depth - len(own)))) for own in samples]
    parts = tuple(xp.concat(pair, axis=-2) for pair in zip(*padded, strict=True))
    return Received(parts, bits, first.columns)
