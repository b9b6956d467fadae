"""All the jobs."""

from . import classify, divergences, geometry, inference, outliers, shared_rows, whitening

JOBS = [
    job
    for part in (whitening, divergences, geometry, inference, outliers, classify, shared_rows)
    for job in part.JOBS
]

WITHOUT_A_ROW = {
    "save": "stores a model",
    "load": "restores a model",
    "to_dict": "stores a model",
    "from_dict": "restores a model",
    "helmert": "depends on n alone",
    "two_way_design": "depends on the table's size alone",
    "laws.centered_leverage": "a law with given parameters",
    "laws.new_centered_leverage": "a law with given parameters",
    "laws.squared_distance": "a law with given parameters",
    "laws.log_uniform_density": "depends on n and p alone",
    "laws.sample_forms": "draws at random",
    "Moments.empty": "holds no rows",
    "ManifoldClassifier.from_constraints": "states a model",
    "ManifoldClassifier.confusion": "simulates from a model",
    "PopulationClassifier.as_manifolds": "restates a model",
    "PopulationClassifier.predict_jointly": "a branch and bound with no few lines by hand, whose "
    "reach `python -m benchmarks.populations` measures",
}
"""The public functions and methods that have no row, with the reason."""
