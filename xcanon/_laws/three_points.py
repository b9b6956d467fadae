"""Three observations of one variable, the third from another population: (4.17) to (4.26).

In Helmert's coordinates the sample is u = (X₂ - X₁)/√2, which is standard normal, and
v = (2X₃ - X₁ - X₂)/√6, which is normal and independent of u. Then s² = u² + v², and
3W₃²/2 = v²/s². Every density here follows from that change of variables.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import HOST, Array, Record
from .arguments import evaluate, read_parameter

_REACH = 40.0
"""The standard normal density underflows before this."""

_NODES = 400
"""Enough for the midpoint rule to resolve both normal densities on an arc within that reach."""


class ThreePoints(Record):
    """The laws of s², the sum of squares, and W₃, the last entry of W, for n = 3 and p = 1.

    The first two observations are standard normal. The defaults give (4.17); a `shift` gives
    (4.19) to (4.21), and a `variance` (4.24) to (4.26), all corrected to have mass 1. The two may
    be combined. Each method works elementwise on arguments that broadcast with the two, and is 0
    outside ``0 <= w <= sqrt(2/3)`` and ``s2 >= 0``.

    Parameters
    ----------
    shift, variance : numbers, or arrays that broadcast
        The mean and the variance of the third observation.

    Examples
    --------
    >>> xc.laws.ThreePoints(shift=1.5).pdf_w([0.5, 0.75]).round(4)
    array([0.7831, 2.7608])
    """

    shift: Any
    variance: Any

    def __init__(self, shift: Any = 0.0, variance: Any = 1.0) -> None:
        self._fill(
            shift=read_parameter(shift, "shift", lambda shift: shift == shift, "finite"),
            variance=read_parameter(variance, "variance", lambda v: v > 0, "finite and positive"),
        )

    def pdf_w(self, w: Any) -> Array:
        """The density of W₃. Given W₃, the two values of (W₁, W₂) are equally likely.

        Parameters
        ----------
        w : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.ThreePoints().pdf_w([0.0]).round(3)
        array([0.78])
        """
        return self._evaluate(_density_of_w, w=w)

    def pdf_s2(self, s2: Any) -> Array:
        """The density of s².

        Parameters
        ----------
        s2 : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.ThreePoints().pdf_s2([2.0]).round(3)
        array([0.184])
        """
        return self._evaluate(_density_of_s2, s2=s2)

    def pdf_joint(self, s2: Any, w: Any) -> Array:
        """The joint density of s² and W₃.

        Parameters
        ----------
        s2, w : number or array

        Returns
        -------
        array

        Examples
        --------
        >>> xc.laws.ThreePoints().pdf_joint([2.0], [0.0]).round(3)
        array([0.143])
        """
        return self._evaluate(_joint_density, s2=s2, w=w)

    def _evaluate(self, density: Callable[..., Array], **points: Any) -> Array:
        def on_host(*arrays: Array) -> Array:
            *values, shift, variance = arrays
            result = density(*values, np.abs(shift) * (2 / 3) ** 0.5, (1 + 2 * variance) / 3)
            return np.where(np.isnan(arrays).any(axis=0), np.nan, result)

        return evaluate(on_host, **points, shift=self.shift, variance=self.variance)


# From here on, every array is NumPy float64, and `mean` and `variance` are those of v.


def _on_circle(s2: Array, angle: Array, mean: Array, variance: Array) -> Array:
    """The joint density of s² and the angle in [0, π/2] whose cosine is ``|v| / s``."""
    u, v = np.sqrt(s2) * np.sin(angle), np.sqrt(s2) * np.cos(angle)
    both = sum(np.exp(-(u**2 + (v - centre) ** 2 / variance) / 2) for centre in (mean, -mean))
    return np.where((s2 >= 0) & (s2 < np.inf), both / (2 * np.pi * np.sqrt(variance)), 0.0)


def _per_w(w: Array, density: Array) -> Array:
    """A density in the angle as one in W₃."""
    rest = 2 - 3 * w * w
    return np.where((w >= 0) & (rest >= 0) & (density > 0), density * np.sqrt(3 / rest), 0.0)


def _joint_density(s2: Array, w: Array, mean: Array, variance: Array) -> Array:
    angle = np.arccos(np.minimum(w * 1.5**0.5, 1))
    return _per_w(w, _on_circle(s2, angle, mean, variance))


def _density_of_w(w: Array, mean: Array, variance: Array) -> Array:
    from scipy.special import erf

    share = 1.5 * w * w
    denominator = variance * (1 - share) + share
    root = mean * np.sqrt(share / (2 * variance * denominator))
    # The exponents of (4.21) are joined, since apart they overflow and underflow.
    rise = np.pi**0.5 * root * erf(root) * np.exp(-(mean**2) * (1 - share) / (2 * denominator))
    bracket = np.exp(-(mean**2) / (2 * variance)) + rise
    return _per_w(w, 2 / np.pi * np.sqrt(variance) / denominator * bracket)


def _density_of_s2(s2: Array, mean: Array, variance: Array) -> Array:
    """There is no closed form with both a shift and a variance, so integrate over the angle.

    The integrand is symmetric or nil at each end, where the midpoint rule is exact to rounding.
    """

    def integrate(s2: Array, mean: Array, variance: Array) -> Array:
        step = np.arcsin(_REACH / np.sqrt(np.maximum(s2, _REACH**2))) / _NODES
        angles = step * (np.arange(_NODES)[:, None] + 0.5)
        return step * _on_circle(s2, angles, mean, variance).sum(axis=0)

    return HOST.map_blocks(integrate, (s2, mean, variance), cost=_NODES)
