"""A fit in one pass over rows that need not fit in memory."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np

from .._backend import HOST, DType, backend_of, common_backend, map_record, public, tree_map
from .._core.parts import split
from .._geometry.whitener import Whitener, whitener_of
from .._inputs import block_position as place
from .._inputs.arrays import Received, receive, receive_optional, stored_rounding, working_type
from .._inputs.checks import NanPolicy, check_nan_policy, refuse_auto, tolerance_for
from .._inputs.datasets import DataSets
from .._inputs.diagonal import read_diagonal
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import move
from .._inputs.pairing import require_same_rows
from .._inputs.progress import progress_bar
from .._inputs.read_data import read_data
from .._inputs.tables import Columns, columns_of, is_table, match_columns
from .fit_summary import Rows, fit_summaries, joined, kept_origin, read_piece, rows_of
from .sample import MERGES_PER_LEVEL
from .summary import Summary, merged, of_factorization, summarise, with_last_rows

_LEAST_NUMBERS = 2**16
"""Numbers worth a summary. Smaller chunks wait until they make up as many."""


@entry_point("chunks weights", whole=True)
def fit_chunks(
    chunks: Iterable[Any],
    *,
    ridge: float = 0.0,
    reg_covar: Any = 0.0,
    weights: Iterable[Any] | None = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
    progress: bool | None = None,
) -> Whitener:
    """Fit rows that come in chunks: `fit` of their concatenation, in one pass and little memory.

    The rank, the accuracy and the orientation of W are those of `fit`. This cannot be traced.

    Parameters
    ----------
    chunks : iterable of arrays or tables, shape (n_i, p)
        Of any sizes, 0 included. Tables are matched by name to the first. Each chunk is read in
        blocks, so it may be a memory-mapped array. One such array may stand for the iterable.
    weights : iterable of arrays, shape (n_i,), optional
        One for each chunk.
    ridge, reg_covar, rtol, nan_policy
        As for `fit`, but the ridge must be a number. An error names the chunk by its position, and
        the row within it.
    progress : bool, optional
        Whether to show a bar. By default one appears on a terminal, after a second.

    Returns
    -------
    Whitener
        In the library of the chunks, and the widest of their floating dtypes.

    Notes
    -----
    Chunks are joined by the formula of `Moments.merge`, which never squares the condition number.
    The invariance is that of `fit`.

    Examples
    --------
    >>> xc.fit_chunks(np.array([[i, 2 * i], [i + 1, 2 * i + 2]]) for i in range(50))
    Whitener(p=2, count=100.0, rank=1)
    """
    stream = Stream(nan_policy, ridge, rtol, "chunks", reg_covar)
    backend_of(chunks)  # refuses a Dask array, which reading would load
    named: Iterable[tuple[str, Any, Any]]
    if is_table(chunks) or len(getattr(chunks, "shape", ())) == 2:
        whole = _sliceable(chunks, "chunks", None)
        named, total, unit = [("chunks", whole, weights)], whole.shape[0], "rows"
    else:
        named, total, unit = _numbered(chunks, weights), length_hint(chunks) or None, "chunks"
    with progress_bar(total, progress, unit) as bar:
        for name, chunk, frequencies in named:
            for rows in stream.read(name, chunk, frequencies):
                bar.update(rows if unit == "rows" else 0)
            bar.update(unit == "chunks")
    return stream.finish()


def _numbered(chunks: Any, weights: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(chunks, str | bytes) or not isinstance(chunks, Iterable):
        raise TypeError(
            f"`chunks` must be an iterable of (n_i, p) arrays or tables; got "
            f"{type(chunks).__name__}. For a file, pass a reader of it or a memory-mapped array."
        )
    end = object()
    each = None if weights is None else iter(weights)
    for position, chunk in enumerate(chunks):
        frequencies = None if each is None else next(each, end)
        if frequencies is end:
            raise ValueError(f"`weights` ended at chunk {position}. Give one array for each chunk.")
        yield f"chunks[{position}]", chunk, frequencies
    if each is not None and next(each, end) is not end:
        raise ValueError("`weights` has more entries than `chunks`. Give one array for each chunk.")


class Stream:
    """What has been read so far."""

    def __init__(
        self, nan_policy: NanPolicy, ridge: Any, rtol: Any, name: str, reg_covar: Any = 0.0
    ) -> None:
        check_nan_policy(nan_policy)
        refuse_auto(ridge, "a stream does not keep them", "Use `fit`, or give `ridge` as a number.")
        # A vector's length and labels are checked against the first chunk.
        p = np.shape(reg_covar)[-1] if np.ndim(reg_covar) else None
        read_diagonal(HOST, ridge, reg_covar, np.float64, p)
        tolerance_for(HOST, np.float64, rtol)
        self.nan_policy = nan_policy
        self.options = {"ridge": ridge, "rtol": rtol, "nan_policy": nan_policy, "name": name}
        self.options["reg_covar"] = reg_covar
        self.n, self.p = 0, 0
        self.columns: Columns | None = None
        self.like: dict[str, Any] = {}  # an empty array of the chunks' library, by chunk's name
        self.widths: set[int | None] = set()  # of the floats; None for integers
        self.only_integers: Any = True  # for each column, whether it has held only integers
        self.rounding: Any = 0.0  # and its coarsest rounding
        self.omitted = self.invalid = False
        self.waiting: list[Rows] = []
        self.rows_waiting = 0
        self.levels: list[tuple[int, Summary | None]] = []  # merges and their result; latest first

    @public
    def fit_first(self, x: Any, weights: Any, *, oriented: bool) -> Whitener:
        """`fit` of the first rows, which are in the host's memory.

        Unless `oriented`, none of them is kept to orient a later W. Wide data are kept whole.
        """
        name = self.options["name"]
        given = receive(x, name)
        if given.shape[0] <= given.shape[1]:
            self.read_all(name, x, weights)
            return self.finish()
        data = read_data(given, weights=weights, **self.options)
        with HOST.blockwise(data.x):
            data.require_two_rows()
            whitener = whitener_of(data)
            fitted = tree_map(lambda array: array[None], whitener._factorization)
            # The fit gives the summary, unless it holds a ridge or took a column's small variance
            # for rounding. Among later rows that variance may count.
            dropped = np.ptp(data.x[0][:, fitted.length[0, 0] == 0], axis=0).any()
            afresh = dropped or data.ridge is not None
            no_rows = replace(data, x=data.x[:, :0], weights=None)
            rows = rows_of(data if oriented or afresh else no_rows)
            summary = summarise(*rows) if afresh else of_factorization(fitted, rows.origin)
            self._add(with_last_rows(HOST, summary, rows.x) if oriented else summary)
        self.p, self.columns = given.shape[1], given.columns
        self._note(name, given)
        return whitener

    @public
    def read_all(self, name: str, chunk: Any, weights: Any) -> None:
        for _ in self.read(name, chunk, weights):
            pass

    def read(self, name: str, chunk: Any, weights: Any) -> Iterator[int]:
        """Take in a chunk, and yield the number of rows of each block as it is done."""
        # A table with no rows has no dtypes to go by.
        if is_table(chunk) and _is_empty(chunk):
            return
        require_same_rows(**{name: chunk}, weights=weights)
        self.columns = self.columns or columns_of(chunk)
        chunk = array = _sliceable(chunk, name, self.columns)
        if isinstance(chunk, Received):
            self.columns, array = chunk.columns or self.columns, chunk.parts[0]
        source, n = backend_of(array), self._check_shape(name, tuple(chunk.shape))
        if n == 0:
            return
        given = receive_optional(weights, "weights")
        if given is not None and given.shape != (n,):
            raise ValueError(
                f"`weights` must have shape ({n},), one for each row of `{name}`; "
                f"got {given.shape}."
            )
        # A library that compiles would do so for each size of chunk, and may lack float64.
        in_place = not source.compiles and not source.on_host(array)
        size = max(8 * (source if in_place else HOST).block_size // self.p + 1, 16 * self.p)
        plain = given is None and self.nan_policy != "omit"
        if plain and source is HOST and array.dtype == np.float64:
            size *= 4  # such rows are read where they lie
        for start in range(0, n, size):
            stop = min(start + size, n)
            block = _rows(chunk, start, stop, name)
            self._note(name, block)
            large = stop - start >= self._rows_per_summary
            arrays = [block, given and _rows(given, start, stop, "weights")]
            if not (in_place and large):
                arrays = [given and _on_host(given) for given in arrays]
            try:
                with place.in_block(place.Corner((), {name: start})):
                    data = read_piece(*arrays, nan_policy=self.nan_policy, name=name)
            except ValueError as error:
                raise ValueError(str(error).replace("`weights`", _weights_of(name))) from None
            self._take(data)
            yield stop - start

    @property
    def _rows_per_summary(self) -> int:
        return max(_LEAST_NUMBERS // self.p, 4 * self.p)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> int:
        if shape[:1] == (0,) and not any(shape):
            return 0
        if len(shape) != 2 or shape[1] == 0:
            raise ValueError(
                f"`{name}` must have shape (n, p), with individuals in rows; got {shape}. Use "
                "`chunk[:, None]` for one variable, or `chunk[None, :]` for one individual."
            )
        if self.p and shape[1] != self.p:
            raise ValueError(
                f"`{name}` has {shape[1]} columns, and the chunks before it have {self.p}. "
                "Every chunk must hold the same variables."
            )
        if not self.p:
            read_diagonal(HOST, 0.0, self.options["reg_covar"], np.float64, shape[1], self.columns)
        self.p = shape[1]
        return shape[0]

    def _note(self, name: str, block: Received) -> None:
        """Record the library and the dtypes of a block."""
        array = block.parts[0]
        source = backend_of(array)
        if source.is_traced(array):
            raise TypeError(
                f"`{name}` is traced, and `fit_chunks` is eager. Call it outside jit, vmap and "
                "grad, or pass the concatenated rows to `fit`."
            )
        if source.is_differentiated(array):
            raise TypeError(
                f"`{name}` requires a gradient, and `fit_chunks` has no derivative. Call it under "
                "`torch.no_grad()`, or pass the concatenated rows to `fit`."
            )
        common_backend(**self.like | {name: array})
        if source is not HOST and not self.like:
            self.like = {name: source.full((0,), 0.0)}
        floating = source.xp.isdtype(array.dtype, "real floating")
        self.widths.add(source.xp.finfo(array.dtype).bits if floating else None)
        self.only_integers = self.only_integers & (np.array(block.bits) == 0)
        self.rounding = np.maximum(self.rounding, stored_rounding(block))
        self.n += block.shape[0]

    def _take(self, data: DataSets) -> None:
        self.omitted |= data.omitted is not None
        self.invalid |= data.invalid is not None
        if self.invalid:
            return
        rows = rows_of(data)
        if rows.be is not HOST or rows.x.shape[1] >= self._rows_per_summary:
            with rows.be.blockwise(rows.x):
                self._flush()
                self._add(rows.summary())
        elif rows.x.shape[1]:
            # A copy, since a reader may fill the same buffer again.
            self.waiting.append(rows._replace(x=rows.x.copy()))
            self.rows_waiting += rows.x.shape[1]
            if self.rows_waiting >= self._rows_per_summary or len(self.waiting) >= max(
                1024, 4 * self.p
            ):
                self._flush()

    def _flush(self) -> None:
        if self.waiting:
            self._add(joined(self.waiting, self.waiting[0].origin).summary())
        self.waiting, self.rows_waiting = [], 0

    def _add(self, summary: Summary | None) -> None:
        for level, (merges, earlier) in enumerate(self.levels):
            summary = merged(earlier, summary)
            if merges + 1 < MERGES_PER_LEVEL:
                self.levels[level] = (merges + 1, summary)
                return
            self.levels[level] = (0, None)
        self.levels.append((1, summary))

    @public
    def finish(self) -> Whitener:
        if self.n < 2:
            raise ValueError(
                f"`chunks` has {self.n} row{'' if self.n else 's'} in all, and a variance needs at "
                "least 2. Add rows; if it is an iterator, check that it was not already used up."
            )
        be = common_backend(**self.like)
        bits = max(be.xp.finfo(be.float_type(width)).bits for width in self.widths)
        dtype = HOST.float_type(bits)
        if self.levels and not self.invalid:
            self._flush()
            summary = merged(*(summary for _, summary in reversed(self.levels)))
            # One row that weighs as much as all, for the checks that depend on the count.
            x, count = np.zeros((1, self.p + 1, self.p)), np.zeros((1, self.p + 1, 1))
            count[0, 0] = summary.sample.weight.item() if summary else 0
            data = self._checked(x, count, dtype)
            whitener = fit_summaries(data, [summary], self.only_integers, dtype)
        else:
            whitener = self._fit_waiting(dtype)
        moved = partial(move, be, dtype=be.float_type(bits))
        return whitener if be is HOST else map_record(moved, whitener)

    def _fit_waiting(self, dtype: DType) -> Whitener:
        """Fit rows that were too few for a summary to be any smaller than they are."""
        zeros = np.zeros((1, 1, self.p))
        origin = (
            kept_origin(self.waiting[0].origin, self.only_integers)
            if self.waiting
            else (zeros,) * 2
        )
        # Rows that took no part still count towards the shape of the results.
        absent = np.zeros((1, max(min(self.n, self.p + 1) - self.rows_waiting, 0), self.p))
        padding = [Rows(HOST, absent, absent[:, :, :1], origin)] if absent.size else []
        _, x, weights, _ = joined([*self.waiting, *padding], origin)
        data = self._checked(x, weights, dtype)
        data.origin = split(HOST, origin, dtype) if np.any(self.only_integers) else ()
        return whitener_of(data)

    def _checked(self, x: Any, weights: Any, dtype: DType) -> DataSets:
        """Rows as the core takes them, with the flags and the rounding of all the chunks."""
        weights = None if weights is None else weights[0, :, 0]
        rows = receive(x[0].astype(dtype), "x")._replace(columns=self.columns)
        data = read_data(rows, weights=weights, **self.options)
        data = replace(
            data,
            tolerance=data.tolerance._replace(stored=tuple(self.rounding.tolist())),
            omitted=np.array([[self.omitted]]),
            invalid=np.array([self.invalid]),
        )
        data.require_two_rows()
        return data


def _is_empty(table: Any) -> bool:
    # The length of a Dask table is a computation.
    return isinstance(table, Sized) and not hasattr(table, "compute") and len(table) == 0


def _sliceable(chunk: Any, name: str, columns: Columns | None) -> Any:
    """An array as it is, since one on disk is read only when it is sliced; else its numbers."""
    if is_table(chunk) or not hasattr(chunk, "shape") or hasattr(chunk, "tocsr"):
        return receive(chunk, name, columns)
    if columns and (own := columns_of(chunk)) and own != columns:
        return chunk[..., match_columns(own, columns, name)]
    return chunk


def _weights_of(name: str) -> str:
    return f"`weights{name.removeprefix('chunks').removeprefix('x')}`"


def _rows(chunk: Any, start: int, stop: int, name: str) -> Received:
    if isinstance(chunk, Received):
        return chunk._replace(parts=tuple(part[start:stop, ...] for part in chunk.parts))
    return receive(chunk[start:stop, ...], name)


def _on_host(block: Received) -> Received:
    source = backend_of(block.parts[0])
    if block.bits == (16,):  # NumPy lacks one of the two formats
        dtype = working_type(source, block)
        block = Received((source.xp.astype(block.parts[0], dtype),), (32,))
    return block._replace(parts=tuple(map(source.to_numpy, block.parts)))
