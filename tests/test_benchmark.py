"""The table of `make bench` leaves out no public job, and its two sides give one answer."""

import inspect

import pytest

import xcanon as xc
from benchmarks.jobs.job import Job, Pair, Shape
from benchmarks.jobs.run import main
from benchmarks.jobs.table import JOBS, WITHOUT_A_ROW

TINY = [Shape((3,), 43, 4), Shape((), 43, 4)]


def public_functions():
    """With the methods of the classes, except `to_table`, which only lays a result out."""
    members = {name: getattr(xc, name) for name in xc.__all__}
    for name, owner in list(members.items()):
        if inspect.isclass(owner) and not issubclass(owner, Warning):
            methods = (one for one in dir(owner) if one[0] != "_" and one != "to_table")
            members |= {f"{name}.{method}": getattr(owner, method) for method in methods}
    members |= {f"laws.{name}": getattr(xc.laws, name) for name in xc.laws.__all__}
    return {name for name, member in members.items() if inspect.isroutine(member)}


def test_every_public_function_has_a_row_or_a_reason():
    timed = {name for job in JOBS for name in job.functions}
    assert timed | set(WITHOUT_A_ROW) == public_functions()
    assert not timed & set(WITHOUT_A_ROW)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_the_code_by_hand_gives_our_answer(job, no_kernels):
    if "linear_model" in job.functions:
        pytest.importorskip("formulaic")
    if "Dask" in job.name:
        pytest.importorskip("dask.array")
    for shape in TINY:
        if job.runs_on(shape, "numpy"):
            Pair(job, shape, "numpy", "float64").check()


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_answer_is_noticed(factor):
    job = Job("center", lambda x: xc.center(x), lambda x: xc.center(x) * factor)
    with pytest.raises(AssertionError, match="the answers differ"):
        Pair(job, TINY[0], "numpy", "float64").check()


@pytest.mark.parametrize("options", [["--ms", "--memory"], ["--cold"]])
def test_the_command_prints_a_row_and_the_summaries(options, capsys, monkeypatch):
    for name in ("NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"):  # so that they are restored
        monkeypatch.setenv(name, "")
    main(["centered_leverage", "--shapes", "small", "--rounds", "1", *options])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[0] for row in rows[::3]] == ["| centered_leverage", "| **Worst**"]
    assert all(float(row[1].split()[0]) >= 0 for row in rows)
