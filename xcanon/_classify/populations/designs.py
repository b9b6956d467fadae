"""Population means under a linear restriction: their fit, and its covariance."""

from typing import NamedTuple

import numpy as np

from ..._backend import Array, Backend, jit, public
from ..._core.factor import factor, orthonormal
from ..._core.factorization import Factorization, scalings
from ..._core.parts import Parts, difference, total
from ..._core.sums import reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision
from ..._core.triangular import amplification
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
    undetermined: Array  # (..., c): flags for the means that those with a count leave open
    rounding: Array  # (...), of the entries of `span`
    exact_root: Array | None  # the G for counts of 1 where a mean is exact, and 0 elsewhere


class Means(NamedTuple):
    observed: Parts  # (..., c, p)
    counts: Array  # (..., c); inf for a mean that is exact
    covariances: Array | None  # (..., c, p, p), of the observed means, if they have their own
    fitted: Parts  # (..., c, p)
    leverage: Array  # (..., c): without `covariances`, Cov(fitted mean) / Cov(individual)
    hat_root: Array | None  # as in `Design`; None without one
    error_root: Array | None
    """``(..., c, p, ·)``, with `covariances`: whitened, fitted mean j errs by ``F[j] @ normals``.

    Under a design all classes share the normals; without one each has its own.
    """
    undetermined: Array | None
    """Flags ``(..., c)``, or None for none, for the classes of whose means nothing is known.

    They are never chosen. `fitted` holds another class's mean for each, so that none lies far off.
    """


def factor_design(
    be: Backend, design: Array, counts: Array, tolerance: Tolerance, exact: Array | None = None
) -> Design:
    """Factor ``(..., c, q)`` designs. `exact` flags the counts that are infinite, if any are."""
    xp = be.xp
    *_, c, q = design.shape
    weights = [xp.ones_like(counts), counts]
    if exact is not None:  # any positive count would do for them; this one keeps the most digits
        most = be.stop_gradient(xp.max(xp.where(exact, 1.0, counts), axis=-1, keepdims=True))
        weights[1:] = xp.where(exact, most, counts), xp.astype(exact, counts.dtype)
    copies = xp.reshape(xp.stack([design] * len(weights)), (-1, c, q))
    column = xp.reshape(xp.stack(weights), (-1, c, 1))
    qr = factor(be, copies, column, tolerance=tolerance, centre=False)
    found = _design_of(be, design, weights[1], qr, stored=max(tolerance.stored), k=len(weights))
    return found if exact is None else found._replace(hat_root=_left_free(be, found, exact))


@jit
def _design_of(
    be: Backend, design: Array, counts: Array, qr: Factorization, *, stored: float, k: int
) -> Design:
    xp = be.xp
    *batch, c, q = design.shape
    bases = design @ xp.reshape(scalings(qr), (k, *batch, q, min(c, q)))
    span, root, rank = bases[0, ...], bases[1, ...], xp.reshape(qr.rank, (k, *batch))
    eps = precision(be, span).eps
    growth = xp.sqrt(c * amplification(be, qr.length, qr.transform))
    rounding = max(ROUNDING * eps, stored) * xp.reshape(growth, (k, *batch))
    off = 1 - span @ xp.sum(span, axis=-2)[..., None]
    # With an intercept this must be exactly 0, since it multiplies the offset of the means.
    intercept = xp.max(xp.abs(off), axis=(-2, -1)) <= rounding[0, ...]
    off = off - be.stop_gradient(xp.where(intercept[..., None, None], off, 0.0))
    # A mean is determined if the fit reproduces it whenever the means obey the design.
    missed = be.squares(span - root @ (root.mT @ (counts[..., None] * span)))
    allowed = eps + (rounding[0, ...] + rounding[1, ...])[..., None] ** 2
    undetermined = (counts == 0) & (missed > allowed) & (rank[1, ...] < rank[0, ...])[..., None]
    exact_root = bases[2, ...] if k > 2 else None
    return Design(span, root, off, undetermined, rounding[0, ...], exact_root)


def _left_free(be: Backend, design: Design, exact: Array) -> Array:
    """The part of `hat_root` that moves no exact mean: its limit as their counts grow together."""
    xp, root = be.xp, design.hat_root
    exact_rows = xp.where(exact[..., None], design.exact_root, 0.0)
    fixed = orthonormal(be, root.mT @ exact_rows, Tolerance(0.0))[0]
    used = xp.astype(xp.any(root != 0, axis=-2, keepdims=True), root.dtype)
    projector = used * be.eye(root.shape[-1], root.dtype) - fixed @ fixed.mT
    # On these axes a column is either whole or only rounding, which must not pass for a direction.
    kept, axes = be.eigh(be.stop_gradient(projector))
    free = root @ projector @ axes
    return free - be.stop_gradient(xp.where(kept[..., None, :] > 0.5, 0.0, free))


def design_span(be: Backend, design: Array, tolerance: Tolerance) -> Array:
    """Orthonormal columns with the same span. Entries that are only rounding become 0.

    A column that held nothing else in the observed classes would pass for information on them.
    """
    xp = be.xp
    own = factor_design(be, design, xp.ones_like(design[..., 0]), tolerance)
    noise = xp.abs(own.span) <= own.rounding[..., None, None]
    return own.span - be.stop_gradient(xp.where(noise, own.span, 0.0))


def fit_means(
    be: Backend,
    observed: Parts,
    counts: Array,
    own: Factorization | None,
    design: Design | None,
    undetermined: Array | None,
    covariance: Factorization,
) -> Means:
    """Generalised least squares. `own` holds the means' own covariances."""
    xp, covariances = be.xp, None if own is None else own.covariance(be)
    if design is None:
        error_root = (
            None if own is None else (own.coloring(be) @ _each(covariance.whitening(be))).mT
        )
        leverage = 1 / counts if undetermined is None else reciprocal(be, counts, ~undetermined)
        parts = observed
        if undetermined is not None:
            pairs = zip(_best_known(be, observed, counts), observed, strict=True)
            parts = tuple(xp.where(undetermined[..., None], *pair) for pair in pairs)
        return Means(observed, counts, covariances, parts, leverage, None, error_root, undetermined)

    centre, gaps, off_design = _centred(be, observed, counts, design.off_ones)
    hat_root, error_root = design.hat_root, None
    if own is None:
        fitted = _least_squares(be, gaps, counts[..., None], design)
    else:
        fitted, error_root = _with_own_covariances(be, gaps, own, design.span, covariance)
    rest, leverage = fitted - off_design, be.squares(hat_root)
    if undetermined is not None:
        rest = xp.where(undetermined[..., None], 0.0, rest)
        leverage = xp.where(undetermined, 0.0, leverage)
    parts = (*centre, rest)
    return Means(observed, counts, covariances, parts, leverage, hat_root, error_root, undetermined)


def _least_squares(be: Backend, means: Array, counts: Array, design: Design) -> Array:
    """The design is fitted to any exact means first, and what they leave free to the others."""
    xp, root, first = be.xp, design.hat_root, design.exact_root
    if first is None:
        return root @ (root.mT @ (counts * means))
    exact = xp.isinf(counts)
    fitted = first @ (first.mT @ xp.where(exact, means, 0.0))
    return fitted + root @ (root.mT @ (xp.where(exact, 0.0, counts) * (means - fitted)))


def _best_known(be: Backend, means: Parts, counts: Array) -> Parts:
    """The mean ``(..., 1, p)`` that has the largest count."""
    largest = be.xp.argmax(counts, axis=-1, keepdims=True)[..., None]
    return be.stop_gradient(tuple(be.xp.take_along_axis(part, largest, axis=-2) for part in means))


def _each(matrix: Array) -> Array:
    """One matrix, to broadcast over the classes."""
    return matrix[..., None, :, :]


@jit
def _centred(
    be: Backend, observed: Parts, counts: Array, off_ones: Array
) -> tuple[Parts, Array, Array]:
    """A centre; the means less its part in the design's span; and its part off that span."""
    xp, centre = be.xp, _best_known(be, observed, counts)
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
