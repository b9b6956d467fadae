"""What `factor` does with the data sets that Cholesky QR cannot answer."""

from typing import Any

from .._backend import Array, Backend, RowMap, Tree, copied, jit, tree_map
from .blocks import in_blocks
from .cholesky_qr import FactorInput, constant_columns, one_or_two_passes, typical_mean
from .factorization import Factorization, with_explicit_scale
from .grouping import centre_groups
from .rank_revealing import locate, qr_of_located, rank_revealing_qr
from .sums import over_rows, present_rows
from .tolerances import usable


def refactor_flagged(
    be: Backend,
    sample: FactorInput,
    qr: Factorization,
    flags: Array,
    *,
    may_mask: bool,
    **options: Any,
) -> Factorization:
    """The fit `qr`, with the flagged data sets factored again by the cheapest step that serves."""
    qr = _own_copy(be, qr)
    if be.is_traced(flags):  # perhaps none is set, so only the fallback looks at the data
        return be.recompute_where(flags, qr, fallback_where_finite, (sample,), **options)
    qr, flags = _mark_not_finite(be, sample, qr, flags)
    if may_mask:
        _, constant = constant_columns(be, sample.x, sample.weights, sample.ridge)
        again = flags & be.xp.any(constant, axis=(1, 2))
        qr, flags = be.recompute_where(
            again, (qr, flags), _with_constants_masked, (sample,), **options
        )
    return be.recompute_where(flags, qr, _fallback_in_blocks, (sample,), **options)


def _fallback_in_blocks(be: Backend, sample: FactorInput, **options: Any) -> Factorization:
    return in_blocks(be, lambda *block: _fallback(be, FactorInput(*block), **options), *sample)


def _with_constants_masked(be: Backend, sample: FactorInput, **options: Any) -> Tree:
    qr, needs_fallback = one_or_two_passes(be, sample, mask=True, **options)
    return _own_copy(be, qr), needs_fallback


def _own_copy(be: Backend, qr: Factorization) -> Factorization:
    """The fit with memory of its own in each field, so that some data sets can be overwritten."""
    pivot_transform, scatter_root = copied((qr.root.pivot_transform, qr.root.scatter_root))
    qr = qr.with_root(pivot_transform=pivot_transform, scatter_root=scatter_root)
    return with_explicit_scale(be, qr._replace(location=copied(qr.location), span=copied(qr.span)))


def _finite_sets(be: Backend, sample: FactorInput) -> Array:
    n = sample.x.shape[1]

    def of_block(x: Array, weights: Array | None) -> Array:
        finite = usable(be, present_rows(be, x, weights))
        if weights is not None:
            finite = finite & (weights >= 0) & usable(be, weights * n)
        return be.all_in_each(finite)[:, None]

    return be.xp.all(over_rows(be, of_block, sample.x, sample.weights, reduces=True), axis=1)


@jit
def _mark_not_finite(
    be: Backend, sample: FactorInput, qr: Factorization, needs_fallback: Array
) -> Tree:
    """Give rank -1 to the data sets that the fallback cannot help, and clear their flags."""
    finite = _finite_sets(be, sample)
    rank = be.xp.where(needs_fallback & ~finite, -1, qr.rank)
    return qr._replace(rank=rank), needs_fallback & finite


@jit
def fallback_where_finite(be: Backend, sample: FactorInput, **options: Any) -> Factorization:
    """The rank-revealing QR of every data set. One that is not finite gets the rank -1."""
    finite = _finite_sets(be, sample)
    given = sample.x, sample.weights
    x, weights = tree_map(lambda own: be.xp.where(finite[:, None, None], own, 0.0), given)
    qr = _fallback(be, sample._replace(x=x, weights=weights), **options)
    return qr._replace(rank=be.xp.where(finite, qr.rank, -1))


def _fallback(be: Backend, sample: FactorInput, **options: Any) -> Factorization:
    x, weights, ridge, known, codes = sample
    x = present_rows(be, x, weights)
    if codes is None or known is None:
        return rank_revealing_qr(be, x, weights, ridge, **options)
    # The residuals are factored as they stand. The size of the means sets their rounding.
    residuals, means, _, counts = centre_groups(be, x, weights, codes, known.shift.shape[1])
    location = locate(be, x, weights, ridge, centre=False)
    offset = typical_mean(be, counts, means * location.scale)[1] / location.scale

    def rows(location: Any, matrix: Array | None) -> RowMap:
        return RowMap(scale=location.scale, matrix=matrix)

    options["centre"] = False
    return qr_of_located(
        be, location._replace(shift=offset), rows, residuals, weights, ridge, **options
    )
