"""Times a workload beside its peers, after checking that they all give one answer."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.support.compare import assert_close

TOLERANCE = {"float32": 2e-3, "float64": 1e-9}
"""For agreement with the peers, which in float32 are the less accurate."""


@dataclass
class Race:
    """Calls that do one job. Each takes no arguments, and returns when its result is ready."""

    ours: Callable
    peers: dict[str, Callable]
    agree: Callable
    """``agree(our result, a peer's result)`` raises unless they are the same answer."""
    share: dict[str, float] = field(default_factory=dict)
    """For a slow peer that does only a share of a job made of equal parts, that share."""
    copy: Callable | None = None
    """Copies the data, or fills an array like the result: the floor under any method."""


@dataclass
class Workload:
    name: str
    build: Callable[[], Race]
    """Makes the data; called only if the workload is run."""
    headline: bool = False
    """Whether `make bench-peers` runs it by default. The others are the neighbouring shapes."""


def seconds(call, clock=time.perf_counter):
    start = clock()
    result = call()
    elapsed = clock() - start
    del result
    return elapsed


def median_seconds(calls, rounds=5):
    """The median time of each call. They take turns, so that a slow spell falls on all alike."""
    times = {name: [] for name in calls}
    for turn in range(rounds):
        for name, call in calls.items():
            if turn and times[name][0] > max(1.0, 3 * min(own[0] for own in times.values())):
                continue  # too slow to matter, or to wait for
            gc.collect()
            time.sleep(0.05)  # the last call's idle threads stop spinning
            first = seconds(call)
            repeats = min(200, int(0.05 / first))
            times[name].append(statistics.median([first, *(seconds(call) for _ in range(repeats))]))
    return {name: statistics.median(own) for name, own in times.items()}


def peak_bytes(call):
    """The most that NumPy holds during `call`, and the size of its result if that is one array."""
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1], getattr(result, "nbytes", 0)
    finally:
        tracemalloc.stop()


def same_values(ours, theirs, tolerance):
    """Finite, and in agreement relative to the largest entry."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert np.isfinite(theirs).all()
    assert_close(ours, theirs, of_largest=tolerance)


@dataclass
class Result:
    first: float  # seconds for our first call, with any compilation
    ours: float
    peers: dict[str, float]  # for the whole job
    copy: float | None

    @property
    def fastest(self):
        return min(self.peers, key=self.peers.get)

    @property
    def ratio(self):
        return self.peers[self.fastest] / self.ours


def run(race, rounds=5):
    """Check the answers, then time every call."""
    first = seconds(race.ours)
    ours = race.ours()
    for name, peer in race.peers.items():
        try:
            race.agree(ours, peer())
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error
    del ours
    times = median_seconds(
        {"ours": race.ours, **race.peers, **({"copy": race.copy} if race.copy else {})}, rounds
    )
    peers = {name: times[name] / race.share.get(name, 1) for name in race.peers}
    return Result(first, times["ours"], peers, times.get("copy"))


def table_row(*cells):
    """A line of a Markdown table."""
    return "| " + " | ".join(map(str, cells)) + " |"


def ms(seconds):
    return (
        ""
        if seconds is None
        else f"{seconds * 1e3:.3g}"
        if seconds < 1
        else f"{seconds * 1e3:,.0f}"
    )
