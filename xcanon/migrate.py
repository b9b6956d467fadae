"""Convert a model that xcanon 0.2.0 pickled: ``python -m xcanon.migrate old.pkl new.npz``.

It takes a Whitener, ManifoldClassifier, PopulationClassifier or Discriminant. The old classes are
never imported: their fields are read into plain records, and written as the keys of format 1.
"""

import argparse
import pickle
import sys
from collections import namedtuple
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from zoneinfo import ZoneInfo

import numpy as np

from ._backend import backend_of, tree_map
from ._storage.files import replacing
from ._storage.format import Contents, pack
from ._storage.labels import labels_of
from ._storage.quantities import stacked, stacked_rows
from ._storage.saving import from_dict, save

Values = dict[str, Any]

_TUPLES = {
    "_core.frame.Frame": "shift scale mean count length transform loadings rank relations",
    "_core.frame.Relations": "response placement root span noise",
    "_core.metric.Metric": "frame wide",
    "_core.wide_ridge.WideRidge": "columns gain upper inverse ridge",
    "_core.manifolds.Manifolds": "offsets whiten axes directions log_det screen",
    "_core.manifolds.Screen": "centre whiten stacked constant reach",
    "_classify.manifold_rules.Noise": "root log_det repeats",
    "_classify.class_labels.ClassLabels": "values dtype",
    "_classify.designs.Means": "observed counts covariances fitted leverage hat_root error_root",
    "_classify.pooled.Scatter": "whiten root kept wide freedom sharp",
    "_classify.pooled.Sharp": "axes blur",
    "_inputs.blocks.Blocks": "value batch rows",
}
"""The fields of 0.2.0's named tuples, by their paths within xcanon."""

_OBJECTS = {
    "xcanon._geometry.whitener.Whitener",
    "xcanon._classify.manifolds.ManifoldClassifier",
    "xcanon._classify.populations.PopulationClassifier",
    "xcanon._inference.discriminant.Discriminant",
    "xcanon._geometry.lazy_whitener.LazyWhitener",
    "xcanon._geometry.lazy_fit.Terms",
    "xcanon._core.tolerances.Tolerance",
    "dask.array.core.Array",
    "dask.highlevelgraph.HighLevelGraph",
    "dask.highlevelgraph.MaterializedLayer",
}
"""The classes that are read as an `_Object`."""

_SAFE = {
    "builtins": "bytes complex frozenset set",
    "__builtin__": "bytes complex frozenset set",
    "_codecs": "encode",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "zoneinfo": "ZoneInfo",
    "pytz": "_p _UTC",
    "pandas": "Period",
    "pandas._libs.tslibs.period": "Period",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas._libs.tslibs.offsets": (
        "YearEnd QuarterEnd MonthEnd Week BusinessDay Day Hour Minute Second Milli Micro Nano"
    ),
}
"""By module, all that a pickle may import: what builds arrays, numbers, text and times."""


class MigrationError(Exception):
    """Why a file cannot be converted, and what to do."""


class _Object:
    """Stands for an object of 0.2.0 or of Dask. It keeps the fields, and has no behaviour."""

    def __new__(cls, *arguments: Any) -> Any:
        self = super().__new__(cls)
        vars(self)["arguments"] = arguments
        return self


def _jax_array(make: Callable[..., Any], arguments: Any, state: Any, aval: Any) -> Any:
    """A JAX array is pickled as a NumPy array, so it can be read without JAX, in full precision."""
    array = make(*arguments)
    array.__setstate__(state)
    return array


def _time_zone_reader(owner: Any, name: str) -> Any:
    """Stands for `getattr`, which the pickle of a time zone calls."""
    if owner is not ZoneInfo or name != "_unpickle":
        raise _untrusted("getattr")
    return getattr(owner, name)


def _untrusted(path: str) -> MigrationError:
    return MigrationError(
        f"The pickle needs {path}, which is not imported, since that could run code. If it builds "
        "your labels or arrays and you trust the file, add --trust."
    )


class _Reader(pickle.Unpickler):
    """Imports only what `_SAFE` lists, unless the file is trusted."""

    def __init__(self, file: BinaryIO, trust: bool) -> None:
        super().__init__(file)
        self.trust = trust

    def find_class(self, module: str, name: str) -> Any:
        path, package = f"{module}.{name}", module.partition(".")[0]
        if package == "xcanon" and (fields := _TUPLES.get(path.removeprefix("xcanon."))):
            return namedtuple(name, fields)
        if path in _OBJECTS:
            return type(name, (_Object,), {})
        if path == "jax._src.array._reconstruct_array":
            return _jax_array
        if path == "cupy._core.core.array":
            return np.asarray
        if package == "joblib":
            raise MigrationError(
                "The file is joblib's. Open it with xcanon 0.2.0, and write it with `pickle.dump`."
            )
        if package in ("dask", "distributed", "cloudpickle") or module.startswith(
            ("xcanon._geometry.lazy", "xcanon._backend.dask")
        ):
            raise _not_computed()
        if package == "xcanon" or path == "functools.partial":
            raise _no_model(path)
        if self.trust or name in _SAFE.get(module, "").split():
            return super().find_class(module, name)
        if path in ("builtins.getattr", "__builtin__.getattr"):
            return _time_zone_reader
        raise _untrusted(path)


def _not_computed() -> MigrationError:
    return MigrationError(
        "The pickle holds Dask tasks that have not been run, and no fitted model. Open it with "
        "xcanon 0.2.0, and pickle the result of its `compute()`."
    )


def _no_model(found: str) -> MigrationError:
    return MigrationError(
        f"The pickle holds {found}, not a Whitener, ManifoldClassifier, PopulationClassifier or "
        "Discriminant of xcanon 0.2.0. Pickles from later versions open as they are."
    )


def _wide_ridge(wide: Any, p: int) -> Values:
    """0.2.0 held the unit columns in blocks, padded with zeros."""
    columns = np.concat(np.moveaxis(wide.columns, -3, 0), axis=-1)[..., :p]
    return {"correlation_root": columns, "ridge": wide.ridge[..., 0, 0]}


def _whitener(old: Any) -> Values:
    frame, wide = old._metric
    relations = frame.relations
    values = {
        "origin": stacked_rows(old._origin),
        "shift": frame.shift[..., 0, :],
        "scale": frame.scale[..., 0, :],
        "scaled_mean": frame.mean[..., 0, :],
        "column_norms": frame.length[..., 0, :],
        "noise": relations.noise[..., 0, :],
        "count": frame.count[..., 0, 0],
        "rank": frame.rank,
        "n_axes": old._k,
        "from_moments": False,
    }
    if wide is not None:
        return values | _wide_ridge(wide, frame.mean.shape[-1])
    return values | {
        "whitening": frame.transform,
        "loadings": frame.loadings,
        "rotation": old._rotation,
        "pivot_whitening": relations.response,
        "pivots": relations.placement,
        "scatter_root": relations.root,
        "span": relations.span,
    }


def _manifold_classifier(old: Any) -> Values:
    manifolds, noise, nested = old._manifolds, old._noise, old._nested
    inner, outer = np.where(nested < 0, -1, np.divmod(nested, old._dims.shape[-1]))
    return {
        "offsets": stacked(manifolds.offsets, 2),
        "axes": manifolds.axes,
        "nuisance_axes": manifolds.axes[..., 0, :, :0],  # 0.2.0 kept them only among the axes
        "dims": old._dims,
        "inner_manifold": inner,
        "outer_manifold": outer,
        "whitening": manifolds.whiten,
        "covariance_root": noise and noise.root,
        "log_det": noise and noise.log_det,
        "repeats": noise and noise.repeats,
        "class_covariances": manifolds.log_det is not None,
        "from_constraints": old._constrained,
    }


def _population_classifier(old: Any) -> Values:
    scatter, means = old._scatter, old._means
    values = {
        "means": stacked(means.observed, 2),
        "counts": means.counts,
        "mean_covariances": means.covariances,
        "fitted_means": stacked(means.fitted, 2),
        "leverage": means.leverage,
        "hat_root": means.hat_root,
        "error_root": means.error_root,
        "whitening": scatter.whiten,
        "covariance_root": scatter.root,
        "df": scatter.freedom,
        "null_axes": scatter.sharp and scatter.sharp.axes,
        "null_rounding": scatter.sharp and scatter.sharp.blur,
        "invalid": old._invalid,
        "classes": labels_of(*old._labels),
    }
    if scatter.wide is None:
        return values
    frame, wide = scatter.wide
    values |= {"scale": frame.scale[..., 0, :], "column_norms": frame.length[..., 0, :]}
    return values | _wide_ridge(wide, frame.scale.shape[-1])


def _discriminant(old: Any) -> Values:
    return {
        "mean": stacked_rows(old._mean),
        "scalings": old.scalings,
        "eigenvalues": old.eigenvalues,
        "scores": old.scores,
        "rank": old.rank,
        "classes": labels_of(old._classes),
    }


def _persisted_whitener(old: Any) -> Values:
    """After `persist()`, a Dask array holds a whitener for each block of the batch."""
    graph, name, chunks = old._fits.value.arguments[:3]
    blocks, counts = graph.layers[name].mapping, [len(sizes) for sizes in old._fits.batch]

    def joined(index: tuple[int, ...]) -> Values:
        if len(index) == len(counts):
            return _whitener(blocks[name, *index, *[0] * (len(chunks) - len(index))])
        each = [joined((*index, at)) for at in range(counts[len(index)])]
        return {
            key: np.concat([values[key] for values in each], axis=len(index))
            if isinstance(value, np.ndarray)
            else value
            for key, value in each[0].items()
        }

    return joined(())


_CONVERSIONS = {
    "Whitener": ("Whitener", _whitener),
    "LazyWhitener": ("Whitener", _persisted_whitener),
    "ManifoldClassifier": ("ManifoldClassifier", _manifold_classifier),
    "PopulationClassifier": ("PopulationClassifier", _population_classifier),
    "Discriminant": ("Discriminant", _discriminant),
}


def _on_host(value: Any) -> Any:
    """A trusted pickle may hold the arrays of any library."""
    return backend_of(value).to_numpy(value) if hasattr(value, "__dlpack__") else value


def _converted(old: Any, inside: bool) -> Any:
    """The same object, with today's models in it. They may be `inside` dicts, lists and tuples."""
    kind = type(old)
    if isinstance(old, _Object) and kind.__name__ in _CONVERSIONS:
        model, values = _CONVERSIONS[kind.__name__]
        vars(old).update({key: tree_map(_on_host, value) for key, value in vars(old).items()})
        contents = Contents(model, {**values(old), "columns": labels_of(vars(old)["columns"])})
        return from_dict(pack(contents, any_labels=True))
    if not inside:
        hint = " To convert the models inside it, name the new file new.pkl."
        raise MigrationError(
            f"{_no_model(f'a {kind.__name__}')}{hint if kind in (dict, list, tuple) else ''}"
        )
    if kind is dict:
        return {key: _converted(value, inside) for key, value in old.items()}
    return kind(_converted(item, inside) for item in old) if kind in (list, tuple) else old


def _read(source: Path, trust: bool) -> Any:
    with source.open("rb") as file:
        try:
            return _Reader(file, trust).load()
        except MigrationError:
            raise
        except (ImportError, AttributeError) as error:
            raise MigrationError(f"The pickle needs a class that is not here: {error}.") from error
        except Exception as error:  # bytes that are no pickle can raise anything
            raise MigrationError(f"{source} is truncated, or is no pickle ({error}).") from error


def migrate(source: Path, target: Path, *, trust: bool = False) -> Any:
    """Convert a pickle, and return what it holds. A `target` named ``*.pkl`` gets a new pickle."""
    if target.exists() and target.samefile(source):
        raise MigrationError("The new file must not be the old one, which is left as it is.")
    as_pickle = target.suffix in (".pkl", ".pickle")
    model = _converted(_read(source, trust), inside=as_pickle)
    if as_pickle:
        try:
            pickled = pickle.dumps(model)
        except pickle.PicklingError as error:
            raise _no_model(
                "something else of 0.2.0 or of Dask, or a model inside another object"
            ) from error
        with replacing(target) as file:
            file.write(pickled)
        return model
    try:
        save(target, model)
    except ValueError as error:
        raise MigrationError(f"{error} To do that here, name the new file new.pkl.") from error
    return model


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m xcanon.migrate", description="Convert a model that xcanon 0.2.0 pickled."
    )
    parser.add_argument("old", type=Path, help="the pickle, which is left as it is")
    parser.add_argument(
        "new",
        type=Path,
        help="a file for xcanon.load; or, if it is named *.pkl, a pickle that later versions "
        "read, which can hold labels of any kind",
    )
    parser.add_argument(
        "--trust",
        action="store_true",
        help="import whatever the pickle names, such as the type of its labels; this can run code",
    )
    options = parser.parse_args(arguments)
    try:
        model = migrate(options.old, options.new, trust=options.trust)
    except (MigrationError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"Wrote {options.new}: {type(model).__name__}")


if __name__ == "__main__":
    main()
