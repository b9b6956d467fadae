"""Recognising landmark shapes under unknown affine maps."""

import math
from typing import Any, Literal

from .._backend import Array, Record
from .._inputs.checks import NanPolicy, broadcast_batches, check_choice, check_memory
from .._inputs.datasets import SaturatedWarning, warn
from .._inputs.dispatch import entry_point
from .._inputs.paired import broadcast_sets, receive_two
from .._inputs.read_data import read_data
from .._inputs.sizes import read_count
from .matching import Rule, Shapes, best_matches


class Matches(Record):
    """The best templates for each query, best first. Made by `match`.

    Attributes
    ----------
    indices : array of integers, shape (..., q, top)
        Positions among the templates, or -1 where the score is NaN.
    scores : array, shape (..., q, top)
        Never negative, and 0 up to rounding for an affine image of the template.
    """

    indices: Array
    scores: Array


@entry_point("queries templates weights", every_pair=True)
def match(
    queries: Any,
    templates: Any,
    *,
    top: int = 1,
    metric: Literal["residual", "projection"] = "residual",
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Matches:
    """Find the templates that each query is most nearly an affine image of.

    Landmark i of a query corresponds to landmark i of every template. All pairs are compared by
    matrix products, a block of queries at a time, so no array holds them all.

    Parameters
    ----------
    queries : array, shape (..., q, n, p), or (n, p) for one query
    templates : array, shape (..., t, n, r)
        Usually ``r = p``, but flat views can be matched to solid templates.
    top : int
        How many templates to return for each query.
    metric : {"residual", "projection"}
        The `residual` of ``affine_map(template, query)``, which suits noise in the query's own
        coordinates; or ``|P_query - P_template|² / 2``, which is affine invariant in both.
    weights : array, shape (..., q, n), optional
        Frequencies of each query's landmarks. One of weight 0 is hidden, whatever it holds.
    rtol : float, optional
        As for `canonical_form`.
    nan_policy : {"raise", "propagate", "omit"}
        With "propagate" a bad query gets NaN and -1, and a bad template matches nothing. With
        "omit" each pair is compared on the landmarks that both have.

    Returns
    -------
    Matches
        With `indices` and `scores`, each ``(..., q, top)``, best first.

    Warns
    -----
    SaturatedWarning
        If a match rests on so few landmarks that its template would fit any query.

    Notes
    -----
    For a centred query Y and the `projection` P of a template, the residual is
    ``|Y - P @ Y|² / |Y|²``, in the Frobenius norm. No affine map of the template changes it, nor
    does a rotation, shift or uniform scaling of the query.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, Theorem
    2.1.

    Examples
    --------
    >>> square, kite = [[0, 0], [1, 0], [1, 1], [0, 1]], [[0, 0], [1, 0], [3, 3], [0, 1]]
    >>> found = xc.match([[[5, 1], [7, 1], [8, 4], [6, 4]]], [kite, square], top=2)
    >>> found.indices, found.scores.round(3)
    (array([[1, 0]]), array([[0.   , 0.117]]))
    """
    check_choice(metric, "metric", ("residual", "projection"))
    top = read_count(top, "top")
    be, dtype, first, second = receive_two(weights, queries=queries, templates=templates)
    if len(second.shape) < 3:
        raise ValueError(
            f"`templates` must have shape (t, n, p); got {second.shape}. "
            "Use `templates[None]` for one template."
        )
    *outer, t = second.shape[:-2]
    if top > t:
        raise ValueError(f"`top` is {top}, but there are {t} templates. Ask for at most {t}.")
    options: dict[str, Any] = {"rtol": rtol, "nan_policy": nan_policy, "on": (be, dtype)}
    own = read_data(first, fitted=False, weights=weights, name="queries", **options)
    theirs = read_data(second, fitted=False, weights=None, name="templates", **options)
    xp, searches = be.xp, broadcast_batches(queries=own.batch[:-1], templates=tuple(outer))
    shape = (*searches, *own.batch[-1:], top)
    check_memory(be, own.x, (2, *shape), "The indices and scores", "Ask for a smaller `top`.")
    if math.prod(shape) == 0:
        return Matches(be.full(shape, 0), be.full(shape, 0.0, dtype))
    if outer:
        own = broadcast_sets(own, (*searches, *(own.batch[-1:] or (1,))))
        theirs = broadcast_sets(theirs, (*searches, t))
    indices, scores, saturated = best_matches(
        be,
        Shapes(own.x, own.weights),
        Shapes(theirs.x, theirs.weights),
        theirs.invalid,
        searches=math.prod(theirs.batch[:-1]),
        top=top,
        rule=Rule(metric == "projection", own.tolerance, theirs.tolerance),
    )
    unmatched = scores == math.inf
    unmatched = unmatched if own.invalid is None else unmatched | own.invalid[:, None]
    if not be.is_traced(scores) and be.any(saturated & ~unmatched):
        warn(
            "A template has rank n - 1 on the landmarks that it shares with a query, so it "
            "would fit any query: the match says nothing. Use at least p + 2 landmarks.",
            SaturatedWarning,
        )
    indices, scores = xp.where(unmatched, -1, indices), xp.where(unmatched, math.nan, scores)
    return Matches(xp.reshape(indices, shape), xp.reshape(scores, shape))
