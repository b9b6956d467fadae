"""Population means under a linear restriction: their fit, and its covariance."""

from typing import NamedTuple

import numpy as np

from ..._backend import Array, Backend, jit, public
from ..._core.factor import factor, orthonormal
from ..._core.factorization import Factorization, amplification, reciprocal, scalings
from ..._core.parts import Parts, difference, total
from ..._core.tolerances import ROUNDING, Tolerance, precision
from ..._inputs.sizes import read_count


@public
def two_way_design(rows: int, columns: int) -> Array:
    """The design of a table whose cell means are a row effect plus a column effect.

    This is the second example of Ellison's section 6. Cell ``(i, j)`` is class
    ``i * columns + j``.

    Parameters
    ----------
    rows, columns : int
        The size of the table.

    Returns
    -------
    NumPy array, shape (rows * columns, rows + columns - 1)
        A column of ones, then indicators of each row and of each column but the first.

    Examples
    --------
    >>> xc.two_way_design(2, 2)
    array([[1., 0., 0.],
           [1., 0., 1.],
           [1., 1., 0.],
           [1., 1., 1.]])
    """
    rows, columns = read_count(rows, "rows"), read_count(columns, "columns")
    row, column = np.divmod(np.arange(rows * columns)[:, None], columns)
    return np.hstack(
        [np.ones(row.shape), row == np.arange(1, rows), column == np.arange(1, columns)]
    )


class Design(NamedTuple):
    span: Array  # (..., c, k), orthonormal or zero
    hat_root: Array  # (..., c, k): G with G @ G.mT = H = A (A' diag(counts) A)⁺ A'
    off_ones: Array  # (..., c, 1): the part of a column of ones outside the span
    determined: Array  # (...): the classes with a count have the rank of the whole design
    rounding: Array  # (...), of the entries of `span`


class Means(NamedTuple):
    observed: Parts  # (..., c, p)
    counts: Array  # (..., c)
    covariances: Array | None  # (..., c, p, p), of the observed means, if they have their own
    fitted: Parts  # (..., c, p)
    leverage: Array  # (..., c): without `covariances`, Cov(fitted mean) / Cov(individual)
    hat_root: Array | None  # as in `Design`; None without one
    error_root: Array | None
    """``(..., c, p, ·)``, with `covariances`: whitened, fitted mean j errs by ``F[j] @ normals``.

    Under a design all classes share the normals; without one each has its own.
    """


def factor_design(be: Backend, design: Array, counts: Array, tolerance: Tolerance) -> Design:
    """Factor ``(..., c, q)`` designs, with equal weights and with the counts."""
    xp = be.xp
    *_, c, q = design.shape
    weights = xp.reshape(xp.stack([xp.ones_like(counts), counts]), (-1, c, 1))
    twice = xp.reshape(xp.stack([design, design]), (-1, c, q))
    qr = factor(be, twice, weights, tolerance=tolerance, centre=False)
    return _design_of(be, design, qr, stored=max(tolerance.stored))


@jit
def _design_of(be: Backend, design: Array, qr: Factorization, *, stored: float) -> Design:
    xp = be.xp
    *batch, c, q = design.shape
    bases = design @ xp.reshape(scalings(qr), (2, *batch, q, min(c, q)))
    span, rank = bases[0, ...], xp.reshape(qr.rank, (2, *batch))
    growth = xp.sqrt(c * amplification(be, qr.length, qr.transform))
    rounding = max(ROUNDING * precision(be, span).eps, stored) * xp.reshape(growth, (2, *batch))
    off = 1 - span @ xp.sum(span, axis=-2)[..., None]
    # With an intercept this must be exactly 0, since it multiplies the offset of the means.
    intercept = xp.max(xp.abs(off), axis=(-2, -1)) <= rounding[0, ...]
    off = off - be.stop_gradient(xp.where(intercept[..., None, None], off, 0.0))
    return Design(span, bases[1, ...], off, rank[0, ...] == rank[1, ...], rounding[0, ...])


def design_span(be: Backend, design: Array, tolerance: Tolerance) -> Array:
    """Orthonormal columns with the same span. Entries that are only rounding become 0.

    A column that held nothing else in the observed classes would pass for information on them.
    """
    xp = be.xp
    own = factor_design(be, design, xp.ones_like(design[..., 0]), tolerance)
    noise = xp.abs(own.span) <= own.rounding[..., None, None]
    return own.span - be.stop_gradient(xp.where(noise, own.span, 0.0))


def least_determined(design: Array, counts: Array) -> int:
    """The class whose row of one host design lies furthest from the rows that have a count."""
    rows = design / np.maximum(np.max(np.abs(design), axis=0), np.finfo(design.dtype).tiny)
    known = rows[counts > 0]
    gaps = rows - rows @ np.linalg.pinv(known) @ known
    return int(np.argmax(np.sum(gaps * gaps, axis=1)))


def fit_means(
    be: Backend,
    observed: Parts,
    counts: Array,
    own: Factorization | None,
    design: Design | None,
    covariance: Factorization,
) -> Means:
    """Generalised least squares. `own` holds the means' own covariances."""
    covariances = None if own is None else own.covariance(be)
    if design is None:
        error_root = (
            None if own is None else (own.coloring(be) @ _each(covariance.whitening(be))).mT
        )
        leverage = reciprocal(be, counts, counts > 0)
        return Means(observed, counts, covariances, observed, leverage, None, error_root)

    centre, gaps, off_design = _centred(be, observed, counts, design.off_ones)
    hat_root, error_root = design.hat_root, None
    if own is None:
        fitted = hat_root @ (hat_root.mT @ (counts[..., None] * gaps))
    else:
        fitted, error_root = _with_own_covariances(be, gaps, own, design.span, covariance)
    parts, leverage = (*centre, fitted - off_design), be.squares(hat_root)
    return Means(observed, counts, covariances, parts, leverage, hat_root, error_root)


def _each(matrix: Array) -> Array:
    """One matrix, to broadcast over the classes."""
    return matrix[..., None, :, :]


@jit
def _centred(
    be: Backend, observed: Parts, counts: Array, off_ones: Array
) -> tuple[Parts, Array, Array]:
    """A centre; the means less its part in the design's span; and its part off that span."""
    xp = be.xp
    largest = xp.argmax(counts, axis=-1, keepdims=True)[..., None]
    centre = be.stop_gradient(
        tuple(xp.take_along_axis(part, largest, axis=-2) for part in observed)
    )
    off_design = off_ones * total(centre)
    gaps = difference(be, observed, centre) + off_design
    return tuple(part + xp.zeros_like(gaps) for part in centre), gaps, off_design


def _with_own_covariances(
    be: Backend, gaps: Array, own: Factorization, span: Array, covariance: Factorization
) -> tuple[Array, Array]:
    """One regression of all c p whitened numbers on k p coefficients."""
    xp = be.xp
    *batch, c, p = gaps.shape
    k, root, whiten = span.shape[-1], covariance.coloring(be), own.whitening(be)
    blocks = (_each(root) @ whiten).mT
    stacked = span[..., :, None, :, None] * blocks[..., :, :, None, :]  # (..., c, p, k, p)
    basis, transform, _ = orthonormal(
        be, xp.reshape(stacked, (*batch, c * p, k * p)), Tolerance(0.0)
    )
    error_root = span @ xp.reshape(transform, (*batch, k, p * k * p))
    error_root = xp.reshape(error_root, (*batch, c, p, k * p))
    targets = xp.reshape(gaps[..., None, :] @ whiten, (*batch, c * p, 1))
    return (error_root @ _each(basis.mT @ targets))[..., 0] @ root, error_root
