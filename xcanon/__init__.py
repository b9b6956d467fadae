"""Multivariate statistics that do not depend on units or coordinates, on NumPy, CuPy and JAX."""

from . import laws
from ._classify.held_out.cross_validate import cross_validate
from ._classify.held_out.result import CrossValidation
from ._classify.manifolds.classifier import ManifoldClassifier
from ._classify.manifolds.rules import Confusion, Decision
from ._classify.populations.classifier import PopulationClassifier
from ._classify.populations.designs import two_way_design
from ._classify.populations.joint import JointPrediction, NodeLimitWarning
from ._fit import fit
from ._geometry.affine import AffineMap, affine_map, equivalent
from ._geometry.divergence import divergence
from ._geometry.form import (
    canonical_form,
    centered_leverage,
    projection,
    rank,
    squared_distances,
    whiten,
)
from ._geometry.groups import GroupDistances, Scatter, center, group_distances, scatter
from ._geometry.mahalanobis import pairwise_mahalanobis
from ._geometry.rebuild import form_from_distances, helmert
from ._geometry.shapes import Matches, match
from ._geometry.variables import Contributions, block_form, contributions, stepwise
from ._geometry.whitener import Whitener
from ._inference.box_m import BoxM, box_m
from ._inference.correlations import CanonicalCorrelations, canonical_correlations
from ._inference.discriminant import Discriminant, discriminant
from ._inference.experiments.model import LinearModel
from ._inference.experiments.read_model import linear_model
from ._inference.experiments.univariate import UnivariateTest
from ._inference.hypothesis.inflation import UnequalCovarianceWarning
from ._inference.linear.hotelling import hotelling
from ._inference.linear.manova import linear_test, manova
from ._inference.linear.result import LinearTest
from ._inference.normality import HenzeZirkler, Mardia, henze_zirkler, mardia
from ._inputs.datasets import SaturatedWarning
from ._outliers.outliers import Outliers, outliers
from ._outliers.robust_fit import RobustFit, robust_fit
from ._scores.invariant_coordinates import InvariantCoordinates, invariant_coordinates
from ._scores.rank_scores import rank_scores
from ._storage.saving import from_dict, load, save, to_dict
from ._streaming.dask import routes as _routes  # noqa: F401
from ._streaming.fit_chunks import fit_chunks
from ._streaming.moments import Moments

__version__ = "0.4.0"

__all__ = [
    "AffineMap",
    "BoxM",
    "CanonicalCorrelations",
    "Confusion",
    "Contributions",
    "CrossValidation",
    "Decision",
    "Discriminant",
    "GroupDistances",
    "HenzeZirkler",
    "InvariantCoordinates",
    "JointPrediction",
    "LinearModel",
    "LinearTest",
    "ManifoldClassifier",
    "Mardia",
    "Matches",
    "Moments",
    "NodeLimitWarning",
    "Outliers",
    "PopulationClassifier",
    "RobustFit",
    "SaturatedWarning",
    "Scatter",
    "UnequalCovarianceWarning",
    "UnivariateTest",
    "Whitener",
    "affine_map",
    "block_form",
    "box_m",
    "canonical_correlations",
    "canonical_form",
    "center",
    "centered_leverage",
    "contributions",
    "cross_validate",
    "discriminant",
    "divergence",
    "equivalent",
    "fit",
    "fit_chunks",
    "form_from_distances",
    "from_dict",
    "group_distances",
    "helmert",
    "henze_zirkler",
    "hotelling",
    "invariant_coordinates",
    "laws",
    "linear_model",
    "linear_test",
    "load",
    "manova",
    "mardia",
    "match",
    "outliers",
    "pairwise_mahalanobis",
    "projection",
    "rank",
    "rank_scores",
    "robust_fit",
    "save",
    "scatter",
    "squared_distances",
    "stepwise",
    "to_dict",
    "two_way_design",
    "whiten",
]
