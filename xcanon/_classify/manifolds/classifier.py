"""Ellison's rule: decide in which of several linear manifolds a normal mean lies."""

from typing import Any, Literal, Self, get_args

from ..._backend import HOST, Array, Backend, Record, backend_of, static
from ..._inputs.arrays import Received, receive, receive_optional
from ..._inputs.checks import (
    Index,
    NanPolicy,
    check_choice,
    check_nan_policy,
    in_data_set,
    mark,
    require,
)
from ..._inputs.dispatch import entry_point, takes_dask_rows
from ..._inputs.new_rows import Model, NewRows, RowPolicy, read_incomplete_rows
from ..._inputs.sizes import read_count
from ..._inputs.tables import Columns, rows_by_name
from ..by_class import parts_of, receive_by_class
from . import marginal, nearest, rules
from .arguments import Description, read_constraints, read_spans
from .hotelling import Estimate, estimate_of
from .marginal import on_observed
from .prepared import Manifolds, assemble, nesting, orthonormal_axes
from .rules import Confusion, Decision, Noise

Rule = Literal["likelihood", "distance"]


@takes_dask_rows(
    "squared_distances predict nearest_points log_scores decide",
    batch=lambda self: self._dims.shape[:-1],
)
class ManifoldClassifier(Record):
    """Classify observations by their distance to linear manifolds (Ellison, 1965).

    Manifold j is ``offsets[j] + span(bases[j], nuisance)``. Leading axes of all arguments
    broadcast. Under a JAX trace, arguments that would be an error give NaN, or index -1. A method
    may be given one observation ``(p,)``, whose results then have no axis for rows.

    Parameters
    ----------
    bases : array, shape (..., c, p, r), or list of c arrays of shape (p, r_j)
        Columns that span each manifold. They may be zero or dependent, and r may be 0.
    offsets : array, shape (..., c, p), optional
        A point on each manifold; by default the origin.
    covariance : array, shape (..., p, p), or Whitener, optional
        Symmetric positive definite. A `Whitener` stands for its covariance, and keeps the digits
        that the matrix would lose, and the degrees of freedom that `decide` needs.
        With no covariance, distances are Euclidean, and `log_scores`, `decide` and `confusion`,
        which need the true scale, refuse.
    class_covariances : array, shape (..., c, p, p), optional
        One for each manifold, in place of `covariance`.
    nuisance : array, shape (..., p, q), optional
        Directions added to every span.
    rtol : float, optional
        Columns count as dependent under this ratio of singular values; by default ``eps ** 0.75``.

    Attributes
    ----------
    columns : tuple or None
        The names of the variables, if offsets, covariances or constraints came as tables. Later
        tables are matched to them.

    Notes
    -----
    With a covariance, results do not change when the data and these arguments change coordinates
    together. `predict` states the rule.

    References
    ----------
    Ellison, B. E. (1965). Multivariate-normal classification with covariances known. *Annals of
    Mathematical Statistics*.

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
    _nuisance: Array  # (..., 1, p, q), orthonormal or zero, in whitened coordinates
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
        self._prepare(read_spans(bases, offsets, nuisance, rtol, **noise), constrained=False)

    @classmethod
    @entry_point("constraints values")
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
        rtol : float, optional
            Rows count as dependent under this ratio of singular values.
        covariance, class_covariances, nuisance
            As for `ManifoldClassifier`.

        Returns
        -------
        ManifoldClassifier

        Examples
        --------
        >>> lines = xc.ManifoldClassifier.from_constraints([[[1, 1]], [[1, -1]]], [[2], [0]])
        >>> lines.squared_distances([3.0, -1.0]).round(12)
        array([0., 8.])
        """
        noise = {"covariance": covariance, "class_covariances": class_covariances}
        given = read_constraints(constraints, values, nuisance, rtol, **noise)
        return cls.__new__(cls)._prepare(given, constrained=True)

    def _prepare(self, given: Description, *, constrained: bool) -> Self:
        be, xp, covariance, own = given.be, given.be.xp, given.covariance, given.own_covariances
        *batch, c, p, _ = given.bases.shape
        whiten = root = deviations = None
        if covariance is not None:
            whiten, root = covariance.whitening(be), covariance.coloring(be)
            deviations = be.stop_gradient(covariance.deviations(be))
        metric = whiten, deviations, given.tolerance
        shared = xp.broadcast_to(given.nuisance, (*batch, c, p, given.nuisance.shape[-1]))
        spans, axes, dims = orthonormal_axes(be, xp.concat([shared, given.bases], axis=-1), *metric)
        offsets = tuple(part * 1 for part in given.offsets)  # not a view of the caller's array
        if own:  # no manifold hides another, and there is no screen to use the nuisance
            nested, repeats = be.full(tuple(batch), -1), be.full((*batch, c), False)
            nuisance = given.nuisance[..., :0]
        else:
            fixed = be.stop_gradient((spans, offsets, given.rounding_bound, deviations))
            nested, repeats = nesting(be, *fixed, tolerance=given.tolerance)
            nuisance = orthonormal_axes(be, given.nuisance, *metric)[1]
        estimate = estimate_of(be, given.df, p, tuple(batch))
        self._fill(
            _manifolds=assemble(be, offsets, whiten, root, axes, nuisance, own_covariances=own),
            _nuisance=nuisance,
            _dims=dims,
            _nested=nested,
            _noise=covariance and Noise(root, covariance.log_det(be), repeats, estimate),
            _constrained=constrained,
            columns=given.columns,
        )
        if given.invalid is not None:
            invalidate(self, given.invalid)
        return self

    def _shown(self) -> dict[str, Any]:
        *batch, c, p, _ = self._manifolds.axes.shape
        if batch or backend_of(self._dims).is_traced(self._dims):
            return {"c": c, "p": p, "batch": tuple(batch)}
        return {"c": c, "p": p, "dims": self._dims}

    @property
    def dims(self) -> Array:
        """The dimension of each manifold, nuisance included, ``(..., c)``."""
        return self._dims + 0

    def squared_distances(self, x: Any, *, nan_policy: RowPolicy = "raise") -> Array:
        """Squared Mahalanobis distances to the manifolds.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            Unless it is "raise", a row that is not finite gets NaN.
            With "marginalize" it is instead scored on its finite entries, if it has any.

        Returns
        -------
        array, shape (..., n, c)

        Notes
        -----
        The distance to manifold j is the least ``(x - m)' inv(covariance) (x - m)`` over its points
        m. It stays accurate far along a manifold, where the expanded square would cancel.

        Examples
        --------
        >>> line = xc.ManifoldClassifier([[[1.0], [0.0]]], covariance=np.diag([1.0, 4.0]))
        >>> line.squared_distances([[1e12, 6.0]])
        array([[9.]])
        """
        rows, manifolds = self._read(x, nan_policy, self._dims.shape[-1])
        squares = nearest.squared_distances(rows.be, rows.parts, manifolds)
        return rows.finish(on_observed(rows, manifolds, squares, marginal.squared_distances))

    def predict(
        self, x: Any, rule: Rule = "likelihood", *, nan_policy: RowPolicy = "raise"
    ) -> Array:
        """Ellison's rule: the index of the nearest manifold, the first on ties.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        rule : {"likelihood", "distance"}
            With `class_covariances`, "likelihood" adds the log determinant of each class's
            covariance to its squared distance. With one covariance the two rules agree.
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            Unless it is "raise", a row that is not finite gets -1.
            With "marginalize" it is instead scored on its finite entries, if it has any.

        Returns
        -------
        array of int, shape (..., n)

        Raises
        ------
        ValueError
            If, with one covariance, a manifold lies inside another and so could never win.

        Notes
        -----
        Whiten the row less each offset, regress it on that manifold's whitened basis, and take
        the least sum of squared residuals. The result does not depend on the coordinates, nor on
        a common factor of the covariance.

        References
        ----------
        Ellison, B. E. (1965). Multivariate-normal classification with covariances known. *Annals
        of Mathematical Statistics*.

        Examples
        --------
        The rule in plain NumPy, for three planes in five dimensions:

        >>> rng = np.random.default_rng(0)
        >>> bases, offsets = rng.normal(size=(3, 5, 2)), rng.normal(size=(3, 5))
        >>> x, covariance = rng.normal(size=(20, 5)), np.eye(5) + 0.5
        >>> whiten = np.linalg.inv(np.linalg.cholesky(covariance)).T
        >>> z = (x - offsets[:, None]) @ whiten
        >>> axes = np.linalg.qr(whiten.T @ bases).Q
        >>> squares = np.sum((z - z @ axes @ axes.mT) ** 2, axis=-1).T
        >>> planes = xc.ManifoldClassifier(bases, offsets=offsets, covariance=covariance)
        >>> np.allclose(planes.squared_distances(x), squares)
        True
        >>> np.array_equal(planes.predict(x), squares.argmin(axis=1))
        True
        """
        check_choice(rule, "rule", get_args(Rule))
        rows, manifolds = self._read(x, nan_policy, 1, choosing=True)
        return rows.finish(_nearest(rows, manifolds, likelihood=rule == "likelihood"), -1)

    @entry_point("x labels")
    def nearest_points(
        self, x: Any, labels: Any = None, *, nan_policy: RowPolicy = "raise"
    ) -> Array:
        """The estimated means: each row's nearest point on its manifold.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        labels : array of int, shape (..., n), optional
            The manifold of each row; by default ``predict(x)``. A label of -1 or -2 gives NaN.
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            Unless it is "raise", a row that is not finite gets NaN.
            With "marginalize" its finite entries are fitted, and the point has every variable.

        Returns
        -------
        array, shape (..., n, p)

        Notes
        -----
        This is the generalised least squares fit of the row to the manifold. It changes with the
        coordinates as the row does.

        Examples
        --------
        >>> axes = xc.ManifoldClassifier([[[1.0], [0.0]], [[0.0], [1.0]]])
        >>> axes.nearest_points([3.0, 1.0]), axes.nearest_points([3.0, 1.0], 1)
        (array([3., 0.]), array([0., 1.]))
        """
        if hasattr(labels, "cat"):  # categories are no measurements, but they may be labels
            labels = labels.to_numpy()
        x, given = receive(x, "x", self.columns), receive_optional(labels, "labels")
        (c, p), batches = self._manifolds.axes.shape[-3:-1], {}
        if given is not None:
            if len(x.shape) > 1 and given.shape[-1:] not in ((), (1,), x.shape[-2:-1]):
                raise ValueError(
                    f"`labels` must have shape (..., {x.shape[-2]}), one for each row of `x`; "
                    f"got {given.shape}."
                )
            batches["labels"] = given.shape[:-1] if len(x.shape) > 1 else given.shape
        options: dict[str, Any] = {"beside": parts_of(labels=given), "batches": batches}
        rows, manifolds = self._read(x, nan_policy, p, choosing=given is None, **options)
        be, xp = rows.be, rows.be.xp
        if given is None:
            labels = _nearest(rows, manifolds, likelihood=True)
        else:
            labels = xp.broadcast_to(_read_indices(be, given, c), rows.shape)
            labels = xp.reshape(labels, rows.parts[0].shape[:-1])
        unknown = (labels < 0) | (labels >= c)
        labels = xp.where(unknown, 0, labels)
        points = nearest.nearest_points(be, rows.parts, labels, manifolds)
        points = on_observed(rows, manifolds, points, marginal.nearest_points, labels)
        return rows.finish(mark(be, points, unknown))

    def log_scores(
        self, x: Any, *, spread: Any, priors: Any = None, nan_policy: RowPolicy = "raise"
    ) -> Array:
        """The log of the joint density of each row and each class.

        The largest is the Bayes rule, and their softmax the posterior, for a mean that is normal
        about its manifold's offset. After `from_constraints`, which has no offsets, the prior is
        centred on the manifold's nearest point to the origin. Manifolds may be nested.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        spread : float, or array of shape (..., c)
            λ >= 0: the variance of the mean along the manifold, over that of the noise.
        priors : array, shape (..., c), optional
            ξ >= 0: the chances of the classes, scaled here to sum to 1. By default equal.
        nan_policy
            As for `squared_distances`.

        Returns
        -------
        array, shape (..., n, c)

        Notes
        -----
        With d the distance to the manifold, e that to its offset, r its dimension and Φ the
        covariance, the score is the log of equation (4) of Ellison (1965)::

            log ξ - (p log 2π + log det Φ + r log(1 + λ) + (λ d² + e²) / (1 + λ)) / 2

        A change of coordinates adds the same number to every score.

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
        spread, priors = receive(spread, "spread"), receive_by_class(priors, "priors", classes)
        call = self._read(
            x, nan_policy, len(classes), beside=parts_of(spread=spread, priors=priors)
        )
        return rules.log_scores(
            *call, self._dims, noise, spread, priors, about_origin=self._constrained
        )

    def decide(self, x: Any, *, alpha: Any = 0.01, nan_policy: RowPolicy = "raise") -> Decision:
        """Choose the simplest manifold that fits: the rule for nested hypotheses.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        alpha : float
            The chance of rejecting the true manifold.
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            Unless it is "raise", a row that is not finite gets the label -2.
            With "marginalize" it is instead scored on its finite entries, if it has any.

        Returns
        -------
        Decision

        Raises
        ------
        ValueError
            If an estimated covariance was shrunk, or has too few degrees of freedom for the F law.

        Notes
        -----
        With a known covariance, a squared distance d² is χ² on ``q = p - dims`` degrees of freedom.
        With a `Whitener` of finite count, on ``df = count - 1``, it is Hotelling's T²:
        ``d² (df - q + 1) / (q df)`` is F on q and ``df - q + 1``. A ridge makes that conservative.
        A manifold that fills the space always passes. The result does not depend on the
        coordinates.

        Examples
        --------
        >>> faults = xc.ManifoldClassifier([[[0], [0]], [[1], [0]]], covariance=np.eye(2))
        >>> faults.decide([[1.0, 0.5], [9.0, 0.5], [9.0, 9.0]]).label
        array([ 0,  1, -1])
        """
        noise, alpha = self._known_noise("decide"), receive(alpha, "alpha")
        call = self._read(x, nan_policy, self._dims.shape[-1], beside=parts_of(alpha=alpha))
        return rules.decide(*call, self._dims, noise, alpha)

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
            An estimated covariance serves as the true one, so the chances are conditional on it.
        n_samples : int
            Observations about each mean. The data sets of a batch share their draws.
        alpha : float, optional
            If given, the decisions are those of `decide`; otherwise they are those of `predict`.
        rule : {"likelihood", "distance"}
            The rule of `predict`.
        rng : int, numpy.random.Generator or JAX key, optional
            Required under a JAX trace.
        nan_policy : {"raise", "propagate", "omit"}
            Unless it is "raise", a mean that is not finite gets NaN.

        Returns
        -------
        Confusion

        Examples
        --------
        >>> two = xc.ManifoldClassifier(np.zeros((2, 1, 0)), offsets=[[0], [2]], covariance=[[1]])
        >>> two.confusion([[0], [2]], n_samples=100_000, rng=0).probabilities.round(2)
        array([[0.84, 0.16],
               [0.16, 0.84]])
        """
        check_choice(rule, "rule", get_args(Rule))
        check_nan_policy(nan_policy)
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
        n, beside = read_count(n_samples, "n_samples"), parts_of(alpha=alpha)
        call = self._read(means, nan_policy, c, choosing=alpha is None, name="means", beside=beside)
        return rules.confusion(*call, self._dims, noise, alpha, n, rng, rule)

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

    def _read(
        self,
        x: Any,
        nan_policy: RowPolicy,
        width: int,
        *,
        choosing: bool = False,
        name: str = "x",
        **options: Any,
    ) -> tuple[NewRows, Manifolds]:
        """Rows that are to have `width` results each, and the manifolds laid out beside them.

        A method that is `choosing` the nearest manifold refuses nested ones.
        """
        axes = self._manifolds.axes
        model = Model("classifier", axes, tuple(axes.shape[:-3]), axes.shape[-2], self.columns)
        rows = read_incomplete_rows(
            x, name, model, nan_policy, allow_vector=True, result=("A result", width), **options
        )
        own = backend_of(axes)
        with own.context():
            invalid = self._dims[..., 0] < 0
            if own.any(invalid | (self._nested >= 0) if choosing else invalid) is not False:
                rows = rows.invalidate(invalid, self._refuse_nested() if choosing else None)
        manifolds = rules.moved_manifolds(rows, self._manifolds)
        if not model.batch:
            return rows.flattened(together=True), manifolds
        return rows.flattened(together=False), rows.flat_model(manifolds)


def invalidate(classifier: ManifoldClassifier, invalid: Array) -> None:
    """Make the flagged data sets of a classifier that has just been built give no results."""
    xp = backend_of(classifier._dims).xp
    classifier._fill(
        _dims=xp.where(invalid[..., None], -1, classifier._dims),
        _nested=xp.where(invalid, -1, classifier._nested),
    )


def set_estimate(classifier: ManifoldClassifier, estimate: Estimate | None) -> None:
    """Record how the covariance of a classifier that has just been built was estimated."""
    assert classifier._noise is not None
    classifier._fill(_noise=classifier._noise._replace(estimate=estimate))


def _nearest(rows: NewRows, manifolds: Manifolds, *, likelihood: bool) -> Array:
    labels = nearest.nearest(rows.be, rows.parts, manifolds, likelihood=likelihood)
    return on_observed(rows, manifolds, labels, marginal.nearest, likelihood=likelihood)


def _read_indices(be: Backend, given: Received, c: int) -> Array:
    """Indices of manifolds on `be`. Those of -1 and -2 name none."""
    labels = given.parts[0]
    source = backend_of(labels)
    if 0 not in given.shape and not source.xp.isdtype(labels.dtype, "integral"):
        raise TypeError(f"`labels` must be integers, as `predict` gives; got dtype {labels.dtype}.")
    labels = source.xp.astype(labels, source.arange(0).dtype)
    require(
        source,
        (labels < -2) | (labels >= c),
        lambda at: (
            f"`labels` holds {int(source.to_numpy(labels)[at])}, and there are {c} "
            f"manifolds. Use 0 to {c - 1}, or -1 for none."
        ),
    )
    return be.asarray(labels)
