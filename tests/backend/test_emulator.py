"""The emulator in backends/cupy: kernels run as CUDA would run them, and faults are caught."""

import contextlib
import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

from tests.support.budget import counted, emulator

pytestmark = [pytest.mark.only("cupy-float64"), pytest.mark.usefixtures("xp")]

SOURCE = r"""
typedef double real;
#define KERNEL extern "C" __global__ void __launch_bounds__(256, 2)
struct Line { real slope, offset; };
struct alignas(16) Pair { real at[2]; };
constexpr unsigned ALL = 0xffffffffu;

KERNEL mirror(real* x, int barrier) {
    __shared__ alignas(16) real board[64];
    board[threadIdx.x] = 0;
    __syncthreads();
    board[threadIdx.x] = x[threadIdx.x];
    if (barrier) __syncthreads();
    x[threadIdx.x] = board[blockDim.x - 1 - threadIdx.x];
}
KERNEL last_block_wins(real* x) { x[0] = blockIdx.x; }
KERNEL first_block_writes(real* x) {
    __shared__ real fixed;
    extern __shared__ real sized[];
    if (blockIdx.x == 0) fixed = sized[0] = 1;
    x[2 * blockIdx.x] = fixed;
    x[2 * blockIdx.x + 1] = sized[0];
}
KERNEL move(const float* from, int i, float* to, int j) { to[j] = from[i]; }
KERNEL shared_at(real* x, int i) {
    __shared__ real board[4];
    board[i] = 1;
    x[0] = board[0];
}
KERNEL pair_at(real* x, int i) { x[0] = ((const Pair*)(x + i))->at[1]; }
KERNEL deadlock(real* x) { if (threadIdx.x % 2) __syncwarp(); else __syncthreads(); }
KERNEL shuffles(int* out) {
    const int t = threadIdx.x;
    out[t] = __shfl_sync(ALL, t, 11, 8);
    out[64 + t] = __shfl_up_sync(ALL, t, 2, 8);
    out[128 + t] = __shfl_down_sync(ALL, t, 2, 8);
    out[192 + t] = __shfl_xor_sync(ALL, t, 5, 8);
    out[256 + t] = __ballot_sync(ALL, t % 32 < 3 + t / 32);
    out[320 + t] = __any_sync(ALL, t == 40) + 2 * __all_sync(ALL, t < 40);
    out[384 + t] = __syncthreads_count(t % 4 == 0);
    out[448 + t] = t % 32 < 16 ? __shfl_sync(0xffff, t, 1) : -t;
}
KERNEL sums(const real* x, Line line, real* out) {
    const real y = line.slope * x[blockIdx.x * blockDim.x + threadIdx.x] + line.offset;
    atomicAdd(out, lgamma(y) + erfc(y) + log1p(y) + rsqrt(y) + erfcx(40 * y));
}
"""


@pytest.fixture
def cupy():
    emulator()
    import cupy

    return cupy


@pytest.fixture
def run(cupy):
    module = cupy.RawModule(code=SOURCE)

    def launch(name, blocks, threads, *arguments, **options):
        arguments = tuple(np.int32(a) if isinstance(a, int) else a for a in arguments)
        module.get_function(name)((blocks,), (threads,), arguments, **options)

    return launch


def in_each_order(compute):
    results = []
    for order in emulator().SCHEDULES:
        with emulator().schedule(order):
            results.append(tuple(compute().get()))
    return results


@pytest.mark.parametrize("threads", [32, 64])
def test_a_missing_barrier_makes_the_result_depend_on_the_schedule(cupy, run, threads):
    def mirrored(barrier):
        x = cupy.arange(1.0, threads + 1)
        run("mirror", 1, threads, x, barrier)
        return x

    assert set(in_each_order(lambda: mirrored(1))) == {tuple(range(threads, 0, -1))}
    assert len(set(in_each_order(lambda: mirrored(0)))) > 1


def test_a_race_between_blocks_depends_on_the_schedule(cupy, run):
    x = cupy.zeros(1)
    forward, reverse, shuffled = in_each_order(lambda: run("last_block_wins", 100, 1, x) or x)
    assert forward == (99,) and reverse == (0,) and 0 < shuffled[0] < 99
    with pytest.raises(ValueError, match="shuffled"):
        emulator().schedule("random")


def test_shared_memory_is_poisoned_for_each_block(cupy, run):
    x = cupy.zeros(4)
    run("first_block_writes", 2, 1, x, shared_mem=8)
    np.testing.assert_array_equal(x.get(), [1, 1, np.nan, np.nan])


def test_global_memory_is_poisoned_when_the_pool_reuses_it(cupy, run):
    old = cupy.ones(7, np.float32)
    address = old.data.ptr
    del old
    new = cupy.empty(7, np.float32)
    assert new.data.ptr == address
    out = cupy.zeros(1, np.float32)
    run("move", 1, 1, new, 3, out, 0)
    assert np.isnan(out.get()).all()


def test_an_array_in_a_cycle_of_references_is_freed(cupy):
    gc.collect()
    before = emulator().usage.now
    cycle = [cupy.empty(1000)]
    cycle.append(cycle)
    del cycle
    assert emulator().usage.now == before + 8192
    gc.collect()
    assert emulator().usage.now == before


@pytest.mark.parametrize("size", [5, 1024])
@pytest.mark.parametrize("access", ["read", "write"])
def test_guards_catch_one_element_past_either_end(cupy, run, size, access):
    source, target = cupy.arange(size, dtype=np.float32), cupy.zeros(size, np.float32)
    with emulator().guarded():
        for index in (-1, size, size + 100_000):
            i, j = (index, 0) if access == "read" else (0, index)
            with pytest.raises(emulator().OutOfBounds, match=r"move, thread \(0, 0, 0\)"):
                run("move", 1, 1, source, i, target, j)
        run("move", 1, 1, source[1:], size - 2, target, 0)
    np.testing.assert_array_equal(target.get(), np.eye(size)[0] * (size - 1))


def test_undefined_behaviour_raises(cupy, run):
    x = cupy.arange(5.0)
    with emulator().guarded():
        run("pair_at", 1, 1, x, 2)
    assert x[0] == 3
    for name, threads, arguments, message in [
        ("shared_at", 1, (4,), "shared array"),
        ("pair_at", 1, (1,), "misaligned"),
        ("deadlock", 32, (), "waits"),
        ("last_block_wins", 1025, (), "cannot launch"),
        ("absent", 1, (), "no kernel"),
    ]:
        with pytest.raises(emulator().KernelError, match=message):
            run(name, 1, threads, x, *arguments)
    with pytest.raises(cupy.cuda.compiler.CompileException, match="undeclared"):
        cupy.RawKernel('extern "C" __global__ void f() { undeclared(); }', "f").compile()


def test_shuffles_and_votes(cupy, run):
    t = np.arange(64)
    expected = [
        t // 8 * 8 + 3,
        np.where(t % 8 >= 2, t - 2, t),
        np.where(t % 8 < 6, t + 2, t),
        t ^ 5,
        np.where(t < 32, 0b111, 0b1111),
        np.where(t < 32, 2, 1),
        np.full(64, 16),
        np.where(t % 32 < 16, t // 32 * 32 + 1, -t),
    ]
    out = cupy.empty(512, np.int32)
    results = in_each_order(lambda: run("shuffles", 1, 64, out) or out)
    assert set(results) == {tuple(np.concatenate(expected))}


@pytest.mark.parametrize("guarded", [False, True])
def test_structs_atomics_and_special_functions(cupy, run, guarded):
    x, out = np.linspace(0, 3, 80), cupy.zeros(1)
    line = np.array([(2, 0.5)], "f8,f8")[0]
    with emulator().guarded() if guarded else contextlib.nullcontext():
        run("sums", 2, 40, cupy.asarray(x), line, out)
    y, special = 2 * x + 0.5, scipy.special
    terms = special.gammaln(y) + special.erfc(y) + np.log1p(y) + y**-0.5 + special.erfcx(40 * y)
    np.testing.assert_allclose(out.get(), terms.sum(), rtol=1e-13)


def test_templates_and_options(cupy):
    source = "template <class T> __global__ void fill(T* x) { x[threadIdx.x] = VALUE; }"
    for value in (3, 4):
        module = cupy.RawModule(
            code=source, options=(f"-DVALUE={value}",), name_expressions=["fill<double>"]
        )
        x = cupy.empty(2)
        module.get_function("fill<double>")((1,), (2,), (x,))
        assert x.tolist() == [value, value]


def test_counts(cupy):
    x = cupy.ones((3, 40, 40))
    assert counted(lambda: x + 1)[:5] == (1, 0, 0, [], 38400)
    assert counted(lambda: x + 1 + 1).peak == 2 * 38400
    assert counted(lambda: x.get())[:3] == (0, 1, 38400)
    assert counted(lambda: bool(x[0, 0, 0] > 0))[:3] == (1, 1, 1)
    assert counted(lambda: (x + 1, x.device.synchronize()))[:2] == (1, 1)
    assert counted(lambda: x[x > 0]).syncs == 1
    for one_launch in (x.copy, lambda: cupy.zeros(4), lambda: x[0, 0].sort()):
        assert counted(one_launch)[:2] == (1, 0)
    assert counted(lambda: cupy.linalg.svd(x)).loops == [("gesvd LOOP", 3, 40, 40)]
    assert counted(lambda: cupy.linalg.qr(x[:, :2, :2])).loops == [("geqrf+orgqr LOOP", 3, 2, 2)]
    assert counted(lambda: cupy.linalg.svd(x[:, :32, :32])).loops == []


@pytest.mark.parametrize("batch", [(), (3,)])
def test_linear_algebra_agrees_with_numpy(cupy, batch):
    a = np.random.default_rng(0).normal(size=(*batch, 6, 4))
    gram = a.mT @ a
    for compute in [
        lambda xp, a, gram: a @ gram,
        lambda xp, a, gram: xp.linalg.cholesky(gram),
        lambda xp, a, gram: xp.linalg.inv(a[..., :4, :]),
        lambda xp, a, gram: xp.linalg.solve(a[..., :4, :], a.mT),
        lambda xp, a, gram: xp.linalg.eigvalsh(gram),
        lambda xp, a, gram: abs(xp.linalg.eigh(gram)[1]),
        lambda xp, a, gram: abs(xp.linalg.svd(a)[2]),
        lambda xp, a, gram: abs(xp.linalg.qr(a)[1]),
    ]:
        found = compute(cupy, cupy.asarray(a), cupy.asarray(gram)).get()
        np.testing.assert_allclose(found, compute(np, a, gram), rtol=1e-10, atol=1e-12)


def test_half_precision_and_streams(cupy):
    x = np.array([1 / 3, -6e-8, 65504, np.inf], np.float16)
    with cupy.cuda.Stream() as stream:
        widened = cupy.asarray(x).astype(np.float32)
        narrowed = (widened / 3).astype(np.float16)
        stream.synchronize()
    np.testing.assert_array_equal(widened.get(), x)
    np.testing.assert_array_equal(narrowed.get(), (x.astype(np.float32) / 3).astype(np.float16))


def test_a_script_exits_with_its_own_status(cupy, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import cupy\nx = cupy.ones(3) + 1\nprint(x)\nraise SystemExit(7)")
    folder = Path(emulator().__file__).parents[1]
    command = [sys.executable, "-m", "cupy_on_cpu", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, "[2. 2. 2.]\n", "")
