"""The terms of a linear model: what is tested, and what it is adjusted for.

A factor is either written out as indicator columns or *absorbed*, by centring every other variable
within its levels. Strata are always absorbed. Groups are if they are many, since their indicators
would take memory that grows with rows times groups.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._backend import HOST, Array, Backend, Tree, backend_of
from ..._core.parts import total
from ..._core.shared import Shared, beside_each_other
from ..._core.tolerances import Tolerance
from ..._inputs.arrays import Received
from ..._inputs.checks import check_memory, tolerance_for
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes, read_second
from ..._inputs.wider_tables import decorrelated

_MOST_INDICATORS = 64
"""Groups that need more indicators than this, the responses and the strata are absorbed."""


class Regressors(NamedTuple):
    """Numeric columns of the design."""

    values: Array  # (b, n, q), or (1, n, q) if the batch shares them; finite
    tolerance: Tolerance
    missing: Array | None = None  # (b, n) or (1, n): rows that hold zeros in place of values


class Factor(NamedTuple):
    codes: Array  # (b, n), or (1, n) if the batch shares them
    levels: int


class Terms(NamedTuple):
    """What the model holds beside the intercept, if it has one.

    The hypothesis is that `tested` adds nothing to the `strata` and `covariates`. What the `others`
    add to all three is orthogonal to the hypothesis. So treating that part as further covariates
    takes it out of the error, and leaves the hypothesis as it is.
    """

    tested: Regressors | Factor
    covariates: Regressors | None
    strata: Factor | None
    others: Regressors | None = None
    intercept: bool = True
    """If not, nothing is centred or absorbed, and a constant may be the tested column."""
    absorbed: bool = False
    """Whether the tested factor is absorbed."""

    @property
    def _each(self) -> tuple[Any, ...]:
        """The four terms, with None for one that is not given."""
        return self.tested, self.covariates, self.strata, self.others

    @property
    def given(self) -> list[Regressors | Factor]:
        return [term for term in self._each if term is not None]

    @property
    def nuisance(self) -> int:
        """The number of columns of the design's basis that are not tested."""
        return width(self.covariates) + width(self.others)

    @property
    def absorbed_groups(self) -> int:
        return self.tested.levels if isinstance(self.tested, Factor) and self.absorbed else 0

    @property
    def shared(self) -> bool:
        """Whether they are the same for all data sets."""
        return all(term[0].shape[0] == 1 for term in self.given)

    @property
    def groups_alone(self) -> bool:
        return isinstance(self.tested, Factor) and len(self.given) == 1

    @property
    def full_rank_df(self) -> tuple[int, int]:
        """The most degrees of freedom that the hypothesis can have, and the whole model."""
        tested = self.tested.levels - 1 if isinstance(self.tested, Factor) else width(self.tested)
        means = self.strata.levels if self.strata else int(self.intercept)
        return tested, means + self.nuisance + tested

    @property
    def arrays(self) -> Tree:
        """Each term's values or codes."""
        return tuple(term and term[0] for term in self._each)

    def with_arrays(self, arrays: Tree) -> "Terms":
        """The same terms, with other `arrays`."""
        pairs = zip(self._each, arrays, strict=True)
        terms = [term and type(term)(array, *term[1:]) for term, array in pairs]
        return Terms._make([*terms, self.intercept, self.absorbed])

    def without_arrays(self) -> "Terms":
        """What is left can be hashed, and so be an option of a compiled function."""
        terms = [term and type(term)(None, term[1]) for term in self._each]
        return Terms._make([*terms, self.intercept, self.absorbed])


def read_terms(
    data: DataSets,
    tables: dict[str, Received],
    rtol: float | None,
    groups: Groups | None = None,
    strata: Array | None = None,
    intercept: bool = True,
) -> Terms:
    """Put the terms on the library of the data. `strata` are codes.

    `tables` may hold "covariates", "other_terms" and, unless `groups` are tested, "predictors".
    """
    (_, n, p), columns, blocks = data.x.shape, {}, None
    if strata is not None:
        levels = n if backend_of(strata).is_traced(strata) else int(strata.max()) + 1
        blocks = Factor(data.be.asarray(strata)[None, :], levels)
    tables = {name: table for name, table in tables.items() if table.shape[-1]}
    given = list(tables.values())
    if given and intercept:  # decorrelating shifts the columns
        given = decorrelated(data, given, rtol)[0]
    for name, table in zip(tables, given, strict=True):
        read = read_second(data, table, name, rtol)
        values = read.x if intercept else total((read.x, *read.origin))
        columns[name] = Regressors(values, read.tolerance, read.omitted)
    covariates, others = columns.get("covariates"), columns.get("other_terms")
    if groups is None:
        return Terms(columns["predictors"], covariates, blocks, others, intercept)
    tested = Factor(group_codes(data, groups), len(groups.classes))
    many = tested.levels - 1 > max(_MOST_INDICATORS, p, blocks.levels if blocks else 0)
    return Terms(tested, covariates, blocks, absorbed=many)


def shared_counts(data: DataSets, groups: Groups) -> Array | None:
    """The groups' sizes ``(1, c)`` on the host, if the labels alone give them for all data sets."""
    if data.weights is not None or groups.codes.ndim > 1 or backend_of(groups.codes) is not HOST:
        return None
    sizes = np.bincount(groups.codes, minlength=len(groups.classes))
    return sizes[None, :].astype(f"float{data.be.xp.finfo(data.x.dtype).bits}")


def indicators(be: Backend, x: Array, term: Regressors | Factor) -> Regressors:
    """A column for each level but the first. They are exact, whatever `rtol` says of the data."""
    if isinstance(term, Regressors):
        return term
    remedy = "Only the larger of `groups` and `strata` may have this many levels."
    check_memory(be, x, (*term.codes.shape, term.levels), "The indicators", remedy)
    columns = be.xp.astype(term.codes[:, :, None] == be.arange(term.levels)[1:], x.dtype)
    return Regressors(columns, tolerance_for(be, x.dtype, None))


def for_batch(be: Backend, values: Array, b: int) -> Array:
    return values if values.shape[0] == b else be.xp.broadcast_to(values, (b, *values.shape[1:]))


def width(term: Regressors | None) -> int:
    return 0 if term is None else term.values.shape[-1]


def join(be: Backend, *terms: Regressors | None) -> Regressors:
    """The columns of the terms that are given, term by term."""
    given = [term for term in terms if term is not None]
    if len(given) == 1:
        return given[0]
    tolerance = side_by_side(*((term.values, term.tolerance) for term in given))
    if any(isinstance(term.values, Shared) for term in given):
        return Regressors(beside_each_other(*(term.values for term in given)), tolerance)
    (b,) = np.broadcast_shapes(*(term.values.shape[:1] for term in given))
    values = be.xp.concat([for_batch(be, term.values, b) for term in given], axis=-1)
    return Regressors(values, tolerance)


def side_by_side(*tables: tuple[Array, Tolerance]) -> Tolerance:
    """The tolerance for the columns of several tables, each with its own rounding."""
    stored = [own.stored * (values.shape[-1] // len(own.stored)) for values, own in tables]
    return tables[0][1]._replace(stored=sum(stored, ()))
