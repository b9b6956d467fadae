"""Several populations: centring, sums of squares and products, and mean distances."""

import math
from collections.abc import Hashable
from typing import Any

from .._backend import Array, Backend, Record, Tree, jit, static
from .._core.distances import distances
from .._core.grouping import centre_groups, group_sums
from .._core.moments import moments
from .._core.parts import total
from .._core.sums import reciprocal, weigh
from .._core.tolerances import precision
from .._inputs.checks import NanPolicy, check_memory
from .._inputs.dispatch import entry_point
from .._inputs.labels import Groups
from .._inputs.paired import read_grouped
from .._inputs.read_data import read_data
from .._inputs.tables import Columns
from .form import own_basis


class Scatter(Record):
    """Sums of squares and products, with no divisor. Made by `scatter`.

    Attributes
    ----------
    total, within, among : array, shape (..., p, p)
        About the grand mean, about the group means, and of those means. The first is the sum of
        the other two.
    by_group : array, shape (..., c, p, p)
        Each group's part of `within`.
    means : array, shape (..., c, p)
        NaN for a group with no rows.
    counts : array, shape (..., c)
        The number of rows, or the sum of their weights.
    classes : tuple
        The labels, sorted.
    columns : tuple or None
        The names of a table's columns.
    """

    total: Array
    within: Array
    among: Array
    by_group: Array
    means: Array
    counts: Array
    classes: tuple[Hashable, ...] = static()
    columns: Columns | None = static(default=None)


class GroupDistances(Record):
    """Means of D² within and between groups (Lemma 3.6). Made by `group_distances`.

    Attributes
    ----------
    mean_squared : array, shape (..., c, c)
        The mean of D² over the pairs of distinct rows from two groups (3.14) or from one (3.13).
        NaN where there is no such pair, as within a group of one.
    to_origin : array, shape (..., c)
        The sum of each group's squared distances to the origin (3.15). They add up to the rank.
    counts : array, shape (..., c)
        The number of rows, or the sum of their weights.
    classes : tuple
        The labels, sorted.
    """

    mean_squared: Array
    to_origin: Array
    counts: Array
    classes: tuple[Hashable, ...] = static()


@entry_point("x groups weights")
def center(
    x: Any,
    groups: Any = None,
    *,
    n_groups: int | None = None,
    weights: Any = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Subtract the mean of all rows (2.1), or with `groups` that of each row's own group (2.2).

    An offset costs no digits, and a column that is constant becomes exactly 0.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    groups : labels, shape (n,), optional
        Of any sortable kind. With `n_groups`, integer codes from 0 of shape ``(..., n)``.
    n_groups : int, optional
        The number of groups, for codes that are traced or differ between data sets.
    weights, nan_policy
        As for `canonical_form`.

    Returns
    -------
    array, shape (..., n, p)

    Notes
    -----
    Row i becomes ``x[i] - m``, where m is the weighted mean of all rows or of the group of row i.
    Adding a constant to a column changes nothing, and ``center(x @ B)`` is ``center(x) @ B``.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, (2.1) and
    (2.2).

    Examples
    --------
    >>> xc.center([[1], [3], [10], [20]], ["a", "a", "b", "b"]).ravel()
    array([-1.,  1., -5.,  5.])
    """
    options: dict[str, Any] = {"weights": weights, "rtol": None, "nan_policy": nan_policy}
    if groups is None:
        if n_groups is not None:
            raise ValueError("`n_groups` is given without `groups`. Pass both, or neither.")
        data = read_data(x, fitted=False, **options)
        codes, c = data.be.full((1, data.x.shape[1]), 0), 1
    else:
        data, labels = read_grouped(x, groups, n_groups, **options)
        codes, c = labels.codes, len(labels.classes)
    return data.finish(
        _centred_rows(data.be, data.x, data.weights, codes, c=c), per="row", overwrite=True
    )


@entry_point("x groups weights")
def scatter(
    x: Any,
    groups: Any,
    *,
    n_groups: int | None = None,
    weights: Any = None,
    nan_policy: NanPolicy = "raise",
) -> Scatter:
    """Split the sums of squares and products into those within and among groups, (2.4) to (2.7).

    Parameters
    ----------
    x : array, shape (..., n, p)
    groups : labels, shape (n,)
        Of any sortable kind. With `n_groups`, integer codes from 0 of shape ``(..., n)``.
    n_groups : int, optional
        The number of groups, for codes that are traced or differ between data sets.
    weights, nan_policy
        As for `canonical_form`.

    Returns
    -------
    Scatter
        The matrices `total`, `within` and `among`, with the means and counts of the groups.

    Notes
    -----
    With ``t = center(x)`` and ``e = center(x, groups)``, ``total = t.mT @ t``,
    ``within = e.mT @ e`` and ``among = total - within``. For ``x @ B + a``, each matrix S becomes
    ``B.mT @ S @ B``.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, (2.4) to
    (2.7).

    Examples
    --------
    >>> parts = xc.scatter([[1], [3], [10], [20]], ["a", "a", "b", "b"])
    >>> parts.total, parts.within, parts.among
    (array([[221.]]), array([[52.]]), array([[169.]]))
    """
    data, labels = read_grouped(
        x, groups, n_groups, weights=weights, rtol=None, nan_policy=nan_policy
    )
    be, c, p = data.be, len(labels.classes), data.x.shape[2]
    remedy = "`center(x, groups)` gives the rows whose products these are."
    check_memory(be, data.x, (*data.batch, c + 3, p, p), "The sums of products", remedy)
    fields = _scatter(be, data.x, data.weights, labels.codes, data.origin, c=c)
    fields = (*data.finish(fields), class_names(labels), data.columns)
    return Scatter(*fields)


@entry_point("x groups weights")
def group_distances(
    x: Any,
    groups: Any,
    *,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> GroupDistances:
    """Mean squared distances within and between groups (Lemma 3.6). Affine invariant.

    No distance between two rows is formed, so time and memory are linear in n.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    groups : labels, shape (n,)
        Of any sortable kind. With `n_groups`, integer codes from 0 of shape ``(..., n)``.
    n_groups : int, optional
        The number of groups, for codes that are traced or differ between data sets.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    GroupDistances
        Whose `mean_squared`, ``(..., c, c)``, has an entry for each pair of groups.

    Notes
    -----
    In the canonical form, let group g have ``n[g]`` rows, the mean ``m[g]``, and the sum of squares
    ``t[g]`` about it. The mean of D² is ``2 * t[g] / (n[g] - 1)`` within g, and
    ``t[g] / n[g] + t[h] / n[h] + |m[g] - m[h]|²`` between g and h.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, Lemma
    3.6.

    Examples
    --------
    >>> xc.group_distances([[0], [1], [5]], ["a", "a", "b"]).mean_squared.round(2)
    array([[0.07, 1.46],
           [1.46,  nan]])
    """
    data, labels = read_grouped(
        x, groups, n_groups, weights=weights, rtol=rtol, nan_policy=nan_policy
    )
    be, c = data.be, len(labels.classes)
    check_memory(be, data.x, (*data.batch, c, c), "The mean distances", "Use fewer groups.")
    fields = _group_distances(be, own_basis(data, "any").z, data.weights, labels.codes, c=c)
    mean_squared, to_origin, counts = data.finish(fields)
    return GroupDistances(mean_squared, to_origin, counts, class_names(labels))


def class_names(labels: Groups) -> tuple[Hashable, ...]:
    """The classes as Python objects, but for dates and times, which would lose their unit."""
    return tuple(labels.classes if labels.classes.dtype.kind in "mM" else labels.classes.tolist())


@jit
def _centred_rows(be: Backend, x: Array, weights: Array | None, codes: Array, *, c: int) -> Array:
    return centre_groups(be, x, weights, codes, c).rows


@jit
def _scatter(
    be: Backend, x: Array, weights: Array | None, codes: Array, origin: Tree, *, c: int
) -> Tree:
    xp = be.xp
    counts, shift, mean, by_group = moments(be, x, weights, codes, c, pooled=False)
    if weights is not None:  # only one factor of each product was weighed, and so rounded
        by_group = by_group / 2 + by_group.mT / 2
    within = xp.sum(by_group, axis=1)
    # The shifts are compared with a point among them first, so that an offset costs no digits.
    point = moments(be, shift, counts).shift
    among = moments(be, (shift - point) + mean, counts).gram
    among = among / 2 + among.mT / 2
    means = xp.where(counts > 0, total((mean, shift, *reversed(origin))), math.nan)
    return within + among, within, among, by_group, means, counts[:, :, 0]


@jit
def _group_distances(be: Backend, z: Array, weights: Array | None, codes: Array, *, c: int) -> Tree:
    xp = be.xp
    y, shift, mean, counts = centre_groups(be, z, weights, codes, c)
    means = shift + mean
    # The metric of S is the identity here, so each trace is a sum of squares.
    traces = group_sums(be, weigh(be.squares(y)[:, :, None], weights), codes, c)
    present, several = counts > 0, counts > 1 + 16 * precision(be, z).eps
    variance = traces * reciprocal(be, counts, present)
    between = (variance + variance.mT) + distances(be, means, means, None)
    between = xp.where(present & present.mT, between, math.nan)
    within = xp.where(several, 2 * traces * reciprocal(be, counts - 1, several), math.nan)
    own = be.arange(c)[:, None] == be.arange(c)
    counts = counts[:, :, 0]
    return xp.where(own, within, between), traces[:, :, 0] + counts * be.squares(means), counts
