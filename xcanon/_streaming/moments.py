"""`Moments`: a running count, mean and scatter, for a training loop."""

import math
import numbers
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Backend,
    DType,
    Record,
    backend_of,
    common_backend,
    replayed,
    static,
    tree_map,
)
from .._core.factorization import with_explicit_scale
from .._core.parts import split, total
from .._core.tolerances import ROUNDING, at_most_one_row, precision
from .._geometry.whitener import Whitener
from .._inputs.arrays import Received, as_float, receive, rounding_levels, working_type
from .._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    broadcast_tree,
    check_memory,
    check_rows,
    either,
    flatten_tree,
    in_data_set,
    mark,
    refuse_auto,
    require,
    tolerance_for,
)
from .._inputs.diagonal import read_diagonal
from .._inputs.new_rows import check_width, move
from .._inputs.pairing import require_same_rows
from .._inputs.read_data import read_data
from .._inputs.tables import Columns, match_columns
from .factorize_sample import factorize_sample
from .levels import LEVELS, Levels
from .sample import Sample, one_pass_sample, sample_of, translated


class Quality(NamedTuple):
    """What a fit must know of how the rows arrived. Arrays, since a carry's type cannot change."""

    rounding: Array  # (..., 1, p): the coarsest relative rounding of each column; 0 for integers
    omitted: Array  # (...): whether any row was
    invalid: Array  # (...): whether the results are NaN


@replayed
def _joined(be: Backend, one: Quality, other: Quality) -> Quality:
    rounding = be.stop_gradient(be.xp.maximum(one.rounding, other.rounding))
    return Quality(rounding, one.omitted | other.omitted, one.invalid | other.invalid)


@replayed
def _from_origin(be: Backend, sample: Sample, rounding: Array) -> tuple[Sample, Array, Array]:
    """The sample to fit, its origin, and flags for too few rows.

    Exact columns are measured from an origin, so that an offset is not taken for rounding.
    """
    sample, exact = sample.with_effective_count(be), ROUNDING * precision(be, rounding).eps
    origin = be.stop_gradient(be.xp.where(rounding < exact, sample.shift, 0.0))
    few = at_most_one_row(be, sample.weight[..., 0, 0])
    return sample._replace(shift=sample.shift - origin), origin, few


class Moments(Record):
    """A running count, mean and scatter, whose shapes and dtype never change.

    Start from `Moments.empty`. `update` and `merge` return new moments, and `fit` gives the
    `Whitener` of all the rows so far. They can be the carry of ``jax.lax.scan``, or the state of a
    layer. They hold at most ``8 * p**2`` numbers, however many rows they have seen.

    Attributes
    ----------
    columns : tuple or None
        The names of the first table seen. Later tables are matched to them.

    Examples
    --------
    >>> moments = xc.Moments.empty(1).update([[0.0], [2.0]]).update([[4.0]])
    >>> moments
    Moments(p=1, count=3.0)
    >>> moments.fit().covariance.round(6)
    array([[4.]])
    """

    _levels: Levels
    _quality: Quality
    columns: Columns | None = static(default=None)

    @classmethod
    def empty(cls, p: int, *, batch: int | Index = (), like: Any = None) -> "Moments":
        """The moments of no rows.

        Parameters
        ----------
        p : int
            The number of variables.
        batch : tuple of int
            The shape of the batch, if several data sets are to be kept apart.
        like : array, optional
            Gives the library, the device and the dtype, which is at least float32. By default they
            are NumPy's float64. Moments move to the library and device of the rows they are given.

        Returns
        -------
        Moments

        Examples
        --------
        >>> xc.Moments.empty(3, batch=(2,)).count
        array([0., 0.])
        """
        shape = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if not all(isinstance(size, numbers.Integral) for size in (p, *shape)):
            raise TypeError(f"`p` and `batch` must hold plain integers; got {p!r} and {batch!r}.")
        if p < 1 or min(shape, default=0) < 0:
            raise ValueError(f"`p` must be positive and `batch` a shape; got {p} and {batch}.")
        if like is not None and not hasattr(like, "shape"):
            raise TypeError(
                f"`like` must be an array with the library and dtype that you want; got {like!r}."
            )
        given = receive(0.0 if like is None else like, "like")
        be, like = backend_of(given.parts[0]), given.parts[0]
        dtype = working_type(be, given)
        size = (*shape, 2 * LEVELS, p, p)
        check_memory(be, be.full((), 0.0, dtype), size, "The moments", "Use `fit` on the rows.")
        flags = (be.full(shape, False, be.xp.bool) for _ in range(2))
        quality = Quality(be.full((*shape, 1, p), 0.0, dtype), *flags)
        placed = partial(tree_map, partial(be.on_device_of, like))
        return Moments(Levels.empty(be, shape, p, dtype).map_samples(placed), placed(quality))

    @property
    def count(self) -> Array:
        """The sum of the weights, after any decay, ``(...)``; NaN for an invalid data set."""
        be, (latest, earlier, _) = self._be, self._levels
        count = latest.weight[..., 0, 0] + be.xp.sum(earlier.weight, axis=(-3, -2, -1))
        return mark(be, count, self._quality.invalid)

    def update(
        self, x: Any, *, decay: Any = 1.0, weights: Any = None, nan_policy: NanPolicy = "raise"
    ) -> "Moments":
        """New moments, with more rows.

        Parameters
        ----------
        x : array, shape (..., n, p)
            Any number of rows. The leading axes must broadcast to the batch of the moments.
        decay : float or array, shape (...)
            From 0 to 1. It multiplies the weight of every row seen before these.
        weights : array, shape (..., n), optional
            Frequencies, not negative. A row of weight 0 is absent, whatever it holds.
        nan_policy : {"raise", "propagate", "omit"}
            For NaN and infinity: raise, make that data set invalid, or leave those rows out. Under
            a JAX trace "raise" propagates. Only a `decay` of 0 makes invalid moments valid again.

        Returns
        -------
        Moments

        Notes
        -----
        The rows are merged in as by `merge`. With batches of n rows, `count` tends to
        ``n / (1 - decay)``, and the effective count of `fit` to ``1 + decay`` times that.

        Examples
        --------
        >>> moments = xc.Moments.empty(1).update([[0.0], [0.0]]).update([[6.0]], decay=0.5)
        >>> moments.count, moments.fit().mean
        (np.float64(2.0), array([3.]))
        """
        require_same_rows(x=x, weights=weights)
        given, decay = receive(x, "x", self.columns), receive(decay, "decay")
        check_rows(given, "x")
        check_width(given, "x", self._p)
        weights = None if weights is None else receive(weights, "weights")
        beside = {"weights": weights and weights.parts, "decay": decay.parts}
        be = common_backend(x=given.parts, moments=self._quality.invalid, **beside)
        self._check_batch(x=given.shape[:-2], decay=decay.shape)
        self._check_batch(weights=weights.shape[:-1] if weights else ())
        if given.shape[-2] == 0 and (weights is None or weights.shape[-1:] == (0,)):
            # One absent row, of integers, which bring no rounding.
            given, weights = receive(np.zeros((1, self._p), np.int8), "x"), np.zeros(1)

        own = self._on(be)._decayed(be, decay)
        read = partial(
            read_data, given, weights=weights, rtol=None, nan_policy=nan_policy, on=(be, own._dtype)
        )
        # One pass over plain rows finds any that are not finite, so they need no search before it.
        plain = weights is None and nan_policy != "omit" and given.shape[-2] > self._p
        data = read(fitted=plain)
        first = one_pass_sample(be, data.x, data.weights)
        if plain and first is not None and first.needs_qr is not None:
            data = read(fitted=False)
        none = be.full(data.x.shape[:1], False, be.xp.bool)
        omitted = none if data.omitted is None else be.xp.any(data.omitted, axis=1)
        rounding = be.asarray(rounding_levels(given, math.ulp(1.0)), own._dtype)
        rounding = rounding + be.xp.zeros_like(data.x[:, :1, :])
        quality = Quality(be.stop_gradient(rounding), omitted, either(none, data.invalid))
        new = sample_of(be, data.x, data.weights, first)
        new = translated(be, new, data.origin) if data.origin else new
        new, quality = tree_map(data.unflatten, (new, quality))
        return own._with(be, new, quality, given.columns)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of the rows of both, such as those that two devices have seen.

        Parameters
        ----------
        other : Moments
            Of the same variables, which are matched by name if both have names. Its batch must
            broadcast to this one's.

        Returns
        -------
        Moments
            With the shapes and the dtype of these.

        Notes
        -----
        Two samples with counts a and b, means that differ by the row d, and sums of squares and
        products A and B, have together ``A + B + a * b / (a + b) * d.mT @ d``. Each matrix is held
        as a square root and the sum is taken by QR, so the condition number is never squared.

        References
        ----------
        R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, (2.4)
        to (2.7).

        Examples
        --------
        >>> empty = xc.Moments.empty(1)
        >>> empty.update([[0.0], [2.0]]).merge(empty.update([[4.0], [6.0]])).fit().mean
        array([3.])
        """
        if not isinstance(other, Moments):
            raise TypeError(
                f"`other` must be Moments; got {type(other).__name__}. To add rows, use `update`."
            )
        if other._p != self._p:
            raise ValueError(f"`other` has {other._p} variables, and these moments have {self._p}.")
        self._check_batch(other=other._batch)
        be = common_backend(moments=self._quality.invalid, other=other._quality.invalid)
        own = self._on(be)
        other = other._on(be, own._dtype)
        new, quality = other._levels.whole(be), other._quality
        if self.columns and other.columns not in (None, self.columns):
            order = be.asarray(match_columns(other.columns, self.columns, "other"))
            arrays = new[1:5], quality.rounding
            (shift, mean, root, differential), rounding = tree_map(
                lambda a: be.xp.take(a, order, axis=-1), arrays
            )
            differential = be.xp.take(differential, order, axis=-2)
            new = new._replace(shift=shift, mean=mean, root=root, differential=differential)
            quality = quality._replace(rounding=rounding)
        return own._with(be, new, quality, other.columns)

    def fit(self, *, ridge: Any = 0.0, reg_covar: Any = 0.0, rtol: float | None = None) -> Whitener:
        """The whitener of all the rows so far, under their weights. Rank is decided only here.

        Parameters
        ----------
        ridge : float
            Multiplies each variance by ``1 + ridge``. It cannot be "auto", which needs the rows.
        reg_covar : float or array, shape (p,)
            A variance, in the units of the data, to add to the diagonal of the covariance.
        rtol : float, optional
            The relative singular value under which a direction is dropped; by default
            ``eps ** 0.75``.

        Returns
        -------
        Whitener
            It has no `canonical_form`, which is oriented by rows.

        Notes
        -----
        Let a row have the frequency f, and let d be the product of every later `decay`. The
        whitener's `count` is Kish's effective count, ``sum(f * d)**2 / sum(f * d**2)``, which is
        the sum of the frequencies if there was no decay. The result equals `xcanon.fit` of the
        rows, with weights ``f * d`` scaled to sum to that count, and has the same invariance. So
        the covariance is unbiased, and for single rows is that of pandas'
        ``ewm(alpha=1 - decay).cov()``.

        Examples
        --------
        >>> moments = xc.Moments.empty(2).update([[0.0, 7.0], [1.0, 7.0], [2.0, 7.0]])
        >>> int(moments.fit().rank), int(moments.fit(reg_covar=1e-5).rank)
        (1, 2)
        """
        refuse_auto(ridge, "`Moments` does not keep them")
        be = common_backend(moments=self._quality.invalid, ridge=ridge, reg_covar=reg_covar)
        own, xp, batch = self._on(be), be.xp, self._batch
        diagonal, bad = read_diagonal(be, ridge, reg_covar, own._dtype, self._p, self.columns)
        rtol = tolerance_for(be, own._dtype, rtol).rtol
        rounding, omitted, invalid = own._quality
        sample, origin, few = _from_origin(be, own._levels.whole(be), rounding)
        sample, rounding = flatten_tree(be, (sample, rounding), batch, batch)
        fitted = factorize_sample(be, sample, diagonal, rounding, rtol)
        if fitted.scale is not None:  # otherwise there are rows enough, and no need to look
            require(
                be,
                few & ~(omitted | invalid),
                lambda at: (
                    f"The moments have a count of at most 1{in_data_set(at)}, and a variance "
                    "divides by the count less 1. Update them with more rows; `weights` are "
                    "frequencies."
                ),
            )
        fitted = with_explicit_scale(be, fitted)
        fitted = tree_map(lambda array: xp.reshape(array, (*batch, *array.shape[1:])), fitted)
        fitted = fitted._replace(rank=xp.where(either(few, invalid, bad), -1, fitted.rank))
        # A whitener that has no rotation, and is not from moments, is one with a ridge.
        return Whitener(fitted, None, (origin,), self._p, self.columns, diagonal is None)

    @property
    def _be(self) -> Backend:
        return backend_of(self._quality.invalid)

    @property
    def _batch(self) -> Index:
        return tuple(self._quality.invalid.shape)

    @property
    def _p(self) -> int:
        return self._levels.latest.mean.shape[-1]

    @property
    def _dtype(self) -> DType:
        return self._levels.latest.mean.dtype

    def _shown(self) -> dict[str, Any]:
        if self._batch or self._be.is_traced(self._levels):
            return {"p": self._p, "batch": self._batch}
        return {"p": self._p, "count": self.count}

    def _check_batch(self, **shapes: Index) -> None:
        for name, shape in shapes.items():
            if broadcast_batches(moments=self._batch, **{name: shape}) != self._batch:
                raise ValueError(
                    f"`{name}` has the batch shape {shape}, and the moments keep theirs, "
                    f"{self._batch}. Give `Moments.empty` that `batch`, or to pool rows, reshape "
                    "them to (n, p)."
                )

    def _on(self, be: Backend, dtype: DType = None) -> "Moments":
        """The same on another library or device, in `dtype` or the nearest to their own."""
        own = self._be
        dtype = be.float_type(own.xp.finfo(self._dtype).bits) if dtype is None else dtype
        if own.xp is be.xp and own.device == be.device and self._dtype == dtype:
            return self

        def moved(sample: Sample) -> Sample:
            # Digits of the shift that a narrower dtype cannot hold go to the mean.
            (shift, *rest), sample = split(be, (sample.shift,), dtype), move(be, sample, dtype)
            return sample._replace(shift=shift, mean=total((sample.mean, *rest)))

        return Moments(
            self._levels.map_samples(moved), move(be, self._quality, dtype), self.columns
        )

    def _decayed(self, be: Backend, decay: Received) -> "Moments":
        source = backend_of(decay.parts[0])
        kept = as_float(source, decay, source.float_type(64))
        if not source.is_differentiated(kept) and source.any(kept != 1) is False:
            return self
        bad = require(
            source,
            ~((kept >= 0) & (kept <= 1)),
            lambda at: f"`decay` must lie from 0 to 1; got {float(source.to_numpy(kept[at])):g}.",
        )
        kept = kept if bad is None else source.xp.where(bad, 1.0, kept)
        # Near 1, the share that is lost keeps more digits in float32 than the share that is kept.
        kept, lost = (be.asarray(share, self._dtype) for share in (kept, 1 - kept))
        rounding, omitted, invalid = self._quality
        quality = Quality(rounding, omitted & (kept > 0), either(invalid & (kept > 0), bad))

        def decayed(sample: Sample) -> Sample:
            axes = (..., *[None] * (sample.weight.ndim - len(self._batch)))
            weight, mean_decay = (
                be.xp.where(kept[axes] > 0.5, old - old * lost[axes], old * kept[axes])
                for old in (sample.weight, sample.mean_decay)
            )
            return sample._replace(weight=weight, mean_decay=mean_decay)

        return Moments(self._levels.map_samples(decayed), quality, self.columns)

    def _with(
        self, be: Backend, new: Sample, quality: Quality, columns: Columns | None
    ) -> "Moments":
        if (batch := tuple(quality.invalid.shape)) != self._batch:
            new = broadcast_tree(be, new, batch, self._batch)
        quality = _joined(be, self._quality, quality)
        return Moments(self._levels.add(be, new), quality, self.columns or columns)
