"""All that a fit needs of some rows of one data set, in a size that does not grow with them.

Summaries merge associatively, in the order of their rows. They are always in float64 and on the
host, and no rank is decided until the last is turned into a factorization.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, DType, RowMap, tree_map
from .._core.cholesky_qr import has_full_rank
from .._core.diagonal import as_diagonal, reg_covar_of
from .._core.factor import factor
from .._core.factorization import QR, Centring, Factorization, of_full_rank, with_scale
from .._core.moments import guess_mean, total_weight
from .._core.parts import Parts, difference
from .._core.rank_revealing import complete
from .._core.shrinkage import Ridge
from .._core.tolerances import Tolerance
from .gram_root import gram_root
from .last_rows import tail_of


class Summary(NamedTuple):
    """The mean is ``total(origin) + shift + mean``. Arrays have a leading axis of length 1."""

    weight: float  # the count of the rows, which is positive
    origin: Parts  # (1, 1, p); a row of the data in the columns that are exact, else 0
    shift: Array  # (1, 1, p)
    mean: Array  # (1, 1, p)
    root: Array  # (1, at most p, p); ``root.mT @ root`` is S over the weight
    tail: Array  # (1, ·, p), from the origin: the rows that may orient W


def summarise(be: Backend, x: Array, weights: Array | None, origin: Parts) -> Summary:
    """Summarise finite float64 rows ``(1, n, p)`` of positive weight, measured from `origin`.

    The summary has no tail yet: see `with_tail`.
    """
    count = total_weight(be, x, weights)
    shift = guess_mean(be, x, weights, count)
    weight = be.to_numpy(count).item()
    found = gram_root(be, x, weights, shift, weight) if x.shape[1] > 2 * x.shape[2] else None
    if found is None:
        # Without its offset, a column loses nothing that would be lost in rounding here but not
        # among all the rows. The root keeps even the directions that this factor drops.
        fitted = factor(be, x - shift, weights, tolerance=Tolerance(0.0), by_variable=True)
        about = of_factorization(be, fitted, origin)
        found = about.shift + about.mean, about.root
    shift = be.to_numpy(shift)
    return Summary(weight, origin, shift, *found, shift[:, :0])


def of_factorization(be: Backend, fitted: Factorization, origin: Parts) -> Summary:
    """The summary of fitted rows, with no tail."""
    fitted = with_scale(be, fitted)
    arrays = fitted.count, fitted.shift, fitted.scale, fitted.mean, fitted.root
    count, shift, scale, mean, root = (be.to_numpy(array).astype(np.float64) for array in arrays)
    root = root / np.sqrt(count) / scale
    return Summary(count.item(), origin, shift, mean / scale, root, shift[:, :0])


def with_tail(be: Backend, summary: Summary, rows: Array) -> Summary:
    """The summary, with those of `rows` that may orient W."""
    centring = tree_map(be.asarray, _centring_of(summary, np.float64)[0])
    return summary._replace(tail=be.to_numpy(tail_of(be, rows, centring)))


def measured_from(summary: Summary, origin: Parts) -> Summary:
    """The same summary about another origin."""
    step = difference(HOST, summary.origin, origin)
    shift = step + summary.shift
    mean = summary.mean + difference(HOST, (step, summary.shift), (shift,))
    return summary._replace(origin=origin, shift=shift, mean=mean, tail=summary.tail + step)


def merge(summaries: Sequence[Summary]) -> Summary:
    """The summary of the rows of all, in this order."""
    if len(summaries) == 1:
        return summaries[0]
    origin = summaries[0].origin
    counts, _, *fields = zip(*(measured_from(one, origin) for one in summaries), strict=True)
    roots, tails = fields[2:]
    shares = np.array(counts)[:, None] / sum(counts)
    shifts, means = (np.concat(field, axis=1) for field in fields[:2])
    shift = shares.T @ (shifts + means)
    gaps = (shifts - shift) + means
    mean = shares.T @ gaps
    within = [root * share**0.5 for root, share in zip(roots, shares, strict=True)]
    root = HOST.qr_r(np.concat([*within, (gaps - mean) * shares**0.5], axis=1))
    merged = Summary(sum(counts), origin, shift, mean, root, None)
    return with_tail(HOST, merged, np.concat(tails, axis=1))


def _centring_of(
    summary: Summary, dtype: DType, reg_covar: Array | None = None
) -> tuple[Centring, Array]:
    """The centring in `dtype`, and p rows with the Gram matrix of the centred rows."""
    count, _, shift, mean, root, _ = summary
    peak = np.abs(np.concat([shift, mean, root], axis=1)).max(axis=1, keepdims=True)
    peak = peak if reg_covar is None else np.maximum(peak, np.sqrt(reg_covar))
    # A power of two rounds nothing.
    scale = np.exp2(-np.floor(np.log2(np.where(peak > np.finfo(dtype).tiny, peak, 1.0))))
    rounded = (shift + mean).astype(dtype)
    mean = ((shift - rounded) + mean) * scale
    rows = np.pad(root * scale * count**0.5, ((0, 0), (0, root.shape[2] - root.shape[1]), (0, 0)))
    length = np.linalg.norm(rows, axis=1, keepdims=True)
    arrays = (rounded, scale, mean, np.full((1, 1, 1), count), length, rows)
    shift, scale, mean, total, length, rows = (array.astype(dtype) for array in arrays)
    return Centring(shift, scale, mean, total, length), rows


def factorization_of(
    summary: Summary, ridge: Ridge, tolerance: Tolerance, dtype: DType
) -> Factorization:
    """The factorization of more than p rows that were stored in `dtype`."""
    centring, rows = _centring_of(summary, dtype, reg_covar_of(ridge))
    extra = []
    if (diagonal := as_diagonal(ridge)) is not None:
        length = diagonal.length(HOST, centring.length, centring.count, centring.scale)
        centring = centring._replace(length=length)
        extra = [diagonal.added_length(HOST, centring) * HOST.eye(rows.shape[2], dtype)]
    upper = HOST.qr_r(np.concat([rows, *extra], axis=1))
    upper = upper * np.sign(np.linalg.diagonal(upper))[:, :, None]
    full = QR(*centring, HOST.invert_upper(upper), upper, np.full(1, rows.shape[2]))
    if has_full_rank(HOST, rows, full, tolerance, ridge).all():
        return of_full_rank(HOST, full)
    options = {"by_variable": True, "centre": False}
    return complete(HOST, centring, _as_they_are, rows, None, ridge, tolerance=tolerance, **options)


def _as_they_are(centring: Centring, matrix: Array | None) -> RowMap:
    return RowMap(matrix=matrix)
