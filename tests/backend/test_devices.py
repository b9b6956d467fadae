"""Every public function, method and property works on data of a device that is not current."""

import inspect
import tempfile

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import close, normal
from xcanon._backend import Record, leaves, map_record

GROUPS = np.arange(24) % 3


class Inputs:
    """Small arguments and models, made by `send` from NumPy arrays."""

    def __init__(self, send):
        self.send = send
        self.x, self.y = send(normal(24, 3)), send(normal(24, 3, seed=1))
        self.groups, self.weights = send(GROUPS), send(1.0 + GROUPS)
        self.means, self.covariance = send(normal(3, 3)), send(np.eye(3) + 0.5)
        self.gaps = send(np.where(np.eye(24, 3), np.nan, normal(24, 3)))
        self.bases = send(normal(3, 3, 1))
        self.shares = send(np.array([0.1, 0.3, 0.6]))

    def model(self, kind):
        return MODELS[kind](self)


MODELS = {
    xc.Whitener: lambda a: xc.fit(a.x),
    xc.Discriminant: lambda a: xc.discriminant(a.x, a.groups),
    xc.ManifoldClassifier: lambda a: xc.ManifoldClassifier(
        a.bases, offsets=a.means, covariance=a.covariance
    ),
    xc.PopulationClassifier: lambda a: xc.PopulationClassifier(a.means, covariance=a.covariance),
    xc.CanonicalCorrelations: lambda a: xc.canonical_correlations(a.x, a.y),
    xc.CrossValidation: lambda a: xc.cross_validate(a.x, GROUPS, folds=2),
    xc.Contributions: lambda a: xc.contributions(a.x),
    xc.HenzeZirkler: lambda a: xc.henze_zirkler(a.x),
    xc.LinearTest: lambda a: xc.manova(a.x, a.groups),
    xc.LinearModel: lambda a: xc.linear_model(a.x, "C(g)", {"g": GROUPS}, weights=a.weights),
    xc.UnivariateTest: lambda a: a.model(xc.LinearModel).univariate(),
    xc.BoxM: lambda a: xc.box_m(a.x, a.groups),
    xc.Mardia: lambda a: xc.mardia(a.x),
    xc.Moments: lambda a: xc.Moments.empty(3, like=a.x).update(a.x),
    xc.Outliers: lambda a: xc.outliers(a.x),
    xc.laws.Law: lambda a: xc.laws.centered_leverage(24, 3),
}

# The argument for each required parameter, by its name. A new public name needs no entry here
# unless it has a new parameter.
ARGUMENTS = {
    **dict.fromkeys(["x", "source", "queries"], lambda a: a.x),
    **dict.fromkeys(["y", "new", "target", "predictors", "w", "z"], lambda a: a.y),
    "groups": lambda a: a.groups,
    "templates": lambda a: a.y[None],
    "means": lambda a: a.means,
    "mean": lambda a: a.means[0],
    "covariance": lambda a: a.covariance,
    "a": lambda a: xc.fit(a.x),
    "b": lambda a: xc.fit(a.y),
    "other": lambda a: a.model(xc.Moments),
    "constraints": lambda a: a.bases.mT,
    "chunks": lambda a: [a.x, a.y],
    "column_sets": lambda a: [[0], [1, 2]],
    "d2": lambda a: xc.squared_distances(a.x),
    "rank": lambda a: 3,
    "factor": lambda a: "g",
    "spread": lambda a: 2.0,
}


def saved_and_loaded(inputs):
    with tempfile.TemporaryDirectory() as folder:
        xc.save(f"{folder}/model.npz", xc.fit(inputs.x))
        return xc.load(f"{folder}/model.npz", like=inputs.x)


# Calls that the names of the parameters do not describe, and other routes through a function.
CALLS = {
    "helmert": lambda a: xc.helmert(5, like=a.x),
    "Moments.empty": lambda a: xc.Moments.empty(3, like=a.x),
    "from_dict": lambda a: xc.from_dict(xc.to_dict(xc.fit(a.x)), like=a.x),
    "to_dict": lambda a: tuple(xc.to_dict(xc.fit(a.x)).values()),
    **dict.fromkeys(["save", "load"], saved_and_loaded),
    "linear_model": lambda a: xc.linear_model(a.x, "1", None, within={"t": [1, 2, 3]}).anova(),
    "hotelling": lambda a: xc.hotelling(a.x, a.y),
    "ManifoldClassifier.confusion": lambda a: a.model(xc.ManifoldClassifier).confusion(
        a.means, n_samples=20, rng=0
    ),
    "PopulationClassifier.predict_jointly": lambda a: a.model(
        xc.PopulationClassifier
    ).predict_jointly(a.means),
    "a list of data sets": lambda a: xc.whiten([a.x, a.y]),
    "a list of rows": lambda a: xc.fit(a.x).whiten(list(a.y)),
    "a list of bases": lambda a: xc.ManifoldClassifier(list(a.bases)).predict(a.x),
    "weights": lambda a: xc.canonical_form(a.x, weights=a.weights),
    "weights on the host": lambda a: xc.canonical_form(a.x, weights=1.0 + GROUPS),
    "singular data": lambda a: xc.canonical_form(a.send(normal(24, 2) @ normal(2, 3))),
    "windows": lambda a: xc.outliers(a.x, window=9),
    "a ridge": lambda a: xc.fit(a.x, ridge=0.1).covariance,
    "omitted rows": lambda a: xc.whiten(a.x, nan_policy="omit"),
    "new outliers": lambda a: xc.outliers(a.x, a.y),
    "outliers by components": lambda a: xc.outliers(a.x, a.y, n_components=1),
    "missing variables": lambda a: xc.outliers(a.x, a.gaps, nan_policy="marginalize"),
    "permutations": lambda a: xc.manova(a.x, GROUPS, n_resamples=9, rng=0).pvalue,
    "own covariances": lambda a: xc.manova(
        a.x, GROUPS, equal_covariance=False, n_resamples=9, rng=0
    ),
    "clusters": lambda a: xc.hotelling(
        a.x, column_sets=[[0], [1, 2]], adjacency="grid", cluster_alpha=0.5, n_resamples=9, rng=0
    ),
    "a model from the host": lambda a: xc.fit(normal(24, 3)).whiten(a.y),
    "a classifier from samples": lambda a: xc.PopulationClassifier.from_samples(
        a.x, a.groups
    ).predict(a.y),
    **{f"repr of {kind.__name__}": lambda a, k=kind: repr(a.model(k))[:0] for kind in MODELS},
}
HOST_ONLY = {"two_way_design", "laws"}  # which take no arrays, or only through a `Law`


def with_arguments(function, inputs):
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty]
    return function(**{name: ARGUMENTS[name](inputs) for name in required})


def use_member(kind, name):
    def use(inputs):
        member = getattr(inputs.model(kind), name)
        if name == "to_table":
            return np.asarray(member().select_dtypes("number"))
        if kind is xc.laws.Law and callable(member):
            return member(*[inputs.shares][: len(inspect.signature(member).parameters)])
        return with_arguments(member, inputs) if callable(member) else member

    return use


def public_calls():
    public = {name: getattr(xc, name) for name in xc.__all__ if name not in HOST_ONLY}
    for name, thing in (public | {"Law": xc.laws.Law}).items():
        if inspect.isfunction(thing):
            yield name, lambda inputs, function=thing: with_arguments(function, inputs)
        elif not issubclass(thing, Warning):
            for member, value in inspect.getmembers(thing):
                if member[0] != "_" and (callable(value) or isinstance(value, property)):
                    yield f"{name}.{member}", use_member(thing, member)


TABLE = dict(public_calls()) | CALLS


def arrays_in(result):
    found = []
    if isinstance(result, Record):
        map_record(found.append, result)
    return [leaf for leaf in leaves(found or result) if hasattr(leaf, "shape")]


@pytest.mark.only("cupy-float64")
@pytest.mark.parametrize("name", TABLE)
def test_data_on_a_device_that_is_not_current(xp, name):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two devices")

    def send_to_second(value):
        with cupy.cuda.Device(1):
            return cupy.asarray(value)

    found = arrays_in(TABLE[name](Inputs(send_to_second)))
    assert cupy.cuda.Device().id == 0
    expected = arrays_in(TABLE[name](Inputs(cupy.asarray)))
    for result, twin in zip(found, expected, strict=True):
        assert type(result) is type(twin)
        assert not isinstance(result, cupy.ndarray) or result.device.id == 1
        close(cupy.asnumpy(result), cupy.asnumpy(twin), xp.floor)


@pytest.mark.parametrize("name", TABLE)
def test_the_table_can_make_each_call(name):
    """On NumPy, so that a name that the table lacks shows without the emulator."""
    inputs = Inputs(np.asarray)
    for first, second in zip(*(arrays_in(TABLE[name](inputs)) for _ in range(2)), strict=True):
        np.testing.assert_array_equal(first, second)
