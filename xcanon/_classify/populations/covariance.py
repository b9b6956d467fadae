"""The covariance that `PopulationClassifier.from_samples` estimates, and when it is shrunk."""

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.metric import coordinates
from ..._core.parts import Parts
from ..._core.shrinkage import AUTO, Ridge
from ..._core.tolerances import precision
from ..._inputs.checks import either, in_data_set, require
from ..._inputs.datasets import DataSets, SaturatedWarning, warn
from .pooled import Scatter, pool

_FEW_DIMENSIONS = 10
"""Up to this rank, the default keeps any pooled covariance that has enough rows to be regular."""


def has_too_few_rows(rank: Array, df: Array) -> Array:
    """Whether the default is to shrink a pooled covariance. It takes numbers or arrays."""
    return (rank > df) | ((rank > _FEW_DIMENSIONS) & (2 * rank > df))


def estimated_scatter(
    data: DataSets, residuals: Array, means: Parts, counts: Array, *, default: bool
) -> Scatter:
    """The pooled covariance. By `default`, it is shrunk in the data sets that have too few rows."""
    be, (_, n, p) = data.be, data.x.shape
    df = _freedom(data, counts)

    def pooled(ridge: Ridge) -> tuple[Scatter, Array]:
        arrays = residuals, data.weights, means, counts, df, ridge
        scatter, within, rank = pool(be, *arrays, data.tolerance)
        return scatter, data.marked_rank(be.xp.where(within < 0, within, rank))

    scatter, rank = pooled(data.ridge)
    # Often the shape alone rules out too few rows, and a trace then compiles only one fit.
    ample = data.weights is None and not has_too_few_rows(min(p, n - 1), n - counts.shape[-1])
    if ample or data.ridge is not None:
        data.validate_rank(rank)
        return scatter

    size = be.xp.astype(rank, df.dtype)
    # Weights that sum to a whole number do so only up to rounding.
    enough = be.stop_gradient(df) * (1 + 16 * precision(be, df).eps)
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
        return scatter
    shrunk, _ = pooled(AUTO)
    return shrunk if be.any(~short) is False else _merged(be, short, shrunk, scatter)


def _freedom(data: DataSets, counts: Array) -> Array:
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
    data.invalid = either(data.invalid, few)
    return xp.where(few, 1.0, df)


@jit
def _merged(be: Backend, chosen: Array, shrunk: Scatter, plain: Scatter) -> Scatter:
    """`shrunk` for the chosen data sets, and `plain` for the others."""
    xp = be.xp

    def where(first: Array, second: Array) -> Array:
        return xp.where(chosen[(..., *[None] * (first.ndim - 1))], first, second)

    def pick(first: Tree, second: Tree) -> Tree:
        """Either may be None, which stands for zeros."""
        if first is None and second is None:
            return None
        first = tree_map(xp.zeros_like, second) if first is None else first
        second = tree_map(xp.zeros_like, first) if second is None else second
        return tree_map(where, first, second)

    assert plain.whiten is not None
    assert plain.root is not None
    p, wide = shrunk.kept.shape[-1], shrunk.wide
    whiten, root = plain.whiten, plain.root
    if wide is None:
        whiten, root = _widened(be, whiten, p), _widened(be, root.mT, p).mT
    else:  # both maps are held, and one of them gives 0 in each data set
        wide = wide._replace(frame=wide.frame._replace(length=pick(wide.frame.length, None)))
    return Scatter(
        pick(shrunk.whiten, whiten),
        pick(shrunk.root, root),
        pick(shrunk.kept, _widened(be, plain.kept, p)),
        wide,
        pick(shrunk.df, plain.df),
        pick(shrunk.sharp, plain.sharp),
        pick(shrunk.shrinkage, None),
    )


def whitened(be: Backend, gaps: Array, scatter: Scatter) -> Array:
    """Differences of rows, in the coordinates where the covariance is I."""
    if scatter.wide is None:
        return gaps @ scatter.whiten
    z = coordinates(be, gaps, scatter.wide)
    return z if scatter.whiten is None else z + _widened(be, gaps @ scatter.whiten, z.shape[-1])


def _widened(be: Backend, array: Array, width: int) -> Array:
    """The array with zeros added along its last axis, up to `width`."""
    zeros = be.full((*array.shape[:-1], width - array.shape[-1]), 0.0, array.dtype)
    return be.xp.concat([array, zeros], axis=-1)
