"""The QR factorisation of centred data: the fast path, and the fallback where it is needed."""

from typing import Any

from .._backend import Array, Backend, Tree, leaves, tree_map
from .._backend.strides import is_repeated
from .cholesky_qr import FactorInput, one_or_two_passes
from .diagonal import DefiniteDiagonal, Diagonal
from .factorization import Factorization, scalings
from .fallback import fallback_where_finite, refactor_flagged
from .grouping import of_own_group
from .jvp import factorization_jvp
from .moments import GroupMoments
from .tolerances import MANY_VARIABLES, Tolerance


def factor(
    be: Backend,
    x: Array,
    weights: Array | None = None,
    ridge: Diagonal | None = None,
    *,
    tolerance: Tolerance,
    by_variable: bool = False,
    centre: bool = True,
    known: GroupMoments | None = None,
) -> Factorization:
    """The QR factorisation of each data set. Any `ridge` is a result of `diagonal_to_add`.

    `by_variable` makes column j of Q what variable j adds to those before it, and finds the span
    of the rows, so that the fit serves new rows too. Without `centre`, the columns are taken as
    they stand. If the `moments` of the rows are `known`, well-conditioned data are not read again.
    Differentiable at constant rank.
    """
    options = {"tolerance": tolerance, "by_variable": by_variable, "centre": centre}
    sample = FactorInput(x, weights, ridge, be.stop_gradient(known))
    return be.custom_jvp(_factor_batch, _tangent, sample, **options)


def factor_within(
    be: Backend,
    x: Array,
    weights: Array | None,
    codes: Array,
    known: GroupMoments,
    ridge: Diagonal | None = None,
    *,
    tolerance: Tolerance,
) -> Factorization:
    """`factor`, by variable, of the rows less their group's mean, given their pooled `moments`.

    The fit's count is that of all the rows. Its location only sets the size of their rounding.
    Data with too few rows for any fast path need no Gram matrix.
    """
    options = {"tolerance": tolerance, "by_variable": True, "centre": True}
    fixed = known._replace(count=be.stop_gradient(known.count), gram=be.stop_gradient(known.gram))
    sample = FactorInput(x, weights, ridge, fixed, be.xp.broadcast_to(codes, x.shape[:2]))
    return be.custom_jvp(_factor_batch, _tangent, sample, **options)


def _tangent(be: Backend, arrays: Tree, tangents: Tree, qr: Factorization, **options: Any) -> Tree:
    (x, weights, ridge, known, codes), change = arrays[0], tangents[0][:3]
    if codes is not None:  # the groups' means drop out of the derivative, as the overall mean does
        x = x - of_own_group(be, known.shift, codes) - of_own_group(be, known.mean, codes)
        qr, options = qr.with_location(shift=qr.mean), options | {"centre": False}
    return factorization_jvp(be, (x, weights, ridge), change, qr, **options)


def _factor_batch(be: Backend, sample: FactorInput, **options: Any) -> Factorization:
    """A back end may cut the batch into blocks, so each data set gets a ridge of its own."""
    if sample.ridge is not None:
        ridge = tree_map(lambda term: be.asarray(term, sample.x.dtype), sample.ridge)
        sample = sample._replace(ridge=ridge.for_each(be, sample.x.shape[0]))
    if is_repeated(sample.x) and all(map(is_repeated, leaves(sample))):  # factor it once
        one = _factor_block(be, tree_map(lambda array: array[:1, ...], sample), **options)
        return tree_map(lambda array: be.xp.repeat(array, sample.x.shape[0], axis=0), one)
    return be.map_entries(_factor_block, (sample,), **options)


def _factor_block(be: Backend, sample: FactorInput, **options: Any) -> Factorization:
    """Cholesky QR; then CholeskyQR2 or the rank-revealing QR, for the data sets that need it."""
    x, centre = sample.x, options["centre"]
    if sample.ridge is None and x.shape[1] - centre < x.shape[2]:
        # The Gram matrix is surely singular, and may be huge.
        return fallback_where_finite(be, sample, **options)

    # A trace masks constant columns from the start. An eager call looks for them only on failure.
    may_mask = options["by_variable"] and centre and x.shape[2] >= MANY_VARIABLES
    may_mask = may_mask and not isinstance(sample.ridge, DefiniteDiagonal)
    mask = may_mask and be.is_traced(sample)
    qr, needs_fallback = one_or_two_passes(be, sample, mask=mask, **options)
    if needs_fallback is None or be.any(needs_fallback) is False:
        return qr
    return refactor_flagged(be, sample, qr, needs_fallback, may_mask=may_mask, **options)


def orthonormal(be: Backend, columns: Array, tolerance: Tolerance) -> tuple[Array, Array, Array]:
    """Orthonormalise finite ``(..., p, r)`` columns: the basis, the map to it, and the rank.

    The basis has ``min(p, r)`` columns, of which those beyond the rank are zero.
    """
    xp = be.xp
    *batch, p, r = columns.shape
    if r == 0:
        return columns, be.full((*batch, 0, 0), 0.0, columns.dtype), be.full(tuple(batch), 0)
    qr = factor(be, xp.reshape(columns, (-1, p, r)), tolerance=tolerance, centre=False)
    transform = xp.reshape(scalings(qr), (*batch, r, min(p, r)))
    return columns @ transform, transform, xp.reshape(qr.rank, tuple(batch))
