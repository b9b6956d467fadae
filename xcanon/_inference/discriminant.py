"""Fisher's discriminant axes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, Record, Tree, backend_of, copied, jit, static, tree_map
from .._core.diagonal import Diagonal, as_diagonal, reg_covar_of
from .._core.distances import safe_root
from .._core.factor import orthonormal
from .._core.factorization import Factorization, apply, centred, column_rounding, reciprocal
from .._core.factorization import scalings as scalings_of
from .._core.grouping import centre_groups
from .._core.parts import Parts, difference
from .._core.regression import column_squares
from .._core.relations import factor_for_any_rows
from .._core.shrinkage import AUTO, Shrinkage, estimated, has_too_few_rows, rounded_up
from .._core.wide_ridge import LOST, is_wide, least_ridge
from .._geometry.groups import class_names
from .._inputs.checks import NanPolicy, RidgeOption
from .._inputs.datasets import DataSets, SaturatedWarning, warn
from .._inputs.dispatch import entry_point
from .._inputs.labels import require_several
from .._inputs.new_rows import Model, mark, read_new_rows
from .._inputs.paired import read_grouped
from .._inputs.tables import Columns
from .angles import leading_sign, odds, principal_axes, vanishes, weighted
from .arguments import as_count, cleared


class Discriminant(Record):
    """The outcome of `discriminant`, with ``d = min(p, n - 1, c - 1)`` axes for c classes.

    Axes beyond the rank, or beyond the classes that have rows, are 0 throughout.

    Attributes
    ----------
    eigenvalues : array, shape (..., d)
        Of ``inv(within) @ among``, descending. Infinite for an axis along which the groups
        differ and do not vary. Here and below, `within` includes any ridge.
    scores : array, shape (..., n, d)
        The rows on the axes: centred, uncorrelated, and of unit variance within groups (divisor
        n - c) or, for an infinite eigenvalue, over all rows. The first class whose mean score is
        not 0 has a negative one.
    scalings : array, shape (..., p, d)
        ``scores = (x - mean) @ scalings``.
    rank : array, shape (...)
        Of `x`; -1 for invalid input.
    columns : tuple or None
        The names of a fitted table. Later tables are matched to them.
    """

    eigenvalues: Array
    scores: Array
    scalings: Array
    rank: Array
    _mean: Parts
    _classes: tuple[Any, ...] = static()
    columns: Columns | None = static()
    _shrinkage: Array | None = None

    def _shown(self) -> dict[str, Any]:
        return {"classes": list(self._classes), "eigenvalues": self.eigenvalues}

    @property
    def classes(self) -> Array:
        """The labels in sorted order, as a NumPy array."""
        return np.asarray(self._classes)

    @property
    def shrinkage(self) -> Array:
        """The share by which the correlations within groups were shrunk, ``(...)``, or 0."""
        if self._shrinkage is not None:
            return self._shrinkage
        be = backend_of(self.eigenvalues)
        return mark(be, be.full(self.rank.shape, 0.0, self.eigenvalues.dtype), self.rank < 0)

    def transform(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The scores of new rows, ``(new - mean) @ scalings``.

        Parameters
        ----------
        new : array, shape (..., m, p)
            Leading axes broadcast with the fitted batch. A table is matched to `columns`.
        nan_policy : {"raise", "propagate", "omit"}
            Unless it is "raise", a row with a value that is not finite gets NaN.

        Returns
        -------
        array, shape (..., m, d)

        Examples
        --------
        >>> fitted = xc.discriminant([[1], [2], [6], [7]], list("aabb"))
        >>> fitted.transform([[4], [5]]).round(2).ravel()
        array([0.  , 1.41])
        """
        batch, p = tuple(self.rank.shape), self.scalings.shape[-2]
        model = Model("discriminant", self.scalings, batch, p, self.columns)
        rows = read_new_rows(new, "new", model, nan_policy)
        centred = difference(rows.be, rows.parts, rows.moved_exactly(self._mean))
        return rows.finish(centred @ rows.moved(self.scalings))


@entry_point("x groups weights")
def discriminant(
    x: Any,
    groups: Any,
    *,
    ridge: RidgeOption | None = None,
    reg_covar: Any = 0.0,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Discriminant:
    """Fisher's axes: the combinations of the variables that best tell the groups apart.

    With enough rows (see `ridge`), eigenvalues and scores are affine invariant, and the scores are
    those of R's ``MASS::lda``, up to sign. To assign rows to groups, use
    `PopulationClassifier.from_samples`.

    Parameters
    ----------
    x : array, shape (..., n, p)
    groups : labels, shape (n,)
        Of any sortable kind. With `n_groups`, integer codes ``(..., n)``, which may be traced.
    ridge : float or "auto", optional
        A number multiplies each variance within groups by ``1 + ridge``. "auto" keeps those
        variances, and shrinks the correlations within groups by Ledoit and Wolf's share. With
        either, units still do not matter, but other affine maps do. By default it is "auto" for
        each data set whose rank exceeds n - c, or exceeds both 10 and half of n - c, and 0 for the
        others; `shrinkage` shows which.
    reg_covar : float or array, shape (p,)
        A variance in the units of the data, added to each variance within groups after any ridge.
        What is said here of a ridge holds for it too, except that units then matter.
    n_groups : int, optional
        The number of classes, if `groups` holds codes.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.

    Returns
    -------
    Discriminant

    Warns
    -----
    SaturatedWarning
        If, with ``ridge=0``, the rank exceeds n - c: some axis then separates any groups perfectly.

    Notes
    -----
    The axes are the eigenvectors of ``inv(within) @ among``, for the sums of squares and products
    within and among the groups.

    References
    ----------
    Fisher (1936). The use of multiple measurements in taxonomic problems. *Annals of Eugenics* 7,
    179-188.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> fitted = xc.discriminant(x, list("aaaabbbb"))
    >>> fitted.eigenvalues.round(1), fitted.transform([[2, 2], [7, 2]]).round(1).ravel()
    (array([19.4]), array([-3.7,  3.7]))
    """
    options = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy}
    options["ridge"] = 0.0 if ridge is None else ridge
    data, classes = read_grouped(x, groups, n_groups, fitted=True, reg_covar=reg_covar, **options)
    require_several(classes)
    be, c = data.be, len(classes.classes)
    data.require_spread()
    qr = factor_for_any_rows(be, data.x, data.weights, data.tolerance)
    data.validate_rank(qr.rank, saturation=False)
    fitted = _fit_by_default if ridge is None else _fit
    eigenvalues, scalings, scores, share, saturated, single = fitted(data, qr, classes.codes, c)
    if data.omitted is None and data.x.shape[0] and be.any(~single) is False:
        raise ValueError(
            "`groups` holds a single group among the rows that have weight. Give weight to two."
        )
    data.invalidate(single)
    if be.any(mark(be, saturated, data.invalid, False)):
        remedy = (
            "Leave `ridge` out or set it to 'auto', or use"
            if ridge is not None and data.ridge is None
            else "Use"
        )
        warn(
            "The rank of `x` exceeds its number of rows less the number of groups, so some axis "
            f"separates any groups perfectly. {remedy} more rows or fewer variables.",
            SaturatedWarning,
        )

    mean = qr.mean
    if qr.scale is not None:
        scalings, mean = qr.scale.mT * scalings, mean / qr.scale
    mean = copied((*data.origin, qr.shift, mean))  # the origin is a view of the caller's array
    share = None if share is None else share[:, 0, 0]
    eigenvalues, scalings, rank, share = data.finish((eigenvalues, scalings, qr.rank, share))
    scores, mean = data.finish(scores, "row"), tree_map(data.unflatten, mean)
    names = class_names(classes)
    return Discriminant(eigenvalues, scores, scalings, rank, mean, names, data.columns, share)


class _Fit(NamedTuple):
    eigenvalues: Array  # (b, d)
    scalings: Array  # (b, p, d), for the scaled variables
    scores: Array  # (b, n, d)
    share: Array | None  # (b, 1, 1), of any shrinkage
    saturated: Array  # (b,), flags for too few degrees of freedom
    single: Array  # (b,), flags for one group


def _fit(
    data: DataSets, qr: Factorization, codes: Array, c: int, shrink: Array | None = None
) -> _Fit:
    """The axes with the ridge of `data`. Flags ``(b,)`` confine shrinkage to some data sets."""
    be, (_, n, p) = data.be, data.x.shape
    if data.ridge is None:
        rows, transform = apply(be, data.x, qr, qr.transform), qr.transform
        rows, share = cleared(data, data.without_absent(rows)), None
        parts = _by_group(be, rows, data.weights, codes, c=c)
    else:
        rows = cleared(data, data.without_absent(centred(be, data.x, qr)))
        parts, transform, share = _with_ridge(data, rows, qr, codes, c, shrink)
    live = be.xp.any(cleared(data, transform) != 0, axis=1)
    eigenvalues, axes, df, single = _axes(
        be, parts, live, qr.rank, data.count, d=min(p, n - 1, c - 1)
    )
    needed = be.xp.astype(qr.rank if data.ridge is None else qr.rank > 0, df.dtype)
    scalings = transform @ axes
    scores = rows @ (axes if data.ridge is None else scalings)
    return _Fit(eigenvalues, scalings, scores, share, needed > rounded_up(be, df), single)


def _fit_by_default(data: DataSets, qr: Factorization, codes: Array, c: int) -> _Fit:
    """The axes, with shrinkage in the data sets that have too few rows."""
    be, xp, (_, n, p) = data.be, data.be.xp, data.x.shape
    # Often the shape alone rules out too few rows, and a trace then compiles only one fit.
    if data.weights is None and not has_too_few_rows(min(p, n - 1), n - c):
        return _fit(data, qr, codes, c)
    counts = centre_groups(be, xp.zeros_like(data.x[:, :, :1]), data.weights, codes, c)[3]
    df = data.count[:, 0, 0] - as_count(be, counts[:, :, 0] > 0, data.x.dtype)
    short = has_too_few_rows(xp.astype(qr.rank, df.dtype), rounded_up(be, df))
    if be.any(short) is False:
        return _fit(data, qr, codes, c)
    if (reg_covar := reg_covar_of(data.ridge)) is not None:
        data.ridge = Diagonal(AUTO, reg_covar)
        return _fit(data, qr, codes, c, short)
    shrunk = _fit(replace(data, ridge=AUTO), qr, codes, c)
    if be.any(~short) is False:
        return shrunk
    plain = _fit(data, qr, codes, c)._replace(share=xp.zeros_like(shrunk.share))

    def chosen(first: Array, second: Array) -> Array:
        return xp.where(short[(..., *[None] * (first.ndim - 1))], first, second)

    return _Fit._make(map(chosen, shrunk, plain))


class _Scatter(NamedTuple):
    """Rows whose Gram matrices are the scatter within groups and that among them."""

    within: Array  # (b, ·, m)
    among: Array  # (b, c, m)
    counts: Array  # (b, c, 1)


@jit
def _by_group(be: Backend, rows: Array, weights: Array | None, codes: Array, *, c: int) -> _Scatter:
    residuals, shift, mean, counts = centre_groups(be, rows, weights, codes, c)
    (within,) = weighted(be, weights, residuals)
    return _Scatter(within, safe_root(be, counts) * (shift + mean), counts)


def _with_ridge(
    data: DataSets, y: Array, qr: Factorization, codes: Array, c: int, shrink: Array | None
) -> Tree:
    """The split in a basis that is orthonormal with the ridge, the map to it, and any share."""
    be, xp, (_, n, p) = data.be, data.be.xp, y.shape
    tolerance, live = data.tolerance.coarsest(), qr.length > 0
    within, among, counts = _by_group(be, y, data.weights, codes, c=c)
    length = safe_root(be, column_squares(be, within, None))
    varies = live & (length > column_rounding(be, qr, data.tolerance))
    # A ridge adds nothing to a column that is constant within groups, so any unit does for that.
    unit, within = xp.where(varies, length, qr.length), xp.where(varies, within, 0.0)

    share, (ridge, reg_covar) = None, as_diagonal(data.ridge)
    if isinstance(ridge, Shrinkage):
        residuals = centre_groups(be, xp.where(varies, y, 0.0), data.weights, codes, c).rows
        share = estimated(be, residuals, data.weights, ridge, tolerance).share
        ridge = share = share if shrink is None else xp.where(shrink[:, None, None], share, 0.0)
        assert share is not None
        within = within * safe_root(be, 1 - share)

    span, ridged, wide = None, varies, is_wide(n + 2 * c, p, data.ridge)
    if reg_covar is not None:  # in units of its own diagonal, that is a ridge of 1
        df = data.count - as_count(be, counts[:, :, 0] > 0, y.dtype)[:, None, None]
        squares = xp.where(varies, length * length, 0.0)
        diagonal = Diagonal(ridge, reg_covar).added(be, squares, df + 1, qr.scale)
        if wide:
            lost = xp.any(diagonal < least_ridge(be, y.dtype) * squares, axis=(1, 2))
            data.validate_rank(xp.where(lost, LOST, qr.rank), saturation=False)
        ridged, ridge = live & (diagonal > 0), be.full((), 1.0, y.dtype)
        unit = xp.where(ridged, safe_root(be, diagonal), unit)
    per_unit = cleared(data, reciprocal(be, unit, live))
    within, among = within * per_unit, among * per_unit

    if wide:  # the best axes combine the rows, in either kind of column
        rows = xp.concat([within, xp.where(ridged, among, 0.0)], axis=1)
        spans = [orthonormal(be, a.mT, tolerance)[0] for a in (rows, xp.where(ridged, 0.0, among))]
        span = xp.concat(spans, axis=2)
        ridged = xp.any(span != 0, axis=1, keepdims=True) & (be.arange(n + 2 * c) < n + c)
        within, among = within @ span, among @ span
    added = xp.where(ridged, safe_root(be, ridge) * be.eye(among.shape[2], y.dtype), 0.0)
    within = xp.concat([within, cleared(data, added)], axis=1)
    rows = xp.concat([within, among], axis=1)
    whole = factor_for_any_rows(be, rows, None, tolerance, centre=False)
    transform = scalings_of(whole)
    parts = _Scatter(within @ transform, among @ transform, counts)
    return parts, per_unit.mT * (transform if span is None else span @ transform), share


@jit
def _axes(be: Backend, parts: _Scatter, live: Array, rank: Array, count: Array, *, d: int) -> Tree:
    """The eigenvalues, the map from the basis to the scores, n - c, and flags for one group."""
    xp = be.xp
    present = xp.broadcast_to(parts.counts[:, :, 0] > 0, parts.among.shape[:2])
    groups = xp.count_nonzero(present, axis=-1)
    most = xp.minimum(xp.minimum(rank, xp.count_nonzero(live, axis=-1)), groups - 1)
    wanted = be.arange(d) < most[:, None]
    axes, cosines, _ = principal_axes(be, parts.among.mT, live, present, wanted)
    within = xp.where(wanted, column_squares(be, parts.within @ axes, None)[:, 0, :], 1.0)

    count = count[:, :, 0]
    df, exact = count - as_count(be, present, count.dtype)[:, None], vanishes(be, within)
    precision = xp.where(exact, count - 1, df * reciprocal(be, within, ~exact))
    totals = xp.sqrt(be.stop_gradient(parts.counts)) * (parts.among @ axes)
    scale = -leading_sign(be, totals) * xp.sqrt(xp.where(precision > 0, precision, 1.0))[:, None, :]
    return odds(be, cosines * cosines, within), axes * scale, df[:, 0], groups <= 1
