"""The four criteria of a multivariate linear hypothesis, and their laws.

A *score* grows with the effect: it is the statistic, except that Wilks's is ``-log Λ``. A *root*
is an eigenvalue of ``inv(E) @ H``, which is ``θ / (1 - θ)`` for a squared canonical correlation θ.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np

from ..._backend import HOST, Array, Backend, backend_of
from ..._core.special.tails import f_log_tail
from ..angles import odds
from .closer_laws import CLOSER_LAWS, Law
from .largest_root import largest_root_log_tail

Test: TypeAlias = Literal["pillai", "wilks", "hotelling_lawley", "roy"]
TESTS = get_args(Test)

Result = TypeVar("Result")


class Dimensions(NamedTuple):
    """Floats of one shape. They are on the host, with shape ``(1,)``, if shapes alone give them."""

    rank: Array  # of the responses, after the covariates
    hypothesis: Array  # degrees of freedom
    error: Array


def criterion_for(test: str, *, roots: int) -> str:
    """With one root, Roy's criterion is the Hotelling-Lawley trace, whose F law is exact."""
    return "hotelling_lawley" if test == "t2" or (test == "roy" and roots == 1) else test


def shared_dimensions(be: Backend, x: Array, rank: int, hypothesis: int, error: int) -> Dimensions:
    """Those of a whole batch like `x`."""
    return Dimensions(
        *np.array([[rank], [hypothesis], [error]], f"f{be.xp.finfo(x.dtype).bits // 8}")
    )


def cached(
    function: Callable[[str, Dimensions], Result],
) -> Callable[[str, Dimensions], Result]:
    """Cache the results for dimensions that a batch shares: they cost more than a small test."""

    @lru_cache(maxsize=256)
    def of_numbers(test: str, dtype: Any, *size: float) -> Result:
        return function(test, Dimensions(*np.array(size, dtype)[:, None]))

    @wraps(function)
    def call(test: str, size: Dimensions) -> Result:
        if all(type(one) is np.ndarray and one.shape == (1,) for one in size):
            return of_numbers(test, size.rank.dtype, *(one.item() for one in size))
        return function(test, size)

    return call


class Score(NamedTuple):
    value: Array
    rest: Array | None = None
    """For Pillai's V out of a possible s, ``s - V`` without cancellation."""


def pillai_trace(be: Backend, cross: Array) -> Array:
    """``V = Σ θ``: the sum of squares of a matrix whose singular values are the cosines.

    `cross` is ``(b, k, q)``, or ``(b, k, q, r)`` for r permutations.
    """
    b, k, q, *r = cross.shape
    return be.squares(be.xp.reshape(cross, (b, k * q, *r)), axis=-2 if r else -1)


def from_roots(be: Backend, test: str, roots: Array) -> Array:
    """The score of each other criterion, from the descending roots λ, ``(b, s)``."""
    if test == "wilks":  # -log Λ, for Λ = Π 1 / (1 + λ)
        return be.xp.sum(be.xp.log1p(roots), axis=-1)
    if test == "hotelling_lawley":  # Σ λ
        return be.xp.sum(roots, axis=-1)
    return roots[:, 0]  # Roy's largest root


@cached
def degrees_of_freedom(test: str, size: Dimensions) -> tuple[Array, Array]:
    """Those of the F statistic, as R has them, on the library of `size`."""
    xp = backend_of(size.rank).xp
    p, q, v = size
    if test == "roy":
        return xp.maximum(p, q), v - xp.maximum(p, q) + q
    s = xp.minimum(p, q)
    if test == "pillai":
        return p * q, s * (v - p + s)
    if test == "hotelling_lawley":  # Pillai and Samson
        return p * q, s * (v - p - 1) + 2
    return p * q, (v - (p - q + 1) / 2) * _rao_power(p, q) - (p * q - 2) / 2


def _rao_power(p: Array, q: Array) -> Array:
    xp, several = backend_of(p).xp, (p > 1) & (q > 1)
    squared = ((p * q) ** 2 - 4) / xp.where(several, p * p + q * q - 5, 1.0)
    return xp.sqrt(xp.where(several, squared, 1.0))


@cached
def _to_f(test: str, size: Dimensions) -> tuple[Array, Array]:
    """The number of roots, or Rao's power for Wilks's Λ; and the factor from odds to F."""
    xp, (df1, df2) = backend_of(size.rank).xp, degrees_of_freedom(test, size)
    s = xp.minimum(size.rank, size.hypothesis)
    df1 = df1 * s if test == "hotelling_lawley" else df1
    return _rao_power(*size[:2]) if test == "wilks" else s, df2 / xp.where(df1 > 0, df1, 1.0)


def f_ratio(be: Backend, test: str, score: Score, size: Dimensions) -> Array:
    """The F statistic of a score."""
    value, (s, factor) = score.value, _to_f(test, size)
    if test == "pillai":
        value = odds(be, value, be.asarray(s) - value if score.rest is None else score.rest)
    elif test == "wilks":
        value = be.xp.expm1(value / be.asarray(s))
    return value * be.asarray(factor)


@cached
def _law(test: str, size: Dimensions) -> Law:
    """R's F law where it holds its level, and otherwise a closer one."""
    own, (df1, df2) = backend_of(size.rank), degrees_of_freedom(test, size)
    law = CLOSER_LAWS[test](own, *size, df2)
    if own is HOST and not law.needed.any():
        return Law(law.needed, df1, df2)
    df1, df2 = own.xp.where(law.needed, law.df1, df1), own.xp.where(law.needed, law.df2, df2)
    return law._replace(df1=df1, df2=df2)


def log_pvalue(
    be: Backend, test: str, score: Score, size: Dimensions, f: Array | None = None
) -> Array:
    """The dimensions alone choose the law, never the values. Give `f` if it is at hand."""
    if test == "roy":
        return largest_root_log_tail(be, score.value, *size)
    f, law = f_ratio(be, test, score, size) if f is None else f, _law(test, size)
    if law.scale is not None:
        needed, shift, scale = map(be.asarray, (law.needed, law.shift, law.scale))
        f = be.xp.where(needed, (score.value - shift) / scale, f)
    return f_log_tail(be, f, law.df1, law.df2)
