"""The keys of each saved model, with the kind and the axes of what each holds.

docs/format.md says what they mean. A key of a released format never changes its meaning.
"""

from typing import Literal, NamedTuple


class Entry(NamedTuple):
    kind: Literal["real", "integer", "flag", "labels", "setting"]
    axes: str = ""
    """A letter for each axis after the batch's. Within a model, a letter stands for one length."""
    since: int = 1
    """The first version of the format that has the key."""


def _real(**axes: str) -> dict[str, Entry]:
    return {key: Entry("real", letters) for key, letters in axes.items()}


_COLUMNS = {"columns": Entry("labels", "p")}
_CLASSES = {"classes": Entry("labels", "c")}
_WIDE_RIDGE = _real(correlation_root="n p", ridge="")

LAYOUTS: dict[str, dict[str, Entry]] = {
    "Whitener": {
        **_real(origin="t p", shift="p", scale="p", scaled_mean="p", column_norms="p"),
        **_real(count="", shrinkage="", noise="p"),
        **_real(whitening="p m", loadings="m p", rotation="m k"),
        **_real(pivot_whitening="p m", pivots="p m", scatter_root="r p", span="p m"),
        **_WIDE_RIDGE,
        **_COLUMNS,
        "rank": Entry("integer"),
        "n_axes": Entry("setting"),
        "from_moments": Entry("setting"),
    },
    "ManifoldClassifier": {
        **_real(offsets="t c p", axes="c p r", nuisance_axes="p q"),
        **_real(covariance_root="g p p", whitening="g p p", log_det="g"),
        **_real(df="", estimated_variables=""),
        **_COLUMNS,
        "dims": Entry("integer", "c"),
        "inner_manifold": Entry("integer"),
        "outer_manifold": Entry("integer"),
        "repeats": Entry("flag", "c"),
        "class_covariances": Entry("setting"),
        "from_constraints": Entry("setting"),
    },
    "PopulationClassifier": {
        **_real(means="s c p", counts="c", mean_covariances="c p p"),
        **_real(fitted_means="t c p", leverage="c", hat_root="c q", error_root="c p e"),
        **_real(covariance_root="m p", whitening="p m", df="", whitener_df="", shrinkage=""),
        **_real(null_axes="p h", null_rounding="", scale="p", column_norms="p"),
        **_WIDE_RIDGE,
        **_COLUMNS,
        **_CLASSES,
        "undetermined": Entry("flag", "c", since=2),
        "invalid": Entry("flag"),
    },
    "Discriminant": {
        **_real(mean="t p", scalings="p d", eigenvalues="d", scores="n d", shrinkage=""),
        **_COLUMNS,
        **_CLASSES,
        "rank": Entry("integer"),
    },
    "Moments": {
        **_real(counts="l", shifts="l p", mean_remainders="l p", covariance_roots="l p p"),
        **_real(rounding="p"),
        "mean_decays": Entry("real", "l", since=2),
        **_COLUMNS,
        "updates": Entry("integer"),
        "omitted": Entry("flag"),
        "invalid": Entry("flag"),
    },
}
LAYOUTS["RobustFit"] = {
    **LAYOUTS["Whitener"],
    "support": Entry("flag", "i"),
    "inliers": Entry("flag", "i"),
}
