"""The cluster-mass test (Maris and Oostenveld 2007). Its graphs are searched on the host.

Members with ``pvalue <= alpha`` that are joined through neighbours form a cluster, whose mass is
the sum of ``-log_pvalue``. Its p-value is the share of arrangements whose largest mass is as great.
With one variable and one degree of freedom, effects of opposite sign are not joined.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._backend import HOST, Array, Backend, tree_map
from ..hypothesis.criteria import Dimensions
from .adjacency import Clustering
from .families import log_pvalue_of, uneven_sizes
from .panels import Prepared, observed_directions


class ClusterTally:
    """The observed clusters, and how many arrangements so far have reached the mass of each."""

    def __init__(
        self,
        be: Backend,
        clustering: Clustering,
        prepared: Sequence[Prepared],
        log_pvalues: Sequence[Array],
    ) -> None:
        """`log_pvalues` are the observed ones, ``(b,)`` for each panel."""
        _require_common_arrangements(be, prepared)
        self.be, self.clustering = be, clustering
        self.families: list[Any] = [scoring.family for _, scoring, _ in prepared]
        self.tests = [scoring.test for _, scoring, _ in prepared]
        panels, _, thresholds = zip(*prepared, strict=True)
        self.sizes = [tree_map(self._on_host, panel.size) for panel in panels]

        # An arrangement that ties with the observed one must find its clusters again.
        log_alpha = math.log(clustering.alpha)
        self.limit = log_alpha + 2 * be.xp.finfo(panels[0].z.dtype).eps ** 0.75
        self.least_scores = [
            _least_scores(test, size, be.to_numpy(panel.testable), self.limit)
            for test, size, panel in zip(self.tests, self.sizes, panels, strict=True)
        ]
        pvalues = [be.to_numpy(be.xp.exp(be.stop_gradient(log_p))) for log_p in log_pvalues]
        inside = self._by_family(pvalues) <= clustering.alpha
        # The masses come from scores that are lowered by their rounding, so that a tie is a hit.
        lowered = [
            log_pvalue_of(HOST, test, self._on_host(threshold.score), size)
            for test, threshold, size in zip(self.tests, thresholds, self.sizes, strict=True)
        ]
        self.shape, self.places = inside.shape, np.flatnonzero(inside)
        self.signed = all(
            scoring.one_variable and (size.hypothesis[be.to_numpy(panel.testable)] == 1).all()
            for (panel, scoring, _), size in zip(prepared, self.sizes, strict=True)
        )
        positive = None
        if self.signed:
            observed = [
                observed_directions(be, one.panel, one.scoring.nuisance) > 0 for one in prepared
            ]
            positive = self._by_family(list(map(be.to_numpy, observed))).ravel()[self.places]
        self.labels = _components(clustering.neighbours, self.places, positive, inside.size)
        self.masses = np.bincount(self.labels, -self._by_family(lowered).ravel()[self.places])
        self.family_of = np.zeros(len(self.masses), int)
        self.family_of[self.labels] = self.places // max(self.shape[1], 1)
        self.hits = np.zeros(len(self.masses), int)

        # For each data set of each panel, its place in the (families, members) of the call.
        self.place_of = self._by_panel(np.arange(inside.size).reshape(self.shape))

    def add(self, scores: Sequence[Array], positive: Sequence[Array]) -> None:
        """Count a block of arrangements, from each panel's scores ``(b, r)``.

        If the tally is `signed`, `positive` flags the effects that are so.
        """
        if not len(self.masses):
            return
        (families, members), r = self.shape, scores[0].shape[1]
        found, signs = [], []
        for at, own in enumerate(map(self.be.to_numpy, scores)):
            test, size, least = self.tests[at], self.sizes[at], self.least_scores[at]
            # Only the few scores that can be significant need their tails.
            sets, orders = np.divmod(np.flatnonzero(own >= least[:, None]), r)
            arrays = (own[sets, orders].astype(float), Dimensions(*(one[sets] for one in size)))
            log_p = HOST.map_blocks(partial(log_pvalue_of, HOST, test), arrays, cost=4)
            inside = log_p <= self.limit
            sets, orders = sets[inside], orders[inside]
            found.append((orders * families * members + self.place_of[at][sets], -log_p[inside]))
            if self.signed:
                signs.append(self.be.to_numpy(positive[at])[sets, orders])
        places, weights = map(np.concatenate, zip(*found, strict=True))
        side = np.concatenate(signs) if self.signed else None
        labels = _components(self.clustering.neighbours, places, side, r * families * members)
        largest = np.zeros(r * families)
        np.maximum.at(largest, places // members, np.bincount(labels, weights)[labels])
        reached = largest.reshape(r, families)[:, self.family_of] >= self.masses
        self.hits += np.count_nonzero(reached, axis=0)

    def results(self, extra: int) -> list[tuple[Array, Array]]:
        """For each panel, the number of each data set's cluster or -1, and that cluster's hits.

        `extra` is added to the hits that were counted.
        """
        numbers, hits = np.full(self.shape, -1), np.zeros(self.shape, int)
        first = np.searchsorted(self.family_of, self.family_of)  # of each family's clusters
        numbers.flat[self.places] = self.labels - first[self.labels]
        hits.flat[self.places] = np.maximum(self.hits + extra, 1)[self.labels]
        return list(zip(self._by_panel(numbers), self._by_panel(hits), strict=True))

    def _on_host(self, array: Array) -> Array:
        return self.be.to_numpy(array).astype(float)

    def _by_family(self, arrays: Sequence[Array]) -> Array:
        """``(b,)`` for each panel, as ``(families, members)``."""
        parts = [one.gather(HOST, array) for one, array in zip(self.families, arrays, strict=True)]
        return np.concatenate(parts, axis=1)[:, self.clustering.order]

    def _by_panel(self, array: Array) -> list[Array]:
        """The reverse."""
        ends = np.cumsum([family.members for family in self.families])[:-1]
        parts = np.split(array[:, np.argsort(self.clustering.order)], ends, axis=1)
        return [one.scatter(HOST, part) for one, part in zip(self.families, parts, strict=True)]


def _require_common_arrangements(be: Backend, prepared: Sequence[Prepared]) -> None:
    if be.is_traced([(panel, threshold) for panel, _, threshold in prepared], be.arange(1) + 0):
        raise TypeError(
            "`adjacency` needs values to find clusters in, and this call is traced. "
            "Call it outside jit and vmap."
        )
    if not prepared[0].scoring.may_enumerate or all(
        one.panel.table.absent is None for one in prepared
    ):
        return
    parts: list[Any] = [
        (scoring.family, be.xp.astype(panel.testable, panel.z.dtype), panel.table.absent)
        for panel, scoring, _ in prepared
    ]
    if be.any(uneven_sizes(be, parts) > 0):
        raise ValueError(
            "`n_resamples` is enough to list every arrangement of the rows, but the members of a "
            "family lack different rows, so no list suits them all. For a cluster test, drop the "
            "incomplete rows, or lower `n_resamples` so that random permutations are drawn."
        )


def _least_scores(test: str, size: Dimensions, testable: Array, limit: float) -> Array:
    """For each data set, a score just under those whose log p-value is at most `limit`."""
    distinct, which = np.unique(np.stack(size)[:, testable], axis=1, return_inverse=True)
    low = np.full(distinct.shape[1], -64.0)
    for step in 2.0 ** np.arange(6, -8, -1):  # bisection on the logarithm of the score
        log_p = log_pvalue_of(HOST, test, 2 ** (low + step), Dimensions(*distinct))
        low = np.where(log_p > limit, low + step, low)
    least = np.full(len(testable), np.inf)
    least[testable] = 2 ** low[which.ravel()]
    return least


def _components(neighbours: Any, places: Array, positive: Array | None, size: int) -> Array:
    """Number the connected sets among `places`, in the order of their first entries.

    The places lie in a flat array of `size` entries, which holds many families end to end. Two
    that differ in `positive` are not joined.
    """
    from scipy.sparse import csgraph, csr_array

    count = len(places)
    if count == 0:
        return places
    node = np.full(size, -1, np.int32)
    node[places] = np.arange(count)
    members = places % neighbours.shape[0]
    rows = neighbours[members]
    one = np.repeat(np.arange(count), np.diff(rows.indptr))
    other = node[(places - members)[one] + rows.indices]
    joined = other >= 0
    if positive is not None:
        joined &= positive[one] == positive[other]
    graph = csr_array((rows.data[joined], (one[joined], other[joined])), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]
