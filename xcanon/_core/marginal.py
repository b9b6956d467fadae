"""A covariance on some of its variables, for rows that lack the others.

Each row has its own set of variables, so the batch axis of these functions runs over the rows.
There are two routes. If the covariance is regular, a missing entry is free to take the value that
brings its row nearest, so the whitened row loses its part along `free_axes`. If it may be singular,
`marginal` factors the observed columns anew.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, Backend, Tree, tree_map
from .cholesky import cholesky
from .distances import safe_root
from .factorization import Factorization, with_explicit_scale
from .sums import reciprocal
from .triangular import Triangular

_TRACED_BLOCK = 2**20
"""Array elements that one block of rows touches in a compiled loop."""


class Directions(NamedTuple):
    """``basis = columns @ rotation @ inverse``. What belongs to a dropped direction is 0."""

    basis: Array  # (..., p, r), orthonormal
    rotation: Array  # (..., r, r), with no derivative
    inverse: Array  # (..., r, r), upper triangular
    kept: Array  # (..., 1, r), flags

    def rank(self, be: Backend) -> Array:
        return be.xp.count_nonzero(self.kept[..., 0, :], axis=-1)


def span_of(
    be: Backend, columns: Array, least: Array | float, most: Array | None = None
) -> Directions:
    """The directions of `columns` whose singular values exceed `least`, and at `most` so many."""
    xp, fixed = be.xp, be.stop_gradient(columns)
    values, rotation = be.svd(xp.where(xp.isfinite(fixed), fixed, 0.0))
    values, r = values[..., None, :], values.shape[-1]
    kept = values > least if most is None else (values > least) & (be.arange(r) < most)
    scale = reciprocal(be, values, kept)
    # One Cholesky pass restores the digits of the small directions. The SVD is held constant, so
    # the derivative comes from this pass too.
    rough = (columns @ rotation) * scale
    inverse = cholesky(be, rough.mT @ rough + xp.where(kept, 0.0, be.eye(r, rough.dtype)))[1]
    return Directions(rough @ inverse, xp.where(kept, rotation, 0.0), scale.mT * inverse, kept)


def missing_units(be: Backend, missing: Array, like: Array) -> Array:
    """Rows ``(b, q, p)`` of the identity for the `missing` ``(b, 1, p)`` variables, then zeros."""
    xp, p = be.xp, missing.shape[-1]
    place = xp.cumulative_sum(xp.astype(missing, be.arange(0).dtype), axis=-1)
    q = p if be.is_traced(missing) else max(int(xp.max(place)), 1)
    return xp.astype(missing & (place == be.arange(q)[:, None] + 1), like.dtype)


def free_axes(be: Backend, whitened_units: Array) -> tuple[Directions, Array]:
    """The span of the whitened `missing_units`, and what its loss adds to the log determinant.

    For a covariance C, ``det(C[observed, observed]) = det(C) * det(inv(C)[missing, missing])``.
    """
    xp = be.xp
    peak = be.stop_gradient(xp.max(xp.abs(whitened_units), axis=-1))[..., None, :]
    count = xp.count_nonzero(peak > 0, axis=-1, keepdims=True)
    span = span_of(be, whitened_units.mT * reciprocal(be, peak, peak > 0), 0.0, count)
    pivots = xp.where(span.kept[..., 0, :], be.diagonal(span.inverse), 1.0)
    logs = xp.sum(xp.log(xp.where(peak > 0, peak, 1.0)), axis=(-2, -1))
    return span, 2 * (logs - xp.sum(xp.log(pivots), axis=-1))


def marginal(be: Backend, whole: Factorization, missing: Array) -> Factorization:
    """The factorisation in which the `missing` ``(b, 1, p)`` variables are the constant 0.

    Its rank is decided by the noise of the `whole`. It is not stepwise.
    """
    xp, p = be.xp, missing.shape[-1]
    varies = (whole.length > 0) & ~missing
    root = xp.where(varies, whole.root.scatter_root, 0.0)
    per_noise = reciprocal(be, whole.span.noise, varies)
    least = xp.astype(whole.rank < p, root.dtype)[:, None, None]  # at full rank no noise is known
    most = xp.count_nonzero(varies, axis=-1, keepdims=True)
    columns = (root * per_noise).mT
    span = span_of(be, columns, least, most)
    transform = per_noise.mT * (span.basis @ span.inverse.mT)
    loadings = span.rotation.mT @ root
    if be.is_differentiated(columns):
        # The rotation is held fixed while the directions that it drops turn. That moves some
        # variance out of the kept ones, at second order. `turn` is 0, and its derivative is not.
        turn = span.inverse @ (span.basis.mT @ columns)
        turn = turn - be.stop_gradient(turn)
        lost = turn @ turn.mT / 2
        transform, loadings = transform - transform @ lost, loadings + lost @ loadings
    location = whole.location._replace(
        scale=xp.where(missing, 0.0, with_explicit_scale(be, whole).scale),
        mean=xp.where(missing, 0.0, whole.mean),
        length=xp.where(missing, 0.0, whole.length),
    )
    return whole._replace(
        location=location,
        root=Triangular(transform, loadings, pivot_transform=transform, scatter_root=root),
        rank=xp.where(whole.rank < 0, whole.rank, xp.astype(span.rank(be), whole.rank.dtype)),
        span=whole.span._replace(basis=span.basis),
    )


def column_lengths(be: Backend, matrix: Array) -> Array:
    """``(..., 1, p)``, with no derivative, for columns whose squares may be out of range."""
    matrix = be.stop_gradient(matrix)
    peak = be.xp.max(be.xp.abs(matrix), axis=-2, keepdims=True)
    return (
        peak * safe_root(be, be.squares(matrix * reciprocal(be, peak, peak > 0), -2))[..., None, :]
    )


def in_incomplete_rows(
    be: Backend,
    results: Tree,
    function: Callable[..., Tree],
    missing: Array,
    rows: Tree,
    model: Tree,
    *,
    cost: int,
    **options: object,
) -> Tree:
    """`results`, with ``function(be, missing, rows, model)`` in the rows that lack some variables.

    `results`, `missing` and `rows` are ``(b, n, ...)`` for a `model` ``(b, ...)``, or ``(n, ...)``
    for one with no batch axis. `function` sees each row as a data set of one row, with its own copy
    of the model. It gets a block of them at a time, and touches `cost` numbers for each.
    """
    xp, lead = be.xp, tuple(missing.shape[:-1])
    if 0 in lead:
        return results
    if len(lead) == 1:
        model = tree_map(lambda array: array[None, ...], model)
    results, missing, rows = tree_map(
        lambda array: xp.reshape(array, (math.prod(lead), 1, *array.shape[len(lead) :])),
        (results, missing, rows),
    )
    flags = xp.any(missing, axis=(1, 2)) & ~xp.all(missing, axis=(1, 2))
    arrays = missing, rows, be.arange(missing.shape[0]) // lead[-1]
    options = {"of_block": function, "cost": cost, **options}
    if be.compiles:
        found = be.if_any(flags, results, _in_compiled_blocks, arrays, model, **options)
    else:
        blank = tree_map(xp.zeros_like, results)
        found = be.recompute_where(flags, blank, _in_blocks, (arrays,), (model,), **options)

    def merged(old: Array, new: Array) -> Array:
        both = xp.where(flags[(..., *[None] * (old.ndim - 1))], xp.astype(new, old.dtype), old)
        return xp.reshape(both, (*lead, *old.shape[2:]))

    return tree_map(merged, results, found)


def _one_block(be: Backend, arrays: Tree, model: Tree, function: Tree, options: Tree) -> Tree:
    missing, rows, data_set = arrays
    own = tree_map(lambda array: be.xp.take(array, data_set, axis=0), model)
    return function(be, missing, rows, own, **options)


def _in_blocks(
    be: Backend, arrays: Tree, model: Tree, *, of_block: Tree, cost: int, **options: object
) -> Tree:
    def block(*arrays: Tree) -> Tree:
        return _one_block(be, arrays, model, of_block, options)

    # A block passes through many small steps, so on the host it should be a large one.
    return be.map_blocks(block, arrays, cost=cost // 4 if be.on_host(arrays[0]) else 16 * cost)


def _in_compiled_blocks(
    be: Backend, arrays: Tree, model: Tree, *, of_block: Tree, cost: int, **options: object
) -> Tree:
    xp, n = be.xp, arrays[0].shape[0]
    count = -(-n // max(_TRACED_BLOCK // cost, 1))
    size = -(-n // count)

    def block(at: Array) -> Tree:
        index = xp.minimum(at * size + be.arange(size), n - 1)
        rows = tree_map(lambda array: xp.take(array, index, axis=0), arrays)
        return _one_block(be, rows, model, of_block, options)

    def joined(array: Array) -> Array:
        return xp.reshape(xp.moveaxis(array, -1, 0), (count * size, *array.shape[1:-1]))[:n, ...]

    return tree_map(joined, be.map_range(block, count))
