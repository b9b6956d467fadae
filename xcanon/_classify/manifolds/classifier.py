"""Ellison's rule: decide in which of several linear manifolds a normal mean lies."""

from typing import Any, Literal, Self, get_args

from ..._backend import HOST, Array, Record, backend_of, static
from ..._core.covariance import Root
from ..._core.parts import Parts, total
from ..._core.tolerances import Tolerance
from ..._inputs.arrays import receive, receive_optional
from ..._inputs.checks import Index, NanPolicy, check_choice, either, in_data_set, require
from ..._inputs.covariance import receive_covariance
from ..._inputs.dispatch import takes_dask_rows
from ..._inputs.new_rows import mark
from ..._inputs.pairing import same_rows
from ..._inputs.tables import Columns, rows_by_name
from ..arguments import Arguments, receive_ragged, shared_columns
from ..by_class import receive_by_class
from . import nearest, rules
from .call import Call, read_call, read_labels
from .prepared import Manifolds, prepare, solve_constraints
from .rules import Confusion, Decision, Noise

Rule = Literal["likelihood", "distance"]


@takes_dask_rows(
    "squared_distances predict nearest_points log_scores decide",
    batch=lambda self: self.dims.shape[:-1],
)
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
        Symmetric positive definite. With no covariance, distances are Euclidean, and
        `log_scores`, `decide` and `confusion`, which need the true scale, refuse.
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
    _nested: Array  # (...); see `nesting`
    _noise: Noise | None
    _constrained: bool = static()  # if so, the offsets are any solutions, not the user's choice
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
        noise = {"covariance": covariance, "class_covariances": class_covariances}
        columns = shared_columns(offsets=offsets, **noise)
        given = _gather(
            columns,
            noise,
            bases=receive_ragged(rows_by_name(bases, columns), "bases", 2),
            offsets=receive_optional(offsets, "offsets", columns),
            nuisance=receive_optional(rows_by_name(nuisance, columns), "nuisance"),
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
            rounding_bound = given.rounding("offsets", points)
            self._prepare(given, bases, points, rounding_bound, ignored, metric, tolerance)

    @classmethod
    @same_rows("constraints values")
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
        noise = {"covariance": covariance, "class_covariances": class_covariances}
        columns = shared_columns(constraints=constraints, **noise)
        given = _gather(
            columns,
            noise,
            constraints=receive_ragged(constraints, "constraints", 2, columns),
            values=None if values is None else receive_ragged(values, "values", 1),
            nuisance=receive_optional(rows_by_name(nuisance, columns), "nuisance"),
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
            bases, points, rounding_bound, solvable = solve_constraints(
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
            classifier._prepare(given, bases, (points,), rounding_bound, ignored, metric, tolerance)
        return classifier

    def _prepare(
        self,
        given: Arguments,
        bases: Array,
        offsets: Parts,
        rounding_bound: Array,
        nuisance: Array,
        metric: tuple[Root | None, Array | None],
        tolerance: Tolerance,
    ) -> None:
        be, own = given.be, "class_covariances" in given.given
        offsets = tuple(part * 1 for part in offsets)  # not a view of the caller's array
        manifolds, dims, nested, repeats = prepare(
            be,
            bases,
            offsets,
            rounding_bound,
            nuisance,
            *metric,
            own_covariances=own,
            tolerance=tolerance,
        )
        self._fill(
            _manifolds=manifolds,
            _dims=dims,
            _nested=nested,
            _noise=metric[0] and Noise(metric[0].root, metric[0].log_det, repeats),
            _constrained="constraints" in given.given,
            columns=given.columns,
        )
        if (invalid := either(*given.invalid)) is not None:
            voided(self, invalid)

    def __repr__(self) -> str:
        axes = self._manifolds.axes
        if not hasattr(axes, "shape"):  # JAX prints trees of placeholders
            return "ManifoldClassifier(...)"
        be, (*batch, c, p, _) = backend_of(axes), axes.shape
        if batch or be.is_traced(self._dims):
            return f"ManifoldClassifier(c={c}, p={p}, batch={tuple(batch)})"
        return f"ManifoldClassifier(c={c}, p={p}, dims={be.to_numpy(self._dims).tolist()})"

    @property
    def dims(self) -> Array:
        """The dimension of each manifold, nuisance included, ``(..., c)``."""
        with backend_of(self._dims).context():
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
        rule: Rule = "likelihood",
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
        check_choice(rule, "rule", get_args(Rule))
        call = self._call(x, nan_policy, choosing=True)
        with call.be.context():
            labels = nearest.nearest(
                call.be, call.x, call.manifolds, likelihood=rule == "likelihood"
            )
            return call.finish(labels, -1)

    @same_rows("x labels")
    def nearest_points(
        self, x: Any, labels: Any = None, *, nan_policy: NanPolicy = "raise"
    ) -> Array:
        """The estimated means ``(..., n, p)``: each row's nearest point on its manifold.

        `labels` ``(..., n)`` names the manifolds, and is by default ``predict(x)``. A label
        that names none, such as -1, gives NaN.
        """
        if hasattr(labels, "cat"):  # categories are no measurements, but they may be labels
            labels = labels.to_numpy()
        given = receive_optional(labels, "labels")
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

    def log_scores(
        self, x: Any, *, spread: Any, priors: Any = None, nan_policy: NanPolicy = "raise"
    ) -> Array:
        """The log of Ellison's (4), ``(..., n, c)``: the joint density of the row and the class.

        The largest is the Bayes rule, and their softmax the posterior, for a mean that is normal
        about its manifold's offset. After `from_constraints`, which has no offsets, the prior is
        centred on the manifold's nearest point to the origin. Manifolds may be nested.

        Parameters
        ----------
        spread : float, or array of shape (..., c)
            λ >= 0: the variance of the mean along the manifold, over that of the noise.
        priors : array, shape (..., c), optional
            ξ >= 0: the chances of the classes, scaled here to sum to 1. By default equal.

        Examples
        --------
        >>> shift = xc.ManifoldClassifier([[[0.0]], [[1.0]]], covariance=[[1.0]])
        >>> shift.log_scores([[1.0], [3.0]], spread=100).round(2)
        array([[-2.11, -3.92],
               [-6.11, -3.96]])
        """
        noise, classes = self._known_noise("log_scores"), range(self._dims.shape[-1])
        if getattr(spread, "ndim", None) == 1:
            spread = rows_by_name(spread, tuple(classes))
        spread = receive(spread, "spread")
        priors = receive_by_class(priors, "priors", classes)
        call = self._call(x, nan_policy, width=self._dims.shape[-1], spread=spread, priors=priors)
        with call.be.context():
            return rules.log_scores(
                call, self._dims, noise, spread, priors, about_origin=self._constrained
            )

    def decide(self, x: Any, *, alpha: Any = 0.01, nan_policy: NanPolicy = "raise") -> Decision:
        """Choose the simplest manifold that fits: the rule for nested hypotheses.

        Each squared distance is tested at level `alpha` against χ² on ``p - dims`` degrees of
        freedom. A manifold that fills the space always passes.

        Examples
        --------
        >>> faults = xc.ManifoldClassifier([[[0], [0]], [[1], [0]]], covariance=np.eye(2))
        >>> faults.decide([[1.0, 0.5], [9.0, 0.5], [9.0, 9.0]]).label
        array([ 0,  1, -1])
        """
        noise, alpha = self._known_noise("decide"), receive(alpha, "alpha")
        call = self._call(x, nan_policy, width=self._dims.shape[-1], alpha=alpha)
        with call.be.context():
            return rules.decide(call, self._dims, noise, alpha)

    def confusion(
        self,
        means: Any,
        *,
        n_samples: int = 10_000,
        alpha: Any = None,
        rule: Rule = "likelihood",
        rng: Any = None,
        nan_policy: NanPolicy = "raise",
    ) -> Confusion:
        """Simulate the chance of each decision when the true means are `means`.

        Parameters
        ----------
        means : array, shape (..., c, p)
            Row j is observed with the noise of class j. It need not lie in manifold j.
        n_samples : int
            Observations about each mean. The data sets of a batch share their draws.
        alpha : float, optional
            If given, the decisions are those of `decide`; otherwise of `predict`, by `rule`.
        rng : int, numpy.random.Generator or JAX key, optional
            Required under a JAX trace.

        Examples
        --------
        >>> two = xc.ManifoldClassifier(np.zeros((2, 1, 0)), offsets=[[0], [2]], covariance=[[1]])
        >>> two.confusion([[0], [2]], n_samples=100_000, rng=0).probabilities.round(2)
        array([[0.84, 0.16],
               [0.16, 0.84]])
        """
        check_choice(rule, "rule", get_args(Rule))
        if alpha is not None and rule != "likelihood":
            raise ValueError(
                "`rule` is for the decisions of `predict`, and `alpha` asks for those of `decide`, "
                "which has no rule to choose. Pass one of them."
            )
        noise, (c, p) = self._known_noise("confusion"), self._manifolds.axes.shape[-3:-1]
        means, alpha = receive(means, "means", self.columns), receive_optional(alpha, "alpha")
        if means.shape[-2:] != (c, p):
            raise ValueError(
                f"`means` must have shape (..., {c}, {p}), a true mean for each manifold; got "
                f"{means.shape}. Stack several such sets along a leading axis."
            )
        invalid = self._invalid(choosing=alpha is None)
        call = read_call(means, self._manifolds, invalid, nan_policy, name="means", alpha=alpha)
        with call.be.context():
            return rules.confusion(call, self._dims, noise, alpha, n_samples, rng, rule)

    def _known_noise(self, method: str) -> Noise:
        if self._noise is None:
            raise ValueError(
                f"`{method}` needs the true scale of the noise, and this classifier has none. "
                "Make it with `covariance` or `class_covariances`."
            )
        return self._noise

    def _refuse_nested(self) -> Array | None:
        be, c = backend_of(self._nested), self._dims.shape[-1]

        def message(at: Index) -> str:
            inner, outer = divmod(int(be.to_numpy(self._nested)[at]), c)
            return (
                f"Manifold {inner} lies inside manifold {outer}{in_data_set(at)}, so least "
                "distance could never choose it. Nested hypotheses need a test of fit: "
                "use `decide`."
            )

        if be.is_traced(self._nested):
            return self._nested >= 0
        return require(HOST, be.to_numpy(self._nested) >= 0, message)

    def _invalid(self, *, choosing: bool) -> tuple[Array | None, ...]:
        be = backend_of(self._dims)
        with be.context():
            void = self._dims[..., 0] < 0
            if be.any(void | (self._nested >= 0) if choosing else void) is False:
                return ()
            return void, self._refuse_nested() if choosing else None

    def _call(
        self, x: Any, nan_policy: NanPolicy, *, choosing: bool = False, **options: Any
    ) -> Call:
        rows, invalid = receive(x, "x", self.columns), self._invalid(choosing=choosing)
        return read_call(rows, self._manifolds, invalid, nan_policy, **options)


def voided(classifier: ManifoldClassifier, invalid: Array) -> ManifoldClassifier:
    """Make the flagged data sets of a classifier that has just been built give no results."""
    xp = backend_of(classifier._dims).xp
    classifier._fill(
        _dims=xp.where(invalid[..., None], -1, classifier._dims),
        _nested=xp.where(invalid, -1, classifier._nested),
    )
    return classifier


def _gather(columns: Columns | None, noise: dict[str, Any], **given: Any) -> Arguments:
    for name, value in noise.items():
        given[name] = None if value is None else receive_covariance(value, name, columns)
    return Arguments(columns, **given)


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
