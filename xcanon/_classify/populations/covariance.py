"""The covariance that `PopulationClassifier.from_samples` estimates, and when it is shrunk."""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.diagonal import Diagonal, reg_covar_of
from ..._core.factorization import Factorization, Location, RowSpan, Triangular
from ..._core.moments import or_ones
from ..._core.shrinkage import AUTO, Ridge, Shrinkage, estimated, has_too_few_rows, rounded_up
from ..._core.tolerances import precision
from ..._core.wide_ridge import LowRankPlusDiagonal
from ..._inputs.checks import in_data_set, require
from ..._inputs.datasets import DataSets, SaturatedWarning, warn
from .pooled import Classes, Pooled, pool


def estimate(data: DataSets, classes: Classes, *, default: bool) -> Pooled:
    """The pooled covariance. By `default`, it is shrunk in the data sets that have too few rows."""
    be, (_, n, p), counts = data.be, data.x.shape, classes.counts
    df, known = _degrees_of_freedom(data, counts)

    def with_ridge(ridge: Ridge) -> tuple[Pooled, Array]:
        pooled, rank = pool(be, classes, data.weights, df, ridge, data.tolerance)
        return pooled._replace(df=be.xp.where(known, math.inf, pooled.df)), rank

    # Often the shape alone rules out too few rows, and a trace then compiles only one fit.
    ample = data.weights is None and not has_too_few_rows(min(p, n - 1), n - counts.shape[-1])
    enough = be.xp.where(known, math.inf, rounded_up(be, df))
    ridge, reg_covar = data.ridge, reg_covar_of(data.ridge)
    if reg_covar is not None and default and not ample:  # it hides the rank, which still decides
        short = has_too_few_rows(be.xp.astype(with_ridge(None)[1], df.dtype), enough)
        if be.any(short) is not False:
            share = estimated(be, classes.rows, data.weights, AUTO, data.tolerance).share
            ridge = Diagonal(Shrinkage(be.xp.where(short[:, None, None], share, 0.0)), reg_covar)
    plain, rank = with_ridge(ridge)
    rank = rank if data.invalid is None else be.xp.where(data.invalid, -1, rank)
    if ample or ridge is not None:
        data.validate_rank(rank)
        return plain

    size = be.xp.astype(rank, df.dtype)
    short = has_too_few_rows(size, enough) if default else size > enough
    found = be.any(short)
    data.validate_rank(rank, saturation=found is False)
    if found and not default:
        warn(
            "The rank of `x` exceeds its number of rows less the number of classes, so the pooled "
            "covariance is singular in directions that then decide the classes by chance. Leave "
            "`ridge` out or set it to 'auto', or use more rows or fewer variables.",
            SaturatedWarning,
        )
    if found is False or not default:
        return plain
    shrunk, _ = with_ridge(AUTO)
    return shrunk if be.any(~short) is False else _merged(be, short, shrunk, plain)


def _degrees_of_freedom(data: DataSets, counts: Array) -> tuple[Array, Array]:
    """The count of the rows less that of the classes that have any, which must be positive.

    With one row in each, `reg_covar` may be the whole covariance. Those data sets get 1 and a flag.
    """
    be, xp = data.be, data.be.xp
    whole = xp.sum(counts, axis=-1)
    classes = xp.count_nonzero(counts, axis=-1)
    df = whole - xp.astype(classes, counts.dtype)
    few, excused = df <= 16 * precision(be, whole).eps * whole, data.excused()
    known = xp.zeros_like(few)
    if (reg_covar := reg_covar_of(data.ridge)) is not None:
        rows = xp.count_nonzero(or_ones(be, data.weights, data.x), axis=(1, 2))
        known = few & (rows == classes) & xp.all(reg_covar > 0)
    df, few = xp.where(few, 1.0, df), few & ~known
    require(
        be,
        data.unflatten(few if excused is None else few & ~excused),
        lambda at: (
            f"`x` has no more rows than classes{in_data_set(at)}, counting any `weights` as "
            "frequencies, and the pooled covariance divides by the difference. Add rows, or give "
            "`covariance`. With one row for each class, a `reg_covar` will do."
        ),
    )
    data.invalidate(few)
    return df, known


class _MixedRoot(NamedTuple):
    """The root of a batch in which only some wide data sets are shrunk.

    In each data set one of the two is 0. It has the methods that a classifier uses.
    """

    dense: Triangular
    wide: LowRankPlusDiagonal

    @property
    def is_dense(self) -> bool:
        return False

    @property
    def transform(self) -> Array:
        return self.dense.transform

    def whiten_differences(self, be: Backend, gaps: Array, location: Location) -> Array:
        z = self.wide.whiten_differences(be, gaps, location)
        return z + _padded(be, self.dense.whiten_differences(be, gaps, location), z.shape)

    def scatter(self, be: Backend) -> Array:
        return self.dense.scatter(be) + self.wide.scatter(be)

    def unit_lengths(self, be: Backend, location: Location) -> Array:
        return self.dense.unit_lengths(be, location) + self.wide.unit_lengths(be, location)


@jit
def _merged(be: Backend, chosen: Array, shrunk: Pooled, plain: Pooled) -> Pooled:
    """`shrunk` for the chosen data sets, and `plain` for the others."""

    def where(first: Array, second: Array) -> Array:
        shape = tuple(map(max, first.shape, second.shape))
        flags = chosen[(..., *[None] * (len(shape) - 1))]
        return be.xp.where(flags, _padded(be, first, shape), _padded(be, second, shape))

    def pick(first: Tree, second: Tree) -> Tree:
        """Either may be None, which stands for zeros."""
        first = tree_map(be.xp.zeros_like, second) if first is None else first
        second = tree_map(be.xp.zeros_like, first) if second is None else second
        return tree_map(where, first, second)

    ours, theirs = shrunk.covariance.root, plain.covariance.root
    root: Triangular | _MixedRoot
    if ours.is_dense:
        root = Triangular._make(map(pick, ours, theirs))
    else:
        root = _MixedRoot(pick(None, theirs), ours._replace(length=pick(ours.length, None)))
    rest = (pooled.covariance._replace(root=None) for pooled in (shrunk, plain))
    covariance = Factorization._make(map(pick, *rest))._replace(root=root)
    return Pooled(covariance, *map(pick, shrunk[1:], plain[1:]))


def _padded(be: Backend, array: Array, shape: tuple[int, ...]) -> Array:
    """The array with zeros added at the end of each axis, up to `shape`."""
    for axis, length in enumerate(shape):
        if missing := length - array.shape[axis]:
            zeros = be.full(
                (*array.shape[:axis], missing, *array.shape[axis + 1 :]), 0, array.dtype
            )
            array = be.xp.concat([array, zeros], axis=axis)
    return array


def to_maps(be: Backend, covariance: Factorization) -> tuple[Array | None, Array | None, Tree]:
    """All that a classifier stores of a covariance.

    That is a whitening matrix, a root, and a wide root with the scale that gives it unit variances.
    """
    root = covariance.root
    if root.is_dense:
        return covariance.whitening(be), covariance.coloring(be), None
    scale = covariance.scale * be.xp.sqrt(covariance.df(be))
    if isinstance(root, LowRankPlusDiagonal):
        return None, None, (scale, root)
    dense = covariance._replace(root=root.dense)
    return dense.whitening(be), dense.coloring(be), (scale, root.wide)


def from_maps(
    be: Backend, whiten: Array | None, color: Array | None, wide: Tree, shrinkage: Array | None
) -> Factorization:
    """The covariance that has these `to_maps`. It knows nothing of the span of its rows."""
    xp = be.xp
    root: Tree = None
    if whiten is None:
        whiten = wide[0].mT[..., :0]
    else:
        root = Triangular(whiten, color, response=whiten, scatter_root=color)
    zero = scale = length = be.full((*whiten.shape[:-2], 1, whiten.shape[-2]), 0.0, whiten.dtype)
    if wide is not None:
        scale, blocks = wide
        root, length = blocks if root is None else _MixedRoot(root, blocks), blocks.length
    scale = xp.where(xp.any(length > 0, axis=-1, keepdims=True), scale, 1.0)
    rank = xp.count_nonzero(xp.any(whiten != 0, axis=-2), axis=-1)
    rank = rank + xp.count_nonzero(length[..., 0, :], axis=-1)
    location = Location(zero, scale, zero, zero[..., :1] + math.inf, length)
    return Factorization(location, root, rank, RowSpan(xp.zeros_like(whiten), zero), shrinkage)
