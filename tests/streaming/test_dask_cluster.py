"""Dask on a real cluster of two processes, where every task and result is serialised."""

import os

import numpy as np
import pytest

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import close, mixed_batch, normal

dask = pytest.importorskip("dask", reason="needs the `dask` extra")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed", reason="needs the `dask` extra")


@pytest.fixture(scope="module")
def client():
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # for its status pages
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, scheduler_kwargs=options, **loopback
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_rows_that_lie_on_different_workers(client):
    x = np.round(normal(400, 4) * 64) + 1e9
    x[:, 3], x[-150:] = x[:, 0] - x[:, 1], x[-1]
    exact, workers = Exact(x), list(client.nthreads())
    assert len(set(client.run(os.getpid).values())) == 2
    held = [
        client.scatter(part, workers=[workers[at % 2]], hash=False)
        for at, part in enumerate(np.split(x, 10))
    ]
    lazy = da.concatenate([da.from_delayed(part, (40, 4), float) for part in held])

    for size in ("128 MiB", "1 kB"):  # read once, and read twice
        with dask.config.set({"array.chunk-size": size}):
            forms = [xc.canonical_form(rows) for rows in (lazy, lazy + 0, lazy.persist())]
        for form in dask.compute(*forms):
            close(form, exact.form, 1e-12)
    close(xc.squared_distances(lazy)[:80].compute(), exact.squared_distances[:80], 1e-12)
    whitener = xc.fit(lazy).persist()
    assert whitener.rank.compute() == 3
    close(whitener.whiten(lazy).compute(), exact.whitened, 1e-12)
    close(whitener.compute().centered_leverage(x), exact.leverage, 1e-12)
    close(client.compute(whitener).result().mean, x.mean(0), 1e-15)


class MostHeld(distributed.SchedulerPlugin):
    """Watches the bytes that the workers hold between them."""

    most = 0

    def start(self, scheduler):
        self.workers = scheduler.workers

    def transition(self, *arguments, **options):
        self.most = max(self.most, sum(worker.nbytes for worker in self.workers.values()))


def test_the_workers_never_hold_the_array(client):
    load = dask.delayed(lambda at: np.random.default_rng(at).random((5000, 4)))
    x = da.concatenate([da.from_delayed(load(at), (5000, 4), float) for at in range(80)])
    scheduler, watch = client.cluster.scheduler, MostHeld()
    watch.start(scheduler)
    scheduler.add_plugin(watch)
    with dask.config.set({"array.chunk-size": "1 MB"}):
        leverage = xc.centered_leverage(x)
    close(leverage.sum().compute(), 4, 1e-12)
    assert x.nbytes / 80 <= watch.most < x.nbytes / 2


def test_data_sets_and_a_classifier(client):
    x = mixed_batch()
    lazy = da.from_array(x, (2, -1, -1))
    close(xc.canonical_form(lazy).compute(), [Exact(one).form for one in x], 1e-12)
    close(xc.fit(lazy).compute().whiten(x), [Exact(one).whitened for one in x], 1e-12)
    axes = xc.ManifoldClassifier(np.eye(3)[:, :, None])
    assert np.array_equal(axes.predict(lazy[:2]).compute(), np.abs(x[:2]).argmax(-1))


def test_an_error_on_a_worker_reaches_the_caller(client):
    x = normal(40, 2)
    x[33, 1] = np.inf
    result = xc.whiten(da.from_array(x, (10, 2)))
    with pytest.raises(ValueError, match="`x` holds inf at row 33, column 1"):
        result.compute()
