"""The covariance that `PopulationClassifier.from_samples` estimates, and when it is shrunk."""

import math

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.diagonal import Diagonal, reg_covar_of
from ..._core.factorization import Factorization
from ..._core.shrinkage import AUTO, Ridge, Shrinkage, estimated, has_too_few_rows, rounded_up
from ..._core.tolerances import precision
from ..._inputs.checks import in_data_set, require
from ..._inputs.datasets import DataSets, SaturatedWarning, warn
from .pooled import Classes, Pooled, pool


def estimate(data: DataSets, classes: Classes, *, default: bool) -> Pooled:
    """The pooled covariance. By `default`, it is shrunk in the data sets that have too few rows."""
    be, (_, n, p), counts = data.be, data.x.shape, classes.counts
    df = _degrees_of_freedom(data, counts)

    def with_ridge(ridge: Ridge) -> tuple[Pooled, Array]:
        return pool(be, classes, data.weights, df, ridge, data.tolerance)

    # Often the shape alone rules out too few rows, and a trace then compiles only one fit.
    ample = data.weights is None and not has_too_few_rows(min(p, n - 1), n - counts.shape[-1])
    enough = rounded_up(be, df)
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


def _degrees_of_freedom(data: DataSets, counts: Array) -> Array:
    """The count of the rows less that of the classes that have any, which must be positive."""
    be, xp = data.be, data.be.xp
    whole = xp.sum(counts, axis=-1)
    df = whole - xp.sum(xp.astype(counts > 0, counts.dtype), axis=-1)
    few, excused = df <= 16 * precision(be, whole).eps * whole, data.excused()
    require(
        be,
        data.unflatten(few if excused is None else few & ~excused),
        lambda at: (
            f"`x` has no more rows than classes{in_data_set(at)}, counting any `weights` as "
            "frequencies, and the pooled covariance divides by the difference. Add rows, or give "
            "`covariance`."
        ),
    )
    data.invalidate(few)
    return xp.where(few, 1.0, df)


@jit
def _merged(be: Backend, chosen: Array, shrunk: Pooled, plain: Pooled) -> Pooled:
    """`shrunk` for the chosen data sets, and `plain` for the others.

    If `shrunk` is wide, the result has both a wide factor and a matrix, and in each data set one
    of them is 0. `whitened` and `as_matrix` add the two.
    """

    def where(first: Array, second: Array) -> Array:
        shape = tuple(map(max, first.shape, second.shape))
        flags = chosen[(..., *[None] * (len(shape) - 1))]
        return be.xp.where(flags, _padded(be, first, shape), _padded(be, second, shape))

    def pick(first: Tree, second: Tree) -> Tree:
        """Either may be None, which stands for zeros."""
        first = tree_map(be.xp.zeros_like, second) if first is None else first
        second = tree_map(be.xp.zeros_like, first) if second is None else second
        return tree_map(where, first, second)

    covariance = Factorization._make(map(pick, shrunk.covariance, plain.covariance))
    if covariance.wide is not None:
        length = pick(shrunk.covariance.length, None)
        covariance = covariance._replace(length=length, wide=shrunk.covariance.wide)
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


def whitened(be: Backend, gaps: Array, covariance: Factorization) -> Array:
    """Differences of rows, in the coordinates where the covariance is I."""
    z = gaps @ covariance.whitening(be)
    if covariance.wide is None:
        return z
    wide = covariance._replace(scale=wide_scale(be, covariance)).coordinates(be, gaps)
    return wide + _padded(be, z, wide.shape) if z.shape[-1] else wide


def wide_scale(be: Backend, covariance: Factorization) -> Array:
    """The scale ``(..., 1, p)`` under which the wide factor gives unit variances."""
    return covariance.scale * be.xp.sqrt(covariance.df(be))


def as_matrix(be: Backend, covariance: Factorization) -> Array:
    """The covariance ``(..., p, p)``."""
    matrix = covariance._replace(wide=None).covariance(be)
    return matrix if covariance.wide is None else matrix + covariance.covariance(be)


def to_maps(be: Backend, covariance: Factorization) -> tuple[Array | None, Array | None, Tree]:
    """All that a classifier uses of a covariance: its whitening matrix, its root, a wide factor."""
    whiten, root, wide = covariance.whitening(be), covariance.coloring(be), covariance.wide
    if wide is None:
        return whiten, root, None
    blocks = wide_scale(be, covariance), covariance.length, wide
    return (whiten, root, blocks) if whiten.shape[-1] else (None, None, blocks)


def from_maps(
    be: Backend, whiten: Array | None, root: Array | None, wide: Tree, shrinkage: Array | None
) -> Factorization:
    """The covariance that has these `to_maps`. It knows nothing of the span of its rows."""
    xp = be.xp
    if whiten is None or root is None:
        whiten = wide[0].mT[..., :0]
        root = whiten.mT
    zero = be.full((*whiten.shape[:-2], 1, whiten.shape[-2]), 0.0, whiten.dtype)
    scale, length, blocks = wide or (zero, zero, None)
    scale = xp.where(xp.any(length > 0, axis=-1, keepdims=True), scale, 1.0)
    rank = xp.count_nonzero(xp.any(whiten != 0, axis=-2), axis=-1)
    rank = rank + xp.count_nonzero(length[..., 0, :], axis=-1)
    qr = zero, scale, zero, zero[..., :1] + math.inf, length, whiten, root, rank
    return Factorization(*qr, whiten, None, root, xp.zeros_like(whiten), zero, blocks, shrinkage)
