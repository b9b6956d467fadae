"""Tests as they are published: an effect size, and a table of text."""

import math
from typing import Any

import numpy as np

from ..._backend import Array, Backend, backend_of
from ..._inputs.to_table import on_host

_MOST_ROWS = 100

_CRITERIA = {
    "pillai": "Pillai",
    "wilks": "Wilks",
    "hotelling_lawley": "Hotelling-Lawley",
    "roy": "Roy",
    "t2": "T^2",
}

_COLUMNS = {
    "statistic": ("", "#.4g"),
    "f": ("F", ".2f"),
    "df1": ("df1", ".7g"),
    "df2": ("df2", ".7g"),
    "epsilon": ("epsilon", ".3f"),
    "pvalue": ("p", "#.3g"),
    "adjusted_pvalue": ("p (Holm)", "#.3g"),
    "permutation_pvalue": ("p (perm.)", "#.3g"),
    "fwer_pvalue": ("p (FWER)", "#.3g"),
    "cluster_pvalue": ("p (cluster)", "#.3g"),
    "partial_eta_squared": ("partial eta^2", ".3f"),
}
"""The fields that are printed, with the heading and the format of each."""


def explained_share(be: Backend, f: Array, df1: Array, df2: Array) -> Array:
    """Partial η² from an F statistic: ``df1 * F / (df1 * F + df2)``."""
    xp, finite = be.xp, be.xp.isfinite(f)
    effect, error = (xp.where(finite, value, 1.0) for value in (f, df2))
    effect = effect * xp.where(finite, df1, 1.0)
    limit = xp.where(xp.isnan(f), math.nan, xp.ones_like(error))
    return xp.where(finite, effect / (effect + error), limit)


def term_labels(terms: tuple[Any, ...]) -> list[str]:
    """The name of each term; "a - b" for a pair of levels."""
    return [term if isinstance(term, str) else " - ".join(map(str, term)) for term in terms]


def format_table(record: Any, test: str = "") -> str | None:
    """A line for each test in a record; None if they are too many, or have no values yet."""
    f = record.f
    if not hasattr(f, "__dlpack__") or backend_of(f).is_traced(f):
        return None
    if not 0 < math.prod(f.shape) <= _MOST_ROWS:
        return None
    fields, axes = record._columns(), record._axes()
    places, batch = list(np.ndindex(*f.shape)), f.ndim - len(axes)
    columns = [["data set", *(",".join(map(str, at[:batch])) for at in places)]] if batch else []
    for axis, (name, labels) in enumerate(axes.items(), batch):
        columns.append([name.replace("_", " "), *(str(labels[at[axis]]) for at in places)])
    aligned = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    for name, (heading, style) in _COLUMNS.items():
        if name in fields:
            values = on_host(fields[name]).ravel().tolist()
            values = [round(value, 2) for value in values] if name.startswith("df") else values
            cells = [format(value, style).removesuffix(".") for value in values]
            cells.insert(0, heading or _CRITERIA.get(test, test.capitalize()))
            aligned.append([cell.rjust(max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line) for line in zip(*aligned, strict=True))
