"""Each row against the fit of the rows before it."""

import math
from functools import partial
from typing import Any

from .._backend import Array, Backend, Tree, tree_map
from .._core.factorization import Factorization
from .._core.parts import Parts, difference, split
from .._inputs.arrays import Received, as_float, receive_optional
from .._inputs.checks import either, flatten_batch, mark
from .._inputs.new_rows import RowPolicy, entry_rounding, policy_for_fit, split_missing
from .._inputs.windows import read_windowed, windows_without_fit
from .._streaming.windows import over_windows
from .full_model import full_model
from .rows import Rows, Tests


def against_windows(
    given: Received, window: Any, weights: Any, rtol: Any, nan_policy: RowPolicy
) -> Tests:
    """The tests of all the rows, with blanks for the first `window` of them."""
    options = {"weights": weights, "rtol": rtol, "nan_policy": policy_for_fit(nan_policy)}
    data, series, windows = read_windowed(given, window, 1, followed=True, **options)
    be, xp, (b, _, p), length = data.be, data.be.xp, data.x.shape, windows.length
    if length <= p:
        raise ValueError(
            f"`window` is {length}, and `x` has {p} columns. A test needs a window with more rows "
            "than columns, and several times as many to have any power."
        )
    filled, missing = split_missing(given) if nan_policy == "marginalize" else (given, None)
    parts, skipped = series.parts, None if data.weights is None else data.weights[:, :, 0] == 0
    if missing is not None:  # the fits omit these rows, but they are judged on what they have
        parts = split(be, filled.parts, data.x.dtype)
        parts = tuple(flatten_batch(be, part, data.batch, 2) for part in parts)
        missing = flatten_batch(be, be.asarray(missing), data.batch, 2)
        skipped = xp.all(missing, axis=-1)
        if (own := receive_optional(weights, "weights")) is not None:
            own = flatten_batch(be, as_float(be, own, data.x.dtype), data.batch, 1)
            skipped = skipped | ~(own > 0)
    rows, test = (parts, entry_rounding(be, given, parts), missing), _TESTS[rtol is not None]
    tests, count = over_windows(be, series, None, data.tolerance, windows, test, rows)
    unknown = either(
        windows_without_fit(data, windows, count), None if skipped is None else skipped[:, length:]
    )

    def finished(field: Array) -> Array:
        blank = False if field.dtype == xp.bool else math.nan
        first = be.full((b, length, *field.shape[3:]), blank, field.dtype)
        later = mark(be, field[:, :, 0, ...], unknown, blank)
        return data.unflatten(xp.concat([first, later], axis=1))

    return tree_map(finished, tests)


def _tests(
    be: Backend, fits: Factorization, origin: Parts, following: Tree, *, dropped: bool
) -> Tree:
    """Those of one row for each fit, and the fits' counts."""
    parts, stored, missing = following
    rows = Rows(difference(be, parts, origin), stored, missing=missing)
    # A window's transform can be squared without overflow, which spares a scaled copy of each.
    inflation = be.squares(fits.transform)[:, None, :] * be.stop_gradient(fits.length) ** 2
    return full_model(be, fits, inflation).test(be, rows, dropped=dropped), fits.count[:, 0, 0]


_TESTS = {dropped: partial(_tests, dropped=dropped) for dropped in (False, True)}
"""Made once, so that a compiled program is found again."""
