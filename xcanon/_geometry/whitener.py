"""One fitted location and scatter, and its maps for new rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend import Array, Backend, Record, Tree, backend_of, copied, static, tree_map
from .._core.factorization import Factorization
from .._core.factorize import factorize
from .._core.location import apply, composed, unapply, uncentred
from .._core.orientation import orientation
from .._core.parts import Parts, difference, total
from .._core.pseudo_determinant import log_pseudo_det
from .._core.symmetric import symmetric_maps, with_maps
from .._core.triangular import are_few
from .._inputs.checks import NanPolicy, check_memory, mark, require
from .._inputs.datasets import DataSets
from .._inputs.diagonal import is_zero
from .._inputs.dispatch import takes_dask_rows
from .._inputs.moments import read_moments
from .._inputs.new_rows import Model, NewRows, read_new_rows
from .._inputs.tables import Columns, as_rows, is_labelled_by


def whitener_of(data: DataSets, *, needs_variance: bool = False) -> "Whitener":
    """The fit of checked data. If it `needs_variance`, a single row is refused."""
    be, x, weights, tolerance = data.be, data.x, data.weights, data.tolerance
    fitted = factorize(be, x, weights, data.ridge, tolerance)
    k, rotation = min(x.shape[2], x.shape[1] - 1), None
    if data.ridge is None:  # with a ridge there is no W
        rotation = orientation(be, x, weights, fitted, tolerance=tolerance)[:, :, :k]
    data.validate_rank(fitted.rank, needs_variance=needs_variance)
    fitted = fitted._replace(rank=data.marked_rank(fitted.rank))
    # The origin is a view of the caller's array, or keeps a large one alive.
    fitted, rotation, origin = tree_map(data.unflatten, (fitted, rotation, copied(data.origin)))
    return Whitener(fitted, rotation, origin, k, data.columns)


def _log_density_at_mean(be: Backend, fitted: Factorization) -> Array:
    """``(..., 1)``, within the span."""
    dimensions = be.xp.astype(fitted.rank, fitted.mean.dtype)
    return (log_pseudo_det(be, fitted) + dimensions * math.log(2 * math.pi))[..., None] / -2


class Call(NamedTuple):
    """Some rows, and a whitener's factorisation in their library and dtype."""

    new: NewRows
    rows: Array  # less the origin, if they are of the variables
    factorization: Factorization
    origin: Parts

    @property
    def be(self) -> Backend:
        return self.new.be

    def leverage(self) -> tuple[Array, Array]:
        """The squared length of each row's coordinates, and flags for the rows off the span."""
        be, fitted = self.be, self.factorization
        leverage = fitted.leverage(be, self.rows)
        if be.any(fitted.rank < self.rows.shape[-1]) is False:
            return leverage, be.full(leverage.shape, False)
        return leverage, fitted.off_span(be, self.rows, leverage, self.new.rounding())

    def finish_from_origin(self, rows: Array) -> Array:
        """The result, for rows of the variables that are measured from the origin."""
        return self.new.finish(total((rows, *reversed(self.origin))))


@takes_dask_rows(
    "canonical_form from_canonical whiten unwhiten squared_mahalanobis log_prob "
    "centered_leverage off_span",
    batch=lambda self: self._factorization.rank.shape,
)
class Whitener(Record):
    """A mean and a factored covariance, and the affine maps to and from invariant coordinates.

    Made by `fit`, `fit_chunks` or `Whitener.from_moments`. Its methods take rows ``(..., m, p)``,
    whose leading axes broadcast with the fitted batch, or one row ``(p,)``, whose result has no
    axis for rows. A row that breaks a linear relation of the fitted data (see `off_span`) gets the
    coordinates of its part inside their span.

    A whitener also serves as the `covariance` of `pairwise_mahalanobis` and of the classifiers,
    as the reference of `outliers`, and as a normal law in `divergence`.

    Attributes
    ----------
    columns : tuple or None
        The names of a fitted table. Later tables are matched to them.

    Examples
    --------
    >>> whitener = xc.fit([[0.0], [2.0], [4.0]])
    >>> whitener.mean, whitener.covariance
    (array([2.]), array([[4.]]))
    """

    _factorization: Factorization
    _rotation: Array | None  # (..., m, k), from z to W; None with a ridge, or with no rows
    _origin: Parts  # a row of exact data, from which all rows are measured; else empty
    _k: int = static()  # the columns of W
    columns: Columns | None = static()
    _from_moments: bool = static(default=False)

    @classmethod
    def from_moments(
        cls, mean: Any, covariance: Any, *, count: Any = math.inf, rtol: float | None = None
    ) -> "Whitener":
        """The whitener of a known mean and covariance.

        Parameters
        ----------
        mean : array, shape (..., p)
        covariance : array, shape (..., p, p)
            Symmetric and positive semidefinite. A table gives the whitener its column names.
        count : float or array, shape (...)
            The number of rows that gave the moments, with divisor ``count - 1``. With ``inf`` they
            are exact: `outliers` then uses the χ² law, and there is no `centered_leverage`.
        rtol : float, optional
            Eigenvalues of the correlation matrix under ``rtol**2`` times the largest count as
            zero, as those at the level of its rounding always do.

        Returns
        -------
        Whitener
            It has no `canonical_form`, which is oriented by rows.

        Notes
        -----
        With ``covariance = L @ L.T`` by Cholesky, `whiten` gives ``(new - mean) @ inv(L).T``.

        Examples
        --------
        >>> known = xc.Whitener.from_moments([1.0, 0.0], [[4.0, 0.0], [0.0, 9.0]])
        >>> known.whiten([[5.0, 3.0]])
        array([[2., 1.]])
        """
        fitted, columns = read_moments(mean, covariance, count, rtol)
        return Whitener(fitted, None, (), fitted.mean.shape[-1], columns, True)

    @property
    def rank(self) -> Array:
        """Dimensions kept, ``(...)``; -1 for a data set that could not be fitted.

        With a ridge, that is the number of variables that are not constant or have a `reg_covar`.
        """
        return self._factorization.rank + 0

    @property
    def count(self) -> Array:
        """The number of rows, or the sum of their weights, ``(...)``; inf for exact moments."""
        return self._marked(self._factorization.count[..., 0, 0] + 0)

    @property
    def shrinkage(self) -> Array:
        """The share by which ``ridge="auto"`` shrank the correlations, ``(...)``; else 0."""
        share, count = self._factorization.shrinkage, self._factorization.count[..., 0, 0]
        return self._marked(self._be.xp.zeros_like(count) if share is None else share + 0)

    @property
    def mean(self) -> Array:
        """The mean of each variable, ``(..., p)``."""
        mean = total((self._factorization.location.centre(), *reversed(self._origin)))
        return self._marked(mean[..., 0, :])

    @property
    def covariance(self) -> Array:
        """The covariance with divisor ``count - 1``, any ridge and `reg_covar`, ``(..., p, p)``."""
        self._check_square_fits("The other members work without it.")
        return self._marked(self._factorization.covariance(self._be))

    @property
    def log_det(self) -> Array:
        """The log determinant of `covariance`, ``(...)``; -inf if the rank is less than p.

        It is summed from the diagonal of the triangular factor, and so stays in range and keeps
        the digits that the matrix loses.
        """
        return self._marked(self._factorization.log_det(self._be))

    @property
    def singular_values(self) -> Array:
        """Singular values on the scale of `rtol`, ``(..., k)``, descending from 1.

        Those of dropped directions are there too. A gap shows noise that passes for a dimension.
        """
        return self._marked(self._factorization.singular_values(self._be)[..., : self._k])

    def canonical_form(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Coordinates on the axes of the fitted W. Only for a fit to rows, with no ridge.

        Parameters
        ----------
        new : array, shape (..., m, p)
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m, k)

        Examples
        --------
        >>> xc.fit([[0.0], [2.0], [4.0]]).canonical_form([[4.0], [6.0]]).round(3)
        array([[0.707],
               [1.414]])
        """
        self._require_no_ridge("canonical_form")
        call = self._read(new, "new", nan_policy)
        be, fitted, rotation = call.be, call.factorization, call.new.moved(self._rotation)
        if are_few(call.rows, rotation):
            return call.new.finish(fitted.coordinates(be, call.rows) @ rotation)
        return call.new.finish(
            apply(be, call.rows, fitted, composed(be, fitted.transform, rotation))
        )

    def from_canonical(self, w: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The rows in the fitted span that have these canonical coordinates.

        Parameters
        ----------
        w : array, shape (..., m, k)
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m, p)

        Examples
        --------
        >>> xc.fit([[0.0], [2.0], [4.0]]).from_canonical([[0.0], [2**0.5]])
        array([[2.],
               [6.]])
        """
        self._require_no_ridge("from_canonical")
        call = self._read(w, "w", nan_policy, width=self._k)
        be, fitted, back = call.be, call.factorization, call.new.moved(self._rotation).mT
        if are_few(call.rows, back):
            return call.finish_from_origin(uncentred((call.rows @ back) @ fitted.loadings, fitted))
        return call.finish_from_origin(
            unapply(be, call.rows, fitted, composed(be, back, fitted.loadings))
        )

    def whiten(
        self, new: Any, *, symmetric: bool = False, nan_policy: NanPolicy = "raise"
    ) -> Array:
        """Coordinates in which the fit has mean 0 and covariance I, as from `xcanon.whiten`.

        Parameters
        ----------
        new : array, shape (..., m, p)
        symmetric : bool
            Give the symmetric (ZCA-cor) coordinates, which favour no order of the variables.
            The first eager call finds their matrix, and the whitener keeps it.
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m, p)
            ``(new - mean) @ inv(L).T``, for the Cholesky factor L of the covariance. With
            `symmetric`, L is ``diag(sd) @ sqrtm(C)``, for its correlation matrix C.

        Examples
        --------
        >>> xc.fit([[0.0], [2.0], [4.0]]).whiten([[6.0]])
        array([[2.]])
        """
        call = self._read(new, "new", nan_policy)
        return call.new.finish(self._whitening(call, symmetric).whiten(call.be, call.rows))

    def unwhiten(
        self, z: Any, *, symmetric: bool = False, nan_policy: NanPolicy = "raise"
    ) -> Array:
        """The rows in the fitted span that have these whitened coordinates.

        Parameters
        ----------
        z : array, shape (..., m, p)
        symmetric : bool
            Whether they are the symmetric (ZCA-cor) coordinates.
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m, p)
            ``z @ L.T + mean``, for the L of `whiten`.

        Examples
        --------
        >>> xc.fit([[0.0], [2.0], [4.0]]).unwhiten([[2.0]])
        array([[6.]])
        """
        call = self._read(z, "z", nan_policy, width=self._factorization.mean.shape[-1])
        return call.finish_from_origin(
            self._whitening(call, symmetric).unwhiten(call.be, call.rows)
        )

    def squared_mahalanobis(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Squared distances from the mean, in the metric of the covariance.

        Parameters
        ----------
        new : array, shape (..., m, p)
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m)
            ``(row - mean) @ inv(covariance) @ (row - mean)``. This is the squared length of
            `whiten`'s row, so what is off the span of a singular fit is ignored.

        Examples
        --------
        >>> xc.fit([[0.0], [2.0], [4.0]]).squared_mahalanobis([[6.0]]).round(3)
        array([4.])
        """
        call = self._read(new, "new", nan_policy)
        be, fitted = call.be, call.factorization
        return call.new.finish(fitted.leverage(be, call.rows) * fitted.df(be)[..., 0])

    def log_prob(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The log density of each row, under the normal law with this mean and covariance.

        Parameters
        ----------
        new : array, shape (..., m, p)
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m)
            For a singular fit, the density within its span, as from SciPy's `multivariate_normal`
            with `allow_singular`; -inf for a row off the span.

        Examples
        --------
        >>> xc.Whitener.from_moments([0.0], [[1.0]]).log_prob([[0.0], [2.0]]).round(3)
        array([-0.919, -2.919])
        """
        call = self._read(new, "new", nan_policy)
        be, (leverage, off) = call.be, call.leverage()
        at_mean = self._once(_log_density_at_mean, call)
        density = at_mean - leverage * (call.factorization.df(be)[..., 0] / 2)
        return call.new.finish(mark(be, density, off, -math.inf))

    def centered_leverage(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Squared distances from the mean, in the metric of the sums of squares and products S.

        Parameters
        ----------
        new : array, shape (..., m, p)
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it NaN.

        Returns
        -------
        array, shape (..., m)
            ``(row - mean) @ inv(S) @ (row - mean)``, or inf for a row off the span. S is
            ``count - 1`` times the covariance, so `count` must be finite.

        Examples
        --------
        >>> xc.fit([[0.0], [2.0], [4.0]]).centered_leverage([[6.0]]).round(3)
        array([2.])
        """
        call = self._read(new, "new", nan_policy)
        exact = None
        if self._from_moments:
            exact = require(
                call.be,
                call.factorization.count[..., 0, 0] == math.inf,
                lambda _: (
                    "`centered_leverage` is on the scale of S, which is `count - 1` times the "
                    "covariance, and `count` is inf. Give `from_moments` a `count`, or use "
                    "`squared_mahalanobis`."
                ),
            )
        leverage, off = call.leverage()
        return call.new.invalidate(exact).finish(call.be.xp.where(off, math.inf, leverage))

    def off_span(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Flags for the rows that break a linear relation of the fitted data.

        Parameters
        ----------
        new : array, shape (..., m, p)
        nan_policy : {"raise", "propagate", "omit"}
            For a row with NaN or infinity: raise, or give it False.

        Returns
        -------
        array of bool, shape (..., m)
            True where the break exceeds the level at which that direction was dropped.

        Examples
        --------
        >>> xc.fit([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]]).off_span([[5.0, 10.0], [5.0, 9.0]])
        array([False,  True])
        """
        call = self._read(new, "new", nan_policy)
        return call.new.finish(call.leverage()[1], False)

    @property
    def _be(self) -> Backend:
        return backend_of(self._factorization.mean)

    @property
    def _has_ridge(self) -> bool:
        return self._rotation is None and not self._from_moments

    def _shown(self) -> dict[str, Any]:
        fitted = self._factorization
        p, batch = fitted.mean.shape[-1], tuple(fitted.rank.shape)
        if batch or self._be.is_traced(fitted):
            return {"p": p, "batch": batch}
        shrinkage = None if fitted.shrinkage is None else self.shrinkage
        return {"p": p, "count": self.count, "rank": self.rank, "shrinkage": shrinkage}

    def _marked(self, result: Array) -> Array:
        return mark(self._be, result, self._factorization.rank < 0)

    def _check_square_fits(self, remedy: str) -> None:
        mean = self._factorization.mean
        shape = (*mean.shape[:-2], mean.shape[-1], mean.shape[-1])
        check_memory(self._be, mean, shape, "The covariance", remedy)

    def _require_no_ridge(self, method: str) -> None:
        if self._from_moments:
            raise ValueError(
                f"`{method}` is oriented by the fitted rows, and a whitener made from moments or "
                "windows has none. Use `whiten` and `unwhiten`."
            )
        if self._has_ridge:
            raise ValueError(
                f"`{method}` is not defined with a `ridge` or `reg_covar`, which give up affine "
                "invariance. Use `whiten` and `unwhiten`, or fit without them."
            )

    def _as_argument(self, name: str) -> Factorization:
        """The factorisation, for a call that takes this whitener as its argument `name`."""
        if self._factorization is None:
            raise TypeError(f"`{name}` is the whitener of a Dask array. Pass its `.compute()`.")
        return self._factorization

    def _as_covariance(
        self, ridge: Any = 0.0, rtol: Any = None, reg_covar: Any = 0.0
    ) -> Factorization:
        """The factorisation, for a call that takes this whitener as its `covariance`."""
        fitted = self._as_argument("covariance")
        if rtol is not None or not (is_zero(ridge) and is_zero(reg_covar)):
            raise ValueError(
                "`covariance` is a Whitener, which is factored already. Give `ridge` and `rtol` "
                "to `fit` instead, and `reg_covar` too."
            )
        return fitted

    def _covariance_root(self) -> Array:
        """R ``(..., p, p)`` such that ``R.mT @ R`` is the covariance."""
        fitted, be = self._as_covariance(), self._be
        self._check_square_fits("Fit fewer variables.")
        zero = be.xp.zeros_like(fitted.mean)
        with be.context():
            axes = be.eye(zero.shape[-1], zero.dtype) + zero
            return self._marked(fitted.with_location(shift=zero, mean=zero).unwhiten(be, axes))

    def _whitening(self, call: Call, symmetric: bool) -> Factorization:
        """The call's factorisation, for stepwise or for symmetric coordinates."""
        if not symmetric:
            return call.factorization
        self._check_square_fits("Use `symmetric=False`.")
        return with_maps(call.factorization, self._once(symmetric_maps, call))

    def _once(self, function: Callable[..., Tree], call: Call) -> Tree:
        """``function(be, factorization)`` for a call. It is kept if it has no derivative."""
        be, fitted, name = self._be, self._factorization, f"_kept_{function.__name__}"
        constant = not be.is_differentiated(fitted)
        found = vars(self).get(name) if constant else None
        if found is None:
            with be.context():
                found = function(be, fitted)
            if constant and not be.is_traced(found):
                self._fill(**{name: found})  # not a field: it is neither saved nor a leaf
        elif be.is_differentiated(call.rows):
            found = copied(found)  # autograd refuses tensors that were made in inference mode
        return call.new.moved(found)

    def _read(
        self,
        value: Any,
        name: str,
        nan_policy: NanPolicy,
        *,
        width: int | None = None,
        allow_vector: bool = True,
    ) -> Call:
        """Read rows of the variables or, given their `width`, of coordinates."""
        own, p = self._factorization, self._factorization.mean.shape[-1]
        named = width is None or (name == "z" and is_labelled_by(value, self.columns))
        columns = self.columns if named else None
        model = Model(
            "whitener", own.mean, tuple(own.rank.shape), p if width is None else width, columns
        )
        new = read_new_rows(
            as_rows(value),
            name,
            model,
            nan_policy,
            allow_vector=allow_vector,
            result=("The result", p),
        )
        be, fitted, origin, shift = new.be, own, self._origin, own.shift
        if not new.matches_model:
            fitted, origin = new.moved(own), new.moved_exactly(origin)
            # Digits of the shift that a narrower dtype cannot hold go to the mean.
            shift, *rest = new.moved_exactly((shift,))
            if rest:
                fitted = fitted.with_location(
                    shift=shift, mean=fitted.mean + rest[0] * fitted.scale
                )
        if width is None and len(new.parts) > 1 and not origin:
            # Integers keep their exact differences from the shift.
            origin, fitted = (shift,), fitted.with_location(shift=shift * 0)
        rows = difference(be, new.parts, origin) if width is None else total(new.parts)
        return Call(new.invalidate(fitted.rank < 0), rows, fitted, origin)
