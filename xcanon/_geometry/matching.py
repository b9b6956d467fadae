"""The best templates for each query: screened by matrix products, then scored from residuals.

Queries are ``(s, q, n, ·)`` and templates ``(s, t, n, ·)``, for s separate searches. Both scores
are the residual sum of squares of some columns of the query on a basis of the template: its
centred columns scaled to a sum of squares of 1, or its own orthonormal basis.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit, tree_map
from .._core.basis import basis
from .._core.regression import as_target, at_most_one, regress
from .._core.sums import present_rows
from .._core.tolerances import Tolerance, precision

_BLOCK = 2**19, 2**24
"""The fewest and the most array elements for a block of queries."""

_FEW = 8
"""Up to this many best scores are found by repeated search, and more by sorting."""


class Rule(NamedTuple):
    projection: bool  # whether the metric is "projection", and not "residual"
    queries: Tolerance
    templates: Tolerance


class Shapes(NamedTuple):
    """Finite shapes along one leading axis."""

    x: Array  # (b, n, p)
    weights: Array | None  # (b, n, 1)


class Columns(NamedTuple):
    """Shapes as the columns that a score regresses on one another."""

    z: Array  # (b, n, m), 0 in the rows that have no weight
    rank: Array  # (b,), floating; under the residual metric, a query has 1 unless it is constant


def _of_templates(be: Backend, shapes: Shapes, tolerance: Tolerance) -> Columns:
    z, rank, _ = basis(be, *shapes, tolerance=tolerance, follow="any")
    rank = be.full(z.shape[:1], z.shape[2]) if rank is None else rank
    return Columns(present_rows(be, z, shapes.weights), be.xp.astype(rank, z.dtype))


def _of_queries(be: Backend, shapes: Shapes, rule: Rule) -> Columns:
    if rule.projection:
        return _of_templates(be, shapes, rule.queries)
    target = as_target(be, *shapes, rule.queries)
    varies = be.xp.any(target.to_unit > 0, axis=(1, 2))
    return Columns(target.rows * target.to_unit, be.xp.astype(varies, shapes.x.dtype))


def _on_columns(
    be: Backend, query: Columns, template: Columns, rule: Rule, weights: Array | None = None
) -> tuple[Array, Array]:
    """The scores of pairs, and flags for those whose template would fit any query."""
    xp = be.xp
    score = xp.sum(regress(be, query.z, template.z, weights)[1], axis=(1, 2))
    score = score + (template.rank - query.rank) / 2 if rule.projection else at_most_one(be, score)
    if weights is None:
        return score, template.rank >= query.z.shape[1] - 1
    rows = xp.sum(xp.astype(weights > 0, score.dtype), axis=(1, 2))
    return xp.where(rows > 0, score, math.inf), template.rank >= rows - 1


def _on_shapes(be: Backend, query: Shapes, template: Shapes, rule: Rule) -> tuple[Array, Array]:
    """The same from the landmarks that both shapes of each pair have; inf if there are none."""
    weights = query.weights
    if template.weights is not None:
        weights = template.weights if weights is None else weights * template.weights
    query, template = (Shapes(present_rows(be, x, weights), weights) for x, _ in (query, template))
    columns = _of_queries(be, query, rule), _of_templates(be, template, rule.templates)
    return _on_columns(be, *columns, rule, weights)


def _take(be: Backend, tree: Tree, indices: Array) -> Tree:
    return tree_map(lambda array: be.xp.take(array, indices, axis=0), tree)


def _score(
    be: Backend, which: Array, against: Array, queries: Tree, templates: Tree, *, rule: Rule
) -> tuple[Array, Array]:
    """Score the listed pairs of `Shapes`, or of `Columns` if no landmark is hidden."""
    scorer = _on_shapes if isinstance(queries, Shapes) else _on_columns
    return scorer(be, _take(be, queries, which), _take(be, templates, against), rule)


def _recompute(be: Backend, *arguments: Tree, rule: Rule) -> Array:
    scores = _score(be, *arguments, rule=rule)[0]
    return be.xp.where(scores < math.inf, scores, precision(be, scores).largest)


def _explained(be: Backend, y: Array, z: Array) -> Array:
    """``|z.mT @ y|²`` for all pairs, from ``(s, q, k, n)`` and ``(s, n, m, t)``: one product."""
    xp = be.xp
    (s, q, k, n), (_, _, m, t) = y.shape, z.shape
    cross = xp.reshape(y, (s, q * k, n)) @ xp.reshape(z, (s, n, m * t))
    return be.squares(xp.reshape(cross, (s, q, k * m, t)), -2)


def _explained_on_visible(be: Backend, y: Array, z: Array, weights: Array) -> tuple[Array, Array]:
    """The same under each query's ``(s, q, n)`` weights, and which pairs need the fallback.

    A template's basis is not orthonormal on the visible landmarks, but products give its Gram
    matrix there for all pairs. Those are factored by Cholesky, all pairs at once.
    """
    xp = be.xp
    (s, q, k, n), (_, _, m, t) = y.shape, z.shape
    count = xp.sum(weights, axis=-1, keepdims=True)
    shares = weights / xp.where(count > 0, count, 1.0)
    rows = xp.reshape(y * (shares * xp.sqrt(count))[:, :, None, :], (s, q * k, n))
    flat = xp.reshape(z, (s, n, m * t))
    cross = xp.reshape(rows @ flat, (s, q, k, m, t))
    means = xp.reshape(shares @ flat, (s, q, m, t))
    # A pivot is too small when so much has cancelled that the score could miss its accuracy.
    least_pivot = 1e-3 if precision(be, y).eps < 1e-10 else 1e-2

    explained, needs_fallback = 0, False
    done: list[tuple[Array, Array]] = []
    for j in range(m):
        products = xp.reshape(z[:, :, j : j + 1, :] * z[:, :, j:, :], (s, n, (m - j) * t))
        raw = xp.reshape(shares @ products, (s, q, m - j, t))
        row, right = raw - means[:, :, j : j + 1, :] * means[:, :, j:, :], cross[:, :, :, j, :]
        for i, (earlier, solved) in enumerate(done):
            multiple = earlier[:, :, j - i : j - i + 1, :]
            row, right = row - multiple * earlier[:, :, j - i :, :], right - multiple * solved
        pivot = row[:, :, :1, :]
        accepted = pivot > least_pivot * (raw[:, :, :1, :] + 1 / n) / 2
        live = xp.any(z[:, :, j, :] != 0, axis=1)[:, None, :]
        needs_fallback = (live & ~accepted[:, :, 0, :]) | needs_fallback
        scale = 1 / xp.sqrt(xp.where(accepted, pivot, math.inf))
        done.append((row * scale, right * scale))
        explained = explained + be.squares(done[-1][1], -2)
    return explained, needs_fallback


def _least(be: Backend, scores: Array, top: int) -> Array:
    """Where the `top` least finite scores are along the last axis, the first on ties."""
    xp = be.xp
    if top > _FEW:
        return xp.argsort(scores, axis=-1, stable=True)[..., :top]
    found = [xp.argmin(scores, axis=-1, keepdims=True)]
    for _ in range(top - 1):
        scores = xp.where(be.arange(scores.shape[-1]) == found[-1], math.inf, scores)
        found.append(xp.argmin(scores, axis=-1, keepdims=True))
    return xp.concat(found, axis=-1)


@jit
def best_matches(
    be: Backend,
    queries: Shapes,
    templates: Shapes,
    unusable: Array | None,
    *,
    searches: int,
    top: int,
    rule: Rule,
) -> Tree:
    """Indices, scores and flags for saturation, each ``(s * q, top)``, for s `searches`.

    A template's weights are 0 or 1. Those flagged `unusable` come last, with a score of inf.
    """
    xp, s = be.xp, searches
    q, t, n = queries.x.shape[0] // s, templates.x.shape[0] // s, queries.x.shape[1]
    hidden = queries.weights is not None or templates.weights is not None
    own, theirs = _of_queries(be, queries, rule), _of_templates(be, templates, rule.templates)
    sides = (queries, templates) if hidden else (own, theirs)
    k, m = own.z.shape[2], theirs.z.shape[2]
    z = xp.permute_dims(xp.reshape(be.stop_gradient(theirs.z), (s, t, n, m)), (0, 2, 3, 1))
    z = xp.reshape(xp.reshape(z, (-1,)), z.shape)  # laid out once, for every block

    # With hidden landmarks, any pair might have to be scored afresh.
    cost = s * (t * (n * (k + m) // 4 if hidden else k * m) + top * n * (k + m))
    blocks = -(-q // max(min(max(be.block_size, _BLOCK[0]), _BLOCK[1]) // cost, 1))
    size = -(-q // blocks)
    search = be.arange(s)[:, None, None]

    def pairs(which: Array, against: Array) -> Tree:
        both = xp.broadcast_arrays(which, against + t * search)
        return tuple(xp.reshape(side, (-1,)) for side in both)

    def screen(which: Array) -> Array:
        """The scores of a block of queries against all templates, ``(s, size, t)``."""
        (y, rank), weights = _take(
            be, be.stop_gradient((own, queries.weights)), xp.reshape(which, (-1,))
        )
        y, whole = xp.reshape(y, (s, size, n, k)).mT, xp.reshape(rank, (s, size, 1))
        if rule.projection:
            whole = (whole + xp.reshape(theirs.rank, (s, 1, t))) / 2
        if weights is None:
            explained, needs_fallback = _explained(be, y, z), None
        else:
            explained, needs_fallback = _explained_on_visible(
                be, y, z, xp.reshape(weights, (s, size, n))
            )
        scores = whole - explained
        # That difference cancels for a close match, and could not tell it from a closer one.
        flags = scores < precision(be, y).eps ** 0.5 * whole
        if needs_fallback is not None:
            flags = flags | needs_fallback
        if templates.weights is not None:
            flags = flags | xp.reshape(xp.any(templates.weights == 0, axis=(1, 2)), (s, 1, t))
        if be.any(flags) is False:
            return scores
        flags, scores = xp.reshape(flags, (-1,)), xp.reshape(scores, (-1,))
        every = pairs(which, be.arange(t))
        scores = be.recompute_where(
            flags, scores, _recompute, every, be.stop_gradient(sides), rule=rule
        )
        return xp.reshape(scores, (s, size, t))

    def block(index: Array) -> Tree:
        at = index * size + be.arange(size)
        which = xp.where(at < q, at, q - 1)[:, None] + q * search
        scores = screen(which)
        if unusable is not None:
            scores = xp.where(xp.reshape(unusable, (s, 1, t)), precision(be, z).largest, scores)
        indices = _least(be, scores, top)
        left, right = pairs(which, indices)
        scores, saturated = _score(be, left, right, *sides, rule=rule)
        if unusable is not None:
            scores = xp.where(xp.take(unusable, right), math.inf, scores)
        scores, saturated = (xp.reshape(field, indices.shape) for field in (scores, saturated))
        order = xp.argsort(be.stop_gradient(scores), axis=-1, stable=True)
        return tuple(xp.take_along_axis(a, order, axis=-1) for a in (indices, scores, saturated))

    def joined(field: Array) -> Array:
        field = xp.reshape(xp.moveaxis(field, -1, 1), (s, blocks * size, top))
        return xp.reshape(field[:, :q, :], (s * q, top))

    return tree_map(joined, be.map_range(block, blocks))
