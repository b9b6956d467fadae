"""The steps of the code by hand, for NumPy, `jax.numpy` and PyTorch alike. Nothing is checked."""

import numpy as np


def centred(x):
    return x - x.mean(-2, keepdims=True)


def squares(xp, x):
    return xp.einsum("...i,...i->...", x, x)


def trace(xp, matrix):
    return xp.einsum("...ii->...", matrix)


def inverse_root(xp, gram):
    return xp.linalg.inv(xp.linalg.cholesky(gram)).mT


def log_det(xp, gram):
    return 2 * xp.log(xp.linalg.diagonal(xp.linalg.cholesky(gram))).sum(-1)


def basis(xp, x, divisor=1):
    y = centred(x)
    return y @ inverse_root(xp, y.mT @ y / divisor)


def fit(xp, x):
    """The mean ``(..., 1, p)`` and the whitening matrix."""
    mean = x.mean(-2, keepdims=True)
    y = x - mean
    return mean, inverse_root(xp, y.mT @ y / (x.shape[-2] - 1))


def orientation(xp, last_rows):
    """The rotation that makes the last p rows, last first, lower triangular."""
    rows = last_rows[..., -1 - np.arange(last_rows.shape[-1]), :]
    if "cupy" in xp.__name__ and rows.ndim > 2:  # whose QR takes one matrix at a time
        for j in range(rows.shape[-1]):
            row, later = rows[..., j : j + 1, :], rows[..., j + 1 :, :]
            row /= xp.linalg.norm(row, axis=-1, keepdims=True)
            later -= (later @ row.mT) * row
        return rows.mT
    q, r = xp.linalg.qr(rows.mT)
    return q * xp.sign(xp.linalg.diagonal(r))[..., None, :]


def canonical_form(xp, x):
    y = centred(x)
    root = inverse_root(xp, y.mT @ y)
    return y @ (root @ orientation(xp, y[..., -x.shape[-1] :, :] @ root))


def pairwise_squares(xp, a, b):
    return squares(xp, a)[..., :, None] + squares(xp, b)[..., None, :] - (2 * a) @ b.mT


def total_and_among(y, members):
    """The two matrices of sums of squares and products, for centred rows."""
    sums = members @ y
    return y.mT @ y, sums.mT @ (sums / members.sum(1)[:, None])


def by_group(xp, x, rows_of_groups):
    """Each group's mean ``(..., c, p)``, and its sums of squares and products."""
    means, grams = [], []
    for rows in rows_of_groups:
        own = x[..., rows, :]
        mean = own.mean(-2, keepdims=True)
        own = own - mean
        means.append(mean[..., 0, :])
        grams.append(own.mT @ own)
    return xp.stack(means, -2), xp.stack(grams, -3)


def descending(xp, symmetric, count=None):
    """The leading eigenvalues and eigenvectors."""
    values, vectors = xp.linalg.eigh(symmetric)
    order = -1 - np.arange(count or symmetric.shape[-1])
    return values[..., order], vectors[..., order]
