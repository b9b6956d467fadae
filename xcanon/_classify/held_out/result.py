"""The record that `cross_validate` returns."""

from typing import Any

from ..._backend import Array, backend_of, static
from ..._inputs.to_table import Tabular, fields_of
from ..populations.class_labels import ClassLabels


class CrossValidation(Tabular):
    """How well the population classifier does on rows that it was not fitted to.

    With `column_sets`, the batch axes end with one for the sets.

    Attributes
    ----------
    accuracy : array, shape (...)
        Balanced: the mean over classes of the share of their rows that is right.
    confusion : array, shape (..., c, c)
        Counts, or sums of weights, with the true class in rows and the predicted one in columns.
    distances : array, shape (..., c, c)
        Cross-validated squared Mahalanobis distances (crossnobis), averaged over the folds that
        hold both classes. Their mean is 0 for equal classes. NaN for "loo".
    permutation_pvalue : array, shape (...), or None
        Of the accuracy, with `n_resamples`.
    fwer_pvalue : array, shape (...), or None
        Corrected by the largest accuracy in the family, with `family_axis` or `column_sets`.
    """

    accuracy: Array
    confusion: Array
    distances: Array
    permutation_pvalue: Array | None
    fwer_pvalue: Array | None
    _positions: Array
    _labels: ClassLabels = static()
    _sets: range | tuple[str, ...] | None = static()

    @property
    def classes(self) -> Array:
        """The sorted labels ``(c,)``. Those that are not numbers come as NumPy."""
        return self._labels.table(backend_of(self._positions))[0]

    @property
    def predictions(self) -> Array:
        """The label ``(..., n)`` that each row got while it was held out.

        A row that is absent or omitted gets a value that is no class, as from `predict`.
        """
        return self._labels.at(backend_of(self._positions), self._positions + 0)

    def _columns(self) -> dict[str, Array]:
        return fields_of(self, without=("confusion", "distances"))

    def _axes(self) -> dict[str, Any]:
        return {} if self._sets is None else {"column_set": self._sets}
