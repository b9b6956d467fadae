"""Comparisons of a model with the answers and labels that it should have."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.compare import assert_close

from .cases import answers

HERE = Path(__file__).parent


def assert_same_answers(found, expected, *, ulps):
    """Numbers agree to `ulps` units of rounding in the largest; all else agrees exactly."""
    for name, wanted in expected.items():
        got = found[name]
        assert got.shape == wanted.shape, name
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, err_msg=name)
            continue
        assert got.dtype == wanted.dtype, name
        assert_close(got, wanted, of_largest=ulps * np.finfo(wanted.dtype).eps)


def assert_kept_answers(model, folder, name):
    """Another machine may round otherwise, which the collinear cases magnify by 1e7."""
    with np.load(HERE / folder / "answers" / f"{name}.npz") as file:
        expected = dict(file)
    new, names = expected.pop("new"), expected.pop("new_names").tolist()
    found = answers(model, pd.DataFrame(new, columns=names) if names else new)
    assert_same_answers(found, expected, ulps=1e8 if "collinear" in name else 64)


def assert_same_labels(found, expected):
    assert found.dtype == expected.dtype
    assert list(map(repr, found)) == list(map(repr, expected))  # types and time zones too
