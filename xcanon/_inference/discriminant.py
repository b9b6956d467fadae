"""Fisher's discriminant axes."""

import math
from typing import Any

import numpy as np

from .._backend import Array, Backend, Record, Tree, backend_of, copied, jit, static, tree_map
from .._core.basis import ranks
from .._core.location import Location, apply
from .._core.parts import Parts, difference
from .._geometry.groups import class_names
from .._inputs.checks import NanPolicy, RidgeOption, mark, require
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.labels import require_several
from .._inputs.new_rows import Model, read_new_rows
from .._inputs.paired import read_grouped
from .._inputs.tables import Columns
from .._pooled.classes import among, by_class
from .._pooled.estimate import Estimate, estimate, warn_separable
from .angles import leading_sign, principal_axes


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
            return copied(self._shrinkage)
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
        be, centre, matrix = rows.be, rows.moved_exactly(self._mean), rows.moved(self.scalings)
        if len(rows.parts) > 1 or len(centre) > 2:
            return rows.finish(difference(be, rows.parts, centre) @ matrix)
        return rows.finish(
            apply(be, rows.parts[0], Location(centre[0], None, centre[1], None), matrix)
        )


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
    n_groups, weights, rtol, nan_policy
        As for `manova`.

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
    options: dict[str, Any] = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy}
    options["ridge"] = 0.0 if ridge is None else ridge
    options |= {"reg_covar": reg_covar, "fitted": True, "in_place": True}
    data, labels = read_grouped(x, groups, n_groups, **options)
    require_several(labels)
    be, (b, n, p), c = data.be, data.x.shape, len(labels.classes)
    classes = by_class(be, data.x, data.weights, labels.codes, c)
    found = estimate(data, classes, default=ridge is None)
    rank = found.rank if data.ridge is None else ranks(be, data.x, data.weights, data.tolerance)
    present = None
    if data.weights is not None or n_groups is not None:
        data.require_two_rows()
        present = classes.counts > 0
        _require_two_groups(
            data, present, shared=np.ndim(weights) < 2 and labels.codes.shape[0] == 1
        )
    if found.no_df is not None and be.any(mark(be, found.no_df, data.invalid, False)):
        warn_separable("Use")

    arrays = classes.means, classes.counts, found, rank, present, data.invalid
    eigenvalues, scalings, (shift, mean) = _axes(be, *arrays, d=min(p, n - 1, c - 1))
    scores = data.without_absent(
        apply(be, data.x, Location(shift, None, mean, None), scalings), overwrite=True
    )
    centre = (*copied(data.origin), shift, mean)  # the origin is a view of the caller's array
    rank, share = be.full((b,), p) if rank is None else rank, found.pooled.covariance.shrinkage
    eigenvalues, scalings, rank, share = data.finish((eigenvalues, scalings, rank, share))
    scores, centre = (
        data.finish(scores, per="row", overwrite=True),
        tree_map(data.unflatten, centre),
    )
    names = class_names(labels)
    return Discriminant(eigenvalues, scores, scalings, rank, centre, names, data.columns, share)


def _require_two_groups(data: DataSets, present: Array, *, shared: bool) -> None:
    """If the batch does not share its labels and weights, a single group gives only NaN."""
    be = data.be
    single = mark(be, be.xp.count_nonzero(present, axis=-1) < 2, data.invalid, False)
    if be.any(single) is False:
        return
    if shared and data.omitted is None:
        message = (
            "`groups` holds a single group among the rows that have weight. Give weight to two."
        )
        require(be, data.unflatten(single), lambda _: message)
    data.invalidate(single)


@jit
def _axes(
    be: Backend,
    means: Parts,
    counts: Array,
    found: Estimate,
    rank: Array | None,
    present: Array | None,
    invalid: Array | None,
    *,
    d: int,
) -> Tree:
    """The eigenvalues, the scalings and the mean of all the rows.

    The axes are the principal ones of the whitened class means. A `rank` or `present` of None says
    that every variable or class counts.
    """
    xp, (covariance, _, null_space), (b, c, _) = be.xp, found.pooled, means[0].shape
    rows, centre = among(be, means, counts)
    count = xp.sum(counts, axis=-1)[:, None, None]
    white = covariance.whiten_differences(be, rows) * xp.sqrt(count / found.divisor[:, None, None])
    if null_space is not None:  # the other axes are uncorrelated with those of infinite eigenvalue
        places = rows @ null_space.axes
        slopes = places.mT @ white
        white = white - places @ slopes
    white = white if invalid is None else xp.where(invalid[:, None, None], 0.0, white)

    live = None
    if rank is not None or present is not None:
        present = be.full((b, c), True) if present is None else present
        most = xp.count_nonzero(present, axis=-1) - 1
        most = most if rank is None else xp.minimum(most, rank)
        if null_space is not None:
            infinite = xp.count_nonzero(xp.any(null_space.axes != 0, axis=1), axis=-1)
            most = most - infinite
        used = covariance.root.used_columns(be)
        most = xp.minimum(most, xp.count_nonzero(used, axis=-1))
        live = used, present, be.arange(d) < most[:, None]
    axes, values, _ = principal_axes(be, white.mT, d, live, with_right=False)
    eigenvalues = values * values
    scalings = covariance.root.to_variables(be, axes, covariance.location)

    if null_space is not None:
        index, infinite = be.arange(d), infinite[:, None, None]
        to_null = xp.sqrt(found.divisor[:, None, None] / count)
        scalings = scalings - null_space.axes @ (slopes @ axes * to_null)
        later = xp.astype(index[:, None] + infinite == index, axes.dtype)  # makes room for them
        first = null_space.axes[:, :, :d] * xp.sqrt((count - 1) / count)
        scalings = first + scalings @ later
        eigenvalues = xp.where(index < infinite, math.inf, eigenvalues[:, None, :] @ later)[:, 0, :]
    totals = be.product(scalings.mT, rows.mT) * xp.sqrt(be.stop_gradient(counts))[:, None, :]
    return eigenvalues, scalings * -leading_sign(be, totals), centre
