"""What a `PopulationClassifier` holds. All that does not depend on new rows is computed here."""

from typing import NamedTuple

from ..._backend import Array, Backend, backend_of, jit
from ..._core.factorization import Factorization
from ..._core.parts import Parts, difference
from ..._core.row_span import RowSpan
from ..._core.triangular import Triangular
from ..._inputs.new_rows import NewRows
from ..._pooled.null_space import WithinNullSpace
from ..manifolds.prepared import Manifolds, centre_of, screen_of
from .designs import Means


class Populations(NamedTuple):
    """Every array has the whole batch shape. The first three fields are those of `Pooled`."""

    covariance: Factorization
    df: Array | None
    null_space: WithinNullSpace | None
    means: Means
    points: Manifolds
    """The fitted means as manifolds with no axes, in the coordinates of `whitened_if_wide`."""


@jit
def prepare_fit(
    be: Backend,
    covariance: Factorization,
    df: Array | None,
    null_space: WithinNullSpace | None,
    means: Means,
) -> Populations:
    """Add the whitening matrix and the screen to a fit."""
    offsets = whitened_if_wide(be, means.fitted, covariance, means)
    whiten = covariance.whitening(be)[..., None, :, :] if covariance.root.is_dense else None
    *batch, c, p = offsets[0].shape
    axes = be.full((*batch, c, p if whiten is None else whiten.shape[-1], 0), 0.0, offsets[0].dtype)
    screen = screen_of(be, *be.stop_gradient((offsets, whiten, axes, axes)))
    points = Manifolds(offsets, whiten, axes, axes.mT, None, screen)
    return Populations(covariance, df, null_space, means, points)


def whitened_if_wide(be: Backend, x: Parts, covariance: Factorization, means: Means) -> Parts:
    """The rows as they are; or whitened, if the covariance is too wide for a whitening matrix."""
    if covariance.root.is_dense:
        return x
    return (covariance.whiten_differences(be, difference(be, x, centre_of(be, means.fitted))),)


def moved_fit(rows: NewRows, fit: Populations) -> Populations:
    """What scoring needs of a fit, in the library and dtype of the rows."""
    if rows.matches_model and not rows.batch:
        return fit
    covariance = fit.covariance
    if rows.missing is None and covariance.root.is_dense:
        covariance = covariance._replace(
            root=Triangular(covariance.transform, None), span=RowSpan()
        )
    means = fit.means._replace(observed=(), fitted=(), covariances=None)
    covariance, df, null_space, means = rows.moved((covariance, fit.df, fit.null_space, means))
    means = means._replace(fitted=rows.moved_exactly(fit.means.fitted))
    if rows.missing is not None:
        means = means._replace(observed=rows.moved_exactly(fit.means.observed))
    own = fit.means.counts
    if rows.be.xp.finfo(rows.dtype).bits == backend_of(own).xp.finfo(own.dtype).bits:
        return Populations(covariance, df, null_space, means, rows.moved(fit.points))
    # A screen is only as precise as the dtype in which it was computed.
    return prepare_fit(rows.be, covariance, df, null_space, means)
