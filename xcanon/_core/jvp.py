"""Derivatives in closed form. None passes through an SVD, so no eigenvalue gap appears.

Each rule is written in terms of its function's own results, and so holds to any order.
"""

from .._backend import Array, Backend, Tree, jit, leaves
from .cholesky import upper_half
from .diagonal import divisor
from .factorization import Factorization
from .location import Location, centred
from .sums import weigh
from .tolerances import Tolerance
from .triangular import Triangular


@jit
def factorization_jvp(
    be: Backend,
    arrays: Tree,
    tangents: Tree,
    qr: Factorization,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
) -> Factorization:
    """Keep ``G.mT @ S @ G = I``: then ``dG = -G @ Ω``, with Ω the upper half of ``G.mT @ dS @ G``.

    G is the transform or, `by_variable`, the `pivot_transform`, for which an upper triangular Ω
    keeps each column with its variable.
    """
    (x, weights, _), dx = arrays, tangents[0]
    transform = qr.transform
    g = qr.root.pivot_transform if by_variable else transform
    z, dy = be.product(centred(be, x, qr), transform), _scaled(dx, qr)

    # The mean of dy drops out of every sum below, since the columns of y and z sum to 0.
    cross = be.product(weigh(z, weights).mT, dy)  # (b, m, p)
    within = be.product(cross, g)  # (b, m, m)
    omega = _omega(be, arrays, tangents, qr, g, z, within)
    dmean, dcount = _location_jvp(be, arrays, tangents, qr, centre=centre)

    dloadings = cross + be.product(omega - within, qr.loadings)
    dg = -be.product(g, omega)
    dlocation = Location(None, None, dmean, dcount)
    if not by_variable:
        return Factorization(dlocation, Triangular(dg, dloadings), None)
    dscatter_root = (qr.root.scatter_root @ transform) @ dloadings
    # The transform gives the same basis as G while the span turns.
    dtransform = be.product(transform, be.product(cross, g - transform) - omega)
    droot = Triangular(dtransform, dloadings, pivot_transform=dg, scatter_root=dscatter_root)
    return Factorization(dlocation, droot, None)


@jit
def stepwise_jvp(be: Backend, arrays: Tree, tangents: Tree, rows: Array) -> Array:
    """The derivative of a fit's own `rows`, ``gain * z``: ``dz = dy @ G - z @ Ω``.

    The tangents of the data stand for those of the fit, and so spare most of its products.
    """
    (data, qr, gain), (changes, _, dgain) = arrays, tangents
    g, weights = qr.root.pivot_transform, data[1]
    dmean = _location_jvp(be, data, changes, qr, centre=True)[0]
    moved = be.product(_scaled(changes[0], qr) - dmean, g * gain)
    within = be.product(weigh(rows, weights).mT, moved) * (1 / (gain * gain))
    omega = _omega(be, data, changes, qr, g, None if weights is None else rows / gain, within)
    drows = moved - be.product(rows, omega)
    return drows + rows * (dgain / gain) if _may_count(be, dgain) else drows


def _may_count(be: Backend, *factors: Array | None) -> bool:
    """False if all are constants of value 0, so that their terms need not be computed."""
    if be.is_differentiated(*factors):
        return True
    return any(be.any(factor != 0) is not False for factor in leaves(factors))


def _scaled(dx: Array, qr: Factorization) -> Array:
    return dx if qr.scale is None else dx * qr.scale


def _location_jvp(
    be: Backend, arrays: Tree, tangents: Tree, qr: Factorization, *, centre: bool
) -> tuple[Array | None, Array | None]:
    """The tangents of the mean and of the count."""
    xp, (x, weights, _), (dx, dweights, _) = be.xp, arrays, tangents
    dcount = None if weights is None else xp.sum(dweights, axis=1, keepdims=True)
    if not centre:
        return None, dcount
    dy = _scaled(dx, qr)
    terms = dy if weights is None else dy * weights + centred(be, x, qr) * dweights
    return xp.sum(terms, axis=1, keepdims=True) / xp.where(qr.count > 0, qr.count, 1.0), dcount


def _omega(
    be: Backend, arrays: Tree, tangents: Tree, qr: Factorization, g: Array, z: Array, within: Array
) -> Array:
    """Ω, from ``within = z.mT @ dy @ G`` under the weights. Only they need z itself."""
    xp, (x, weights, ridge), (dx, dweights, dridge) = be.xp, arrays, tangents
    change = within + within.mT
    if weights is not None:
        change = change + be.product((z * dweights).mT, z)
    if ridge is None:
        return upper_half(be, change)
    if _may_count(be, ridge.ridge, dridge.ridge):
        y = centred(be, x, qr)
        terms = weigh(y * (2 * ridge.ridge * _scaled(dx, qr) + dridge.ridge * y), weights)
        if weights is not None:
            terms = terms + ridge.ridge * dweights * y * y
        dadded = xp.sum(terms, axis=1, keepdims=True)
        change = change + (dadded.mT * g).mT @ g
    if ridge.reg_covar is not None and _may_count(be, dridge.reg_covar, dweights):
        dadded = dridge.reg_covar * divisor(be, qr.count)
        if weights is not None:
            dadded = dadded + ridge.reg_covar * xp.sum(dweights, axis=1, keepdims=True)
        unscaled = g if qr.scale is None else qr.scale.mT * g
        change = change + (dadded.mT * unscaled).mT @ unscaled
    return upper_half(be, change)


@jit
def echelon_jvp(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    """Turn the rotation by the skew matrix that keeps the pivot rows triangular."""
    rotation, inverse = result
    moved = inverse @ tangents[0] @ rotation
    upper = be.xp.triu(moved, k=1)
    turn = upper.mT - upper
    return rotation @ turn, -(moved + turn) @ inverse


@jit
def inverse_root_jvp(
    be: Backend, arrays: Tree, tangents: Tree, result: Tree, *, tolerance: Tolerance
) -> Tree:
    """The derivative of a T with ``T.mT @ S @ T = I`` in any orientation; the rest is constant."""
    transform, *rest = result
    change = transform.mT @ tangents[0] @ transform
    return (-transform @ (change + change.mT) / 4, *[None for _ in rest])
