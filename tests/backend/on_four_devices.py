"""Checks that need four host devices, and so a process of their own. See test_jax_meshes.py."""

import os
import re
import sys
from functools import partial

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np

import xcanon as xc
from tests.support.geometry import normal

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)

MESH, ROWS = jax.make_mesh((4,), ("rows",)), jax.P("rows")
X = normal(96, 3)
X[24:48, 1] = 1  # on the second device a column is dead,
X[48:72, 2] = X[48:72, 0]  # and on the third one is repeated


def by_rows(array):
    return jax.device_put(array, jax.NamedSharding(MESH, ROWS))


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


def total(result):
    return sum((leaf**3).sum() for leaf in jax.tree.leaves(result) if leaf.dtype.kind == "f")


def check_value_and_gradient(function, on_numpy, along):
    """Against NumPy's value, and its slope along a direction in which no rank changes."""
    value, gradient = jax.jit(jax.value_and_grad(lambda x: total(function(x))))(by_rows(X))
    assert gradient.sharding.spec[0] == "rows"
    close(value, total(on_numpy(X)))
    slope = (total(on_numpy(X + 1e-6 * along)) - total(on_numpy(X - 1e-6 * along))) / 2e-6
    close((np.asarray(gradient) * along).sum(), slope)


def several_results(x):
    return xc.canonical_form(x), xc.fit(x).whiten(x * x), xc.outliers(x).log_pvalue


def groups(x):
    return np.arange(len(x)) % 3


def samples(x):
    return xc.PopulationClassifier.from_samples(x, groups(x))


def manifolds(x):
    return xc.ManifoldClassifier(x[:, :, None], offsets=x, covariance=np.eye(x.shape[1]))


CALLS = [
    xc.projection,
    xc.pairwise_mahalanobis,
    xc.stepwise,
    xc.contributions,
    xc.henze_zirkler,
    lambda x: xc.whiten(x, ridge="auto", weights=1 + x[:, 0] ** 2),
    lambda x: xc.canonical_correlations(x, x[:, :2] ** 2),
    lambda x: xc.discriminant(x, groups(x)).transform(x),
    lambda x: xc.manova(x, groups(x), test="roy", n_resamples=9, rng=0).statistic,
    lambda x: xc.affine_map(x, x * x),
    lambda x: xc.match(x, (x * x)[None].repeat(2, 0).reshape(2, *x.shape)),
    lambda x: (samples(x).predict_proba(x), samples(x).predict(x)),
    lambda x: manifolds(x).decide(x),
]


def lower_every_gradient(transform):
    """Types are checked while tracing and lowering, so nothing need be compiled."""
    wide = by_rows(normal(96, 9))  # wide enough for LAPACK
    losses = [transform(lambda x, call=call: total(call(x))[None]) for call in CALLS]
    jax.jit(jax.grad(lambda x: sum(loss(x).sum() for loss in losses))).lower(wide)


def shard_map():
    each = partial(jax.shard_map, mesh=MESH, in_specs=ROWS, out_specs=ROWS)
    along = np.concatenate([normal(24, 24, seed=1) @ part for part in np.split(X, 4)]) / 5
    along[24:48, 1] = 0
    check_value_and_gradient(
        each(several_results), lambda x: several_results(x.reshape(4, 24, 3)), along
    )
    lower_every_gradient(each)

    # Batches that a CPU takes in blocks, with tiny products in elementwise steps.
    jax.jit(each(xc.whiten)).lower(by_rows(np.zeros((40_000, 32, 4), np.float32)))

    # A model of data that all devices share varies along no axis, and serves each one's rows.
    def shared_fit(shared, own):
        fitted = xc.fit(shared)
        return fitted.covariance, fitted.whiten(own)

    specs = (jax.P(), ROWS)
    both = jax.shard_map(shared_fit, mesh=MESH, in_specs=specs, out_specs=specs)
    jax.jit(jax.grad(lambda *data: total(both(*data)), (0, 1))).lower(X, by_rows(X))


def sharded_rows():
    check_value_and_gradient(several_results, several_results, normal(96, 3, seed=1))
    with jax.set_mesh(MESH):
        lower_every_gradient(lambda function: function)

    # Without jit. A model is copied to every device, and results by row stay where the rows are.
    fitted = xc.fit(by_rows(X))
    z = fitted.whiten(by_rows(X))
    assert fitted.mean.is_fully_replicated
    assert z.sharding.is_equivalent_to(by_rows(X).sharding, 2)
    close(z, xc.whiten(X))
    with jax.set_mesh(MESH):
        gradient = jax.grad(lambda x: fitted.centered_leverage(x).sum())(by_rows(X))
    close(gradient, 2 * (X - X.mean(0)) @ np.linalg.inv(np.cov(X.T)) / 95)


def long_rows():
    """Devices exchange sums, triangles and a small sample of rows, even for singular data."""
    square = jax.make_mesh((2, 2), ("sets", "rows"))
    x, along = normal(2, 2, 4400, 3) * [[[1, 1, 1]], [[1, 0, 1]]]

    def loss(x):
        return total(xc.whiten(x))

    for sets, spec in [(1, ROWS), (slice(None), jax.P("sets", "rows"))]:
        data = jax.device_put(x[sets], jax.NamedSharding(square, spec))
        program = jax.jit(jax.value_and_grad(loss)).lower(data).compile()
        value, gradient = program(data)
        close(value, loss(x[sets]))
        slope = (loss((x + 1e-5 * along)[sets]) - loss((x - 1e-5 * along)[sets])) / 2e-5
        close((np.asarray(gradient) * along[sets]).sum(), slope)
        text = program.as_text()
        if len(spec) > 1:  # the fallback takes a flagged data set to the devices of the others
            text = text[text.index("\nENTRY") :]
        moved = re.findall(r"\[([\d,]+)\]\S* (?:all|collective)-[\w-]+\(", text)
        assert 0 < max(np.prod(np.array(shape.split(","), int)) for shape in moved) < 1000, moved


if __name__ == "__main__":
    globals()[sys.argv[1]]()
