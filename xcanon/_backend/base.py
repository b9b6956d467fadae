"""What the mathematics asks of an array library, with defaults from the Array API alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .trees import Array, DType, Tree, leaves, tree_map

ON_HOST = "a law or p-value that is computed on the host"
"""What an error calls a result of `Backend.call_on_host`."""


class Limits(NamedTuple):
    """The thresholds of the fast path, which its kernels share."""

    one_pass: float  # largest estimate of κ² at which one Cholesky pass is accurate enough
    drift: float  # largest ratio of the sum of squares about the shift to that about the mean
    floor: float  # smallest sum of squares that underflow has not touched
    rtol: float  # take the fallback unless rtol * |diag(centred lengths) T| < 1 ...
    rounding: float  # ... and rounding * |diag(uncentred lengths) T| < 1
    tie: float  # rounding of a row's coordinates, over their size
    tie_cap: float  # no row is a tie whose residual exceeds tie_cap / sqrt(n)
    clear: float  # a pivot is surely no tie if its squared residual is this many times the noise
    computed: float  # takes the place of `rounding` for a column that has a `reg_covar`
    many: int  # from this p on, κ² is bounded by a Frobenius norm and not by a trace


class RowMap(NamedTuple):
    """The map ``((x - shift) * scale - mean) @ matrix + offset``. None leaves a step out."""

    shift: Array | None = None
    scale: Array | None = None
    mean: Array | None = None
    matrix: Array | None = None
    offset: Array | None = None  # only where the rows themselves are the result


class Backend:
    """One array library on one device. Subclasses override what their library does better.

    Functions handed to `jit`, `custom_jvp` and `recompute_where` are called as
    ``function(backend, *arrays, **options)``: arrays are trees and options are hashable.
    """

    differentiable = False
    """Whether the library can differentiate results."""
    compiles = False
    """Whether each new shape costs a compilation, and arrays cannot be written to."""
    block_size = 2**22
    """Array elements that one block of `map_blocks` should touch."""
    kernels: ClassVar[dict[str, Callable[..., Tree]]] = {}
    """Each has the name and the arguments of its twin, the portable step with the same result."""

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp = xp
        self.device = device

    def kernel(self, name: str, *arrays: Tree, **options: Any) -> Tree:
        """The result of the kernel of this name; None if there is none, or it leaves the work."""
        kernel = self.kernels.get(name)
        return None if kernel is None else kernel(self, *arrays, **options)

    # Arrays

    def context(self) -> AbstractContextManager[Any]:
        """The settings under which the core runs. It meets NaN and overflow on purpose."""
        return np.errstate(all="ignore")

    def call(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        """Run a public function on the arguments as the user passed them."""
        with self.context():
            return function(*arguments, **options)

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        """Move a number, a list or a NumPy array to this library and device."""
        return self.xp.asarray(value, dtype=dtype, device=self.device)

    def on_device_of(self, like: Array, array: Array) -> Array:
        """An array that this back end made, on the device of `like`."""
        return array

    def overwrite(self, array: Array, flags: Array, value: float) -> Array:
        """`array`, which the caller gives up, with `value` where the flags broadcast to it."""
        return self.xp.where(flags, value, array)

    def to_numpy(self, array: Array) -> Array:
        """Copy to the host, for error messages and printing."""
        return np.from_dlpack(array, device="cpu")

    def float_type(self, bits: int | None = None) -> DType:
        """The floating dtype nearest to `bits` wide, or the library's default."""
        if bits is None:
            return self.asarray(0.0).dtype
        return self.xp.float64 if bits > 32 else self.xp.float32

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def on_host(self, array: Array) -> bool:
        """Whether results computed from `array` take up the host's memory at once."""
        return str(self.device).lower().startswith("cpu")

    # Values

    def is_traced(self, *arrays: Tree) -> bool:
        """Whether results computed from these arrays have no values to look at."""
        return False

    def is_differentiated(self, *arrays: Tree) -> bool:
        """Whether a derivative in one of these arrays may be asked for. They may have values."""
        return self.is_traced(*arrays)

    def is_sharded(self, *arrays: Tree) -> bool:
        """Whether one of these arrays may be split among devices."""
        return False

    def any(self, flags: Array) -> bool | None:
        """Whether any flag is set, or None if that cannot be known yet."""
        return bool(self.xp.any(flags))

    def note_failure(self, flags: Array) -> None:
        """Under a trace, make the gradient NaN where these flags would be an error outside one.

        Their leading axes are the batch axes, as the caller gave them.
        """

    def all_in_each(self, flags: Array) -> Array:
        """Whether all flags are set, for each matrix of a stack."""
        return self.xp.all(flags, axis=(-2, -1))

    def optimization_barrier(self, tree: Tree) -> Tree:
        """Stop a compiler from merging these arrays with other constants, which would round."""
        return tree

    # Compilation and derivatives

    def jit(self, function: Callable[..., Tree], *arrays: Tree, **options: Any) -> Tree:
        """Call `function`, as one compiled program where the library has them."""
        return function(self, *arrays, **options)

    def custom_jvp(
        self,
        function: Callable[..., Tree],
        rule: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        """Call `function`, with derivative ``rule(backend, arrays, tangents, result, **options)``.

        The rule returns a tree like the result, with None for each array that is constant.
        """
        return function(self, *arrays, **options)

    def with_derivative_of(
        self,
        function: Callable[..., Tree],
        twin: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        """Call `function`, but differentiate `twin`, a smooth formula for the same thing."""
        return function(self, *arrays, **options)

    def shortcut(
        self, function: Callable[..., Tree], formula: Callable[..., Tree], *arrays: Tree
    ) -> Tree:
        """`with_derivative_of` an accurate `formula`. If that runs, it may give the value."""
        return self.with_derivative_of(function, formula, *arrays)

    def without_intermediates(self, function: Callable[[], Any]) -> Any:
        """``function()``, which a backward pass outside a trace runs again instead of keeping."""
        return function()

    def stop_gradient(self, tree: Tree) -> Tree:
        """The same values, with no derivative."""
        return tree

    def without_derivative(self, result: Tree, sources: Tree, what: str) -> Tree:
        """`result`, marked as depending on `sources` in a way that has no derivative.

        A gradient that needs one raises an error that names `what`, and other gradients pass.
        Forward mode cannot know which results will be used, so there the tangent is NaN.
        """
        return result

    def elementwise(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """`jit` for an elementwise function, differentiable even if it uses `loop_while`."""
        return function(self, *arrays)

    # Control flow

    def if_any(
        self,
        flags: Array,
        otherwise: Tree,
        function: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        """``function(self, *arrays)``, or `otherwise` if no flag is set. Differentiable.

        `function` sees the whole batch, and must be right for the entries with no flag too.
        """
        return function(self, *arrays, **options) if self.any(flags) else otherwise

    def loop(self, count: int, step: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
        """Run ``state = step(index, state)``; the index may be an array."""
        for index in range(count):
            state = step(index, state)
        return state

    def scan(self, step: Callable[[Tree, Tree], Tree], state: Tree, arrays: Tree) -> Array:
        """Run ``state, result = step(state, entries)`` along the first axis; stack the results."""
        results = []
        for index in range(leaves(arrays)[0].shape[0]):
            state, result = step(state, tree_map(itemgetter((index, ...)), arrays))
            results.append(result)
        return self.xp.stack(results)

    def loop_while(
        self, unfinished: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree
    ) -> Tree:
        """Run ``state = step(state)`` while any flag of ``unfinished(state)`` is set."""
        while self.any(unfinished(state)):
            state = step(state)
        return state

    def map_range(
        self, function: Callable[[Any], Tree], count: int, *, has_rules: bool = False
    ) -> Tree:
        """Stack ``function(index)`` along a new last axis; the index may be an array.

        `has_rules` says that the function's second derivatives need a rule from `custom_jvp`.
        """
        results = [function(index) for index in range(count)]
        return tree_map(lambda *parts: self.xp.stack(parts, axis=-1), *results)

    def map_blocks(
        self,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        *,
        axis: int = 0,
        cost: int,
        at_least: int = 1,
    ) -> Tree:
        """Apply `function` to blocks of `arrays` along `axis`, and join its results along it.

        `cost` is the number of elements touched per index, and `at_least` the shortest block
        worth having. A result may be shorter than its block, by a ratio that is the same for
        all full blocks.
        """
        blocks = self._blocks(arrays, axis, cost, at_least)
        if len(blocks) <= 1:
            return function(*arrays)
        results = [function(*block) for block in blocks]
        return tree_map(lambda *parts: self.xp.concat(parts, axis=axis), *results)

    def has_kernels_for(self, x: Array) -> bool:
        """Whether the engine's kernels take all of `x` at once, and share it out themselves."""
        return False

    def blockwise(self, x: Array) -> AbstractContextManager[Any]:
        """A context for several passes over `x` in blocks, with only small steps between them."""
        return nullcontext()

    def _blocks(self, arrays: Tree, axis: int, cost: int, at_least: int) -> list[Tree]:
        length = leaves(arrays)[0].shape[axis]
        size = max(self.block_size // max(cost, 1), at_least)
        if length <= size:
            return [arrays]
        before = (slice(None),) * axis
        spans = [(*before, slice(at, min(at + size, length)), ...) for at in range(0, length, size)]
        return [tree_map(lambda array, span=span: array[span], arrays) for span in spans]

    def map_entries(
        self,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        shared: tuple[Tree, ...] = (),
        **options: Any,
    ) -> Tree:
        """``function(self, *arrays, *shared)``, which a compiler may take in blocks.

        `arrays` and the results run along their first axis. There is no derivative.
        """
        return function(self, *arrays, *shared, **options)

    def recompute_where(
        self,
        flags: Array,
        results: Tree,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        shared: tuple[Tree, ...] = (),
        **options: Any,
    ) -> Tree:
        """Replace the flagged entries of `results` with ``function(self, *arrays, *shared)``.

        `flags`, `results` and `arrays` run along their first axis, and `function` sees only
        flagged entries. `results` may be overwritten.
        """
        chosen = self.xp.nonzero(flags)[0]
        if chosen.shape[0] == 0:
            return results
        if chosen.shape[0] == flags.shape[0]:
            return function(self, *arrays, *shared, **options)
        arrays = tree_map(lambda array: self._gather(array, chosen), arrays)
        recomputed = function(self, *arrays, *shared, **options)
        return tree_map(
            lambda old, new: self._scatter(old, chosen, flags, new), results, recomputed
        )

    def _gather(self, array: Array, chosen: Array) -> Array:
        return self.xp.take(array, chosen, axis=0)

    def _scatter(self, old: Array, chosen: Array, flags: Array, new: Array) -> Array:
        # The standard has no assignment by index.
        xp = self.xp
        place = xp.maximum(xp.cumulative_sum(xp.astype(flags, chosen.dtype)) - 1, chosen[0] * 0)
        flags = xp.reshape(flags, (-1,) + (1,) * (old.ndim - 1))
        return xp.where(flags, xp.take(new, place, axis=0), old)

    # Linear algebra on stacks. One bad matrix never raises, nor touches another's result.

    def squares(self, array: Array, axis: int = -1) -> Array:
        """The sum of squares along a negative axis."""
        return self.xp.sum(array * array, axis=axis)

    def mapped(self, x: Array, row_map: RowMap) -> Array:
        """The rows of `x` under the map."""
        shift, scale, mean, matrix, offset = row_map
        y = x if shift is None else x - shift
        y = y if scale is None else y * scale
        y = y if mean is None else y - self.optimization_barrier(mean)
        y = y if matrix is None else self.product(y, matrix)
        return y if offset is None else y + offset

    def column_sums(self, rows: Array) -> Array:
        """The sum of the rows of each matrix, ``(..., 1, p)``. A product is NumPy's fastest way."""
        return self.full((1, rows.shape[-2]), 1.0, rows.dtype) @ rows

    def product(self, left: Array, right: Array) -> Array:
        """``left @ right`` for one dtype, where there may be very many tiny matrices."""
        return left @ right

    def diagonal(self, matrix: Array) -> Array:
        """The diagonal of each square matrix."""
        return self.xp.linalg.diagonal(matrix)

    def take_rows(self, rows: Array, indices: Array) -> Array:
        """Rows ``(b, k)`` of each ``(b, n, p)`` matrix. The indices lie from 0 to n - 1."""
        return self.xp.take_along_axis(rows, indices[:, :, None], axis=1)

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        """Upper triangular R with ``R.mT @ R = gram``, and its inverse, not finite on failure."""
        # Elimination takes [gram, I] to [R, inv(R).mT].
        xp, size = self.xp, gram.shape[-1]
        index = self.arange(size)[:, None]

        def eliminate(j: int, table: Array) -> Array:
            row = table[..., j, :] / xp.sqrt(table[..., j, j])[..., None]
            below = table - row[..., :size, None] * row[..., None, :]
            return xp.where(index > j, below, xp.where(index == j, row[..., None, :], table))

        identity = xp.broadcast_to(self.eye(size, gram.dtype), gram.shape)
        table = self.loop(size, eliminate, xp.concat([gram, identity], axis=-1))
        return xp.where(index <= index.mT, table[..., :size], 0.0), table[..., size:].mT

    def invert_upper(self, upper: Array) -> Array:
        """The inverse of an upper triangular matrix, not finite if it is singular."""
        xp, size = self.xp, upper.shape[-1]
        index = self.arange(size)[:, None]

        def substitute(step: int, inverse: Array) -> Array:
            j = size - 1 - step
            row = (inverse[..., j, :] / upper[..., j, j][..., None])[..., None, :]
            above = inverse - upper[..., j][..., None] * row
            return xp.where(index < j, above, xp.where(index == j, row, inverse))

        return self.loop(
            size, substitute, xp.broadcast_to(self.eye(size, upper.dtype), upper.shape)
        )

    def qr_r(self, matrix: Array) -> Array:
        """R of the reduced QR factorisation."""
        return self.xp.linalg.qr(matrix)[1]

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        """Singular values, descending, and right singular vectors as columns. Finite input only."""
        _, values, rows = self.xp.linalg.svd(matrix, full_matrices=False)
        return values, rows.mT

    def singular_values(self, matrix: Array) -> Array:
        """Singular values, descending and differentiable. Finite input only."""
        return self.xp.linalg.svdvals(matrix)

    def eigh(self, symmetric: Array) -> tuple[Array, Array]:
        """Eigenvalues, ascending, and eigenvectors as columns. Finite input only."""
        values, vectors = self.xp.linalg.eigh(symmetric)
        return values, vectors

    # Special functions and random draws

    def call_on_host(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Apply an elementwise NumPy function in float64. The result is like the first array.

        It has no derivative, in the sense of `without_derivative`.
        """
        values = function(*(self.to_numpy(array).astype(np.float64) for array in arrays))
        result = self.asarray(np.asarray(values), arrays[0].dtype)
        return self.without_derivative(result, arrays, ON_HOST)

    def special(self, name: str, *arrays: Array) -> Array:
        """`call_on_host` for a function of `scipy.special`, on the device if that can be."""
        import scipy.special

        return self.call_on_host(getattr(scipy.special, name), *arrays)

    def draws(self, rng: Any) -> "Draws":
        """The source of random numbers that a seed or a NumPy generator stands for."""
        return Draws(self, np.random.default_rng(rng))


class Draws:
    """Successive draws from a NumPy generator. Drawing in blocks gives what one draw would.

    They are made on the host, so that one seed serves every library alike.
    """

    def __init__(self, be: Backend, source: Any) -> None:
        self.be = be
        self.source = source

    @property
    def traceable(self) -> bool:
        """Whether the source is an array, such as a JAX key, that a compiled loop can carry."""
        return not isinstance(self.source, np.random.Generator)

    def normal(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.be.asarray(self.source.standard_normal(shape), dtype)

    def permutations(self, count: int, n: int) -> Array:
        """`count` independent orderings of ``range(n)``, one in each row."""
        rows = np.broadcast_to(np.arange(n), (count, n))
        return self.be.asarray(self.source.permuted(rows, axis=1))
