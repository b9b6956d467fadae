"""Join a statistic's fast path, which flags the data sets that it cannot answer, to its fallback.

Both are called as ``function(backend, x, *others, **options)``. The rows x are ``(b, n, p)``. Each
other array runs along the batch too, or has a first axis of length 1 if the batch shares it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend import Array, Backend, Tree, copied, tree_map
from .blocks import over_data_sets
from .cholesky_qr import Sample, first_pass, second_pass, typical_mean
from .factorization import Factorization
from .location import Location
from .moments import GroupMoments
from .sums import SHORT
from .tolerances import Tolerance, limits
from .triangular import Triangular

Route = Callable[..., Tree]

_GROUP_SLACK = 8.0
"""How much larger κ² may be for one group's covariance than for the data as a whole.

A small group is ill-conditioned by chance. Its covariance only enters traces, in which rounding
averages out, while `Limits.one_pass` allows for the worst single row.
"""


def with_fallback(
    be: Backend, fast_path: Route, fallback: Route, arrays: Tree, **options: Any
) -> tuple[Tree, bool]:
    """The results, and whether all are known to come from the fast path.

    The fast path returns its results and its flags. It has no derivative, and with no more rows
    than columns it would flag every data set, so those cases take only the fallback.
    """
    if arrays[0].shape[1] <= arrays[0].shape[2] or be.is_differentiated(arrays):
        return fallback_alone(be, fallback, arrays, **options), False
    return _both(be, arrays, fast_path, fallback, options)


def values_with_fallback(
    be: Backend, fast_path: Route, fallback: Route, arrays: Tree, **options: Any
) -> Tree:
    """The results alone, where no derivative of them will be taken."""
    return _both(be, arrays, fast_path, fallback, options)[0]


def fallback_alone(be: Backend, fallback: Route, arrays: Tree, **options: Any) -> Tree:
    """The results of the fallback for all data sets, a block of them at a time."""
    return _of_blocks(be, *_own_and_shared(arrays), route=fallback, options=tuple(options.items()))


def _both(
    be: Backend, arrays: Tree, fast_path: Route, fallback: Route, options: dict[str, Any]
) -> tuple[Tree, bool]:
    (own, shared), fixed = _own_and_shared(arrays), tuple(options.items())
    found, flags = be.map_entries(_of_blocks, (own,), (shared,), route=fast_path, options=fixed)
    if be.any(flags) is False:
        return found, True
    again = (flags, copied(found), _of_blocks, (own,), (shared,))
    return be.recompute_where(*again, route=fallback, options=fixed), False


def _own_and_shared(arrays: Tree) -> tuple[Tree, Tree]:
    """Two trees like `arrays`, each with None for the arrays that the other has."""
    b = arrays[0].shape[0]
    if isinstance(b, int) and b == 1:
        return arrays, None
    own = tree_map(lambda array: None if array.shape[0] == 1 else array, arrays)
    return own, tree_map(lambda array: array if array.shape[0] == 1 else None, arrays)


def _rejoined(own: Tree, shared: Tree) -> Tree:
    if own is None or shared is None:
        return shared if own is None else own
    nodes = list(map(_rejoined, own, shared))
    return type(own)(*nodes) if hasattr(own, "_fields") else tuple(nodes)


def _of_blocks(be: Backend, own: Tree, shared: Tree, *, route: Route, options: Tree) -> Tree:
    def of_block(*block: Tree) -> Tree:
        return route(be, *_rejoined(block, shared), **dict(options))

    _, n, p = own[0].shape
    if be.compiles or be.has_kernels_for(own[0]) or n > SHORT:
        return over_data_sets(be, of_block, *own)
    # Most steps here are on small matrices, so blocks are larger than for passes over the rows.
    return be.map_blocks(of_block, own, cost=n * p // 6 + 8)


class Rows(NamedTuple):
    """The arguments that gave some `moments`."""

    x: Array
    weights: Array | None
    codes: Array | None = None
    beside: Array | None = None


def pooled_root(
    be: Backend, known: GroupMoments, tolerance: Tolerance, rows: Rows | None = None
) -> tuple[Array, Array, Array]:
    """R of the pooled Gram matrix and its inverse, and flags where those are not accurate.

    Given the `rows`, data that are only ill-conditioned get a second pass in place of a flag.
    """
    xp, (count, shift, mean, gram), bound = be.xp, known, limits(be, known.gram, tolerance)
    if shift.shape[1] > 1:
        count, shift = typical_mean(be, count, shift)
        mean = xp.zeros_like(shift)
    upper, inverse, length, second, fallback = first_pass(
        be, gram, count, shift, mean, None, limits=bound
    )
    if rows is None or be.is_traced(second) or (be.on_host(gram) and not be.any(second)):
        return upper, inverse, second | fallback
    x, weights, codes, beside = rows
    if beside is not None:
        if not be.any(second):  # which spares the copy
            return upper, inverse, fallback
        x = xp.concat([x, beside], axis=-1)
    codes = None if shift is known.shift or codes is None else xp.broadcast_to(codes, x.shape[:2])
    location, rank = Location(shift, None, mean, count, length), be.full(x.shape[:1], x.shape[2])
    arrays = (
        Sample(x, weights, None, known, codes),
        Factorization(location, Triangular(inverse, upper), rank),
    )
    inverse, upper, flags = second_pass(be, *arrays, second, fallback, limits=bound, mask=False)
    return upper, inverse, fallback if flags is None else flags


def group_roots(
    be: Backend, known: GroupMoments, tolerance: Tolerance
) -> tuple[Array, Array, Array]:
    """One pass for each group's own Gram matrix, ``(b, c, p, p)``, with flags for any group."""
    xp, (b, c, p) = be.xp, known.shift.shape
    count, shift, mean = (xp.reshape(part, (b * c, 1, part.shape[2])) for part in known[:3])
    gram, bound = xp.reshape(known.gram, (b * c, p, p)), limits(be, known.gram, tolerance)
    bound = bound._replace(one_pass=_GROUP_SLACK * bound.one_pass)
    upper, inverse, _, second, fallback = first_pass(
        be, gram, count, shift, mean, None, limits=bound
    )
    flags = xp.any(xp.reshape(second | fallback, (b, c)), axis=1)
    return xp.reshape(upper, (b, c, p, p)), xp.reshape(inverse, (b, c, p, p)), flags
