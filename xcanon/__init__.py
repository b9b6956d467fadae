"""Multivariate statistics that do not depend on units or coordinates, on NumPy, CuPy and JAX."""

from ._classify.designs import two_way_design
from ._classify.joint import JointPrediction, NodeLimitWarning
from ._classify.manifold_rules import Confusion, Decision
from ._classify.manifolds import ManifoldClassifier
from ._classify.populations import PopulationClassifier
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
    "JointPrediction",
    "ManifoldClassifier",
    "NodeLimitWarning",
    "PopulationClassifier",
    "SaturatedWarning",
    "Whitener",
    "canonical_form",
    "centered_leverage",
    "fit",
    "pairwise_mahalanobis",
    "projection",
    "rank",
    "squared_distances",
    "two_way_design",
    "whiten",
]
