"""A multivariate linear model that a formula states, and its tables of tests."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..._backend import Array, Record, backend_of, map_record, static, tree_map
from ..._core.parts import Parts, total
from ..._inputs.arrays import Received
from ..._inputs.checks import NanPolicy, check_choice
from ..._inputs.datasets import DataSets
from ..._inputs.read_data import read_data
from ..._inputs.tables import Columns
from ..hypothesis.criteria import TESTS, Test
from ..linear.arguments import Resampling
from ..linear.result import LinearTest
from ..permutation.adjacency import CLUSTER_ALPHA
from .anova import anova_by_bases, anova_by_moments
from .coding import CodedDesign
from .covariances import check_covariances
from .formula import Term
from .hypotheses import of_terms
from .least_squares import centre, fit_design, least_squares, without_lost_cells
from .pairs import pairs_by_bases, pairs_by_moments, pairs_of
from .univariate import UnivariateTest, univariate_by_bases, univariate_by_moments
from .within import Within, on_one_origin

Table = TypeVar("Table", bound=Record)


class LinearModel(Record):
    """Responses and a design, from `linear_model`. Each result is computed when it is asked for.

    Attributes
    ----------
    formula : str
    within : tuple of str
        The names of the repeated-measures factors.
    """

    _x: Parts
    _weights: Array | None
    formula: str = static()
    within: tuple[str, ...] = static()
    _bits: tuple[int, ...] = static()
    _columns: Columns | None = static()
    _design: CodedDesign = static()
    _within: Within | None = static()
    _nan_policy: NanPolicy = static()

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        """The columns of formulaic's model matrix, in treatment coding unless the formula says."""
        return self._design.model_matrix.names

    @property
    def coefficients(self) -> Array:
        """``(..., q, p)``, with a row for each of the `coefficient_names`.

        The row of an aliased column is NaN. So are all those of a data set whose own weights or
        omitted rows alias further columns.
        """
        data, matrix = self._data(), self._design.model_matrix.matrix
        be, every = data.be, np.arange(matrix.shape[1])
        kept = self._design.independent(every, matrix)
        fit = least_squares(data, matrix[:, kept])
        mean, centred = centre(data, data.x)
        found = fit.coefficients(be, fit.project(data, centred)[0], mean)
        if data.origin:
            found = found + be.asarray(kept[:, None] == 0, found.dtype) * total(data.origin)
        found = be.xp.take(found, be.asarray(np.cumsum(np.isin(every, kept)) - 1), axis=1)
        unknown = be.asarray(~np.isin(every, kept))[:, None] | (fit.rank < len(kept))[:, None, None]
        return data.finish(be.xp.where(unknown, math.nan, found))

    @property
    def residuals(self) -> Array:
        """``(..., n, p)``; 0 in a row that has no weight, and NaN in one that was omitted."""
        data = self._data()
        fit, centred = fit_design(data, self._design), centre(data, data.x)[1]
        return data.finish(fit.project(data, centred)[1], per="row")

    @property
    def df_resid(self) -> Array:
        """``(...)``: the number of rows, or the sum of their weights, less the design's rank."""
        data = self._data()
        rank = data.be.xp.astype(fit_design(data, self._design).rank, data.x.dtype)
        return data.finish(data.count[:, 0, 0] - rank)

    def anova(
        self,
        *,
        type: int = 2,
        test: Test = "pillai",
        n_resamples: int = 0,
        family_axis: int | tuple[int, ...] | None = None,
        adjacency: Any = None,
        cluster_alpha: float = CLUSTER_ALPHA,
        rng: Any = None,
        progress: bool | None = None,
    ) -> LinearTest:
        """Test each term against the error of the whole model.

        Parameters
        ----------
        type : {1, 2, 3}
            What a term is adjusted for: the terms before it, by degree and then as written; all
            that do not contain it; or all others, in sum coding and at the covariates' means.
        test : {"pillai", "wilks", "hotelling_lawley", "roy"}
        n_resamples : int
            For each term, permutations of the residuals on the rest of the model. For a purely
            within-subject term, changes of the sign of each subject's residuals.
        family_axis : int or tuple of int, optional
            Batch axes along which data sets form one family, for each term apart.
        adjacency, cluster_alpha, rng, progress
            As for `manova`.

        Returns
        -------
        LinearTest
            With a last axis for its `terms`. The intercept's own test is left out.

        Raises
        ------
        ValueError
            If a term adds nothing to those that it is adjusted for; for type 3 with empty cells;
            for types 2 and 3, if two terms of one degree share an effect that is not a term.

        Notes
        -----
        H is what a term takes out of the residual sums of squares and products of the terms that
        it is adjusted for, and E is what the whole model leaves. The criteria are those of
        `manova`. With `within`, the responses are the contrasts of a within-subject term, or for a
        between-subject term their sum. Nothing depends on coding, on the order of levels, or on
        the units and origin of a covariate whose interactions come with their lower terms. Without
        `within`, nothing changes under an affine map of `x`.

        Examples
        --------
        >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
        >>> data = {"dose": list("aaaabbbb"), "sex": list("fmfmfmfm")}
        >>> result = xc.linear_model(x, "dose * sex", data).anova()
        >>> result.terms, result.pvalue.round(3).tolist()
        (('dose', 'sex', 'dose:sex'), [0.007, 0.778, 0.441])
        """
        check_choice(test, "test", TESTS)
        hypotheses = of_terms(self._design, self._within, type)
        resampling = Resampling(n_resamples, rng, progress, family_axis, adjacency, cluster_alpha)
        arguments = self._design, hypotheses, test, resampling
        return self._table(
            None if resampling.n_resamples else partial(anova_by_moments, *arguments),
            partial(anova_by_bases, *arguments),
            needs_every_cell=self._averages_over_levels(type),
        )

    def pairwise(self, factor: str, *, test: Test = "pillai") -> LinearTest:
        """Compare the marginal means of each pair of a factor's levels.

        Parameters
        ----------
        factor : str
            A factor of the formula, or of `within`.
        test : {"pillai", "wilks", "hotelling_lawley", "roy"}
            With one degree of freedom, all give the same p-value.

        Returns
        -------
        LinearTest
            Its `terms` are the pairs, in sorted order or in that of a categorical, and
            `adjusted_pvalue` is Holm's.

        Raises
        ------
        ValueError
            If a difference is not estimable, as when it needs the mean of an empty cell.

        Notes
        -----
        A marginal mean is the model's prediction at one level, averaged equally over the levels of
        the other factors, those of `within` included, and over the rows' covariates. The error is
        that of the whole model. The invariances are those of `anova`.

        Examples
        --------
        >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [3, 1], [2, 4], [8, 2], [7, 1], [7, 3]]
        >>> result = xc.linear_model(x, "dose", {"dose": list("aaabbbccc")}).pairwise("dose")
        >>> result.terms, result.adjusted_pvalue.round(3).tolist()
        ((('a', 'b'), ('a', 'c'), ('b', 'c')), [0.884, 0.004, 0.004])
        """
        check_choice(test, "test", TESTS)
        pairs = pairs_of(self._design, self._within, factor)
        return self._table(
            partial(pairs_by_moments, self._design, pairs, test),
            partial(pairs_by_bases, self._design, pairs, test),
            needs_every_cell=True,
            compared=([] if pairs.factor is None else [(pairs.factor,)], [()]),
        )

    def univariate(self, *, type: int = 2) -> UnivariateTest:
        """F tests of each response alone or, with `within`, the repeated-measures table.

        Parameters
        ----------
        type : {1, 2, 3}
            What a term is adjusted for: the terms before it, all that do not contain it, or all.

        Returns
        -------
        UnivariateTest
            With last axes for the terms and the responses; with `within`, for the terms alone.

        Notes
        -----
        F is a diagonal entry of H over that of E, each divided by its degrees of freedom; a
        response's units do not matter. With `within`, H and E are those of a term's k orthonormal
        contrasts, their traces take the place of the entries, and the law has its degrees of
        freedom multiplied by ``epsilon = trace(E) ** 2 / (k * trace(E @ E))``.

        Examples
        --------
        >>> x = [[1, 2, 4], [2, 2, 5], [3, 5, 5], [2, 4, 7]]
        >>> print(xc.linear_model(x, "1", None, within={"day": [0, 7, 14]}).univariate())
        term      F  df1  df2  epsilon        p  partial eta^2
        day   14.33    2    6    0.850  0.00890          0.827
        """
        hypotheses = of_terms(self._design, self._within, type)
        return self._table(
            partial(univariate_by_moments, self._design, hypotheses),
            partial(univariate_by_bases, self._design, hypotheses),
            needs_every_cell=self._averages_over_levels(type),
            jointly=self._within is not None,
        )

    def _shown(self) -> dict[str, Any]:
        return {"formula": self.formula, "within": self.within or None, "x": self._x[0]}

    def _data(self, *, searched: bool = True) -> DataSets:
        """The responses. Unless they are `searched` for missing values, they may hold some."""
        given, policy = Received(self._x, self._bits, self._columns), self._nan_policy
        return read_data(
            given,
            weights=self._weights,
            rtol=self._design.rtol,
            nan_policy=policy if searched else "propagate",
            fitted=not searched,
        )

    def _averages_over_levels(self, type: int) -> bool:
        return type == 3 and (bool(self.within) or any(len(t) > 1 for t in self._design.terms))

    def _table(
        self,
        by_moments: Callable[[DataSets], tuple[Table, Array]] | None,
        by_bases: Callable[[DataSets], Table],
        *,
        needs_every_cell: bool,
        jointly: bool = True,
        compared: tuple[list[Term], list[Term]] | None = None,
    ) -> Table:
        """A table `by_moments` if they serve, and `by_bases` for the data sets that they flag.

        If it `needs_every_cell`, a data set whose own rows leave one empty gets NaN. Responses that
        are tested `jointly` need a degree of freedom of the error each. `compared` holds the terms
        between and within subjects whose covariances are checked: by default, all.
        """
        be, (*batch, n, p) = backend_of(self._x[0]), self._x[0].shape
        design, within, table, flags = self._design, self._within, None, None
        traced = be.is_traced(*self._x) or be.is_differentiated(self._x)
        enough_rows = n - design.rank >= (p if jointly else 1)
        if by_moments and self._weights is None and enough_rows and not traced and 0 not in batch:
            data = self._data(searched=False)
            if data.invalid is None:  # integers are always searched
                data = data if within is None else on_one_origin(data)
                table, flags = by_moments(data)
        if table is None or be.any(flags) is not False:
            data = self._data() if within is None else on_one_origin(self._data())

            def fallback(own: DataSets) -> Table:
                return by_bases(without_lost_cells(own, design) if needs_every_cell else own)

            table = _with_flagged(table, flags, data, fallback)

        between, repeated = compared or (design.terms, within.terms if within else [])
        contrasts = [None] if within is None else map(within.contrasts, repeated)
        check_covariances(data, design, between, contrasts)
        return table


def _with_flagged(
    table: Table | None, flags: Array | None, data: DataSets, fallback: Callable[[DataSets], Table]
) -> Table:
    """The table, with the results of the `fallback` for the flagged data sets, or for all."""
    be, xp = data.be, data.be.xp
    if table is None or be.is_traced(flags) or (flagged := be.to_numpy(flags)).all():
        return fallback(data)
    every = np.arange(len(flagged))
    again = every if be.compiles else every[flagged]  # a compiler should see one shape
    names, take = ("x", "weights", "origin", "omitted", "invalid"), be.asarray(again)
    own = {name: tree_map(lambda a: xp.take(a, take, axis=0), vars(data)[name]) for name in names}
    others = fallback(replace(data, batch=again.shape, **own))
    source = be.asarray(np.where(flagged, len(every) + np.searchsorted(again, every), every))

    def joined(first: Array, second: Array) -> Array:
        both = xp.concat([xp.reshape(first, (len(every), *second.shape[1:])), second])
        return xp.reshape(xp.take(both, source, axis=0), first.shape)

    return map_record(joined, table, others)
