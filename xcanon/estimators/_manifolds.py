"""Ellison's rule, with a manifold learnt from each class."""

from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import PredefinedSplit, check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils._param_validation import Interval, StrOptions

from .._backend import Array
from .._classify.manifolds import ManifoldClassifier
from .._geometry.form import rank
from .._geometry.whitener import Whitener, fit
from .._inputs.pairing import same_rows
from ._arguments import labelled_rows, new_rows


class NearestManifoldClassifier(ClassifierMixin, BaseEstimator):
    """Classify by the distance to a linear manifold fitted to each class.

    Distances are in the pooled covariance. A class's manifold passes through its mean, along its
    leading principal directions in that metric. Dimension 0 is linear discriminant analysis with
    equal priors. Units never matter, and without shrinkage nor do coordinates. The distances give
    no calibrated probabilities, so there is no ``predict_proba``.

    Parameters
    ----------
    n_components : int or "auto"
        The dimension of the manifolds. "auto" takes the one with the fewest errors in an inner
        cross-validation, the smallest on ties. A manifold has no more dimensions than its class
        spans, and fewer than all the rows span.
    max_components : int
        The largest dimension that "auto" tries.
    shrinkage : float
        The share of each feature's variance that is added to its variance within classes.
    cv : int, splitter or iterable of splits
        For "auto". A number deals each class's rows in turn to that many folds.

    Attributes
    ----------
    classes_ : array, shape (c,)
    n_components_ : int
        The dimension chosen.
    dims_ : array, shape (c,)
        The dimension of each class's manifold.
    cv_scores_ : array or None
        With "auto", the inner accuracy for each dimension from 0.

    Examples
    --------
    >>> from xcanon.estimators import NearestManifoldClassifier
    >>> t = np.linspace(-1, 1, 20)
    >>> lines = np.concat([np.c_[t, t], np.c_[t, -t]])  # two classes with one mean
    >>> model = NearestManifoldClassifier().fit(lines, ["up"] * 20 + ["down"] * 20)
    >>> model.n_components_, model.predict([[5, 4], [5, -4]]).tolist()
    (1, ['up', 'down'])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_components": [Interval(Integral, 0, None, closed="left"), StrOptions({"auto"})],
        "max_components": [Interval(Integral, 0, None, closed="left")],
        "shrinkage": [Interval(Real, 0, None, closed="left")],
        "cv": ["cv_object"],
    }

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        max_components: int = 24,
        shrinkage: float = 0.001,
        cv: Any = 5,
    ) -> None:
        self.n_components = n_components
        self.max_components = max_components
        self.shrinkage = shrinkage
        self.cv = cv

    @same_rows("X y sample_weight")
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the manifolds. `sample_weight` holds frequencies; small ones are scaled up."""
        self._validate_params()
        x, self.classes_, codes, weights = labelled_rows(self, X, y, sample_weight)
        weights = np.ones(len(codes)) if weights is None else weights
        # The rule does not depend on their scale, and each fold needs a count above 1.
        weights = weights / min(weights[weights > 0].mean(), 1.0)
        # A manifold that fills the span of the data would be nearest to every row.
        most = max(int(rank(x, weights=weights)) - 1, 0)
        self.cv_scores_ = None
        if self.n_components == "auto":
            self.cv_scores_ = self._accuracies(x, codes, weights, min(self.max_components, most))
            self.n_components_ = int(np.argmax(self.cv_scores_.round(12)))
        else:
            self.n_components_ = min(int(self.n_components), most)
        learnt = _learn(x, codes, weights, self.shrinkage, self.n_components_)
        self._metric = learnt.metric
        self._manifolds = ManifoldClassifier(learnt.axes, offsets=learnt.means)
        self.dims_ = self._manifolds.dims
        return self

    def squared_distances(self, X: Any) -> Array:
        """Squared Mahalanobis distances to the manifolds, ``(n, c)``."""
        x = new_rows(self, X)
        return self._manifolds.squared_distances(self._metric.whiten(x))

    def decision_function(self, X: Any) -> Array:
        """Minus the squared distances; for two classes, how much nearer the second is, ``(n,)``."""
        scores = -self.squared_distances(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> Array:
        """The class of the nearest manifold, the first on ties."""
        nearest = self.squared_distances(X).argmin(axis=1)
        return self.classes_[nearest]

    def _accuracies(self, x: Any, codes: Array, weights: Array, most: int) -> Array:
        """Held-out accuracy for the dimensions 0 to `most`, from one fit for each fold."""
        cv = 5 if self.cv is None else self.cv
        if isinstance(cv, Integral):
            if int(cv) < 2:
                raise ValueError(f"`cv` must be at least 2 folds; got {cv}.")
            # StratifiedKFold would refuse classes that are smaller than the number of folds.
            order = np.lexsort((codes, weights == 0))
            cv = PredefinedSplit(np.argsort(order) % cv)
        hits, tried = np.zeros(most + 1), 0.0
        for train, test in check_cv(cv, codes, classifier=True).split(x, codes):
            if weights[train].sum() < 2:
                continue
            rows = _safe_indexing(x, train)
            learnt = _learn(rows, codes[train], weights[train], self.shrinkage, most)
            nearest = learnt.nearest_by_dimension(_safe_indexing(x, test))
            hits += weights[test] @ (nearest == codes[test, None])
            tried += weights[test].sum()
        return hits / (tried or 1.0)


class _Pooled(NamedTuple):
    """The pooled covariance, as the total one less the few directions in which the means differ."""

    total: Whitener
    among: Array  # (at most c, p), orthonormal
    stretch: Array  # for each of them
    unit: float = 1.0

    def whiten(self, x: Any) -> Array:
        return self.stretched(self.total.whiten(x)) * self.unit

    def stretched(self, z: Array) -> Array:
        return z + ((z @ self.among.T) * (self.stretch - 1)) @ self.among


class _Learnt(NamedTuple):
    metric: _Pooled
    codes: Array  # (c,), of the classes that have rows
    means: Array  # (c, p), whitened
    axes: Array  # (c, p, r), whitened; orthonormal or zero, the leading first

    def nearest_by_dimension(self, x: Any) -> Array:
        """The nearest class ``(n, r + 1)`` when each manifold keeps its first 0 to r axes."""
        z = self.metric.whiten(x)
        least = np.full((len(z), self.axes.shape[2] + 1), np.inf)
        nearest = np.zeros(least.shape, int)
        for code, mean, axes in zip(self.codes, self.means, self.axes, strict=True):
            gaps = z - mean
            distances = np.c_[np.vecdot(gaps, gaps), -((gaps @ axes) ** 2)].cumsum(axis=1)
            nearest[distances < least] = code
            least = np.minimum(least, distances)
        return nearest


def _learn(x: Any, codes: Array, weights: Array, shrinkage: float, dimension: int) -> _Learnt:
    total = fit(x, weights=weights, ridge=shrinkage)
    z, count = total.whiten(x), weights.sum()
    eps, z = np.finfo(z.dtype).eps, z.astype(np.float64, copy=False)
    present = np.unique(codes[weights > 0])
    members = [np.flatnonzero((codes == code) & (weights > 0)) for code in present]
    means = np.stack([np.average(z[rows], axis=0, weights=weights[rows]) for rows in members])
    shares = np.array([weights[rows].sum() for rows in members]) / (count - 1)
    _, spread, among = np.linalg.svd(means * np.sqrt(shares)[:, None], full_matrices=False)
    metric = _Pooled(total, among, np.maximum(1 - spread**2, eps**0.75) ** -0.5)

    axes = np.zeros((len(present), z.shape[1], dimension))
    for own, rows, mean in zip(axes, members, means, strict=True) if dimension else ():
        gaps = metric.stretched(z[rows] - mean) * np.sqrt(weights[rows] / count)[:, None]
        _, lengths, directions = np.linalg.svd(gaps, full_matrices=False)
        kept = directions[lengths > eps**0.5][:dimension]
        own[:, : len(kept)] = kept.T
    # The pooled covariance divides by the count less the number of classes.
    unit = np.sqrt(max(count - len(present), 1) / (count - 1))
    return _Learnt(metric._replace(unit=unit), present, metric.stretched(means) * unit, axes)
