"""The linear model: bases for the covariates, the hypothesis and what the covariates leave of x."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from .._backend import Array, Backend, Tree, staged
from .._core.basis import Orientation, basis
from .._core.tolerances import Tolerance
from .._inputs.arrays import Received
from .._inputs.checks import either, tolerance_for
from .._inputs.data import DataSets
from .._inputs.labels import Groups
from .angles import live_columns
from .arguments import Side, as_count, cleared, for_each, indicators, read_side, receive_side
from .arrangements import permutations, read_strata, require_mixing
from .column_sets import Piece
from .criteria import Dimensions, criterion, observed_score
from .hypothesis import Fit, LinearTest, Model, Options, run_test


def fit_and_test(
    x: Received,
    effect: Groups | Received,
    labels: Any,
    covariates: Any,
    strata: Any,
    test: str,
    options: Options,
) -> LinearTest:
    """Test groups, read from `labels`, or numeric predictors, after any covariates."""
    n = x.shape[-2]
    others: dict[str, Any] = {"strata": strata}
    if isinstance(effect, Groups):
        name, columns = "groups", [effect.codes[..., None]]
        others[name] = labels
    else:
        name, columns = "predictors", list(effect.parts)
        others[name] = effect
    batches = {name: tuple(columns[0].shape[:-2])}
    nuisance = None if covariates is None else receive_side(covariates, "covariates", n)
    if nuisance is not None and nuisance.shape[-1] == 0:
        nuisance = None
    if nuisance is not None:
        others["covariates"], batches["covariates"] = nuisance, nuisance.shape[:-2]
    arrays = [*columns, *(nuisance.parts if nuisance else ())]
    codes = read_strata(strata, n)

    def build(data: DataSets) -> Model:
        be = data.be
        if isinstance(effect, Groups):
            # Indicators are exact, whatever `rtol` says of the responses.
            tested = Side(indicators(data, effect), tolerance_for(be, data.x.dtype, None))
        else:
            tested = read_side(data, effect, name, options.rtol)
        known = None if nuisance is None else read_side(data, nuisance, "covariates", options.rtol)
        design = _Design(data, tested, known, test, options.n_resamples > 0)
        design.require_effect(name)
        if options.n_resamples:
            require_mixing(columns, codes, name)
        return Model(
            design.fit,
            lambda rows, draws: permutations(be, arrays, codes, rows, options.n_resamples, draws),
            test,
            design.nuisance,
            design.joined.values.shape[0] == 1,
        )

    return run_test(x, others, batches, options, build)


def _join(be: Backend, first: Side | None, second: Side) -> Side:
    """Two tables side by side."""
    if first is None:
        return second
    xp, sides = be.xp, (first, second)
    b = second.values.shape[0] if first.values.shape[0] == 1 else first.values.shape[0]
    values = [xp.broadcast_to(side.values, (b, *side.values.shape[1:])) for side in sides]
    stored = [
        level
        for values, tolerance, _ in sides
        for level in tolerance.stored * (values.shape[-1] // len(tolerance.stored))
    ]
    tolerance = first.tolerance._replace(stored=tuple(stored))
    return Side(xp.concat(values, axis=-1), tolerance, either(first.missing, second.missing))


@dataclass
class _Design:
    data: DataSets
    tested: Side
    covariates: Side | None
    test: str
    resampled: bool

    @property
    def nuisance(self) -> int:
        return 0 if self.covariates is None else self.covariates.values.shape[-1]

    @cached_property
    def joined(self) -> Side:
        return _join(self.data.be, self.covariates, self.tested)

    @cached_property
    def on_all_rows(self) -> Tree:
        return self._basis(self.joined.values, None)

    def _basis(self, values: Array, weights: Array | None) -> Tree:
        """The covariates' basis and then what the hypothesis adds, and the rank of each."""
        be = self.data.be
        found = basis(be, values, weights, tolerance=self.joined.tolerance, follow="variables")
        return _with_ranks(be, found.z, weights, nuisance=self.nuisance)

    def require_effect(self, name: str) -> None:
        """Refuse a design that tests nothing. One that does so only in some data sets gives NaN."""
        be, xp, data = self.data.be, self.data.be.xp, self.data
        values = self.joined.values
        if data.x.shape[0] == 0 or (data.invalid is not None and be.any(~data.invalid) is not True):
            return
        if data.weights is None:
            ranks = self.on_all_rows[2]
        elif be.is_lazy(values, data.weights):
            return
        else:
            # Rows that were omitted still count, unless the design itself lacks their values.
            rows = data.weights > 0
            if data.omitted is not None:
                rows = rows | data.omitted[:, :, None]
            if self.joined.missing is not None:
                rows = rows & ~self.joined.missing[:, :, None]
            if values.shape[0] == 1:
                rows = xp.any(rows, axis=0, keepdims=True)
            ranks = self._basis(xp.where(rows, values, 0.0), xp.astype(rows, values.dtype))[2]
        if be.any(ranks > 0) is not False:
            return
        if self.covariates is not None:
            raise ValueError(
                f"`{name}` are confounded with `covariates`: after those, nothing of them is left "
                "to test. Drop the covariates that determine them."
            )
        raise ValueError(
            "`groups` holds a single group among the rows that count. Keep rows of at least two."
            if name == "groups"
            else "`predictors` are constant, so there is nothing to test. Give one that varies."
        )

    def fit(self, piece: Piece) -> Fit:
        data = piece.data
        be, xp, weights = data.be, data.be.xp, data.weights

        def own(array: Array) -> Array:
            return array if array.shape[0] == 1 else piece.spread(array)

        if weights is None:
            design, taken, tested = map(own, self.on_all_rows)
        else:
            design, taken, tested = self._basis(for_each(data, own(self.joined.values)), weights)
        known = None if self.covariates is None else for_each(data, own(self.covariates.values))
        (b, n, p), q = data.x.shape, design.shape[-1]
        options: dict[str, Any] = {"covariates": self.covariates, "tolerance": data.tolerance}
        z, rank, blur = be.map_blocks(
            partial(_responses, be, **options),
            (data.x, known, weights),
            cost=n * (p + self.nuisance) // 32,
        )
        data.settle(rank, saturation=False)
        z = cleared(data, z)
        rank = xp.astype(rank, z.dtype)
        tested = xp.broadcast_to(tested, (b,))
        size = Dimensions(rank, tested, data.count[:, 0, 0] - 1 - taken - tested)

        score = be.map_blocks(
            partial(observed_score, be, test=criterion(self.test)),
            (
                z,
                xp.broadcast_to(design[:, :, self.nuisance :], (b, n, q - self.nuisance)),
                weights,
                rank > tested,
            ),
            cost=n * (z.shape[-1] + q) // 4,
        )
        return Fit(score, size, *((z, blur, design) if self.resampled else (None, None)))


@staged
def _with_ranks(be: Backend, z: Array, weights: Array | None, *, nuisance: int) -> Tree:
    live = live_columns(be, z, weights)
    return z, as_count(be, live[:, :nuisance], z.dtype), as_count(be, live[:, nuisance:], z.dtype)


def _responses(
    be: Backend,
    x: Array,
    known: Array | None,
    weights: Array | None,
    *,
    covariates: Side | None,
    tolerance: Tolerance,
) -> Tree:
    """The basis of what `x` adds to the `known` columns, its rank and its blur.

    One factorisation of both decides that rank: a residual on its own could pass its rounding
    off as a dimension.
    """
    follow: Orientation = "any"
    if covariates is not None:
        x, tolerance, _ = _join(be, Side(known, covariates.tolerance), Side(x, tolerance))
        follow = "variables"
    z, rank, blur = basis(be, x, weights, tolerance=tolerance, follow=follow, with_blur=True)
    b, _, p = x.shape
    rank = be.full((b,), p) if rank is None else rank
    if known is not None:
        z, rank = _after_covariates(be, z, rank, weights, nuisance=known.shape[-1])
    return z, rank, be.full((b,), 0.0, x.dtype) if blur is None else blur


@staged
def _after_covariates(
    be: Backend, z: Array, rank: Array, weights: Array | None, *, nuisance: int
) -> Tree:
    xp, z = be.xp, z[:, :, nuisance:]
    live = live_columns(be, z, weights)
    if z.shape[2] >= z.shape[1]:  # wide: keep the few columns that are not zero
        order = xp.argsort(xp.astype(~live, xp.int8), axis=-1, stable=True)
        z = xp.take_along_axis(z, order[:, None, : max(z.shape[1] - 1, 1)], axis=-1)
    return z, xp.where(rank < 0, rank, xp.astype(xp.count_nonzero(live, axis=-1), rank.dtype))
