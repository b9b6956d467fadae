"""The weight, mean and covariance of some rows, and how those of several samples merge.

The covariance is held as a square root and sums are taken by QR, so the condition number is never
squared. This works on any library, and under a trace.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._backend import Array, Backend, DType, RowMap, Tree, jit, replayed
from .._core.cholesky_qr import FactorInput, one_or_two_passes
from .._core.factor import factor
from .._core.factorization import Factorization, with_explicit_scale
from .._core.moments import tsqr
from .._core.parts import Parts, difference, total
from .._core.rank_revealing import locate
from .._core.sums import or_ones, present_rows, total_weight
from .._core.tolerances import Tolerance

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
    differential: Array | None = None
    """``(p, p)``: ``C - stop_gradient(C)`` for C = S / weight. It is 0, and has C's derivative.

    C is smooth in the rows. Its root is not, wherever later rows will raise the rank.
    """
    mean_decay: Array = None
    """``(1, 1)``: the mean, under the weights, of the factor by which decay has multiplied them."""

    def with_effective_count(self, be: Backend) -> "Sample":
        """The same mean and root, with Kish's count as the weight. Frequencies count in full.

        For frequencies f that have decayed by factors d, it is ``sum(f * d)**2 / sum(f * d**2)``.
        """
        divisor = be.xp.where(self.mean_decay > 0, self.mean_decay, 1.0)
        return self._replace(weight=self.weight / divisor, mean_decay=None)

    def covariance(self) -> Array:
        """S over the weight, formed only to be differentiated."""
        return self.root.mT @ self.root + self.differential


def zeros(be: Backend, shape: tuple[int, ...], dtype: DType) -> Array:
    """They take no memory, where the library has views."""
    return be.xp.broadcast_to(be.asarray(0.0, dtype), shape)


class OnePassSample(NamedTuple):
    sample: Sample
    needs_qr: Array | None
    """Flags for the data sets that need a QR, or are not finite. None if there are none."""


def one_pass_sample(be: Backend, x: Array, weights: Array | None) -> OnePassSample | None:
    """What Cholesky QR of rows ``(b, n, p)`` gives, where it is worth trying.

    A trace would have to compile the route by QR as well, so it takes only that.
    """
    if x.shape[1] <= x.shape[2] or be.is_traced(x, weights):
        return None
    sample, needs_qr = _by_cholesky(be, *be.stop_gradient((x, weights)))
    return OnePassSample(sample, needs_qr if needs_qr is not None and be.any(needs_qr) else None)


@replayed
def _by_cholesky(be: Backend, x: Array, weights: Array | None) -> tuple[Sample, Array | None]:
    options = {"by_variable": False, "centre": True, "mask": False}
    qr, needs_qr = one_or_two_passes(
        be, FactorInput(x, weights, None), tolerance=Tolerance(0.0), **options
    )
    return Sample(qr.count, qr.shift, qr.mean, qr.loadings / be.xp.sqrt(qr.count)), needs_qr


def sample_of(be: Backend, x: Array, weights: Array | None, first: OnePassSample | None) -> Sample:
    """That of finite rows ``(b, n, p)``, given their `one_pass_sample`."""
    (b, _, p), rows = x.shape, be.stop_gradient((x, weights))
    found = _of_any_rows(be, *rows) if first is None else first.sample
    if first is not None and first.needs_qr is not None:
        found = be.recompute_where(first.needs_qr, found, _of_any_rows, rows)
    differential, mean_decay = zeros(be, (b, p, p), x.dtype), be.xp.ones_like(found.weight)
    found = found._replace(differential=differential, mean_decay=mean_decay)
    return _with_derivative(be, found, x, weights) if be.is_differentiated(x, weights) else found


@jit
def _of_any_rows(be: Backend, x: Array, weights: Array | None) -> Sample:
    x = present_rows(be, x, weights)
    shift, scale, scaled_mean, count, _ = locate(be, x, weights)
    if x.shape[1] > max(_ONE_QR, x.shape[2]):
        return Sample(count, shift, *mean_and_root(be, x - shift, weights))
    upper = tsqr(be, x, weights, RowMap(shift, scale, scaled_mean))
    root = upper / be.xp.sqrt(be.xp.where(count > 0, count, 1.0)) / scale
    return Sample(count, shift, scaled_mean / scale, root)


@jit
def _with_derivative(be: Backend, found: Sample, x: Array, weights: Array | None) -> Sample:
    """The same values, with the derivatives of the plain formulas."""
    count, gaps = total_weight(be, x, weights), x - found.shift
    shares = or_ones(be, weights, x) / be.xp.where(count > 0, count, 1.0)
    plain = be.product(shares.mT, gaps)
    mean = found.mean + (plain - be.stop_gradient(plain))
    differential = differential_of(be, _covariance, gaps - mean, shares)
    return found._replace(weight=count, mean=mean, differential=differential)


def mean_and_root(be: Backend, x: Array, weights: Array | None) -> tuple[Array, Array]:
    """Those of any number of rows, whose offset has been taken off.

    Without its offset, a column loses nothing that would be lost in rounding here but not among all
    the rows. The root keeps even the directions that this factor drops.
    """
    fitted = factor(be, x, weights, tolerance=Tolerance(0.0), by_variable=True)
    sample = sample_of_fit(be, with_explicit_scale(be, fitted))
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
    *stacked, roots, differentials, decays = zip(*samples, strict=True)
    # The samples go along a first axis, over which a sum is quick however small p is.
    weights, shifts, means = map(xp.stack, stacked)
    weight = xp.sum(weights, axis=0)
    divisor = xp.where(weight > 0, weight, 1.0)
    shares = weights / divisor
    shift = be.stop_gradient(xp.sum(shares * (shifts + means), axis=0))
    gaps = (shifts - shift) + means
    mean = xp.sum(shares * gaps, axis=0)

    gains, among = xp.sqrt(be.stop_gradient(shares)), gaps - mean
    within = [root * gains[at, ...] for at, root in enumerate(roots)]
    rows = xp.concat([*within, _as_rows(be, among * gains)], axis=-2)
    root = _triangle(be, be.stop_gradient(rows))
    if differentials[0] is None:
        return Sample(weight, shift, mean, root)
    among, shares = _as_rows(be, among), _as_rows(be, shares)
    differential = differential_of(be, _merged_covariance, among, shares, tuple(samples))
    # Summed as the weights are, so that it stays exactly 1 where there has been no decay.
    mean_decay = xp.sum(weights * xp.stack(decays), axis=0) / divisor
    return Sample(weight, shift, mean, root, differential, mean_decay)


def _as_rows(be: Backend, stacked: Array) -> Array:
    """``(k, ..., 1, p)`` as ``(..., k, p)``."""
    return be.xp.moveaxis(stacked[..., 0, :], 0, -2)


def differential_of(
    be: Backend, matrix_of: Callable[..., Array], rows: Array, *others: Tree
) -> Array:
    """``M - stop_gradient(M)`` for ``M = matrix_of(be, rows, *others)``: see `Sample.differential`.

    A custom rule would save the products, but JAX drops it from second derivatives in a scan.
    """
    if not be.is_differentiated(rows, others):
        return zeros(be, (*rows.shape[:-2], rows.shape[-1], rows.shape[-1]), rows.dtype)
    matrix = be.optimization_barrier(matrix_of(be, rows, *others))
    return be.xp.where(be.xp.isfinite(matrix), matrix - be.stop_gradient(matrix), 0.0)


def _triangle(be: Backend, rows: Array) -> Array:
    *batch, n, p = rows.shape
    upper = be.qr_r(be.xp.reshape(rows, (math.prod(batch), n, p)))
    return be.xp.reshape(upper, (*batch, min(n, p), p))


def _covariance(be: Backend, centred: Array, shares: Array) -> Array:
    return (centred * shares).mT @ centred


def _merged_covariance(be: Backend, among: Array, shares: Array, samples: Tree) -> Array:
    within = (one.covariance() * shares[..., at : at + 1, :] for at, one in enumerate(samples))
    return sum(within, _covariance(be, among, shares))
