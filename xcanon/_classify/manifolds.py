"""Ellison's rule: decide in which of several linear manifolds a normal mean lies."""

from typing import Any, Literal, Self

from .._backend import HOST, Array, Record, backend_of, static
from .._core import nearest
from .._core.covariance import Root
from .._core.manifolds import Manifolds, prepare, solve_constraints
from .._core.parts import Parts, total
from .._core.tolerances import Tolerance
from .._inputs.arrays import Received, receive
from .._inputs.checks import Index, NanPolicy, check_choice, either, in_data_set, require
from .._inputs.rows import mark
from .._inputs.tables import Columns
from .arguments import Arguments, receive_ragged, receive_tables
from .manifold_call import Call, read_call, read_labels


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

    Attributes
    ----------
    columns : tuple or None
        The names of the variables, if offsets, covariances or constraints came as tables. Later
        tables are matched to them.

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
    columns: Columns | None = static()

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
            blur = given.rounding("offsets", points)
            self._prepare(given, bases, points, blur, ignored, metric, tolerance)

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
            bases, points, blur, solvable = solve_constraints(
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
            classifier._prepare(given, bases, (points,), blur, ignored, metric, tolerance)
        return classifier

    def _prepare(
        self,
        given: Arguments,
        bases: Array,
        offsets: Parts,
        blur: Array,
        nuisance: Array,
        metric: tuple[Root | None, Array | None],
        tolerance: Tolerance,
    ) -> None:
        be, own = given.be, "class_covariances" in given.given
        offsets = tuple(part * 1 for part in offsets)  # not a view of the caller's array
        manifolds, dims, nested = prepare(
            be, bases, offsets, blur, nuisance, *metric, own_covariances=own, tolerance=tolerance
        )
        if (invalid := either(*given.invalid)) is not None:
            dims = be.xp.where(invalid[..., None], -1, dims)
        columns = given.columns("offsets", "constraints", "covariance", "class_covariances")
        self._fill(_manifolds=manifolds, _dims=dims, _nested=nested, columns=columns)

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
        call = self._call(x, nan_policy, width=self._dims.shape[-1])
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

        `labels` ``(..., n)`` names the manifolds, and is by default ``predict(x)``. A label
        that names none, such as -1, gives NaN.
        """
        given = None if labels is None else receive(labels, "labels")
        c, p = self._manifolds.axes.shape[-3:-1]
        call = self._call(x, nan_policy, choosing=given is None, width=p, labels=given)
        be, xp = call.be, call.be.xp
        with be.context():
            if given is None:
                labels = nearest.nearest(be, call.x, call.manifolds, likelihood=True)
            else:
                labels = call.flat(read_labels(be, given, c))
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
        width: int = 1,
        labels: Received | None = None,
    ) -> Call:
        rows = receive(x, "x", self.columns)
        with backend_of(self._dims).context():
            invalid = self._dims[..., 0] < 0, self._refuse_nested() if choosing else None
        return read_call(rows, self._manifolds, invalid, nan_policy, width=width, labels=labels)


def _gather(ragged: dict[str, Any], **others: Any) -> Arguments:
    given = {
        name: receive_tables(value, name) for name, value in others.items() if value is not None
    }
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
