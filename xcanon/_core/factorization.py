"""The affine map that takes a data set to an orthonormal basis of its centred columns."""

from typing import NamedTuple

from .._backend import Array, Backend, RowMap, jit
from .moments import over_rows
from .tolerances import ROUNDING, precision


class Relations(NamedTuple):
    """What a frame that follows the variables knows of the dependence among them."""

    response: Array
    """``(b, p, m)``: gives the same basis as `transform`, from the variables that add something."""
    placement: Array | None
    """``(b, p, m)``: 1 where a variable owns a column of the basis. None if it owns its own."""
    root: Array
    """``(b, ·, p)``: has the Gram matrix of y, dropped directions included."""
    span: Array | None
    """``(b, p, m)``: orthonormal basis of the rows of ``y / noise``. None if a ridge fills it."""
    noise: Array
    """``(b, 1, p)``: the length under which a column of y counts as zero."""


class Factorization(NamedTuple):
    """With ``y = (x - shift) * scale - mean``, the basis is ``z = y @ transform``.

    Its m columns are orthonormal under the weights, or zero, and ``y = z @ loadings``.
    """

    shift: Array  # (b, 1, p)
    scale: Array | None  # (b, 1, p); None stands for 1
    mean: Array  # (b, 1, p)
    count: Array  # (b, 1, 1), the sum of the weights
    length: Array  # (b, 1, p), of the columns of y; 0 for a constant
    transform: Array  # (b, p, m)
    loadings: Array  # (b, m, p)
    rank: Array  # (b,)
    relations: Relations | None = None


def reciprocal(be: Backend, values: Array, wanted: Array) -> Array:
    """``1 / values`` where `wanted`, else 0, with no NaN in the derivative."""
    return be.xp.where(wanted, 1 / be.xp.where(wanted, values, 1.0), 0.0)


def row_map(frame: Factorization, matrix: Array | None = None) -> RowMap:
    """The map from rows to y, or to ``y @ matrix``."""
    return RowMap(frame.shift, frame.scale, frame.mean, matrix)


def centred(be: Backend, x: Array, frame: Factorization) -> Array:
    """The rows y of `x`."""
    return be.mapped(x, row_map(frame))


def with_scale(be: Backend, frame: Factorization) -> Factorization:
    """The same frame, with a scale of 1 written out where None stood for it."""
    return frame._replace(scale=be.xp.ones_like(frame.mean)) if frame.scale is None else frame


def uncentred_length(be: Backend, frame: Factorization) -> Array:
    """Column lengths before centring, on the scale of y. They set the size of its rounding."""
    location = (frame.shift if frame.scale is None else frame.shift * frame.scale) + frame.mean
    return be.xp.sqrt(frame.length * frame.length + frame.count * (location * location))


def noise_of(
    be: Backend, frame: Factorization, rounding: Array, largest: Array, rtol: float
) -> Array:
    """The length under which each column of y counts as zero, ``(b, 1, p)``.

    `rounding` is that of the stored numbers, and `largest` the largest singular value of the
    columns scaled to unit length.
    """
    xp, whole = be.xp, uncentred_length(be, frame)
    # Rounding in a factorisation grows with the largest singular value of y / (uncentred length).
    share = xp.max(frame.length * reciprocal(be, whole, frame.length > 0), axis=-1, keepdims=True)
    computed = ROUNDING * precision(be, whole).eps * largest * share * whole
    return xp.maximum(xp.maximum(rounding, computed), rtol * largest * frame.length)


def amplification(be: Backend, length: Array, transform: Array) -> Array:
    """Squared Frobenius norm of the map to the basis from columns scaled by `length`, ``(b,)``."""
    b, p, m = transform.shape
    scaled = be.xp.reshape(length.mT * transform, (b, p * m))
    return be.squares(scaled)


def rounding_bound(be: Backend, frame: Factorization) -> Array:
    """How far rounding in a product can set equal rows apart, over their length, ``(b,)``."""
    growth = be.xp.sqrt(amplification(be, frame.length, frame.transform)) + 1
    return 2 * precision(be, growth).eps * frame.length.shape[-1] ** 0.5 * growth


@jit
def apply(be: Backend, x: Array, frame: Factorization, matrix: Array) -> Array:
    """``y @ matrix`` for the rows of `x`."""
    to_result = row_map(frame, matrix)
    fused = be.fused_apply(x, to_result)
    return over_rows(be, lambda x: be.mapped(x, to_result), x) if fused is None else fused


def with_full_rank_relations(be: Backend, frame: Factorization) -> Factorization:
    """Fill in the relations of a frame of rank p: there are none to break. Nothing is copied."""
    identity = be.eye(frame.length.shape[-1], frame.mean.dtype)
    span = be.xp.broadcast_to(identity, frame.transform.shape)
    relations = Relations(frame.transform, None, frame.loadings, span, frame.length)
    return frame._replace(relations=relations)


@jit
def leaves_span(
    be: Backend, x: Array, frame: Factorization, leverage: Array, stored: Array | None = None
) -> Array:
    """Flags for the rows of `x` that break a relation of the fitted data, ``(..., n)``.

    `stored` is the rounding that the entries had when they arrived.
    """
    xp, relations = be.xp, frame.relations
    assert relations is not None
    y, live = centred(be, x, frame), frame.length > 0
    rounding = ROUNDING * precision(be, x).eps * xp.abs(x)
    rounding = rounding if stored is None else xp.maximum(rounding, stored)
    rounding = rounding if frame.scale is None else rounding * frame.scale
    moved = xp.any(~live & (xp.abs(y) > relations.noise + rounding), axis=-1)
    if relations.span is None:
        return moved

    per_noise = reciprocal(be, relations.noise, live)
    y = y * per_noise
    residual = y - (y @ relations.span) @ relations.span.mT
    # A relation known to within the noise is less certain far from the data.
    reach = xp.sqrt(xp.where(leverage > 1, leverage, 1.0))
    allowed = reach + xp.linalg.vector_norm(rounding * per_noise, axis=-1)
    related = frame.rank < xp.count_nonzero(live, axis=-1)[..., 0]
    return moved | (related[..., None] & (xp.linalg.vector_norm(residual, axis=-1) > allowed))
