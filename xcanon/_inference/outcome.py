"""The base of the records that hold one test for each data set."""

from typing import Any

from .._backend import Record
from .._inputs.to_table import Library, fields_of, to_table


class Outcome(Record):
    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each data set.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> len(xc.mardia(np.random.default_rng(0).standard_normal((4, 30, 2))).to_table())
        4
        """
        return to_table(library, fields_of(self))
