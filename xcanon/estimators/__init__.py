"""Estimators for scikit-learn. They need the extra `sklearn`, and work on the host."""

from .._inputs.extras import require_extra

require_extra(__name__, "sklearn", "sklearn")

from ._manifolds import NearestManifoldClassifier  # noqa: E402
from ._outliers import OutlierDetector  # noqa: E402
from ._populations import PopulationDiscriminant  # noqa: E402
from ._transformer import CanonicalTransformer  # noqa: E402

__all__ = [
    "CanonicalTransformer",
    "NearestManifoldClassifier",
    "OutlierDetector",
    "PopulationDiscriminant",
]
