"""Join a statistic's fast path, which flags the data sets that it cannot answer, to its fallback.

Both are called as ``function(backend, x, *others, **options)``. The rows x are ``(b, n, p)``. Each
other array runs along the batch too, or has a first axis of length 1 if the batch shares it.
If the rows are `Shared`, so is what the fast path gets, and the fallback gets plain arrays.
"""

from collections.abc import Callable
from typing import Any

from .._backend import Array, Backend, Tree, copied, tree_map
from .blocks import over_data_sets
from .shared import Shared, expanded, recompute_rows
from .sums import SHORT

Route = Callable[..., Tree]


def with_fallback(
    be: Backend,
    fast_path: Route,
    fallback: Route,
    arrays: Tree,
    *,
    values_only: bool = False,
    **options: Any,
) -> tuple[Tree, bool]:
    """The results, and whether all are known to come from the fast path.

    The fast path returns its results and its flags. It has no derivative, and with no more rows
    than columns it would flag every data set, so those cases take only the fallback. A caller that
    supplies the derivative itself asks for `values_only`.
    """
    _, n, p = arrays[0].shape
    if not values_only and (n <= p or be.is_differentiated(arrays)):
        return fallback_alone(be, fallback, arrays, **options), False
    if isinstance(arrays[0], Shared):
        found, flags = fast_path(be, *arrays, **options)
        if be.any(flags) is False:
            return found, True
        return recompute_rows(be, flags, copied(found), fallback, arrays, **options), False
    (own, shared), fixed = _own_and_shared(arrays), tuple(options.items())
    found, flags = be.map_entries(_of_blocks, (own,), (shared,), route=fast_path, options=fixed)
    if be.any(flags) is False:
        return found, True
    again = (flags, copied(found), _of_blocks, (own,), (shared,))
    return be.recompute_where(*again, route=fallback, options=fixed), False


def with_smooth_fast_path(
    be: Backend, fast_path: Route, fallback: Route, arrays: Tree, **options: Any
) -> tuple[Tree, bool]:
    """`with_fallback` for a fast path that has a derivative, and so can serve under a trace too.

    That compiles both. It is for a fast path that is the more accurate of the two where it answers.
    """
    _, n, p = arrays[0].shape
    if n <= p or not be.is_differentiated(arrays):
        return with_fallback(be, fast_path, fallback, arrays, **options)
    arrays = expanded(be, arrays)
    constants = be.stop_gradient(arrays)
    flags = fast_path(be, *constants, **options)[1]
    # A flagged data set may give NaN, which must not reach its gradient.
    found = fast_path(be, *_where(be, flags, constants, arrays), **options)[0]
    fixed = {"route": fallback, "options": tuple(options.items())}
    return be.if_any(flags, found, _with_flagged_redone, flags, found, arrays, **fixed), False


def _with_flagged_redone(
    be: Backend, flags: Array, found: Tree, arrays: Tree, *, route: Route, options: Tree
) -> Tree:
    return _where(be, flags, fallback_alone(be, route, arrays, **dict(options)), found)


def _where(be: Backend, flags: Array, flagged: Tree, others: Tree) -> Tree:
    def chosen(one: Array, other: Array) -> Array:
        if one is other:
            return one
        return be.xp.where(be.xp.reshape(flags, (-1,) + (1,) * (one.ndim - 1)), one, other)

    return tree_map(chosen, flagged, others)


def fallback_alone(be: Backend, fallback: Route, arrays: Tree, **options: Any) -> Tree:
    """The results of the fallback for all data sets, a block of them at a time."""
    arrays = expanded(be, arrays)
    return _of_blocks(be, *_own_and_shared(arrays), route=fallback, options=tuple(options.items()))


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
    if shared is None:  # one data set
        with be.blockwise(own[0]):
            return route(be, *own, **dict(options))

    def of_block(*block: Tree) -> Tree:
        return route(be, *_rejoined(block, shared), **dict(options))

    _, n, p = own[0].shape
    if be.compiles or be.has_kernels_for(own[0]) or n > SHORT:
        return over_data_sets(be, of_block, *own)
    # Most steps here are on small matrices. Blocks larger than for passes over the rows make a
    # batch of short data sets up to 1.5 times as fast.
    return be.map_blocks(of_block, own, cost=n * p // 6 + 8)
