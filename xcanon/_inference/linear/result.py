"""The record that every linear test returns."""

from typing import Any, NamedTuple

from ..._backend import Array, Backend, backend_of, static
from ..._inputs.checks import mark
from ..._inputs.to_table import Tabular, fields_of
from .summary import explained_share, format_table, term_labels


class LinearTest(Tabular):
    """The outcome of `manova`, `linear_test`, `hotelling`, or of the tests of a `LinearModel`.

    Each field has the shape of the batch, with a last axis for the `column_sets` or the `terms` if
    there are any. A data set that cannot be tested has NaN in all but `rank` and `count`.
    ``print`` shows up to 100 tests as a table.

    Attributes
    ----------
    statistic : array
        The criterion that `test` names, or Hotelling's T².
    f, df1, df2 : array
        Its F statistic and degrees of freedom. For normal errors the F law is exact if the rank or
        the hypothesis has one dimension. Otherwise it is an approximation, or Roy's upper bound.
    pvalue, log_pvalue : array
        From that law, or from a closer one if too few degrees of freedom are left for it; for
        Roy's test, from the exact law. The logarithm stays accurate where `pvalue` underflows.
    rank : array
        Dimensions of the responses that are left after the covariates; -1 for invalid input.
    count : array
        The number of rows used, or the sum of their weights.
    permutation_pvalue : array or None
        With `n_resamples`, the share of resamples whose statistic is at least as extreme.
    fwer_pvalue : array or None
        With `n_resamples` and a family, the share in which any member has as small a p-value.
    cluster : array or None
        With `adjacency`, the number of the member's cluster, from 0 in each family, or -1.
    cluster_pvalue : array or None
        The share of resamples in which any cluster has as great a mass; 1 outside clusters.
    adjusted_pvalue : array or None
        From `LinearModel.pairwise`, Holm's adjustment for the number of pairs.
    test : str
        The name of the criterion; "t2" for Hotelling's T².
    terms : tuple or None
        The names of a model's terms, or the pairs of levels that were compared.
    """

    statistic: Array
    f: Array
    df1: Array
    df2: Array
    pvalue: Array
    log_pvalue: Array
    rank: Array
    count: Array
    permutation_pvalue: Array | None = None
    fwer_pvalue: Array | None = None
    cluster: Array | None = None
    cluster_pvalue: Array | None = None
    adjusted_pvalue: Array | None = None
    test: str = static(default="t2")
    terms: tuple[Any, ...] | None = static(default=None)
    _sets: range | tuple[str, ...] | None = static(default=None, repr=False)

    @property
    def partial_eta_squared(self) -> Array:
        """The effect size, from 0 to 1.

        With s roots it is ``V / s`` for Pillai's trace, ``1 - Λ ** (1 / s)`` for Wilks's Λ,
        ``T / (T + s)`` for the Hotelling-Lawley trace, and ``θ / (1 + θ)`` for Roy's root. The
        Wald statistic of n rows in c groups stands for the trace ``T = statistic / (n - c)``.
        """
        be = backend_of(self.f)
        if self.test == "wald":
            rank = be.xp.astype(self.rank, self.f.dtype)
            hypothesis = self.df1 / be.xp.where(rank > 0, rank, 1.0)
            s, error = be.xp.minimum(rank, hypothesis), self.count - hypothesis - 1
            return explained_share(be, self.statistic, 1 / s, error)
        if self.test != "wilks":
            return explained_share(be, self.f, self.df1, self.df2)
        xp, regular = be.xp, self.statistic > 0
        rank = xp.astype(self.rank, self.f.dtype)
        s = xp.where(regular, xp.minimum(rank, self.df1 / rank), 1.0)
        share = -xp.expm1(xp.log(xp.where(regular, self.statistic, 1.0)) / s)
        return xp.where(regular, share, 1 - be.stop_gradient(self.statistic))

    def _columns(self) -> dict[str, Array]:
        return fields_of(self) | {"partial_eta_squared": self.partial_eta_squared}

    def _axes(self) -> dict[str, Any]:
        axes = {"column_set": self._sets, "term": self.terms and term_labels(self.terms)}
        return {name: labels for name, labels in axes.items() if labels is not None}

    def __str__(self) -> str:
        return format_table(self, self.test) or super().__repr__()

    def __repr__(self) -> str:
        return super().__repr__() if self.terms is None else str(self)


class Fields(NamedTuple):
    """The first fields of a `LinearTest`, which need no resampling."""

    statistic: Array
    f: Array
    df1: Array
    df2: Array
    pvalue: Array
    log_pvalue: Array
    rank: Array
    count: Array

    def blanked(self, be: Backend, untested: Array | None, invalid: Array | None) -> "Fields":
        """Data sets that are `untested` keep only their rank and count, and `invalid` ones none."""
        *of_test, rank, count = self
        return Fields(*mark(be, tuple(of_test), untested), *mark(be, (rank, count), invalid))

    def record(self, *of_resamples: Any, **others: Any) -> LinearTest:
        """With the record's further fields."""
        return LinearTest(*self, *of_resamples, **others)
