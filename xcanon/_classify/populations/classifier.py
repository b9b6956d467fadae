"""Ellison's section 6: classification into populations that are known only from samples."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..._backend import HOST, Array, Backend, Record, backend_of, common_backend, static, tree_map
from ..._core.metric import sums_of_products
from ..._core.parts import total
from ..._inputs.arrays import receive
from ..._inputs.checks import (
    NanPolicy,
    RidgeOption,
    broadcast_batches,
    check_memory,
    either,
    in_data_set,
    require,
)
from ..._inputs.datasets import warn
from ..._inputs.dispatch import takes_dask_rows
from ..._inputs.new_rows import mark, move, read_rows
from ..._inputs.pairing import same_rows
from ..._inputs.tables import Columns
from ..manifolds.classifier import ManifoldClassifier
from . import arguments, scores
from .arguments import batch_of, parts_of
from .call import read_call
from .class_labels import ClassLabels
from .designs import Means
from .joint import JointPrediction, NodeLimitWarning, search
from .nearest_class import nearest_class
from .pooled import Scatter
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
    covariance : array, shape (..., p, p)
        Of one individual; symmetric positive definite.
    counts : array, shape (..., c), optional
        Mean j has covariance ``covariance / counts[j]``; by default each count is 1. A count may
        be 0 where the design determines that mean, whose row of `means` is then ignored.
    mean_covariances : array, shape (..., c, p, p), optional
        The covariance of each mean, in place of `counts`.
    design : array, shape (..., c, q), optional
        Restricts the true means to ``design @ coefficients``. Columns may be dependent.
    rtol : float, optional
        Decides the rank of the design, as in `canonical_form`.

    Attributes
    ----------
    columns : tuple or None
        The names of a fitted table. Later tables are matched to them.

    Examples
    --------
    >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 4])
    >>> two.squared_distances([[4.0], [5.5]]).round(3)
    array([[ 8.   , 28.8  ],
           [15.125, 16.2  ]])
    >>> two.predict([[4.0], [5.5], [6.0]])
    array([0, 0, 1])
    """

    _scatter: Scatter
    _means: Means
    _invalid: Array
    _labels: ClassLabels = static()
    columns: Columns | None = static()

    @same_rows("means design")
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
    @same_rows("x groups weights")
    def from_samples(
        cls,
        x: Any,
        groups: Any,
        *,
        covariance: Any = None,
        design: Any = None,
        ridge: RidgeOption | None = None,
        weights: Any = None,
        n_groups: int | None = None,
        rtol: float | None = None,
        nan_policy: NanPolicy = "raise",
    ) -> Self:
        """Take the means, the counts and by default the covariance from labelled rows.

        An estimated covariance may be singular. Directions that are constant over all rows are
        ignored. Those that vary only between classes decide first: a class that is not the nearest
        in them is at distance inf.

        Parameters
        ----------
        x : array, shape (..., n, p)
        groups : array, shape (n,)
            Labels of any sortable kind. With `n_groups`, integer codes ``(..., n)``, which may be
            traced and may leave cells empty.
        covariance : array, shape (..., p, p), optional
            By default the pooled one, with divisor n less the number of classes that have rows.
        design : array, shape (..., c, q), optional
            As for the class, with rows in the order of `classes`.
        ridge : float or "auto", optional
            As for `whiten`, of the residuals within classes. By default it is "auto" for each data
            set whose rank exceeds n - c, or exceeds both 10 and half of n - c, and 0 for the
            others; `shrinkage` shows which. A given `covariance` is never shrunk.
        weights, rtol, nan_policy
            As for `canonical_form`.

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
        classifier = cls.__new__(cls)
        classifier._hold(
            arguments.from_rows(
                x,
                groups,
                covariance=covariance,
                design=design,
                ridge=ridge,
                weights=weights,
                n_groups=n_groups,
                rtol=rtol,
                nan_policy=nan_policy,
            )
        )
        return classifier

    def _hold(self, fit: arguments.Fit) -> None:
        scatter, means, invalid, labels, columns = fit
        self._fill(
            _scatter=scatter, _means=means, _invalid=invalid, _labels=labels, columns=columns
        )

    def __repr__(self) -> str:
        means = self._means.fitted[0]
        if not hasattr(means, "shape"):  # JAX prints trees of placeholders
            return "PopulationClassifier(...)"
        *batch, c, p = means.shape
        covariance = "known" if self._scatter.df is None else "estimated"
        words = f", batch={tuple(batch)}" if batch else ""
        share = self._scatter.shrinkage
        if share is not None and not backend_of(share).is_traced(share):
            shares = backend_of(share).to_numpy(self.shrinkage)
            if np.any(shares > 0):
                shown = np.array2string(shares, threshold=6, formatter={"all": "{:.3g}".format})
                words += f", shrinkage={shown}"
        return f"PopulationClassifier(c={c}, p={p}, covariance={covariance!r}{words})"

    @property
    def classes(self) -> Array:
        """The sorted labels ``(c,)``. Those that are not numbers come as NumPy."""
        return self._labels.table(backend_of(self._means.counts))[0]

    @property
    def counts(self) -> Array:
        """The size of each class's sample, ``(..., c)``."""
        return self._marked(lambda be: self._means.counts + 0)

    @property
    def means(self) -> Array:
        """The observed means ``(..., c, p)``; 0 for a class with no count."""
        observed, counts = self._means.observed, self._means.counts
        return self._marked(lambda be: be.xp.where(counts[..., None] > 0, total(observed), 0.0))

    @property
    def fitted_means(self) -> Array:
        """The generalised least squares fit of the means to the design, ``(..., c, p)``."""
        return self._marked(lambda be: total(self._means.fitted) + 0)

    @property
    def shrinkage(self) -> Array:
        """The share by which the pooled correlations were shrunk (see `from_samples`), or 0."""
        share, counts = self._scatter.shrinkage, self._means.counts
        return self._marked(lambda be: counts[..., 0] * 0 if share is None else share + 0)

    @property
    def covariance(self) -> Array:
        """The covariance of one individual, given or pooled, with any ridge, ``(..., p, p)``."""
        means, (_, root, _, wide, *_) = self._means.fitted[0], self._scatter
        shape = (*means.shape[:-2], means.shape[-1], means.shape[-1])
        check_memory(
            backend_of(means), means, shape, "The covariance", "The methods do without it."
        )
        if wide is None:
            assert root is not None
            return self._marked(lambda be: root.mT @ root)

        def of_wide(be: Backend) -> Array:
            scale = wide.frame.scale
            assert scale is not None
            covariance = sums_of_products(be, wide) / (scale * scale.mT)
            return covariance if root is None else covariance + root.mT @ root

        return self._marked(of_wide)

    def squared_distances(
        self,
        x: Any,
        *,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: NanPolicy = "raise",
    ) -> Array:
        """Squared distances ``(..., n, c)``: those of `as_manifolds`, less their common part.

        That part is the misfit of the observed means to the design.
        """
        call = read_call(self._fit, x, count, error_covariance, nan_policy, "The distances")
        with call.be.context():
            return call.finish(scores.squared_distances(call.be, call.x, call.problem))

    def predict(
        self,
        x: Any,
        *,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: NanPolicy = "raise",
    ) -> Array:
        """Ellison's rule: the label ``(..., n)`` of the nearest class, the first on ties.

        An invalid row gets a value that is no class: -1 for integers (or one less than the least
        class, if that is negative), NaN for floats, NaT for times, and otherwise None.
        """
        # The rule itself finds the rows that are not finite, which saves a pass over them.
        call = read_call(self._fit, x, count, error_covariance, nan_policy, screen=False)
        be, given = call.be, call.given
        with be.context():
            positions = nearest_class(be, call.x, call.problem)
            if nan_policy == "raise" and be.any(positions < 0):
                read_rows(be, given, "x", call.x[0].dtype, given.shape[-1], nan_policy)
            return self._labels.at(be, call.finish(positions, -1))

    def predict_proba(
        self,
        x: Any,
        *,
        priors: Any = None,
        count: float = 1,
        error_covariance: Any = None,
        nan_policy: NanPolicy = "raise",
    ) -> Array:
        """The posterior probability of each class ``(..., n, c)``, for flat priors on the means.

        It is calibrated for a known covariance. For an estimated one it comes from the Student t
        predictive law, under the inverse Wishart prior that any `shrinkage` stands for. With
        unequal counts its largest entry can differ from `predict`, since an uncertain mean spreads
        its class more thinly. `priors` ``(..., c)`` are the frequencies of the classes among new
        rows, on any scale; by default they are equal.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [2.0]], covariance=[[1.0]])
        >>> two.predict_proba([1.0], priors=[3, 1]).round(12)
        array([0.75, 0.25])
        """
        call = read_call(
            self._fit, x, count, error_covariance, nan_policy, "The probabilities", priors
        )
        with call.be.context():
            return call.finish(scores.probabilities(call.be, call.x, call.problem, call.priors))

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
        bound on the host. This cannot be traced. The worst case is exponential in n, so the search
        of each data set stops after `max_nodes` partial labellings; by default after
        a fixed amount of work, which takes some seconds. Invalid rows take no part.

        Warns
        -----
        NodeLimitWarning
            If a search stopped there. It gives the best labels found, with ``optimal=False``.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]])
        >>> two.predict([[4.0], [5.5]]), two.predict_jointly([[4.0], [5.5]]).labels
        (array([0, 1]), array([0, 0]))
        """
        if not (max_nodes is None or (isinstance(max_nodes, numbers.Integral) and max_nodes >= 1)):
            raise ValueError(f"`max_nodes` must be a positive integer or None; got {max_nodes!r}.")
        call = read_call(self._fit, x, count, error_covariance, nan_policy)
        be, batch, n = call.be, call.batch, call.given.shape[-2]
        with be.context():
            joint = scores.joint_problem(be, call.x, call.problem)
            if be.is_traced(joint):
                raise TypeError(
                    "`predict_jointly` searches on the host and cannot run under a JAX trace. Call "
                    "it outside jit, vmap and grad; it takes batches as they are."
                )
            present = be.to_numpy(call.finish(be.full(call.x[0].shape[:-1], 1), 0)) > 0
        joint, b = tree_map(be.to_numpy, joint), math.prod(batch)
        invalid = np.broadcast_to(be.to_numpy(call.invalid), batch).reshape(b)
        with HOST.context():
            found = search(joint, present.reshape(b, n), invalid, max_nodes)
        positions, objective, optimal = found
        if stopped := np.count_nonzero(~optimal & ~np.isnan(objective)):
            where = f" in {stopped} of {b} data sets" if batch else ""
            warn(
                f"`predict_jointly` reached `max_nodes`{where} before proving its labels optimal; "
                "they are the best that it found. Raise `max_nodes`, or pass fewer rows.",
                NodeLimitWarning,
            )
        with be.context():
            return JointPrediction(
                self._labels.at(be, be.asarray(positions.reshape(call.shape))),
                be.asarray(objective.reshape(batch), call.x[0].dtype),
                be.asarray(optimal.reshape(batch)),
            )

    def as_manifolds(self, *, count: float = 1, error_covariance: Any = None) -> ManifoldClassifier:
        """The general rule, on the stacked vector ``(new, mean_1, ..., mean_c)``.

        On manifold j the means obey the design, and the new row has the true mean of class j. The
        entries of a class with no count are free, so any finite values will do for them.

        The result takes the covariance as known. If that was estimated, the p-values of its
        `decide` are large-sample ones, which are too small unless the rows far outnumber the
        variables; if it was shrunk they are only scores.

        Raises
        ------
        ValueError
            If an estimated covariance is singular, which the general rule does not allow.

        Examples
        --------
        >>> two = xc.PopulationClassifier([[0.0], [10.0]], covariance=[[1.0]], counts=[1, 4])
        >>> two.as_manifolds().squared_distances([4.0, 0.0, 10.0]).round(9)
        array([ 8. , 28.8])
        """
        like, kept = self._means.fitted[0], self._scatter.kept
        own, p = backend_of(like), like.shape[-1]
        size = receive(count, "count")
        error = arguments.receive_square(error_covariance, "error_covariance", p, self.columns)
        be = common_backend(classifier=like, **parts_of(count=size, error_covariance=error))
        batch = broadcast_batches(
            classifier=tuple(self._invalid.shape), error_covariance=batch_of(error, 2)
        )
        with be.context():
            singular = require(
                own,
                (own.xp.sum(kept, axis=-1) < p) & ~self._invalid,
                lambda at: (
                    f"The pooled covariance is singular{in_data_set(at)}, and a manifold "
                    "classifier needs a positive definite one. Drop the variables that are "
                    "constant or redundant within classes."
                ),
            )
            dtype = be.float_type(own.xp.finfo(like.dtype).bits)
            share, bad = arguments.read_share(be, size, dtype)
            extra, bad_error = arguments.read_error(be, error, dtype) if error else (None, None)
            covariance, means = move(be, (self.covariance, self._means), dtype)
            invalid = either(be.asarray(self._invalid), singular, bad, bad_error)
            return stacked_manifolds(
                be, covariance, means, share, extra and total(extra), invalid, batch
            )

    @property
    def _fit(self) -> arguments.Fit:
        return arguments.Fit(self._scatter, self._means, self._invalid, self._labels, self.columns)

    def _marked(self, compute: Callable[[Backend], Array]) -> Array:
        be = backend_of(self._means.counts)
        with be.context():
            return mark(be, compute(be), self._invalid)
