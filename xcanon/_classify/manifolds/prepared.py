"""Linear manifolds, prepared in whitened coordinates. All leading axes are one batch shape."""

from typing import NamedTuple

from ..._backend import Array, Backend, jit, tree_map
from ..._core.covariance import Root
from ..._core.factor import orthonormal
from ..._core.parts import Parts, difference, total
from ..._core.tolerances import ROUNDING, Tolerance, precision

_KEEP_ALL = Tolerance(0.0)


class Screen(NamedTuple):
    """With one covariance, one product of ``y = x - centre`` compares all the manifolds.

    Let z be y whitened, less its nuisance part, Q a manifold's axes and o its point nearest to
    z = 0. Then ``d² = |z|² - gain``, with ``gain = |z Q|² + 2 z·o - |o|²``.
    """

    centre: Parts  # (..., 1, p)
    whiten: Array | None  # (..., p, p), from y to z
    stacked: Array  # (..., (r + 1) * c, p): gives every z Q, axis by axis, then every 2 z·o
    constant: Array  # (..., c, 1), |o|²
    reach: Array  # (..., 1), the furthest whitened offset from the centre


class Manifolds(NamedTuple):
    offsets: Parts  # (..., c, p)
    whiten: Array | None  # (..., 1 or c, p, p); None for Euclidean distance
    axes: Array  # (..., c, p, r), orthonormal or zero, in whitened coordinates
    directions: Array  # (..., c, r, p), the axes in the coordinates of the data
    log_det: Array | None  # (..., c), less a constant, if each has its own covariance
    screen: Screen | None  # if not


def prepare(
    be: Backend,
    bases: Array,
    offsets: Parts,
    rounding_bound: Array,
    nuisance: Array,
    root: Root | None,
    spread: Array | None,
    *,
    own_covariances: bool,
    tolerance: Tolerance,
) -> tuple[Manifolds, Array, Array, Array]:
    """The manifolds, their dimensions ``(..., c)`` and the two results of `nesting`.

    `bases` is ``(..., c, p, r)`` and `nuisance` ``(..., p, q)``. `rounding_bound` is that of the
    offsets. `root` and the standard deviations `spread` have an axis of length 1 or c for the
    manifolds.
    """
    xp = be.xp
    *batch, c, p, _ = bases.shape
    shared = xp.broadcast_to(nuisance[..., None, :, :], (*batch, c, p, nuisance.shape[-1]))
    spans, axes, dims = _orthonormalise(
        be, xp.concat([shared, bases], axis=-1), root, spread, tolerance
    )
    whiten, directions = (None, axes.mT) if root is None else (root.inverse, axes.mT @ root.root)
    if own_covariances:
        assert root is not None and spread is not None
        log_det = _relative_log_det(be, *be.stop_gradient((root.root, spread)))
        manifolds = Manifolds(offsets, whiten, axes, directions, log_det, None)
        return manifolds, dims, be.full(tuple(batch), -1), be.full((*batch, c), False)
    _, ignored, _ = _orthonormalise(be, nuisance[..., None, :, :], root, spread, tolerance)
    screen = _screen(be, *be.stop_gradient((offsets, whiten, axes, ignored)))
    nested = nesting(
        be, *be.stop_gradient((spans, offsets, rounding_bound, spread)), tolerance=tolerance
    )
    return Manifolds(offsets, whiten, axes, directions, None, screen), dims, *nested


@jit
def _relative_log_det(be: Backend, root: Array, spread: Array) -> Array:
    """Log determinants ``(..., c)`` in units that the classes share, so that theirs do not matter.

    Those that agree up to rounding are made equal, so that the rounding cannot break a tie.
    """
    xp = be.xp
    logs = 2 * xp.log(xp.linalg.diagonal(root) / xp.max(spread[..., 0, :], axis=-2, keepdims=True))
    log_det = xp.sum(logs, axis=-1)
    rounding = ROUNDING * precision(be, logs).eps * xp.sum(1 + xp.abs(logs), axis=-1, keepdims=True)
    equal = xp.abs(log_det[..., None] - log_det[..., None, :]) <= rounding
    return xp.take_along_axis(log_det, xp.argmax(xp.astype(equal, xp.int8), axis=-1), axis=-1)


def _orthonormalise(
    be: Backend, columns: Array, root: Root | None, spread: Array | None, tolerance: Tolerance
) -> tuple[Array, Array, Array]:
    """Bases that are orthonormal in standard units and in whitened coordinates, and the rank."""
    # Rank is decided before whitening, which would magnify the columns' rounding.
    spans, _, rank = orthonormal(be, columns if spread is None else columns / spread.mT, tolerance)
    white = spans if root is None or spread is None else (spread.mT * root.inverse).mT @ spans
    # A second factorisation also leaves the axes orthonormal to working precision.
    return spans, orthonormal(be, white, _KEEP_ALL)[0], rank


def centre_of(be: Backend, points: Parts) -> Parts:
    """A point ``(..., 1, p)`` among the ``(..., c, p)``. One that is far off does not move it."""
    c = points[0].shape[-2]
    return (be.xp.sort(be.stop_gradient(total(points)), axis=-2)[..., c // 2 : c // 2 + 1, :],)


def off_axes(rows: Array, axes: Array) -> Array:
    """The part of each row that is perpendicular to orthonormal `axes`."""
    return rows - (rows @ axes) @ axes.mT


@jit
def _screen(
    be: Backend, offsets: Parts, whiten: Array | None, axes: Array, ignored: Array
) -> Screen:
    xp = be.xp
    *batch, c, p, r = axes.shape
    centre = centre_of(be, offsets[:1])
    points = difference(be, offsets, centre)
    if whiten is not None:
        whiten = whiten[..., 0, :, :]
        points = points @ whiten
    reach = xp.max(xp.linalg.vector_norm(points, axis=-1), axis=-1, keepdims=True)
    points = off_axes(points[..., None, :], axes)[..., 0, :]
    by_axis = xp.reshape(xp.moveaxis(axes, -1, -3), (*batch, r * c, p))
    stacked = xp.concat([by_axis, 2 * points], axis=-2)
    # The axes hold the nuisance too, so removing it first only saves repairs. That is not worth
    # a p x p matrix to wide data that have none.
    if ignored.shape[-1] and (whiten is not None or p <= max(stacked.shape[-2], 64)):
        whiten = off_axes(
            be.eye(p, axes.dtype) if whiten is None else whiten, ignored[..., 0, :, :]
        )
    if whiten is not None:
        stacked = stacked @ whiten.mT
    return Screen(centre, whiten, stacked, be.squares(points)[..., None], reach)


def of_manifold(be: Backend, array: Array, index: int, axis: int) -> Array:
    """One manifold's entry along a negative `axis`, which has length 1 if all share it."""
    return array[(..., index if array.shape[axis] > 1 else 0, *[slice(None)] * (-1 - axis))]


@jit
def nesting(
    be: Backend,
    spans: Array,
    offsets: Parts,
    rounding_bound: Array,
    spread: Array | None,
    *,
    tolerance: Tolerance,
) -> tuple[Array, Array]:
    """The first nested pair ``(...)``, and flags ``(..., c)`` for repeats of an earlier manifold.

    The pair is ``i * c + j`` if manifold i lies inside manifold j, and -1 if there is none.
    """
    xp = be.xp
    *batch, c, _, _ = spans.shape
    unit = 1.0 if spread is None else spread[..., 0, :, :]
    allowed = max(ROUNDING * precision(be, spans).eps, *tolerance.stored, tolerance.rtol)

    def inside(j: int) -> Array:
        outer = of_manifold(be, spans, j, -3)
        leak = off_axes(spans.mT, outer[..., None, :, :])
        origin = tree_map(lambda part: of_manifold(be, part, j, -2)[..., None, :], offsets)
        gap = difference(be, offsets, origin) / unit
        # Each variable answers for its own rounding, so that a large one hides no gap in another.
        moved = (
            xp.where(
                gap == 0, 0.0, rounding_bound + of_manifold(be, rounding_bound, j, -2)[..., None, :]
            )
            / unit
        )
        slack = moved + (moved @ xp.abs(outer)) @ xp.abs(outer).mT
        slack = slack + allowed * xp.max(xp.abs(gap), axis=-1, keepdims=True)
        return (
            xp.all(xp.abs(leak) <= allowed, axis=(-2, -1))
            & xp.all(xp.abs(off_axes(gap, outer)) <= slack, axis=-1)
            & (be.arange(c) != j)
        )

    within, index = be.map_range(inside, c), be.arange(c)
    pairs = xp.reshape(within, (*batch, c * c))
    first = xp.where(xp.any(pairs, axis=-1), xp.argmax(xp.astype(pairs, xp.int8), axis=-1), -1)
    return first, xp.any(within & within.mT & (index < index[:, None]), axis=-1)


def solve_constraints(
    be: Backend, constraints: Array, values: Array, spread: Array | None, tolerance: Tolerance
) -> tuple[Array, Array, Array, Array]:
    """Solve ``constraints @ mean = values``: bases, offsets, their rounding, and flags if solved.

    `constraints` is ``(..., c, m, p)``, `values` ``(..., c, m)`` and `spread` ``(..., ·, 1, p)``.
    """
    xp, p = be.xp, constraints.shape[-1]
    scaled = constraints if spread is None else constraints * spread
    rough, first, rank = orthonormal(be, scaled.mT, tolerance)
    normals, second, _ = orthonormal(be, rough, _KEEP_ALL)
    point = values[..., None, :] @ first @ second @ normals.mT
    # One refinement leaves a residual of the size of rounding, however ill conditioned the rows.
    point = point + (values[..., None, :] - point @ scaled.mT) @ first @ second @ normals.mT

    # Projecting a fixed basis of the complement makes it follow the constraints smoothly.
    fixed = be.stop_gradient(normals)
    kept, vectors = be.eigh(fixed @ fixed.mT)
    free = off_axes(xp.where(kept[..., None] < 0.5, vectors.mT, 0.0), normals)
    width = p
    while width and be.any(rank <= p - width) is False:
        width -= 1
    free = free[..., :width, :]

    miss = xp.abs((point @ scaled.mT)[..., 0, :] - values)
    size = xp.sum(xp.abs(scaled), axis=-1) * xp.max(xp.abs(point), axis=-1) + xp.abs(values)
    solvable = xp.all(miss <= max(tolerance.rtol, precision(be, point).eps ** 0.5) * size, axis=-1)
    largest = xp.max(xp.abs(point), axis=-1, keepdims=True)
    rounding_bound = xp.broadcast_to(max(tolerance.rtol, *tolerance.stored) * largest, point.shape)
    if spread is not None:
        free, point, rounding_bound = free * spread, point * spread, rounding_bound * spread
    return free.mT, point[..., 0, :], rounding_bound[..., 0, :], solvable
