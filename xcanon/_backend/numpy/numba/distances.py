"""The twin of `_core.distances.summed_differences`. SIMD lanes run along the rows of b."""

from ...trees import Array
from .compiling import kernel
from .lanes import add_product, if_less, load, splat, sqrt, store_first


@kernel
def between(
    a: Array,
    b: Array,
    slack_a: Array,
    slack_b: Array,
    root: bool,
    out: Array,
    top: int,
    bottom: int,
    panel: Array,
) -> None:
    """Fill rows `top` to `bottom` of each set. `panel` is work space.

    The panel, ``(vectors, k + 1, lanes)``, takes as many rows of b as stay in cache, transposed
    and with their slack last.
    """
    k, m, lanes = a.shape[2], b.shape[1], panel.shape[2]
    zero = splat(panel, 0)
    for at in range(len(a)):
        rows, result = a[at], out[at]
        for side in range(0, m, len(panel) * lanes):
            width = min(m - side, len(panel) * lanes)
            vectors = (width + lanes - 1) // lanes
            for v in range(vectors):
                for lane in range(min(lanes, width - v * lanes)):
                    for c in range(k):
                        panel[v, c, lane] = b[at, side + v * lanes + lane, c]
                    panel[v, k, lane] = slack_b[at, side + v * lanes + lane]
            for i0 in range(top, bottom, 4):
                i1, i2, i3 = (
                    min(i0 + 1, bottom - 1),
                    min(i0 + 2, bottom - 1),
                    min(i0 + 3, bottom - 1),
                )
                for v in range(vectors):
                    s0 = s1 = s2 = s3 = zero
                    for c in range(k):
                        column = load(panel, v, c)
                        gap = splat(panel, rows[i0, c]) - column
                        s0 = add_product(gap, gap, s0)
                        gap = splat(panel, rows[i1, c]) - column
                        s1 = add_product(gap, gap, s1)
                        gap = splat(panel, rows[i2, c]) - column
                        s2 = add_product(gap, gap, s2)
                        gap = splat(panel, rows[i3, c]) - column
                        s3 = add_product(gap, gap, s3)
                    j = side + v * lanes
                    for i, total in ((i0, s0), (i1, s1), (i2, s2), (i3, s3)):
                        slack = splat(panel, slack_a[at, i]) + load(panel, v, k)
                        total = if_less(total, slack, zero, total)
                        if root:
                            total = sqrt(total)
                        store_first(result, i, j, total, m - j)
