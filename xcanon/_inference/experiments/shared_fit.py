"""The fast path of a model's tables: one pass over the responses, and then small matrices.

Without weights, all data sets share one orthonormal basis of the design. A hypothesis is then some
orthonormal *directions* among the coordinates in that basis, and is found once, on the host. Each
function flags the data sets that it cannot answer accurately. There is no derivative.

A *question* holds the directions ``(h, k)``, in which the constant's coordinate comes first, and
the contrasts ``(p, c)`` of any repeated measures.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._backend import Array, Backend, Record, Tree, jit, map_record
from ..._core.fast_path import Rows, pooled_root
from ..._core.moments import GroupMoments, guess_mean, moments
from ..._core.parts import Parts
from ..._core.sums import over_rows, total_weight, tree_sum
from ..._core.tolerances import Tolerance, limits
from ..._inputs.datasets import DataSets
from ..linear.statistic import of_effect
from .coding import CodedDesign

Table = TypeVar("Table", bound=Record)

_MOST_FOR_GRAM = 16
"""With more responses, their sums of squares alone are quicker than their Gram matrix."""


class _Fit(NamedTuple):
    """The responses in the design's basis, and what it leaves of them."""

    coordinates: Array  # (b, k - 1, p), without the constant's
    responses: GroupMoments
    root: Array  # (b, p, p): of E
    whitening: Array  # its inverse
    flags: Array

    def effect(self, be: Backend, directions: Array, contrasts: Array | None) -> Array:
        """A root of H, for the responses or their contrasts."""
        if contrasts is None:  # only repeated measures have tests of the constant
            return _along(be, directions, self.coordinates)
        count, shift, mean, _ = self.responses
        origin = shift[:, :, :1]  # which differences cancel exactly
        mean = be.product((shift - origin) + mean, contrasts[None, ...])
        constant = (mean + origin * be.xp.sum(contrasts, axis=0)) * be.xp.sqrt(count)
        effect = directions[:, :1] * constant
        if directions.shape[1] == 1:
            return effect
        return effect + be.product(self.effect(be, directions, None), contrasts[None, ...])


def _along(be: Backend, directions: Array, coordinates: Array) -> Array:
    """Coordinates ``(b, k - 1, p)`` along other directions, which have no part of the constant."""
    (b, k, _), h = coordinates.shape, directions.shape[0]
    return be.product(be.xp.broadcast_to(directions[:, 1:], (b, h, k)), coordinates)


def answers(
    route: Callable[..., Tree],
    data: DataSets,
    design: CodedDesign,
    questions: Iterable[tuple[Array, ...]],
    **options: Any,
) -> tuple[Tree, Array]:
    """What one of the functions below finds for each question, and its flags ``(b,)``."""
    be, (_, n, p), dtype = data.be, data.x.shape, data.x.dtype
    basis = be.asarray(design.basis[None, ...], dtype)
    sent = tuple(
        tuple(None if part is None else be.asarray(part, dtype) for part in question)
        for question in questions
    )

    def of_block(x: Array) -> Tree:
        return route(be, x, basis, sent, tolerance=data.tolerance.coarsest(), **options)

    # Blocks bound the small matrices, and any copy of the rows, which a kernel does not make.
    if route is ratios and p > _MOST_FOR_GRAM:
        return be.map_blocks(of_block, (data.x,), cost=n * p // 3)
    rows = n * (p + design.rank) // (32 if be.has_kernels_for(data.x) else 4)
    return be.map_blocks(of_block, (data.x,), cost=rows + (p + design.rank) ** 2 // 4)


def with_flagged(
    be: Backend, table: Table, flags: Array, x: Parts, in_general: Callable[[Parts], Table]
) -> Table:
    """The table of responses `x`, with the flagged data sets' results computed `in_general`."""
    if be.any(flags) is False:
        return table
    if be.is_traced(flags) or (flagged := be.to_numpy(flags)).all():
        return in_general(x)
    xp, every = be.xp, np.arange(len(flagged))
    again = every if be.compiles else every[flagged]  # a compiler should see one shape
    stacks = (xp.reshape(part, (len(every), *part.shape[-2:])) for part in x)
    others = in_general(tuple(xp.take(stack, be.asarray(again), axis=0) for stack in stacks))
    source = be.asarray(np.where(flagged, len(every) + np.searchsorted(again, every), every))

    def joined(first: Array, second: Array) -> Array:
        both = xp.concat([xp.reshape(first, (len(every), *second.shape[1:])), second])
        return xp.reshape(xp.take(both, source, axis=0), first.shape)

    return map_record(joined, table, others)


def _fit(be: Backend, x: Array, basis: Array, tolerance: Tolerance, repeated: bool) -> _Fit:
    xp, (b, n, p), k = be.xp, x.shape, basis.shape[2]
    rows = Rows(xp.broadcast_to(basis, (b, n, k)), None, None, x) if k else Rows(x, None)
    known = moments(be, rows.x, beside=rows.beside)
    upper, inverse, flags = pooled_root(be, known, tolerance, rows)
    own, whitening = known.of_columns(slice(k, None)), inverse[:, k:, k:]
    if repeated:  # a contrast has the rounding of the largest measurement
        bound = limits(be, x, tolerance)
        spread = xp.sum(be.diagonal(own.gram), axis=1)
        stored = spread + n * be.squares(own.shift)[:, 0]
        noise = bound.rtol**2 * spread + bound.rounding**2 * stored
        flags = flags | ~(p * noise * xp.sum(be.squares(whitening), axis=1) < 1)
    return _Fit(upper[:, :k, k:], own, upper[:, k:, k:], whitening, flags)


def _whitened_effect(be: Backend, fit: _Fit, directions: Array, contrasts: Array | None) -> Array:
    whitening = fit.whitening
    if contrasts is not None:
        root = be.product(fit.root, contrasts[None, ...])
        stand_in = be.eye(root.shape[1], root.dtype)[:, : root.shape[2]]
        whitening = be.invert_upper(be.qr_r(be.xp.where(fit.flags[:, None, None], stand_in, root)))
    return be.product(fit.effect(be, directions, contrasts), whitening)


@jit
def criteria(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance, tests: Tree
) -> tuple[Tree, Array]:
    """Each question's `Criterion`, by its own one of the `tests`."""
    fit = _fit(be, x, basis, tolerance, questions[0][1] is not None)
    found, flags = [], fit.flags
    for question, test in zip(questions, tests, strict=True):
        criterion, strong = of_effect(be, _whitened_effect(be, fit, *question), test)
        found.append(criterion)
        flags = flags | strong
    return tuple(found), flags


@jit
def single_roots(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance, apart: bool
) -> tuple[Array, Array]:
    """The root ``(b, m)`` of each direction of one question, or of each contrast if `apart`."""
    ((directions, contrasts),) = questions
    fit = _fit(be, x, basis, tolerance, contrasts is not None)
    if apart:
        errors = be.squares(be.product(fit.root, contrasts[None, ...]), axis=-2)
        return fit.effect(be, directions, contrasts)[:, 0, :] ** 2 / errors, fit.flags
    return be.squares(_whitened_effect(be, fit, directions, contrasts)), fit.flags


@jit
def traces(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance
) -> tuple[Tree, Array]:
    """For each question, ``tr(H) / tr(E)`` and ``tr(E)² / tr(E²)`` of orthonormal contrasts.

    Here a question has a third part: the map from its contrasts to orthonormal ones.
    """
    xp, fit, found = be.xp, _fit(be, x, basis, tolerance, True), []
    for directions, contrasts, rotation in questions:
        effect = be.product(fit.effect(be, directions, contrasts), rotation[None, ...])
        root = be.product(be.product(fit.root, contrasts[None, ...]), rotation[None, ...])
        among, error = (xp.sum(be.squares(part), axis=1) for part in (effect, root))
        shares = be.product(root.mT, root) / error[:, None, None]
        found.append((among / error, 1 / xp.sum(be.squares(shares), axis=1)))
    return tuple(found), fit.flags


@jit
def ratios(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance
) -> tuple[Tree, Array]:
    """For each question, the diagonal of H over that of E, ``(b, p)``."""
    n, bound = x.shape[1], limits(be, x[:, :, :1], tolerance)
    shift, mean, coordinates, total = _column_moments(be, x, basis)
    error = total - be.squares(coordinates, axis=-2)
    total = total + n * mean * mean
    noise = bound.rtol**2 * total + bound.rounding**2 * (total + n * shift * shift)
    # The error must not be mere rounding, nor have cancelled, underflowed or overflowed.
    sound = (error > noise + total / bound.one_pass + bound.floor) & (total < 1 / bound.floor)
    effects = (_along(be, question[0], coordinates) for question in questions)
    found = tuple(be.squares(effect, axis=-2) / error for effect in effects)
    return found, ~be.xp.all(sound, axis=1)


def _column_moments(be: Backend, x: Array, basis: Array) -> Tree:
    """Each response's shift and mean, coordinates, and sum of squares about the mean."""
    xp, (_, n, p), k = be.xp, x.shape, basis.shape[2]
    if p <= _MOST_FOR_GRAM:
        _, shift, mean, gram = moments(be, x, beside=basis if k else None)
        return shift[:, 0, :p], mean[:, 0, :p], gram[:, p:, :p], be.diagonal(gram)[:, :p]
    shift = guess_mean(be, x, None, total_weight(be, x, None))

    def sums(x: Array, basis: Array) -> Array:
        y = x - shift
        return xp.concat([basis.mT @ y, be.squares(y, axis=-2)[:, None, :]], axis=1)[:, None, ...]

    basis = xp.concat([basis, be.full((1, n, 1), 1.0, x.dtype)], axis=2)
    found = tree_sum(be, over_rows(be, sums, x, basis, reduces=True))
    mean = found[:, k, :] / n
    return shift[:, 0, :], mean, found[:, :k, :], found[:, k + 1, :] - n * mean * mean
