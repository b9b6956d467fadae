"""Linear discriminant analysis that allows for the error of its own estimates."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from .._backend import HOST, Array
from .._classify.by_class import read_priors, receive_by_class
from .._classify.populations.classifier import PopulationClassifier
from .._inputs.checks import RidgeOption
from .._inputs.dispatch import entry_point
from .._inputs.pairing import require_class_order
from ._arguments import labelled_rows, new_rows


class PopulationDiscriminant(ClassifierMixin, BaseEstimator):
    """Classify into normal populations with one covariance, all estimated from the samples.

    The probabilities are Student t predictive ones, which allow for the error of the means and of
    the covariance. `predict` takes the most probable class, so it can differ from Ellison's rule,
    which is ``classifier_.predict``. Collinear and constant features need no treatment.

    Parameters
    ----------
    priors : array, shape (c,), optional
        The frequencies of `classes_` among new rows, on any scale. By default, as in the fit.
    ridge : float or "auto", optional
        A number multiplies the pooled variances by ``1 + ridge``, and "auto" shrinks the
        correlations by Ledoit and Wolf's share. By default that is done if the rows are too few.
    reg_covar : float or array, shape (p,)
        A variance in the units of the features, added to the diagonal of the pooled covariance.
    design : array, shape (c, q), optional
        Restricts the true means to ``design @ coefficients``, in the order of `classes_`.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.

    Attributes
    ----------
    classes_, priors_ : array, shape (c,)
    means_ : array, shape (c, p)
        Fitted to the design, if there is one.
    shrinkage_ : float
        The share by which the correlations were shrunk, or 0.
    classifier_ : xcanon.PopulationClassifier
        Its classes are positions in `classes_`.

    Examples
    --------
    >>> from xcanon.estimators import PopulationDiscriminant
    >>> model = PopulationDiscriminant().fit([[0], [2], [7], [9]], ["low", "low", "high", "high"])
    >>> model.predict([[3], [6]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        *,
        priors: Any = None,
        ridge: RidgeOption | None = None,
        reg_covar: Any = 0.0,
        design: Any = None,
        rtol: float | None = None,
    ) -> None:
        self.priors = priors
        self.ridge = ridge
        self.reg_covar = reg_covar
        self.design = design
        self.rtol = rtol

    @entry_point("X y sample_weight")
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Estimate the means and the pooled covariance.

        Parameters
        ----------
        X : array or table, shape (n, p)
        y : array, shape (n,)
            Labels of at least two classes.
        sample_weight : array, shape (n,), optional
            Frequencies: a weight of 2 is the row twice.

        Returns
        -------
        self

        Examples
        --------
        >>> from xcanon.estimators import PopulationDiscriminant
        >>> model = PopulationDiscriminant().fit([[0], [2], [7], [9]], ["a", "a", "b", "b"])
        >>> model.means_
        array([[1.],
               [8.]])
        """
        x, self.classes_, codes, weights = labelled_rows(self, X, y, sample_weight)
        priors = np.bincount(codes, weights) if self.priors is None else self.priors
        given = receive_by_class(priors, "priors", self.classes_.tolist())
        if given is None or len(given.shape) > 1:
            raise ValueError("`priors` must be one vector, with a frequency for each class.")
        priors = read_priors(HOST, given, np.float64)[0]
        self.priors_ = priors / priors.sum()
        require_class_order(self.design, "design", self.classes_.tolist())
        self.classifier_ = PopulationClassifier.from_samples(
            x,
            codes,
            weights=weights,
            ridge=self.ridge,
            reg_covar=self.reg_covar,
            design=self.design,
            rtol=self.rtol,
        )
        self.means_ = self.classifier_.fitted_means
        self.shrinkage_ = float(self.classifier_.shrinkage)
        return self

    def predict_proba(self, X: Any) -> Array:
        """The posterior probability of each of `classes_`.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n, c)

        Examples
        --------
        >>> from xcanon.estimators import PopulationDiscriminant
        >>> model = PopulationDiscriminant().fit([[0], [2], [7], [9]], ["a", "a", "b", "b"])
        >>> model.predict_proba([[4.5]]).round(9)
        array([[0.5, 0.5]])
        """
        x = new_rows(self, X)
        return self.classifier_.predict_proba(x, priors=self.priors_)

    def predict(self, X: Any) -> Array:
        """The most probable class, the first on ties.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n,)

        Examples
        --------
        >>> from xcanon.estimators import PopulationDiscriminant
        >>> model = PopulationDiscriminant().fit([[0], [2], [7], [9]], ["a", "a", "b", "b"])
        >>> model.predict([[4], [5]]).tolist()
        ['a', 'b']
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
