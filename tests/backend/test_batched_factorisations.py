"""While the small side is at most 32, a GPU takes the matrices of a batch together."""

import re

import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import close, normal
from xcanon._backend import backend_of

BATCH, GROUPS = 7, np.arange(60) % 3


def singular_values(x):
    return xc.fit(x).singular_values


CALLS = {
    "correlations": ((60, 40), lambda x: xc.canonical_correlations(x[..., :20], x[..., 20:])),
    "correlations of 40 and 3": (
        (60, 43),
        lambda x: xc.canonical_correlations(x[..., :40], x[..., 40:]),
    ),
    "ridged correlations": (
        (20, 300),
        lambda x: xc.canonical_correlations(x[..., :150], x[..., 150:], ridge="auto"),
    ),
    "discriminant": ((60, 40), lambda x: xc.discriminant(x, GROUPS)),
    "discriminant of 40 groups": ((120, 5), lambda x: xc.discriminant(x, np.arange(120) % 40)),
    "ridged discriminant": ((60, 20), lambda x: xc.discriminant(x, GROUPS, ridge=0.1)),
    "stepwise": ((60, 20), xc.stepwise),
    "contributions": ((60, 20), xc.contributions),
    "contributions of wide data": ((20, 50), xc.contributions),
    "block_form": ((60, 20), lambda x: xc.block_form(x, [[0, 1, 2], list(range(3, 20))])),
    "affine_map": ((60, 20), lambda x: xc.affine_map(x, x + 1)),
    "affine_map of wide data": ((20, 50), lambda x: xc.affine_map(x, x[..., :3])),
    "affine_map of wide data, of one width": ((20, 50), lambda x: xc.affine_map(x, x + 1)),
    "equivalent": ((60, 20), lambda x: xc.equivalent(x, x + 1)),
    "match": ((60, 3), lambda x: xc.match(x, x, metric="projection")),
    "form_from_distances": (
        (60, 4),
        lambda x: xc.form_from_distances(xc.squared_distances(x[..., 1:]), 3),
    ),
    "group_distances": ((60, 20), lambda x: xc.group_distances(x, GROUPS)),
    "singular_values": ((60, 20), singular_values),
}
NEED_FULL_RANK = {"correlations of 40 and 3", "discriminant"}  # else there is a 40 x 40 SVD


@pytest.mark.only("cupy-float32")
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize("name", CALLS)
def test_cupy_takes_no_matrix_alone(xp, name):
    shape, call = CALLS[name]
    x = normal(BATCH, *shape)
    if name not in NEED_FULL_RANK:
        x[::2, :, 0] = x[::2, :, 1]
    x = xp.array(x)
    assert counted(lambda: call(x)).loops == []


def unbatched_on_cuda(function, shape):
    """The calls to cuSOLVER that would loop over a stack, and how many calls there are."""
    import jax

    program = jax.jit(function).trace(jax.ShapeDtypeStruct((BATCH, *shape), np.float32))
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @cusolver_(\w+?)_ffi.*? : \(tensor<([\dx]+)xf32>", text)
    calls = [(routine, *map(int, sizes.split("x"))) for routine, sizes in calls]

    def loops(routine, *sizes):
        *stack, rows, columns = sizes
        too_long = min(rows, columns) <= 32 < max(rows, columns)
        return not stack or routine == "orgqr" or (routine.startswith("gesvd") and too_long)

    return [call for call in calls if loops(*call)], len(calls)


@pytest.mark.only("jit-float32")
@pytest.mark.parametrize("name", CALLS)
def test_jax_takes_no_matrix_alone_on_cuda(xp, name):
    shape, call = CALLS[name]
    loops, calls = unbatched_on_cuda(call, shape)
    assert calls > 0
    assert loops == []


@pytest.mark.only("jit-float32")
@pytest.mark.parametrize("shape", [(60, 20), (20, 50)])
def test_nor_does_the_gradient_of_singular_values(xp, shape):
    import jax

    loops, calls = unbatched_on_cuda(jax.grad(lambda x: singular_values(x).sum()), shape)
    assert calls > 0
    assert loops == []


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("shape", [(4, 50), (50, 4)])
def test_an_svd_by_way_of_the_small_square(xp, shape):
    stack = normal(3, *shape)
    stack[1], stack[2, 1], stack[2, :, 0] = 0, 0, 0
    values, vectors = xp(lambda stack: backend_of(stack).svd(stack), stack)
    close(values, np.linalg.svdvals(stack), 1e-14)
    close(vectors.mT @ vectors, np.tile(np.eye(4), (3, 1, 1)), 1e-14)
    close(vectors * values[:, None] ** 2 @ vectors.mT, stack.mT @ stack, 1e-14)
