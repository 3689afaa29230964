"""Random sharded programs. Each is a short script, so what fails is what can be pasted."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardsim import ops
from shardsim.common.tensor import Tensor
from shardsim.common.tree import leaves_of
from shardsim.dtypes import DType, float64, int32, is_float
from shardsim.errors import PlanError, ShardsimError
from shardsim.graph import trace
from shardsim.graph.ir import Node, Spec, Value
from shardsim.layout.grid import Placement
from shardsim.layout.layout import Shape
from shardsim.testing.calls import CALLS
from shardsim.testing.choices import Choices

MAX_ELEMENTS = 600
_HEAD = """\
import numpy as np
import shardsim as ms
from shardsim import Layout, nn, ops, testing

rng = np.random.default_rng(0)"""
# Per form, the lines that make `step` of the function `net` and the list `weights`.
_FORMS = {
    "backward": "step = testing.with_gradients(net)",
    "forward": "step = net",
    "blocks": """\
class Block(nn.Cell):
    construct = staticmethod(net)

blocks = nn.CellList([Block(), Block()])
blocks[0].pipeline_stage, blocks[1].pipeline_stage = 0, {last_stage}

@testing.with_gradients
def step(*inputs):
    return [ops.stack(pair, -1) for pair in zip(*(block(*inputs) for block in blocks))]""",
    "training": """\
def loss(*inputs):
    return sum(ops.sin(y).sum() for y in net(*inputs))

step = nn.TrainOneStepCell(loss, nn.Momentum(weights, 0.1, 0.9))""",
}


class Statement(NamedTuple):
    results: dict[str, Spec]
    is_tuple: bool
    primitive: str
    strategy: str
    arguments: str

    def __str__(self) -> str:
        targets = ", ".join(self.results) + "," * (self.is_tuple and len(self.results) == 1)
        return f"{targets} = ops.{self.primitive}{self.strategy}({self.arguments})"


@dataclass(frozen=True)
class Program:
    """`print` gives its script, and `check()` runs that."""

    tensors: Mapping[str, str]  # by name: inputs begin with x, and parameters with w
    statements: tuple[Statement, ...]
    form: str
    keywords: Mapping[str, Any]  # of `ms.verify`

    def check(self) -> bool:
        """Raises AssertionError if it differs from one device.

        False if it was not compared, as its ops cannot be split into its micro-batches.
        """
        try:
            exec(compile(str(self), "<program>", "exec"), {})
        except PlanError as error:
            if "needs rows from every micro-batch" not in str(error):
                raise
            return False
        return True

    def __str__(self) -> str:
        used = set(re.findall(r"\w+", " ".join(one.arguments for one in self.statements)))
        tensors = {name: made for name, made in self.tensors.items() if name in used}
        weights = [name for name in tensors if name[0] == "w"]
        inputs = ", ".join(name for name in tensors if name not in weights)
        results = [name for one in self.statements for name in one.results if name not in used]
        keywords = [f"{key}={value!r}" for key, value in self.keywords.items()]
        form = self.form if weights or self.form != "training" else "backward"
        lines = [_HEAD, *(f"{name} = {made}" for name, made in tensors.items())]
        lines += [f"weights = [{', '.join(weights)}]"] * (form == "training")
        lines += [f"\ndef net({inputs}):", *(f"    {one}" for one in self.statements)]
        last_stage = self.keywords.get("parallel", {}).get("pp", 1) - 1
        lines += [
            f"    return [{', '.join(results)}]\n",
            _FORMS[form].format(last_stage=last_stage),
        ]
        arguments = ", ".join(filter(None, ["step", inputs, *keywords]))
        return "\n".join([*lines, f"testing.assert_verifies({arguments})\n"])

    def __repr__(self) -> str:
        return f"\n{self}"

    def reduced(self, fails: Callable[["Program"], bool]) -> "Program":
        """A smaller program that still `fails`, for failures found without Hypothesis."""
        smaller = next(filter(fails, self._simpler()), None)
        return smaller.reduced(fails) if smaller else self

    def _simpler(self) -> Iterator["Program"]:
        statements = self.statements
        for i, one in enumerate(statements):
            before, after = statements[:i], statements[i + 1 :]
            if before or after:
                fresh = {
                    name: _normal(spec.shape, spec.dtype) for name, spec in one.results.items()
                }
                yield replace(self, tensors={**self.tensors, **fresh}, statements=before + after)
            if one.strategy:
                yield replace(self, statements=(*before, one._replace(strategy=""), *after))
        for key in self.keywords.keys() - {"devices"}:
            yield replace(self, keywords={k: v for k, v in self.keywords.items() if k != key})
        keys = self.keywords.get("parallel", {})
        for key in keys.keys() - {"pp"}:
            rest = {k: v for k, v in keys.items() if k != key}
            yield replace(self, keywords={**self.keywords, "parallel": rest})
        if self.form != "backward":
            yield replace(self, form="backward")


def random_program(pick: Choices, max_ops: int = 12, max_devices: int = 16) -> Program:
    devices = pick.between(1, max_devices)
    keywords: dict[str, Any] = {"devices": devices}
    form = pick.of(*["backward"] * 13, "forward", *["blocks"] * 2, *["training"] * 4)
    if pick.chance(5):
        keywords["mode"] = "auto"
    keys = {"zero_stage": pick.between(1, 3), "micro_batch": 1, "recompute": "full"}
    keys |= {"pp": 2} if form == "blocks" else {}
    if form != "backward" and (keys := {k: v for k, v in keys.items() if pick.chance(35)}):
        keywords["parallel"] = keys
        if "pp" in keys:
            devices = max(devices // 2, 1)
            keywords["devices"] = 2 * devices
    dtype = pick.of("float32", "float16") if pick.chance(6) else "float64"
    builder = _Builder(pick, devices, dtype)
    with trace.tracing(builder.tape):
        builder.floats(pick.shape(pick.of(2, 1, 2, 3, 3, 4), 7))
        count = pick.between(1, max_ops)
        for _ in range(4 * count):
            if len(builder.statements) < count:
                builder.extend()
    if not builder.statements:
        builder.statements.append(Statement({"y0": Spec((), float64)}, False, "Neg()", "", "x0"))
    return Program(builder.tensors, tuple(builder.statements), form, keywords)


class _Builder:
    """Traces each call as it is drawn, to learn its shapes and factors."""

    def __init__(self, pick: Choices, devices: int, dtype: str) -> None:
        self.pick, self.devices, self.dtype = pick, devices, dtype
        self.tape = trace.Trace()
        self.tensors: dict[str, str] = {}
        self.statements: list[Statement] = []
        self.traced: dict[str, Tensor] = {}
        self.usable: list[str] = []  # the floats among them

    def floats(self, shape: Shape) -> str:
        pick = self.pick
        earlier = [name for name in self.usable if self.traced[name].shape == shape]
        if earlier and pick.chance(65):
            return pick.of(*earlier)
        has_ties = pick.chance(20)
        made = f"rng.integers(-2, 3, {shape})" if has_ties else f"rng.normal(size={shape})"
        made = f"np.asarray({made}, {self.dtype!r})"
        is_weight = bool(self.tensors) and pick.chance(60)
        name = f"{'w' if is_weight else 'x'}{len(self.tensors)}"
        self.tensors[name] = f"ms.Parameter({made}, {name!r})" if is_weight else made
        self.traced[name] = Tensor(Value(Spec(shape, np.dtype(self.dtype))))
        self.usable.insert(0, name)
        return name

    def indices(self, shape: Shape, limit: int) -> str:
        name = f"x{len(self.tensors)}"
        self.tensors[name] = f"np.asarray(rng.integers(0, {limit}, {shape}), 'int32')"
        self.traced[name] = Tensor(Value(Spec(shape, int32)))
        return name

    def extend(self) -> None:
        pick, start = self.pick, len(self.tape.nodes)
        x = pick.of(*self.usable) if pick.chance(30) else self.usable[-1]
        primitive, arguments = pick.of(*CALLS)(pick, self, x, self.traced[x].shape)
        try:
            result = eval(f"ops.{primitive}({arguments})", {"ops": ops}, self.traced)
        except ShardsimError:
            return
        outputs = leaves_of(result)
        if any(not 0 < y.size <= MAX_ELEMENTS or y.ndim > 5 for y in outputs):
            return
        own = [node for node in self.tape.nodes[start:] if isinstance(node, Node) and node.owner]
        strategy = self._strategy(own[0]) if len(own) == 1 and pick.chance(80) else ""
        suffixes = "abcde" if len(outputs) > 1 else [""]
        names = [f"y{len(self.statements)}{suffix}" for suffix in suffixes[: len(outputs)]]
        self.traced.update(zip(names, outputs, strict=True))
        self.usable += [name for name in reversed(names) if is_float(self.traced[name].dtype)]
        results = {name: self.traced[name]._spec for name in names}
        is_tuple = isinstance(result, tuple)
        self.statements.append(Statement(results, is_tuple, primitive, strategy, arguments))

    def _strategy(self, node: Node) -> str:
        pick = self.pick
        strategy = pick.strategy(node, self.devices)
        if strategy and isinstance(strategy[0], Placement) and pick.chance(30):
            grid = strategy[0].grid
            results = tuple(grid(*pick.shares(grid, y.ndim)) for y in node.outputs)
            return f".shard({strategy}, {results})"
        return f".shard({strategy})"


def _normal(shape: Shape, dtype: DType) -> str:
    return f"np.asarray(rng.normal(size={shape}), {dtype.name!r})"
