"""All that a fit needs of some rows of one data set, in a size that does not grow with them.

Summaries merge associatively, in the order of their rows. They are always in float64 and on the
host, and no rank is decided until the last is turned into a factorization.
"""

from typing import NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, tree_map
from .._core.factorization import Factorization
from .._core.moments import guess_mean
from .._core.parts import Parts, difference
from .._core.sums import total_weight
from .factorize_sample import location_of
from .gram_root import gram_root
from .last_rows import last_rows_of
from .sample import Sample, mean_and_root, merge_samples, sample_of_fit, translated


class Summary(NamedTuple):
    """Arrays have a leading axis of length 1."""

    origin: Parts  # (1, 1, p); a row of the data in the columns that are exact, else 0
    sample: Sample  # measured from the origin
    last_rows: Array  # (1, ·, p), from the origin: the rows that may orient W


def summarise(be: Backend, x: Array, weights: Array | None, origin: Parts) -> Summary:
    """Summarise finite float64 rows ``(1, n, p)`` of positive weight, measured from `origin`.

    The summary has no last rows yet: see `with_last_rows`.
    """
    count = total_weight(be, x, weights)
    shift = guess_mean(be, x, weights, count)
    weight = be.to_numpy(count)
    found = gram_root(be, x, weights, shift, weight.item()) if x.shape[1] > 2 * x.shape[2] else None
    mean, root = found or tree_map(be.to_numpy, mean_and_root(be, x - shift, weights))
    return Summary(origin, Sample(weight, be.to_numpy(shift), mean, root), mean[:, :0])


def of_factorization(fitted: Factorization, origin: Parts) -> Summary:
    """The summary of rows that were fitted on the host, with no last rows."""
    sample = sample_of_fit(HOST, tree_map(lambda array: array.astype(np.float64), fitted))
    return Summary(origin, sample, sample.mean[:, :0])


def with_last_rows(be: Backend, summary: Summary, rows: Array) -> Summary:
    """The summary, with those of `rows` that may orient W."""
    location = tree_map(be.asarray, location_of(HOST, summary.sample, np.float64)[0])
    return summary._replace(last_rows=be.to_numpy(last_rows_of(be, rows, location)))


def measured_from(summary: Summary, origin: Parts) -> Summary:
    """The same summary about another origin."""
    step = difference(HOST, summary.origin, origin)
    return Summary(origin, translated(HOST, summary.sample, (step,)), summary.last_rows + step)


def merged(*summaries: Summary | None) -> Summary | None:
    """The summary of the rows of all, in this order. None stands for no rows."""
    present = [summary for summary in summaries if summary is not None]
    if len(present) < 2:
        return present[0] if present else None
    with HOST.context():
        origin = present[0].origin
        _, samples, kept = zip(*(measured_from(one, origin) for one in present), strict=True)
        whole = Summary(origin, merge_samples(HOST, samples), None)
        return with_last_rows(HOST, whole, np.concat(kept, axis=1))
