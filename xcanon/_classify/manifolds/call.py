"""The rows of one call on a set of manifolds: checked, broadcast, and flattened for the core."""

import math
from typing import Any, NamedTuple

from ..._backend import Array, Backend, DType, Tree, backend_of, common_backend
from ..._core.parts import Parts, split
from ..._inputs.arrays import Received, working_type
from ..._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_memory,
    either,
    flatten_tree,
    require,
)
from ..._inputs.new_rows import flatten_rows, mark, move, read_rows, with_row_axis
from .prepared import Manifolds


class Call(NamedTuple):
    """Rows and manifolds in the library and dtype of the rows."""

    be: Backend
    x: Parts  # (n, p) for one set of manifolds, else (b, n, p)
    manifolds: Manifolds
    batch: Index
    shape: Index  # of a result with one value for each row: the batch, then any axis for rows
    bad: Array | None  # of that shape: rows that are not finite, or whose manifolds are invalid
    own: Index  # the batch of the classifier

    def flat(self, array: Array) -> Array:
        """One value for each row, laid out like `x`."""
        xp = self.be.xp
        return xp.reshape(xp.broadcast_to(array, self.shape), self.x[0].shape[:-1])

    def fitted(self, tree: Tree) -> Tree:
        """More of the classifier's arrays, laid out like `manifolds`."""
        moved = move(self.be, tree, self.x[0].dtype)
        return flatten_tree(self.be, moved, self.own, self.batch) if self.own else moved

    def for_rows(self, array: Array) -> Array:
        """Values ``(..., c)``, lined up with a result for each row and manifold."""
        return array if self.shape == self.batch else array[..., None, :]

    def unflat(self, result: Array) -> Array:
        """A result laid out like `x`, with the caller's leading axes."""
        return self.be.xp.reshape(result, (*self.shape, *result.shape[self.x[0].ndim - 1 :]))

    def finish(self, result: Array, value: float = math.nan) -> Array:
        """The same, with `value` for the bad rows."""
        return mark(self.be, self.unflat(result), self.bad, value)


def read_call(
    x: Received,
    manifolds: Manifolds,
    invalid: tuple[Array | None, ...],
    nan_policy: NanPolicy,
    *,
    name: str = "x",
    width: int = 1,
    **others: Received | None,
) -> Call:
    """Check rows ``(..., n, p)`` or ``(p,)``, each of which is to have `width` results.

    `invalid` holds flags ``(...)`` for the sets of manifolds that can give no result. `others` are
    the call's other arrays, of which `labels` has one entry for each row.
    """
    fitted, p = tuple(manifolds.axes.shape[:-3]), manifolds.axes.shape[-2]
    given = {key: value.parts for key, value in {name: x, **others}.items() if value is not None}
    be, labels = common_backend(**given, classifier=manifolds.axes), others.get("labels")
    xp, dtype, single = be.xp, working_type(be, x), len(x.shape) == 1
    batch = broadcast_batches(**{name: x.shape[:-2]}, classifier=fitted)
    shape = (*batch, *x.shape[-2:-1])
    if labels is not None:
        if not single and labels.shape[-1:] not in ((), (1,), shape[-1:]):
            raise ValueError(
                f"`labels` must have shape (..., {shape[-1]}), one for each row of `x`; "
                f"got {labels.shape}."
            )
        shape = broadcast_batches(x=shape, labels=labels.shape)
        batch = shape if single else shape[:-1]
    x = with_row_axis(x, p)
    with be.context():
        manifolds = _moved(be, manifolds, dtype)
        check_memory(be, manifolds.axes, (*shape, width), "A result", "Pass fewer rows at a time.")
        parts, bad = read_rows(be, x, name, dtype, p, nan_policy)
        bad = either(bad, *(be.asarray(flags)[..., None] for flags in invalid if flags is not None))
        if bad is not None:
            bad = xp.reshape(xp.broadcast_to(bad, (*batch, x.shape[-2])), shape)
        parts = flatten_rows(be, parts, batch, together=not fitted)
        if fitted:
            manifolds = flatten_tree(be, manifolds, fitted, batch)
    return Call(be, parts, manifolds, batch, shape, bad, fitted)


def _moved(be: Backend, own: Manifolds, dtype: DType) -> Manifolds:
    """The manifolds in the library and dtype of a call, with every digit of their offsets."""
    manifolds = move(be, own, dtype)._replace(offsets=split(be, own.offsets, dtype))
    if own.screen is None:
        return manifolds
    screen = manifolds.screen._replace(centre=split(be, own.screen.centre, dtype))
    return manifolds._replace(screen=screen)


def read_labels(be: Backend, given: Received, c: int) -> Array:
    """Indices of manifolds on `be`. Those of -1 and -2 name none."""
    labels: Any = given.parts[0]
    source = backend_of(labels)
    if 0 not in given.shape and not source.xp.isdtype(labels.dtype, "integral"):
        raise TypeError(f"`labels` must be integers, as `predict` gives; got dtype {labels.dtype}.")
    with source.context():
        labels = source.xp.astype(labels, source.arange(0).dtype)
        require(
            source,
            (labels < -2) | (labels >= c),
            lambda at: (
                f"`labels` holds {int(source.to_numpy(labels)[at])}, and there are {c} "
                f"manifolds. Use 0 to {c - 1}, or -1 for none."
            ),
        )
    return be.asarray(labels)
