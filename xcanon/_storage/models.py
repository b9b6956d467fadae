"""Each model as the quantities of the format, and back.

To save another kind of model, list its keys in layouts.py, and add a pair of functions to `MODELS`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, backend_of, map_record, tree_map
from .._classify.manifolds.classifier import ManifoldClassifier
from .._classify.manifolds.hotelling import Estimate
from .._classify.manifolds.prepared import assemble
from .._classify.manifolds.rules import Noise
from .._classify.populations.class_labels import ClassLabels
from .._classify.populations.classifier import PopulationClassifier
from .._classify.populations.covariance import from_maps, to_maps
from .._classify.populations.designs import Means
from .._classify.populations.fit import prepare_fit
from .._core.factorization import Factorization
from .._core.location import Location
from .._core.parts import split, total
from .._core.row_span import RowSpan
from .._core.triangular import Triangular
from .._core.wide_ridge import LowRankPlusDiagonal, block_cholesky, may_be_tiny
from .._geometry.whitener import Whitener
from .._inference.discriminant import Discriminant
from .._outliers.robust_fit import RobustFit
from .._pooled.null_space import WithinNullSpace
from .._streaming.levels import Levels
from .._streaming.moments import Moments, Quality
from .._streaming.sample import Sample
from .format import Contents
from .labels import labels_of
from .quantities import Quantities, stacked, stacked_rows

Values = dict[str, Any]


def _wide_values(root: LowRankPlusDiagonal) -> Values:
    return {
        "column_norms": root.length[..., 0, :],
        "correlation_root": root.rows(HOST),
        "ridge": root.ridge[..., 0, 0],
    }


def _wide_root(saved: Quantities) -> LowRankPlusDiagonal:
    be, rows, reshape = saved.be, saved["correlation_root"], saved.be.xp.reshape
    *batch, n, p = rows.shape
    b = math.prod(batch)
    ridge, length = reshape(saved["ridge"], (b, 1, 1)), reshape(saved["column_norms"], (b, 1, p))
    wide = block_cholesky(
        be, reshape(rows, (b, n, p)), ridge, length, in_turn=may_be_tiny(be, ridge)
    )
    return tree_map(lambda array: reshape(array, (*batch, *array.shape[1:])), wide)


def _whitener_values(model: Whitener) -> Values:
    fit = model._factorization
    values = {
        "origin": stacked_rows(model._origin),
        "shift": fit.shift[..., 0, :],
        "scale": fit.scale[..., 0, :],
        "scaled_mean": fit.mean[..., 0, :],
        "column_norms": fit.length[..., 0, :],
        "noise": fit.span.noise[..., 0, :],
        "count": fit.count[..., 0, 0],
        "rank": fit.rank,
        "shrinkage": fit.shrinkage,
        "n_axes": model._k,
        "from_moments": model._from_moments,
        "columns": labels_of(model.columns),
    }
    if isinstance(fit.root, LowRankPlusDiagonal):
        return values | _wide_values(fit.root)
    return values | {
        "whitening": fit.transform,
        "loadings": fit.loadings,
        "rotation": model._rotation,
        "pivot_whitening": fit.root.pivot_transform,
        "pivots": fit.root.placement,
        "scatter_root": fit.root.scatter_root,
        "span": fit.span.basis,
    }


def _whitener(saved: Quantities) -> Whitener:
    be, scale, mean = saved.be, saved.row("scale"), saved.row("scaled_mean")
    # Digits of the shift that a narrower precision cannot hold go to the mean.
    shift, *rest = split(be, (saved.stored("shift")[..., None, :],), saved.dtype)
    mean = mean + rest[0] * scale if rest else mean
    count, length = saved["count"][..., None, None], saved.row("column_norms")
    root: Triangular | LowRankPlusDiagonal
    if "correlation_root" in saved:
        root, basis = _wide_root(saved), mean.mT[..., :0]
    else:
        root = Triangular(
            transform=saved["whitening"],
            loadings=saved["loadings"],
            pivot_transform=saved["pivot_whitening"],
            placement=saved.get("pivots"),
            scatter_root=saved["scatter_root"],
        )
        basis = saved["span"]
    location, span = Location(shift, scale, mean, count, length), RowSpan(basis, saved.row("noise"))
    fit = Factorization(location, root, saved["rank"], span, saved.get("shrinkage"))
    return Whitener(
        _factorization=fit,
        _rotation=saved.get("rotation"),
        _origin=saved.row_parts("origin") if "origin" in saved else (),
        _k=saved.stored("n_axes"),
        _from_moments=bool(saved.stored("from_moments")),
        columns=saved.columns,
    )


def _manifold_values(model: ManifoldClassifier) -> Values:
    manifolds, noise, nested = model._manifolds, model._noise, model._nested
    inner, outer = np.where(nested < 0, -1, np.divmod(nested, model._dims.shape[-1]))
    estimate = noise and noise.estimate
    return {
        "offsets": stacked(manifolds.offsets, 2),
        "axes": manifolds.axes,
        "nuisance_axes": model._nuisance[..., 0, :, :],
        "dims": model._dims,
        "inner_manifold": inner,
        "outer_manifold": outer,
        "whitening": manifolds.whiten,
        "covariance_root": noise and noise.root,
        "log_det": noise and noise.log_det,
        "repeats": noise and noise.repeats,
        "df": estimate and estimate.df[..., 0],
        "estimated_variables": estimate and estimate.variables[..., 0],
        "class_covariances": manifolds.log_det is not None,
        "from_constraints": model._constrained,
        "columns": labels_of(model.columns),
    }


def _manifold_classifier(saved: Quantities) -> ManifoldClassifier:
    be, dims, inner = saved.be, saved["dims"], saved["inner_manifold"]
    own, nuisance = bool(saved.stored("class_covariances")), saved["nuisance_axes"][..., None, :, :]
    whiten, noise, estimate = None, None, None
    if "df" in saved:
        estimate = Estimate(saved["df"][..., None], saved["estimated_variables"][..., None])
    if own or "covariance_root" in saved:
        whiten = saved["whitening"]
        noise = Noise(saved["covariance_root"], saved["log_det"], saved["repeats"], estimate)
    arrays = saved.parts("offsets"), whiten, noise and noise.root, saved["axes"], nuisance
    return ManifoldClassifier._of_fields(
        _manifolds=assemble(be, *arrays, own_covariances=own),
        _nuisance=nuisance,
        _dims=dims,
        _nested=be.xp.where(inner < 0, inner, inner * dims.shape[-1] + saved["outer_manifold"]),
        _noise=noise,
        _constrained=bool(saved.stored("from_constraints")),
        columns=saved.columns,
    )


def _population_values(model: PopulationClassifier) -> Values:
    fit, means = model._fit, model._fit.means
    whiten, root, wide = to_maps(HOST, fit.covariance)
    values = {
        "means": stacked(means.observed, 2),
        "counts": means.counts,
        "mean_covariances": means.covariances,
        "fitted_means": stacked(means.fitted, 2),
        "leverage": means.leverage,
        "hat_root": means.hat_root,
        "error_root": means.error_root,
        "undetermined": means.undetermined if np.any(means.undetermined) else None,
        "whitening": whiten,
        "covariance_root": root,
        "df": fit.df,
        "whitener_df": model._whitener_df,
        "shrinkage": fit.covariance.shrinkage,
        "null_axes": fit.null_space and fit.null_space.axes,
        "null_rounding": fit.null_space and fit.null_space.rounding_bound,
        "invalid": model._invalid,
        "classes": labels_of(*model._labels),
        "columns": labels_of(model.columns),
    }
    if wide is None:
        return values
    scale, blocks = wide
    scale = np.where(blocks.length > 0, scale, 1.0)  # a variable that has no part here needs none
    return values | {"scale": scale[..., 0, :]} | _wide_values(blocks)


def _population_classifier(saved: Quantities) -> PopulationClassifier:
    be, df, classes = saved.be, saved.get("df"), saved.stored("classes")
    wide, null_space = None, None
    if "correlation_root" in saved:
        wide = saved.row("scale"), _wide_root(saved)
        maps = saved.get("whitening"), saved.get("covariance_root")
    else:
        maps = saved["whitening"], saved["covariance_root"]
    if "null_axes" in saved:
        null_space = WithinNullSpace(saved["null_axes"], saved["null_rounding"])
    means = Means(
        observed=saved.parts("means"),
        counts=saved["counts"],
        covariances=saved.get("mean_covariances"),
        fitted=saved.parts("fitted_means"),
        leverage=saved["leverage"],
        hat_root=saved.get("hat_root"),
        error_root=saved.get("error_root"),
        undetermined=saved.get("undetermined"),
    )
    covariance = from_maps(be, *maps, wide, saved.get("shrinkage"))
    return PopulationClassifier._of_fields(
        _fit=prepare_fit(be, covariance, df, null_space, means),
        _invalid=saved["invalid"],
        _labels=ClassLabels(tuple(classes["values"]), classes["dtype"]),
        _whitener_df=saved.get("whitener_df"),
        columns=saved.columns,
    )


def _discriminant_values(model: Discriminant) -> Values:
    return {
        "mean": stacked_rows(model._mean),
        "scalings": model.scalings,
        "eigenvalues": model.eigenvalues,
        "scores": model.scores,
        "rank": model.rank,
        "shrinkage": model._shrinkage,
        "classes": labels_of(model._classes),
        "columns": labels_of(model.columns),
    }


def _discriminant(saved: Quantities) -> Discriminant:
    return Discriminant(
        eigenvalues=saved["eigenvalues"],
        scores=saved["scores"],
        scalings=saved["scalings"],
        rank=saved["rank"],
        _mean=saved.row_parts("mean"),
        _classes=tuple(saved.stored("classes")["values"]),
        columns=saved.columns,
        _shrinkage=saved.get("shrinkage"),
    )


def _robust_values(model: RobustFit) -> Values:
    return {**_whitener_values(model.whitener), "support": model.support, "inliers": model.inliers}


def _robust_fit(saved: Quantities) -> RobustFit:
    return RobustFit(saved["support"], saved["inliers"], _whitener(saved))


def _moments_values(model: Moments) -> Values:
    levels, quality = model._levels.stack(HOST), model._quality
    return {
        "counts": levels.weight[..., 0, 0],
        "mean_decays": levels.mean_decay[..., 0, 0],
        "shifts": levels.shift[..., 0, :],
        "mean_remainders": levels.mean[..., 0, :],
        "covariance_roots": levels.root,
        "rounding": quality.rounding[..., 0, :],
        "updates": np.asarray(model._levels.updates % model._levels.cycle),
        "omitted": quality.omitted,
        "invalid": quality.invalid,
        "columns": labels_of(model.columns),
    }


def _moments(saved: Quantities) -> Moments:
    be, root, weight = saved.be, saved["covariance_roots"], saved["counts"][..., None, None]
    shift, *rest = split(be, (saved.stored("shifts")[..., None, :],), saved.dtype)
    mean = total((saved.row("mean_remainders"), *rest))
    # Format 1 did not tell decay from frequencies.
    decay = be.xp.ones_like(weight)
    if "mean_decays" in saved:
        decay = saved["mean_decays"][..., None, None]
    stack = Sample(weight, shift, mean, root, be.xp.zeros_like(root), decay)
    return Moments(
        Levels.of_stack(stack, saved.stored("updates"), saved.stored("counts")),
        Quality(saved.row("rounding"), saved["omitted"], saved["invalid"]),
        saved.columns,
    )


class _Conversion(NamedTuple):
    values: Callable[[Any], Values]  # of a model that holds NumPy arrays; None for an absent key
    model: Callable[[Quantities], Any]


MODELS: dict[Any, _Conversion] = {
    Whitener: _Conversion(_whitener_values, _whitener),
    ManifoldClassifier: _Conversion(_manifold_values, _manifold_classifier),
    PopulationClassifier: _Conversion(_population_values, _population_classifier),
    Discriminant: _Conversion(_discriminant_values, _discriminant),
    RobustFit: _Conversion(_robust_values, _robust_fit),
    Moments: _Conversion(_moments_values, _moments),
}


def contents_of(model: Any) -> Contents:
    kind = next((kind for kind in MODELS if isinstance(model, kind)), None)
    if kind is None:
        names = ", ".join(kind.__name__ for kind in MODELS)
        raise TypeError(f"`model` must be one of {names}; got {type(model).__name__}.")
    if hasattr(model, "compute"):  # the fit of a Dask array
        model = model.compute()
    return Contents(kind.__name__, MODELS[kind].values(map_record(_to_numpy, model)))


def model_of(contents: Contents, like: Any) -> Any:
    """The model, on the library and device of `like`."""
    be, kind = backend_of(like), next(kind for kind in MODELS if kind.__name__ == contents.model)
    model = MODELS[kind].model(Quantities(be, contents))
    return map_record(lambda array: be.on_device_of(like, array), model)


def _to_numpy(array: Array) -> Array:
    be = backend_of(array)
    if be.is_traced(array):
        raise TypeError(
            "A traced model has no values to save. Return it from jit, vmap or grad, and save it "
            "outside."
        )
    return be.to_numpy(array)
