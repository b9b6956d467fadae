"""`jit` on CuPy: a replay gives what the function itself gives, in fewer launches."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.budget import counted, emulator
from tests.support.geometry import normal
from xcanon._backend import HOST, backend_of

pytestmark = pytest.mark.only("cupy")


def replayed(xp, function, *arrays, **options):
    """The result for these arrays, from a record that was made on others."""
    be = backend_of(xp.array(0.0))
    for _ in range(2):  # the first call is recorded, and the second writes the replay
        be.jit(function, *(xp.array(np.ones_like(array)) for array in arrays), **options)
    return xp.host(be.jit(function, *map(xp.array, arrays), **options))


def cost(xp, function, *arrays):
    arrays = [xp.array(array) for array in arrays]
    return counted(lambda: backend_of(arrays[0]).jit(function, *arrays))


def test_every_formula_matches_numpy(xp):
    from xcanon._backend.cupy.recording import every_formula

    values = np.array([-2.5, -0.0, 0.0, 0.3, 1.0, 2.0, 7.0, np.inf, -np.inf, np.nan])
    x, y = (part.astype(xp.dtype) for part in np.meshgrid(values, values))
    with HOST.context():
        expected = every_formula(HOST, x, y)
    for found, right in zip(replayed(xp, every_formula, x, y), expected, strict=True):
        assert found.dtype == right.dtype
        assert_allclose(found[:7, :7], right[:7, :7], rtol=4 * xp.eps)
        if right.dtype.kind == "f":  # an integer made from NaN or infinity is undefined
            assert_allclose(found, right, rtol=4 * xp.eps)


def test_nvrtc_compiles_every_formula(xp, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    from tests.support.nvrtc import compile_source
    from xcanon._backend.cupy import fusion
    from xcanon._backend.cupy.recording import every_formula

    texts, compiled = [], fusion.compiled
    monkeypatch.setattr(fusion, "compiled", lambda *text: texts.append(text) or compiled(*text))
    replayed(xp, lambda *given: every_formula(*given), np.ones(3), np.ones(3))
    assert texts
    for inputs, outputs, operation in texts:
        declared = [each.split() for each in f"{inputs}, {outputs}".split(", ")]
        names = ", ".join(f"{fusion.C_TYPES[np.dtype(t).char]}& {name}" for t, name in declared)
        assert compile_source(f"__global__ void fused({names}) {{ {operation} }}", "sm_90") > 0


def mixed(be, x, count):
    xp = be.xp
    share = xp.where(count > 1, 1 / (count - 1), 0.0)
    y = x - xp.sum(x, axis=1, keepdims=True) * share
    gram = y.mT @ y * share + be.eye(x.shape[2], x.dtype)
    scale = xp.sqrt(be.diagonal(gram))
    unit = gram / (scale[:, :, None] * xp.flip(scale + 1, axis=1)[:, None, :])
    _ = xp.max(unit)  # which nothing needs
    return unit[:, 1:, :], xp.reshape(share * 2, (-1,)), count[:, 0, 0] > 2, be.arange(3), None


def test_views_broadcasts_and_other_steps_keep_every_bit(xp):
    x, count = normal(4, 9, 3), np.arange(4.0)[:, None, None]
    expected = xp(lambda x, count: mixed(backend_of(x), x, count), x, count)
    for found, right in zip(replayed(xp, mixed, x, count), expected, strict=True):
        assert_array_equal(found, right, strict=True)
    assert cost(xp, mixed, x, count)[:2] == (7, 0)


def test_a_record_keeps_no_array_alive(xp):
    usage = emulator().usage
    before = usage.now
    replayed(xp, mixed, normal(500, 9, 3), np.ones((500, 1, 1)))
    assert usage.now - before <= 2048  # its constants


def test_no_operation_is_contracted_with_another(xp):
    def rounding(be, a, b):
        return a * b - be.optimization_barrier(b * a)

    assert not replayed(xp, rounding, normal(50), normal(50, seed=1)).any()


def test_a_long_chain_of_many_arrays_is_split(xp):
    def chain(be, x):
        total = x[0, ...]
        for at in range(1, 200):
            total = total * 0.5 + x[at, ...]
        return total

    x = xp.stored(normal(200, 2))
    assert_allclose(replayed(xp, chain, x), 0.5 ** np.arange(200)[::-1] @ x, atol=xp.floor)


def test_a_kernel_writes_over_an_operand_only_if_nothing_else_needs_it(xp):
    def residuals(be, x, *, keep):
        fitted = x @ be.eye(4, x.dtype)
        flat = be.xp.reshape(fitted, (-1,)) if keep else None
        return 3 * x - fitted, flat

    x = xp.stored(normal(4096, 4))
    for found, right in zip(replayed(xp, residuals, x, keep=True), (2 * x, x.ravel()), strict=True):
        assert_allclose(found, right, rtol=4 * xp.eps)
    sent = xp.array(x)
    assert counted(lambda: backend_of(sent).jit(residuals, sent, keep=False)).peak == sent.nbytes


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[:, ::-1][:, ::-1]])
def test_arguments_that_shared_memory_once_need_not_again(xp, view):
    def product(be, a, b):
        return be.product(a[:, 1:], b.mT), be.xp.sum(b[:, ::-2], axis=1)

    a, b = xp.stored(normal(2, 4, 3)), xp.stored(normal(2, 4, 3, seed=1))
    sent = xp.array(a)
    for _ in range(3):
        backend_of(sent).jit(product, sent, view(sent))
    found = xp.host(backend_of(sent).jit(product, xp.array(a), view(xp.array(b))))
    assert_allclose(found[0], a[:, 1:] @ b.mT, atol=xp.floor)
    assert_allclose(found[1], b[:, ::-2].sum(axis=1), atol=xp.floor)


def test_a_result_may_be_written_to(xp):
    def constants(be, x):
        return be.eye(2, x.dtype), be.full((2,), 3.0, x.dtype)

    x = xp.array(np.ones(2))
    for _ in range(3):
        identity, threes = backend_of(x).jit(constants, x)
        assert_array_equal(xp.host(identity), np.eye(2))
        assert_array_equal(xp.host(threes), [3, 3])
        identity[...], threes[...] = 7, 7


def guarded(be, x):
    x = be.if_any(x < 0, x, lambda be, x: be.xp.abs(x), x)
    return be.recompute_where(x > 9, x + 1, lambda be, x: x * 10, (x,))


def test_flags_take_their_branch_when_set(xp):
    assert_array_equal(replayed(xp, guarded, np.array([1.0, 2, 3])), [2, 3, 4])
    assert_array_equal(replayed(xp, guarded, np.array([1.0, -2, 30])), [2, 3, 300])


def test_a_flag_in_the_first_call_only_delays_the_replay(xp):
    def halved(be, x):
        return (guarded(be, x) - 1) / 2

    clean = xp.array(np.array([1.0, 2, 3]))
    be = backend_of(clean)
    be.jit(halved, -clean)
    before = counted(lambda: be.jit(halved, clean))
    for _ in range(40):
        assert_array_equal(xp.host(be.jit(halved, clean)), [0.5, 1, 1.5])
    assert counted(lambda: be.jit(halved, clean))[0] < before[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda be, x: x * float(be.xp.max(x)),
        lambda be, x: x * be.call_on_host(np.max, x),
        lambda be, x: x * be.xp.max(x[x > 2] if x[0] < x[1] else x),
        lambda be, x: be.loop_while(lambda k: k < x * be.xp.max(x), lambda k: k + x, 0 * x),
    ],
)
def test_a_value_that_the_host_saw_is_never_replayed(xp, function):
    assert_array_equal(replayed(xp, function, np.array([1.0, 2, 3])), [3, 6, 9])


def test_numbers_options_and_classes_are_part_of_the_key(xp):
    class Adds(NamedTuple):
        term: float

    class Subtracts(NamedTuple):
        term: float

    def function(be, x, given, host, *, factor):
        return (x + (given.term if isinstance(given, Adds) else -given.term)) * factor + float(host)

    x = xp.array(np.ones(1))
    cases = [(Adds(1.0), 0, 1, 2), (Subtracts(1.0), 0, 1, 0), (Adds(2.0), 0, 1, 3)]
    for given, host, factor, expected in [*cases, (Adds(1.0), 5, 1, 7), (Adds(1.0), 0, 3, 6)] * 2:
        found = backend_of(x).jit(function, x, given, np.asarray(host), factor=factor)
        assert_array_equal(xp.host(found), [expected])
