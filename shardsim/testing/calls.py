"""The calls that random programs are made of, as source text.

Each takes the tensor to work on, and gives a primitive and its arguments. One that does not fit
that tensor is refused when it is traced, and another is drawn.
"""

from collections.abc import Callable
from math import prod
from typing import Protocol, TypeAlias

from shardsim.layout.layout import Shape
from shardsim.primitives.slicing import replaced
from shardsim.testing.choices import Choices


class Tensors(Protocol):
    def floats(self, shape: Shape) -> str:
        """The name of a tensor of this shape: an earlier one, a new input or a new parameter."""
        ...

    def indices(self, shape: Shape, limit: int) -> str: ...


Call: TypeAlias = Callable[[Choices, Tensors, str, Shape], tuple[str, str]]


def _axis(pick: Choices, shape: Shape) -> int:
    return pick.below(max(len(shape), 1))


def unary(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("Neg", "ReLU", "Tanh", "Square", "Abs", "Sigmoid", "GeLU", "Identity", "Tril")
    return f"{name}()", x


def binary(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    broadcast = tuple(pick.of(size, 1) for size in shape[pick.below(len(shape) + 1) :])
    name = pick.of("Add", "Mul", "Sub", "Add", "Maximum", "SquaredDifference")
    other = pick.of(shape, shape, broadcast, None)
    return f"{name}()", ", ".join(pick.shuffled([x, "1.5" if other is None else new.floats(other)]))


def product(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    ta, tb = pick.chance(25), pick.chance(35)
    inner = shape[-2:][:: -1 if ta else 1][-1:]
    matrix = (*inner, pick.of(*inner, pick.between(1, 7)))[:: -1 if tb else 1]
    other = new.floats(pick.of((), shape[:-2]) + matrix)
    return f"{'BatchMatMul' if len(shape) > 2 else 'MatMul'}({ta}, {tb})", f"{x}, {other}"


def reduction(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("Sum", "Mean", "Sum", "Mean", "Max", "Min", "Prod")
    axes = tuple(d for d in range(len(shape)) if pick.chance(25)) or (_axis(pick, shape),)
    return f"Reduce{name}({pick.chance(50)})", f"{x}, {axes}"


def ranking(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("ArgMaxWithValue", "ArgMinWithValue", "Argmax", "Sort", "TopK")
    if name == "TopK":
        return "TopK()", f"{x}, {pick.between(1, prod(shape[-1:]))}"
    return f"{name}({_axis(pick, shape)})", x


def scan(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("CumSum", "CumSum", "CumProd")
    return f"{name}({pick.chance(30)}, {pick.chance(30)})", f"{x}, {_axis(pick, shape)}"


def reshape(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    kept = pick.below(len(shape) + 1)
    rest = pick.factors(prod(shape[kept:]), pick.between(1, max(1, 4 - kept)))
    return "Reshape()", f"{x}, {shape[:kept] + rest}"


def rearrangement(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("Transpose", "Transpose", "Tile", "ReverseV2", "BroadcastTo", "ExpandDims")
    if name == "Transpose":
        return "Transpose()", f"{x}, {tuple(pick.shuffled(range(len(shape))))}"
    if name == "Tile":
        return "Tile()", f"{x}, {tuple(pick.of(1, 1, 2, 3) for _ in shape)}"
    if name == "BroadcastTo":
        return f"BroadcastTo({tuple(n if n > 1 else 3 for n in pick.of((), (1,)) + shape)})", x
    axis = _axis(pick, shape)
    return (f"ReverseV2([{axis}])", x) if name == "ReverseV2" else (f"{name}()", f"{x}, {axis}")


def slicing(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    if pick.chance(30):
        return f"Pad({tuple((pick.of(0, 1, 3), pick.of(0, 2)) for _ in shape)})", x
    start = tuple(pick.below((size + 1) // 2) for size in shape)
    stop = tuple(n - pick.below((n - s + 1) // 2) for n, s in zip(shape, start, strict=True))
    steps = tuple(pick.of(1, 1, 2) for _ in shape)
    return "StridedSlice()", f"{x}, {start}, {stop}, {steps}"


def joining(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name, axis = pick.of("Concat", "Concat", "Stack", "Split"), _axis(pick, shape)
    if name == "Split":
        return f"Split({axis}, {pick.of(2, 3)})", x
    other = shape if name == "Stack" else pick.of(shape, replaced(shape, axis, pick.between(1, 5)))
    return f"{name}({axis})", f"[{x}, {new.floats(other)}]"


def indexing(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("Gather", "Gather", "GatherD", "UnsortedSegmentSum", "TensorScatterAdd")
    axis, count, shape = _axis(pick, shape), pick.between(1, 6), shape or (1,)
    if name == "Gather":
        rows = new.indices(pick.shape(pick.of(1, 2), 5), shape[axis])
        return "Gather()", f"{x}, {rows}, {axis}"
    if name == "GatherD":
        return "GatherD()", f"{x}, {axis}, {new.indices(replaced(shape, axis, count), shape[axis])}"
    if name == "UnsortedSegmentSum":
        return f"{name}()", f"{x}, {new.indices(shape[:1], count)}, {count}"
    rows, updates = new.indices((count, 1), shape[0]), new.floats((count, *shape[1:]))
    return f"{name}()", f"{x}, {rows}, {updates}"


def normalisation(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("Softmax", "LogSoftmax", "L2Normalize", "LayerNorm", "RmsNorm", "BatchNorm")
    axis = _axis(pick, shape)
    if name == "LayerNorm":
        weights = f"{new.floats(shape[axis:])}, {new.floats(shape[axis:])}"
        return f"LayerNorm({axis}, {axis}, 1e-3)", f"{x}, {weights}"
    if name == "RmsNorm":
        return "RmsNorm()", f"{x}, {new.floats(shape[axis:])}"
    if name == "BatchNorm":
        return "BatchNorm(True)", ", ".join([x, *(new.floats(shape[1:2]) for _ in range(4))])
    return f"{name}({axis})", x


def loss(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    name = pick.of("CrossEntropy(0.1, 0)", "SparseSoftmaxCrossEntropyWithLogits()", None)
    if name is None:
        return "SoftmaxCrossEntropyWithLogits()", f"{x}, {new.floats(shape)}"
    return name, f"{x}, {new.indices(shape[:-1], prod(shape[-1:]))}"


def dropout(pick: Choices, _: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    return "Dropout(0.75)", x


def sliding(pick: Choices, new: Tensors, x: str, shape: Shape) -> tuple[str, str]:
    if len(shape) != 4:
        return "Reshape()", f"{x}, {tuple(sorted(pick.factors(prod(shape), 4)))}"
    size, stride = pick.shape(2, 3), pick.shape(2, 2)
    name, padding = pick.of("Conv2D", "Conv2D", "MaxPool", "AvgPool"), pick.of("same", "valid")
    if name != "Conv2D":
        return f"{name}({size}, {stride}, {padding!r})", x
    channels = pick.between(1, 3)
    settings = f"pad_mode={padding!r}, stride={stride}, dilation={pick.of(1, 1, 2)}"
    return (
        f"Conv2D({channels}, {size}, {settings})",
        f"{x}, {new.floats((channels, shape[1], *size))}",
    )


CALLS: tuple[Call, ...] = (
    *(unary, binary, product, reduction, reshape, rearrangement, slicing, joining, indexing),
    *(normalisation, ranking, scan, loss, dropout, sliding),
    *(binary, binary, product, product, reduction, reshape, normalisation, sliding),  # more often
)
