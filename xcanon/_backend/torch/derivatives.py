"""PyTorch: the core's derivative rules as nodes of autograd's graph.

A rule is linear in the tangents, so its own gradient in them is its transpose, which is what
`backward` needs. It is written in differentiable steps, and so gives higher orders too.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch

from ..trees import Array, Tree, leaves, tree_map
from .entry import uncompiled
from .precision import PreciseProducts, full_precision, unwatched

Linearisation: TypeAlias = Callable[[Tree, Tree, bool], tuple[Tree, Tree]]
"""From arguments, results and whether higher orders may follow, ``(inputs, outputs)``: trees of
the same structures, joined by a graph whose derivative is the one that is wanted."""

_SLOT = object()
"""Stands in a tree for a floating tensor, which autograd keeps apart."""


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def _has_gradient(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad


def is_recorded(tree: Tree) -> bool:
    """Whether autograd records what is computed from these arrays."""
    return torch.is_grad_enabled() and any(map(_has_gradient, leaves(tree)))


def detached(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.detach() if _has_gradient(leaf) else leaf, tree)


def _take_apart(tree: Tree) -> tuple[Tree, list[Array]]:
    tensors = []

    def slot(leaf: Any) -> Any:
        if not _is_floating(leaf):
            return leaf
        tensors.append(leaf)
        return _SLOT

    return tree_map(slot, tree), tensors


def _put_together(outline: Tree, tensors: Iterable[Array]) -> Tree:
    remaining = iter(tensors)
    return tree_map(lambda leaf: next(remaining) if leaf is _SLOT else leaf, outline)


def _in_slots(outline: Tree, tree: Tree) -> list[Array | None]:
    """What `tree` has in each slot of the outline. None may stand for a whole branch."""
    if not isinstance(outline, tuple):
        return [tree] if outline is _SLOT else []
    branches = [None] * len(outline) if tree is None else tree
    return [leaf for pair in zip(outline, branches, strict=True) for leaf in _in_slots(*pair)]


class _Ruled(torch.autograd.Function):
    """Joins results that are already computed to their arguments."""

    @staticmethod
    def forward(
        ctx: Any, linearise: Linearisation, outlines: Tree, results: Any, keep: bool, *inputs: Array
    ) -> Tree:
        # New tensors, since a result may be an argument, or stand twice in its tree.
        outputs = tuple(result.detach() for result in results)
        ctx.linearise, ctx.outlines, ctx.count = linearise, outlines, len(inputs)
        ctx.save_for_backward(*inputs, *outputs if keep else ())
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Array | None) -> Tree:
        return None, None, None, None, *uncompiled(_pull_back, ctx, cotangents)


def _pull_back(ctx: Any, cotangents: Sequence[Array | None]) -> list[Array | None]:
    if all(cotangent is None for cotangent in cotangents):
        return [None] * ctx.count
    of_arguments, of_results = ctx.outlines
    saved, higher_order = ctx.saved_tensors, torch.is_grad_enabled()
    if not higher_order:
        saved = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in saved]
    arguments = _put_together(of_arguments, saved[: ctx.count])
    results = _put_together(of_results, saved[ctx.count :]) if saved[ctx.count :] else None
    with np.errstate(all="ignore"), full_precision(saved[0].device), torch.enable_grad():
        inputs, outputs = ctx.linearise(arguments, results, higher_order)
        inputs, outputs = _in_slots(of_arguments, inputs), _in_slots(of_results, outputs)
        used = [
            (output, cotangent)
            for output, cotangent in zip(outputs, cotangents, strict=True)
            if cotangent is not None and _has_gradient(output)
        ]
        if not used:
            return [None] * ctx.count
        outputs, cotangents = zip(*used, strict=True)
        wanted = list(filter(_has_gradient, inputs))
        found = iter(
            torch.autograd.grad(
                outputs, wanted, cotangents, create_graph=higher_order, allow_unused=True
            )
        )
    return [next(found) if _has_gradient(tensor) else None for tensor in inputs]


def _call(
    function: Callable[..., Tree], linearise: Linearisation, arrays: Tree, keep_result: bool
) -> Tree:
    if not is_recorded(arrays):
        return function(*arrays)
    with torch.no_grad():
        of_results, results = _take_apart(function(*detached(arrays)))
    of_arguments, inputs = _take_apart(arrays)
    outputs = _Ruled.apply(linearise, (of_arguments, of_results), results, keep_result, *inputs)
    return _put_together(of_results, outputs)


def custom_jvp(function: Callable[..., Tree], rule: Callable[..., Tree], arrays: Tree) -> Tree:
    """See `Backend.custom_jvp`."""

    def zero(leaf: Any) -> Array | None:
        if not _is_floating(leaf):
            return None
        return leaf.new_zeros(()).expand(leaf.shape).requires_grad_(leaf.requires_grad)

    def linearise(arguments: Tree, results: Tree, higher_order: bool) -> tuple[Tree, Tree]:
        tangents = tree_map(zero, arguments)
        if not higher_order:  # then all that is recorded is linear in the tangents, and so is 0
            arguments, results = detached((arguments, results))
        with PreciseProducts(of_zeros=not higher_order):
            return tangents, rule(arguments, tangents, results)

    return unwatched(_call, function, linearise, arrays, True)


def with_derivative_of(
    function: Callable[..., Tree], twin: Callable[..., Tree], arrays: Tree
) -> Tree:
    """See `Backend.with_derivative_of`."""

    def linearise(arguments: Tree, *_: Any) -> tuple[Tree, Tree]:
        # One argument may be computed from another. The gradients of views are partial ones.
        views = tree_map(lambda a: a.view_as(a) if _has_gradient(a) else a, arguments)
        with PreciseProducts():
            return views, twin(*views)

    return unwatched(_call, function, linearise, arrays, False)


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """Call `function`, and take its partial derivatives of every order in forward mode.

    Reverse mode would multiply 0 by the NaN of each branch that a `where` has dropped.
    """

    def rule(arrays: Tree, tangents: Tree, _: Array) -> Array:
        return sum(
            elementwise(partial(partial_derivative, function, at), *arrays) * tangent
            for at, tangent in enumerate(tangents)
            if _has_gradient(tangent)
        )

    return custom_jvp(function, rule, arrays)


def partial_derivative(function: Callable[..., Array], at: int, *arrays: Array) -> Array:
    def of_one(array: Array) -> Array:
        return function(*arrays[:at], array, *arrays[at + 1 :])

    _load_forward_mode()
    point = arrays[at].contiguous()  # entries that share memory cannot each have a tangent
    return torch.func.jvp(of_one, (point,), (torch.ones_like(point),))[1]


@cache
def _load_forward_mode() -> None:
    """On its first use, PyTorch calls a deprecated function of its own."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.func.jvp(torch.neg, (torch.ones(1),), (torch.ones(1),))


class _Refusal(torch.autograd.Function):
    """A node that autograd reaches only if the loss uses its result."""

    @staticmethod
    def forward(ctx: Any, what: str, result: Array, *sources: Array) -> Array:
        ctx.what = what
        ctx.set_materialize_grads(False)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Array | None) -> Tree:
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        raise NotImplementedError(
            f"There is no derivative of {ctx.what}. Differentiate the statistic instead, or call "
            "`.detach()` on this result to treat it as a constant."
        )


def without_derivative(result: Tree, sources: Tree, what: str) -> Tree:
    """See `Backend.without_derivative`."""
    if not is_recorded(sources):
        return result
    recorded = list(filter(_has_gradient, leaves(sources)))

    def marked(leaf: Any) -> Any:
        return _Refusal.apply(what, leaf.detach(), *recorded) if _is_floating(leaf) else leaf

    return tree_map(marked, result)
