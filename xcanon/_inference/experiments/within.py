"""Repeated measures: the factors that label the columns of `x`, and their contrasts."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backend import Array
from ..._core.parts import total
from ..._inputs.arrays import Received
from ..._inputs.datasets import DataSets
from ..._inputs.tables import index_of, is_table
from .coding import require_levels, row_products, subsets, sum_codes
from .formula import Term, labels_of, read_factor


class Within:
    """Fully crossed factors over p columns. It is hashed by identity, as a constant of jit."""

    def __init__(self, within: Any, x: Received, taken: set[str]) -> None:
        p, columns = x.shape[-1], x.columns or ()
        for index in map(index_of, within.values() if isinstance(within, Mapping) else [within]):
            if index and index != columns and set(index) == set(columns):
                raise ValueError(
                    "`within` is indexed by the columns of `x`, in another order. "
                    "Put it in their order, as with `.loc[x.columns]`."
                )
        if is_table(within):
            import narwhals as nw

            table = nw.from_native(within, eager_only=True)
            within = {column.name: labels_of(column) for column in table.iter_columns()}
        if not isinstance(within, Mapping) or not all(isinstance(name, str) for name in within):
            raise TypeError(
                "`within` must map the name of each factor to its label for each column of `x`, "
                'as in {"time": ["pre", "post"]}.'
            )
        if not within:
            raise ValueError("`within` holds no factor. Name one, or leave `within` out.")
        self.p, self.codes, self.levels = p, {}, {}
        for name, labels in within.items():
            if name in taken:
                raise ValueError(f"{name!r} is in both `formula` and `within`. Keep it in one.")
            if np.shape(labels) != (p,):
                raise ValueError(
                    f"`within[{name!r}]` must hold a label for each of the {p} columns of `x`; "
                    f"got shape {np.shape(labels)}."
                )
            factor = read_factor(labels, f"within[{name!r}]")
            assert factor.levels is not None
            require_levels(name, factor.levels)
            self.codes[name], self.levels[name] = factor.values, factor.levels
        self._require_crossed()
        self.terms = list(subsets(self.levels))

    def _require_crossed(self) -> None:
        counts = Counter(zip(*(codes.tolist() for codes in self.codes.values()), strict=True))
        for cell in itertools.product(*(range(len(own)) for own in self.levels.values())):
            if counts[cell] != 1:
                pairs = zip(self.levels.items(), cell, strict=True)
                labels = {name: own[at] for (name, own), at in pairs}
                raise ValueError(
                    f"`within` is not fully crossed: {counts[cell]} columns of `x` have {labels}. "
                    "Each combination of levels needs exactly one."
                )

    def contrasts(self, term: Term) -> Array:
        """``(p, k)``: differences between the levels of the term's factors, summed over others."""
        codes = (sum_codes(len(self.levels[name]))[self.codes[name]] for name in term)
        return row_products(self.p, codes)


def on_one_origin(data: DataSets) -> DataSets:
    """The rows from an origin that all columns share, as the contrasts of the columns need."""
    x = data.x
    if data.origin:
        x = data.without_absent(x + total(tuple(part - part[:, :, :1] for part in data.origin)))
    return replace(data, x=x, origin=())
