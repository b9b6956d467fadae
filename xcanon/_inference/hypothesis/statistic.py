"""A criterion from the effect of a hypothesis, or from the bases of the responses and the design.

The *effect* G is a root of H in coordinates where E is the identity: ``G.mT @ G`` has the
eigenvalues of ``inv(E) @ H``. In the basis of the responses, H + E is the identity instead. There
the eigenvalues of H are the squared cosines θ of the angles between the two spans, and those of E
the squared sines. ``1 - θ`` leaves no digit of a huge effect, whose sines come from residuals.

`of_effect` is the formula, and both moments and cosines lead to it. It squares G, so a huge effect
takes its roots from singular values instead. Those have no derivative where they repeat, which is
why `_smooth` states the criteria once more.
"""

from typing import Any

from ..._backend import Array, Backend, jit
from ..._backend.spectrum import spectrum
from ..._core.cholesky import cholesky
from ..._core.fast_path import with_fallback
from ..._core.grouping import group_means
from ..._core.regression import products, residual
from ..._core.tolerances import Tolerance, limits
from ..angles import (
    Projection,
    cosines_and_sines,
    cross_products,
    odds,
    padding_rows,
    project_narrower,
    weighted,
)
from .criteria import Score, from_roots
from .design import Design


def of_effect(be: Backend, effect: Array, test: str) -> tuple[Score, Array]:
    """The score of a ``(b, q, p)`` effect, and flags for those too large to be squared."""
    xp = be.xp
    effect = effect if effect.shape[1] <= effect.shape[2] else effect.mT
    s, trace = effect.shape[1], _total_squares(be, effect)
    huge = ~(trace <= s * limits(be, effect, Tolerance(0.0)).one_pass)
    if s == 1 and test == "pillai":
        rest = 1 / (1 + trace)
        return Score(trace * rest, rest), huge
    if s == 1 or test == "hotelling_lawley":
        return Score(xp.log1p(trace) if test == "wilks" else trace), huge
    square = be.product(effect, effect.mT)
    if test == "roy":
        square = xp.where(huge[:, None, None], 0.0, square)
        return Score(be.singular_values(square)[:, 0]), huge
    upper, inverse = be.cholesky(square + be.eye(s, effect.dtype))
    if test == "pillai":
        cosines = be.product(inverse.mT, effect)
        return Score(_total_squares(be, cosines), _total_squares(be, inverse)), huge
    # Each pivot less 1, so that a weak effect keeps its digits.
    pivots = be.diagonal(square) - be.squares(xp.triu(upper, k=1), axis=-2)
    return Score(xp.sum(xp.log1p(pivots), axis=-1)), huge


@jit
def of_bases(
    be: Backend, z: Array, design: Design, weights: Array | None, s: Array, **options: Any
) -> Score:
    """The score of s roots ``(b,)``. The options are the `test` and those of `split`."""
    return be.with_derivative_of(_of_bases, _smooth, z, design, weights, s, **options)


def has_one_root(k: int, design: Design, nuisance: int) -> bool:
    """Whether k responses and this design leave at most one root, whatever their values."""
    return k == 1 or (design.groups is None and design.basis.shape[-1] - nuisance == 1)


def split(
    be: Backend, z: Array, design: Design, weights: Array | None, nuisance: int, groups: int
) -> Projection:
    """The responses' basis and the tested one, as the parts of one in and out of the other."""
    if not groups:
        return project_narrower(be, *weighted(be, weights, z, design.basis[:, :, nuisance:]))
    # Absorbed groups have no basis: take the fitted values and residuals of the full model.
    fitted = group_means(be, z, weights, design.groups, groups)
    left = z - fitted
    if (others := design.within_groups) is not None:
        others = be.xp.broadcast_to(others, (*z.shape[:2], others.shape[2]))
        left = residual(be, left, others, weights)
        fitted = z - left
    inside, outside = weighted(be, weights, fitted, left)
    return Projection(inside, outside, padding_rows(be, z, weights))


def _cosines(
    be: Backend, z: Array, design: Design, weights: Array | None, nuisance: int, groups: int
) -> Array:
    """A matrix whose singular values are the cosines."""
    if groups:
        return split(be, z, design, weights, nuisance, groups).inside
    tested = design.basis[:, :, nuisance:]
    return cross_products(be, tested if weights is None else tested * weights, z)


def _of_bases(be: Backend, *arrays: Any, **options: Any) -> Score:
    return with_fallback(be, _by_cosines, _by_residuals, arrays, values_only=True, **options)[0]


def _by_cosines(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    s: Array,
    *,
    test: str,
    **model: int,
) -> tuple[Score, Array]:
    """From the cosines alone, with flags for a huge effect."""
    cosines = _cosines(be, z, design, weights, **model)
    cosines = cosines if cosines.shape[1] <= cosines.shape[2] else cosines.mT
    rows = cosines.shape[1]
    inverse = be.cholesky(be.eye(rows, z.dtype) - be.product(cosines, cosines.mT))[1]
    found, huge = of_effect(be, be.product(inverse.mT, cosines), test)
    # Each row beyond the number of roots has a sine of 1.
    return found if found.rest is None else found._replace(rest=found.rest - (rows - s)), huge


def _by_residuals(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    s: Array,
    *,
    test: str,
    **model: int,
) -> Score:
    """With the sines from residuals, which keep their digits however small they are."""
    xp = be.xp
    cosines, sines = cosines_and_sines(be, split(be, z, design, weights, **model))
    if test != "pillai":
        return Score(from_roots(be, test, odds(be, cosines * cosines, sines * sines)))
    counted = xp.astype(be.arange(sines.shape[1]), s.dtype) < s[:, None]
    return Score(be.squares(cosines), be.squares(xp.where(counted, sines, 0.0)))


def _smooth(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    s: Array,
    *,
    test: str,
    **model: int,
) -> Score:
    """The criterion for derivatives: less accurate than its value, but smooth if roots repeat."""
    xp = be.xp
    if test == "pillai":
        trace = _total_squares(be, _cosines(be, z, design, weights, **model))
        return Score(trace, s - trace)
    parts = split(be, z, design, weights, **model)
    error = products(be, parts.outside, parts.outside, None) + parts.padding
    # An infinite root has no derivative, and must not spoil that of a covariate which is shared.
    definite = xp.all(
        xp.isfinite(be.cholesky(be.stop_gradient(error))[1]), axis=(1, 2), keepdims=True
    )
    upper, inverse = cholesky(be, xp.where(definite, error, be.eye(error.shape[-1], error.dtype)))
    if test == "wilks":
        return Score(-2 * xp.sum(xp.log(xp.linalg.diagonal(upper)), axis=-1))
    effect = parts.inside @ inverse
    return Score(spectrum(be, effect)[0][:, 0] if test == "roy" else _total_squares(be, effect))


def _total_squares(be: Backend, stack: Array) -> Array:
    b, rows, columns = stack.shape
    return be.squares(be.xp.reshape(stack, (b, rows * columns)))
