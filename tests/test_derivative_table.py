"""The gradient of every result in the table, against finite differences of NumPy's values."""

import inspect
from functools import cache

import numpy as np
import pytest

import xcanon as xc
from tests.support.derivative_table import (
    EVERY_SHAPE,
    EXEMPT,
    KINDS,
    REFUSED,
    TABLE,
    Case,
    arguments_of,
    members,
    public_members,
)
from tests.support.geometry import normal

pytestmark = pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")

STEP = 1e-4


def floating_results(entry, case):
    found = members(entry.call(case))
    return {
        name: a for name, a in found.items() if str(getattr(a, "dtype", "")).endswith("float64")
    }


def by_data_set(array):
    return np.reshape(array, (len(KINDS), -1)).sum(axis=1)


def differences(entry, name, along, cotangents):
    """The slope of each result's sum in each data set, by Richardson's extrapolation."""
    arguments, slopes = arguments_of(entry.shape), dict.fromkeys(cotangents, 0)
    for steps, weight in [(1, 8), (-1, -8), (2, -1), (-2, 1)]:
        moved = arguments | {name: arguments[name] + steps * STEP * along}
        for result, value in floating_results(entry, Case(entry.shape, moved, entry.ridge)).items():
            terms = np.where(cotangents[result] != 0, value, 0) * cotangents[result]
            slopes[result] += weight / (12 * STEP) * by_data_set(terms)
    return slopes


@cache
def quick_compilation():
    """XLA's older code generator takes half the time, in the versions that still have it."""
    import jax

    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x + 1, compiler_options=options)(1.0)
    except jax.errors.JaxRuntimeError:
        return None
    return options


def gradients_by_jax(entry, arguments, cotangents):
    """The gradient of each result's weighted sum, from one program."""
    import jax

    def sums(given):
        results = floating_results(entry, Case(entry.shape, given, entry.ridge))
        terms = (jax.numpy.where(c != 0, results[name], 0) * c for name, c in cotangents.items())
        return jax.numpy.stack([term.sum() for term in terms])

    found = jax.jit(jax.jacrev(sums), compiler_options=quick_compilation())(arguments)
    return {name: dict(zip(cotangents, np.asarray(a), strict=True)) for name, a in found.items()}


def case_in_torch(shape, arguments, ridge=None):
    import torch

    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in arguments.items()}
    return Case(shape, tensors, ridge, torch.tensor)


def gradients_by_torch(entry, arguments, cotangents):
    """The same, from one pass back for each result."""
    import torch

    case = case_in_torch(entry.shape, arguments, entry.ridge)
    results, found = floating_results(entry, case), {name: {} for name in arguments}
    for result, cotangent in cotangents.items():
        # A sum that is 0 keeps every argument in the graph.
        loss = sum(0 * tensor.sum() for tensor in case.arguments.values())
        if not isinstance(results[result], np.ndarray | np.generic):
            weight = torch.tensor(cotangent)
            loss = loss + (torch.where(weight != 0, results[result], 0) * weight).sum()
        gradients = torch.autograd.grad(loss, [*case.arguments.values()], retain_graph=True)
        for name, gradient in zip(arguments, gradients, strict=True):
            found[name][result] = gradient.numpy()
    return found


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("entry", TABLE, ids=str)
def test_gradients_agree_with_differences(xp, entry):
    check_against_differences(entry, gradients_by_jax)


@pytest.mark.only("torch-float64")
@pytest.mark.parametrize("entry", EVERY_SHAPE, ids=str)
def test_backward_agrees_with_differences(xp, entry):
    check_against_differences(entry, gradients_by_torch)


def check_against_differences(entry, gradients_of):
    case = Case(entry.shape, arguments_of(entry.shape), entry.ridge)
    values = floating_results(entry, case)
    arguments = {name: case.arguments[name] for name in sorted(case.read)}
    cotangents = {
        name: normal(*value.shape, seed=at) * np.isfinite(value)
        for at, (name, value) in enumerate(values.items())
    }
    gradients = gradients_of(entry, arguments, cotangents)

    faults = []
    for name, argument in arguments.items():
        along = normal(*argument.shape, seed=99)
        for result, expected in differences(entry, name, along, cotangents).items():
            found = gradients[name][result] * along
            size = by_data_set(np.abs(np.where(cotangents[result] != 0, values[result], 0)))
            allowed = 1e-5 * np.abs(expected) + 1e-7 * (1 + size)
            if argument.ndim == 0 or result.startswith("Matches"):  # it reaches every data set
                sets = {"all": (found.sum(), expected.sum(), allowed.sum())}
            else:
                sets = dict(
                    zip(KINDS, zip(by_data_set(found), expected, allowed, strict=True), strict=True)
                )
            faults += [
                f"{result} in {name}, {kind}: {ours:.8g} for {right:.8g}"
                for kind, (ours, right, error) in sets.items()
                if not abs(ours - right) <= error
            ]
    assert not faults, "\n".join(faults)


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_missing_derivative_is_an_error(xp, name):
    import jax

    gradient = jax.grad(lambda given: REFUSED[name](Case("tall", given)).sum())
    with pytest.raises(
        (NotImplementedError, TypeError), match=r"no derivative|JAX trace|is traced"
    ):
        jax.eval_shape(gradient, arguments_of("tall"))


@pytest.mark.only("torch-float64")
@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_missing_derivative_is_an_error_in_backward(xp, name):
    with pytest.raises((NotImplementedError, TypeError), match="no derivative"):
        REFUSED[name](case_in_torch("tall", arguments_of("tall"))).sum().backward()


def test_every_public_name_is_in_the_table():
    wanted = set()
    for module, prefix in [(xc, ""), (xc.laws, "laws.")]:
        for name in module.__all__:
            item = getattr(module, name)
            if inspect.isfunction(item):
                wanted.add(prefix + name)
            elif inspect.isclass(item) and not issubclass(item, Warning):
                wanted |= {f"{name}.{member}" for member in public_members(item) - {"to_table"}}

    listed = {*REFUSED, *EXEMPT}
    for entry in TABLE:
        if entry.shape == "tall":
            found = members(entry.call(Case("tall", arguments_of("tall"), entry.ridge)))
            listed |= {name.partition(" ")[0] for name in found}
    assert wanted - listed == set(), "Add these to tests/support/derivative_table.py."
