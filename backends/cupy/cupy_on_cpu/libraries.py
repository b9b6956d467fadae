"""NumPy in place of cuBLAS and Thrust."""

import numpy as np
from cupy.cuda import thrust
from cupy_backends.cuda.libs import cublas

from . import solvers
from .counts import launched
from .matrices import Scattered, quietly, strided
from .memory import view

_DTYPES = {0: np.float32, 1: np.float64}  # CUDA_R_32F and CUDA_R_64F


@quietly
def _product(alpha, a, b, beta, c):
    """alpha a b + beta c, for the addresses of two scalars. With beta zero, c is not read."""
    launched(("gemm", *c.shape, a.shape[-1]))
    alpha, beta = (view(address, (), c.dtype) for address in (alpha, beta))
    return alpha * (a @ b) + beta * c if beta else alpha * (a @ b)


def _gemm_strided(
    _handle, flip_a, flip_b, m, n, k, alpha, a, type_a, lda, step_a, b, type_b, ldb, step_b,
    beta, c, type_c, ldc, step_c, batch, *_,
):  # fmt: skip
    a = strided(a, (batch, m, k), _DTYPES[type_a], lda, step_a, flip_a)
    b = strided(b, (batch, k, n), _DTYPES[type_b], ldb, step_b, flip_b)
    c = strided(c, (batch, m, n), _DTYPES[type_c], ldc, step_c)
    c[...] = _product(alpha, a, b, beta, c)


def _gemm(
    handle, flip_a, flip_b, m, n, k, alpha, a, type_a, lda, b, type_b, ldb, beta, c, type_c, ldc,
    *_,
):  # fmt: skip
    a, b, c = (a, type_a, lda, 0), (b, type_b, ldb, 0), (c, type_c, ldc, 0)
    _gemm_strided(handle, flip_a, flip_b, m, n, k, alpha, *a, *b, beta, *c, 1)


def _install_products(letter, code):
    dtype = _DTYPES[code]

    def gemm(handle, flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        a, b, c = (a, code, lda), (b, code, ldb), (c, code, ldc)
        _gemm(handle, flip_a, flip_b, m, n, k, alpha, *a, *b, beta, *c)

    def gemm_batched(_handle, flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, batch):
        a = Scattered(a, (batch, m, k), dtype, lda, flip_a)
        b = Scattered(b, (batch, k, n), dtype, ldb, flip_b)
        c = Scattered(c, (batch, m, n), dtype, ldc)
        c.write(_product(alpha, a.read(), b.read(), beta, c.read()))

    setattr(cublas, f"{letter}gemm", gemm)
    setattr(cublas, f"{letter}gemmBatched", gemm_batched)


def _sorting(descending):
    if descending:
        raise NotImplementedError("the emulator sorts only in ascending order")
    launched("thrust sort")


def _sort(dtype, data, _keys, shape, descending=False):
    _sorting(descending)
    view(data, shape, dtype).sort(kind="stable")


def _argsort(dtype, indices, data, _keys, shape, descending=False):
    _sorting(descending)
    view(indices, shape, np.intp)[...] = view(data, shape, dtype).argsort(kind="stable")


def install():
    thrust.sort, thrust.argsort = _sort, _argsort
    cublas.create = lambda: 1
    cublas.destroy = cublas.setMathMode = lambda *_: None
    cublas.getMathMode = lambda _: 0
    cublas.getVersion = lambda _: 120900
    cublas.gemmStridedBatchedEx = _gemm_strided
    cublas.gemmEx = cublas.sgemmEx = _gemm
    _install_products("s", 0)
    _install_products("d", 1)
    solvers.install()
