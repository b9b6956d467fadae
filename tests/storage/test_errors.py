"""What cannot be saved or loaded gets an error that says why, and harms no file."""

import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import xcanon as xc

from .cases import CASES, PAIRS, X, samples

MODELS = [
    "whitener_streamed",
    "manifolds_named_nuisance",
    "populations_named",
    "discriminant_named",
]


def with_header(arrays, edit):
    header = json.loads(arrays["header"].tobytes())
    edit(header)
    return {**arrays, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)}


@pytest.mark.parametrize("name", MODELS)
def test_any_missing_key_and_any_changed_shape_is_named(name):
    arrays = xc.to_dict(CASES[name][0]())
    for key, value in arrays.items():
        with pytest.raises(ValueError, match=f"the key '{key}' is missing"):
            xc.from_dict({other: arrays[other] for other in arrays if other != key})
        with pytest.raises(ValueError, match=f"'{key}'.* shape"):
            xc.from_dict({**arrays, key: value[..., :-1] if value.ndim else np.stack([value] * 2)})


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [("scale", [2], "axis p"), ("count", [2], "axis batch"), ("span", [3], "needs the axes")],
)
def test_shapes_that_agree_with_the_header_but_not_with_each_other(key, shape, message):
    arrays = with_header(xc.to_dict(xc.fit(X)), lambda old: old["shapes"].update({key: shape}))
    with pytest.raises(ValueError, match=f"shapes of the saved Whitener disagree.*{message}"):
        xc.from_dict({**arrays, key: np.ones(shape)})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header["shapes"].pop("span"), "the key 'span' is missing"),
        (lambda header: header["shapes"].update(skew=[3]), "'skew', which .* newer version"),
        (lambda header: header.update(model="Forest"), "'Forest', which .* newer version"),
        (lambda header: header.pop("shapes"), "'header' cannot be read"),
    ],
)
def test_a_header_that_does_not_fit_the_format(edit, message):
    with pytest.raises(ValueError, match=message):
        xc.from_dict(with_header(xc.to_dict(xc.fit(X)), edit))


def test_a_newer_version_and_a_wrong_dtype(tmp_path):
    arrays = xc.to_dict(xc.fit(X))
    np.savez(tmp_path / "new.npz", xcanon_format_version=3)
    with pytest.raises(ValueError, match=r"version 3, which is newer .* Upgrade"):
        xc.load(tmp_path / "new.npz")
    with pytest.raises(ValueError, match="'shift' holds float16, not float32 or float64"):
        xc.from_dict({**arrays, "shift": arrays["shift"].astype(np.float16)})


def test_a_truncated_or_damaged_file(tmp_path):
    xc.save(path := tmp_path / "model.npz", model := xc.fit(X))
    whole = path.read_bytes()
    changed = whole.replace(xc.to_dict(model)["whitening"].tobytes(), bytes(72))
    for broken in [changed, whole[:2], whole[:-1], *(whole[:n] for n in range(0, len(whole), 97))]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="is truncated or damaged"):
            xc.load(path)


@pytest.mark.parametrize("key", ["scalings", "header", "columns", "xcanon_format_version", "more"])
def test_a_huge_array_in_a_small_file_is_never_unpacked(key, tmp_path):
    arrays = xc.to_dict(CASES["discriminant_named"][0]())
    huge = np.zeros(2**24, "u1").view(arrays.get(key, X).dtype)
    np.savez_compressed(path := tmp_path / "model.npz", **arrays | {key: huge})
    tracemalloc.start()
    try:
        if key in arrays:
            with pytest.raises(ValueError, match=key):
                xc.load(path)
        else:
            assert isinstance(xc.load(path), xc.Discriminant)
        assert tracemalloc.get_traced_memory()[1] < huge.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, weights=X, names=np.array([None])),
        lambda file: np.savez(file),
        lambda file: np.save(file, X),
        lambda file: pickle.dump(X, file),
        lambda file: file.write(b"height,age\n1,2\n"),
    ],
)
def test_another_programs_file(write, tmp_path):
    with (tmp_path / "other").open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match="not a saved xcanon model"):
        xc.load(tmp_path / "other")


def test_arguments_of_the_wrong_kind(tmp_path):
    model = xc.fit(X)
    with pytest.raises(TypeError, match=r"`model` must be one of Whitener, .*; got str"):
        xc.save(model, "model.npz")
    with pytest.raises(TypeError, match="use `load`"):
        xc.from_dict("model.npz")
    with pytest.raises(TypeError, match="`like` must be an array"):
        xc.from_dict(xc.to_dict(model), like="jax")
    with pytest.raises(FileNotFoundError):
        xc.load(tmp_path / "absent.npz")
    with pytest.raises(FileNotFoundError, match="no folder"):
        xc.save(tmp_path / "absent" / "model.npz", model)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    xc.save(path := tmp_path / "model", xc.fit(X))
    before = path.read_bytes()
    with pytest.raises(ValueError, match="cannot be saved"):
        xc.save(path, samples(X, PAIRS))
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        xc.save(path, xc.fit(2 * X))
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="links and modes are POSIX's")
def test_saving_again_keeps_a_link_and_the_permissions(tmp_path):
    path, link = tmp_path / "model.npz", tmp_path / "latest"
    xc.save(path, xc.fit(X))
    path.chmod(0o640)
    link.symlink_to(path)
    xc.save(link, xc.fit(X[:5]))
    assert link.is_symlink() and xc.load(path).count == 5
    assert path.stat().st_mode & 0o777 == 0o640
