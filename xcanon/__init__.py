"""Multivariate statistics that do not depend on units or coordinates, on NumPy, CuPy and JAX."""

from ._classify.manifold_rules import Confusion, Decision
from ._classify.manifolds import ManifoldClassifier
from ._geometry.form import (
    canonical_form,
    centered_leverage,
    projection,
    rank,
    squared_distances,
    whiten,
)
from ._geometry.mahalanobis import pairwise_mahalanobis
from ._geometry.whitener import Whitener, fit
from ._inputs.data import SaturatedWarning

__version__ = "0.1.0"

__all__ = [
    "Confusion",
    "Decision",
    "ManifoldClassifier",
    "SaturatedWarning",
    "Whitener",
    "canonical_form",
    "centered_leverage",
    "fit",
    "pairwise_mahalanobis",
    "projection",
    "rank",
    "squared_distances",
    "whiten",
]
