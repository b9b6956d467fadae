"""The span of the fitted rows, and the test of whether other rows lie in it."""

from typing import NamedTuple

from .._backend import Array, Backend
from .location import Location, centred
from .spans import off_axes
from .sums import reciprocal
from .tolerances import ROUNDING, precision


class RowSpan(NamedTuple):
    """Both fields are None in a fit that serves only its own rows."""

    basis: Array = None
    """``(p, m)``: an orthonormal basis of the rows of ``y / noise``."""
    noise: Array = None
    """``(1, p)``: the length under which a column of y counts as zero."""

    @property
    def is_everything(self) -> bool:
        """Whether it needs no basis, since a ridge leaves no relation but constant variables."""
        return bool(self.basis.shape[-1] == 0)


def off_span(
    be: Backend,
    x: Array,
    location: Location,
    span: RowSpan,
    rank: Array,
    leverage: Array,
    stored: Array | None,
) -> Array:
    """`Factorization.off_span`, at any rank."""
    xp, scale, (basis, noise) = be.xp, location.scale, span
    y, varies = centred(be, x, location), location.length > 0
    rounding = ROUNDING * precision(be, x).eps * xp.abs(x)
    rounding = rounding if stored is None else xp.maximum(rounding, stored)
    rounding = rounding if scale is None else rounding * scale
    constant_moved = xp.any(~varies & (xp.abs(y) > noise + rounding), axis=-1)
    if span.is_everything:
        return constant_moved

    per_noise = reciprocal(be, noise, varies)
    y = y * per_noise
    residual = xp.linalg.vector_norm(off_axes(y, basis), axis=-1)
    # A relation that is known to within the noise is less certain far from the data.
    allowed = xp.sqrt(xp.where(leverage > 1, leverage, 1.0))
    allowed = allowed + xp.linalg.vector_norm(rounding * per_noise, axis=-1)
    related = rank[..., None] < xp.count_nonzero(varies, axis=-1)
    return constant_moved | (related & (residual > allowed))
