"""The orthonormal basis of each data set's own centred columns: W, and its rotations."""

from typing import Literal, NamedTuple

from .._backend import Array, Backend, Tree, copied
from .blocks import over_data_sets
from .diagonal import Diagonal
from .factor import factor
from .factorization import Factorization
from .jvp import stepwise_jvp
from .location import apply, composed, squared_lengths
from .orientation import orientation
from .shrinkage import diagonal_to_add, with_variances_kept
from .tolerances import Tolerance, limits

Orientation = Literal["any", "rows", "variables", "leverage"]


class Basis(NamedTuple):
    z: Array
    """``(b, n, k)``; ``(b, n, p)`` if it follows the variables; ``(b, n, 1)`` for leverages."""
    rank: Array | None
    """``(b,)``; None when there are no weights, and every data set is finite and of rank p."""
    rounding_bound: Array | None
    """``(b,)``: how far apart equal rows may be, over their length; None when they are equal."""


def basis(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Diagonal | None = None,
    *,
    tolerance: Tolerance,
    follow: Orientation,
    with_rounding_bound: bool = False,
    gain: float | None = 1.0,
) -> Basis:
    """Orthonormalise the centred columns: to W if `follow` is "rows", stepwise if "variables".

    A basis other than W is multiplied by `gain`, or with None given unit variance. With "leverage",
    only the sum of squares of each row is returned, and the basis itself need not be stored.
    """

    def formula(x: Array, weights: Array | None) -> Basis:
        diagonal, share = diagonal_to_add(be, x, weights, ridge, tolerance)
        qr = factor(
            be, x, weights, diagonal, tolerance=tolerance, by_variable=follow == "variables"
        )
        if share is not None and follow != "variables":
            qr = with_variances_kept(be, qr, diagonal.ridge)
        if follow == "variables":
            z = _whitened(be, (x, weights, diagonal), qr, gain, shrunk=share is not None)
        elif follow == "rows":  # W is Q, rotated so that its last rows are triangular
            rotation = orientation(be, x, weights, qr, tolerance=tolerance)
            z = apply(be, x, qr, composed(be, qr.transform, rotation))
        elif follow == "leverage":
            arrays = x, qr.location, qr.transform
            if be.is_traced(x):  # XLA stores the rows that it squares, so it gets them in blocks
                z = be.shortcut(_lengths_in_blocks, squared_lengths, *arrays)[:, :, None]
            else:
                z = squared_lengths(be, *arrays)[:, :, None]
        else:
            z = apply(be, x, qr, _times(be, qr.transform, qr, gain))
        return Basis(z, qr.rank, qr.rounding_bound(be) if with_rounding_bound else None)

    (b, n, p), fused = x.shape, None
    if n > p and b > 0:  # a kernel may fuse the steps, and flag the data sets that it leaves
        wanted = {"orient": follow == "rows", "lengths": follow == "leverage", "gain": gain}
        wanted |= {"same_bits": with_rounding_bound}  # for rows that are equal
        fused = be.kernel("basis", x, weights, ridge, limits=limits(be, x, tolerance), **wanted)
    if fused is None:
        return over_data_sets(be, formula, x, weights)
    z, needs_fallback = fused
    if not be.any(needs_fallback):
        return Basis(z, None if weights is None else be.full((b,), p), None)
    start = Basis(z, be.full((b,), p), be.full((b,), 0.0, x.dtype) if with_rounding_bound else None)
    with be.blockwise(x):
        return be.recompute_where(
            needs_fallback,
            start,
            lambda be, *data: over_data_sets(be, formula, *data),
            (x, weights),
        )


def ranks(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> Array:
    """`Basis.rank` alone."""

    def of_block(x: Array, weights: Array | None) -> Array:
        return factor(be, x, weights, tolerance=tolerance).rank

    return over_data_sets(be, of_block, *be.stop_gradient((x, weights)))


def _lengths_in_blocks(be: Backend, *arrays: Tree) -> Array:
    return be.map_entries(squared_lengths, arrays)


def _times(be: Backend, matrix: Array, qr: Factorization, gain: float | None) -> Array:
    return matrix if gain == 1 else matrix * (be.xp.sqrt(qr.df(be)) if gain is None else gain)


def _whitened(
    be: Backend, data: Tree, qr: Factorization, gain: float | None, *, shrunk: bool
) -> Array:
    """`stepwise_basis` times the gain, with one rule for it and the fit to `data`."""
    x, _, diagonal = data
    times = be.xp.sqrt(qr.df(be)) if gain is None else be.full((), gain, x.dtype)
    times = times * be.xp.sqrt(1 + diagonal.ridge) if shrunk else times
    z = be.custom_jvp(_own_rows, stepwise_jvp, data, qr, times)
    # The rule keeps its result, and the caller may write to theirs.
    return qr.root.place(copied(z) if be.is_differentiated(z) else z)


def _own_rows(be: Backend, data: Tree, qr: Factorization, gain: Array) -> Array:
    return apply(be, data[0], qr, qr.transform * gain)


def stepwise_basis(be: Backend, x: Array, factorization: Factorization) -> Array:
    """What each variable of the fitted rows adds to those before it, ``(b, n, p)``."""
    return be.with_derivative_of(_stepwise, _stepwise_from_pivots, x, factorization)


def _stepwise(be: Backend, x: Array, factorization: Factorization) -> Tree:
    return factorization.root.place(apply(be, x, factorization, factorization.transform))


def _stepwise_from_pivots(be: Backend, x: Array, factorization: Factorization) -> Tree:
    """The same from the variables that add something, so that no other gets a gradient."""
    # The mean is small. Mapped on its own, it spares a gradient one array the size of x.
    matrix, mean = factorization.root.pivot_transform, factorization.mean
    shifted = apply(be, x, factorization.location._replace(mean=be.xp.zeros_like(mean)), matrix)
    return factorization.root.place(shifted - be.product(mean, matrix))
