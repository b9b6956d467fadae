"""The laws of leverages and distances in a sample from one normal population."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .._backend import HOST, Array, Record, backend_of, public
from .._core.special.tails import beta_log_tail, beta_tail
from .._inputs.arrays import as_float, receive
from .._inputs.checks import require
from .arguments import evaluate, read_sizes


class Law(Record, ABC):
    """The law of a distance, for `n` rows and `p` variables.

    Each method works elementwise on a number or an array, which broadcasts with `n` and `p`, and
    gives NaN for NaN.
    """

    n: Any
    p: Any

    _bounded: ClassVar[bool] = True
    """Whether the variable is ``scale * B`` for a Beta variable B, or ``scale * B / (1 - B)``."""

    @staticmethod
    @abstractmethod
    def _parameters(n: Array, p: Array) -> tuple[Array, Array, Array]:
        """The two parameters of B, and the scale."""

    def pdf(self, x: Any) -> Array:
        """The density.

        Parameters
        ----------
        x : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).pdf([0.5]).round(3)
        array([0.5])
        """
        return self._at(x, lambda *values: np.exp(self._log_density(*values)))

    def logpdf(self, x: Any) -> Array:
        """The logarithm of the density.

        Parameters
        ----------
        x : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).logpdf([0.5]).round(3)
        array([-0.693])
        """
        return self._at(x, self._log_density)

    def cdf(self, x: Any) -> Array:
        """The chance of at most `x`.

        Parameters
        ----------
        x : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).cdf([0.5]).round(3)
        array([0.25])
        """
        return self._at(x, lambda u, rest, a, b, _: beta_tail(HOST, rest, b, a, rest=u))

    def sf(self, x: Any) -> Array:
        """The chance of more than `x`.

        Parameters
        ----------
        x : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).sf([0.5]).round(3)
        array([0.75])
        """
        return self._at(x, lambda u, rest, a, b, _: beta_tail(HOST, u, a, b, rest=rest))

    def logsf(self, x: Any) -> Array:
        """The logarithm of `sf`, which stays accurate where that underflows.

        Parameters
        ----------
        x : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).logsf([0.5]).round(3)
        array([-0.288])
        """
        return self._at(x, lambda u, rest, a, b, _: beta_log_tail(HOST, u, a, b, rest=rest))

    def ppf(self, q: Any) -> Array:
        """The inverse of `cdf`. A `q` outside [0, 1] is an error, or NaN under a trace.

        Parameters
        ----------
        q : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).ppf([0.25]).round(3)
        array([0.5])
        """
        return self._quantile(q, upper=False)

    def isf(self, q: Any) -> Array:
        """The inverse of `sf`. A `q` outside [0, 1] is an error, or NaN under a trace.

        Parameters
        ----------
        q : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.squared_distance(5, 2).isf([0.25]).round(3)
        array([1.5])
        """
        return self._quantile(q, upper=True)

    def _at(self, x: Any, function: Callable[..., Array]) -> Array:
        """Call ``function(B, 1 - B, a, b, scale)`` with the B that `x` stands for."""

        def on_host(x: Array, n: Array, p: Array) -> Array:
            a, b, scale = self._parameters(n, p)
            if self._bounded:
                return function(x / scale, (scale - x) / scale, a, b, scale)
            u = np.where(x < 0, -1.0, 1 / (1 + scale / np.abs(x)))
            return function(u, scale / (scale + np.maximum(x, 0)), a, b, scale)

        return evaluate(on_host, x=x, n=self.n, p=self.p)

    def _log_density(self, u: Array, rest: Array, a: Array, b: Array, scale: Array) -> Array:
        from scipy.special import betaln, xlog1py, xlogy

        power = b - 1 if self._bounded else b + 1
        far = np.where(u < 0.5, xlog1py(power, -u), xlogy(power, rest))
        density = xlogy(a - 1, u) + far - betaln(a, b) - np.log(scale)
        return np.where(((u < 0) | (rest < 0)) & (a + b > 0), -np.inf, density)

    def _quantile(self, q: Any, *, upper: bool) -> Array:
        given = receive(q, "q")
        be = backend_of(given.parts[0])
        value = as_float(be, given, be.float_type(64))
        require(
            be,
            (value < 0) | (value > 1),
            lambda at: f"`q` must be a probability, in [0, 1]; got {be.to_numpy(value)[at]}.",
        )

        def on_host(q: Array, n: Array, p: Array) -> Array:
            from scipy.special import betainccinv, betaincinv

            a, b, scale = self._parameters(n, p)
            direct, mirrored = (betainccinv, betaincinv) if upper else (betaincinv, betainccinv)
            return scale * direct(a, b, q) / (1 if self._bounded else mirrored(b, a, q))

        return evaluate(on_host, q=q, n=self.n, p=self.p)


class CenteredLeverage(Law):
    @staticmethod
    def _parameters(n: Array, p: Array) -> tuple[Array, Array, Array]:
        return p / 2, (n - 1 - p) / 2, (n - 1) / n


class SquaredDistance(Law):
    @staticmethod
    def _parameters(n: Array, p: Array) -> tuple[Array, Array, Array]:
        return p / 2, (n - 1 - p) / 2, np.full_like(n, 2.0)


class NewCenteredLeverage(Law):
    _bounded = False

    @staticmethod
    def _parameters(n: Array, p: Array) -> tuple[Array, Array, Array]:
        return p / 2, (n - p) / 2, (n + 1) / n


@public
def centered_leverage(n: Any, p: Any) -> Law:
    """The law of a row's `xcanon.centered_leverage`: ``(n - 1) / n`` times Beta(p/2, (n-1-p)/2).

    Parameters
    ----------
    n, p : numbers, or arrays that broadcast
        The number of rows and their rank, with ``n > p + 1``. Under a trace, other values give NaN.

    Returns
    -------
    Law

    Notes
    -----
    The law is exact for rows from one normal population, whatever its mean and covariance.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> law = xc.laws.centered_leverage(20, 3)
    >>> law
    CenteredLeverage(n=20, p=3)
    >>> law.sf([0.2, 0.5]).round(4)
    array([0.273 , 0.0064])
    """
    return CenteredLeverage(*read_sizes(n, p))


@public
def squared_distance(n: Any, p: Any) -> Law:
    """The law of an entry of D² off its diagonal: twice Beta(p/2, (n-1-p)/2).

    Parameters
    ----------
    n, p : numbers, or arrays that broadcast
        As for `centered_leverage`.

    Returns
    -------
    Law
        Exact for rows from one normal population (Obenchain 1969, section 4).

    Examples
    --------
    >>> xc.laws.squared_distance(5, 2).cdf([0.5, 2.0])
    array([0.25, 1.  ])
    """
    return SquaredDistance(*read_sizes(n, p))


@public
def new_centered_leverage(n: Any, p: Any) -> Law:
    """The law of `Whitener.centered_leverage` for a new row from the fitted population.

    It is ``(n + 1) * p / (n * (n - p))`` times F(p, n - p).

    Parameters
    ----------
    n, p : numbers, or arrays that broadcast
        As for `centered_leverage`.

    Returns
    -------
    Law
        Exact for rows from one normal population (Obenchain 1969, section 4).

    Examples
    --------
    >>> xc.laws.new_centered_leverage(20, 3).isf([0.01]).round(3)
    array([0.961])
    """
    return NewCenteredLeverage(*read_sizes(n, p))
