"""Ellison's rule, with a manifold learnt from each class."""

from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import PredefinedSplit, check_cv
from sklearn.utils import _safe_indexing, check_scalar

from .._backend import HOST, Array, RowMap, public, tree_map
from .._classify.manifolds.classifier import ManifoldClassifier
from .._classify.manifolds.prepared import centre_of
from .._classify.populations.classifier import PopulationClassifier
from .._core.factorize import factorize
from .._core.grouping import centre_groups
from .._core.moments import gram_of
from .._core.parts import difference
from .._core.shrinkage import has_too_few_rows
from .._core.sums import reciprocal
from .._core.wide_ridge import block_cholesky
from .._geometry.form import rank
from .._geometry.whitener import Whitener
from .._inputs.checks import check_choice
from .._inputs.dispatch import entry_point
from .._inputs.paired import read_grouped
from ._arguments import labelled_rows, new_rows

_SHRINKAGE = 0.001
"""The default, where there are rows enough."""


class _OptionTypeError(TypeError, ValueError):
    """An option has the wrong type. The error of scikit-learn's own estimators is both, too."""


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
    shrinkage : float, optional
        The share of each feature's variance that is added to its variance within classes. By
        default 0.001; but with too few rows, by the rule of `PopulationDiscriminant`, the
        covariance is shrunk as it is there.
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

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        max_components: int = 24,
        shrinkage: float | None = None,
        cv: Any = 5,
    ) -> None:
        self.n_components = n_components
        self.max_components = max_components
        self.shrinkage = shrinkage
        self.cv = cv

    @entry_point("X y sample_weight")
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the manifolds.

        Parameters
        ----------
        X : array or table, shape (n, p)
        y : array, shape (n,)
            Labels of at least two classes.
        sample_weight : array, shape (n,), optional
            Frequencies: a weight of 2 is the row twice. Weights that average less than 1 are
            scaled up.

        Returns
        -------
        self

        Examples
        --------
        >>> from xcanon.estimators import NearestManifoldClassifier
        >>> model = NearestManifoldClassifier(0, shrinkage=0)
        >>> model = model.fit([[0], [2], [7], [9]], ["low", "low", "high", "high"])
        >>> model.dims_
        array([0, 0])
        """
        try:
            self._check_options()
        except TypeError as error:
            raise _OptionTypeError(*error.args) from None
        x, self.classes_, codes, weights = labelled_rows(self, X, y, sample_weight)
        weights = np.ones(len(codes)) if weights is None else weights
        # The rule does not depend on their scale, and each fold needs a count above 1.
        weights = weights / min(weights[weights > 0].mean(), 1.0)
        splitter = self._splitter(codes, weights)
        # A manifold that fills the span of the data would be nearest to every row.
        spanned = int(rank(x, weights=weights))
        most, shrinkage = max(spanned - 1, 0), self.shrinkage
        if shrinkage is None and not has_too_few_rows(spanned, weights.sum() - len(self.classes_)):
            shrinkage = _SHRINKAGE
        self.cv_scores_ = None
        if self.n_components == "auto":
            most = min(self.max_components, most)
            self.cv_scores_ = _accuracies(x, codes, weights, splitter, shrinkage, most)
            self.n_components_ = int(np.argmax(self.cv_scores_.round(12)))
        else:
            self.n_components_ = min(int(self.n_components), most)
        learnt = _learn(x, codes, weights, shrinkage, self.n_components_)
        self._metric = learnt.metric
        self._manifolds = ManifoldClassifier(learnt.axes, offsets=learnt.means)
        self.dims_ = self._manifolds.dims
        return self

    def squared_distances(self, X: Any) -> Array:
        """Squared Mahalanobis distances to the manifolds.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n, c)

        Examples
        --------
        >>> from xcanon.estimators import NearestManifoldClassifier
        >>> model = NearestManifoldClassifier(0, shrinkage=0)
        >>> model = model.fit([[0], [2], [7], [9]], ["low", "low", "high", "high"])
        >>> model.squared_distances([[4]]).round(9)
        array([[8. , 4.5]])
        """
        x = new_rows(self, X)
        return self._manifolds.squared_distances(self._metric.whiten(x))

    def decision_function(self, X: Any) -> Array:
        """Minus the squared distances; for two classes, how much nearer the second is.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n, c), or (n,) for two classes

        Examples
        --------
        >>> from xcanon.estimators import NearestManifoldClassifier
        >>> model = NearestManifoldClassifier(0, shrinkage=0)
        >>> model = model.fit([[0], [2], [7], [9]], ["low", "low", "high", "high"])
        >>> model.decision_function([[4]]).round(9)
        array([3.5])
        """
        scores = -self.squared_distances(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> Array:
        """The class of the nearest manifold, the first on ties.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n,)

        Examples
        --------
        >>> from xcanon.estimators import NearestManifoldClassifier
        >>> model = NearestManifoldClassifier(0, shrinkage=0)
        >>> model = model.fit([[0], [2], [7], [9]], ["low", "low", "high", "high"])
        >>> model.predict([[4], [5]]).tolist()
        ['low', 'high']
        """
        nearest = self.squared_distances(X).argmin(axis=1)
        return self.classes_[nearest]

    def _check_options(self) -> None:
        if isinstance(self.n_components, str):
            check_choice(self.n_components, "n_components", ("auto",))
        else:
            check_scalar(self.n_components, "n_components", Integral, min_val=0)
        check_scalar(self.max_components, "max_components", Integral, min_val=0)
        share = 0 if self.shrinkage is None else check_scalar(self.shrinkage, "shrinkage", Real)
        if not 0 <= share < np.inf:
            raise ValueError(f"`shrinkage` must be finite and not negative; got {share}.")

    def _splitter(self, codes: Array, weights: Array) -> Any:
        cv = 5 if self.cv is None else self.cv
        if not isinstance(cv, Integral):
            return check_cv(cv, codes, classifier=True)
        check_scalar(cv, "cv", Integral, min_val=2)
        # StratifiedKFold would refuse classes that are smaller than the number of folds.
        return PredefinedSplit(np.argsort(np.lexsort((codes, weights == 0))) % cv)


def _accuracies(
    x: Any, codes: Array, weights: Array, splitter: Any, shrinkage: float | None, most: int
) -> Array:
    """Held-out accuracy for the dimensions 0 to `most`, from one fit for each fold."""
    hits, tried = np.zeros(most + 1), 0.0
    for train, test in splitter.split(x, codes):
        if weights[train].sum() < 2:
            continue
        learnt = _learn(_safe_indexing(x, train), codes[train], weights[train], shrinkage, most)
        nearest = learnt.nearest_by_dimension(_safe_indexing(x, test))
        hits += weights[test] @ (nearest == codes[test, None])
        tried += weights[test].sum()
    return hits / (tried or 1.0)


def _within_classes(x: Any, codes: Array, weights: Array, shrinkage: float, df: float) -> Whitener:
    """The pooled covariance, plus the share `shrinkage` of each variance over all the rows."""
    c = codes.max() + 1
    data, groups = read_grouped(
        x, codes, c, fitted=True, weights=weights, ridge=shrinkage, rtol=None, nan_policy="raise"
    )
    total = factorize(HOST, data.x, data.weights, data.ridge, data.tolerance)
    data.validate_rank(total.rank)
    residuals = centre_groups(HOST, data.x, data.weights, groups.codes, c).rows
    if total.root.is_dense:
        transform = total.transform
        added, unused = total.length.mT * transform, np.all(transform == 0, axis=1)[0]
        gram = gram_of(HOST, residuals, data.weights, RowMap(scale=total.scale, matrix=transform))
        gram += shrinkage * added.mT @ added + np.diag(unused)
        # A direction that varies only between classes gets a variance just above rounding.
        least = np.finfo(gram.dtype).eps ** 0.75
        if np.any(np.linalg.eigvalsh(gram) < least):
            gram = gram + least * np.eye(gram.shape[-1], dtype=gram.dtype)
        upper, inverse = HOST.cholesky(gram)
        root = upper @ total.loadings
        within = total.with_root(transform=transform @ inverse, loadings=root, scatter_root=root)
    else:
        per_length = total.scale * reciprocal(HOST, total.length, total.length > 0)
        rows = residuals * np.sqrt(weights[:, None], dtype=residuals.dtype) * per_length
        within = total._replace(root=block_cholesky(HOST, rows, total.root.ridge, total.length))
    within = within.with_location(count=np.full_like(within.count, df + 1))
    within, origin = tree_map(lambda array: array[0].copy(), (within, data.origin))
    return Whitener(within, None, origin, int(within.rank), data.columns)


class _Shrunk(NamedTuple):
    """Whitens by the shrunk covariance of a population classifier."""

    classifier: PopulationClassifier

    @public
    def whiten(self, x: Any) -> Array:
        rows, problem, _ = self.classifier._read(x, 1, None, "raise")
        covariance, _, null_space, means, _ = problem.fit
        gaps = difference(HOST, rows.parts, centre_of(HOST, means.fitted))
        z = covariance.whiten_differences(HOST, gaps)
        # What is constant within classes gets the default share of its variance over all rows.
        return z if null_space is None else np.c_[z, gaps @ null_space.axes / _SHRINKAGE**0.5]


class _Learnt(NamedTuple):
    metric: Whitener | _Shrunk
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


def _learn(
    x: Any, codes: Array, weights: Array, shrinkage: float | None, dimension: int
) -> _Learnt:
    """A `shrinkage` of None is estimated, if there are more rows than classes."""
    present, count = np.unique(codes[weights > 0]), weights.sum()
    members = [np.flatnonzero((codes == code) & (weights > 0)) for code in present]
    metric: Whitener | _Shrunk
    if shrinkage is None and count > len(present) + 0.5:
        groups = np.where(weights > 0, codes, present[0])
        shrunk = PopulationClassifier.from_samples(x, groups, weights=weights, ridge="auto")
        metric = _Shrunk(shrunk)
    else:
        shrinkage = _SHRINKAGE if shrinkage is None else float(shrinkage)
        metric = _within_classes(x, codes, weights, shrinkage, max(count - len(present), 1))
    z = metric.whiten(x)
    eps, z = np.finfo(z.dtype).eps, z.astype(np.float64, copy=False)
    means = np.stack([np.average(z[rows], axis=0, weights=weights[rows]) for rows in members])
    axes = np.zeros((len(present), z.shape[1], dimension))
    for own, rows, mean in zip(axes, members, means, strict=True) if dimension else ():
        gaps = (z[rows] - mean) * np.sqrt(weights[rows] / count)[:, None]
        _, lengths, directions = np.linalg.svd(gaps, full_matrices=False)
        kept = directions[lengths > eps**0.5][:dimension]
        own[:, : len(kept)] = kept.T
    return _Learnt(metric, present, means, axes)
