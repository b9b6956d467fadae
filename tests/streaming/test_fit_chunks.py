"""`fit_chunks`: the fit of the concatenation, in one pass and bounded memory."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import xcanon as xc
from tests.support.exact import Exact, condition
from tests.support.geometry import affine_image, close, normal
from tests.support.obenchain import with_peak_bytes
from xcanon._backend import HOST
from xcanon._streaming import fit_chunks as module
from xcanon._streaming.fit_summary import Rows
from xcanon._streaming.gram_root import gram_root
from xcanon._streaming.summary import merged

DTYPES = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@pytest.fixture
def short(monkeypatch):
    """Summarise every 4p rows, so that small data go through several levels of merges."""
    monkeypatch.setattr(module, "_LEAST_NUMBERS", 1)
    monkeypatch.setattr(module, "MERGES_PER_LEVEL", 3)


def pieces(x, seed=0, count=12):
    """An iterator over chunks of uneven sizes, of which some are empty or one row."""
    cuts = np.random.default_rng(seed).integers(0, len(x), count)
    return iter(np.split(x, np.sort([0, *cuts, cuts[0], len(x) - 1])))


def promise(x):
    """The error allowed for data of full rank."""
    floor = 1e-12 if x.dtype == np.float64 else 5e-5
    return max(floor, 20 * np.finfo(x.dtype).eps * condition(x.astype(float)))


def conditioned(kappa):
    rotation = np.linalg.qr(normal(4, 4, seed=1)).Q
    return normal(240, 4) * np.geomspace(1, 1 / kappa, 4) @ rotation


FULL_RANK = {
    "plain": lambda double: normal(240, 4),
    "correlated": lambda double: conditioned(1e9 if double else 1e3),
    "offset": lambda double: normal(240, 4) + (1e12 if double else 1e4),
    "units": lambda double: normal(240, 3) * np.array([1e-30, 1, 1e30]) ** (9 if double else 1),
    "drifting": lambda double: np.cumsum(normal(240, 4) + 1, axis=0),
    "far first row": lambda double: np.r_[[[1e9, 1, 1]], normal(239, 3)],
    "steps under the rounding of a chunk": lambda double: np.c_[
        normal(240), 1 + np.arange(240) * np.finfo("f8" if double else "f4").eps
    ],
}


@DTYPES
@pytest.mark.parametrize("case", FULL_RANK)
def test_the_accuracy_promise_holds(short, case, dtype):
    x = FULL_RANK[case](dtype == np.float64).astype(dtype)
    exact, found = Exact(x), xc.fit_chunks(pieces(x))
    assert (found.rank, found.count, found.mean.dtype) == (x.shape[1], 240, dtype)
    close(found.centered_leverage(x), exact.leverage, promise(x))
    close(found.whiten(x), exact.whitened, promise(x))
    close(found.canonical_form(x), exact.form, 10 * promise(x))
    np.testing.assert_allclose(found.mean, x.mean(0, np.longdouble), rtol=1e-5)


@pytest.mark.parametrize(("seed", "weak"), [(0, 1e-7), (8, 5e-8)])
def test_a_weak_direction_beside_a_missing_one_is_well_within_the_promise(short, seed, weak):
    """Products cannot tell these two apart, so the summary comes from the careful route."""
    x = normal(240, 2, seed=seed) * [1, weak] @ np.linalg.qr(normal(2, 2, seed=seed + 8)).Q
    repeated = x[:, [0, 1, 0]]
    close(xc.fit_chunks([repeated]).centered_leverage(repeated), Exact(x).leverage, promise(x) / 4)


def test_values_whose_sum_overflows(short):
    x = np.random.default_rng(0).uniform(1, 2, (240, 2))
    close(xc.fit_chunks([x * 1e307]).centered_leverage(x * 1e307), Exact(x).leverage, promise(x))


def dependent(name, n):
    x, z = normal(n, 3), normal(n, 3) + 1e3
    return {
        "rounded constant": np.c_[x, np.full(n, 0.1)],
        "rounded sum": np.c_[z, 0.3 * z[:, 0] + 1.7 * z[:, 1]],
        "hidden": (wide := normal(n, 4) + 30) - wide.mean(1, keepdims=True),
        "sorted one-hot": np.eye(4)[np.arange(n) * 4 // n],
    }[name]


@DTYPES
@pytest.mark.parametrize("name", ["rounded constant", "rounded sum", "hidden", "sorted one-hot"])
@pytest.mark.parametrize(("n", "least"), [(400, 1), (300_000, 2**16)])
def test_dependent_columns_add_no_dimension(monkeypatch, name, dtype, n, least):
    monkeypatch.setattr(module, "_LEAST_NUMBERS", least)
    x = dependent(name, n).astype(dtype)
    found = xc.fit_chunks(pieces(x), rtol=0 if name != "hidden" else None)
    assert found.rank == 3
    some = x[:: n // 100]
    q = np.linalg.qr(x[:, :3] - x[:, :3].mean(0, float)).Q[:: n // 100]
    close(found.centered_leverage(some), np.sum(q**2, 1), 1e-10 if dtype == np.float64 else 2e-3)
    assert not found.off_span(x).any()
    assert found.off_span(some + np.array([0, 0, 0, 30], dtype)).all()


@pytest.mark.parametrize("name", ["rounded constant", "rounded sum", "hidden", "sorted one-hot"])
def test_dependent_columns_are_summarised_by_products_alone(name):
    x = np.c_[dependent(name, 400), np.zeros(400)]
    with HOST.context():
        mean, root = gram_root(HOST, x[None], None, x[None, :1], 400.0)
    close(x[0] + mean[0, 0], x.mean(0), 1e-14)
    close(root[0].T @ root[0], np.cov(x.T, bias=True), 1e-13)
    assert np.linalg.svdvals(root[0])[3] < 8 * np.finfo(float).eps * np.abs(x).max()


def tied(name, rng):
    """Whole numbers, whose last rows add no direction."""
    x = rng.integers(-9, 10, (200, 4))
    if name == "repeated":
        x[-90:] = x[-1]
    elif name == "at the mean":  # which no chunk can know
        x = np.r_[x[:100], -x[:100], np.zeros((3, 4), int)]
    elif name == "in line with the mean":
        x = np.r_[x[:100], -x[:100], np.outer([1, 2, -3], [1, 0, 2, 1])]
    elif name == "in a plane":
        x[50:] = x[50:, :2] @ [[1, 0, 2, 1], [0, 1, 1, -1]]
    elif name == "binary":
        x = (rng.random((200, 6)) < 0.05).astype(int)
    elif name == "one-hot":
        x = np.eye(7, dtype=int)[np.arange(200) * 7 // 200]
    elif name == "only the first row":
        x[1:, 2] = 0
    return x


TIES = "repeated,at the mean,in line with the mean,in a plane,binary,one-hot,only the first row"


@DTYPES
@pytest.mark.parametrize("name", TIES.split(","))
def test_ties_orient_the_form_as_in_the_concatenation(short, name, dtype):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = tied(name, rng)
        expected = Exact(x).form
        for image in (x.astype(dtype), affine_image(x, rng).astype(dtype)):
            found = xc.fit_chunks(pieces(image, seed)).canonical_form(image)
            close(found, expected, 1e-10 if dtype == np.float64 else 2e-3)


def test_rows_that_differ_only_in_a_dropped_direction_are_ties(short):
    rng = np.random.default_rng(0)
    x = tied("in a plane", rng).astype(float)
    noisy = np.c_[x, x[:, 0] + 1e-14 * normal(200)]
    close(xc.fit_chunks(pieces(noisy)).canonical_form(noisy)[:, :4], Exact(x).form, 1e-9)


def test_a_path_that_settles_to_within_rounding(short):
    x = normal(300, 3) * 0.8 ** np.arange(300)[:, None] + 1
    w = xc.fit_chunks(pieces(x)).canonical_form(x)
    close(w.T @ w, np.eye(3), 1e-12)
    close(w[:, 0], xc.canonical_form(x)[:, 0], 1e-12)


def test_merging_is_associative_and_keeps_few_rows():
    x, origin = np.exp(2 * normal(1, 9000, 3)), (np.zeros((1, 1, 3)),) * 2
    a, b, c = (Rows(HOST, part, None, origin).summary() for part in np.split(x, [10, 4000], 1))
    for _, found, tail in (merged(merged(a, b), c), merged(a, merged(b, c)), merged(a, b, c)):
        close((found.root.mT @ found.root)[0], np.cov(x[0].T, bias=True), 1e-13)
        close(found.shift + found.mean, x.mean(1, keepdims=True), 1e-14)
        assert found.weight == 9000
        assert tail.shape[1] < 50


@pytest.mark.parametrize("least", [1, 2**16])
def test_every_library_gives_its_own_whitener(xp, monkeypatch, least):
    monkeypatch.setattr(module, "_LEAST_NUMBERS", least)
    x = np.round(normal(60, 3) * 256) / 256 + 100
    # NumPy's arrays give way to the others.
    found = xc.fit_chunks([xp.array(x[:40]), xp.array(x[:0]), x[40:].astype(xp.dtype)])
    close(xp.host(found.mean), x.mean(0), xp.floor)
    close(xp.host(found.canonical_form(xp.array(x))), Exact(x).form, xp.floor)


@pytest.mark.only("numpy-float64", "jax-float32")
@pytest.mark.parametrize("least", [1, 2**16])
def test_timestamps_keep_their_differences(xp, monkeypatch, least):
    monkeypatch.setattr(module, "_LEAST_NUMBERS", least)
    small = np.c_[np.arange(60), np.arange(60) ** 2 % 7, np.arange(60) % 5]
    x = (small + 1_700_000_000).astype("i4") if xp.is_jax else small + 1_700_000_000 * 10**9
    found = xc.fit_chunks(map(xp.array, pieces(x)))
    close(xp.host(found.canonical_form(xp.array(x))), Exact(small).form, xp.floor)


@pytest.mark.parametrize("least", [1, 2**16])
def test_tables_are_matched_by_name(monkeypatch, least):
    monkeypatch.setattr(module, "_LEAST_NUMBERS", least)
    table = pd.DataFrame({"t": 17 * 10**17 + np.arange(90) ** 2, "a": normal(90), "b": range(90)})
    chunks = [
        pd.DataFrame(columns=["t", "a", "b"]),
        table[:30],
        pl.DataFrame({name: table[name][30:70].to_numpy() for name in "bta"}),
        [],
        table[70:][["a", "b", "t"]].astype({"b": float}),
    ]
    found = xc.fit_chunks(chunks)
    assert found.columns == ("t", "a", "b")
    exact = Exact(np.c_[np.arange(90) ** 2, table.a, table.b])
    close(found.whiten(table[["b", "a", "t"]]), exact.whitened, 1e-12)
    close(xc.fit_chunks(table).whiten(table), exact.whitened, 1e-12)


def test_a_csv_reader_whose_integers_turn_to_floats_at_a_gap(short):
    x = np.random.default_rng(0).integers(1000, 1100, (100, 2))
    text = "a,b\n" + "".join(f"{a},{b}\n" for a, b in x[:70]) + "5,\n"
    text += "".join(f"{a},{b}\n" for a, b in x[70:])
    found = xc.fit_chunks(pd.read_csv(io.StringIO(text), chunksize=16), nan_policy="omit")
    close(found.canonical_form(x), Exact(x).form, 1e-12)
    close(found.mean, x.mean(0), 1e-15)


def test_the_coarsest_chunk_sets_the_rounding(short):
    x = dependent("rounded sum", 200)
    found = xc.fit_chunks([x[:100].astype("f4"), x[100:]])
    assert (found.rank, found.mean.dtype) == (3, np.float64)
    assert xc.fit_chunks(pieces(dependent("hidden", 200).astype("f2"))).rank == 3


@pytest.mark.parametrize("least", [1, 2**16])
def test_the_options_of_fit(monkeypatch, least):
    monkeypatch.setattr(module, "_LEAST_NUMBERS", least)
    x, counts = conditioned(1e4), np.arange(240) % 4
    covariance = np.cov(x.T)
    ridged = xc.fit_chunks(pieces(x), ridge=0.1)
    close(ridged.covariance, covariance + 0.1 * np.diag(np.diag(covariance)), 1e-13)
    close(
        ridged.whiten(x),
        (x - x.mean(0)) @ np.linalg.inv(np.linalg.cholesky(ridged.covariance)).T,
        1e-12,
    )
    assert xc.fit_chunks(pieces(x), rtol=1e-2).rank == 2

    holed = np.where(counts[:, None] == 0, np.nan, x)
    exact, kept = Exact(x[counts > 0], counts[counts > 0]), x[counts > 0]
    weighted = xc.fit_chunks(pieces(holed), weights=pieces(counts))
    assert weighted.count == counts.sum()
    close(weighted.canonical_form(kept), exact.form, 1e-9)
    close(xc.fit_chunks(pieces(holed), nan_policy="omit").whiten(kept), Exact(kept).whitened, 1e-10)

    x[200, 1] = np.inf
    for failed in (
        xc.fit_chunks(pieces(x), nan_policy="propagate"),
        xc.fit_chunks(pieces(x * np.nan), nan_policy="omit"),
    ):
        assert failed.rank == -1
        assert np.isnan(failed.mean).all()
        assert np.isnan(failed.canonical_form(kept)).all()
        assert failed.canonical_form(kept).shape == kept.shape


def test_wide_data_are_fitted_without_a_square_of_their_width():
    x = normal(6, 50_000)
    with pytest.warns(xc.SaturatedWarning):
        found = xc.fit_chunks(pieces(x, count=2))
    close(found.canonical_form(x), Exact(normal(6, 5)).form, 1e-12)
    assert xc.fit_chunks(pieces(x[:, :300], count=2), ridge=0.5).rank == 300


def test_a_reader_may_reuse_its_buffer_and_the_result_pickles():
    x = normal(50, 2)

    def reader(buffer):
        for chunk in np.split(x, 10):
            buffer[:] = chunk
            yield buffer

    found = pickle.loads(pickle.dumps(xc.fit_chunks(reader(np.empty((5, 2))))))
    close(found.covariance, np.cov(x.T), 1e-14)


def test_memory_does_not_grow_with_the_rows():
    rng = np.random.default_rng(0)

    def peak(count):
        return with_peak_bytes(lambda: xc.fit_chunks(rng.random((1000, 16)) for _ in range(count)))[
            1
        ]

    peaks = [peak(count) for count in (20, 20, 200)]
    assert peaks[2] < 1.2 * peaks[1]


def test_a_mapped_file_is_read_in_blocks(tmp_path):
    block = np.random.default_rng(0).integers(0, 1000, (100_000, 8))
    np.save(tmp_path / "x.npy", np.tile(block.astype("i2"), (20, 1)))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    for call in (lambda: xc.fit_chunks(x), lambda: xc.fit_chunks([x]), lambda: xc.fit(x)):
        found, peak = with_peak_bytes(call)
        assert peak < 32e6  # of 128 MB in float64
        assert found.count == 2_000_000
        close(found.covariance, np.cov(block.T, bias=True), 1e-5)


def holed(row, column, n=5):
    x = normal(n, 2)
    x[row, column] = np.nan
    return x


GOOD = normal(5, 2)


@pytest.mark.parametrize(
    ("chunks", "options", "error", "words"),
    [
        ([GOOD, GOOD[:0], holed(3, 1)], {}, ValueError, r"`chunks\[2\]`.* row 3, column 1"),
        ([holed(300_000, 0, 300_001)], {}, ValueError, r"`chunks\[0\]`.* row 300000, column 0"),
        (
            [GOOD, pd.DataFrame(holed(1, 1), columns=["a", "b"])],
            {},
            ValueError,
            "row 1, column 'b'",
        ),
        ([GOOD, normal(5, 3)], {}, ValueError, r"`chunks\[1\]` has 3 columns.* have 2"),
        ([GOOD, normal(5)], {}, ValueError, r"`chunks\[1\]` must have shape \(n, p\)"),
        ([GOOD, normal(2, 5, 2)], {}, ValueError, r"`chunks\[1\]` must have shape \(n, p\)"),
        ([GOOD, GOOD * 1j], {}, TypeError, r"`chunks\[1\]` is complex"),
        ([GOOD, None], {}, ValueError, r"`chunks\[1\]` must have shape"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], {}, ValueError, r"\[1\]` lacks"),
        ([], {}, ValueError, "0 rows in all"),
        ([GOOD[:0], GOOD[:1]], {}, ValueError, "1 row in all"),
        ("data.npy", {}, TypeError, "iterable of"),
        ([GOOD, GOOD], {"weights": [[1] * 5]}, ValueError, "ended at chunk 1"),
        ([GOOD], {"weights": [[1] * 5] * 2}, ValueError, "more entries"),
        ([GOOD], {"weights": [[1] * 4]}, ValueError, r"one for each row of `chunks\[0\]`"),
        ([GOOD], {"weights": [[1, 1, -1, 1, 1]]}, ValueError, r"`weights\[0\]` holds -1 at row 2"),
        ([GOOD], {"weights": [[0.1] * 5]}, ValueError, "sum to at most 1"),
    ],
)
def test_bad_input_is_named(chunks, options, error, words):
    with pytest.raises(error, match=words):
        xc.fit_chunks(chunks, **options)


@pytest.mark.parametrize("option", [{"ridge": -1}, {"rtol": 2}, {"nan_policy": "skip"}])
def test_bad_options_are_refused_before_any_chunk_is_read(option):
    chunks = iter([GOOD])
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        xc.fit_chunks(chunks, **option)
    assert next(chunks) is GOOD


@pytest.mark.only("jit-float32")
def test_a_trace_and_a_second_library_are_refused(xp):
    import array_api_strict as strict

    with pytest.raises(TypeError, match="is eager"):
        xp(lambda x: xc.fit_chunks([x]).mean, GOOD)
    with pytest.raises(TypeError, match=r"`chunks\[0\]` is a jax array and `chunks\[2\]`"):
        xc.fit_chunks([xp.array(GOOD), GOOD, strict.asarray(GOOD)])


def test_progress_counts_chunks_or_rows_on_request(capsys):
    xc.fit_chunks([GOOD] * 3)
    assert capsys.readouterr() == ("", "")
    xc.fit_chunks([GOOD] * 3, progress=True)
    assert "3/3" in capsys.readouterr().err
    xc.fit_chunks((GOOD for _ in range(4)), progress=True)
    assert "4 chunks" in capsys.readouterr().err
    xc.fit_chunks(GOOD, progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.only("numpy-float64", "strict-float64", "torch-float64")
def test_a_chunk_that_is_read_in_several_blocks(xp):
    x = np.random.default_rng(0).standard_normal((70_000, 19))
    found = xp.host(xc.fit_chunks([xp.array(x)]).covariance)
    np.testing.assert_allclose(found, np.cov(x.T), rtol=0, atol=xp.floor)
