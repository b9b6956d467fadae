"""Checks that every function shares. A check on values raises, or under a trace returns flags."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from .._backend import Array, Backend, Draws, DType, Tree, backend_of, tree_map
from .._core.diagonal import Diagonal
from .._core.shrinkage import Shrinkage
from .._core.tolerances import Tolerance
from . import block_position as place
from .arrays import Received, stored_rounding
from .tables import Columns

NanPolicy: TypeAlias = Literal["raise", "propagate", "omit"]
RidgeOption: TypeAlias = float | Literal["auto"]
Index: TypeAlias = tuple[int, ...]

_NAN_POLICIES = get_args(NanPolicy)


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_nan_policy(nan_policy: Any) -> None:
    if isinstance(nan_policy, str) and nan_policy == "marginalize":
        raise ValueError(
            "nan_policy='marginalize' scores a new row on the variables that it has. It works only "
            "in `outliers`, `OutlierDetector`, and those methods of `ManifoldClassifier` and "
            "`PopulationClassifier` that score each row alone. Here, use 'omit' or 'propagate'."
        )
    check_choice(nan_policy, "nan_policy", _NAN_POLICIES)


def check_rows(x: Received, name: str) -> None:
    """Require ``(..., n, p)``."""
    if len(x.shape) < 2:
        raise ValueError(
            f"`{name}` must have shape (..., n, p), with individuals in rows; got {x.shape}. "
            f"Use `{name}[:, None]` for one variable, or `{name}[None, :]` for one individual; "
            f"of a series, `{name}.to_frame()` or `[{name}]`."
        )


def broadcast_batches(**shapes: Index) -> Index:
    """The batch shape that the named arguments' leading axes broadcast to."""
    if not any(shapes.values()):
        return ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"`{name}` has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The leading (batch) axes do not broadcast: {listed}. "
            "Give each the same length, or length 1."
        ) from None


def flatten_batch(be: Backend, array: Array, batch: Index, core: int) -> Array:
    """Broadcast all but the last `core` axes to `batch`, and make them one axis."""
    tail = tuple(array.shape[array.ndim - core :])
    if tuple(array.shape) != batch + tail:
        array = be.xp.broadcast_to(array, batch + tail)
    return be.xp.reshape(array, (math.prod(batch), *tail))


def broadcast_tree(be: Backend, tree: Tree, own: Index, batch: Index) -> Tree:
    """Broadcast the leading axes of each array, which have shape `own`, to `batch`."""
    if own == batch:
        return tree
    return tree_map(lambda a: be.xp.broadcast_to(a, (*batch, *a.shape[len(own) :])), tree)


def flatten_tree(be: Backend, tree: Tree, own: Index, batch: Index) -> Tree:
    """The same, and make them one axis."""
    if not batch:
        return tree_map(lambda a: a[None, ...], tree)
    return tree_map(lambda a: flatten_batch(be, a, batch, a.ndim - len(own)), tree)


def require(be: Backend, bad: Array, message: Callable[[Index], str]) -> Array | None:
    """Raise for the first flag that is set. Under a trace, hand the flags back to mask with."""
    found = be.any(bad)
    if found:
        flags = be.to_numpy(bad)
        raise ValueError(message(tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))))
    if found is False:
        return None
    be.note_failure(bad)
    return bad


def either(*flags: Array | None) -> Array | None:
    """The union of those flags that are given."""
    union = None
    for flag in flags:
        if flag is not None:
            union = flag if union is None else union | flag
    return union


def mark(
    be: Backend,
    results: Tree,
    flags: Array | None,
    value: float | None = None,
    *,
    overwrite: bool = False,
) -> Tree:
    """The results, with `value` where the flags are set. These line up with the leading axes.

    The default says that a result is unknown: it is NaN, -1 or False, according to the dtype.
    With `overwrite`, the results are new arrays of their full shape, and need not be copied.
    """
    if flags is None or (not overwrite and be.any(flags) is False):
        return results

    def marked(result: Array) -> Array:
        blank = value
        if blank is None:
            blank = -1 if be.xp.isdtype(result.dtype, "integral") else math.nan
            blank = False if result.dtype == be.xp.bool else blank
        where = flags[(..., *[None] * (result.ndim - flags.ndim))]
        return (
            be.overwrite(result, where, blank) if overwrite else be.xp.where(where, blank, result)
        )

    return tree_map(marked, results)


def in_data_set(index: Index) -> str:
    """Words for a place in a batch, or none if there is no batch."""
    index = place.of_data_set(index)
    return f" in data set {index[0] if len(index) == 1 else index}" if index else ""


def not_finite(
    be: Backend, x: Array, index: Index, name: str, columns: Columns | None, given: Array = None
) -> str:
    """The message for an entry of ``(..., n, p)`` data that cannot be used.

    `given` is the argument as it came, if its dtype may have been wider.
    """
    *batch, row, column = index
    row, value = place.of_row(name, row), float(be.to_numpy(x[index]))
    where = f"{in_data_set(tuple(batch))} at row {row}, column "
    where += repr(columns[column] if columns else column)
    if given is not None and math.isinf(value):
        source = backend_of(given)
        value = float(source.to_numpy(source.xp.broadcast_to(given, x.shape)[index]))
        if math.isfinite(value):
            return f"`{name}` holds {value:g}{where}, which is too large for {narrower(be, x)}"
    what = "NaN (a missing value)" if math.isnan(value) else f"{value:g}"
    cause = "which is too large to compute with" if math.isfinite(value) else "which is not finite"
    return (
        f"`{name}` holds {what}{where}, {cause}. Correct it, or pass nan_policy='omit' to leave "
        "such rows out, or nan_policy='propagate' for NaN results."
    )


def narrower(be: Backend, x: Array) -> str:
    """The end of a message about numbers that are out of the range of `x`."""
    return (
        f"float{be.xp.finfo(x.dtype).bits}, the dtype in which this call works. Rescale it, or "
        "pass all the data as float64."
    )


def tolerance_for(be: Backend, dtype: DType, rtol: Any, *stored: Received) -> Tolerance:
    """Check `rtol`, and note how coarsely the arguments that decide a rank were stored."""
    eps = float(be.xp.finfo(dtype).eps)
    if rtol is None:
        rtol = eps**0.75
    elif not isinstance(rtol, numbers.Real):
        raise TypeError(f"`rtol` must be a plain number or None; got {type(rtol).__name__}.")
    elif not 0 <= float(rtol) < 1:
        raise ValueError(
            f"`rtol` is a ratio of singular values and must lie in [0, 1); got {rtol}."
        )
    levels = [stored_rounding(argument) for argument in stored]
    return Tolerance(
        float(rtol), levels[0] if len(levels) == 1 else (max(map(max, levels), default=0.0),)
    )


def is_auto(ridge: Any) -> bool:
    """Whether a ridge, as it was given or as it was checked, is to be estimated from the rows."""
    if isinstance(ridge, Diagonal):
        return isinstance(ridge.ridge, Shrinkage)
    return isinstance(ridge, str) and ridge == "auto"


def refuse_auto(ridge: Any, reason: str, remedy: str = "Give `ridge` as a number.") -> None:
    """Raise for ``ridge="auto"`` in a call that lacks the rows to estimate it from."""
    if is_auto(ridge):
        raise ValueError(f"ridge='auto' is estimated from all the rows, but {reason}. {remedy}")


def read_rng(be: Backend, rng: Any, *arrays: Tree) -> Draws:
    """The draws for a call on `arrays`: from a seed, a NumPy generator or, on JAX, a key."""
    if rng is None and be.is_traced(*arrays):
        raise ValueError(
            "`rng` is None under a JAX trace, which would freeze the draws into the compiled "
            "function. Pass a JAX key, or a seed if fixed draws are what you want."
        )
    try:
        return be.draws(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "`rng` must be a seed that is not negative, a numpy.random.Generator or, with JAX "
            f"arrays, a JAX key; got {rng!r}."
        ) from error


def check_memory(be: Backend, like: Array, shape: Index, what: str, remedy: str) -> None:
    """Refuse at once a result that the host could never hold. A symbolic size passes."""
    size = math.prod(shape) * (be.xp.finfo(like.dtype).bits // 8)
    if not isinstance(size, int) or size < 2**28 or not be.on_host(like):
        return
    import psutil

    if size > (memory := psutil.virtual_memory().total):
        raise MemoryError(
            f"{what} of shape {shape} would take {size / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB. {remedy}"
        )
