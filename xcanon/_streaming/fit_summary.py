"""One data set fitted from pieces of its rows: what `fit_chunks` and Dask's row chunks share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, DType, tree_map
from .._core.factorization import with_explicit_scale
from .._core.orientation import orientation_from_tail
from .._core.parts import Parts, difference, split
from .._geometry.whitener import Whitener
from .._inputs.checks import NanPolicy
from .._inputs.datasets import DataSets
from .._inputs.read_data import read_data
from .factorize_sample import factorize_sample
from .sample import Sample
from .summary import Summary, measured_from, summarise, with_last_rows


class Rows(NamedTuple):
    """Checked rows of positive weight, in float64."""

    be: Backend
    x: Array  # (1, n, p), less the origin
    weights: Array | None  # (1, n, 1)
    origin: Parts  # two arrays (1, 1, p) on the host

    def summary(self) -> Summary | None:
        """None stands for no rows."""
        with self.be.context(), HOST.context():
            return with_last_rows(self.be, summarise(*self), self.x) if self.x.shape[1] else None


def read_piece(x: Any, weights: Any = None, *, nan_policy: NanPolicy, name: str = "x") -> DataSets:
    """A piece of the rows, checked and with the `nan_policy` applied."""
    return read_data(x, weights=weights, rtol=None, nan_policy=nan_policy, fitted=False, name=name)


def rows_of(data: DataSets, at: int = 0) -> Rows:
    """The rows that take part, of one of the data sets. Those come from `read_piece`."""
    be, xp = data.be, data.be.xp
    x, weights, origin = tree_map(
        lambda array: xp.astype(array[at : at + 1, ...], xp.float64, copy=False),
        (data.x, data.weights, data.origin),
    )
    if weights is not None:
        present = xp.nonzero(weights[0, :, 0])[0]
        x, weights = xp.take(x, present, axis=1), xp.take(weights, present, axis=1)
        weights = weights if be.any(weights != 1) else None
    high, *rest = [np.array(be.to_numpy(part)) for part in origin] or [_zeros(x)]
    return Rows(be, x, weights, (high, sum(rest, _zeros(x))))


def _zeros(x: Array) -> Array:
    return np.zeros((1, 1, x.shape[-1]))


def joined(pieces: Sequence[Rows], origin: Parts) -> Rows:
    """Rows on the host, end to end and about one origin."""
    x = [
        piece.x + step if (step := difference(HOST, piece.origin, origin)).any() else piece.x
        for piece in pieces
    ]
    weights = None
    if any(piece.weights is not None for piece in pieces):
        each = [np.ones_like(r.x[:, :, :1]) if r.weights is None else r.weights for r in pieces]
        weights = np.concat(each, axis=1)
    return Rows(HOST, np.concat(x, axis=1), weights, origin)


def kept_origin(origin: Parts, only_integers: Any) -> Parts:
    """Floating columns keep their offset, which sets their rounding."""
    return tuple(np.where(only_integers, part, 0.0) for part in origin)


def fit_summaries(
    data: DataSets, summaries: Sequence[Summary | None], only_integers: Any, dtype: DType
) -> Whitener:
    """The whitener of a summary for each data set. `data` holds the options and the flags."""
    p = data.x.shape[-1]
    zeros = _zeros(data.x)
    nothing = Summary((zeros, zeros), Sample(zeros[:, :, :1], zeros, zeros, zeros), zeros)
    stored = np.full(zeros.shape, data.tolerance.stored, dtype)
    fits = []
    with HOST.context():
        for summary in summaries:
            summary = summary or nothing
            summary = measured_from(summary, kept_origin(summary.origin, only_integers))
            fitted = factorize_sample(HOST, summary.sample, data.ridge, stored, data.tolerance.rtol)
            fitted, rotation, last_rows = (
                with_explicit_scale(HOST, fitted),
                None,
                summary.last_rows.astype(dtype),
            )
            if data.ridge is None:
                rotation = orientation_from_tail(HOST, last_rows, fitted, data.tolerance)
            origin = split(HOST, summary.origin, dtype) if np.any(only_integers) else ()
            fits.append((fitted, rotation, origin))
        fitted, rotation, origin = tree_map(lambda *arrays: np.concat(arrays), *fits)
        fitted = fitted._replace(rank=data.marked_rank(fitted.rank))
        fitted, rotation, origin = tree_map(data.unflatten, (fitted, rotation, origin))
    return Whitener(fitted, rotation, origin, p, data.columns)
