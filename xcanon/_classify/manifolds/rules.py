"""Bayes scores, tests of fit and simulated error rates for a checked call on manifolds."""

import math
import numbers
from typing import Any, NamedTuple

from ..._backend import Array, Record, backend_of
from ..._inputs.arrays import Received, as_float
from ..._inputs.checks import broadcast_batches, check_memory, either, read_rng, require
from ..._inputs.new_rows import mark, move
from ..by_class import read_not_negative, read_priors
from . import decisions, nearest
from .call import Call
from .decisions import FitTest

_SIMULATED = 2**23
"""Array elements that a block of simulated rows may fill."""


class Decision(Record):
    """The outcome of testing each manifold's fit. Made by `ManifoldClassifier.decide`.

    Attributes
    ----------
    label : array of int, shape (..., n)
        Among the manifolds of lowest dimension that pass, the nearest, and the first on ties.
        It is -1 if none passes, and -2 for invalid input.
    ambiguous : array of bool, shape (..., n)
        Whether another manifold of that dimension passes too.
    pvalues : array, shape (..., n, c)
        For each manifold, the chance of a larger distance if the mean lies in it.
    """

    label: Array
    ambiguous: Array
    pvalues: Array


class Confusion(Record):
    """Simulated chances of each decision. Made by `ManifoldClassifier.confusion`.

    Attributes
    ----------
    probabilities : array, shape (..., c, c), or (..., c, c + 1) with `alpha`
        Row j is for true mean j, and column i for decision i. The extra column is for "none".
    standard_errors : array, of the same shape
        The binomial ``sqrt(q * (1 - q) / n_samples)`` of each probability q.
    """

    probabilities: Array
    standard_errors: Array


class Noise(NamedTuple):
    """What the rules need beside the distances. The axis for manifolds may have length 1."""

    root: Array  # (..., c, p, p); ``root.mT @ root`` is the covariance
    log_det: Array  # (..., c)
    repeats: Array  # (..., c), flags for the manifolds that equal an earlier one in law


def log_scores(
    call: Call,
    dims: Array,
    noise: Noise,
    spread: Received,
    priors: Received | None,
    *,
    about_origin: bool,
) -> Array:
    """The prior is centred on each offset, or on the point nearest the origin if `about_origin`."""
    be, xp, manifolds = call.be, call.be.xp, call.manifolds
    (c, p), dtype = manifolds.axes.shape[-3:-1], manifolds.axes.dtype
    if spread.shape[-1:] not in ((), (1,), (c,)):
        raise ValueError(
            f"`spread` must be one number, or have shape (..., {c}) with one for each manifold; "
            f"got {spread.shape}."
        )
    batch = broadcast_batches(
        x=call.batch, spread=spread.shape[:-1], priors=priors.shape[:-1] if priors else ()
    )
    shape = (*batch, *call.shape[len(call.batch) :])
    check_memory(be, manifolds.axes, (*shape, c), "A result", "Pass fewer rows at a time.")
    spreads, bad_spread = read_not_negative(be, spread, "spread", dtype)
    chances, bad_priors = be.full((c,), 1.0, dtype), None
    if priors is not None:
        chances, bad_priors = read_priors(be, priors, dtype)

    off = nearest.squared_distances(be, call.x, manifolds)
    if about_origin:
        manifolds = manifolds._replace(offsets=(xp.zeros_like(manifolds.offsets[0]),))
    along = decisions.squares_along(be, call.x, manifolds)
    by_class = (*move(be, (dims, noise.log_det), dtype), spreads, chances)
    scores = decisions.log_scores(
        be, call.unflat(off), call.unflat(along), *map(call.for_rows, by_class), p=p
    )
    bad = call.bad
    if (invalid := either(bad_spread, bad_priors)) is not None:
        bad = either(bad, call.for_rows(invalid[..., None])[..., 0])
    return mark(be, scores, None if bad is None else xp.broadcast_to(bad, shape))


def _fit_test(call: Call, dims: Array, noise: Noise, alpha: Received) -> tuple[Call, FitTest]:
    """The tests at level `alpha`. Under a trace, a bad level makes every row of the call bad."""
    be, xp, axes = call.be, call.be.xp, call.manifolds.axes
    if alpha.shape:
        raise ValueError(f"`alpha` must be one number; got shape {alpha.shape}.")
    # A plain number stays on the host, where float64 holds levels that float32 could not.
    source, p = backend_of(alpha.parts[0]), axes.shape[-2]
    level = as_float(source, alpha, source.float_type(64))
    bad = require(
        source,
        ~((level > 0) & (level < 1)),
        lambda _: (
            "`alpha` is the chance of rejecting a true manifold, and must lie between 0 and 1; "
            f"got {float(source.to_numpy(level)):g}."
        ),
    )
    df = source.xp.astype(p - source.arange(p), level.dtype)
    table = be.asarray(2 * source.special("gammainccinv", df / 2, level), axes.dtype)
    table = xp.concat([table, be.full((1,), math.inf, axes.dtype)])
    dims, repeats = (array[..., None, :] for array in call.fitted((dims, noise.repeats)))
    limits = xp.take(table, xp.reshape(xp.where(dims < 0, 0, dims), (math.prod(dims.shape),)))
    if bad is not None:
        call = call._replace(bad=xp.broadcast_to(either(call.bad, bad), call.shape))
    return call, FitTest(dims, xp.reshape(limits, dims.shape), repeats)


def decide(call: Call, dims: Array, noise: Noise, alpha: Received) -> Decision:
    be, p = call.be, call.manifolds.axes.shape[-2]
    call, test = _fit_test(call, dims, noise, alpha)
    squares = nearest.squared_distances(be, call.x, call.manifolds)
    label, ambiguous = decisions.choose(be, *be.stop_gradient((squares, test)))
    return Decision(
        call.finish(label, -2),
        call.finish(ambiguous, False),
        call.finish(decisions.pvalues(be, squares, test.dims, p)),
    )


def confusion(
    call: Call,
    dims: Array,
    noise: Noise,
    alpha: Received | None,
    n_samples: Any,
    rng: Any,
    rule: str,
) -> Confusion:
    """The rows of `call` are the true means."""
    if isinstance(n_samples, bool) or not isinstance(n_samples, numbers.Integral):
        raise TypeError(f"`n_samples` must be a plain integer; got {n_samples!r}.")
    if (n := int(n_samples)) < 1:
        raise ValueError(f"`n_samples` must be at least 1; got {n}.")
    be, xp, axes, test = call.be, call.be.xp, call.manifolds.axes, None
    (c, p, r), b = axes.shape[-3:], math.prod(call.batch)
    if alpha is not None:
        call, test = _fit_test(call, dims, noise, alpha)
    draws = read_rng(be, rng, call.x, call.manifolds, call.bad)
    means = tuple(xp.reshape(part, (b, c, p)) for part in call.x)
    sources = (means, call.fitted(noise.root), call.manifolds, test)
    means, *model = be.stop_gradient(sources)

    cost = max(c * p, b * (p + c * (r + 1)))
    blocks = min(-(-n * cost // max(_SIMULATED, be.block_size)), n)
    counts: Array = 0
    for block in range(blocks):
        normal = draws.normal(((n + block) // blocks, c, p), axes.dtype)
        counts = counts + decisions.count_decisions(
            be, means, normal, *model, likelihood=rule == "likelihood"
        )
    counts = xp.reshape(counts, (*call.shape, c + 1))
    bad = call.bad
    if test is None:  # `predict` finds no manifold only where the distances overflow
        counts, bad = counts[..., :c], either(bad, counts[..., c] > 0)
    chances = mark(be, xp.astype(counts, axes.dtype) / n, bad)
    fields = (chances, xp.sqrt(chances * (1 - chances) / n))
    return Confusion(*be.without_derivative(fields, sources, "simulated chances"))
