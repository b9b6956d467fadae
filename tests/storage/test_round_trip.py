"""A model that is saved, or pickled, and loaded gives the same answers."""

import copy
import enum
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import xcanon as xc
from tests.support.libraries import UNCOMPILED

from . import cases
from .cases import GROUPS, LABELS, NEW, X, answers, samples
from .compare import assert_same_answers, assert_same_labels

ALL = cases.CASES | cases.SINCE_0_2_0


@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize("name", ALL)
def test_every_model_keeps_its_answers_and_its_arrays(name, tmp_path):
    make, new = ALL[name]
    model = make()
    arrays = xc.to_dict(model)
    xc.save(tmp_path / "model", model)
    for twin in (xc.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model)
        assert repr(twin) == repr(model)
        assert_same_answers(answers(twin, new), answers(model, new), ulps=8)
        np.testing.assert_equal(xc.to_dict(twin), arrays)
    assert b"xcanon._" not in pickle.dumps(model)
    for key, value in arrays.items():  # what orbax and flax need
        assert key.isidentifier() and type(value) is np.ndarray
        assert value.dtype.name in ("float32", "float64", "int32", "uint8")
        assert value.size and value.flags.c_contiguous


@pytest.mark.parametrize("name", ["whitener_singular", "manifolds_points", "populations_named"])
def test_the_dictionary_passes_through_savez_and_safetensors(name, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy", reason="needs the `dev` extra")
    model = ALL[name][0]()
    arrays = xc.to_dict(model)
    np.savez(tmp_path / "model.npz", **arrays)
    with np.load(tmp_path / "model.npz") as file:
        for passed in (file, safetensors.load(safetensors.save(arrays))):
            assert set(passed) == set(arrays)
            for key, value in arrays.items():
                np.testing.assert_array_equal(passed[key], value, strict=True)
            assert repr(xc.from_dict(passed)) == repr(model)


def test_a_model_and_its_dictionary_share_no_memory():
    model = xc.fit(X)
    expected, arrays = model.whiten(NEW), xc.to_dict(model)
    twin = xc.from_dict({**arrays, "step": np.array(7)})
    for value in arrays.values():
        value[...] = 0
    np.testing.assert_array_equal(model.whiten(NEW), expected)
    np.testing.assert_array_equal(twin.whiten(NEW), expected)


def test_an_empty_batch():
    assert xc.from_dict(xc.to_dict(xc.fit(np.zeros((0, 5, 3))))).whiten(NEW).shape == (0, 4, 3)


def test_the_whitener_of_a_dask_array_is_computed_and_saved():
    pytest.importorskip("dask.array", reason="needs the `dask` extra")
    twin = xc.from_dict(xc.to_dict(xc.fit(cases.dask(X, (5, 3)))))
    np.testing.assert_allclose(twin.covariance, np.cov(X.T), rtol=1e-12)


@pytest.mark.parametrize("fit", [samples, xc.discriminant])
@pytest.mark.parametrize("kind", LABELS)
def test_class_labels_keep_their_types(kind, fit):
    model = fit(X, LABELS[kind])
    assert_same_labels(xc.from_dict(xc.to_dict(model)).classes, model.classes)


def test_column_names_keep_their_types():
    names = [1, "1", 2.5, np.float32(0.1), Fraction(1, 3), 2j, pd.Timestamp("2024"), b"1"]
    table = pd.DataFrame(cases.WIDE[:, :8], columns=pd.Index(names, dtype=object))
    model = xc.fit(table, ridge=0.1)
    assert repr(xc.from_dict(xc.to_dict(model)).columns) == repr(model.columns)


class Dose(enum.IntEnum):
    LOW, MIDDLE, HIGH = range(3)


@pytest.mark.parametrize("labels", [cases.PAIRS, cases.INTERVALS, cases.labelled(Dose)])
def test_other_labels_are_refused_by_files_and_kept_by_pickles(labels):
    model = samples(X, labels)
    with pytest.raises(ValueError, match=r"classes hold .* cannot be saved.* pickle the model"):
        xc.to_dict(model)
    assert_same_labels(pickle.loads(pickle.dumps(model)).predict(NEW), model.predict(NEW))


def test_a_pickle_holds_the_version():
    restore, (arrays,) = pickle.dispatch_table[xc.Whitener](xc.fit(X))
    with pytest.raises(ValueError, match="format version 3"):
        restore({**arrays, "xcanon_format_version": np.array(3)})


OFFSET = {
    "whitener": (lambda x: xc.fit(x), "whiten"),
    "wide": (lambda x: xc.fit(x, ridge=0.1), "whiten"),
    "manifolds": (
        lambda x: xc.ManifoldClassifier(x[:2, :, None] * 0, offsets=x[:2]),
        "squared_distances",
    ),
    "populations": (lambda x: samples(x, GROUPS), "squared_distances"),
    "discriminant": (lambda x: xc.discriminant(x, GROUPS), "transform"),
}


@pytest.mark.only(*UNCOMPILED, "jax")
@pytest.mark.parametrize("name", OFFSET)
def test_like_moves_a_model_and_keeps_the_digits_of_its_offsets(xp, name):
    fit, method = OFFSET[name]
    x = (cases.WIDE if name == "wide" else X) + 1e6
    model, rows = fit(x), xp.array(x[:3])
    expected = getattr(model, method)(xp.stored(x[:3]))
    moved = xc.from_dict(xc.to_dict(model), like=rows)
    for twin in (moved, pickle.loads(pickle.dumps(moved)), copy.deepcopy(moved)):
        xp.fetch(getattr(twin, "rank" if hasattr(twin, "rank") else _member(twin)))
        found = xp.host(getattr(twin, method)(rows))
        np.testing.assert_allclose(found, expected, atol=xp.floor * np.abs(expected).max())


def _member(classifier):
    return "dims" if isinstance(classifier, xc.ManifoldClassifier) else "counts"


@pytest.mark.only(*UNCOMPILED, "jax")
def test_a_model_of_any_library_is_saved_from_it_and_read_from_its_arrays(xp):
    arrays = xc.to_dict(xc.fit(xp.array(X)))
    assert arrays["whitening"].dtype == xp.dtype
    twin = xc.from_dict({key: xp.array(value) for key, value in arrays.items()})
    assert isinstance(twin.mean, np.ndarray)
    np.testing.assert_allclose(twin.covariance, np.cov(X.T), atol=xp.floor)


@pytest.mark.only("jit-float32")
@pytest.mark.jit_sample("float32")
def test_a_loaded_model_is_a_pytree_and_a_traced_one_is_copied_but_not_saved(xp):
    import jax

    model, rows = xc.fit(X), xp.array(NEW)
    moved = xc.from_dict(xc.to_dict(model), like=rows)
    found = jax.jit(lambda model, rows: copy.copy(model).whiten(rows))(moved, rows)
    np.testing.assert_allclose(found, model.whiten(NEW), atol=xp.floor)
    with pytest.raises(TypeError, match="traced model has no values"):
        jax.jit(xc.to_dict)(moved)
    with pytest.raises(ValueError, match="exceeds the range of float32"):
        xc.from_dict(xc.to_dict(xc.fit(X * 1e60)), like=rows)
