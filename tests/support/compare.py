"""The one way in which the tests compare arrays. Each subject's helpers only choose tolerances."""

import numpy as np


def assert_close(actual, expected, *, rtol=0, atol=0, of_largest=0):
    """Assert equal shapes, NaN and inf in the same places, and close entries elsewhere.

    An entry may be off by `rtol` times its expected value, plus `atol`, plus `of_largest` times
    the largest finite expected value.
    """
    __tracebackhide__ = True
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    if of_largest:
        largest = np.max(np.abs(expected), where=np.isfinite(expected), initial=0) or 1
        atol = atol + of_largest * largest
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
