"""The support and the inliers of each data set.

Both the rounds of the search and the growth of the inliers go on by fitting some rows and looking
at all of them. They share one loop, so that a compiler meets that fit only once.
"""

from .._backend import HOST, Array, Backend, Tree, jit, tree_map
from .._core.tolerances import Tolerance
from .inliers import first_growth, next_growth
from .rows import Rows, far_out, total, view_from
from .support import first_round, next_round, subset_size, support_of


def support_and_inliers(
    be: Backend, x: Array, weights: Array, *, tolerance: Tolerance, fraction: float | None = None
) -> Tree:
    """Two arrays of flags ``(b, n)``, for finite data with weights ``(b, n)`` and no derivative."""
    present = weights > 0
    if x.shape[0] == 0 or x.shape[1] < 3 or fraction == 1:
        return present, present
    if be is HOST or be.is_traced(weights) or not be.on_host(x):
        return _in_blocks(be, x, weights, tolerance=tolerance, fraction=fraction)
    # NumPy reads the host's memory where it lies, and has nothing to compile for a new shape.
    with HOST.context():
        arrays = be.to_numpy(x), be.to_numpy(weights)
        chosen = _in_blocks(HOST, *arrays, tolerance=tolerance, fraction=fraction)
    return tuple(present & be.asarray(flags) for flags in chosen)


@jit
def _in_blocks(be: Backend, x: Array, weights: Array, **options: Tree) -> Tree:
    def block(x: Array, weights: Array) -> Tree:
        return be.map_entries(_choose, (x, weights), **options)

    # A group of starts holds about as many numbers as 64 rows.
    return be.map_blocks(block, (x, weights), cost=(x.shape[1] + 64) * x.shape[2] // 4)


def _choose(
    be: Backend, x: Array, weights: Array, *, tolerance: Tolerance, fraction: float | None
) -> Tree:
    xp, rows = be.xp, Rows(x, weights, total(be, weights), *far_out(be, x, weights > 0))

    def step(state: Tree) -> Tree:
        found, growth = state
        searching = found.going
        growing = xp.where(growth.inliers, weights, growth.guests)
        view = view_from(be, x, xp.where(searching, found.reference, growing), tolerance)
        found = be.if_any(searching, found, next_round, rows, found, view, fraction=fraction)
        growth = be.if_any(~searching, growth, next_growth, rows, growth, view, found.repeated)
        afresh = first_growth(be, rows, found.subset)
        return found, tree_map(lambda *both: xp.where(searching, *both), afresh, growth)

    start = first_round(be, rows), first_growth(be, rows, weights > 0)
    found, growth = be.loop_while(lambda state: state[1].going, step, start)
    size = subset_size(be, rows.count, growth.rank, fraction)
    return support_of(be, rows, found, size), growth.inliers
