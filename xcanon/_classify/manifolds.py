"""Ellison's rule: decide in which of several linear manifolds a normal mean lies."""

import math
from typing import Any, Literal, NamedTuple, Self

from .._backend import HOST, Array, Backend, Record, backend_of, common_backend, tree_map
from .._core import nearest
from .._core.covariance import Root
from .._core.manifolds import Manifolds, prepare, solve_constraints
from .._core.parts import Parts, split, total
from .._core.tolerances import Tolerance
from .._inputs.arrays import Received, receive, working_type
from .._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_choice,
    check_memory,
    either,
    flatten_batch,
    in_data_set,
    require,
)
from .._inputs.rows import mark, move, read_rows
from .arguments import Arguments, receive_ragged


class _Call(NamedTuple):
    """Rows and manifolds in the library and dtype of the rows, flattened for the core."""

    be: Backend
    x: Parts
    manifolds: Manifolds
    shape: Index  # of a result with one value for each row
    bad: Array  # of that shape: rows that are not finite, or whose manifolds are invalid

    def flat(self, array: Array) -> Array:
        """One value for each row, laid out like `x`."""
        xp = self.be.xp
        return xp.reshape(xp.broadcast_to(array, self.shape), self.x[0].shape[:-1])

    def finish(self, result: Array, value: float = math.nan) -> Array:
        tail = result.shape[self.x[0].ndim - 1 :]
        return mark(self.be, self.be.xp.reshape(result, (*self.shape, *tail)), self.bad, value)


class ManifoldClassifier(Record):
    """Classify observations by their distance to linear manifolds (Ellison, 1965).

    Manifold j is ``offsets[j] + span(bases[j], nuisance)``. With a covariance, results do not
    change when the data and these arguments change coordinates together.

    Each method takes `x` of shape ``(..., n, p)``, or one observation ``(p,)``, whose results
    then have no axis for rows. The unit of `nan_policy` is the row. Leading axes of all arguments
    broadcast. Under a JAX trace, arguments that would be an error give NaN, or index -1.

    Parameters
    ----------
    bases : array, shape (..., c, p, r), or list of c arrays of shape (p, r_j)
        Columns that span each manifold. They may be zero or dependent, and r may be 0.
    offsets : array, shape (..., c, p), optional
        A point on each manifold; by default the origin.
    covariance : array, shape (..., p, p), optional
        Symmetric positive definite. With no covariance, distances are Euclidean.
    class_covariances : array, shape (..., c, p, p), optional
        One for each manifold, in place of `covariance`.
    nuisance : array, shape (..., p, q), optional
        Directions added to every span.
    rtol : float, optional
        Decides which columns are dependent, as in `canonical_form`.

    Examples
    --------
    >>> axes = xc.ManifoldClassifier([[[1.0], [0.0]], [[0.0], [1.0]]])
    >>> axes.squared_distances([[3.0, 1.0], [-1.0, 2.0]])
    array([[1., 9.],
           [4., 1.]])
    >>> axes.predict([[3.0, 1.0], [-1.0, 2.0]])
    array([0, 1])
    """

    _manifolds: Manifolds
    _dims: Array  # (..., c); -1 where the arguments were invalid
    _nested: Array  # (...); see `first_nested`

    def __init__(
        self,
        bases: Any,
        *,
        offsets: Any = None,
        covariance: Any = None,
        class_covariances: Any = None,
        nuisance: Any = None,
        rtol: float | None = None,
    ) -> None:
        given = _gather(
            {"bases": receive_ragged(bases, "bases", 2)},
            offsets=offsets,
            covariance=covariance,
            class_covariances=class_covariances,
            nuisance=nuisance,
        )
        be, tolerance = given.be, given.tolerance(rtol, "bases", "nuisance")
        with be.context():
            bases = given.stacked("bases", ("p", "r"), ragged=1)
            c, p = bases.shape[-3:-1]
            points = (be.full((c, p), 0.0, given.dtype),)
            if offsets is not None:
                points = given.shaped("offsets", c, p)
            metric, ignored = _common_arguments(given, c, p)
            bases, points = given.broadcast(bases, "bases"), given.broadcast(points, "offsets")
            self._prepare(given, bases, points, ignored, metric, tolerance)

    @classmethod
    def from_constraints(
        cls,
        constraints: Any,
        values: Any = None,
        *,
        covariance: Any = None,
        class_covariances: Any = None,
        nuisance: Any = None,
        rtol: float | None = None,
    ) -> Self:
        """Make manifold j the solutions of ``constraints[j] @ mean = values[j]``.

        Parameters
        ----------
        constraints : array, shape (..., c, m, p), or list of c arrays of shape (m_j, p)
            Rows may be zero or dependent, provided that they do not contradict each other.
        values : array, shape (..., c, m), or list of c arrays of shape (m_j,), optional
            By default 0.
        covariance, class_covariances, nuisance, rtol
            As for the class.

        Examples
        --------
        >>> lines = xc.ManifoldClassifier.from_constraints([[[1, 1]], [[1, -1]]], [[2], [0]])
        >>> lines.squared_distances([3.0, -1.0]).round(12)
        array([0., 8.])
        """
        ragged = {"constraints": receive_ragged(constraints, "constraints", 2)}
        if values is not None:
            ragged["values"] = receive_ragged(values, "values", 1)
        given = _gather(
            ragged, covariance=covariance, class_covariances=class_covariances, nuisance=nuisance
        )
        be, tolerance = given.be, given.tolerance(rtol, "constraints", "nuisance")
        with be.context():
            constraints = given.stacked("constraints", ("m", "p"), ragged=0)
            c, m, p = constraints.shape[-3:]
            targets = be.full((c, m), 0.0, given.dtype)
            if values is not None:
                targets = given.stacked("values", ("m",), ragged=0)
                rows, counts = (
                    given.sizes("constraints", -2, c),
                    given.sizes("values", -1, targets.shape[-2]),
                )
                if rows != counts:
                    raise ValueError(
                        f"`values` must hold one number for each row of `constraints`: the "
                        f"manifolds have {rows} rows, and {counts} values."
                    )
            metric, ignored = _common_arguments(given, c, p)
            bases, points, solvable = solve_constraints(
                be,
                given.broadcast(constraints, "constraints"),
                given.broadcast(targets, "values"),
                metric[1],
                tolerance,
            )
            empty = require(
                be,
                ~solvable,
                lambda at: (
                    f"The `constraints` of manifold {at[-1]}{in_data_set(at[:-1])} "
                    "contradict each other: no mean gives those `values`. Check the dependent rows."
                ),
            )
            if empty is not None:
                given.invalid.append(be.xp.any(empty, axis=-1))
            classifier = cls.__new__(cls)
            classifier._prepare(given, bases, (points,), ignored, metric, tolerance)
        return classifier

    def _prepare(
        self,
        given: Arguments,
        bases: Array,
        offsets: Parts,
        nuisance: Array,
        metric: tuple[Root | None, Array | None],
        tolerance: Tolerance,
    ) -> None:
        be, own = given.be, "class_covariances" in given.given
        offsets = tuple(part * 1 for part in offsets)  # not a view of the caller's array
        manifolds, dims, nested = prepare(
            be, bases, offsets, nuisance, *metric, own_covariances=own, tolerance=tolerance
        )
        if (invalid := either(*given.invalid)) is not None:
            dims = be.xp.where(invalid[..., None], -1, dims)
        self._fill(_manifolds=manifolds, _dims=dims, _nested=nested)

    def __repr__(self) -> str:
        axes = self._manifolds.axes
        if not hasattr(axes, "shape"):  # JAX prints trees of placeholders
            return "ManifoldClassifier(...)"
        be, (*batch, c, p, _) = backend_of(axes), axes.shape
        if batch or be.is_lazy(self._dims):
            return f"ManifoldClassifier(c={c}, p={p}, batch={tuple(batch)})"
        return f"ManifoldClassifier(c={c}, p={p}, dims={be.to_numpy(self._dims).tolist()})"

    @property
    def dims(self) -> Array:
        """The dimension of each manifold, nuisance included, ``(..., c)``."""
        return self._dims + 0

    def squared_distances(self, x: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Squared Mahalanobis distances to the manifolds, ``(..., n, c)``.

        They stay accurate far along a manifold, where the expanded square would cancel.
        """
        call = self._call(x, nan_policy)
        shape = (*call.shape, self._dims.shape[-1])
        check_memory(call.be, call.x[0], shape, "The distances", "Use `predict`, or fewer rows.")
        with call.be.context():
            return call.finish(nearest.squared_distances(call.be, call.x, call.manifolds))

    def predict(
        self,
        x: Any,
        rule: Literal["likelihood", "distance"] = "likelihood",
        *,
        nan_policy: NanPolicy = "raise",
    ) -> Array:
        """The index of the best manifold, ``(..., n)``: the first on ties, -1 for a bad row.

        "likelihood" takes the least squared distance plus the log determinant of the class's
        covariance, which "distance" leaves out. With one covariance both are Ellison's rule.

        Raises
        ------
        ValueError
            If, with one covariance, a manifold lies inside another and so could never win.
        """
        check_choice(rule, "rule", ("likelihood", "distance"))
        call = self._call(x, nan_policy, choosing=True)
        with call.be.context():
            labels = nearest.nearest(
                call.be, call.x, call.manifolds, likelihood=rule == "likelihood"
            )
            return call.finish(labels, -1)

    def nearest_points(
        self, x: Any, labels: Any = None, *, nan_policy: NanPolicy = "raise"
    ) -> Array:
        """The estimated means ``(..., n, p)``: each row's nearest point on its manifold.

        `labels` ``(..., n)`` names the manifolds, and is by default ``predict(x)``. A label of
        -1 gives NaN.
        """
        given = None if labels is None else receive(labels, "labels")
        call = self._call(x, nan_policy, choosing=given is None, labels=given)
        be, xp, c = call.be, call.be.xp, self._dims.shape[-1]
        with be.context():
            if given is None:
                labels = nearest.nearest(be, call.x, call.manifolds, likelihood=True)
            else:
                labels = call.flat(_checked_labels(be, given, c))
            unknown = (labels < 0) | (labels >= c)
            points = nearest.nearest_points(
                be, call.x, xp.where(unknown, 0, labels), call.manifolds
            )
            return call.finish(mark(be, points, unknown))

    def _refuse_nested(self) -> Array | None:
        be, c = backend_of(self._nested), self._dims.shape[-1]

        def message(at: Index) -> str:
            inner, outer = divmod(int(be.to_numpy(self._nested)[at]), c)
            return (
                f"Manifold {inner} lies inside manifold {outer}{in_data_set(at)}, so least "
                "distance could never choose it. Nested hypotheses need a test of fit: "
                "use `decide`."
            )

        if be.is_lazy(self._nested):
            return self._nested >= 0
        return require(HOST, be.to_numpy(self._nested) >= 0, message)

    def _call(
        self,
        x: Any,
        nan_policy: NanPolicy,
        *,
        choosing: bool = False,
        labels: Received | None = None,
    ) -> _Call:
        given, own = receive(x, "x"), self._manifolds
        *fitted, _, p, _ = own.axes.shape
        be = common_backend(x=given.parts, classifier=own.axes, labels=labels and labels.parts)
        xp, dtype, single = be.xp, working_type(be, given), len(given.shape) == 1
        if single:
            given = given._replace(parts=tuple(part[None, :] for part in given.parts))
        nested = self._refuse_nested() if choosing else None
        with be.context():
            parts, bad = read_rows(be, given, "x", dtype, p, nan_policy)
            batch = broadcast_batches(x=given.shape[:-2], classifier=tuple(fitted))
            shape = batch if single else (*batch, given.shape[-2])
            if labels is not None:
                if not single and labels.shape[-1:] not in ((), (1,), shape[-1:]):
                    raise ValueError(
                        f"`labels` must have shape (..., {shape[-1]}), one for each row of `x`; "
                        f"got {labels.shape}."
                    )
                shape = broadcast_batches(x=shape, labels=labels.shape)
                batch = shape if single else shape[:-1]
            manifolds = move(be, own, dtype)._replace(offsets=split(be, own.offsets, dtype))
            if own.screen is not None:
                screen = manifolds.screen._replace(centre=split(be, own.screen.centre, dtype))
                manifolds = manifolds._replace(screen=screen)
            parts = tuple(flatten_batch(be, part, batch, 2) for part in parts)
            if fitted:
                manifolds = tree_map(
                    lambda a: flatten_batch(be, a, batch, a.ndim - len(fitted)), manifolds
                )
            else:
                parts = tuple(xp.reshape(part, (math.prod(shape), p)) for part in parts)
            invalid = either(be.asarray(self._dims)[..., 0] < 0, nested)
            assert invalid is not None
            bad = xp.broadcast_to(either(bad, invalid[..., None]), (*batch, given.shape[-2]))
        return _Call(be, parts, manifolds, shape, xp.reshape(bad, shape))


def _gather(ragged: dict[str, Any], **others: Any) -> Arguments:
    given = {name: receive(value, name) for name, value in others.items() if value is not None}
    return Arguments(**ragged, **given)


def _common_arguments(given: Arguments, c: int, p: int) -> tuple[Any, Array]:
    """The metric and the nuisance. Read last, since they are broadcast with all the others."""
    if p == 0:
        raise ValueError("The manifolds must lie in a space of at least one variable; got p = 0.")
    nuisance = given.be.full((p, 0), 0.0, given.dtype)
    if "nuisance" in given.given:
        nuisance = total(given.shaped("nuisance", p, "q"))
    metric = given.metric(c, p)
    name = "covariance" if "covariance" in given.given else "class_covariances"
    return given.broadcast(metric, name), given.broadcast(nuisance, "nuisance")


def _checked_labels(be: Backend, given: Received, c: int) -> Array:
    labels = given.parts[0]
    source = backend_of(labels)
    if not source.xp.isdtype(labels.dtype, "integral"):
        raise TypeError(f"`labels` must be integers, as `predict` gives; got dtype {labels.dtype}.")
    labels = source.xp.astype(labels, source.arange(0).dtype)
    require(
        source,
        (labels < -1) | (labels >= c),
        lambda at: (
            f"`labels` holds {int(source.to_numpy(labels)[at])}, and there are {c} "
            f"manifolds. Use 0 to {c - 1}, or -1 for none."
        ),
    )
    return be.asarray(labels)
