"""The terms of a formula as columns in sum coding, whose spans do not depend on any order."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..._backend import HOST, Array
from ..._core.basis import basis
from ..._inputs.arrays import Received
from ..._inputs.checks import tolerance_for
from ..angles import live_columns
from .formula import Evaluated, Term


def name_of(term: Term) -> str:
    return ":".join(term)


def sum_codes(levels: int) -> Array:
    """``(levels, levels - 1)``: each level but the last, less the last."""
    return np.r_[np.eye(levels - 1), -np.ones((1, levels - 1))]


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
        self.effects: dict[frozenset[str], Term] = {}
        for term in self.terms:
            covariates = {name for name in term if name not in self.levels}
            for factors in subsets(self.factors(term)):
                self.effects.setdefault(frozenset({*covariates, *factors}), term)
        blocks = self._blocks({})
        self.matrix = np.hstack(blocks)
        if self.matrix.shape != formula.matrix.shape:
            raise ValueError(
                "`formula` codes a factor with other contrasts or levels than its labels need. "
                "Give it a full set of contrasts, and only the levels that occur."
            )
        # For each column, its term and the width of the floats that it was made from.
        self.owner = np.repeat(
            [self.terms.index(term) for term in self.effects.values()],
            [block.shape[1] for block in blocks],
        )
        bits = [min((self.variables[name].bits for name in t), default=64) for t in self.terms]
        self.bits = np.array(bits)[self.owner]
        self.kept = self.independent(np.arange(len(self.owner)))
        self.rank = len(self.kept)

    def factors(self, term: Term) -> Term:
        return tuple(name for name in term if name in self.levels)

    def _blocks(self, fixed: dict[str, Array]) -> list[Array]:
        """The columns of each effect, with the codes of some factors `fixed` for all rows."""
        n, tables = len(self.formula.matrix), {}
        for name, (values, levels, *_) in self.variables.items():
            if name in fixed:
                tables[name] = np.tile(fixed[name], (n, 1))
            else:
                tables[name] = values if levels is None else sum_codes(len(levels))[values]
        return [
            row_products(n, (tables[name] for name in term if name in effect))
            for effect, term in self.effects.items()
        ]

    def marginal(self, level: dict[str, int]) -> Array:
        """The matrix with any given factor at that level, and averaged over the others' levels."""
        fixed = {name: np.zeros(len(levels) - 1) for name, levels in self.levels.items()}
        fixed |= {name: sum_codes(len(self.levels[name]))[at] for name, at in level.items()}
        return np.hstack(self._blocks(fixed))

    def columns_of(self, terms: Iterable[Term]) -> Array:
        return np.flatnonzero(np.isin(self.owner, [self.terms.index(term) for term in terms]))

    def table(self, columns: Array, matrix: Array | None = None) -> Received:
        """Those columns of the coded matrix, or of another with the same terms."""
        values = (self.matrix if matrix is None else matrix)[..., columns]
        return Received((values,), tuple(self.bits[columns].tolist()) or (64,))

    def independent(self, columns: Array, matrix: Array | None = None) -> Array:
        """The constant, and then those columns that add something to the ones before them."""
        columns = columns[columns > 0]
        if len(columns):
            table = self.table(columns, matrix)
            tolerance = tolerance_for(HOST, np.float64, self.rtol, table)
            z = basis(HOST, table.parts[0][None], None, tolerance=tolerance, follow="variables").z
            columns = columns[live_columns(HOST, z, None)[0]]
        return np.r_[0, columns]

    def is_estimable(self, combination: Array) -> bool:
        """Whether the data determine this combination of the coefficients."""
        if self.rank == len(self.owner):
            return True
        length = np.linalg.norm(self.matrix, axis=0)
        length[length == 0] = 1
        matrix, combination = self.matrix / length, combination / length
        relations = np.linalg.lstsq(matrix[:, self.kept], matrix)[0]
        gap = np.abs(combination[self.kept] @ relations - combination).max()
        return bool(gap <= 1e-5 * np.abs(combination).max())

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
            codes = (self.variables[name].values.tolist() for name in self.factors(term))
            seen = set(zip(*codes, strict=True))
            if levels and len(seen) < math.prod(map(len, levels)):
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
