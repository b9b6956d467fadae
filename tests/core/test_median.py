"""The median that the robust steps share."""

import numpy as np
from numpy.testing import assert_array_equal

from xcanon._backend import backend_of
from xcanon._core.median import median

VALUES = np.random.default_rng(0).permutation(48).reshape(2, 8, 3).astype(float)
COUNTS = np.array([[3, 0, 1, 1, 0, 2, 0, 1], [0, 1, 0, 0, 4, 1, 1, 0]])[:, :, None]


def lower_median(counts):
    rows = [
        np.repeat(values, own[:, 0], axis=0) for values, own in zip(VALUES, counts, strict=True)
    ]
    return np.array([np.quantile(own, [0.5], axis=0, method="lower") for own in rows])


def test_it_is_the_lower_median_of_the_repeated_rows(xp):
    def medians(values, counts):
        be = backend_of(values)
        along_last = median(be, values.mT, counts.mT, axis=-1).mT
        return median(be, values), median(be, values, counts > 0), along_last

    plain, flagged, weighted = xp(medians, VALUES, COUNTS.astype(float))
    assert_array_equal(plain, lower_median(np.ones_like(COUNTS)))
    assert_array_equal(flagged, lower_median(COUNTS > 0))
    assert_array_equal(weighted, lower_median(COUNTS))
