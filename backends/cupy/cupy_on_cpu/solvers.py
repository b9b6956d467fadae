"""LAPACK in place of the factorisations of cuSOLVER and cuBLAS, with their ways of failing."""

import cupy
import cupyx.cusolver
import cupyx.lapack
import numpy as np
import scipy.linalg
from cupy.linalg import _eigenvalue
from cupy_backends.cuda.libs import cublas, cusolver
from numpy.linalg import _umath_linalg as lapack  # numpy.linalg would compute in float64

from .counts import count, launched, waited
from .matrices import Scattered, quietly, strided
from .memory import as_cupy, as_numpy, view


@quietly
def _cholesky(stack, uplo, info):
    """Factor one triangle in place. From a pivot that is not positive on, nothing is changed."""
    lower = stack if uplo == cublas.CUBLAS_FILL_MODE_LOWER else stack.mT
    failed = view(info, stack.shape[:1], np.int32)
    failed[...] = 0
    for j in range(lower.shape[-1]):
        column = lower[:, j:, j] - (lower[:, j:, :j] @ lower[:, j, :j, None])[..., 0]
        failed[(failed == 0) & ~(column[:, 0] > 0)] = j + 1
        lower[failed == 0, j:, j] = (column / np.sqrt(column[:, :1]))[failed == 0]
    return stack


def _install_typed(letter, dtype):
    def potrf(_handle, uplo, n, a, lda, _work, _size, info):
        launched(("potrf", n))
        _cholesky(strided(a, (1, n, n), dtype, lda), uplo, info)

    def potrf_batched(_handle, uplo, n, a, lda, info, batch):
        launched(("potrfBatched", batch, n))
        a = Scattered(a, (batch, n, n), dtype, lda)
        a.write(_cholesky(a.read(), uplo, info))

    # getrf only reports singular matrices. The call that follows it factors them, and pivots as
    # cuBLAS does: on the column-major matrix.
    @quietly
    def getrf_batched(_handle, n, a, lda, _pivots, info, batch):
        launched(("getrfBatched", batch, n))
        sign, _ = lapack.slogdet(Scattered(a, (batch, n, n), dtype, lda).read())
        view(info, (batch,), np.int32)[...] = sign == 0

    @quietly
    def getri_batched(_handle, n, a, lda, _pivots, c, ldc, _info, batch):
        launched(("getriBatched", batch, n))
        inverse = lapack.inv(Scattered(a, (batch, n, n), dtype, lda).read())
        Scattered(c, (batch, n, n), dtype, ldc).write(inverse)

    @quietly
    def getrs_batched(_handle, flip, n, columns, a, lda, _pivots, b, ldb, _info, batch):
        launched(("getrsBatched", batch, n))
        b = Scattered(b, (batch, n, columns), dtype, ldb)
        b.write(lapack.solve(Scattered(a, (batch, n, n), dtype, lda, flip).read(), b.read()))

    setattr(cusolver, f"{letter}potrf", potrf)
    setattr(cusolver, f"{letter}potrf_bufferSize", lambda *_: 1)
    setattr(cusolver, f"{letter}potrfBatched", potrf_batched)
    setattr(cublas, f"{letter}getrfBatched", getrf_batched)
    setattr(cublas, f"{letter}getriBatched", getri_batched)
    setattr(cublas, f"{letter}getrsBatched", getrs_batched)


@quietly
def _iterate(name, routine, a):
    """The results of an iterative routine, which are NaN for a matrix that is not finite."""
    a = as_numpy(a)
    finite = np.isfinite(a).all(axis=(-2, -1))
    if not finite.all():
        count[f"{name} of non-finite input"] += 1
    results = routine(np.where(finite[..., None, None], a, 0))
    results = results if isinstance(results, tuple) else (results,)
    for result in results:
        result[~finite] = np.nan
    return results


def _svd(a, full, vectors):
    if not vectors:
        return as_cupy(*_iterate("svd", lapack.svd, a))
    u, s, vt = _iterate("svd", lapack.svd_f if full else lapack.svd_s, a)
    return as_cupy(u), as_cupy(s), as_cupy(vt.mT)


def _svd_batched(a, full, vectors, _overwrite):
    launched(("gesvdjBatched", *a.shape))
    return _svd(a, full, vectors)


def _svd_loop(a, _dtype, full, vectors, _overwrite):
    launched(("gesvd LOOP", *a.shape), times=len(a))
    waited(times=len(a))  # the host steers the iteration
    return _svd(a, full, vectors)


def _qr_loop(a, mode):
    launched(("geqrf+orgqr LOOP", *a.shape), times=len(a))
    mode = "full" if mode == "complete" else "economic"
    factors = [scipy.linalg.qr(one, mode=mode, check_finite=False) for one in as_numpy(a)]
    return tuple(as_cupy(np.stack(factor)) for factor in zip(*factors, strict=True))


def _eigh(a, uplo, with_eigen_vector, overwrite_a=False):
    launched(("syevj", *a.shape))
    if a.ndim == 2:
        waited()
    results = _iterate("eigh", lapack.eigh_lo if uplo == "L" else lapack.eigh_up, a)
    values, vectors = map(as_cupy, results)
    return (values, vectors) if with_eigen_vector or a.ndim == 2 else values


@quietly
def _gesv(a, b):
    launched(("gesv", *a.shape), times=2)
    solve = lapack.solve if b.ndim == 2 else lapack.solve1
    as_numpy(b)[...] = solve(as_numpy(a), as_numpy(b))
    return b


def _through_a_stack(function):
    """Send a single matrix down the route for stacks, which is the one that is replaced."""

    def wrapped(a, *arguments, **options):
        if a.ndim != 2:
            return function(a, *arguments, **options)
        result = function(a[None], *arguments, **options)
        return tuple(part[0] for part in result) if isinstance(result, tuple) else result[0]

    return wrapped


def install():
    cusolver.create, cusolver.destroy = lambda: 1, lambda _: None
    _install_typed("s", np.float32)
    _install_typed("d", np.float64)
    cupyx.cusolver.check_availability = lambda _: True
    cupyx.cusolver._gesvdj_batched = _svd_batched
    cupyx.cusolver._gesvd_batched = _svd_loop
    cupyx.cusolver._geqrf_orgqr_batched = _qr_loop
    cupyx.cusolver.syevj = _eigenvalue._syevd = _eigh
    cupyx.lapack.gesv = _gesv
    cupy.linalg.svd = _through_a_stack(cupy.linalg.svd)
    cupy.linalg.qr = _through_a_stack(cupy.linalg.qr)
