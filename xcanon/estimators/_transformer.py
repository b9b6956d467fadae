"""Whitened or canonical coordinates as a step of a pipeline."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from .._backend import Array
from .._fit import fit
from .._geometry.whitener import Whitener
from .._inputs.checks import RidgeOption, check_choice, is_auto, refuse_auto
from .._inputs.dispatch import entry_point
from .._streaming.fit_chunks import Stream
from ._arguments import fitting_rows, frequencies, new_rows


class CanonicalTransformer(TransformerMixin, BaseEstimator):
    """Map rows to coordinates in which Euclidean distance does not depend on the features' units.

    Parameters
    ----------
    coordinates : {"whitened", "canonical"}
        "whitened" is `xcanon.whiten`: each feature keeps its column and its name, and is made
        uncorrelated with those before it, with variance 1, or 0 if it adds nothing. "canonical"
        is the first `rank_` columns of `xcanon.canonical_form`, which no affine map of the
        features changes. Its axes are set by the last fitted rows, so their order matters.
    ridge : float or "auto"
        A number multiplies the variances by ``1 + ridge``, and "auto" shrinks the correlations by
        Ledoit and Wolf's share. Wide data need a ridge, which goes only with "whitened". "auto"
        does not go with `partial_fit`.
    reg_covar : float or array, shape (p,)
        A variance in the units of the features, added to the diagonal of the covariance. It tames
        constant and nearly constant features, and goes only with "whitened".
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.

    Attributes
    ----------
    whitener_ : xcanon.Whitener
    mean_ : array, shape (p,)
    rank_ : int
    n_samples_seen_ : float
        The number of rows, or the sum of their weights.

    Examples
    --------
    >>> from xcanon.estimators import CanonicalTransformer
    >>> CanonicalTransformer().fit_transform([[1, 10], [2, 20], [3, 30]]).round(9) + 0
    array([[-1.,  0.],
           [ 0.,  0.],
           [ 1.,  0.]])
    """

    def __init__(
        self,
        coordinates: Literal["whitened", "canonical"] = "whitened",
        *,
        ridge: RidgeOption = 0.0,
        reg_covar: Any = 0.0,
        rtol: float | None = None,
    ) -> None:
        self.coordinates = coordinates
        self.ridge = ridge
        self.reg_covar = reg_covar
        self.rtol = rtol

    @entry_point("X sample_weight")
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the coordinates afresh.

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
        >>> from xcanon.estimators import CanonicalTransformer
        >>> model = CanonicalTransformer().fit([[1], [3], [5]])
        >>> model.mean_, model.rank_
        (array([3.]), 1)
        """
        x, weights = self._read(X, sample_weight, reset=True, least=2)
        if self._stream is None:
            options = {"ridge": self.ridge, "reg_covar": self.reg_covar, "rtol": self.rtol}
            return self._set_fitted(fit(x, weights=weights, **options))
        oriented = self.coordinates == "canonical"
        return self._set_fitted(self._stream.fit_first(x, weights, oriented=oriented))

    @entry_point("X sample_weight")
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, in bounded memory: the result is `fit` of all so far, once there are two.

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
        >>> from xcanon.estimators import CanonicalTransformer
        >>> model = CanonicalTransformer().fit([[1], [3], [5]])
        >>> model.partial_fit([[7]]).mean_.round(9)
        array([4.])
        """
        remedy = "Use `fit`, or start afresh with a number as `ridge`."
        refuse_auto(self.ridge, "`partial_fit` does not keep them", remedy)
        x, weights = self._read(X, sample_weight, reset=not hasattr(self, "_stream"), least=1)
        if self._stream is None:
            raise ValueError(f"`ridge` was 'auto' for the rows so far, which are gone. {remedy}")
        self._stream.read_all("X", x, weights)
        return self._set_fitted(self._stream.finish()) if self._stream.n > 1 else self

    def transform(self, X: Any) -> Array:
        """The coordinates of the rows.

        Parameters
        ----------
        X : array or table, shape (n, p)

        Returns
        -------
        array, shape (n, p) if whitened, or (n, rank) if canonical

        Examples
        --------
        >>> from xcanon.estimators import CanonicalTransformer
        >>> model = CanonicalTransformer().fit([[1], [3], [5]])
        >>> model.transform([[7]]).round(9)
        array([[2.]])
        """
        x = new_rows(self, X)
        if self.coordinates == "whitened":
            return self.whitener_.whiten(x)
        return self.whitener_.canonical_form(x)[:, : self.rank_]

    def inverse_transform(self, X: Any) -> Array:
        """The rows in the span of the fitted data that have these coordinates.

        Parameters
        ----------
        X : array, shape (n, p) if whitened, or (n, rank) if canonical

        Returns
        -------
        array, shape (n, p)

        Examples
        --------
        >>> from xcanon.estimators import CanonicalTransformer
        >>> model = CanonicalTransformer().fit([[1], [3], [5]])
        >>> model.inverse_transform([[2]]).round(9)
        array([[7.]])
        """
        check_is_fitted(self)
        z = check_array(X, ensure_min_features=0)
        if z.shape[1] != self._n_features_out:
            raise ValueError(
                f"`X` must have the {self._n_features_out} columns that `transform` gives; "
                f"got {z.shape[1]}."
            )
        if self.coordinates == "whitened":
            return self.whitener_.unwhiten(z)
        dropped = len(self.whitener_.singular_values) - self.rank_
        return self.whitener_.from_canonical(np.pad(z, ((0, 0), (0, dropped))))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The features' own names if whitened; else "canonicaltransformer0" and so on.

        Parameters
        ----------
        input_features : list of str, optional
            The names of the features, if the fit had none.

        Returns
        -------
        array of str

        Examples
        --------
        >>> from xcanon.estimators import CanonicalTransformer
        >>> model = CanonicalTransformer().fit([[1], [3], [5]])
        >>> model.get_feature_names_out(["height"]).tolist()
        ['height']
        """
        whitened = self.coordinates == "whitened"
        naming = OneToOneFeatureMixin if whitened else ClassNamePrefixFeaturesOutMixin
        return naming.get_feature_names_out(self, input_features)

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_ if self.coordinates == "whitened" else self.rank_

    def _read(self, X: Any, sample_weight: Any, *, reset: bool, least: int) -> tuple[Any, Any]:
        check_choice(self.coordinates, "coordinates", ("whitened", "canonical"))
        if self.coordinates == "canonical" and (self.ridge or np.any(self.reg_covar)):
            raise ValueError(
                "Canonical coordinates are not defined with a `ridge` or `reg_covar`, which give "
                'up affine invariance. Use coordinates="whitened", or neither.'
            )
        x = fitting_rows(self, X, reset=reset, least=least)
        weights = frequencies(sample_weight, len(x), first=reset)
        if reset:
            auto = is_auto(self.ridge)
            self._stream = (
                None if auto else Stream("raise", self.ridge, self.rtol, "X", self.reg_covar)
            )
        if self._stream is None:
            return x, weights
        for name in ("ridge", "reg_covar", "rtol"):
            if not np.array_equal(first := self._stream.options[name], getattr(self, name)):
                raise ValueError(
                    f"`{name}` was {first} for the rows so far, and is now {getattr(self, name)}. "
                    "Set it back to go on with `partial_fit`, or start afresh with `fit`."
                )
        return x, weights

    def _set_fitted(self, whitener: Whitener) -> Self:
        self.whitener_, self.mean_, self.rank_ = whitener, whitener.mean, int(whitener.rank)
        self.n_samples_seen_ = float(whitener.count)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "whitener_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
