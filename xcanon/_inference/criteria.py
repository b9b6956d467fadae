"""The four criteria of a multivariate linear hypothesis, and their F laws as R has them.

A *score* grows with the effect: it is the statistic, except that Wilks's is ``-log Λ``.
"""

from typing import Literal, NamedTuple, TypeAlias, get_args

from .._backend import Array, Backend, Tree, staged
from .._core.regression import column_squares, products, residual
from .._core.tails import f_log_tail
from .angles import odds, root_matrix, roots, spectrum

Test: TypeAlias = Literal["pillai", "wilks", "hotelling_lawley", "roy"]
TESTS = get_args(Test)


class Dimensions(NamedTuple):
    """Floats of one shape."""

    rank: Array  # of the responses, after the covariates
    hypothesis: Array  # degrees of freedom
    error: Array


class Score(NamedTuple):
    value: Array
    ratio: Array | None = None
    """For Pillai's V out of a possible s, ``V / (s - V)`` without cancellation."""


def criterion(test: str) -> str:
    """That of a test, which may also be "t2": Hotelling's T² is a multiple of this trace."""
    return "hotelling_lawley" if test == "t2" else test


def degrees_of_freedom(be: Backend, test: str, size: Dimensions) -> tuple[Array, Array]:
    xp = be.xp
    p, q, v = size
    if test == "roy":
        return xp.maximum(p, q), v - xp.maximum(p, q) + q
    s = xp.minimum(p, q)
    if test == "pillai":
        return p * q, s * (v - p + s)
    if test == "hotelling_lawley":  # Pillai and Samson
        return p * q, s * (v - p - 1) + 2
    return p * q, (v - (p - q + 1) / 2) * _rao_power(be, p, q) - (p * q - 2) / 2


def _rao_power(be: Backend, p: Array, q: Array) -> Array:
    xp, several = be.xp, (p > 1) & (q > 1)
    squared = ((p * q) ** 2 - 4) / xp.where(several, p * p + q * q - 5, 1.0)
    return xp.sqrt(xp.where(several, squared, 1.0))


def f_ratio(be: Backend, test: str, score: Score, size: Dimensions) -> Array:
    """The F statistic of a score."""
    xp, value = be.xp, score.value
    s = xp.minimum(size.rank, size.hypothesis)
    if test == "pillai":
        value = odds(be, value, s - value) if score.ratio is None else score.ratio
    elif test == "wilks":
        value = xp.expm1(value / _rao_power(be, size.rank, size.hypothesis))
    elif test == "hotelling_lawley":
        value = value / xp.where(s > 0, s, 1.0)
    df1, df2 = degrees_of_freedom(be, test, size)
    return value * (df2 / xp.where(df1 > 0, df1, 1.0))


def log_pvalue(be: Backend, test: str, score: Score, size: Dimensions) -> Array:
    return f_log_tail(be, f_ratio(be, test, score, size), *degrees_of_freedom(be, test, size))


def from_single_root(be: Backend, test: str, root: Array) -> Score:
    """The score of a hypothesis that has one root, ``θ / (1 - θ)``."""
    xp = be.xp
    if test == "pillai":
        finite = xp.where(root < xp.inf, root, 0.0)
        return Score(xp.where(root < xp.inf, finite / (1 + finite), 1.0), root)
    return Score(xp.log1p(root) if test == "wilks" else root)


@staged
def observed_score(
    be: Backend, z: Array, design: Array, weights: Array | None, tall: Array, *, test: str
) -> Score:
    """The score between two bases. `tall` flags where the rank of `z` is the larger."""
    xp = be.xp
    design = xp.broadcast_to(design, (z.shape[0], *design.shape[1:]))
    single = min(z.shape[-1], design.shape[-1]) == 1
    if test != "pillai" and not single:
        return Score(be.with_derivative_of(_from_roots, _smooth, z, design, weights, test=test))

    def outside(columns: Array, basis: Array) -> Array:
        left = residual(be, columns, basis, weights)
        return xp.sum(column_squares(be, left, weights), axis=(1, 2))

    trace = xp.sum(be.squares(products(be, z, design, weights)), axis=-1)
    ratio = odds(be, trace, xp.where(tall, outside(design, z), outside(z, design)))
    return from_single_root(be, test, ratio) if single else Score(trace, ratio)


def _from_roots(be: Backend, z: Array, design: Array, weights: Array | None, *, test: str) -> Tree:
    found = roots(be, z, design, weights)
    if test == "roy":
        return found[:, 0]
    return be.xp.sum(be.xp.log1p(found) if test == "wilks" else found, axis=-1)


def _smooth(be: Backend, z: Array, design: Array, weights: Array | None, *, test: str) -> Tree:
    matrix, log_sum = root_matrix(be, z, design, weights)
    if test == "roy":
        return spectrum(be, matrix)[0][:, 0]
    return log_sum if test == "wilks" else be.xp.sum(matrix * matrix, axis=(1, 2))
