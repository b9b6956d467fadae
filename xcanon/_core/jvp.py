"""Derivatives in closed form. None passes through an SVD, so no eigenvalue gap appears.

Each rule is written in terms of its function's own results, and so holds to any order.
"""

from .._backend import Backend, Tree, jit
from .cholesky import upper_half
from .diagonal import divisor
from .factorization import Factorization, Location, Triangular, centred
from .moments import weigh
from .tolerances import Tolerance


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

    G is the transform or, `by_variable`, the response, for which an upper triangular
    Ω keeps each column with its variable.
    """
    xp = be.xp
    (x, weights, ridge), (dx, dweights, dridge) = arrays, tangents
    transform = qr.transform
    response = qr.root.response if by_variable else transform
    y = centred(be, x, qr)
    z = be.product(y, transform)
    dy = dx if qr.scale is None else dx * qr.scale

    dmean = dcount = None
    if weights is not None:
        dcount = xp.sum(dweights, axis=1, keepdims=True)
    if centre:
        terms = dy if weights is None else dy * weights + y * dweights
        dtotal = xp.sum(terms, axis=1, keepdims=True)
        dmean = dtotal / xp.where(qr.count > 0, qr.count, 1.0)

    # The mean of dy drops out of every sum below, since the columns of y and z sum to 0.
    cross = be.product(weigh(z, weights).mT, dy)  # (b, m, p)
    within = be.product(cross, response)  # (b, m, m)
    change = within + within.mT
    if weights is not None:
        change = change + be.product((z * dweights).mT, z)
    if ridge is not None:
        terms = weigh(y * (2 * ridge.ridge * dy + dridge.ridge * y), weights)
        if weights is not None:
            terms = terms + ridge.ridge * dweights * y * y
        dadded = xp.sum(terms, axis=1, keepdims=True)
        change = change + (dadded.mT * response).mT @ response
    if ridge is not None and ridge.reg_covar is not None:
        dadded = dridge.reg_covar * divisor(be, qr.count)
        dadded = dadded if weights is None else dadded + ridge.reg_covar * dcount
        unscaled = response if qr.scale is None else qr.scale.mT * response
        change = change + (dadded.mT * unscaled).mT @ unscaled
    omega = upper_half(be, change)

    dloadings = cross + be.product(omega - within, qr.loadings)
    dresponse = -be.product(response, omega)
    dlocation = Location(None, None, dmean, dcount)
    if not by_variable:
        return Factorization(dlocation, Triangular(dresponse, dloadings), None)
    dscatter_root = (qr.root.scatter_root @ transform) @ dloadings
    # The transform gives the same basis as the response while the span turns.
    dtransform = be.product(transform, be.product(cross, response - transform) - omega)
    droot = Triangular(dtransform, dloadings, response=dresponse, scatter_root=dscatter_root)
    return Factorization(dlocation, droot, None)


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
