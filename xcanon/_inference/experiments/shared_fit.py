"""The fast path of a model's tables: one pass over the responses, and then small matrices.

Without weights, all data sets share one orthonormal basis of the design. A hypothesis is then some
orthonormal *directions* among the coordinates in that basis, and is found once, on the host. Each
function flags the data sets that it cannot answer accurately. There is no derivative.

A *question* holds the directions ``(h, k)``, in which the constant's coordinate comes first, and
the contrasts ``(p, c)`` of any repeated measures.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ..._backend import Array, Backend, Tree, jit
from ..._core.moments import GroupMoments, guess_mean, moments
from ..._core.sums import over_rows, total_weight, tree_sum
from ..._core.tolerances import Tolerance, limits
from ..._inputs.datasets import DataSets
from ..hypothesis.by_moments import MomentFit, fit_by_moments
from ..hypothesis.statistic import of_effect
from .coding import CodedDesign


def in_design_basis(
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
    if route is ratios and not _gram_is_quicker(be, data.x):
        return be.map_blocks(of_block, (data.x,), cost=n * p // 3)
    rows = n * (p + design.rank) // (32 if be.has_kernels_for(data.x) else 4)
    return be.map_blocks(of_block, (data.x,), cost=rows + (p + design.rank) ** 2 // 4)


def _effect(be: Backend, fit: MomentFit, directions: Array, contrasts: Array | None) -> Array:
    """A root of H, for the responses or their contrasts."""
    if contrasts is None:  # only repeated measures have tests of the constant
        return _along(be, directions, fit.coordinates)
    count, shift, mean, _ = _of_responses(fit)
    origin = shift[:, :, :1]  # which differences cancel exactly
    mean = be.product((shift - origin) + mean, contrasts[None, ...])
    constant = (mean + origin * be.xp.sum(contrasts, axis=0)) * be.xp.sqrt(count)
    effect = directions[:, :1] * constant
    if directions.shape[1] == 1:
        return effect
    return effect + be.product(_along(be, directions, fit.coordinates), contrasts[None, ...])


def _of_responses(fit: MomentFit) -> GroupMoments:
    return fit.moments.of_columns(slice(fit.coordinates.shape[1], None))


def _along(be: Backend, directions: Array, coordinates: Array) -> Array:
    """Coordinates ``(b, k - 1, p)`` along other directions, which have no part of the constant."""
    (b, k, _), h = coordinates.shape, directions.shape[0]
    return be.product(be.xp.broadcast_to(directions[:, 1:], (b, h, k)), coordinates)


def _fit(be: Backend, x: Array, basis: Array, tolerance: Tolerance, repeated: bool) -> MomentFit:
    xp, (_, n, p), fit = be.xp, x.shape, fit_by_moments(be, x, None, tolerance, basis)
    if not repeated:
        return fit
    # A contrast has the rounding of the largest measurement.
    own, bound = _of_responses(fit), limits(be, x, tolerance)
    centred = xp.sum(be.diagonal(own.gram), axis=1)
    stored = centred + n * be.squares(own.shift)[:, 0]
    noise = bound.rtol**2 * centred + bound.rounding**2 * stored
    lost = ~(p * noise * xp.sum(be.squares(fit.whitening), axis=1) < 1)
    return fit._replace(flags=fit.flags | lost)


def _whitened_effect(
    be: Backend, fit: MomentFit, directions: Array, contrasts: Array | None
) -> Array:
    whitening = fit.whitening
    if contrasts is not None:
        root = be.product(fit.error_root, contrasts[None, ...])
        stand_in = be.eye(root.shape[1], root.dtype)[:, : root.shape[2]]
        whitening = be.invert_upper(be.qr_r(be.xp.where(fit.flags[:, None, None], stand_in, root)))
    return be.product(_effect(be, fit, directions, contrasts), whitening)


@jit
def scores(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance, tests: Tree
) -> tuple[Tree, Array]:
    """Each question's `Score`, by its own one of the `tests`."""
    fit = _fit(be, x, basis, tolerance, questions[0][1] is not None)
    found, flags = [], fit.flags
    for question, test in zip(questions, tests, strict=True):
        score, huge = of_effect(be, _whitened_effect(be, fit, *question), test)
        found.append(score)
        flags = flags | huge
    return tuple(found), flags


@jit
def single_roots(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance, apart: bool
) -> tuple[Array, Array]:
    """The root ``(b, m)`` of each direction of one question, or of each contrast if `apart`."""
    ((directions, contrasts),) = questions
    fit = _fit(be, x, basis, tolerance, contrasts is not None)
    if apart:
        errors = be.squares(be.product(fit.error_root, contrasts[None, ...]), axis=-2)
        return _effect(be, fit, directions, contrasts)[:, 0, :] ** 2 / errors, fit.flags
    return be.squares(_whitened_effect(be, fit, directions, contrasts)), fit.flags


@jit
def traces(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance
) -> tuple[Tree, Array]:
    """For each question, ``tr(H) / tr(E)`` and epsilon of its orthonormal contrasts, ``(b, 1)``.

    Here a question has a third part: the map from its contrasts to orthonormal ones.
    """
    xp, fit, found = be.xp, _fit(be, x, basis, tolerance, True), []
    for directions, contrasts, rotation in questions:
        effect = be.product(_effect(be, fit, directions, contrasts), rotation[None, ...])
        root = be.product(be.product(fit.error_root, contrasts[None, ...]), rotation[None, ...])
        among, error = (xp.sum(be.squares(part), axis=1) for part in (effect, root))
        shares = be.product(root.mT, root) / error[:, None, None]
        epsilon = 1 / (rotation.shape[0] * xp.sum(be.squares(shares), axis=1, keepdims=True))
        found.append(((among / error)[:, None], epsilon))
    return tuple(found), fit.flags


@jit
def ratios(
    be: Backend, x: Array, basis: Array, questions: Tree, *, tolerance: Tolerance
) -> tuple[Tree, Array]:
    """For each question, the diagonal of H over that of E, ``(b, p)``, and no epsilon."""
    n, bound = x.shape[1], limits(be, x[:, :, :1], tolerance)
    shift, mean, coordinates, total = _column_moments(be, x, basis)
    error = total - be.squares(coordinates, axis=-2)
    total = total + n * mean * mean
    noise = bound.rtol**2 * total + bound.rounding**2 * (total + n * shift * shift)
    # The error must not be mere rounding, nor have cancelled, underflowed or overflowed.
    sound = (error > noise + total / bound.one_pass + bound.floor) & (total < 1 / bound.floor)
    effects = (_along(be, question[0], coordinates) for question in questions)
    found = tuple((be.squares(effect, axis=-2) / error, None) for effect in effects)
    return found, ~be.xp.all(sound, axis=1)


def _gram_is_quicker(be: Backend, x: Array) -> bool:
    """Whether a whole Gram matrix in one pass costs less than its diagonal in three."""
    return x.shape[2] <= (32 if be.has_kernels_for(x) else 16)


def _column_moments(be: Backend, x: Array, basis: Array) -> Tree:
    """Each response's shift and mean, coordinates, and sum of squares about the mean.

    Unlike `fit_by_moments` this needs no E of full rank, so there may be more responses than rows.
    """
    xp, (_, n, p), k = be.xp, x.shape, basis.shape[2]
    if _gram_is_quicker(be, x):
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
