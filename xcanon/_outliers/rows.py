"""What the method `test` of either model takes, and what it gives."""

from typing import NamedTuple

from .._backend import Array, Backend


class Rows(NamedTuple):
    """Rows to test: the model's own, or new ones."""

    x: Array  # (b, m, p)
    stored: Array | None  # the rounding that the entries had when they arrived, if it matters
    weights: Array | None = None  # (b, m, 1), of the model's own rows in its fit; None for all 1
    held_out: Array | None = (
        None  # (b, m): their squared residuals from components fitted without them
    )
    missing: Array | None = None  # (b, m, p): flags for the entries that new rows lack

    @property
    def own(self) -> bool:
        return isinstance(self, OwnRows)

    @property
    def all_fitted(self) -> bool:
        return self.own and self.weights is None

    def fitted(self, be: Backend) -> Array:
        """Flags that broadcast to ``(b, m)``, for the rows that took part in the fit."""
        return be.full((1, 1), self.own) if self.weights is None else self.weights[:, :, 0] > 0


class OwnRows(Rows):
    """The rows from which the model was fitted. Those with no weight are tested as new."""

    __slots__ = ()


class Tests(NamedTuple):
    """The fields of `Outliers` that have an entry for each row."""

    squared_mahalanobis: Array
    pvalue: Array
    log_pvalue: Array
    off_span: Array
    drop: Array
    squared_residual: Array | None = None
    residual_pvalue: Array | None = None
