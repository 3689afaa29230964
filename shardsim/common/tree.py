"""Nested tuples, lists and dicts with tensors for leaves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardsim.common.tensor import Tensor
from shardsim.graph.ir import Value


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting with `function` applied to each tensor or array. All else stays."""
    if isinstance(tree, Tensor | Value | np.ndarray | np.generic):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [map_tensors(function, branch) for branch in tree]
        if hasattr(tree, "_make"):
            return tree._make(branches)
        return branches if isinstance(tree, list) else tuple(branches)
    return tree


def tensors_in(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, tree)
    return found


def with_tensors(tree: Any, leaves: list[Any]) -> Any:
    remaining = iter(leaves)
    return map_tensors(lambda _: next(remaining), tree)
