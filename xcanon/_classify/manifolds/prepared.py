"""Linear manifolds, prepared in whitened coordinates. All leading axes are one batch shape."""

from typing import NamedTuple

from ..._backend import Array, Backend, jit
from ..._core.factor import orthonormal
from ..._core.parts import Parts, difference, total
from ..._core.spans import off_axes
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
    units: Array | None = None  # (..., 1, p), from `unit_lengths`, for `screen_nearest` alone


class Manifolds(NamedTuple):
    """Manifold j passes through ``offsets[j]`` along the rows of ``directions[j]``."""

    offsets: Parts  # (..., c, p)
    whiten: Array | None  # (..., 1 or c, p, p); None for Euclidean distance
    axes: Array  # (..., c, p, r), orthonormal or zero, in whitened coordinates
    directions: Array  # (..., c, r, p), the axes in the coordinates of the data
    log_det: Array | None = None  # (..., c), less a constant, if each has its own covariance
    screen: Screen | None = None  # if they share one covariance


def assemble(
    be: Backend,
    offsets: Parts,
    whiten: Array | None,
    root: Array | None,
    axes: Array,
    nuisance: Array,
    *,
    own_covariances: bool,
) -> Manifolds:
    """The manifolds, with all that scoring needs computed once.

    ``root.mT @ root`` is the covariance, and `whiten` is the inverse of the triangular `root`.
    `nuisance` ``(..., 1, p, q)`` holds orthonormal directions that are among every manifold's axes.
    """
    directions = axes.mT if root is None else axes.mT @ root
    if own_covariances:
        log_det = _relative_log_det(be, be.stop_gradient(root))
        return Manifolds(offsets, whiten, axes, directions, log_det, None)
    screen = screen_of(be, *be.stop_gradient((offsets, whiten, axes, nuisance)))
    if whiten is not None:
        screen = screen._replace(units=unit_lengths(be, be.stop_gradient(whiten[..., 0, :, :])))
    return Manifolds(offsets, whiten, axes, directions, None, screen)


@jit
def _relative_log_det(be: Backend, root: Array) -> Array:
    """Log determinants ``(..., c)`` in units that the classes share, so that theirs do not matter.

    Those that agree up to rounding are made equal, so that the rounding cannot break a tie.
    """
    xp, size = be.xp, be.xp.abs(root)
    logs = 2 * xp.log(xp.linalg.diagonal(size) / xp.max(size, axis=(-3, -2))[..., None, :])
    log_det = xp.sum(logs, axis=-1)
    rounding = ROUNDING * precision(be, logs).eps * xp.sum(1 + xp.abs(logs), axis=-1, keepdims=True)
    equal = xp.abs(log_det[..., None] - log_det[..., None, :]) <= rounding
    return xp.take_along_axis(log_det, xp.argmax(xp.astype(equal, xp.int8), axis=-1), axis=-1)


def orthonormal_axes(
    be: Backend,
    columns: Array,
    whiten: Array | None,
    deviations: Array | None,
    tolerance: Tolerance,
) -> tuple[Array, Array, Array]:
    """Bases that are orthonormal in standard deviations and in whitened coordinates; the rank."""
    # Rank is decided before whitening, which would magnify the columns' rounding.
    standard = columns if deviations is None else columns / deviations.mT
    spans, _, rank = orthonormal(be, standard, tolerance)
    white = spans if deviations is None else (deviations.mT * whiten).mT @ spans
    # A second factorisation also leaves the axes orthonormal to working precision.
    return spans, orthonormal(be, white, _KEEP_ALL)[0], rank


def centre_of(be: Backend, points: Parts) -> Parts:
    """A point ``(..., 1, p)`` among the ``(..., c, p)``. One that is far off does not move it."""
    c = points[0].shape[-2]
    return (be.xp.sort(be.stop_gradient(total(points)), axis=-2)[..., c // 2 : c // 2 + 1, :],)


@jit
def unit_lengths(be: Backend, whiten: Array | None) -> Array | None:
    """The length that a unit of each variable has after whitening, ``(..., 1, p)``."""
    if whiten is None:
        return None
    peak = be.xp.max(be.xp.abs(whiten), axis=-1, keepdims=True)  # its square may be out of range
    return peak.mT * be.xp.sqrt(be.squares(whiten / peak))[..., None, :]


@jit
def screen_of(
    be: Backend,
    offsets: Parts,
    whiten: Array | None,
    axes: Array,
    nuisance: Array,
    share: Array | None = None,
) -> Screen:
    """With a `share` ``(..., c)``, that much of the square along a manifold adds to its d²."""
    xp = be.xp
    *batch, c, p, r = axes.shape
    centre = centre_of(be, offsets)
    points = difference(be, offsets, centre)
    if whiten is not None:
        whiten = whiten[..., 0, :, :]
        points = be.product(points, whiten)
    reach = xp.sqrt(xp.max(be.squares(points), axis=-1, keepdims=True))
    whole = points[..., None, :]
    points = off_axes(whole, axes)[..., 0, :] if r else points
    constant = be.squares(points)[..., None]
    if share is not None:
        along, share = whole @ axes, share[..., None]
        points = points + share * (along @ axes.mT)[..., 0, :]
        constant, axes = constant + share * be.squares(along), axes * xp.sqrt(1 - share)[..., None]
    by_axis = xp.reshape(xp.moveaxis(axes, -1, -3), (*batch, r * c, p))
    stacked = xp.concat([by_axis, 2 * points], axis=-2) if r else 2 * points
    # The axes hold the nuisance too, so removing it first only spares rows the fallback. That is
    # not worth a p x p matrix to wide data that have none.
    if nuisance.shape[-1] and (whiten is not None or p <= max(stacked.shape[-2], 64)):
        whiten = off_axes(
            be.eye(p, axes.dtype) if whiten is None else whiten, nuisance[..., 0, :, :]
        )
    if whiten is not None:
        stacked = be.product(stacked, whiten.mT)
    return Screen(centre, whiten, stacked, constant, reach)


def of_manifold(array: Array, index: int, axis: int) -> Array:
    """One manifold's entry along a negative `axis`, which has length 1 if all share it."""
    return array[(..., index if array.shape[axis] > 1 else 0, *[slice(None)] * (-1 - axis))]


def offset_of(offsets: Parts, index: int) -> Parts:
    """One manifold's offset, as a row ``(..., 1, p)``."""
    return tuple(of_manifold(part, index, -2)[..., None, :] for part in offsets)


def first_flag(be: Backend, flags: Array) -> Array:
    """The position of the first flag that is set along the last axis, or -1."""
    xp = be.xp
    return xp.where(xp.any(flags, axis=-1), xp.argmax(xp.astype(flags, xp.int8), axis=-1), -1)


@jit
def nesting(
    be: Backend,
    spans: Array,
    offsets: Parts,
    rounding_bound: Array,
    deviations: Array | None,
    *,
    tolerance: Tolerance,
) -> tuple[Array, Array]:
    """The first nested pair ``(...)``, and flags ``(..., c)`` for repeats of an earlier manifold.

    The pair is ``i * c + j`` if manifold i lies inside manifold j, and -1 if there is none.
    """
    xp = be.xp
    *batch, c, _, _ = spans.shape
    unit = 1.0 if deviations is None else deviations[..., 0, :, :]
    allowed = max(ROUNDING * precision(be, spans).eps, *tolerance.stored, tolerance.rtol)

    def inside(j: int) -> Array:
        outer = of_manifold(spans, j, -3)
        leak = off_axes(spans.mT, outer[..., None, :, :])
        gap = difference(be, offsets, offset_of(offsets, j)) / unit
        # Each variable answers for its own rounding, so that a large one hides no gap in another.
        both = rounding_bound + of_manifold(rounding_bound, j, -2)[..., None, :]
        moved = xp.where(gap == 0, 0.0, both) / unit
        slack = moved + (moved @ xp.abs(outer)) @ xp.abs(outer).mT
        slack = slack + allowed * xp.max(xp.abs(gap), axis=-1, keepdims=True)
        return (
            xp.all(xp.abs(leak) <= allowed, axis=(-2, -1))
            & xp.all(xp.abs(off_axes(gap, outer)) <= slack, axis=-1)
            & (be.arange(c) != j)
        )

    within, index = be.map_range(inside, c), be.arange(c)
    first = first_flag(be, xp.reshape(within, (*batch, c * c)))
    return first, xp.any(within & within.mT & (index < index[:, None]), axis=-1)


def solve_constraints(
    be: Backend, constraints: Array, values: Array, deviations: Array | None, tolerance: Tolerance
) -> tuple[Array, Array, Array, Array]:
    """Solve ``constraints @ mean = values``: bases, offsets, their rounding, and flags if solved.

    `constraints` is ``(..., c, m, p)``, `values` ``(..., c, m)`` and `deviations`
    ``(..., 1 or c, 1, p)``.
    """
    xp, p = be.xp, constraints.shape[-1]
    scaled = constraints if deviations is None else constraints * deviations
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
    if deviations is not None:
        free, point, rounding_bound = (rows * deviations for rows in (free, point, rounding_bound))
    return free.mT, point[..., 0, :], rounding_bound[..., 0, :], solvable
