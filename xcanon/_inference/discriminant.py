"""Fisher's discriminant axes."""

from typing import Any

import numpy as np

from .._backend import Array, Backend, Record, Tree, common_backend, staged, static, tree_map
from .._core.basis import basis
from .._core.factor import factor
from .._core.frame import apply, reciprocal
from .._core.parts import Parts, difference, split
from .._core.regression import column_squares, products, residual
from .._inputs.arrays import receive, working_type
from .._inputs.checks import NanPolicy, broadcast_batches, check_rows, either, tolerance_for
from .._inputs.rows import mark, move, read_rows
from .._inputs.tables import Columns
from .angles import leading_sign, live_columns, odds, principal_axes, vanishes
from .arguments import (
    as_count,
    cleared,
    for_each,
    indicators,
    read_beside,
    read_classes,
    receive_data,
    warn_saturated,
)


class Discriminant(Record):
    """The outcome of `discriminant`, with ``d = min(p, n - 1, c - 1)`` axes for c classes.

    Axes beyond the rank, or beyond the classes that have rows, are 0 throughout.

    Attributes
    ----------
    eigenvalues : array, shape (..., d)
        Of ``inv(within) @ among``, descending. Infinite for an axis along which the groups
        differ and do not vary.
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

    def __repr__(self) -> str:
        return f"Discriminant(classes={list(self._classes)}, eigenvalues={self.eigenvalues!r})"

    @property
    def classes(self) -> Array:
        """The labels in sorted order, as a NumPy array."""
        return np.asarray(self._classes)

    def transform(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The scores ``(..., m, d)`` of rows ``(..., m, p)``. `nan_policy` acts on each row."""
        given = receive(new, "new", self.columns)
        check_rows(given, "new")
        be = common_backend(new=given.parts, discriminant=self.scalings)
        broadcast_batches(new=given.shape[:-2], discriminant=tuple(self.rank.shape))
        dtype = working_type(be, given)
        with be.context():
            parts, bad = read_rows(be, given, "new", dtype, self.scalings.shape[-2], nan_policy)
            centred = difference(be, parts, split(be, self._mean, dtype))
            scores = centred @ move(be, self.scalings, dtype)
            return mark(
                be, scores, bad if bad is None else be.xp.broadcast_to(bad, scores.shape[:-1])
            )


def discriminant(
    x: Any,
    groups: Any,
    *,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Discriminant:
    """Fisher's axes: the combinations of the variables that best tell the groups apart.

    Eigenvalues and scores are affine invariant. The scores are those of R's ``MASS::lda``, up to
    sign. To assign rows to groups, use `PopulationClassifier.from_samples`.

    Parameters
    ----------
    x, groups, n_groups, weights, rtol, nan_policy
        As for `manova`.

    Returns
    -------
    Discriminant

    Warns
    -----
    SaturatedWarning
        If the rank exceeds n - c, where some axis separates any groups perfectly.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> fitted = xc.discriminant(x, list("aaaabbbb"))
    >>> fitted.eigenvalues.round(1), fitted.transform([[2, 2], [7, 2]]).round(1).ravel()
    (array([19.4]), array([-3.7,  3.7]))
    """
    given = receive_data(x, "x")
    classes = read_classes(groups, given.shape[-2], n_groups)
    data = read_beside(
        given,
        {"groups": groups},
        {"groups": tuple(classes.codes.shape[:-1])},
        weights=weights,
        rtol=rtol,
        nan_policy=nan_policy,
    )
    be = data.be
    with be.context():
        columns = indicators(data, classes)
        data.require_spread()
        columns = columns if data.weights is None else for_each(data, columns)
        exact = tolerance_for(be, columns.dtype, None)
        among = basis(be, columns, data.weights, tolerance=exact, follow="any").z
        frame = factor(be, data.x, data.weights, tolerance=data.tolerance)
        data.settle(frame.rank, saturation=False)
        z = cleared(data, data.without_absent(apply(be, data.x, frame, frame.transform)))
        eigenvalues, axes, saturated, single = _axes(
            be, z, among, columns, data.weights, data.count
        )
        if data.omitted is None and data.x.shape[0] and be.any(~single) is False:
            raise ValueError(
                "`groups` holds a single group among the rows that have weight. Give weight to two."
            )
        data.invalid = either(data.invalid, single)
        saturated = mark(be, saturated, data.invalid, False)
        warn_saturated(be, saturated, "some axis separates any groups perfectly")

        scalings, mean = frame.transform @ axes, frame.mean
        if frame.scale is not None:
            scalings, mean = frame.scale.mT * scalings, mean / frame.scale
        # Copies: the origin is a view of the caller's array.
        mean = tuple(part * 1 for part in (*data.origin, frame.shift, mean))
        return Discriminant(
            data.unflatten(mark(be, eigenvalues, data.invalid)),
            data.by_row(z @ axes),
            data.unflatten(mark(be, scalings, data.invalid)),
            data.unflatten(data.marked_rank(frame.rank)),
            tree_map(data.unflatten, mean),
            tuple(
                classes.classes.tolist()
                if classes.classes.dtype.kind not in "mM"
                else classes.classes
            ),
            data.columns,
        )


@staged
def _axes(
    be: Backend, z: Array, among: Array, columns: Array, weights: Array | None, count: Array
) -> Tree:
    """The eigenvalues, the map from `z` to the scores, and flags: saturated, a single group."""
    xp = be.xp
    among, columns = (xp.broadcast_to(a, (*z.shape[:2], a.shape[2])) for a in (among, columns))
    live = [live_columns(be, one, weights) for one in (z, among)]
    axes, cosines, _ = principal_axes(be, products(be, z, among, weights), *live)
    variates = z @ axes
    within = column_squares(be, residual(be, variates, among, weights), weights)[:, 0, :]
    exists = xp.any(axes != 0, axis=1)
    within = xp.where(exists, within, 1.0)

    rank, contrasts = (as_count(be, flags, z.dtype)[:, None] for flags in live)
    total_df = count[:, :, 0] - 1
    exact = vanishes(be, within)
    precision = xp.where(exact, total_df, (total_df - contrasts) * reciprocal(be, within, ~exact))
    totals = products(be, columns, variates, weights)
    totals = xp.concat([-xp.sum(totals, axis=1, keepdims=True), totals], axis=1)
    scale = -leading_sign(be, totals) * xp.sqrt(xp.where(precision > 0, precision, 1.0))[:, None, :]
    saturated = rank > total_df - contrasts
    return odds(be, cosines * cosines, within), axes * scale, saturated[:, 0], contrasts[:, 0] == 0
