"""A whitening layer for PyTorch. It needs the extra `torch`."""

import math
import numbers
from typing import Any

from ._inputs.extras import require_extra

require_extra(__name__, "torch", "torch")

import torch  # noqa: E402

from ._backend import Array, backend_of, public, traceable  # noqa: E402
from ._backend.torch import backend, tracing  # noqa: E402, F401  (`backend` defines an operator)
from ._core.factorization import Factorization, of_full_rank  # noqa: E402
from ._core.location import Location  # noqa: E402
from ._core.triangular import Triangular  # noqa: E402
from ._core.wide_ridge import is_wide  # noqa: E402
from ._fit import fit  # noqa: E402
from ._geometry.form import whiten  # noqa: E402
from ._geometry.whitener import Whitener  # noqa: E402
from ._streaming.sample import Sample, merge_samples  # noqa: E402

__all__ = ["Whitening"]


class Whitening(torch.nn.Module):
    """Whiten the last axis: by each batch's statistics in training, and else by running ones.

    The result is that of `xcanon.whiten` with ``symmetric=True``, in the shape and dtype of the
    input. All leading axes are pooled. Before any training, evaluation returns its input.

    Parameters
    ----------
    features : int
        The length of the last axis.
    decay : float
        From 0 to 1. Each training batch multiplies the weight of all earlier rows by this.
    eps : float
        A positive variance that is added to the diagonal of the covariance, as `reg_covar`.

    Attributes
    ----------
    running_mean : tensor, shape (features,)
    running_root : tensor, shape (features, features)
        The upper Cholesky factor of the running covariance with `eps`. Unlike that matrix, it stays
        valid when it is rounded to half precision.
    running_counts : tensor, shape (2,)
        ``log1p`` of the sum of the rows' weights, and of the sum of their squares. The sums
        themselves could overflow half precision.

    Notes
    -----
    The running mean and covariance are those of `xcanon.Moments` with this `decay`.
    """

    def __init__(self, features: int, decay: float = 0.9, eps: float = 1e-5) -> None:
        super().__init__()
        _check_options(features, decay, eps)
        self.features: int = int(features)
        self.decay: float = float(decay)
        self.eps: float = float(eps)
        self.register_buffer("running_mean", torch.zeros(self.features))
        self.register_buffer("running_root", torch.eye(self.features))
        self.register_buffer("running_counts", torch.zeros(2))
        self._kept: tuple[Array, Array, Whitener] | None = None

    def forward(self, h: Array) -> Array:
        """Whiten a batch and, in training, add it to the running statistics.

        Parameters
        ----------
        h : tensor, shape (..., features)
            In training it needs at least two rows.

        Returns
        -------
        tensor, shape (..., features)
        """
        if h.shape[-1:] != (self.features,):
            raise ValueError(
                f"The input must have {self.features} features on its last axis; got shape "
                f"{tuple(h.shape)}. Move an axis of channels there with `movedim`."
            )
        if not h.is_floating_point():
            raise TypeError(f"The input must be floating, as its result is; got {h.dtype}.")
        rows, state = h.reshape(-1, self.features), (self.running_mean, self.running_root)
        if self.training:
            z = _train(rows, *state, self.running_counts, decay=self.decay, eps=self.eps)
        elif tracing.is_needed(rows, *state):
            z = _evaluate(rows, *state)
        else:
            z = self._whitener().whiten(rows, symmetric=True)
        return z.reshape(h.shape).to(h.dtype)

    def extra_repr(self) -> str:
        """The arguments, as they are printed."""
        return f"{self.features}, decay={self.decay}, eps={self.eps}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None}

    def _whitener(self) -> Whitener:
        """That of the buffers, which may be written to by anyone. It keeps its costly matrix."""
        state, kept = (self.running_mean, self.running_root), self._kept
        if kept is None or not all(map(_are_equal, kept, state)):
            with torch.inference_mode(False):  # a later call may need a gradient
                mean, root = (buffer.clone() for buffer in state)
                kept = self._kept = mean, root, _whitener_of(mean, root)
        return kept[2]


def _check_options(features: Any, decay: Any, eps: Any) -> None:
    if not isinstance(features, numbers.Integral) or features < 1:
        raise ValueError(f"`features` must be a positive integer; got {features!r}.")
    if not (isinstance(decay, numbers.Real) and 0 <= float(decay) <= 1):
        raise ValueError(f"`decay` must lie from 0 to 1; got {decay!r}.")
    if not (isinstance(eps, numbers.Real) and 0 < float(eps) < math.inf):
        raise ValueError(f"`eps` is a variance, and must be positive and finite; got {eps!r}.")


def _are_equal(one: Array, other: Array) -> bool:
    return (one.device, one.dtype) == (other.device, other.dtype) and one.equal(other)


@public
def _whitener_of(mean: Array, root: Array) -> Whitener:
    be, dtype = backend_of(mean), torch.promote_types(mean.dtype, torch.float32)
    mean, root = mean.to(dtype)[None, :], root.to(dtype)
    count, length = be.full((1, 1), math.inf, dtype), be.squares(root, -2).sqrt()[None, :]
    location = Location(mean, torch.ones_like(mean), torch.zeros_like(mean), count, length)
    found = Factorization(location, Triangular(be.invert_upper(root), root), be.full((), len(root)))
    return Whitener(of_full_rank(be, found), None, (), len(root), None, True)


@traceable
@public
def _evaluate(rows: Array, mean: Array, root: Array) -> Array:
    return _whitener_of(mean, root).whiten(rows, symmetric=True)


@public
def _train(
    rows: Array, mean: Array, root: Array, counts: Array, *, decay: float, eps: float
) -> Array:
    """The whitened rows. The three buffers are updated in place."""
    batch = fit(rows, reg_covar=eps)
    with torch.no_grad():
        dtype = torch.promote_types(batch.mean.dtype, mean.dtype)
        state = (buffer.to(dtype) for buffer in (mean, root, counts))
        own = (array.to(dtype) for array in (batch.mean, batch._covariance_root()))
        for buffer, value in zip(
            (mean, root, counts),
            _updated(*state, *own, n=len(rows), decay=decay, eps=eps),
            strict=True,
        ):
            buffer.copy_(value)
    if is_wide(*rows.shape):  # then `whiten` may need no SVD of a square matrix
        return whiten(rows, reg_covar=eps, symmetric=True)
    return batch.whiten(rows, symmetric=True)


def _updated(
    mean: Array, root: Array, counts: Array, *batch: Array, n: int, decay: float, eps: float
) -> tuple[Array, Array, Array]:
    """The buffers with n more rows, whose mean and root are `batch`."""
    be, (weight, squares) = backend_of(mean), counts.expm1()
    # A weighted scatter has the divisor ``weight - squares / weight``, by Kish's effective count.
    old_df = decay * (weight - squares / weight.clamp(min=1))
    weight, squares = decay * weight, decay**2 * squares + n
    df = weight + n - squares / (weight + n)
    # The gap between the two means adds to the divisor too, and so needs its share of `eps`.
    rest = (eps * (df - old_df - (n - 1)).clamp(min=0)).sqrt() * be.eye(len(root), root.dtype)
    old = root * (old_df / torch.where(weight > 0, weight, 1.0)).sqrt()
    new = torch.cat([batch[1] * math.sqrt(n - 1), rest]) / math.sqrt(n)
    zero = torch.zeros_like(mean)[None, :]
    merged = merge_samples(
        be,
        [
            Sample(weight.reshape(1, 1), mean[None, :], zero, old),
            Sample(be.full((1, 1), n, mean.dtype), batch[0][None, :], zero, new),
        ],
    )
    # A positive diagonal makes the root unique, so that those of several steps can be averaged.
    root = merged.root * merged.root.diagonal().sign()[:, None] * ((weight + n) / df).sqrt()
    return (merged.shift + merged.mean)[0], root, torch.stack([weight + n, squares]).log1p()
