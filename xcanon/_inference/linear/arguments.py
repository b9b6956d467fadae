"""The arguments that `manova`, `linear_test` and `hotelling` share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..._backend import common_backend
from ..._core.shared import Samples
from ..._inputs.arrays import Received, receive, receive_optional
from ..._inputs.checks import Index, NanPolicy, broadcast_batches
from ..._inputs.datasets import DataSets
from ..._inputs.paired import broadcast_sets, may_share
from ..._inputs.read_data import read_data
from ..arguments import check_resampling, read_axes
from ..permutation.adjacency import CLUSTER_ALPHA, Clustering, read_clustering
from .column_sets import ColumnSets, Piece


@dataclass
class Resampling:
    """The keywords of a permutation test."""

    n_resamples: int = 0
    rng: Any = None
    progress: bool | None = None
    family_axis: Any = None
    adjacency: Any = None
    cluster_alpha: float = CLUSTER_ALPHA

    def __post_init__(self) -> None:
        needing = {"family_axis": self.family_axis, "rng": self.rng, "adjacency": self.adjacency}
        self.n_resamples = check_resampling(self.n_resamples, self.progress, **needing)


@dataclass
class Options:
    """The keywords that every linear test takes."""

    resampling: Resampling
    column_sets: Any = None
    weights: Any = None
    rtol: float | None = None
    nan_policy: NanPolicy = "raise"

    @property
    def by_moments(self) -> bool:
        """Whether the test needs nothing of ordinary rows but their moments."""
        return self.column_sets is None and not self.resampling.n_resamples


class Responses(NamedTuple):
    """The responses of a call, and how they form families for `fwer_pvalue`."""

    data: DataSets
    resampling: Resampling
    sets: ColumnSets | None
    family_axes: Index | None
    clustering: Clustering | None
    one_design: bool
    """Whether only `x` has batch axes. Only then is a design that tests nothing an error."""

    def pieces(self) -> Iterable[Piece]:
        """All the data sets or, with `column_sets`, those of each width in turn."""
        return [Piece(self.data)] if self.sets is None else self.sets.pieces(self.data)


def receive_regressors(value: Any, name: str, n: int) -> Received:
    """Require ``(..., n, q)``. One variable may come as ``(n,)``."""
    table = receive(value, name)
    given = table.shape
    if len(given) == 1:
        table = table._replace(parts=tuple(part[:, None] for part in table.parts))
    if table.shape[-2:-1] != (n,):
        raise ValueError(
            f"`{name}` must have shape (..., {n}, q), one row for each row of `x`; got {given}."
        )
    return table


def read_responses(
    x: Received,
    others: dict[str, Any],
    batches: dict[str, Index],
    options: Options,
    tables: Sequence[Received] = (),
) -> Responses:
    """Read `x` beside the arguments `others`, whose leading axes are `batches`.

    The rows may come as `Samples`. Others stay `Shared`, if they and the design's `tables` gain.
    """
    if isinstance(samples := x.parts[0], Samples):
        first = x._replace(parts=samples.tables[:1])
        data = read_data(first, weights=None, rtol=options.rtol, nan_policy=options.nan_policy)
        return as_responses(
            replace(data.broadcast(samples.outline.shape), x=samples), options.resampling
        )
    be = common_backend(x=x.parts, **others, weights=options.weights)
    sets = None if options.column_sets is None else ColumnSets(be, options.column_sets, x)
    weights = receive_optional(options.weights, "weights")
    data = read_data(
        x if sets is None else sets.filled(),
        weights=weights,
        rtol=options.rtol,
        nan_policy=options.nan_policy,
        beside=others,
        in_place=options.by_moments,
    )
    batch = broadcast_batches(x=data.batch, **batches)
    shared = bool(tables) and options.by_moments and may_share(data, batch, weights, *tables)
    shared = shared and not be.is_differentiated(data.x, data.weights, *(t.parts for t in tables))
    data = broadcast_sets(data, batch, shared=shared)
    one_design = not any(batches.values()) and (weights is None or len(weights.shape) == 1)
    return as_responses(data, options.resampling, sets, one_design)


def as_responses(
    data: DataSets, options: Resampling, sets: ColumnSets | None = None, one_design: bool = False
) -> Responses:
    """The same for data that have been read."""
    axes = None if options.family_axis is None else read_axes(options.family_axis, data.batch)
    axes = axes if sets is None else (*(axes or ()), len(data.batch))
    panels = None if sets is None else sets.groups
    clustering = read_clustering(options.adjacency, options.cluster_alpha, data.batch, axes, panels)
    return Responses(data, options, sets, axes, clustering, one_design)


def is_pooled(equal_covariance: Any, **needing: Any) -> bool:
    """Check `equal_covariance`, and that no option `needing` it comes without it."""
    if not isinstance(equal_covariance, bool | np.bool_):
        raise TypeError(f"`equal_covariance` must be True or False; got {equal_covariance!r}.")
    for name, value in () if equal_covariance else needing.items():
        if value is not None:
            raise ValueError(
                f"`{name}` cannot be used with equal_covariance=False, which compares the "
                "plain means of groups by the Wald statistic. Leave one of the two out."
            )
    return bool(equal_covariance)
