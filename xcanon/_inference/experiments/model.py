"""A multivariate linear model that a formula states, and its tables of tests."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._backend import Array, Record, backend_of, static
from ..._core.parts import Parts, split, total
from ..._inputs.arrays import Received, as_float, receive_optional, working_type
from ..._inputs.checks import NanPolicy, check_choice
from ..._inputs.datasets import DataSets
from ..._inputs.dispatch import entry_point
from ..._inputs.pairing import require_same_rows
from ..._inputs.read_data import read_data
from ..._inputs.tables import Columns
from ..arguments import check_resampling
from ..linear.arguments import Options, receive_data
from ..linear.criteria import TESTS, Test
from ..linear.hypothesis import linear_hypothesis
from ..linear.result import LinearTest
from ..permutation.adjacency import CLUSTER_ALPHA, read_clustering
from .coding import CodedDesign
from .covariances import check_covariances, uneven_cells
from .formula import Term, evaluate
from .hypotheses import Hypothesis, of_terms
from .least_squares import LeastSquares, least_squares
from .pairs import pair_tests, pairs_of, shared_pair_tests
from .shared_fit import Table, with_flagged
from .terms import shared_term_tests, table_of
from .univariate import UnivariateTest, f_tests, shared_f_tests
from .within import Within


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
        found = fit.solve(data, data.x)[0]
        if data.origin:
            found = found + be.asarray(kept[:, None] == 0, found.dtype) * total(data.origin)
        found = be.xp.take(found, be.asarray(np.cumsum(np.isin(every, kept)) - 1), axis=1)
        unknown = be.asarray(~np.isin(every, kept))[:, None] | (fit.rank < len(kept))[:, None, None]
        return data.finish(be.xp.where(unknown, math.nan, found))

    @property
    def residuals(self) -> Array:
        """``(..., n, p)``; 0 in a row that has no weight, and NaN in one that was omitted."""
        data = self._data()
        return data.finish(self._fit(data).solve(data, data.x)[1], per="row")

    @property
    def df_resid(self) -> Array:
        """``(...)``: the number of rows, or the sum of their weights, less the design's rank."""
        data = self._data()
        rank = data.be.xp.astype(self._fit(data).rank, data.x.dtype)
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
        adjacency : "grid" or sparse matrix, optional
            Which members of a family are neighbours, for `cluster_pvalue`.
        cluster_alpha : float
            The p-value up to which a member joins a cluster.
        rng : seed, numpy.random.Generator or JAX key, optional
            One seed gives the same draws on every library. Needed under a JAX trace.
        progress : bool, optional
            Whether to show a progress bar. By default long runs show one on a terminal.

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
        options = replace(
            self._options(),
            n_resamples=n_resamples,
            family_axis=family_axis,
            adjacency=adjacency,
            cluster_alpha=cluster_alpha,
            rng=rng,
            progress=progress,
        )

        def in_general(model: LinearModel) -> LinearTest:
            return model._term_tests(hypotheses, test, options, model._needs_every_cell(type))

        def quickly(data: DataSets) -> tuple[LinearTest, Array]:
            read_clustering(adjacency, cluster_alpha, data.batch, None, None)
            return shared_term_tests(data, self._design, hypotheses, test)

        needing = {"family_axis": family_axis, "rng": rng, "adjacency": adjacency}
        resampled = check_resampling(n_resamples, progress, **needing) > 0
        result = in_general(self) if resampled else self._table(quickly, in_general)
        self._check_covariances(self._design.terms)
        return result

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

        def in_general(model: LinearModel) -> LinearTest:
            data = model._measured(model._data())
            data.invalidate(model._lost_cells(data))
            tolerance = data.tolerance if self._within is None else data.tolerance.coarsest()
            return pair_tests(data, model._fit(data), pairs, tolerance, test)

        quickly = partial(shared_pair_tests, design=self._design, pairs=pairs, test=test)
        result = self._table(quickly, in_general)
        if pairs.factor is not None:
            self._check_covariances([(pairs.factor,)], [()])
        return result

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

        def in_general(model: LinearModel) -> UnivariateTest:
            data = model._measured(model._data())
            if model._needs_every_cell(type):
                data.invalidate(model._lost_cells(data))
            return f_tests(data, model._fit(data), hypotheses, self._design.rtol)

        quickly = partial(shared_f_tests, design=self._design, hypotheses=hypotheses)
        result = self._table(quickly, in_general, jointly=self._within is not None)
        self._check_covariances(self._design.terms)
        return result

    def _shown(self) -> dict[str, Any]:
        return {"formula": self.formula, "within": self.within or None, "x": self._x[0]}

    def _given(self) -> Received:
        return Received(self._x, self._bits, self._columns)

    def _options(self) -> Options:
        return Options(
            None, 0, None, None, None, self._weights, self._design.rtol, self._nan_policy
        )

    def _data(self) -> DataSets:
        options: dict[str, Any] = {"rtol": self._design.rtol, "nan_policy": self._nan_policy}
        return read_data(self._given(), weights=self._weights, fitted=False, **options)

    def _table(
        self,
        quickly: Callable[[DataSets], tuple[Table, Array]],
        in_general: Callable[["LinearModel"], Table],
        *,
        jointly: bool = True,
    ) -> Table:
        """A table by the fast path if it serves, and in general for the data sets that it flags.

        Responses that are tested `jointly` need an error's degree of freedom each.
        """
        be, (*batch, n, p) = backend_of(self._x[0]), self._x[0].shape
        plain = self._weights is None and not (
            be.is_traced(*self._x) or be.is_differentiated(self._x)
        )
        if not plain or 0 in batch or n - self._design.rank < (p if jointly else 1):
            return in_general(self)
        data = read_data(
            self._given(), weights=None, rtol=self._design.rtol, nan_policy="propagate"
        )
        # Integers have been searched, and cleared of the rows that lack a label.
        if data.invalid is not None:
            return in_general(self)
        table, flags = quickly(self._measured(data))
        return with_flagged(be, table, flags, self._x, lambda x: in_general(replace(self, _x=x)))

    def _measured(self, data: DataSets) -> DataSets:
        """The data as the contrasts of any repeated measures need them."""
        return data if self._within is None else replace(data, x=self._measurements(data))

    def _fit(self, data: DataSets) -> LeastSquares:
        return least_squares(data, self._design.matrix[:, self._design.kept])

    def _needs_every_cell(self, type: int) -> bool:
        """Whether the hypotheses average over levels, and so change if a cell is emptied."""
        return type == 3 and (bool(self.within) or any(len(t) > 1 for t in self._design.terms))

    def _lost_cells(self, data: DataSets) -> Array | None:
        """Flags ``(b,)`` for the data sets whose own rows leave the design a lower rank."""
        if data.weights is None:
            return None
        lost = data.be.stop_gradient(self._fit(data).rank) < self._design.rank
        return None if data.be.any(lost) is False else lost

    def _measurements(self, data: DataSets) -> Array:
        """The rows from an origin that all columns share, as their contrasts need."""
        if not data.origin:
            return data.x
        shift = total(tuple(part - part[:, :, :1] for part in data.origin))
        return data.without_absent(data.x + shift)

    def _contrasted(self, data: DataSets, contrasts: Array, *, centred: bool) -> Received:
        """Contrasts of the repeated measures, with NaN in the rows that lack one."""
        be, xp, x = data.be, data.be.xp, self._measurements(data)
        y = x @ be.asarray(contrasts, x.dtype)
        if centred:  # as large as `x`, so that its rounding is not taken for a dimension
            y = y + xp.max(xp.abs(be.stop_gradient(x)), axis=(1, 2), keepdims=True)
        if (unknown := data.unknown_rows()) is not None:
            y = xp.where(unknown[:, :, None], math.nan, y)
        return self._computed(data, data.unflatten(y))

    def _computed(self, data: DataSets, y: Array) -> Received:
        """Responses that were computed from the data, and so are as coarse as any of them."""
        return Received((y,), (min(*filter(None, self._bits), 64, data.be.xp.finfo(y.dtype).bits),))

    def _check_covariances(self, terms: list[Term], repeated: list[Term] | None = None) -> None:
        """Give the warning of `manova`, for the residuals in the cells of each term."""
        within, weighted = self._within, self._weights is not None or self._nan_policy == "omit"
        partitions = list(uneven_cells(self._design, terms, weighted=weighted))
        if not partitions or (data := self._data()).be.is_traced(data.x, data.weights):
            return
        data.x, data.weights = data.be.stop_gradient((data.x, data.weights))
        fit, as_responses = self._fit(data), partial(self._computed, data)
        for own in [None] if within is None else map(within.contrasts, repeated or within.terms):
            check_covariances(data, fit, partitions, own, as_responses, self._options())

    def _term_tests(
        self, hypotheses: list[Hypothesis], test: str, options: Options, every_cell: bool
    ) -> LinearTest:
        """A linear test of its own for each term."""
        data, results = self._data(), {}
        invalid = self._lost_cells(data) if every_cell else None
        for name, (_, tables_for, intercept), contrasts in hypotheses:
            tested, covariates, others = tables_for(data)
            x = self._given()
            if contrasts is not None:
                x = self._contrasted(data, contrasts, centred=intercept)
            results[name] = linear_hypothesis(
                x,
                tested,
                test,
                options,
                covariates=covariates,
                other_terms=others,
                intercept=intercept,
                invalid=invalid,
                estimable=True,
            )
        return table_of(data.be, results, test)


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
