"""scikit-learn's checks on data, keeping what the core learns from dtypes and column names."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from .._backend import HOST, Array
from .._inputs.arrays import receive
from .._inputs.checks import require
from .._inputs.columns import column_name
from .._inputs.labels import read_groups
from .._inputs.tables import columns_of, is_table


def fitting_rows(
    estimator: BaseEstimator, X: Any, *, reset: bool = True, least: int = 2, finite: bool = True
) -> Any:
    """`X` as an array; or a table as it came, since each of its columns has its own precision."""
    if columns_of(X) and X.ndim == 2:  # scikit-learn would not see the names in a DataArray
        X = X.to_pandas()
    if isinstance(X, np.ma.MaskedArray):  # scikit-learn would use the numbers under the mask
        require(
            HOST,
            np.ma.getmaskarray(X),
            lambda at: f"`X` has a masked entry at {at}. Impute it, or drop the row.",
        )
    try:
        array = validate_data(
            estimator, X, reset=reset, ensure_min_samples=least, ensure_all_finite=finite
        )
    except ValueError:
        if is_table(X) and finite:  # unless its names are at fault, say which column is
            validate_data(estimator, X, reset=reset, skip_check_array=True)
            given = receive(X, "X")
            require(
                HOST,
                ~np.isfinite(given.parts[0]),
                lambda at: (
                    f"`X` holds NaN or infinity at row {at[0]}, column "
                    f"{column_name(given, at[1])}. Impute it, or drop the row."
                ),
            )
        raise
    return X if is_table(X) and hasattr(estimator, "feature_names_in_") else array


def new_rows(estimator: BaseEstimator, X: Any, *, finite: bool = True) -> Any:
    check_is_fitted(estimator)
    return fitting_rows(estimator, X, reset=False, least=1, finite=finite)


def frequencies(sample_weight: Any, n: int, *, first: bool = True) -> Array | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(
            f"`sample_weight` must have shape ({n},), one for each row; got {weights.shape}."
        )
    check_non_negative(weights, "`sample_weight`")
    if first and not weights.any():
        raise ValueError("Every `sample_weight` is zero. Give some rows a positive weight.")
    return weights


def labelled_rows(
    estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any
) -> tuple[Any, Array, Array, Array | None]:
    """The rows, the classes that have any weight, each row's position among them, and weights."""
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    x = fitting_rows(estimator, X)
    check_consistent_length(x, y)
    # A series goes to the core whole, which keeps nullable integers as integers.
    labels = y if len(getattr(y, "shape", ())) == 1 else column_or_1d(y, warn=True)
    codes, classes, _ = read_groups(HOST, labels, len(x), name="y")
    assert_all_finite(classes, input_name="y")
    check_classification_targets(classes[codes])
    weights = frequencies(sample_weight, len(x))
    present = np.bincount(codes, weights) > 0
    if present.sum() < 2:
        raise ValueError("`y` has only one class with any weight. Give at least two classes.")
    return x, classes[present], np.maximum(np.cumsum(present) - 1, 0)[codes], weights
