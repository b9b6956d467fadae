"""The terms of a formula as columns in sum coding, whose spans do not depend on any order."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..._backend import HOST, Array
from ..._core.basis import basis
from ..._inputs.arrays import Received
from ..._inputs.checks import tolerance_for
from ..angles import live_columns
from .formula import Evaluated, ModelMatrix, Term, model_matrix, read_factor


def name_of(term: Term) -> str:
    return ":".join(term)


def sum_codes(levels: int) -> Array:
    """``(levels, levels - 1)``: each level but the last, less the last."""
    codes = np.eye(levels, levels - 1)
    codes[-1] = -1
    return codes


def row_products(n: int, tables: Iterable[Array]) -> Array:
    """Every product of one column from each ``(n, ·)`` table."""
    product = np.ones((n, 1))
    for table in tables:
        product = (product[:, :, None] * table[:, None, :]).reshape(n, -1)
    return product


def subsets(names: Iterable[str]) -> Iterator[Term]:
    """By size, and then in the order of the names. The empty one comes first."""
    names = tuple(names)
    for size in range(len(names) + 1):
        yield from itertools.combinations(names, size)


class CodedDesign:
    """The between-subject design, on the host. It is hashed by identity, as a constant of jit.

    As in R, a term also takes each effect of fewer factors that no earlier term has: so in
    ``a + a:b``, the second holds the effect of b and the interaction.
    """

    def __init__(self, formula: Evaluated, rtol: float | None) -> None:
        self.formula, self.rtol = formula, rtol
        self.terms, self.variables = formula.terms, formula.variables
        self.levels = {
            name: one.levels for name, one in self.variables.items() if one.levels is not None
        }
        for name, levels in self.levels.items():
            require_levels(name, levels)
        self.covariates = [name for name in self.variables if name not in self.levels]
        self.effects: dict[frozenset[str], Term] = {}
        for term in self.terms:
            covariates = {name for name in term if name not in self.levels}
            for factors in subsets(self.factors(term)):
                self.effects.setdefault(frozenset({*covariates, *factors}), term)
        self.tables = {name: self._table_of(name) for name in self.variables}
        owners, picks = [], []
        for effect, term in self.effects.items():
            names = [name for name in term if name in effect]
            for pick in itertools.product(*(range(self.tables[name].shape[1]) for name in names)):
                owners.append(self.terms.index(term))
                picks.append(dict(zip(names, pick, strict=True)))
        # A column is a product. For each variable, the column of its table that it takes, or -1.
        self.picks = {
            name: np.array([pick.get(name, -1) for pick in picks]) for name in self.variables
        }
        self.owner = np.array(owners)  # for each column, its term
        # Centring keeps the digits of products. A lone covariate's origin sets its rounding.
        self.origin = np.zeros(len(picks))
        for name in filter(self._origin_is_free, self.covariates):
            mean = self.tables[name].mean(axis=0)
            self.tables[name] = self.tables[name] - mean
            self.origin[[list(pick) == [name] for pick in picks]] = mean
        self.matrix = self._products(self.tables, len(formula.lacking))
        if formula.coded is not None and self.matrix.shape != formula.coded.matrix.shape:
            raise ValueError(
                "`formula` codes a factor with other contrasts or levels than its labels need. "
                "Give it a full set of contrasts, and only the levels that occur."
            )
        # For each column, the width of the floats that it was made from.
        bits = [min((self.variables[name].bits for name in t), default=64) for t in self.terms]
        self.bits = np.array(bits)[self.owner]
        # The independent columns, and an orthonormal basis of what they add to the constant.
        self.kept, self.basis = self._span(np.arange(len(self.owner)), None)
        self.rank = len(self.kept)

    @cached_property
    def coordinates(self) -> Array:
        """``(rank, q)``: of each column, along the constant of unit length and then the `basis`."""
        mean = self.matrix.mean(axis=0)
        return np.vstack([len(self.matrix) ** 0.5 * mean, self.basis.T @ (self.matrix - mean)])

    def directions(self, columns: Array, tested: int, intercept: bool) -> Array:
        """Orthonormal coordinates ``(tested, rank)`` of what the last of some columns add.

        They are given as combinations ``(q, m)`` of the design's, and follow any `intercept`.
        """
        start, directions = int(intercept), np.zeros((tested, self.rank))
        directions[:, start:] = np.linalg.qr(self.coordinates[start:] @ columns)[0][:, -tested:].T
        return directions

    @cached_property
    def model_matrix(self) -> ModelMatrix:
        """formulaic's own coding, which only the coefficients need."""
        return self.formula.coded or model_matrix(self.formula)

    def factors(self, term: Term) -> Term:
        return tuple(name for name in term if name in self.levels)

    def _table_of(self, name: str) -> Array:
        values, levels, *_ = self.variables[name]
        return values if levels is None else sum_codes(len(levels)).T.take(values, axis=1).T

    def _origin_is_free(self, name: str) -> bool:
        """Whether each effect of this covariate comes after the same effect without it."""
        return all(
            set(self.effects.get(effect - {name}, term)) < set(term)
            for effect, term in self.effects.items()
            if name in effect
        )

    def _products(self, tables: Mapping[str, Array], rows: int) -> Array:
        """The design's columns from these tables, with 1 for any variable that has none."""
        product = np.ones((rows, len(self.owner)), order="F")
        for name, table in tables.items():
            for column, pick in enumerate(self.picks[name].tolist()):
                if pick >= 0:
                    product[:, column] *= table[:, pick]
        return product

    def covariate_products(self) -> Array:
        """``(n, q)``: the matrix without the codes of the factors; one row if it is constant."""
        rows = len(self.matrix) if self.covariates else 1
        return self._products({name: self.tables[name] for name in self.covariates}, rows)

    def marginal_codes(self, factor: str | None) -> Array:
        """The codes ``(levels, q)`` at each level of any factor, averaged over other factors."""
        rows = 1 if factor is None else len(self.levels[factor])
        tables = {name: np.zeros((rows, len(own) - 1)) for name, own in self.levels.items()}
        return self._products(
            tables if factor is None else tables | {factor: sum_codes(rows)}, rows
        )

    def slopes_of(self, term: Term) -> Array:
        """Flags ``(own, q)`` for the columns that are one of the term's times more covariates."""
        own = self.columns_of([term])
        found = np.ones((len(own), len(self.owner)), bool)
        for name, picks in self.picks.items():
            if name in term or name in self.levels:
                found &= picks[own, None] == picks
        found[:, own] = False
        return found

    def cells(self, factors: Iterable[str]) -> Array:
        """For each row, the number of its combination of their levels, among those that occur."""
        first, *others = factors
        cells = self.variables[first].values
        for name in others:
            cells = read_factor(cells * len(self.levels[name]) + self.variables[name].values, name)[
                0
            ]
        return cells

    def columns_of(self, terms: Iterable[Term]) -> Array:
        wanted = set(terms)
        return np.flatnonzero(np.array([term in wanted for term in self.terms])[self.owner])

    def table(self, columns: Array, matrix: Array | None = None) -> Received:
        """Those columns of the coded matrix, or of another with the same terms."""
        values = (self.matrix if matrix is None else matrix)[..., columns]
        return Received((values,), tuple(self.bits[columns].tolist()) or (64,))

    def independent(self, columns: Array, matrix: Array | None = None) -> Array:
        """The constant, and then those columns that add something to the ones before them."""
        return self._span(columns, matrix)[0]

    def _span(self, columns: Array, matrix: Array | None) -> tuple[Array, Array]:
        columns, z = columns[columns > 0], self.matrix[None, :, :0]
        if len(columns):
            if matrix is None:
                matrix = self.matrix + self.origin if self.origin.any() else self.matrix
            values = np.stack([matrix[:, column] for column in columns], axis=1)[None]
            table = Received((values,), tuple(self.bits[columns].tolist()))
            tolerance = tolerance_for(HOST, np.float64, self.rtol, table)
            z, rank, *_ = basis(HOST, values, None, tolerance=tolerance, follow="variables")
            if rank is not None and rank[0] < len(columns):
                live = live_columns(HOST, z, None)[0]
                columns, z = columns[live], z[:, :, live]
        return np.concatenate([[0], columns]), z[0]

    def is_estimable(self, combinations: Array) -> Array:
        """Flags for those ``(m, q)`` combinations of the coefficients that the data determine."""
        if self.rank == len(self.owner):
            return np.ones(len(combinations), bool)
        length = np.linalg.norm(self.matrix, axis=0)
        length[length == 0] = 1
        matrix, combinations = self.matrix / length, combinations / length
        relations = np.linalg.lstsq(matrix[:, self.kept], matrix)[0]
        gaps = np.abs(combinations[:, self.kept] @ relations - combinations).max(axis=1)
        return gaps <= 1e-5 * np.abs(combinations).max(axis=1)

    def not_estimable(self, what: str) -> ValueError:
        empty = self.empty_cell()
        cause = (
            f"{name_of(empty[0])!r} has no row with {empty[1]}" if empty else "terms are aliased"
        )
        return ValueError(f"{what} is not estimable, since {cause}. Use a smaller model.")

    def shared_effect(self) -> tuple[Term, Term, Term] | None:
        """A left-out effect that only the written order gives to one of two terms, and those."""
        for effect, owner in self.effects.items():
            for other in self.terms:
                holds = effect <= set(other) and set(other) - effect <= set(self.levels)
                if holds and other != owner and len(other) == len(owner):
                    return tuple(name for name in owner if name in effect), owner, other
        return None

    def empty_cell(self) -> tuple[Term, dict[str, Any]] | None:
        """The first term with a combination of levels that no row has, and that combination."""
        for term in self.terms:
            levels = [self.levels[name] for name in self.factors(term)]
            if levels and self.cells(self.factors(term)).max() + 1 < math.prod(map(len, levels)):
                codes = (self.variables[name].values.tolist() for name in self.factors(term))
                seen = set(zip(*codes, strict=True))
                cells = itertools.product(*(range(len(own)) for own in levels))
                cell = next(cell for cell in cells if cell not in seen)
                labels = (own[at] for own, at in zip(levels, cell, strict=True))
                return term, dict(zip(self.factors(term), labels, strict=True))
        return None


def require_levels(name: str, levels: tuple[Any, ...]) -> None:
    if len(levels) < 2:
        raise ValueError(
            f"The factor {name!r} has the single level {levels[0]!r}, so there is nothing to "
            "compare. Leave it out."
        )


def well_conditioned(matrix: Array) -> tuple[Array, Array]:
    """Independent columns recombined so that float32 can hold them, and the map to them.

    Any first k of them keep their span. They are running sums of orthonormal columns, since one of
    those alone could be mere rounding in the rows that a data set has.
    """
    orthonormal, upper = np.linalg.qr(matrix)
    return np.cumsum(orthonormal, axis=1), np.cumsum(np.linalg.inv(upper), axis=1)
