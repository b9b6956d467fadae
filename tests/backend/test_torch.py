"""Autograd in PyTorch. The gradient of every public result is tested from derivative_table.py."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.support.geometry import close, mixed_batch, normal

pytestmark = pytest.mark.only("torch-float64")

GROUPS = np.arange(12) % 3
COLUMNS = {
    "plain": np.eye(3),
    "dead": np.diag([1.0, 0, 1]),
    "repeated": np.array([[1.0, 2, 0], [0, 0, 0], [0, 0, 1]]),
}
"""Data are multiplied by one of these, so that they keep their rank as they move."""

RESULTS = {
    "canonical_form": lambda x, new: xc.canonical_form(x),
    "whiten": lambda x, new: xc.whiten(x),
    "new rows": lambda x, new: xc.fit(x).whiten(new),
    "ridge": lambda x, new: xc.fit(x, ridge="auto").whiten(new),
    "distances": lambda x, new: xc.pairwise_mahalanobis(x),
    "correlations": lambda x, new: xc.canonical_correlations(x, new[:, :2]).correlations,
    "p-value": lambda x, new: xc.manova(x, GROUPS).log_pvalue,
    "posterior": lambda x, new: xc.PopulationClassifier.from_samples(x, GROUPS).predict_proba(new),
}


def leaf(xp, value):
    return xp.array(value).requires_grad_()


def weighted_sum(result, send):
    return (result * send(normal(1, *result.shape, seed=7)[0, ...])).sum()


def gradient(xp, loss, x):
    x = leaf(xp, x)
    return xp.host(torch.autograd.grad(loss(x), x)[0])


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("name", RESULTS)
def test_first_and_second_derivatives_pass_gradcheck(xp, name, kind):
    def result(z, new):
        return RESULTS[name](z @ xp.array(COLUMNS[kind]) + 1, new)

    arguments = leaf(xp, normal(12, 3)), leaf(xp, normal(12, 3, seed=1))
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(result, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(result, arguments, fast_mode=True)


def test_gradients_are_those_of_jax(xp):
    """In every direction, even those that would change the rank, where differences say nothing."""
    jax = pytest.importorskip("jax")
    x, new = mixed_batch(), normal(12, 3, seed=1)

    def loss(x, send):
        names = "canonical_form", "whiten", "new rows", "distances"
        return sum(weighted_sum(RESULTS[name](x, send(new)), send) for name in names)

    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(jax.grad(lambda x: loss(x, np.asarray)))(x))
    found = gradient(xp, lambda x: loss(x, xp.array), x)
    size = 1 + np.abs(expected).max(axis=(1, 2), keepdims=True)
    close(found / size, expected / size, 1e-8)


@pytest.mark.only("torch-float32")
@pytest.mark.parametrize("name", RESULTS)
def test_mixed_precision_changes_no_bit_of_a_gradient(xp, name):
    def two_orders():
        x, new = leaf(xp, normal(12, 3)), xp.array(normal(12, 3, seed=1))
        loss = weighted_sum(RESULTS[name](x, new), xp.array)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return xp.host((first.detach(), *torch.autograd.grad((first * first).sum(), x)))

    expected, device = two_orders(), xp.array(np.zeros(1)).device.type
    with torch.autocast(device):
        assert_array_equal(two_orders(), expected)


@pytest.mark.only("torch-float32")
def test_every_product_of_a_backward_pass_is_in_full_precision(xp):
    """Most processors ignore the setting, so this looks at it as each product runs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation.__name__.partition(".")[0] in ("mm", "bmm", "mv", "addmm", "baddbmm"):
                seen.append(torch.get_float32_matmul_precision())
            return operation(*arguments, **options or {})

    x, new = leaf(xp, normal(12, 3) @ COLUMNS["dead"]), leaf(xp, normal(12, 3, seed=1))
    torch.set_float32_matmul_precision("medium")
    try:
        loss = sum(weighted_sum(result(x, new), xp.array) for result in RESULTS.values())
        model = xc.fit(x)  # and a call whose only gradient is inside a record
        loss = loss + model.whiten(new.detach()).sum()
        with Watch():
            loss.backward()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {"highest"}


@pytest.mark.only("torch-float32")
def test_an_encoder_under_autocast_gets_its_gradient(xp):
    x, weight = xp.array(normal(40, 5)), leaf(xp, normal(5, 3, seed=1))
    with torch.autocast(x.device.type, torch.bfloat16):
        codes = x @ weight
        codes.retain_grad()
        z = xc.whiten(codes)
    assert (codes.dtype, z.dtype) == (torch.bfloat16, torch.float32)
    weighted_sum(z, xp.array).backward()
    rounded = xp.host(codes.detach().float())
    expected = gradient(xp, lambda codes: weighted_sum(xc.whiten(codes), xp.array), rounded)
    np.testing.assert_allclose(xp.host(codes.grad.float()), expected, rtol=2**-7, atol=1e-6)
    assert weight.grad.abs().min() > 0


@pytest.mark.parametrize("name", RESULTS)
def test_values_do_not_depend_on_whether_autograd_records(xp, name):
    x, new = leaf(xp, normal(12, 3) @ COLUMNS["repeated"]), xp.array(normal(12, 3, seed=1))
    recorded = RESULTS[name](x, new)
    assert recorded.requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            plain = RESULTS[name](x, new)
        assert not plain.requires_grad
        close(xp.host(plain), xp.host(recorded.detach()), xp.floor)


@pytest.mark.parametrize("function", [xc.whiten, xc.canonical_form])
def test_a_result_may_be_changed_in_place(xp, function):
    expected = gradient(xp, lambda x: function(x).relu().sum(), normal(12, 3))
    assert_array_equal(gradient(xp, lambda x: function(x).relu_().sum(), normal(12, 3)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(xp, reentrant):
    from torch.utils.checkpoint import checkpoint

    def loss(x):
        return weighted_sum(xc.whiten(x * x), xp.array)

    x = leaf(xp, normal(12, 3))
    checkpoint(loss, x, use_reentrant=reentrant).backward()
    assert_array_equal(xp.host(x.grad), gradient(xp, loss, normal(12, 3)))


def test_a_data_set_of_nan_spoils_no_other_gradient(xp):
    def gradients(x):
        x, ridge = leaf(xp, x), leaf(xp, 0.1)
        z = xc.whiten(x, ridge=ridge, nan_policy="propagate")
        return xp.host(torch.autograd.grad(weighted_sum(z[0], xp.array), (x, ridge)))

    x = normal(2, 12, 3)
    expected = gradients(x)
    x[1, 0, 0] = np.nan
    for found, wanted in zip(gradients(x), expected, strict=True):
        close(found, wanted, xp.floor)


def test_a_ridge_of_zero_has_its_derivative(xp):
    x = normal(12, 3)
    found = gradient(xp, lambda ridge: (xc.whiten(xp.array(x), ridge=ridge) ** 2).sum(), 0.0)
    # The sum of squares is (n - 1) tr(R inv(R + ridge I)), for the correlation matrix R.
    assert found == pytest.approx(-11 * np.trace(np.linalg.inv(np.corrcoef(x.T))))


def test_a_field_with_no_derivative_leaves_the_others_theirs(xp):
    def loss(x):
        found = xc.manova(x, GROUPS, n_resamples=9, rng=0)
        return found.statistic + found.permutation_pvalue.detach()

    expected = gradient(xp, lambda x: xc.manova(x, GROUPS).statistic, normal(12, 3))
    close(gradient(xp, loss, normal(12, 3)), expected, xp.floor)


def test_transformations_that_cannot_work_say_so(xp):
    x = xp.array(normal(2, 12, 3))
    for function in (xc.whiten, lambda x: xc.fit(x).mean):
        for transformed in (torch.vmap(function), torch.func.jacrev(function)):
            with pytest.raises(TypeError, match=r"torch\.vmap.*batch axes"):
                transformed(x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
def test_forward_mode_is_refused(xp):
    from torch.autograd import forward_ad

    x = xp.array(normal(12, 3))
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        xc.whiten(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own look at a tensor
def test_compiled_code_calls_xcanon_between_its_graphs(xp):
    def loss(x):
        codes = torch.tanh(x)
        return (xc.whiten(codes) ** 3).sum() + (xc.fit(codes).whiten(x) ** 3).sum()

    operations = []

    def compiler(graph, _):
        operations.extend(node.target for node in graph.graph.nodes if "call" in node.op)
        return graph

    x = normal(12, 3)
    found = gradient(xp, torch.compile(loss, backend=compiler), x)
    assert_array_equal(found, gradient(xp, loss, x))
    assert torch.tanh in operations and len(operations) <= 6  # those of `loss` alone

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"A fit looks at values.*batch axes"):
        torch.compile(loss, backend="eager", fullgraph=True)(xp.array(x))


@pytest.mark.only("torch-float32")
def test_the_training_job(xp, capsys):
    from tests.test_example_scripts import run

    shown = {
        label: [float(value) for value in values]
        for label, values in run("torch/train.py", capsys).items()
        if values != ["before", "after"]
    }
    before, after = shown["held-out mean canonical correlation"]
    assert before < 0.5 and after > 0.8
    before, after = shown["share of variance within classes"]
    assert after < before / 4
    assert shown["rank of the codes"] == [9, 9]
    before, after = shown["held-out accuracy of the nearest mean"]
    assert before < 0.9 and after > 0.95


@pytest.mark.only("torch-float32")
@pytest.mark.parametrize("dead", [0, 5])
def test_large_matrices_in_panels_give_the_gradient_of_the_formula(xp, dead):
    n, p = 400, 259
    x = xp.stored(np.maximum(normal(2, n, p) + normal(2, n, 1, seed=1), 0) * (np.arange(p) >= dead))

    def by_hand(x):
        y = x - x.mean(dim=1, keepdim=True)
        lower = torch.linalg.cholesky(y.mT @ y / (n - 1) + 1e-5 * torch.eye(p, device=x.device))
        return torch.linalg.solve_triangular(lower, y.mT, upper=False).mT

    found, expected = [], []
    for results, whiten, dtype in [
        (found, lambda x: xc.whiten(x, reg_covar=1e-5), torch.float32),
        (expected, by_hand, torch.float64),
    ]:
        rows = leaf(xp, x).to(dtype)
        z = whiten(rows)
        (change,) = torch.autograd.grad(weighted_sum(z, xp.array), rows)
        results += z.detach().float(), change.float()
    for ours, theirs in zip(xp.host(found), xp.host(expected), strict=True):
        close(ours / np.abs(theirs).max(), theirs / np.abs(theirs).max(), xp.floor)
