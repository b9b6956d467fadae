"""Ellison's section 6: classification into populations that are known only from samples."""

import math
from typing import Any, Self

import numpy as np

from ..._backend import Array, Record, backend_of, common_backend, static, tree_map
from ..._core.parts import total
from ..._inputs.checks import (
    NanPolicy,
    RidgeOption,
    broadcast_batches,
    check_memory,
    check_nan_policy,
    either,
    flatten_batch,
    in_data_set,
    mark,
    require,
)
from ..._inputs.covariance import df_for_tests
from ..._inputs.datasets import warn
from ..._inputs.dispatch import entry_point, takes_dask_rows
from ..._inputs.new_rows import (
    Model,
    NewRows,
    RowPolicy,
    move,
    policy_for_fit,
    read_incomplete_rows,
    read_new_rows,
)
from ..._inputs.sizes import read_count
from ..._inputs.tables import Columns
from ..by_class import parts_of, read_priors, receive_by_class
from ..manifolds.classifier import ManifoldClassifier
from . import arguments, scores
from .arguments import batch_of
from .class_labels import ClassLabels
from .fit import Populations, moved_fit
from .joint import JointPrediction, NodeLimitWarning, search
from .marginal import on_observed
from .nearest_class import nearest_class
from .stacked import stacked_manifolds


@takes_dask_rows("squared_distances predict predict_proba", batch=lambda self: self._invalid.shape)
class PopulationClassifier(Record):
    """Classify into normal populations whose means are known only from samples (Ellison, 1965).

    A row's squared distance to class j allows for the error of that class's fitted mean: it is
    measured in the row's own covariance plus that of the mean. Results do not change when the data
    and the covariances change coordinates together.

    Each method takes `x` of shape ``(..., n, p)``, or one observation ``(p,)``, whose results then
    have no axis for rows. Each row has covariance ``covariance / count + error_covariance``: it may
    be the mean of `count` individuals, and carry measurement error. The unit of `nan_policy` is
    the row. Leading axes of all arguments broadcast. Under a JAX trace, arguments that would be an
    error give NaN, or a value that is no class.

    Parameters
    ----------
    means : array, shape (..., c, p)
        The observed means. The classes are 0 to c - 1.
    covariance : array, shape (..., p, p), or Whitener
        Of one individual; symmetric positive definite. A `Whitener` stands for its covariance,
        and keeps the digits that the matrix would lose. Only `as_manifolds` uses its count.
    counts : array, shape (..., c), optional
        Mean j has covariance ``covariance / counts[j]``; by default each count is inf, and the
        means are exact. With a count of 0, that row of `means` is ignored. Unless the design
        determines its mean, the class is then at distance inf and has probability 0.
    mean_covariances : array, shape (..., c, p, p), optional
        The covariance of each mean, in place of `counts`.
    design : array, shape (..., c, q), optional
        Restricts the true means to ``design @ coefficients``. Columns may be dependent.
    rtol : float, optional
        Columns of the design count as dependent under this ratio of singular values.

    Attributes
    ----------
    columns : tuple or None
        The names of a fitted table. Later tables are matched to them.

    References
    ----------
    Ellison, B. E. (1965). Multivariate-normal classification with covariances known. *Annals of
    Mathematical Statistics*. Section 6.

    Examples
    --------
    >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 4])
    >>> two.squared_distances([[4.0], [5.5]]).round(3)
    array([[ 8.   , 28.8  ],
           [15.125, 16.2  ]])
    >>> two.predict([[4.0], [5.5], [6.0]])
    array([0, 0, 1])
    """

    _fit: Populations
    _invalid: Array
    _labels: ClassLabels = static()
    columns: Columns | None = static()
    _whitener_df: Array | None = None  # (...), if the covariance came as a fitted `Whitener`

    @entry_point("means design")
    def __init__(
        self,
        means: Any,
        *,
        covariance: Any,
        counts: Any = None,
        mean_covariances: Any = None,
        design: Any = None,
        rtol: float | None = None,
    ) -> None:
        self._hold(arguments.from_means(means, covariance, counts, mean_covariances, design, rtol))

    @classmethod
    @entry_point("x groups weights")
    def from_samples(
        cls,
        x: Any,
        groups: Any,
        *,
        covariance: Any = None,
        design: Any = None,
        ridge: RidgeOption | None = None,
        reg_covar: Any = 0.0,
        weights: Any = None,
        n_groups: int | None = None,
        rtol: float | None = None,
        nan_policy: RowPolicy = "raise",
    ) -> Self:
        """Take the means, the counts and by default the covariance from labelled rows.

        An estimated covariance may be singular. Directions that are constant over all rows are
        ignored. Those that vary only between classes decide first: a class that is not the nearest
        in them is at distance inf.

        Parameters
        ----------
        x : array, shape (..., n, p)
            The labelled rows.
        groups : array, shape (n,)
            Labels of any sortable kind. With `n_groups`, integer codes ``(..., n)``, which may be
            traced. A class with no rows is at distance inf, unless the design gives its mean.
        covariance : array, shape (..., p, p), or Whitener, optional
            By default the pooled one, with divisor n less the number of classes that have rows.
        design : array, shape (..., c, q), optional
            Restricts the true means to ``design @ coefficients``, in the order of `classes`.
        ridge : float or "auto", optional
            As for `whiten`, of the residuals within classes. By default it is "auto" for each data
            set whose rank exceeds n - c, or exceeds both 10 and half of n - c, and 0 for the
            others; `shrinkage` shows which. A given `covariance` is never shrunk.
        reg_covar : float or array, shape (p,)
            A variance in the units of the data, added to the diagonal of the covariance after any
            ridge or shrinkage. It tames features that are constant, or nearly, within classes.
            With one row for each class, it is the whole covariance.
        weights : array, shape (..., n), optional
            Frequencies: a weight of 2 is the row twice.
        n_groups : int, optional
            The number of classes, if `groups` holds codes.
        rtol : float, optional
            The ratio of singular values under which a direction of the residuals, or of the design,
            counts as zero; by default ``eps ** 0.75``.
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            A row that is not finite is an error, makes its data set's results NaN, or is left out.
            Here "marginalize" is "omit".

        Returns
        -------
        PopulationClassifier

        Warns
        -----
        SaturatedWarning
            If the covariance is estimated with ``ridge=0`` from data whose rank exceeds n - c.

        Examples
        --------
        >>> x, groups = [[0.0], [2.0], [7.0], [9.0]], ["low", "low", "high", "high"]
        >>> xc.PopulationClassifier.from_samples(x, groups).predict([[3.0], [6.0]]).tolist()
        ['low', 'high']
        """
        nan_policy = policy_for_fit(nan_policy)
        options = {"weights": weights, "nan_policy": nan_policy, "reg_covar": reg_covar}
        fields = arguments.from_rows(
            x, groups, covariance, design, ridge, n_groups, rtol, **options
        )
        return cls.__new__(cls)._hold(fields)

    def _hold(self, fields: arguments.Fields) -> Self:
        self._fill(**dict(zip(self.__dataclass_fields__, fields, strict=True)))
        return self

    def _shown(self) -> dict[str, Any]:
        *batch, c, p = self._fit.means.fitted[0].shape
        share, known = self._fit.covariance.shrinkage, self._fit.df is None
        shrunk = share is not None and backend_of(share).any(self.shrinkage > 0)
        return {
            "c": c,
            "p": p,
            "covariance": "known" if known else "estimated",
            "batch": tuple(batch) or None,
            "shrinkage": self.shrinkage if shrunk else None,
        }

    @property
    def classes(self) -> Array:
        """The sorted labels ``(c,)``. Those that are not numbers come as NumPy."""
        return self._labels.table(backend_of(self._fit.means.counts))[0]

    @property
    def counts(self) -> Array:
        """The size of each class's sample, ``(..., c)``; inf for a mean that is exact."""
        return self._marked(self._fit.means.counts + 0)

    @property
    def means(self) -> Array:
        """The observed means ``(..., c, p)``; 0 for a class with no count."""
        observed, counts = self._fit.means.observed, self._fit.means.counts
        return self._marked(
            backend_of(counts).xp.where(counts[..., None] > 0, total(observed), 0.0)
        )

    @property
    def fitted_means(self) -> Array:
        """The generalised least squares fit of the means to the design, ``(..., c, p)``.

        It is NaN for a class whose mean is undetermined.
        """
        fitted = total(self._fit.means.fitted) + 0
        return self._marked(mark(backend_of(fitted), fitted, self._fit.means.undetermined))

    @property
    def shrinkage(self) -> Array:
        """The share by which the pooled correlations were shrunk (see `from_samples`), or 0."""
        share, counts = self._fit.covariance.shrinkage, self._fit.means.counts
        none = backend_of(counts).xp.zeros_like(counts[..., 0])
        return self._marked(none if share is None else share + 0)

    @property
    def covariance(self) -> Array:
        """The covariance of one individual, given or pooled, with any ridge, ``(..., p, p)``."""
        like, p = self._fit.means.counts, self._fit.means.fitted[0].shape[-1]
        be, shape = backend_of(like), (*like.shape[:-1], p, p)
        check_memory(be, like, shape, "The covariance", "The methods do without it.")
        return self._marked(self._fit.covariance.covariance(be))

    def squared_distances(
        self,
        x: Any,
        *,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: RowPolicy = "raise",
    ) -> Array:
        """Squared distances from each row to each class.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        count : float
            The number of individuals that each row is the mean of.
        error_covariance : array, shape (..., p, p), optional
            Of measurement error in each row; it may be singular.
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            Unless it is "raise", a row that is not finite gets NaN.
            With "marginalize" it is instead scored on its finite entries, if it has any.

        Returns
        -------
        array, shape (..., n, c)

        Notes
        -----
        The distance to class j is ``(x - m)' inv(R + C) (x - m)``, where m is the fitted mean, C
        is its covariance, and R is ``covariance / count + error_covariance``. The distances of
        `as_manifolds` are these plus the misfit of the observed means to the design.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 4])
        >>> np.allclose(two.squared_distances([4.0]), [4**2 / (1 + 1 / 1), 6**2 / (1 + 1 / 4)])
        True
        """
        rows, problem, _ = self._read(x, count, error_covariance, nan_policy, "The distances")
        squares = scores.squared_distances(rows.be, rows.parts, problem)
        return rows.finish(on_observed(rows, problem, squares, scores.squared_distances))

    def predict(
        self,
        x: Any,
        *,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: RowPolicy = "raise",
    ) -> Array:
        """Ellison's rule: the label of the nearest class, the first on ties.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        nan_policy : {"raise", "propagate", "omit", "marginalize"}
            Unless it is "raise", a row that is not finite gets a value that is no class: -1 for
            integers (or one less than the least class, if that is negative), NaN for floats, NaT
            for times, and otherwise None.
            With "marginalize" it is instead scored on its finite entries, if it has any.
        count, error_covariance
            As for `squared_distances`.

        Returns
        -------
        array, shape (..., n)

        Notes
        -----
        This is the class with the least of `squared_distances`. With equal counts and no design, it
        is linear discriminant analysis with equal priors.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 4])
        >>> two.predict([[5.5], [6.0]])
        array([0, 1])
        """
        # The rule itself finds the rows that are not finite, which saves a pass over them.
        rows, problem, _ = self._read(x, count, error_covariance, nan_policy, check_finite=False)
        be, positions = rows.be, nearest_class(rows.be, rows.parts, problem)
        if rows.missing is None:
            shaped = be.xp.reshape(positions, (*rows.batch, rows.given.shape[-2]))
            if be.any(either(shaped < 0, rows.bad)) is False:
                return self._labels.at(be, be.xp.reshape(positions, rows.shape), with_none=False)
        if nan_policy == "raise" and be.any(positions < 0):
            read_new_rows(rows.given, "x", rows.model, nan_policy, on=(be, rows.dtype))
        positions = on_observed(rows, problem, positions, scores.first_nearest)
        return self._labels.at(be, rows.finish(positions, -1))

    def predict_proba(
        self,
        x: Any,
        *,
        priors: Any = None,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: RowPolicy = "raise",
    ) -> Array:
        """The posterior probability of each class, for flat priors on the means.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        priors : array, shape (..., c), optional
            The frequencies of the classes among new rows, on any scale; by default equal.
        count, error_covariance, nan_policy
            As for `squared_distances`.

        Returns
        -------
        array, shape (..., n, c)

        Notes
        -----
        For a known covariance it is proportional to ``prior * exp(-d² / 2) / sqrt(det(R + C))``, in
        the terms of `squared_distances`, and is calibrated. For an estimated one it comes from the
        Student t predictive law, under the inverse Wishart prior that any `shrinkage` stands for.
        With unequal counts its largest entry can differ from `predict`, since an uncertain mean
        spreads its class more thinly.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [2.0]], covariance=[[1.0]])
        >>> two.predict_proba([1.0], priors=[3, 1]).round(12)
        array([0.75, 0.25])
        """
        call = self._read(x, count, error_covariance, nan_policy, "The probabilities", priors)
        rows, problem, priors = call
        chances = scores.probabilities(rows.be, rows.parts, problem, priors)
        return rows.finish(on_observed(rows, problem, chances, scores.probabilities, priors))

    def predict_jointly(
        self,
        x: Any,
        *,
        max_nodes: int | None = None,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: NanPolicy = "raise",
    ) -> JointPrediction:
        """Label all the rows at once, letting each inform the means for the others.

        The labels minimise the distance of all the observations from their manifold, by branch and
        bound on the host. This cannot be traced.

        Parameters
        ----------
        x : array, shape (..., n, p) or (p,)
        max_nodes : int, optional
            The worst case is exponential in n, so the search of each data set stops after this many
            partial labellings; by default after a fixed amount of work, which takes some seconds.
        nan_policy : {"raise", "propagate", "omit"}
            Unless it is "raise", a row that is not finite takes no part.
        count, error_covariance
            As for `squared_distances`.

        Returns
        -------
        JointPrediction

        Warns
        -----
        NodeLimitWarning
            If a search stopped there. It gives the best labels found, with ``optimal=False``.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 1])
        >>> two.predict([[4.0], [5.5]]), two.predict_jointly([[4.0], [5.5]]).labels
        (array([0, 1]), array([0, 0]))
        """
        check_nan_policy(nan_policy)
        max_nodes = None if max_nodes is None else read_count(max_nodes, "max_nodes")
        rows, problem, _ = self._read(x, count, error_covariance, nan_policy)
        be, batch, b = rows.be, rows.batch, math.prod(rows.batch)
        joint = scores.joint_problem(be, rows.parts, problem)
        if be.is_traced(joint):
            raise TypeError(
                "`predict_jointly` searches on the host and cannot run under a JAX trace. Call "
                "it outside jit, vmap and grad; it takes batches as they are."
            )
        present = be.to_numpy(rows.finish(be.full(rows.parts[0].shape[:-1], 1), 0)) > 0
        invalid = np.broadcast_to(backend_of(self._invalid).to_numpy(self._invalid), batch)
        problems = tree_map(be.to_numpy, joint), present.reshape(b, rows.given.shape[-2])
        positions, objective, optimal = search(*problems, invalid.reshape(b), max_nodes)
        if stopped := np.count_nonzero(~optimal & ~np.isnan(objective)):
            where = f" in {stopped} of {b} data sets" if batch else ""
            warn(
                f"`predict_jointly` reached `max_nodes`{where} before proving its labels optimal; "
                "they are the best that it found. Raise `max_nodes`, or pass fewer rows.",
                NodeLimitWarning,
            )
        objective = be.asarray(objective.reshape(batch), rows.dtype)
        return JointPrediction(
            self._labels.at(be, be.asarray(positions.reshape(rows.shape))),
            be.without_derivative(objective, joint, "the objective of `predict_jointly`"),
            be.asarray(optimal.reshape(batch)),
        )

    def as_manifolds(self, *, count: float = 1, error_covariance: Any = None) -> ManifoldClassifier:
        """The general rule, on the stacked vector ``(new, mean_1, ..., mean_c)``.

        On manifold j the means obey the design, and the new row has the true mean of class j. The
        entries of a class whose count is 0 or inf are free, so any finite values will do for them.

        The result keeps the degrees of freedom of an estimated covariance, so its `decide` is
        exact. It is conservative with a ridge, an `error_covariance` or a design that constrains
        the means, and refuses a covariance that was shrunk.

        Parameters
        ----------
        count, error_covariance
            As for `squared_distances`.

        Returns
        -------
        ManifoldClassifier

        Raises
        ------
        ValueError
            If an estimated covariance is singular, or a mean is undetermined. The general rule
            allows neither.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 4])
        >>> two.as_manifolds().squared_distances([4.0, 0.0, 10.0]).round(9)
        array([ 8. , 28.8])
        """
        like, rank = self._fit.means.fitted[0], self._fit.covariance.rank
        own, p = backend_of(like), like.shape[-1]
        error = arguments.receive_square(error_covariance, "error_covariance", p, self.columns)
        be = common_backend(classifier=like, count=count, **parts_of(error_covariance=error))
        batch = broadcast_batches(classifier=tuple(rank.shape), error_covariance=batch_of(error, 2))
        singular = require(
            own,
            (rank < p) & ~self._invalid,
            lambda at: (
                f"The pooled covariance is singular{in_data_set(at)}, and a manifold "
                "classifier needs a positive definite one. Drop the variables that are "
                "constant or redundant within classes."
            ),
        )
        lacking = self._require_every_mean()
        dtype = be.float_type(own.xp.finfo(like.dtype).bits)
        share, bad = arguments.read_share(be, count, dtype)
        extra, bad_error = arguments.read_error(be, error, dtype) if error else (None, None)
        df = self._whitener_df
        if self._fit.df is not None:
            df = df_for_tests(own, self._fit.df, self._fit.covariance.shrinkage)
        covariance, df, means = move(be, (self.covariance, df, self._fit.means), dtype)
        invalid = either(be.asarray(self._invalid), singular, lacking, bad, bad_error)
        return stacked_manifolds(
            be, covariance, df, means, share, extra and total(extra), invalid, batch
        )

    def _require_every_mean(self) -> Array | None:
        """Refuse undetermined means; under a trace, flag their data sets."""
        if (undetermined := self._fit.means.undetermined) is None:
            return None
        be = backend_of(undetermined)
        flags = require(
            be,
            undetermined & ~self._invalid[..., None],
            lambda at: (
                f"Class {self._labels.values[at[-1]]!r} has no count{in_data_set(at[:-1])}, so its "
                "manifold would hold every row. Drop the class, or give a `design` that ties its "
                "mean to the others."
            ),
        )
        return None if flags is None else be.xp.any(flags, axis=-1)

    def _read(
        self,
        x: Any,
        count: Any,
        error: Any,
        nan_policy: RowPolicy,
        result: str | None = None,
        priors: Any = None,
        *,
        check_finite: bool = True,
    ) -> tuple[NewRows, scores.Problem, Array | None]:
        """Flattened rows, and the problem and the priors that go with them.

        `result` names an array with an entry for each class, which must fit in memory.
        """
        like = self._fit.means.fitted[0]
        model = Model("classifier", like, tuple(like.shape[:-2]), like.shape[-1], self.columns)
        error = arguments.receive_square(error, "error_covariance", model.p, self.columns)
        priors = receive_by_class(priors, "priors", self._labels.values)
        batches = {"error_covariance": batch_of(error, 2), "priors": batch_of(priors, 1)}
        rows = read_incomplete_rows(
            x,
            "x",
            model,
            nan_policy,
            allow_vector=True,
            beside={"count": count, **parts_of(error_covariance=error, priors=priors)},
            batches=batches,
            check_finite=check_finite,
        )
        be, dtype, batch = rows.be, rows.dtype, rows.batch
        if result:
            shape = (*rows.shape, like.shape[-2])
            check_memory(be, rows.parts[0], shape, result, "Use `predict`, or fewer rows.")
        share, bad_count = arguments.read_share(be, count, dtype)
        error, bad_error = arguments.read_error(be, error, dtype) if error else (None, None)
        priors, bad_priors = read_priors(be, priors, dtype) if priors else (None, None)
        fit, batched = moved_fit(rows, self._fit), bool(model.batch or any(batches.values()))
        if batched:
            fit, share = rows.flat_model(fit), flatten_batch(be, share[None], batch, 1)
            error = error and tuple(flatten_batch(be, part, batch, 2) for part in error)
            priors = None if priors is None else flatten_batch(be, priors, batch, 1)
        rows = rows.invalidate(self._invalid, bad_count, bad_error, bad_priors)
        return rows.flattened(together=not batched), scores.Problem(fit, share, error), priors

    def _marked(self, values: Array) -> Array:
        return mark(backend_of(values), values, self._invalid)
