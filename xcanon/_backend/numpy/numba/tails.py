"""The Beta and F tails, for many values that share a few parameters.

The continued fraction is that of `xcanon._core.special.incomplete_beta`, in float64.
"""

import math

import numpy as np

from ...trees import Array
from .compiling import kernel
from .work import in_threads, read_only

_RUN = 128
"""Values that take the fraction's steps together, in loops that the compiler vectorises."""

_BLOCK = 2**13
"""Values whose logarithms NumPy takes while they are in cache."""


def log_tail(law: str, x: Array, *others: Array) -> Array:
    a, b = (np.asarray(each, np.float64) / (2 if law == "f" else 1) for each in others[:2])
    arrays = np.broadcast_arrays(x, a, b, others[2] if law == "beta" else x)
    shape = arrays[0].shape
    tables = [each.reshape(-1, shape[-1]) for each in arrays]
    out = np.empty(tables[0].shape, x.dtype)
    rows, columns = max(_BLOCK // shape[-1], 1), min(shape[-1], _BLOCK)
    blocks = [
        np.s_[i : i + rows, j : j + columns]
        for i in range(0, len(out), rows)
        for j in range(0, shape[-1], columns)
    ]

    def task(span: slice) -> None:
        for block in blocks[span]:
            vectors = (np.asarray(each[block], np.float64).ravel() for each in tables)
            out[block] = _of_block(law, *vectors).reshape(out[block].shape)

    in_threads(task, len(blocks), 8 * _BLOCK)
    return out.reshape(shape)


def _of_block(law: str, x: Array, a: Array, b: Array, rest: Array) -> Array:
    if law == "f":
        odds = np.maximum(x, 0) * a / b
        rest = 1 / (1 + odds)
        x = np.where(odds < 1, odds * rest, 1 - rest)
    small = np.maximum(np.minimum(x, rest), 0)
    fraction, terms = np.empty((2, len(x)))
    lower, work = np.empty(len(x), np.bool_), np.empty(9 * _RUN)
    logs = np.log(small), np.log1p(-small)
    _outer_tail(*map(read_only, (x, rest, a, b)), *logs, fraction, terms, lower, work)
    terms -= np.log(fraction)
    return np.where(lower, np.log1p(-np.exp(np.maximum(terms, -700))) * (terms > -700), terms)


@kernel
def _log_beta(a: float, b: float) -> float:
    a, b = min(a, b), max(a, b)
    if not a > 0:
        return math.nan
    if b < 100:
        return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    # Stirling's series, so that the two large terms cancel exactly.
    series = (
        (1 / b - 1 / (a + b)) / 12 - (b**-3 - (a + b) ** -3) / 360 + (b**-5 - (a + b) ** -5) / 1260
    )
    return math.lgamma(a) + a - a * math.log(b) - (a + b - 0.5) * math.log1p(a / b) + series


@kernel
def _outer_tail(
    xs: Array,
    rests: Array,
    firsts: Array,
    seconds: Array,
    log_small: Array,
    log_large: Array,
    fraction: Array,
    log_density: Array,
    is_lower: Array,
    work: Array,
) -> None:
    """The tail away from the mean is ``exp(log_density) / fraction``. It may be the lower one."""
    near, far, point, distance = work, work[_RUN:], work[2 * _RUN :], work[3 * _RUN :]
    value, upper, lower, last, change = (
        work[4 * _RUN :],
        work[5 * _RUN :],
        work[6 * _RUN :],
        work[7 * _RUN :],
        work[8 * _RUN :],
    )
    known_a = known_b = log_beta = math.nan
    for start in range(0, len(xs), _RUN):
        size = min(_RUN, len(xs) - start)
        for i in range(size):
            at = start + i
            a, b, x, rest = firsts[at], seconds[at], xs[at], rests[at]
            if a != known_a or b != known_b:
                known_a, known_b, log_beta = a, b, _log_beta(a, b)
            mirrored = rest < x
            small = max(rest if mirrored else x, 0.0)
            x, rest = (1 - small, small) if mirrored else (small, 1 - small)
            gap = a * -rest + b * x
            below = gap * (a + b + 2) < 0.75 * (b - a)
            of_small, of_large = (b, a) if mirrored else (a, b)
            log_density[at] = of_small * log_small[at] + of_large * log_large[at] - log_beta
            is_lower[at] = below
            near[i], far[i] = (a, b) if below else (b, a)
            point[i], distance[i] = (x, 1 - gap) if below else (rest, 1 + gap)
        for i in range(size):
            value[i] = upper[i] = near[i] / (near[i] + 1) * distance[i]
            lower[i], last[i] = 0.0, 1 / (near[i] + 1)
        for m in range(1, 2000):
            for i in range(size):
                a, b, x = near[i], far[i], point[i]
                per_last, per_next, left = last[i], 1 / (a + (2 * m + 1)), (b - m) * x
                top = (a + (m - 1)) * per_last * ((a + b + (m - 1)) * x * per_last) * m * left
                bottom = m + m * left * per_last + (a + m) * per_next * (distance[i] + m * (2 - x))
                lower[i], upper[i] = 1 / (bottom + top * lower[i]), bottom + top / upper[i]
                change[i], last[i] = upper[i] * lower[i], per_next
                value[i] *= change[i]
            going = 0
            for i in range(size):
                going += abs(change[i] - 1) > 2e-13
            if going == 0:
                break
        for i in range(size):
            fraction[start + i] = value[i]
