"""Earlier names for the members of `Factorization`, until their callers have moved."""
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN002, ANN003, ANN202, ANN204

from typing import NamedTuple

from . import factorization as _module
from .factorization import QR, Centring, Factorization
from .factorize import factorize

_replace = Factorization._replace


def _replaced(self, **fields):
    if "relations" in fields:
        fields["noise"] = fields.pop("relations")
    return _replace(fields.pop("frame", self), **fields)


Factorization._replace = _replaced
Factorization.frame = property(lambda self: self)
Factorization.relations = property(lambda self: None if self.noise is None else self)
Factorization.__new__.__defaults__ = (None,) * 7
QR.relations = None
_centring_replace = Centring._replace
Centring._replace = lambda self, **fields: (
    QR(*self, **fields) if "transform" in fields else _centring_replace(self, **fields)
)


class Metric:
    def __new__(cls, frame, wide=None):
        return frame._replace(wide=wide)


class _Triple(NamedTuple):
    frame: Factorization
    wide: object
    shrinkage: object


def fit_metric(*arguments):
    found = factorize(*arguments)
    return _Triple(found, found.wide, found.shrinkage)


def coordinates(be, x, metric):
    return metric.frame.coordinates(be, x)


def by_variable(be, x, metric):
    return metric.frame.place(coordinates(be, x, metric))


def metric_rounding_bound(be, metric):
    return metric.frame.rounding_bound(be)


def sums_of_products(be, metric):
    return _module._sums_of_products(be, metric.frame)
