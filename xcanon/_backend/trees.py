"""Nested tuples of arrays, the form in which the core and the back ends exchange values."""

from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
DType: TypeAlias = Any
Tree: TypeAlias = Any
"""An array, ``None``, or a tuple or named tuple of trees."""


class BaseRecord:
    """The base of `Record`, by which the back ends, which it imports, know one."""


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the corresponding arrays of trees that have one structure."""
    if tree is None:
        return None
    if not isinstance(tree, tuple):
        return function(tree, *others)
    if others:
        mapped = [tree_map(function, *nodes) for nodes in zip(tree, *others, strict=True)]
    else:  # the usual case, with no recursion for a leaf: a small call has dozens of them
        mapped = [
            tree_map(function, node)
            if isinstance(node, tuple)
            else None
            if node is None
            else function(node)
            for node in tree
        ]
    return tuple.__new__(type(tree), mapped)  # a named tuple's own constructor is Python


def leaves(tree: Tree) -> list[Array]:
    """The arrays of a tree, in order."""
    if isinstance(tree, tuple):
        return [leaf for node in tree for leaf in leaves(node)]
    return [] if tree is None else [tree]


def copied(tree: Tree) -> Tree:
    """New arrays with the same values, which may be written to and keep no larger array alive."""
    return tree_map(lambda array: array * 1, tree)
