"""`linear_model`: from responses, a formula and a table to a `LinearModel`."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ..._backend import Array
from ..._core.parts import split
from ..._inputs.arrays import as_float, receive_optional, working_type
from ..._inputs.checks import NanPolicy
from ..._inputs.datasets import DataSets
from ..._inputs.dispatch import entry_point
from ..._inputs.pairing import require_same_rows
from ..._inputs.read_data import read_data, receive_data
from .coding import CodedDesign
from .formula import evaluate
from .model import LinearModel
from .within import Within


@entry_point("x data weights", whole=True)
def linear_model(
    x: Any,
    formula: str,
    data: Any,
    *,
    within: Any = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> LinearModel:
    """State a factorial or repeated-measures model for each of many sets of responses.

    Needs the extra `formula`. A formula is Python code: never take one from an untrusted source.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Responses. Leading axes are independent data sets, which share the design.
    formula : str
        A right-hand side in formulaic's grammar, such as ``"block + dose * sex + age"`` or ``"1"``.
        A name that holds spaces goes in backticks. The intercept is always fitted.
    data : table, dict or None
        With n rows. Text, boolean and categorical columns are factors, and so is ``C(name)``.
    within : dict or table, optional
        For each repeated-measures factor, its label for each column of `x`. Each combination of
        their levels must label exactly one column.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a missing label, or a number in `x` or `data` that is not finite, is an error,
        gives its data set NaN, or drops its row.

    Returns
    -------
    LinearModel

    Notes
    -----
    The model is ``x = design @ coefficients + errors``, with rows of errors that are independent
    and normal, and have one covariance. It is the model of `manova` and `linear_test`.

    References
    ----------
    Mardia, Kent and Bibby (1979). *Multivariate Analysis*. Academic Press.

    Examples
    --------
    >>> x = [[1, 2, 4], [2, 2, 5], [3, 5, 5], [2, 4, 7], [2, 1, 2], [3, 4, 3], [1, 2, 3]]
    >>> data = {"group": list("aaaabbb")}
    >>> print(xc.linear_model(x, "group", data, within={"day": [0, 7, 14]}).anova())
    term       Pillai     F  df1  df2       p  partial eta^2
    group      0.3387  2.56    1    5   0.170          0.339
    day        0.8158  8.86    2    4  0.0339          0.816
    group:day  0.6087  3.11    2    4   0.153          0.609
    """
    if isinstance(data, Mapping):  # `entry_point` does not look inside a dictionary
        columns = {f"data[{name!r}]": column for name, column in data.items()}
        require_same_rows(x=x, weights=weights, **columns)
    given, frequencies = receive_data(x, "x"), receive_optional(weights, "weights")
    sets = read_data(given, weights=frequencies, rtol=rtol, nan_policy=nan_policy, fitted=False)
    be, xp, n = sets.be, sets.be.xp, given.shape[-2]

    # A row that no data set has needs no values. It brings no level and no cell if the shared
    # weights leave it out, or if there is no batch: else a data set's neighbours would decide.
    needed = counted = np.ones(n, bool)
    if sets.weights is not None and not be.is_traced(sets.weights):
        needed = be.to_numpy(xp.any(sets.weights[:, :, 0] > 0, axis=0))
        if not sets.batch and (needed.any() or sets.incomplete() is None):
            counted = needed
        elif sets.batch and frequencies is not None and len(frequencies.shape) == 1:
            shared = be.to_numpy(as_float(be, frequencies, sets.x.dtype))
            counted = shared > 0 if np.isfinite(shared).all() or needed.any() else counted
    repeats = partial(_shared_weights, sets)
    evaluated = evaluate(formula, data, counted, needed, repeats, allow_nan=nan_policy != "raise")
    design = CodedDesign(evaluated, rtol)
    repeated = None if within is None else Within(within, given, set(design.variables))

    # A row that `data` lacks counts as lacking its responses. The arrays are new either way.
    dtype, lacking = working_type(be, given), evaluated.lacking[:, None]
    parts = tuple(
        xp.where(be.asarray(lacking), math.nan, part) if lacking.any() else part * 1
        for part in split(be, given.parts, dtype)
    )
    return LinearModel(
        parts,
        None if frequencies is None else as_float(be, frequencies, dtype) * 1,
        formula,
        () if repeated is None else tuple(repeated.levels),
        given.bits,
        given.columns,
        design,
        repeated,
        nan_policy,
    )


def _shared_weights(data: DataSets, rows: Array) -> Array | None:
    """The weights of those rows, on the host; None if they are traced or differ among data sets."""
    if data.weights is None:
        return np.ones(len(rows))
    if data.be.is_traced(data.weights):
        return None
    weights = data.be.to_numpy(data.weights[:, :, 0])[:, rows]
    has_result = weights.any(axis=1)
    if data.invalid is not None:
        has_result &= ~data.be.to_numpy(data.invalid)
    weights = weights[has_result]
    if len(weights) == 0:
        return np.ones(len(rows))
    return weights[0] if (weights == weights[0]).all() else None
