"""Derivatives in closed form. None passes through a route, so no eigenvalue gap appears.

Each rule is written in terms of its function's own results, and so holds to any order.
"""

from .._backend import Array, Backend, Tree, jit
from .factorization import Factorization, Relations, centred
from .moments import weigh
from .tolerances import Tolerance


def _upper_half(be: Backend, symmetric: Array) -> Array:
    """The upper triangular Ω with ``Ω + Ω.mT = symmetric``."""
    return be.xp.triu(symmetric) - symmetric * be.eye(symmetric.shape[-1], symmetric.dtype) / 2


@jit
def factorization_jvp(
    be: Backend,
    arrays: Tree,
    tangents: Tree,
    frame: Factorization,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
) -> Factorization:
    """Keep ``G.mT @ S @ G = I``: then ``dG = -G @ Ω``, with Ω the upper half of ``G.mT @ dS @ G``.

    G is the transform or, if there are relations, the response, for which an upper triangular Ω
    keeps each column with its variable.
    """
    xp = be.xp
    (x, weights, ridge), (dx, dweights, dridge) = arrays, tangents
    transform, relations = frame.transform, frame.relations
    response = transform if relations is None else relations.response
    y = centred(be, x, frame)
    z = be.product(y, transform)
    dy = dx if frame.scale is None else dx * frame.scale

    dmean = dcount = None
    if weights is not None:
        dcount = xp.sum(dweights, axis=1, keepdims=True)
    if centre:
        terms = dy if weights is None else dy * weights + y * dweights
        dtotal = xp.sum(terms, axis=1, keepdims=True)
        dmean = dtotal / xp.where(frame.count > 0, frame.count, 1.0)

    # The mean of dy drops out of every sum below, since the columns of y and z sum to 0.
    cross = be.product(weigh(z, weights).mT, dy)  # (b, m, p)
    within = be.product(cross, response)  # (b, m, m)
    change = within + within.mT
    if weights is not None:
        change = change + be.product((z * dweights).mT, z)
    if ridge is not None:
        terms = weigh(y * (2 * ridge * dy + dridge * y), weights)
        if weights is not None:
            terms = terms + ridge * dweights * y * y
        change = change + (xp.sum(terms, axis=1)[:, :, None] * response).mT @ response
    omega = _upper_half(be, change)

    dloadings = cross + be.product(omega - within, frame.loadings)
    dtransform, drelations = -be.product(response, omega), None
    if relations is not None:
        droot = (relations.root @ transform) @ dloadings
        drelations = Relations(dtransform, None, droot, None, None)
        # The transform gives the same basis as the response while the relations turn.
        dtransform = be.product(transform, be.product(cross, response - transform) - omega)
    return Factorization(None, None, dmean, dcount, None, dtransform, dloadings, None, drelations)


@jit
def echelon_jvp(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    """Turn the rotation by the skew matrix that keeps the pivot rows triangular."""
    rotation, inverse = result
    moved = inverse @ tangents[0] @ rotation
    upper = be.xp.triu(moved, k=1)
    turn = upper.mT - upper
    return rotation @ turn, -(moved + turn) @ inverse


@jit
def cholesky_jvp(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    """The derivative of R and its inverse, for ``R.mT @ R`` the symmetric part of the input."""
    upper, inverse = result
    change = inverse.mT @ tangents[0] @ inverse
    omega = _upper_half(be, (change + change.mT) / 2)
    return omega @ upper, -inverse @ omega


@jit
def inverse_root_jvp(
    be: Backend, arrays: Tree, tangents: Tree, result: Tree, *, tolerance: Tolerance
) -> Tree:
    """The derivative of a T with ``T.mT @ S @ T = I`` in any orientation; the rest is constant."""
    transform, *rest = result
    change = transform.mT @ tangents[0] @ transform
    return (-transform @ (change + change.mT) / 4, *[None for _ in rest])
