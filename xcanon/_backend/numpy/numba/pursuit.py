"""The twin of `pursue`. A vector holds one entry of several directions."""

import numpy as np

from ...trees import Array, Tree
from .compiling import kernel
from .lanes import add_product, entry, if_less, lane_count, load, splat, sqrt, store
from .work import in_threads, padded, padded_size, read_only


def pursue(z: Array, used: Array, starts: Array, table: Array, *, steps: int) -> Tree:
    (b, n, k), directions = z.shape, len(table)
    width = padded_size(directions, z.dtype)
    settings = np.ones((6, width), z.dtype)
    settings[:, :directions] = table.T
    found = np.ones((b, k + 2, width), z.dtype)
    found[:, :k, :directions] = starts.mT
    z, used = read_only(z), read_only(used)

    def task(sets: slice) -> None:
        work = [padded(n, 1, z.dtype) for _ in range(3)]
        _pursue(z[sets], used[sets], settings, steps, found[sets], np.empty((n, k), z.dtype), *work)

    in_threads(task, b, n * (k + 8) * steps)
    found = np.ascontiguousarray(found[:, :, :directions].mT)
    return found[:, :, :k], found[:, :, k : k + 1], found[:, :, k + 1 :]


@kernel
def _project(rows: Array, n: int, axes: Array, at: int, t: Array) -> None:
    """Add the projections of n rows to t. Four sums at a time keep the multipliers busy."""
    for i in range(0, n, 4):
        i1, i2, i3 = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
        t0, t1, t2, t3 = load(t, i, 0), load(t, i1, 0), load(t, i2, 0), load(t, i3, 0)
        for j in range(rows.shape[1]):
            axis = load(axes, j, at)
            t0 = add_product(entry(rows, i, j), axis, t0)
            t1 = add_product(entry(rows, i1, j), axis, t1)
            t2 = add_product(entry(rows, i2, j), axis, t2)
            t3 = add_product(entry(rows, i3, j), axis, t3)
        store(t, i, 0, t0)
        store(t, i1, 0, t1)
        store(t, i2, 0, t2)
        store(t, i3, 0, t3)


@kernel
def _average(rows: Array, n: int, labels: Array, axes: Array, at: int) -> None:
    """The mean of label times row, four variables at a time."""
    last, zero, each = rows.shape[1] - 1, splat(rows, 0), splat(rows, 1 / n)
    for j in range(0, last + 1, 4):
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        s0 = s1 = s2 = s3 = zero
        for i in range(n):
            label = load(labels, i, 0)
            s0 = add_product(entry(rows, i, j), label, s0)
            s1 = add_product(entry(rows, i, j1), label, s1)
            s2 = add_product(entry(rows, i, j2), label, s2)
            s3 = add_product(entry(rows, i, j3), label, s3)
        store(axes, j, at, s0 * each)
        store(axes, j1, at, s1 * each)
        store(axes, j2, at, s2 * each)
        store(axes, j3, at, s3 * each)


@kernel
def _pursue(
    z: Array,
    used: Array,
    settings: Array,
    steps: int,
    found: Array,
    rows: Array,
    t: Array,
    labels: Array,
    own_votes: Array,
) -> None:
    k, zero, one = z.shape[2], splat(z, 0), splat(z, 1)
    for b in range(len(z)):
        n, axes = 0, found[b]
        for i in range(z.shape[1]):
            if used[b, i] > 0:
                square = 0.0
                for j in range(k):
                    rows[n, j] = z[b, i, j]
                    square += z[b, i, j] ** 2
                store(own_votes, n, 0, splat(z, -square))
                n += 1
        each = splat(z, 1 / n)

        for at in range(0, settings.shape[1], lane_count(z)):
            centre, per_width = load(settings, 0, at), one / load(settings, 1, at)
            bend, damping = load(settings, 2, at), load(settings, 3, at)
            third, fifth = (one + bend) / splat(z, 3), bend / splat(z, 5)
            for i in range(n):
                store(t, i, 0, zero)
            for step in range(steps + 1):
                _project(rows, n, axes, at, t)
                squares = zero
                for i in range(n):
                    squares = add_product(load(t, i, 0), load(t, i, 0), squares)
                unit = one / sqrt(squares * each)
                if step == steps:
                    break
                slopes = total = zero
                for i in range(n):
                    u = (load(t, i, 0) * unit - centre) * per_width
                    u = if_less(one, u, one, if_less(u, zero - one, zero - one, u))
                    square_u = u * u
                    slopes = add_product(one - square_u, one - bend * square_u, slopes)
                    label = u * (one - square_u * (third - fifth * square_u))
                    total = total + label
                    store(labels, i, 0, label)
                mean, newton = total * each, damping * slopes * each * per_width * unit
                for i in range(n):
                    label = load(labels, i, 0) - mean - newton * load(t, i, 0)
                    store(labels, i, 0, label)
                    store(t, i, 0, load(own_votes, i, 0) * each * label)
                _average(rows, n, labels, axes, at)

            low, high, above, below = load(settings, 4, at), load(settings, 5, at), zero, zero
            for i in range(n):
                value = load(t, i, 0) * unit
                up, down = if_less(high, value, one, zero), if_less(value, low, one, zero)
                above, below = above + up, below + down
                store(labels, i, 0, up - down)
            _average(rows, n, labels, axes, at)
            store(axes, k, at, above * each)
            store(axes, k + 1, at, below * each)
