"""Every threshold by which the core decides on a fallback, a rank or a tie."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

from .._backend import Array, Backend, DType, Limits

ROUNDING = 8
"""A direction within this many eps of the uncentred column lengths is rounding."""

HALF_PRECISION = 1e-4
"""A level of rounding above this is that of half precision."""

CLEAR = 32.0
"""A residual this many times its noise is surely no tie, even about a mean that is a little off."""

MANY_VARIABLES = 32
"""From this p on, it pays to look for constant columns, and to bound the condition more closely."""


class Tolerance(NamedTuple):
    """What a call says about rank."""

    rtol: float
    stored: tuple[float, ...] = (0.0,)
    """Relative rounding of columns that arrived in a narrower dtype: one value, or one each."""

    def coarsest(self) -> "Tolerance":
        """The same with one level of rounding, for matrices whose columns are not variables."""
        return self._replace(stored=(max(self.stored),))


class Precision(NamedTuple):
    eps: float
    tiny: float
    largest: float  # of values that can be subtracted from each other and inverted


@cache
def _precision(xp: Any, dtype: DType) -> Precision:
    info = xp.finfo(dtype)
    return Precision(float(info.eps), float(info.smallest_normal), float(info.max) / 8)


def precision(be: Backend, array: Array) -> Precision:
    """The floating-point constants of an array's dtype."""
    return _precision(be.xp, array.dtype)


def usable(be: Backend, x: Array) -> Array:
    """Flags for the entries that are finite, and not so large that a difference overflows."""
    return be.xp.abs(x) <= precision(be, x).largest


def at_most_one_row(be: Backend, count: Array) -> Array:
    """Flags for the counts that give no variance. Weights sum to 1 only up to rounding."""
    return count <= 1 + 16 * precision(be, count).eps


def limits(be: Backend, x: Array, tolerance: Tolerance) -> Limits:
    """The thresholds of the fast path for data like `x`."""
    return _limits(precision(be, x), x.shape[-1], tolerance)


@lru_cache(maxsize=256)
def _limits(constants: Precision, p: int, tolerance: Tolerance) -> Limits:
    eps, tiny, _ = constants
    double = eps < 1e-10
    # The largest singular value of unit columns is at most sqrt(p); 2 is a margin.
    reach = 2 * p**0.5
    return Limits(
        # One pass errs by up to 24 eps κ², which must stay under the promised floor.
        one_pass=(1e-12 if double else 5e-5) / (24 * eps),
        drift=16.0,
        floor=tiny / eps**2,
        rtol=tolerance.rtol * reach,
        rounding=max(ROUNDING * eps * reach, 2 * max(tolerance.stored)),
        # A true pivot falls under the tolerance by chance, about as often as the tolerance is
        # large, so only float64 can afford to allow for rounding in earlier steps.
        tie=(16 if double else 3) * eps,
        tie_cap=0.25,
        clear=CLEAR**2,
        computed=ROUNDING * eps * reach,
        many=MANY_VARIABLES,
    )
