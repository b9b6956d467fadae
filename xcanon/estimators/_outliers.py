"""Outliers by the exact laws of the Mahalanobis distance."""

import math
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.metaestimators import available_if

from .._backend import HOST, Array
from .._fit import fit
from .._geometry.whitener import Whitener
from .._inputs.arrays import receive
from .._inputs.checks import check_choice
from .._inputs.dispatch import entry_point
from .._laws.distances import centered_leverage, new_centered_leverage
from .._laws.limits import leverage_law, squared_limit
from .._outliers.component_model import ComponentModel
from .._outliers.outliers import check_options, is_robust, outliers
from .._outliers.reference import against_reference, fit_rows, of_own_rows
from .._outliers.robust_fit import fit_inliers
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
    n_components : int, optional
        Model the data by so many principal components of the standardised columns, and test each
        row's distance both within them and from them, as `xcanon.outliers` does.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "marginalize"}
        With "marginalize", incomplete rows are left out of the fit, and each is scored on the
        variables that it has. One with none has a NaN score and is not flagged. Not with
        `n_components`.

    Attributes
    ----------
    limit_ : float
        The squared Mahalanobis distance beyond which a complete row is flagged. With
        `n_components` it is within the components, and a row may be flagged for its residual too.
    offset_ : float
        ``log(alpha)``, the same limit on the scale of the scores.
    log_pvalues_ : array, shape (n,)
        Of the fitted rows, without `novelty`, and finite like `score_samples`. A row that is not
        among the inliers is judged as a new row.
    inliers_ : array of bool, shape (n,)
        The rows that were fitted: all but those of weight 0 and those that a robust fit left out.
    whitener_ : xcanon.Whitener or None
        The fit of the inliers; None with `n_components`.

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
        n_components: int | None = None,
        rtol: float | None = None,
        nan_policy: Literal["raise", "marginalize"] = "raise",
    ) -> None:
        self.alpha = alpha
        self.novelty = novelty
        self.robust = robust
        self.n_components = n_components
        self.rtol = rtol
        self.nan_policy = nan_policy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.nan_policy == "marginalize"
        return tags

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
        check_choice(self.nan_policy, "nan_policy", ("raise", "marginalize"))
        check_options(self.n_components, self.nan_policy)
        x = fitting_rows(self, X, finite=self.nan_policy == "raise")
        route = self._fit_whitener if self.n_components is None else self._fit_components
        weights = frequencies(sample_weight, len(x))
        log_p = route(x, weights, robust=is_robust(self.robust, new=self.novelty))
        self.offset_ = math.log(self.alpha)
        if log_p is not None:
            if (absent := np.isnan(log_p)).any():
                log_p = np.where(absent, self._as_new(x), log_p)
            self.log_pvalues_ = self._finite(log_p)
        return self

    def _fit_whitener(self, x: Any, weights: Array | None, *, robust: bool) -> Array | None:
        """Fit all the variables. Without `novelty`, return the inliers' log p-values."""
        options: dict[str, Any] = {"rtol": self.rtol}
        if self.nan_policy == "marginalize":
            options["nan_policy"] = "omit"
            complete = np.isfinite(receive(x, "X").parts[0]).all(axis=1)
            weights = complete if weights is None else complete * weights
        if robust:
            found = fit_inliers(x, warns=self.robust is not None, weights=weights, **options)
            whitener, self.inliers_ = found.whitener, found.inliers
            weights = self.inliers_ if weights is None else self.inliers_ * weights
        else:
            whitener = fit(x, weights=weights, **options)
            self.inliers_ = np.ones(len(x), bool) if weights is None else weights > 0
        self._law = leverage_law(whitener, new=self.novelty)
        self.limit_ = squared_limit(self._law, self.alpha)
        self.whitener_: Whitener | None = whitener
        if self.novelty:
            return None
        return outliers(x, robust=False, weights=weights, **options).log_pvalue

    def _fit_components(self, x: Any, weights: Array | None, *, robust: bool) -> Array | None:
        """The same for a model of principal components."""
        given, k = receive(x, "X"), self.n_components
        options: dict[str, Any] = {"weights": weights, "rtol": self.rtol, "nan_policy": "raise"}
        warns = self.robust is not None
        fitted = fit_rows(given, None, robust=robust, warns=warns, n_components=k, **options)
        count, rank = (size.item() for size in fitted.model.sizes(HOST))
        if rank < 1 or count < rank + 2.5:
            raise ValueError(
                f"The data have {count:g} rows and {rank:g} components, so their distances have no "
                "law to set a limit by. That takes a variable that is not constant, and 3 more "
                "rows than components."
            )
        self._law = (new_centered_leverage if self.novelty else centered_leverage)(count, int(rank))
        squared_limit(self._law, self.alpha)  # checks `alpha`
        exact = isinstance(fitted.model, ComponentModel) and fitted.model.exact.item()
        each = self.alpha if exact else 1 - math.sqrt(1 - self.alpha)
        self.limit_, self.whitener_ = squared_limit(self._law, each), None
        self._reference, self.inliers_ = fitted.reference(), fitted.inliers()
        return None if self.novelty else of_own_rows(fitted, given)[0].log_pvalue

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
        x = new_rows(self, X, finite=self.nan_policy == "raise")
        return self._finite(self._as_new(x))

    def _as_new(self, x: Any) -> Array:
        if self.whitener_ is None:
            return against_reference(self._reference, receive(x, "X"), "raise").log_pvalue
        if self.rtol is None and self.nan_policy == "raise":  # which spares the drops
            law = self._law if self.novelty else leverage_law(self.whitener_, new=True)
            return law.logsf(self.whitener_.centered_leverage(x))
        return outliers(self.whitener_, x, nan_policy=self.nan_policy).log_pvalue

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
