"""`xcanon.nn.Whitening`, against the formulas in NumPy."""

import copy

import numpy as np
import pytest
import torch

from tests.support.compare import assert_close
from tests.support.geometry import normal
from xcanon.nn import Whitening

pytestmark = pytest.mark.only("torch-float32")

P = 5


def features(n, seed=0):
    """Correlated, off centre, and with a dead column."""
    return (normal(n, P, seed=seed) @ (np.eye(P) + 0.5) + 3) * [1, 0, 2, 1, 1]


def zca(rows, mean, covariance):
    sd = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / sd / sd[:, None])
    return (rows - mean) / sd @ (vectors / np.sqrt(values)) @ vectors.T


def trained(xp, layer=None, steps=5):
    layer = (Whitening(P) if layer is None else layer).to(xp.array(np.zeros(1)).device)
    for seed in range(steps):
        layer(xp.array(features(200, seed)).to(layer.running_mean.dtype))
    return layer.eval()


def assert_white(z, atol):
    covariance = torch.cov(z.float().T).numpy(force=True)
    assert_close(covariance, np.diag([1.0, 0, 1, 1, 1]), atol=atol)


@pytest.mark.only("torch")
@pytest.mark.parametrize("decay", [0.0, 0.7, 1.0])
def test_training_uses_the_batch_and_evaluation_all_rows_under_their_decay(xp, decay):
    sizes, new, eps = [2, 12, 40, 6], xp.array(features(4, seed=9)), 0.01
    layer, batches = Whitening(P, decay, eps).to(new), [xp.stored(features(n, n)) for n in sizes]
    for rows in batches:
        z = xp.host(layer(xp.array(rows.reshape(2, -1, P))))
        expected = zca(rows, rows.mean(axis=0), np.cov(rows.T) + eps * np.eye(P))
        assert_close(z, expected.reshape(2, -1, P), atol=xp.floor)
    rows, weights = np.concatenate(batches), np.repeat(decay ** np.arange(4)[::-1], sizes)
    covariance = np.cov(rows.T, aweights=weights) + eps * np.eye(P)
    expected = zca(xp.host(new), np.average(rows, axis=0, weights=weights), covariance)
    assert_close(xp.host(layer.eval()(new)), expected, atol=xp.floor)
    assert_close(xp.host(layer(new[0])), expected[0], atol=xp.floor)


def test_a_layer_that_is_far_wider_than_its_batch(xp):
    rows, eps = xp.stored(np.maximum(normal(8, 150), 0)), 0.01
    layer = Whitening(150, eps=eps).to(xp.array(rows))
    expected = zca(rows, rows.mean(axis=0), np.cov(rows.T) + eps * np.eye(150))
    for training in (True, False):
        assert_close(xp.host(layer.train(training)(xp.array(rows))), expected, atol=xp.floor)


def test_an_untrained_layer_returns_its_input(xp):
    rows = xp.array(features(3))
    assert_close(xp.host(Whitening(P).to(rows).eval()(rows)), xp.host(rows), atol=1e-6)


@pytest.mark.only("torch-float64")
def test_gradients_reach_the_input_and_not_the_buffers(xp):
    rows = xp.array(features(9)).requires_grad_()
    layer = Whitening(P, eps=0.1).to(rows)
    assert torch.autograd.gradcheck(layer, rows, fast_mode=True)
    with torch.inference_mode():
        layer.eval()(rows)
    assert torch.autograd.gradcheck(layer, rows, fast_mode=True)
    assert not any(buffer.requires_grad for buffer in layer.buffers())


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_whitens(xp, use_buffers):
    rows = xp.array(features(2000, seed=9))
    model = torch.nn.Sequential(torch.nn.Linear(P, P), Whitening(P)).to(rows)
    torch.nn.init.eye_(model[0].weight)
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers).eval()
    averaged(rows)
    for batch in rows.split(400):
        model(batch)
        averaged.update_parameters(model)
    assert_white(averaged(rows), atol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(xp, dtype):
    rows = xp.array(features(100_000, seed=9)).to(dtype)  # more than float16 can count
    for layer in (trained(xp).to(dtype), trained(xp, Whitening(P).to(dtype))):
        assert {buffer.dtype for buffer in layer.buffers()} == {dtype}
        for training in (False, True, True, False):
            z = layer.train(training)(rows)
            assert z.dtype == dtype
            assert_white(z, atol=0.15)


def test_safetensors_and_copies_keep_the_state(xp, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    layer, twin, rows = trained(xp), trained(xp, steps=1), xp.array(features(4, seed=9))
    expected, _ = layer(rows), twin(rows)
    files.save_model(layer, tmp_path / "layer")
    files.load_model(twin, tmp_path / "layer")
    assert twin(rows).equal(expected) and copy.deepcopy(layer)(rows).equal(expected)


def test_evaluation_is_exported_compiled_and_mapped(xp):
    layer, rows = trained(xp), xp.array(features(4, seed=9))
    for transformed in (
        torch.export.export(layer, (rows,)).module(),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        torch.vmap(layer),
    ):
        assert_close(xp.host(transformed(rows)), xp.host(layer(rows)), atol=xp.floor)


def test_training_is_compiled_between_graphs(xp):
    expected = trained(xp)
    layer = trained(xp, torch.compile(Whitening(P), backend="aot_eager"))
    assert layer.running_root.equal(expected.running_root)


def test_bad_arguments_are_named_and_change_nothing(xp):
    for name, value in [("features", 0), ("decay", 1.5), ("eps", 0.0), ("eps", np.nan)]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            Whitening(**{"features": P, name: value})
    layer, rows = trained(xp).train(), xp.array(features(4))
    before = copy.deepcopy(layer.state_dict())
    for bad, words in [(rows.T, "last axis"), (rows[0], "1 row"), (rows / 0, "not finite")]:
        with pytest.raises(ValueError, match=words):
            layer(bad)
    with pytest.raises(TypeError, match="floating"):
        layer(rows.long())
    assert all(layer.state_dict()[name].equal(old) for name, old in before.items())
