"""The graph: values in single assignment, and the nodes that compute them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from shardsim.dtypes import Array, DType, short_name
from shardsim.layout.layout import Shape

if TYPE_CHECKING:
    from shardsim.graph.factors import Factors
    from shardsim.graph.op import Op
    from shardsim.graph.state import State

Phase: TypeAlias = Literal["forward", "backward", "update"]
Origin: TypeAlias = Literal["user", "file", "default", "search"]

# shardsim's own ops by name. Through it this layer reaches the few that it needs from the next.
OPS: dict[str, Callable[..., Op]] = {}


class Spec(NamedTuple):
    """All that planning reads of a tensor."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}[{','.join(map(str, self.shape))}]"


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return OPS[name]()(other, self) if reflected else OPS[name]()(self, other)

    return method


class Value:
    """A tensor in a graph, compared by identity. It has `data` if it is known already."""

    __slots__ = ("data", "spec")
    __array_ufunc__ = None

    def __init__(self, spec: Spec, data: Array | None = None) -> None:
        self.spec = spec
        self.data = data

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __pow__, __matmul__ = _operator("Pow"), _operator("MatMul")
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")

    def __neg__(self) -> Value:
        return OPS["Neg"]()(self)

    def reshape(self, shape: Shape) -> Value:
        return self if tuple(shape) == self.shape else OPS["Reshape"](tuple(shape))(self)

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else OPS["Cast"](dtype)(self)

    def sum(self, axes: tuple[int, ...] | None = None, keep_dims: bool = False) -> Value:
        """The sum over `axes`, by default over all."""
        axes = tuple(range(self.ndim)) if axes is None else tuple(a % self.ndim for a in axes)
        return OPS["ReduceSum"](axes, keep_dims)(self) if axes else self

    def __repr__(self) -> str:
        return f"Value({self.spec})"


@dataclass(frozen=True)
class Strategy:
    """What a user asked of one op: per input, a tuple of cut counts or a placement on a grid."""

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...] | None = None
    origin: Origin = "user"
    source: str = field(default="", compare=False)  # where it was written

    @property
    def is_hint(self) -> bool:
        """It is on the job's own mesh, and gives way to a strategy file and to the search."""
        return self.origin == "default"


class Scope(NamedTuple):
    """Where in the model the trace stands. Nodes remember it."""

    path: str = ""
    owner: object = None  # the cell; opaque to the graph
    phase: Phase = "forward"
    stage: int | None = None
    micro_batch: int | None = None  # set where the model itself loops over micro-batches
    is_hidden: bool = False  # shardsim added the op, so a plan's list of ops leaves it out
    follows: bool = False  # inside a sharded cell, ops take their cuts from their neighbours
    recompute: object = None  # the same object for nodes that the backward pass repeats together


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    factors: Factors
    name: str
    source: str
    scope: Scope
    strategy: Strategy | None = None
    owner: object = None  # the primitive that the user called; opaque to the graph
    # A backward or expanded node is cut as `parent` is: each of its factors takes the cuts of
    # those factors of the parent that `inherited` lists.
    parent: Node | None = None
    inherited: tuple[tuple[int, ...], ...] = ()
    # A sum of gradients is laid out like the value that they are gradients of.
    like: Value | None = None
    is_pinned: bool = False  # runs even if nothing needs it

    @property
    def root(self) -> Node:
        """The node that the user wrote."""
        return self.parent.root if self.parent else self

    def __str__(self) -> str:
        return f"{self.source}, {self.name}: {self.op.name}({_specs(self.inputs)})"


@dataclass(eq=False)
class Body:
    """The nodes of a repeated block. Their names are relative to each repeat's."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


@dataclass(eq=False, slots=True)
class Repeat:
    """One iteration of a block. All its iterations share `body`, which each pass handles once."""

    body: Body
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str
    scope: Scope
    parent: Repeat | None = None


@dataclass(eq=False)
class Graph:
    """A pure function from arguments, feeds and state to outputs and new state."""

    arguments: list[Value]
    nodes: list[Node | Repeat]
    outputs: list[Value]
    reads: dict[State, Value]
    writes: dict[State, Value]
    feeds: dict[Value, Callable[[], Array]]  # asked anew for each run: random keys, data sets
    constants: list[Value]
    gradient_of: dict[Value, Value]  # of each gradient, or term of one, the forward value
    # Nodes that no result needs. They stay because their gradients take their cuts from them.
    unused: set[Node | Repeat]

    @property
    def inputs(self) -> list[Value]:
        return [*self.arguments, *self.reads.values(), *self.feeds, *self.constants]

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.writes.values()]

    @property
    def passes(self) -> int:
        """Of the model's own loop over micro-batches. Without one, 1."""
        return 1 + max((node.scope.micro_batch or 0 for node in self.nodes), default=0)

    def distinct_nodes(self) -> Iterator[Node]:
        """Every node in order, those of a repeated block once."""
        seen = set()
        for node in self.nodes:
            if isinstance(node, Node):
                yield node
            elif node.body not in seen:
                seen.add(node.body)
                yield from node.body.nodes

    def named_nodes(self) -> Iterator[tuple[str, Node]]:
        """Every node under its full name, those of a repeated block once per iteration."""
        for node in self.nodes:
            if isinstance(node, Node):
                yield node.name, node
            else:
                yield from ((join(node.name, inner.name), inner) for inner in node.body.nodes)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _specs(values: tuple[Value, ...]) -> str:
    return ", ".join(str(value.spec) for value in values)
