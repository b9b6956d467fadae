"""Outliers by the exact laws of the Mahalanobis distance."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.metaestimators import available_if

from .._backend import Array
from .._geometry.fit import fit
from .._inference.outliers import is_robust, outliers
from .._inputs.dispatch import entry_point
from .._laws.limits import leverage_law, squared_limit
from .._robust.fit import robust_fit
from ._arguments import fitting_rows, frequencies, new_rows


def _for_new_rows(detector: "OutlierDetector") -> bool:
    if not detector.novelty:
        raise AttributeError("Scoring new rows needs novelty=True. Otherwise use `fit_predict`.")
    return True


def _for_fitted_rows(detector: "OutlierDetector") -> bool:
    if detector.novelty:
        raise AttributeError("`fit_predict` needs novelty=False. Otherwise use `predict`.")
    return True


class OutlierDetector(OutlierMixin, BaseEstimator):
    """Flag the rows whose Mahalanobis distance is too large for normal data.

    The limits are exact at any sample size, and do not depend on units or coordinates. The fitted
    rows are judged by a robust fit, so that outliers cannot hide one another.

    Parameters
    ----------
    alpha : float
        The chance that one row of normal data is flagged.
    novelty : bool
        If false, `fit_predict` judges the fitted rows, by the Beta law. If true, `predict`,
        `score_samples` and `decision_function` judge new rows, by the F law; a row that breaks a
        linear relation of the fitted data is always flagged.
    robust : bool, optional
        Whether to fit only the inliers of `xcanon.robust_fit`, or every row. By default the fit is
        robust unless `novelty` is true, for then the fitted rows are taken to be a sound reference.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.

    Attributes
    ----------
    limit_ : float
        The squared Mahalanobis distance beyond which a row is flagged.
    offset_ : float
        ``log(alpha)``, the same limit on the scale of the scores.
    log_pvalues_ : array, shape (n,)
        Of the fitted rows, without `novelty`, and finite like `score_samples`. A row that is not
        among the inliers is judged as a new row.
    inliers_ : array of bool, shape (n,)
        The rows that were fitted: all but those of weight 0 and those that a robust fit left out.
    whitener_ : xcanon.Whitener

    Examples
    --------
    >>> from xcanon.estimators import OutlierDetector
    >>> x = np.random.default_rng(0).standard_normal((50, 2))
    >>> OutlierDetector(novelty=True).fit(x).predict([[1, 1], [0, 9]])
    array([ 1, -1])
    """

    def __init__(
        self,
        alpha: float = 0.05,
        *,
        novelty: bool = False,
        robust: bool | None = None,
        rtol: float | None = None,
    ) -> None:
        self.alpha = alpha
        self.novelty = novelty
        self.robust = robust
        self.rtol = rtol

    @entry_point("X sample_weight")
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mean, the covariance and the limit.

        Parameters
        ----------
        X : array or table, shape (n, p)
        y : None
            Ignored.
        sample_weight : array, shape (n,), optional
            Frequencies: a weight of 2 is the row twice.

        Returns
        -------
        self

        Examples
        --------
        >>> from xcanon.estimators import OutlierDetector
        >>> model = OutlierDetector(novelty=True).fit([[-1], [0], [1]])
        >>> round(float(model.limit_), 1)
        24.7
        """
        x = fitting_rows(self, X)
        weights = frequencies(sample_weight, len(x))
        if is_robust(self.robust, new=self.novelty):
            found = robust_fit(x, weights=weights, rtol=self.rtol)
            whitener, self.inliers_ = found.whitener, found.inliers
            weights = self.inliers_ if weights is None else self.inliers_ * weights
        else:
            whitener = fit(x, weights=weights, rtol=self.rtol)
            self.inliers_ = np.ones(len(x), bool) if weights is None else weights > 0
        self._law = leverage_law(whitener, new=self.novelty)
        self.limit_, self.offset_ = squared_limit(self._law, self.alpha), math.log(self.alpha)
        self.whitener_ = whitener
        if not self.novelty:
            log_p = outliers(x, robust=False, weights=weights, rtol=self.rtol).log_pvalue
            if (absent := np.isnan(log_p)).any():
                new_law = leverage_law(whitener, new=True)
                log_p = np.where(absent, new_law.logsf(whitener.centered_leverage(x)), log_p)
            self.log_pvalues_ = self._finite(log_p)
        return self

    @available_if(_for_fitted_rows)
    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and judge the fitted rows. Only without `novelty`.

        Parameters
        ----------
        X : array or table, shape (n, p)
        y : None
            Ignored.
        sample_weight : array, shape (n,), optional
            Frequencies: a weight of 2 is the row twice.

        Returns
        -------
        array of int, shape (n,)
            -1 for each outlier, and 1 for the other rows.

        Examples
        --------
        >>> from xcanon.estimators import OutlierDetector
        >>> OutlierDetector().fit_predict([[0], [1], [2], [1], [30]])
        array([ 1,  1,  1,  1, -1])
        """
        self.fit(X, sample_weight=sample_weight)
        return np.where(self.log_pvalues_ < self.offset_, -1, 1)

    @available_if(_for_new_rows)
    def score_samples(self, X: Any) -> Array:
        """The log of each new row's p-value. Only with `novelty`.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n,)
            A row that breaks a linear relation has a p-value of 0. Its score is -1000 times the
            number of fitted rows, which is finite and below that of every other row.

        Examples
        --------
        >>> from xcanon.estimators import OutlierDetector
        >>> model = OutlierDetector(novelty=True).fit([[-1], [0], [1]])
        >>> np.exp(model.score_samples([[0], [2]])).round(2)
        array([1.  , 0.23])
        """
        x = new_rows(self, X)
        return self._finite(self._law.logsf(self.whitener_.centered_leverage(x)))

    def _finite(self, log_p: Array) -> Array:
        # A tail falls like a power, under n / 2, of a number whose logarithm is above -745.
        return np.maximum(log_p, -1000 * self._law.n)

    @available_if(_for_new_rows)
    def decision_function(self, X: Any) -> Array:
        """``log(pvalue / alpha)``, which is negative for an outlier. Only with `novelty`.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n,)

        Examples
        --------
        >>> from xcanon.estimators import OutlierDetector
        >>> model = OutlierDetector(novelty=True).fit([[-1], [0], [1]])
        >>> model.decision_function([[0], [9]]) < 0
        array([False,  True])
        """
        return self.score_samples(X) - self.offset_

    @available_if(_for_new_rows)
    def predict(self, X: Any) -> Array:
        """Judge new rows. Only with `novelty`.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array of int, shape (n,)
            -1 for each outlier, and 1 for the other rows.

        Examples
        --------
        >>> from xcanon.estimators import OutlierDetector
        >>> model = OutlierDetector(novelty=True).fit([[-1], [0], [1]])
        >>> model.predict([[0], [9]])
        array([ 1, -1])
        """
        return np.where(self.decision_function(X) < 0, -1, 1)
