"""The quick cases of benchmarks/levels.py, and that its table leaves out no public p-value."""

import inspect
import typing

import pytest

import xcanon as xc
from benchmarks.levels import CASES, rejections
from xcanon import estimators
from xcanon._backend import Record

QUICK = [case for case in CASES if case.quick]


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.name)
def test_level(case):
    for field, shares, acceptable in rejections(case, 4000):
        assert acceptable, f"{field} rejects {shares} at 5% and 1%"


def pvalue_fields(kind):
    """The public members of a class that hold p-values. A logarithm counts as its p-value."""
    if not inspect.isclass(kind):
        return set()
    annotated = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    names = [name for name in (*dir(kind), *annotated) if "pvalue" in name and name[0] != "_"]
    return {name.replace("log_", "") for name in names}


def public_callables():
    for module in (xc, xc.laws, estimators):
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isfunction(member):
                yield name, member
            elif inspect.isclass(member):
                for own, method in inspect.getmembers(member, inspect.isroutine):
                    if own[0] != "_" and getattr(method, "__module__", "").startswith("xcanon"):
                        yield f"{name}.{own}", method


def returned(function):
    """The classes that a function's annotation names."""
    annotation = inspect.signature(function).return_annotation
    if isinstance(annotation, str):
        return [getattr(xc, word, None) for word in annotation.split(" | ")]
    return [annotation, *typing.get_args(annotation)]


def records(base=Record):
    for kind in base.__subclasses__():
        yield kind
        yield from records(kind)


def test_every_public_pvalue_has_a_quick_case():
    kinds = {name: returned(function) for name, function in public_callables()}
    wanted = {(name, f) for name in kinds for kind in kinds[name] for f in pvalue_fields(kind)}
    # An estimator's fitted attributes are declared only in its docstring.
    documented = [
        name for name in estimators.__all__ if "pvalue" in getattr(estimators, name).__doc__
    ]
    wanted |= {(name, "pvalues") for name in documented}
    # Only pairs have Holm's adjustment, and they are not resampled. A term's families and clusters
    # are those of `manova`, as tests/inference/experiments checks.
    wanted -= {(name, "adjusted_pvalue") for name in kinds if name != "LinearModel.pairwise"}
    wanted -= {("LinearModel.pairwise", "permutation_pvalue")}
    for method in ("anova", "pairwise"):
        wanted -= {(f"LinearModel.{method}", f"{kind}_pvalue") for kind in ("fwer", "cluster")}
    assert wanted == {(case.function, field) for case in QUICK for field in case.laws}
    assert not [name for name in kinds if "pvalue" in name], "a bare p-value needs a case too"

    reached = [kind for own in kinds.values() for kind in own]
    assert not [kind for kind in records() if pvalue_fields(kind) and kind not in reached]


def test_a_pvalue_off_its_level_is_caught():
    case = next(case for case in QUICK if case.laws == {"pvalue": "exact"})
    for factor in (0.5, 2.0, float("nan")):
        scaled = case._replace(pick=lambda pvalues, factor=factor: pvalues * factor)
        assert not next(rejections(scaled, 4000))[2]
