"""A formula and a table, evaluated by formulaic on the host."""

import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..._inputs.extras import require_extra
from ..._inputs.labels import read_host_groups
from .grammar import is_named_in, parse, refuse_lost_powers, without_colour

Term = tuple[str, ...]
"""The names of the variables that a term multiplies. The intercept has none."""

_MOST_REPEATED_ROWS = 10**6
"""The most rows that weights may add to a table, so that `center` and its like count them."""


class Variable(NamedTuple):
    """A factor, or one or more numeric columns, as the formula writes it."""

    values: Array  # (n,) positions in `levels`, or (n, m) floats
    levels: tuple[Any, ...] | None = None
    sources: frozenset[str] = frozenset()  # the table's columns that it is made from
    bits: int = 64  # of the narrowest floats among those


class ModelMatrix(NamedTuple):
    """formulaic's coding of the design."""

    matrix: Array  # (n, q)
    names: tuple[str, ...]  # of its columns


class Evaluated(NamedTuple):
    text: str
    terms: list[Term]  # the intercept first, then by degree, then as written
    variables: dict[str, Variable]
    coded: ModelMatrix | None  # None if the formula only names columns
    lacking: Array  # (n,): flags for the rows that lack a value


def read_factor(labels: Any, name: str, *, allow_missing: bool = False) -> Variable:
    """Labels as codes, or -1 if missing. Levels are sorted, or in a categorical's own order."""
    groups = read_host_groups(labels, len(labels), None, name, allow_missing=allow_missing)
    codes, levels = groups.codes, tuple(groups.classes.tolist())
    if (declared := _categories(labels)) is not None:
        place = {level: at for at, level in enumerate(declared)}
        order = np.argsort([place[level] for level in groups.classes])
        codes, levels = np.argsort(order)[codes], tuple(levels[at] for at in order)
    return Variable(
        codes.copy() if groups.missing is None else np.where(groups.missing, -1, codes), levels
    )


def _categories(labels: Any) -> list[Any] | None:
    """Those of a pandas categorical or a polars enum. A polars categorical has no order."""
    dtype: Any = getattr(labels, "dtype", None)
    if type(dtype).__name__ not in ("CategoricalDtype", "Enum"):
        return None
    return list(np.asarray(dtype.categories))


def labels_of(column: Any) -> Any:
    """A narwhals series as one of pandas or polars."""
    return column.to_pandas() if column.implementation.is_pyarrow() else column.to_native()


def evaluate(
    formula: Any,
    data: Any,
    counted: Array,
    needed: Array,
    weights_of: Callable[[Array], Array | None],
    *,
    allow_nan: bool,
) -> Evaluated:
    """Evaluate on the rows flagged as `counted`. Other rows repeat the first of those.

    Only a row that is `needed` must have all its values.
    `weights_of` gives the weights that all data sets share for some rows, or None.
    """
    require_extra("`linear_model`", "formulaic", "formula")
    parsed = parse(formula)
    factors = {factor.expr: factor for term in list(parsed)[1:] for factor in term.factors}
    columns = _columns(data, factors, len(counted))
    values, lacking = {}, np.zeros_like(counted)
    for name, column in columns.items():
        values[name], missing = _values(column, name, needed, allow_nan)
        lacking |= missing
    rows, lacking = np.flatnonzero(counted & ~lacking), lacking & needed
    if len(rows) == 0:
        raise ValueError("No row has a weight and all its values, so there is nothing to fit.")
    if all(factor.eval_method.value == "lookup" for factor in factors.values()):
        coded, variables = None, {name: values[name] for name in factors}
        if len(rows) < len(counted):
            at = rows[_places(rows, len(counted))]
            variables = {name: _on_rows(one, at) for name, one in variables.items()}
    else:
        n = len(counted)
        coded, variables = _computed(parsed, factors, columns, values, rows, n, weights_of)
    covariates = frozenset(name for name, one in variables.items() if one.levels is None)
    refuse_lost_powers(formula, covariates)
    terms = [(), *(tuple(factor.expr for factor in term.factors) for term in list(parsed)[1:])]
    return Evaluated(formula, terms, variables, coded, lacking)


def model_matrix(evaluated: Evaluated) -> ModelMatrix:
    """That of a formula which only names columns."""
    rows = np.arange(len(evaluated.lacking))
    matrix = _materialize(parse(evaluated.text), {}, evaluated.variables, rows)[0]
    return ModelMatrix(np.asarray(matrix, float), tuple(matrix.model_spec.column_names))


def _places(rows: Array, n: int) -> Array:
    """For each of n rows, a position among `rows`: its own, or else the first."""
    place = np.zeros(n, int)
    place[rows] = np.arange(len(rows))
    return place


def _on_rows(variable: Variable, rows: Array) -> Variable:
    """With only the levels that those rows have."""
    values, levels = variable.values[rows], variable.levels
    if levels is not None:
        seen = np.bincount(values, minlength=len(levels)) > 0
        values, levels = (seen.cumsum() - 1)[values], tuple(itertools.compress(levels, seen))
    return variable._replace(values=values, levels=levels)


def _computed(
    parsed: Any,
    factors: dict[str, Any],
    columns: dict[str, Any],
    values: dict[str, Variable],
    rows: Array,
    n: int,
    weights_of: Callable[[Array], Array | None],
) -> tuple[ModelMatrix, dict[str, Variable]]:
    """The variables of a formula that holds Python code, which formulaic runs."""
    matrix, found_by_name = _materialize(parsed, columns, values, rows)
    # `center`, `scale`, `poly` and splines learn from the rows, so each must be there as often as
    # its weight says.
    if learnt := [name for name, state in matrix.model_spec.transform_state.items() if state]:
        repeated = _repeated(rows, weights_of(rows), learnt[0])
        if not np.array_equal(repeated, rows):
            rows = repeated
            matrix, found_by_name = _materialize(parsed, columns, values, rows)

    place, variables = _places(rows, n), {}
    for name in factors:
        found = found_by_name[name]
        sources = frozenset(map(str, found.variables or ())) & set(columns)
        variables[name] = _variable(found, name, place, len(rows))._replace(
            sources=sources, bits=min((values[source].bits for source in sources), default=64)
        )
    names = tuple(matrix.model_spec.column_names)
    return ModelMatrix(np.asarray(matrix, float)[place], names), variables


def _materialize(
    parsed: Any, columns: dict[str, Any], values: dict[str, Variable], rows: Array
) -> tuple[Any, dict[str, Any]]:
    """formulaic's model matrix on those rows, and its evaluated factors by name."""
    import pandas as pd
    from formulaic.errors import FormulaicError
    from formulaic.materializers import PandasMaterializer
    from formulaic.transforms import C

    def of_rows(own: Variable) -> Any:
        values, levels, *_ = _on_rows(own, rows)
        return values[:, 0] if levels is None else pd.Categorical.from_codes(values, levels)

    table = pd.DataFrame({name: of_rows(own) for name, own in values.items()}, range(len(rows)))

    def with_exact_labels(data: Any, *args: Any, **kwargs: Any) -> Any:
        """`C`, which alone sees a column of integers as integers."""
        name: Any = getattr(data, "name", None)
        if name in columns and _holds_integers(columns[name]):
            if data.equals(table[name]):
                data = pd.Series(np.asarray(columns[name][rows.tolist()]), name=name)
            elif table[name].abs().max() > 2**53:
                raise ValueError(
                    f"Column {name!r} holds integers that floats would round. Compute the labels "
                    "as a column of `data`."
                )
        return C(data, *args, **kwargs)

    materializer = PandasMaterializer(table, context={"C": with_exact_labels})
    try:
        matrix = materializer.get_model_matrix(parsed, output="numpy", na_action="ignore")
    except FormulaicError as error:
        raise ValueError(
            f"`formula` cannot be evaluated on `data`. {without_colour(error)}"
        ) from error
    return matrix, materializer.factor_cache


def _repeated(rows: Array, weights: Array | None, transform: str) -> Array:
    """Each row as often as its weight says, for a transform that learns from the rows."""
    if weights is None:
        cause = "the weights or omitted rows differ among the data sets, or are traced"
    elif (weights % 1).any():
        cause = "the weights are not whole numbers"
    elif weights.sum(dtype=float) > len(rows) + _MOST_REPEATED_ROWS:
        cause = f"the weights add more than {_MOST_REPEATED_ROWS:,} rows"
    else:
        return np.repeat(rows, weights.astype(int))
    raise ValueError(
        f"{transform} in `formula` is computed from the rows, each repeated as its weight says, "
        f"but {cause}. Write it with constants, as in I(age - 40), or compute it as a column of "
        "`data`."
    )


def _columns(data: Any, factors: dict[str, Any], n: int) -> dict[str, Any]:
    """The columns of `data` that the formula names, as narwhals series or plain NumPy arrays."""
    import narwhals as nw
    import pandas as pd

    if data is None or isinstance(data, Mapping):
        columns = dict(data or {})
        if all(_is_plain(column, n) for column in columns.values()):
            return {name: columns[name] for name in _named(factors, list(columns))}
        for name, column in columns.items():
            if not hasattr(column, "iloc") and (categories := _categories(column)) is not None:
                columns[name] = pd.Categorical(list(column), categories)
        data = pd.DataFrame(columns)
    table: Any = nw.from_native(data, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        raise TypeError(
            "`data` must be a pandas or polars table (if lazy, collected), or a dictionary of "
            f"columns; got {type(data).__name__}."
        )
    if len(table) != n:
        raise ValueError(f"`data` has {len(table)} rows and `x` has {n}. They must be the same.")
    return {name: table.get_column(name) for name in _named(factors, table.columns)}


def _is_plain(column: Any, n: int) -> bool:
    """Whether this is an array of n numbers or labels, which needs no table to read it."""
    return type(column) is np.ndarray and column.shape == (n,) and column.dtype.kind in "biufU"


def _named(factors: dict[str, Any], names: list[Any]) -> list[Any]:
    """Those of the columns' names that the formula uses."""
    wanted = set()
    for name, factor in factors.items():
        if factor.eval_method.value != "lookup":
            wanted |= {column for column in names if is_named_in(name, str(column))}
        elif name in names:
            wanted.add(name)
        else:
            raise ValueError(
                f"`formula` names {name!r}, which is not a column of `data`; it has {names}."
            )
    return [name for name in names if name in wanted]


def _holds_integers(column: Any) -> bool:
    plain = isinstance(column, np.ndarray)
    return bool(column.dtype.kind in "iu" if plain else column.dtype.is_integer())


def _is_numeric(column: Any) -> bool:
    """Text, boolean and categorical columns are not. pandas may hold numbers as objects."""
    import narwhals as nw

    if column.dtype.is_temporal() or column.dtype.is_nested():
        raise TypeError(
            f"Column {column.name!r} of `data` holds {column.dtype} values. Convert it to numbers, "
            "or to text for a factor."
        )
    if column.dtype != nw.Object:
        return bool(column.dtype.is_numeric())
    items = column.drop_nulls().to_list()
    return all(isinstance(item, numbers.Number) and not isinstance(item, bool) for item in items)


def _values(column: Any, name: str, needed: Array, allow_nan: bool) -> tuple[Variable, Array]:
    """A factor, or float64 since integers would overflow; and flags for rows that lack a value."""
    plain = isinstance(column, np.ndarray)
    if column.dtype.kind in "iuf" if plain else _is_numeric(column):
        if plain:
            values = column.astype(float)
        else:
            values, null = np.full(len(needed), np.nan), column.is_null()
            values[~null.to_numpy().astype(bool)] = column.filter(~null).to_numpy().astype(float)
        bits = 32 if "float32" in str(column.dtype).lower() else 64
        variable = Variable(values[:, None], bits=bits)
        missing, what = ~np.isfinite(values), "a missing or infinite value"
    else:
        variable = read_factor(column if plain else labels_of(column), name, allow_missing=True)
        missing, what = variable.values < 0, "a missing label"
    if not allow_nan and (refused := missing & needed).any():
        raise ValueError(
            f"Column {name!r} of `data` has {what} at row {refused.argmax()}. "
            'Drop that row, or pass nan_policy="omit".'
        )
    return variable._replace(sources=frozenset([name])), missing


def _variable(found: Any, name: str, place: Array, n: int) -> Variable:
    """One of formulaic's factors, evaluated on n rows, with the rows at `place`."""
    import pandas as pd

    values = found.values.__wrapped__
    if isinstance(values, dict):  # the columns of a spline
        values = np.column_stack([one for key, one in values.items() if str(key)[:2] != "__"])
    values = np.asarray(values) if _categories(values) is None else pd.Categorical(values)
    if values.shape[:1] != (n,):
        raise ValueError(f"{name} in `formula` must give a value for each row of `data`.")
    values = values[place]
    if found.metadata.kind.value == "categorical" or values.dtype.kind in "bOU":
        return read_factor(values, name)
    values = values.astype(float).reshape(len(place), -1)
    if (bad := ~np.isfinite(values).all(axis=1)).any():
        raise ValueError(f"{name} in `formula` is not finite at row {bad.argmax()} of `data`.")
    return Variable(values)
