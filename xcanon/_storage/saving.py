"""The public functions, and the pickles that go through them."""

import copyreg
from collections.abc import Mapping
from functools import partial
from typing import Any

from .._backend import Array, backend_of, leaves, public
from .files import FilePath, stored_arrays, write_arrays
from .format import pack, unpack
from .models import MODELS, contents_of, model_of


@public
def to_dict(model: Any) -> dict[str, Array]:
    """A model as a flat dictionary of NumPy arrays, for a checkpoint or another file format.

    Parameters
    ----------
    model : Whitener, ManifoldClassifier, PopulationClassifier, Discriminant, RobustFit or Moments
        On any array library, batched or not. The whitener of a Dask array is computed first.

    Returns
    -------
    dict of str to numpy.ndarray
        Copies, under the keys of docs/format.md. Each is contiguous and not empty, and holds
        float32, float64, int32 or uint8.

    Raises
    ------
    ValueError
        If a column name or a class label is not a number, a boolean, text or a time.

    See Also
    --------
    from_dict, save

    Examples
    --------
    >>> arrays = xc.to_dict(xc.fit([[0.0], [1.0], [5.0]]))
    >>> int(arrays["xcanon_format_version"]), float(arrays["count"])
    (1, 3.0)
    """
    return pack(contents_of(model))


@public
def from_dict(arrays: Mapping[str, Any], *, like: Any = None) -> Any:
    """The model that `to_dict` took apart.

    Parameters
    ----------
    arrays : mapping of str to array
        The arrays may belong to any library. Keys that are not the model's are ignored.
    like : array, optional
        The model goes to this array's library and device; by default to NumPy. It keeps its own
        precision, except on JAX without 64-bit types, where it becomes float32 and keeps every
        digit of its means and offsets.

    Returns
    -------
    Whitener, ManifoldClassifier, PopulationClassifier, Discriminant, RobustFit or Moments

    Raises
    ------
    ValueError
        If the arrays are not a saved model, a key is missing, their shapes disagree, or the
        format is newer than this version of xcanon.

    See Also
    --------
    to_dict, load

    Examples
    --------
    >>> xc.from_dict(xc.to_dict(xc.fit([[0.0], [1.0], [5.0]])))
    Whitener(p=1, count=3.0, rank=1)
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"`arrays` must be a dictionary from `to_dict`; got {type(arrays).__name__}. "
            "To read a file, use `load`."
        )
    if like is not None and not hasattr(like, "shape"):
        raise TypeError(
            f"`like` must be an array on the library and device that you want; got {like!r}."
        )
    return model_of(unpack(arrays), like)


@public
def save(path: FilePath, model: Any) -> None:
    """Write a model to one ``.npz`` file, which every later version of xcanon will read.

    If saving fails, a file that was already at `path` stays whole.

    Parameters
    ----------
    path : str or path
        Used as it is: no suffix is added.
    model : Whitener, ManifoldClassifier, PopulationClassifier, Discriminant, RobustFit or Moments
        As for `to_dict`, whose arrays the file holds.

    Raises
    ------
    ValueError
        If a column name or a class label is not a number, a boolean, text or a time.

    See Also
    --------
    load, to_dict

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     xc.save(f"{folder}/model.npz", xc.fit([[0.0], [1.0], [5.0]]))
    ...     xc.load(f"{folder}/model.npz").mean
    array([2.])
    """
    write_arrays(path, to_dict(model))


@public
def load(path: FilePath, *, like: Any = None) -> Any:
    """Read a model that `save` wrote. The file holds no pickle, so loading runs no code from it.

    Parameters
    ----------
    path : str or path
    like : array, optional
        The model goes to this array's library and device; by default to NumPy. See `from_dict`.

    Returns
    -------
    Whitener, ManifoldClassifier, PopulationClassifier, Discriminant, RobustFit or Moments

    Raises
    ------
    ValueError
        If the file is truncated, is another program's, lacks a key, holds shapes that disagree,
        or has a format newer than this version of xcanon.

    See Also
    --------
    save, from_dict

    Examples
    --------
    >>> import tempfile
    >>> two = xc.PopulationClassifier.from_samples([[0], [2], [7], [9]], ["a", "a", "b", "b"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     xc.save(f"{folder}/model.npz", two)
    ...     xc.load(f"{folder}/model.npz").predict([[3], [6]]).tolist()
    ['a', 'b']
    """
    with stored_arrays(path) as arrays:
        return from_dict(arrays, like=like)


@public
def _reduce(model: Any) -> tuple[Any, ...]:
    """A pickle is a call of `from_dict`, with one number that stands for the array library."""
    arrays = pack(contents_of(model), any_labels=True)
    like = backend_of(leaves(tuple(vars(model).values()))[0]).full((), 0)
    return partial(from_dict, like=like), (arrays,)


def _set_state(model: Any, state: dict[str, Any]) -> None:
    """Only subclasses are pickled field by field, and the models themselves were in 0.2.0."""
    if type(model) in MODELS:
        raise ValueError(
            f"This {type(model).__name__} was pickled by xcanon 0.2.0. Convert the file with "
            "`python -m xcanon.migrate old.pkl new.npz`, and open that with `xcanon.load`."
        )
    vars(model).update(state)


from_dict.__module__ = "xcanon"  # the name that pickles hold
for _kind in MODELS:
    copyreg.pickle(_kind, _reduce)
    _kind.__setstate__ = _set_state
