"""Computing at import what depends on no input and no weight: masks, positions, index tables."""

from math import prod
from typing import Any

import torch

from shardsim.common.tree import leaves_of, map_leaves
from shardsim.primitives.elementwise import broadcast

# A larger result stays an op, of which each device makes its own part.
MAX_ELEMENTS = 1 << 27

_ELEMENTWISE = {"__and__", "__or__", "__invert__", "to", "_to_copy", "contiguous", "where"}


def folded(node: torch.fx.Node, known: dict[torch.fx.Node, Any]) -> Any:
    """The node's result, or None if it has to stay an op."""
    op, example = node.target, node.meta.get("val")
    tags = getattr(op, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags or example is None:
        return None
    if not all(operand in known for operand in node.all_input_nodes):
        return None
    results = leaves_of(example, torch.Tensor)
    if not all(type(size) is int for result in results for size in result.shape):
        return None
    operands = map_leaves(known.__getitem__, (node.args, node.kwargs), torch.fx.Node)
    name = getattr(op, "_opname", "")
    if (torch.Tag.pointwise in tags or name in _ELEMENTWISE) and len(results) == 1:
        operands = map_leaves(compact, operands, torch.Tensor)
        size = prod(broadcast((), *(x.shape for x in leaves_of(operands, torch.Tensor))))
    elif name in ("expand", "unsqueeze", "slice", "alias", "transpose", "permute"):
        size = 0
    else:
        size = sum(x.numel() for x in results + leaves_of(operands, torch.Tensor))
        if size <= MAX_ELEMENTS:  # a view may need the strides that it was traced with
            operands = map_leaves(torch.Tensor.contiguous, operands, torch.Tensor)
    if size > MAX_ELEMENTS:
        return None
    result = op(*operands[0], **operands[1])  # type: ignore[operator]
    if not isinstance(result, torch.Tensor):
        return result
    return squeezed(result.zero_() if "empty" in name else result).expand(example.shape)


def compact(x: torch.Tensor) -> torch.Tensor:
    """With size 1 in the dimensions along which it is broadcast."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def squeezed(x: torch.Tensor) -> torch.Tensor:
    """With size 1 in all dimensions along which it does not vary, such as a mask's batch."""
    x = compact(x)
    for d, size in enumerate(x.shape):
        if size > 1 and torch.equal(x, (first := x.narrow(d, 0, 1)).expand_as(x)):
            x = first
    return x
