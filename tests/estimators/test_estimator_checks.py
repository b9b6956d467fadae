"""scikit-learn's own checks of an estimator, and those that `check_estimator` leaves out."""

import pytest
from sklearn.utils import estimator_checks as checks

from xcanon.estimators import (
    CanonicalTransformer,
    NearestManifoldClassifier,
    OutlierDetector,
    PopulationDiscriminant,
)

# Some checks fit more features than rows.
pytestmark = pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")

TRANSFORMERS = [CanonicalTransformer(), CanonicalTransformer("canonical")]
ESTIMATORS = [
    *TRANSFORMERS,
    NearestManifoldClassifier(),
    PopulationDiscriminant(),
    OutlierDetector(),
    OutlierDetector(novelty=True),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_check_estimator(estimator):
    excused = {}
    if getattr(estimator, "coordinates", "") == "canonical":
        excused["check_sample_weight_equivalence_on_dense_data"] = "It reorders the rows."
    results = checks.check_estimator(
        estimator, expected_failed_checks=excused, on_skip=None, on_fail=None
    )
    failed = {one["check_name"]: one["exception"] for one in results if one["status"] == "failed"}
    assert not failed
    assert {one["check_name"] for one in results if one["status"] == "xfail"} == excused.keys()
    assert sum(one["status"] == "passed" for one in results) > 35


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_are_checked(estimator):
    checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        checks.check_get_feature_names_out_error,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_global_output_transform_pandas,
        checks.check_set_output_transform_polars,
        checks.check_global_set_output_transform_polars,
    ],
)
def test_names_and_output(estimator, check):
    check(type(estimator).__name__, estimator)
