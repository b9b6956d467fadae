"""A GPU takes the small matrices of a batch together, and spreads a long table over the card."""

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


@pytest.mark.only("cupy-float32")
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize("name", CALLS)
def test_cupy_takes_no_matrix_alone(xp, name):
    shape, call = CALLS[name]
    x = normal(BATCH, *shape)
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


@pytest.fixture
def as_on_cuda(xp, monkeypatch):
    """PyTorch takes CUDA's routes. Lists the shapes that reach each of its factorisations."""
    import torch

    monkeypatch.setattr("xcanon._backend.torch.backend.TorchBackend.on_cuda", True)
    calls = []
    for name in ("qr", "svd", "svdvals", "eigh"):
        routine = getattr(torch.linalg, name)

        def listed(matrix, name=name, routine=routine, **options):
            calls.append((name, tuple(matrix.shape), options.get("mode")))
            return routine(matrix, **options)

        monkeypatch.setattr(torch.linalg, name, listed)
        monkeypatch.setattr(backend_of(xp.array(0.0)).xp.linalg, name, listed)
    return calls


@pytest.mark.only("torch-float64")
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize("shape", [(700, 20), (20, 50)], ids=str)
def test_pytorch_is_handed_only_sizes_that_cuda_batches(xp, as_on_cuda, shape):
    x = normal(BATCH, *shape)
    x[::2, :, 0] = x[::2, :, 1]
    for call in xc.canonical_form, singular_values:
        close(xp(call, x), call(x), 1e-10)
    assert {name for name, _, _ in as_on_cuda} == {"qr", "svd", "svdvals"}
    for name, sizes, mode in as_on_cuda:
        assert (mode == "r" and sizes[-2] <= 256) if name == "qr" else max(sizes[-2:]) <= 32


@pytest.mark.only("torch-float64")
def test_pytorch_takes_a_huge_stack_of_eigenproblems_in_parts(xp, as_on_cuda):
    root = normal(40_000, 2, 2)
    values, _ = xp(lambda stack: backend_of(stack).eigh(stack), root @ root.mT)
    close(values, np.linalg.eigvalsh(root @ root.mT), 1e-12)
    assert [sizes[0] for _, sizes, _ in as_on_cuda] == [16384, 16384, 7232]
