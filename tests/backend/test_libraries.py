"""The libraries under test are there, and their factorisations fail alike."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import close, normal, uncompiled_and
from tests.support.libraries import LIBRARIES
from xcanon._backend import backend_of


@pytest.mark.parametrize("name", LIBRARIES)
def test_library_is_present(name):
    if reason := LIBRARIES[name].missing():
        pytest.skip(reason)
    library = LIBRARIES[name]("float32")
    with library.context():
        assert library(lambda x: x + 1, np.zeros(1)) == 1


@pytest.mark.parametrize("as_table", [False, True])
def test_a_package_is_needed_only_where_it_is_used(as_table):
    """.ci/wheel runs this without pandas."""
    import pandas as pd

    x = normal(9, 2)
    assert xc.rank(pd.DataFrame(x) if as_table else x) == 2


def factorise(gram):
    be = backend_of(gram)
    with be.context():
        return be.cholesky(gram)


@uncompiled_and("jit-float32")
@pytest.mark.parametrize("p", [3, 12])
def test_a_failed_cholesky_is_not_finite_and_spoils_no_other(xp, p):
    x = normal(5, 40, p)
    gram = x.mT @ x
    gram[1, 1, 1] = 1e-3
    gram[2, -1] = gram[2, :, -1] = 0
    gram[3, 0, 0] = np.nan
    upper, inverse = xp(factorise, gram)
    assert np.isfinite(inverse).all(axis=(1, 2)).tolist() == [True, False, False, False, True]
    close(upper[::4], np.linalg.cholesky(gram[::4]).mT, xp.floor)


@pytest.mark.only("cupy-float64")
def test_launches_do_not_grow_with_a_batch_that_takes_every_route(xp):
    block = np.random.default_rng(0).standard_normal((10, 32, 4))
    block[0, :, 3] = block[0, :, 0]  # singular, tied and ill conditioned
    block[1, -2] = block[1, -1]
    block[2, :, 1] = block[2, :, 0] + 1e-4 * block[2, :, 1]
    small, large = (xp.array(np.tile(block, (copies, 1, 1))) for copies in (100, 400))
    costs = [counted(lambda x=x: xc.canonical_form(x)) for x in (small, large)]
    assert 0 < costs[0].launches == costs[1].launches
    assert costs[0].syncs == costs[1].syncs
