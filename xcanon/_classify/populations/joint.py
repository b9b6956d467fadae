"""Simultaneous classification: branch and bound over the labels, on the host in float64.

Labelling a row adds its squared distance from that class's present mean to the objective, and
moves the means as one more observation would. The nodes of a level are expanded many at a time.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..._backend import Array, Record, tree_map
from .scores import Joint

_WORK = 2**32
"""Array elements that a search may touch, unless it is given a limit on nodes."""

_BLOCK = 2**18
"""Array elements that one step of the search should touch."""

_TIE = 1e-12
"""A labelling is better only if its objective is smaller by this share."""


class NodeLimitWarning(UserWarning):
    """`predict_jointly` reached its limit on nodes before it could prove its labels optimal."""


class JointPrediction(Record):
    """The result of `PopulationClassifier.predict_jointly`.

    Attributes
    ----------
    labels : array, shape (..., n)
        As from `predict`.
    objective : array, shape (...)
        The squared distance of all the observations from the manifold that the labels define, less
        the part common to all labellings.
    optimal : array of bool, shape (...)
        Whether the search proved that no labelling has a smaller objective.
    """

    labels: Array
    objective: Array
    optimal: Array


class _Nodes(NamedTuple):
    """What k labellings of some rows make of the means. The last axis runs over the labellings."""

    means: Array  # (c, g, d, e, k)
    covariance: Array  # (c, c, g, d, d, k), or a last axis of 1 if all share it
    cost: Array  # (k,)


def _times(matrix: Array, columns: Array) -> Array:
    """A matrix product over the two axes before the last."""
    if matrix.shape[-2] == 1:
        return matrix * columns
    return np.moveaxis(np.moveaxis(matrix, -1, -3) @ np.moveaxis(columns, -1, -3), -3, -1)


def _precision(covariance: Array, weight: float) -> Array:
    """The inverse of ``I / weight + covariance``."""
    d = covariance.shape[-2]
    if d == 1:
        return 1 / (1 / weight + covariance)
    matrices = np.eye(d) / weight + np.moveaxis(covariance, -1, -3)
    return np.moveaxis(np.linalg.inv(matrices), -3, -1)


def _observe(nodes: _Nodes, j: int, row: Array, weight: float = 1.0) -> _Nodes:
    """Give class j `weight` copies of `row`; a weight of -1 takes one back."""
    means, covariance, cost = nodes
    precision, gap = _precision(covariance[j, j], weight), row - means[j]
    gain = _times(covariance[:, j], precision)
    return _Nodes(
        means + _times(gain, gap),
        covariance - _times(gain[:, None], covariance[j]),
        cost + np.sum(gap * _times(precision, gap), axis=(0, 1, 2)),
    )


def _precisions(nodes: _Nodes, sharing: int) -> Array:
    """The metric of each class, if `sharing` rows pay equal parts of the price of moving a mean."""
    own = np.arange(len(nodes.means))
    return _precision(sharing * nodes.covariance[own, own], 1.0)


def _costs(nodes: _Nodes, rows: Array) -> Array:
    """What each class would add ``(k, c)``, for rows ``(g, d, e, k)`` that go with the nodes."""
    gaps = rows - nodes.means
    return np.sum(gaps * _times(_precisions(nodes, 1), gaps), axis=(1, 2, 3)).T


def _monomials(rows: Array) -> Array:
    """For each row, the terms of which its squared distances are linear combinations."""
    n, rows = len(rows), rows[..., 0]
    return np.hstack([(rows @ rows.mT).reshape(n, -1), rows.reshape(n, -1), np.ones((n, 1))])


def _bound(nodes: _Nodes, monomials: Array, excluded: Array) -> Array:
    """At most what any labels of the remaining rows would add, ``(k,)``.

    Each row moves the means as suits it alone, and pays only its share of the price.
    """
    c, *_, k = nodes.means.shape
    precision = _precisions(nodes, len(monomials))
    pulled = _times(precision, nodes.means).reshape(c, -1, k)
    constant = np.einsum("cak,cak->ck", pulled, nodes.means.reshape(c, -1, k))[:, None]
    # Expanded squares cancel, so each is lowered by more than its rounding.
    terms = [precision.reshape(c, -1, k) * (1 - _TIE), -2 * pulled, constant * (1 - _TIE)]
    costs = monomials @ np.concatenate(terms, axis=1)  # (c, n, k)
    costs[excluded.T] = np.inf
    return np.sum(np.maximum(np.min(costs, axis=0), 0.0), axis=0)


def _side_by_side(rows: Array) -> Array:
    return np.moveaxis(rows[..., 0], 0, -1)


def _fitted(root: _Nodes, rows: Array, labels: Array) -> _Nodes:
    """The node of one whole labelling."""
    node = root
    for j in np.unique(labels):
        members = rows[labels == j]
        mean = members.mean(axis=0)
        node = _observe(node, j, mean, len(members))
        node = node._replace(cost=node.cost + np.sum((members - mean) ** 2))
    return node


def _improved(root: _Nodes, rows: Array, excluded: Array, labels: Array) -> tuple[Array, float]:
    """Move rows until no single move lowers the objective."""
    node, index = _fitted(root, rows, labels), np.arange(len(rows))
    while True:
        costs = np.where(excluded, np.inf, 0.0)
        for j in np.unique(labels):
            members = _side_by_side(rows[labels == j])
            costs[labels == j] += _costs(_observe(node, j, members, -1.0), members)
        best = np.argmin(costs, axis=1)
        savings = costs[index, labels] - costs[index, best]
        # Moves made together can undo each other, so fall back on fewer, down to the best alone.
        movers = np.argsort(-savings)[: np.count_nonzero(savings > 0)]
        while len(movers):
            trial = labels.copy()
            trial[movers] = best[movers]
            moved = _fitted(root, rows, trial)
            if moved.cost[0] < node.cost[0] * (1 - _TIE):
                node, labels = moved, trial
                break
            movers = movers[: len(movers) // 2]
        else:
            return labels, float(node.cost[0])


def search(
    problems: Joint, present: Array, invalid: Array, max_nodes: int | None
) -> tuple[Array, Array, Array]:
    """For b data sets: the best labels ``(b, n)``, their objectives, and flags for the proved.

    Only the rows that are `present` take part; the others get -1.
    """
    b, n = present.shape
    rows = problems.rows.reshape(b, n, *problems.rows.shape[-3:])
    excluded = np.zeros((b, n, problems.means.shape[-4]), bool)
    if problems.excluded is not None:
        excluded = problems.excluded.reshape(excluded.shape)
    means = np.broadcast_to(problems.means, (b, *problems.means.shape[-4:]))
    covariance = np.broadcast_to(problems.covariance, (b, *problems.covariance.shape[-5:]))
    present = present & np.isfinite(np.sum(np.square(rows, dtype=float), axis=(2, 3, 4)))
    labels, objective, proved = np.full((b, n), -1), np.full(b, np.nan), np.zeros(b, bool)
    for at in np.flatnonzero(~invalid):
        own = present[at]
        problem = Joint(rows[at, own], means[at], covariance[at], excluded[at, own])
        labels[at, own], objective[at], proved[at] = _search_one(problem, max_nodes)
    return labels, objective, proved


def _search_one(problem: Joint, max_nodes: int | None) -> tuple[Array, float, bool]:
    n = len(problem.rows)
    if n == 0:
        return np.zeros(0, int), 0.0, True
    rows = problem.rows[..., None].astype(float)
    covariance = problem.covariance.transpose(1, 3, 0, 2, 4)[..., None].astype(float)
    root = _Nodes(problem.means[..., None].astype(float), covariance, np.zeros(1))
    excluded = problem.excluded
    assert excluded is not None
    alone = np.where(excluded, np.inf, _costs(root, _side_by_side(rows)))
    labels, objective = _improved(root, rows, excluded, np.argmin(alone, axis=1))
    if max_nodes is None:
        max_nodes = _WORK // _size(root, n)

    # The rows furthest from every class raise the cost soonest.
    order = np.argsort(-np.min(alone, axis=1))
    found, proved = _branch(root, rows[order], excluded[order], objective, max_nodes)
    if found is not None:
        labels, objective = _improved(root, rows, excluded, found[np.argsort(order)])
    return labels, objective, proved


def _size(root: _Nodes, left: int) -> int:
    """The array elements that one node touches, with `left` rows still to label."""
    return left * len(root.means) + 4 * (root.means.size + root.covariance.size)


def _branch(
    root: _Nodes, rows: Array, excluded: Array, best: float, max_nodes: int
) -> tuple[Array | None, bool]:
    """The best labels found with an objective under `best`, and whether the search finished."""
    n, found, monomials = len(rows), None, _monomials(rows)
    # A group holds nodes, their links and their ascending bounds. A link is a node's last label
    # and its parent's place in `path`, which holds the links last expanded at each depth.
    stack, path = [(0, (root, np.zeros((2, 1), int), np.zeros(1)))], [np.zeros(0)] * n
    while stack:
        depth, group = stack.pop()
        alive = np.flatnonzero(group[2] < best * (1 - _TIE))
        if not len(alive):
            continue
        choices, left = np.flatnonzero(~excluded[depth]).tolist(), n - depth - 1
        size = min(max(_BLOCK // _size(root, left), 1), max_nodes // len(choices), len(alive))
        if size == 0:
            return found, False
        max_nodes -= size * len(choices)
        if size < len(alive):
            stack.append((depth, tree_map(itemgetter((..., slice(size, None))), group)))
        parents, path[depth], _ = _select(group, alive[:size])

        children = []
        for j in choices:
            nodes = _observe(parents, j, rows[depth])
            bounds = nodes.cost + _bound(nodes, monomials[depth + 1 :], excluded[depth + 1 :])
            child = (nodes, np.stack([np.full(size, j), np.arange(size)]), bounds)
            children.append(_select(child, np.flatnonzero(bounds < best * (1 - _TIE))))
        group = tree_map(lambda *parts: np.concatenate(parts, axis=-1), *children)
        group = _select(group, np.argsort(group[2]))
        if left:
            stack.append((depth + 1, group))
        elif len(group[2]):
            found, best = _traced_back([*path[1:], group[1]]), group[2][0]
    return found, True


def _traced_back(path: list[Array]) -> Array:
    """The labels of the first node at the last depth."""
    labels, place = np.empty(len(path), int), 0
    for depth in reversed(range(len(path))):
        labels[depth], place = path[depth][:, place]
    return labels


def _select(group: tuple[_Nodes, Array, Array], chosen: Array) -> tuple[_Nodes, Array, Array]:
    return tree_map(lambda array: np.take(array, chosen, axis=-1), group)
