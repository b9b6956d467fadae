"""Rank scores that do not depend on units or coordinates."""

from functools import partial
from typing import Any

from .._backend import Array, Backend, Tree, jit
from .._core.echelon import select_pivots
from .._core.factor import factor
from .._core.factorization import Factorization
from .._core.jvp import echelon_jvp
from .._core.location import centred
from .._geometry.form import check_rows_fit
from .._inputs.checks import NanPolicy, in_data_set
from .._inputs.datasets import DataSets, warn
from .._inputs.dispatch import entry_point
from .._inputs.read_data import read_data
from .far_rows import pull_in_far_rows
from .implicit import standardised_scores
from .spatial import Coordinates, Kind, by_column, shortest
from .standardisation import MOST_STEPS, Iteration, standardise


@entry_point("x weights")
def rank_scores(
    x: Any,
    *,
    kind: Kind = "rank",
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Affine-invariant spatial ranks or signs: bounded scores to test in place of the data.

    ``n - 1`` times Pillai's trace of the ranks is the multivariate Kruskal-Wallis statistic. The
    scores are oriented by their last rows, as W is, and so are the same for ``x @ B + a`` as for
    `x`, whatever the nonsingular B.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    kind : {"rank", "sign"}
        A row's sign is its direction from the centre: of length 1, or 0 for a row at the centre.
        Its rank is the mean of its n directions from the rows. Ranks take time of order n².
    weights : array, shape (..., n), optional
        Frequencies, not negative. A row of weight 0 is absent, whatever it holds.
    rtol : float, optional
        The relative singular value under which a direction is dropped; by default ``eps ** 0.75``.
    nan_policy : {"raise", "propagate", "omit"}
        For NaN and infinity: raise, give that data set NaN, or fit without those rows.

    Returns
    -------
    array, shape (..., n, min(p, n - 1))
        The first `rank` columns have mean 0 and a spherical covariance; the rest are 0. But if
        the centre of the signs is a row, their mean can be as long as that row's share of the
        weight, and it is their second moments about 0 that are spherical.

    Warns
    -----
    RuntimeWarning
        If the iteration does not converge, as when most rows lie in one hyperplane. That data
        set's scores are NaN.
    SaturatedWarning
        At rank n - 1, where every data set has the same scores.

    Notes
    -----
    Let ``U(v) = v / |v|``, and ``U(0) = 0``. The sign of row i is ``U((x[i] - m) @ T)``, and its
    rank is the mean over j of ``U((x[i] - x[j]) @ T)``. T and m are found by iteration, so that
    the scores have mean 0 and a covariance that is a multiple of the identity. For one variable
    with midranks r, the ranks are ``(2 * r - n - 1) / n``, up to sign.

    The rank is decided with gross outliers drawn in, so that they cannot hide a dimension.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*.

    H. Oja (2010), *Multivariate Nonparametric Methods with R*.

    Examples
    --------
    >>> xc.rank_scores([[1.0], [2.0], [2.0], [1000.0]]).round(2) + 0
    array([[-0.75],
           [ 0.  ],
           [ 0.  ],
           [ 0.75]])
    >>> x = np.random.default_rng(0).standard_cauchy((40, 2))
    >>> np.allclose(xc.rank_scores(x), xc.rank_scores(x @ [[2, 1], [0, -5]] + 3))
    True
    """
    if kind not in ("rank", "sign"):
        raise ValueError(f'`kind` must be "rank" or "sign"; got {kind!r}.')
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, fitted=False)
    check_rows_fit(data)
    be = data.be
    # The first whitening only sets the rank and the start, so it needs no derivative.
    x, weights = be.stop_gradient((data.x, data.weights))
    cost = x.shape[1] * x.shape[2] // 2
    x = be.map_blocks(partial(pull_in_far_rows, be), (x, weights), cost=cost)
    qr = factor(be, x, weights, tolerance=data.tolerance)
    del x
    data.validate_rank(qr.rank)
    arrays = data.x, data.weights, qr
    scores, converged = be.map_blocks(partial(_scores, be, kind=kind), arrays, cost=cost)
    _warn_unless_converged(data, converged, kind)
    scores = scores if scores.shape[1] > 1 else scores[:, :, :0]
    return data.finish(scores, per="row", invalid=~converged)


def _scores(be: Backend, x: Array, weights: Array | None, qr: Factorization, *, kind: Kind) -> Tree:
    """The scores, and flags for the data sets whose iteration converged."""
    rows, shares, start = _prepare(be, x, weights, qr)
    rows = by_column(be, rows) if kind == "sign" else rows
    found = standardise(be, *be.stop_gradient((rows, shares, start)), kind=kind)
    return _oriented_scores(be, rows, shares, found, qr.rank, kind=kind), found.converged


@jit
def _prepare(
    be: Backend, x: Array, weights: Array | None, qr: Factorization
) -> tuple[Array, Array, Coordinates]:
    """Finite rows, their shares of the weight, and the coordinates in which `qr` whitens them."""
    xp, varies = be.xp, (qr.rank > 0)[:, None, None]
    weights = xp.ones_like(x[:, :, :1]) if weights is None else xp.where(varies, weights, 1.0)
    shares = weights / xp.sum(weights, axis=1, keepdims=True)
    rows = xp.where(varies, x if qr.scale is None else x * qr.scale, 0.0)
    transform = xp.where(varies, qr.transform * xp.sqrt(qr.count), 0.0)
    z = xp.where(varies, centred(be, x, qr) @ transform, 0.0)
    anchor = shortest(be, z, shares)
    return rows, shares, Coordinates(transform, anchor, -be.take_rows(z, anchor))


def _warn_unless_converged(data: DataSets, converged: Array, kind: Kind) -> None:
    be = data.be
    failed = ~converged if data.invalid is None else ~converged & ~data.invalid
    if be.any(failed):
        places = be.to_numpy(data.unflatten(failed))
        first = tuple(int(axis[0]) for axis in places.nonzero()) if data.batch else ()
        more = f" and {places.sum() - 1} more" if places.sum() > 1 else ""
        warn(
            f"The iteration for spatial {kind}s did not converge{in_data_set(first)}{more}, so "
            f"the scores are NaN. It stops after {MOST_STEPS[kind]} steps, or when its transform "
            "becomes singular. There is no solution if too many rows lie in one hyperplane: leave "
            "out columns that are mostly one value, or use more rows for each variable.",
            RuntimeWarning,
        )


@jit
def _oriented_scores(
    be: Backend, x: Array, shares: Array, found: Iteration, rank: Array, *, kind: Kind
) -> Array:
    """The scores, rotated so that their last rows are triangular, skipping ties as W does."""
    xp, converged, at = be.xp, found.converged[:, None, None], found.coordinates
    transform, offset = (xp.where(converged, part, 0.0) for part in (at.transform, at.offset))
    scores = standardised_scores(
        be, x, shares, Coordinates(transform, at.anchor, offset), kind=kind
    )
    scores = xp.where(shares > 0, scores, 0.0)

    last_first = xp.flip(scores, axis=1)
    # The scores are spherical, so some row exceeds this cap in each direction, and is a pivot.
    trace = xp.sum(be.stop_gradient(shares * scores * scores), axis=(1, 2))
    cap = xp.sqrt(trace / scores.shape[2]) / 4
    noise = xp.broadcast_to(4 * found.accuracy[:, None], scores.shape[:2])
    rank = xp.where(found.converged, rank, 0)
    echelon = select_pivots(be, be.stop_gradient(last_first), noise, cap, rank)
    pivots = be.take_rows(last_first, echelon.pivots)
    rotation, _ = be.custom_jvp(_given, echelon_jvp, pivots, echelon.rotation, echelon.inverse)
    return scores @ rotation


def _given(be: Backend, pivots: Array, rotation: Array, inverse: Array) -> Tree:
    return rotation, inverse
