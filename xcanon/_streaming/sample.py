"""The weight, mean and covariance of some rows, and how those of several samples merge.

The covariance is held as a square root and sums are taken by QR, so the condition number is never
squared. This works on any library, and under a trace.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._backend import Array, Backend, RowMap, Tree, jit
from .._core.factor import factor
from .._core.factorization import Factorization, with_scale
from .._core.moments import or_ones, tsqr
from .._core.parts import Parts, difference, total
from .._core.rank_revealing import locate
from .._core.tolerances import Tolerance, precision

MERGES_PER_LEVEL = 32
"""Merges in a row before their result moves up a level, so that rounding does not pile up."""

_ONE_QR = 256
"""The most rows left to one QR. Equal rows all round alike, so more could add a direction."""


class Sample(NamedTuple):
    """The mean is ``shift + mean``. Arrays have batch axes before the shapes given here."""

    weight: Array  # (1, 1)
    shift: Array  # (1, p); a point near the mean, with no derivative
    mean: Array  # (1, p)
    root: Array  # (at most p, p), with no derivative; ``root.mT @ root`` is S over the weight
    change: Array | None = None
    """``(p, p)``: zeros that carry the derivative of S over the weight.

    That is smooth in the rows, and a root is not wherever later rows will raise the rank.
    """
    mean_decay: Array | None = None
    """``(1, 1)``: the mean, under the weights, of the factor by which decay has multiplied them."""

    def with_effective_count(self, be: Backend) -> "Sample":
        """The same mean and root, with Kish's count as the weight. Frequencies count in full.

        For frequencies f that have decayed by factors d, it is ``sum(f * d)**2 / sum(f * d**2)``.
        """
        divisor = be.xp.where(self.mean_decay > 0, self.mean_decay, 1.0)
        return self._replace(weight=self.weight / divisor, mean_decay=None)

    def covariance(self) -> Array:
        """S over the weight, formed only to be differentiated."""
        return self.root.mT @ self.root + self.change


@jit
def sample_of(be: Backend, x: Array, weights: Array | None) -> Sample:
    """That of finite rows ``(b, n, p)``."""
    shift, scale, scaled_mean, count, _ = locate(be, x, weights)
    mean, divisor = scaled_mean / scale, be.xp.where(count > 0, count, 1.0)
    if x.shape[1] > max(_ONE_QR, x.shape[2]):
        accurate, root = mean_and_root(be, *be.stop_gradient((x - shift, weights)))
        mean = accurate + (mean - be.stop_gradient(mean))
    else:
        upper = tsqr(be, *be.stop_gradient((x, weights, RowMap(shift, scale, scaled_mean))))
        root = upper / be.xp.sqrt(be.stop_gradient(divisor)) / scale
    shares = or_ones(be, weights, x) / divisor
    change = change_in(be, _covariance, x - shift - mean, shares)
    return Sample(count, shift, mean, root, change, be.xp.ones_like(count))


def mean_and_root(be: Backend, x: Array, weights: Array | None) -> tuple[Array, Array]:
    """Those of any number of rows, whose offset has been taken off.

    Without its offset, a column loses nothing that would be lost in rounding here but not among all
    the rows. The root keeps even the directions that this factor drops.
    """
    fitted = factor(be, x, weights, tolerance=Tolerance(0.0), by_variable=True)
    sample = sample_of_fit(be, with_scale(be, fitted))
    return sample.shift + sample.mean, sample.root


def sample_of_fit(be: Backend, fitted: Factorization) -> Sample:
    """That of rows which were fitted with no ridge."""
    root = fitted.root.scatter_root / be.xp.sqrt(be.xp.where(fitted.count > 0, fitted.count, 1.0))
    return Sample(fitted.count, fitted.shift, fitted.mean / fitted.scale, root / fitted.scale)


def translated(be: Backend, sample: Sample, step: Parts) -> Sample:
    """The sample with `step` added to each row, and no digit of its mean lost."""
    shift = be.optimization_barrier(total(step) + sample.shift)
    rest = difference(be, (*step, sample.shift), (shift,))
    return sample._replace(shift=shift, mean=sample.mean + rest)


def merge_samples(be: Backend, samples: Sequence[Sample]) -> Sample:
    """The sample of all their rows: its covariance is that within them plus that of their means."""
    xp = be.xp
    *stacked, roots, changes, decays = zip(*samples, strict=True)
    weights, shifts, means = (xp.concat(field, axis=-2) for field in stacked)
    weight = xp.sum(weights, axis=-2, keepdims=True)
    divisor = xp.where(weight > 0, weight, 1.0)
    shares = weights / divisor
    shift = be.stop_gradient(shares.mT @ (shifts + means))
    gaps = (shifts - shift) + means
    mean = shares.mT @ gaps

    gains, among = xp.sqrt(be.stop_gradient(shares)), gaps - mean
    within = [root * gains[..., at : at + 1, :] for at, root in enumerate(roots)]
    root = _triangle(be, be.stop_gradient(xp.concat([*within, among * gains], axis=-2)))
    if changes[0] is None:
        return Sample(weight, shift, mean, root)
    change = change_in(be, _merged_covariance, among, shares, tuple(samples))
    # Summed as the weights are, so that it stays exactly 1 where there has been no decay.
    mean_decay = xp.sum(weights * xp.concat(decays, axis=-2), axis=-2, keepdims=True) / divisor
    return Sample(weight, shift, mean, root, change, mean_decay)


def scale_of(be: Backend, rows: Array, tiny: float) -> Array:
    """Powers of two, which round nothing, that take the largest entry of each column near 1."""
    xp = be.xp
    peak = xp.max(xp.abs(rows), axis=-2, keepdims=True)
    return 2.0 ** -xp.floor(xp.log2(xp.where(peak > tiny, peak, 1.0)))


def change_in(be: Backend, matrix_of: Callable[..., Array], rows: Array, *others: Tree) -> Array:
    """Zeros ``(..., p, p)`` with the derivatives of ``matrix_of(be, rows, *others)``.

    A custom rule would save the products, but JAX drops it from second derivatives in a scan.
    """
    if not be.is_differentiated(rows, others):
        return be.full((*rows.shape[:-2], rows.shape[-1], rows.shape[-1]), 0.0, rows.dtype)
    matrix = be.optimization_barrier(matrix_of(be, rows, *others))
    return be.xp.where(be.xp.isfinite(matrix), matrix - be.stop_gradient(matrix), 0.0)


def _triangle(be: Backend, rows: Array) -> Array:
    *batch, n, p = rows.shape
    scale = scale_of(be, rows, precision(be, rows).tiny)
    upper = be.qr_r(be.xp.reshape(rows * scale, (math.prod(batch), n, p)))
    return be.xp.reshape(upper, (*batch, min(n, p), p)) / scale


def _covariance(be: Backend, centred: Array, shares: Array) -> Array:
    return (centred * shares).mT @ centred


def _merged_covariance(be: Backend, among: Array, shares: Array, samples: Tree) -> Array:
    within = (one.covariance() * shares[..., at : at + 1, :] for at, one in enumerate(samples))
    return sum(within, _covariance(be, among, shares))
