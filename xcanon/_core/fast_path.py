"""Join a statistic's fast path, which flags the data sets that it cannot answer, to its fallback.

Both are called as ``function(backend, x, *others, **options)``. The rows x are ``(b, n, p)``. Each
other array runs along the batch too, or has a first axis of length 1 if the batch shares it.
"""

from collections.abc import Callable
from typing import Any

from .._backend import Array, Backend, Tree, copied, tree_map
from .blocks import over_data_sets
from .cholesky_qr import first_pass, typical_mean
from .moments import GroupMoments
from .tolerances import Tolerance, limits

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

    The fast path returns its results and its flags. It has no derivative, and a traced program
    would have to compile both routes, so those cases take only the fallback.
    """
    if be.is_differentiated(arrays):
        return in_blocks(be, fallback, arrays, **options), False
    return _both(be, arrays, fast_path, fallback, options)


def without_derivative(
    be: Backend, fast_path: Route, fallback: Route, arrays: Tree, **options: Any
) -> Tree:
    """The results alone, where no derivative of them will be taken."""
    return _both(be, arrays, fast_path, fallback, options)[0]


def in_blocks(be: Backend, function: Route, arrays: Tree, **options: Any) -> Tree:
    """Take a block of the data sets at a time, with no copy of what they share."""
    return _of_blocks(be, *_own_and_shared(arrays), route=function, options=tuple(options.items()))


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

    return over_data_sets(be, of_block, *own)


def pooled_root(
    be: Backend, known: GroupMoments, tolerance: Tolerance
) -> tuple[Array, Array, Array]:
    """R of the pooled Gram matrix and its inverse, and flags where one pass is not enough."""
    count, shift, mean, gram = known
    if shift.shape[1] > 1:
        count, shift = typical_mean(be, count, shift)
        mean = be.xp.zeros_like(shift)
    bound = limits(be, gram, tolerance)
    upper, inverse, _, second, fallback = first_pass(
        be, gram, count, shift, mean, None, limits=bound
    )
    return upper, inverse, second | fallback


def group_roots(
    be: Backend, known: GroupMoments, tolerance: Tolerance
) -> tuple[Array, Array, Array]:
    """The same for each group's own Gram matrix, ``(b, c, p, p)``, with flags for any group."""
    xp, (b, c, p) = be.xp, known.shift.shape
    count, shift, mean = (xp.reshape(part, (b * c, 1, part.shape[2])) for part in known[:3])
    gram, bound = xp.reshape(known.gram, (b * c, p, p)), limits(be, known.gram, tolerance)
    bound = bound._replace(one_pass=_GROUP_SLACK * bound.one_pass)
    upper, inverse, _, second, fallback = first_pass(
        be, gram, count, shift, mean, None, limits=bound
    )
    flags = xp.any(xp.reshape(second | fallback, (b, c)), axis=1)
    return xp.reshape(upper, (b, c, p, p)), xp.reshape(inverse, (b, c, p, p)), flags
