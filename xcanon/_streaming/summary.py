"""All that a fit needs of some rows of one data set, in a size that does not grow with them.

Summaries merge associatively, in the order of their rows. They are always in float64 and on the
host, and no rank is decided until the last is turned into a factorization.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, DType, tree_map
from .._core.diagonal import as_diagonal
from .._core.factorization import Factorization
from .._core.moments import guess_mean, total_weight
from .._core.parts import Parts, difference
from .._core.shrinkage import Ridge
from .._core.tolerances import Tolerance
from .factorize_sample import centring_of, factorize_sample
from .gram_root import gram_root
from .last_rows import tail_of
from .sample import Sample, mean_and_root, merge_samples, sample_of_fit


class Summary(NamedTuple):
    """The mean is ``total(origin) + shift + mean``. Arrays have a leading axis of length 1."""

    weight: float  # the count of the rows, which is positive
    origin: Parts  # (1, 1, p); a row of the data in the columns that are exact, else 0
    shift: Array  # (1, 1, p)
    mean: Array  # (1, 1, p)
    root: Array  # (1, at most p, p); ``root.mT @ root`` is S over the weight
    tail: Array  # (1, ·, p), from the origin: the rows that may orient W

    @property
    def sample(self) -> Sample:
        """The rows as measured from the origin."""
        return Sample(np.full((1, 1, 1), self.weight), self.shift, self.mean, self.root)


def summarise(be: Backend, x: Array, weights: Array | None, origin: Parts) -> Summary:
    """Summarise finite float64 rows ``(1, n, p)`` of positive weight, measured from `origin`.

    The summary has no tail yet: see `with_tail`.
    """
    count = total_weight(be, x, weights)
    shift = guess_mean(be, x, weights, count)
    weight = be.to_numpy(count).item()
    found = gram_root(be, x, weights, shift, weight) if x.shape[1] > 2 * x.shape[2] else None
    mean, root = found or tree_map(be.to_numpy, mean_and_root(be, x - shift, weights))
    shift = be.to_numpy(shift)
    return Summary(weight, origin, shift, mean, root, shift[:, :0])


def of_factorization(fitted: Factorization, origin: Parts) -> Summary:
    """The summary of rows that were fitted on the host, with no tail."""
    wide = tree_map(lambda array: array.astype(np.float64), fitted)
    weight, shift, mean, root, _ = sample_of_fit(HOST, wide)
    return Summary(weight.item(), origin, shift, mean, root, shift[:, :0])


def with_tail(be: Backend, summary: Summary, rows: Array) -> Summary:
    """The summary, with those of `rows` that may orient W."""
    centring = tree_map(be.asarray, centring_of(HOST, summary.sample, np.float64)[0])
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
    summaries = [measured_from(one, origin) for one in summaries]
    weight, shift, mean, root, _ = merge_samples(HOST, [one.sample for one in summaries])
    merged = Summary(weight.item(), origin, shift, mean, root, None)
    return with_tail(HOST, merged, np.concat([one.tail for one in summaries], axis=1))


def factorization_of(
    summary: Summary, ridge: Ridge, tolerance: Tolerance, dtype: DType
) -> Factorization:
    """The factorization of more than p rows that were stored in `dtype`."""
    stored = np.full(summary.mean.shape, tolerance.stored, dtype)
    return factorize_sample(HOST, summary.sample, as_diagonal(ridge), stored, tolerance.rtol)
