"""Divergences between two fits, taken as normal laws.

Each works from roots C of the covariances, with ``C.mT @ C`` the covariance. The invariant ones
need only the first law in the whitened coordinates of the second.
"""

import math
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from .._backend import (
    Array,
    Backend,
    DType,
    RowMap,
    common_backend,
    jit,
    public,
    replayed,
    tree_map,
)
from .._core.distances import safe_root
from .._core.factor import factor
from .._core.factorization import Factorization
from .._core.location import Location, mapped_rows, unscaled
from .._core.parts import Parts, difference, split, total
from .._core.pseudo_determinant import log_pseudo_det
from .._core.sums import row_sums, sum_of_squares
from .._core.tolerances import ROUNDING, Tolerance, precision
from .._core.triangular import Triangular
from .._inputs.checks import (
    Index,
    broadcast_batches,
    check_choice,
    check_memory,
    flatten_batch,
    mark,
)
from .._inputs.new_rows import move
from .whitener import Whitener

Kind: TypeAlias = Literal["kl", "bhattacharyya", "riemann", "frechet"]

_WIDER = 100
"""The ratio of two laws' standard deviations from which one is too wide to whiten by the other."""


@public
def divergence(a: Whitener, b: Whitener, *, kind: Kind = "kl") -> Array:
    r"""How far apart two fits are, as normal laws.

    Parameters
    ----------
    a, b : Whitener
        Fits of the same variables, whose batches broadcast. Named variables are matched by name.
    kind : {"kl", "bhattacharyya", "riemann", "frechet"}
        The Kullback-Leibler divergence KL(a ‖ b); the Bhattacharyya distance; the affine-invariant
        distance between the covariances alone; or the squared Fréchet distance, as in FID.

    Returns
    -------
    array, shape (...)
        In the dtype of `a`. NaN where either could not be fitted.

    Notes
    -----
    Let A and B be the covariances, $\lambda_j$ the eigenvalues of $B^{-1} A$, and d the difference
    of the means. Then

    - "kl" is $(d^T B^{-1} d + \sum_j (\lambda_j - 1 - \log \lambda_j)) / 2$;
    - "bhattacharyya" is $d^T (A + B)^{-1} d / 4 +
      \sum_j \log((1 + \lambda_j) / (2 \sqrt{\lambda_j})) / 2$;
    - "riemann" is $(\sum_j \log^2 \lambda_j)^{1/2}$;
    - "frechet" is $d^T d + \mathrm{tr}(A + B - 2 (A B)^{1/2})$.

    The first three are unchanged by an affine map of both laws. For singular fits they are taken
    within the span, and are inf if the spans differ. The first two are also inf if the means differ
    outside it. "frechet" depends on the units, and is finite at any rank.

    For close laws the terms cancel, which leaves an error of about p times the machine epsilon;
    for "frechet", the trace of A times it. "riemann" is free of that, and so is "kl" in an eager
    call on fits of full rank whose variables are in one order. "riemann" can lose an eigenvalue
    that is under the square of that epsilon times the largest.

    Examples
    --------
    >>> a = xc.Whitener.from_moments([0.0], [[1.0]])
    >>> b = xc.Whitener.from_moments([3.0], [[4.0]])
    >>> xc.divergence(a, b).round(3), xc.divergence(a, b, kind="frechet")
    (np.float64(1.443), np.float64(10.0))
    """
    check_choice(kind, "kind", get_args(Kind))
    first, second = _fit_of(a, "a"), _fit_of(b, "b")
    order, p = _order_of_variables(a, b), first.mean.shape[-1]
    batch = broadcast_batches(a=tuple(first.rank.shape), b=tuple(second.rank.shape))
    be = common_backend(a=first.mean, b=second.mean)
    dtype = be.float_type(a._be.xp.finfo(first.mean.dtype).bits)
    sizes = (fit.transform.shape[-1] if fit.root.is_dense else p for fit in (first, second))
    remedy = "Pass fewer fits at a time, or fit fewer variables."
    check_memory(a._be, first.mean, (*batch, max(sizes), p), "The roots", remedy)

    with be.context():
        law, other = (_law_of(be, dtype, one) for one in (a, b))
        if order is not None:
            law = law.reordered(be, order)
        if kind == "frechet":
            return _frechet(be, law, other)
        singular = be.any(_is_singular(be, law.rank, other.rank, p=p)) is not False
        if kind == "kl" and not singular and order is None:
            return _kl_of_triangles(be, law, other)
        whitened = _in_coordinates_of(be, law, other, singular=singular, means=kind != "riemann")
        if kind == "riemann":
            result = _riemann(be, whitened.root, other.rank)
        else:
            log_ratio = _log_det(be, dtype, a) - _log_det(be, dtype, b)
            if kind == "kl":
                result = _kl(be, whitened.root, whitened.shift, other.rank, log_ratio)
            else:
                result = _bhattacharyya(be, law, other, whitened, log_ratio, batch=batch)
        if not singular:
            return result
        return _unless_failed(be, mark(be, result, whitened.apart, math.inf), law, other)


def _fit_of(whitener: Any, name: str) -> Factorization:
    if not isinstance(whitener, Whitener):
        raise TypeError(
            f"`{name}` must be a Whitener; got {type(whitener).__name__}. Make one with `fit` "
            "from rows, or with `Whitener.from_moments` from a mean and a covariance."
        )
    return whitener._as_argument(name)


def _order_of_variables(a: Whitener, b: Whitener) -> list[int] | None:
    """The position in `a` of each variable of `b`; None if that is its own."""
    p, q = (whitener._factorization.mean.shape[-1] for whitener in (a, b))
    if p != q:
        raise ValueError(f"`a` has {p} variables and `b` has {q}. Fit both to the same variables.")
    if a.columns is None or b.columns is None or a.columns == b.columns:
        return None
    position = {column: at for at, column in enumerate(a.columns)}
    if missing := [column for column in b.columns if column not in position]:
        raise ValueError(
            f"`a` lacks the columns {missing} of `b`; it has {list(a.columns)}. Variables are "
            "matched by name: fit both to the same ones."
        )
    return [position[column] for column in b.columns]


class _Law(NamedTuple):
    """A fit with its root as matrices. ``loadings * unit`` is a root of the covariance."""

    mean: Parts  # (1, p)
    unit: Array  # (1, p)
    loadings: Array  # (m, p); 0 in the rows beyond the rank
    noise: Array  # (1, p), like the loadings: what is under it counts as 0
    varies: Array  # (1, p), flags
    rank: Array  # ()
    fitted: Factorization

    def reordered(self, be: Backend, order: list[int]) -> "_Law":
        """With the variables in another order, in all but `fitted`."""
        fields = self.mean, self.unit, self.loadings, self.noise, self.varies
        fields = tree_map(lambda array: be.xp.take(array, be.asarray(order), axis=-1), fields)
        return _Law._make((*fields, self.rank, None))


def _law_of(be: Backend, dtype: DType, whitener: Whitener) -> _Law:
    """The law on the library of the call."""
    own, fitted = whitener._be, whitener._factorization
    with own.context():
        fitted = fitted._replace(root=Triangular(*fitted.root.matrices(own)))
        mean, unit, varies = _in_units(own, fitted.location)
    rest = unit, fitted.loadings, fitted.span.noise, varies, fitted.rank, fitted
    moves = own is not be or fitted.mean.dtype != dtype
    mean = split(be, (*whitener._origin, fitted.shift, mean), dtype)
    return _Law(mean, *(move(be, rest, dtype) if moves else rest))


@jit
def _in_units(be: Backend, location: Location) -> tuple[Array, Array, Array]:
    """The mean less the shift; and the `unit` and `varies` of a law."""
    unit = be.xp.broadcast_to(1 / be.xp.sqrt(location.df(be)), location.mean.shape)
    return unscaled(location.mean, location), unscaled(unit, location), location.length > 0


@replayed
def _is_singular(be: Backend, rank: Array, other: Array, *, p: int) -> Array:
    return (rank < p) | (other < p)


def _log_det(be: Backend, dtype: DType, whitener: Whitener) -> Array:
    """That of the covariance within its span, on the library of the call."""
    with whitener._be.context():
        found = log_pseudo_det(whitener._be, whitener._factorization)
    return found if whitener._be is be and found.dtype == dtype else move(be, found, dtype)


def _unless_failed(be: Backend, result: Array, a: _Law, b: _Law) -> Array:
    return mark(be, result, (a.rank < 0) | (b.rank < 0))


@jit
def _frechet(be: Backend, a: _Law, b: _Law) -> Array:
    """The trace of the root of AB is the sum of the singular values of the roots' product."""
    xp, first, second = be.xp, a.loadings * a.unit, b.loadings * b.unit
    cross = be.product(first, second.mT)
    values = be.singular_values(xp.where(xp.isfinite(cross), cross, 0.0))
    traces = sum_of_squares(be, first) + sum_of_squares(be, second)
    gap = difference(be, a.mean, b.mean)
    result = sum_of_squares(be, gap) + _not_negative(be, traces - 2 * xp.sum(values, axis=-1))
    return _unless_failed(be, result, a, b)


class _Whitened(NamedTuple):
    """One law in the whitened coordinates of another."""

    root: Array
    shift: Array  # its mean; None if that was not asked for
    apart: Array  # flags for laws that lie in different spans; None if neither may be singular


@jit
def _in_coordinates_of(be: Backend, a: _Law, b: _Law, *, singular: bool, means: bool) -> _Whitened:
    xp, fitted, ratio = be.xp, b.fitted, a.unit / b.unit
    loadings = a.loadings * ratio
    root, shift = be.product(loadings, fitted.transform), None
    if means:
        gap = difference(be, a.mean, b.mean) / b.unit
        shift = be.product(gap, fitted.transform)
    if not singular:
        return _Whitened(root, shift, None)

    def leave_span(y: Array, z: Array, noise: Array) -> Array:
        """Whether any of these differences, scaled as the loadings of `b`, is off its span."""
        as_they_are = fitted.with_location(shift=None, scale=None, mean=None)
        return xp.any(as_they_are.off_span(be, y, be.squares(z), noise), axis=-1)

    apart = (a.rank != b.rank) | xp.any(a.varies != b.varies, axis=(-2, -1))
    apart = apart | leave_span(loadings, root, a.noise * ratio)
    if means:
        rounding = ROUNDING * precision(be, gap).eps * xp.abs(total(a.mean)) / b.unit
        apart = apart | leave_span(gap, shift, a.noise * ratio + rounding)
    return _Whitened(root, shift, apart)


@jit
def _kl(be: Backend, root: Array, shift: Array, rank: Array, log_ratio: Array) -> Array:
    of_covariances = sum_of_squares(be, root) - be.xp.astype(rank, root.dtype) - log_ratio
    return (sum_of_squares(be, shift) + _not_negative(be, of_covariances)) / 2


@replayed
def _kl_of_triangles(be: Backend, a: _Law, b: _Law) -> Array:
    """For triangular roots of full rank. No terms cancel, so close laws keep their digits.

    The whitened root has the diagonal d. The covariances' part is the sum of the squares of its
    other entries, and of ``d² - 1 - 2 log(d)``.
    """
    xp, transform, ratio = be.xp, b.fitted.transform, a.unit / b.unit
    root = mapped_rows(be, a.loadings, RowMap(scale=ratio, matrix=transform), lengths=False)
    shift = be.product(difference(be, a.mean, b.mean) / b.unit, transform)
    *batch, _, p = root.shape
    entries = xp.reshape(root, (*batch, 1, p * p))
    d, others = entries[..., :: p + 1], xp.reshape(entries[..., 1:], (*batch, p - 1, p + 1))
    logs, excess = xp.log(d), d - 1
    # Its factors give an extreme d better. Their product may have left the range, or been lost in
    # the rounding that the fallback of `factor` leaves under the diagonal.
    far = ~(xp.abs(logs) < 6)
    if be.any(far) is not False:
        of_a, of_b = (be.diagonal(own)[..., None, :] for own in (a.loadings, transform))
        logs = xp.log(xp.where(far, of_a * a.unit, d)) + xp.log(xp.where(far, of_b / b.unit, 1.0))
    terms = shift * shift + excess * excess + 2 * (excess - logs)
    return (row_sums(be, terms[..., 0, :]) + row_sums(be, be.squares(others[..., :p]))) / 2


@replayed
def _bhattacharyya(
    be: Backend, a: _Law, b: _Law, whitened: _Whitened, log_ratio: Array, *, batch: Index
) -> Array:
    """The two roots, one above the other, are a root of the sum of the covariances.

    Whitening keeps that sum well-conditioned, unless `a` is far wider in some variable. It would
    mix that variable into the others and drown them, so such laws of full rank stay as they are.
    """
    xp, (root, shift, _), p = be.xp, whitened, b.loadings.shape[-1]
    other = be.eye(root.shape[-1], root.dtype)
    if root.shape[-2:] == (p, p):
        wider = ~(sum_of_squares(be, root) < _WIDER**2 * p) & (a.rank == p) & (b.rank == p)
        if be.any(wider) is not False:
            each = wider[..., None, None]
            root = xp.where(each, a.loadings * (a.unit / b.unit), root)
            other = xp.where(each, b.loadings, other)
            shift = xp.where(each, difference(be, a.mean, b.mean) / b.unit, shift)
            log_ratio = log_ratio + 4 * xp.sum(xp.log(be.diagonal(other)), axis=-1)
    root, other, shift = (flatten_batch(be, array, batch, 2) for array in (root, other, shift))
    stacked = xp.concat([root, other], axis=1)
    both = factor(be, stacked, tolerance=Tolerance(0.0), by_variable=True, centre=False)
    return _of_sum(be, both, shift, b.rank, log_ratio, batch=batch)


@jit
def _of_sum(
    be: Backend, both: Factorization, shift: Array, rank: Array, log_ratio: Array, *, batch: Index
) -> Array:
    xp, rank = be.xp, be.xp.astype(rank, shift.dtype)
    both = both.with_location(count=be.full(both.count.shape, math.inf, shift.dtype))
    log_det = xp.where(both.rank == shift.shape[-1], both.log_det(be), math.inf)
    of_means = xp.reshape(both.leverage(be, shift), batch)
    of_covariances = 2 * (xp.reshape(log_det, batch) - rank * math.log(2)) - log_ratio
    return (of_means + _not_negative(be, of_covariances)) / 4


@jit
def _riemann(be: Backend, root: Array, rank: Array) -> Array:
    xp, finite = be.xp, be.xp.isfinite(root)
    values = be.singular_values(xp.where(finite, root, 0.0))
    counted = be.arange(values.shape[-1]) < rank[..., None]
    distance = 2 * safe_root(be, be.squares(xp.log(xp.where(counted & (values > 0), values, 1.0))))
    in_range = xp.all(finite, axis=(-2, -1)) & xp.all((values > 0) | ~counted, axis=-1)
    return xp.where(in_range, distance, math.inf)


def _not_negative(be: Backend, value: Array) -> Array:
    """Lift rounding under 0, and keep the derivatives: for equal fits, the second is not 0."""
    return value - be.stop_gradient(be.xp.where(value < 0, value, 0.0))
