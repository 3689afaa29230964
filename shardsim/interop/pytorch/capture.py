"""Running `torch.export` on a module, and reading the result as steps."""

import dataclasses
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from shardsim import dtypes
from shardsim.common.tree import leaves_of, map_leaves, with_leaves
from shardsim.dtypes import Array
from shardsim.errors import ArgumentTypeError, TraceError
from shardsim.graph.ir import Spec, join
from shardsim.graph.source import user_line
from shardsim.interop.pytorch.converters import CONVERTERS
from shardsim.interop.pytorch.converters.tensors import CASTS, RESHAPES
from shardsim.interop.pytorch.folding import compact, folded
from shardsim.interop.pytorch.fusion import fuse
from shardsim.interop.pytorch.steps import (
    CONSTANT,
    INPUT,
    STATE,
    Call,
    Record,
    Recording,
    Step,
    pruned,
)

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
}
_STORAGE = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
_COPIES = {f"aten.{name}" for name in f"{RESHAPES} {CASTS}".split()}
# Core ops that PyTorch can also spell in smaller ones.
_SPELLED_OUT = """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d grid_sampler_2d col2im
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d"""


def spec_of(tensor: Any) -> Spec:
    if tensor.dtype not in _DTYPES:
        raise ArgumentTypeError(f"shardsim has no tensors of {tensor.dtype}.")
    if not all(type(size) is int for size in tensor.shape):
        raise ArgumentTypeError("the shape of its result depends on a tensor's values.")
    return Spec(tuple(tensor.shape), _DTYPES[tensor.dtype])


def array_of(tensor: torch.Tensor) -> Array:
    """NumPy's view of the elements, by their bits since PyTorch hands over no bfloat16."""
    tensor, dtype = tensor.detach().cpu(), spec_of(tensor).dtype
    return (tensor.view(torch.int16) if dtype == dtypes.bfloat16 else tensor).numpy().view(dtype)


def held_tensors(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """A module's own state, each with the dict that holds it and its name there.

    A tensor in a plain attribute counts only if it is not on the CPU. Else it is a constant.
    """
    for holder in module._parameters, module._buffers, vars(module):
        for name, held in list(holder.items()):
            if isinstance(held, torch.Tensor) and not (held.is_cpu and holder is vars(module)):
                yield holder, name, held


def capture(module: torch.nn.Module, modes: Mapping[str, bool], arguments: Any) -> Recording:
    """`arguments` is (inputs, keywords) with a Spec for each tensor. `modes` says what trains."""
    results: list[Any] = []
    flat = _Flat(module, arguments, results.append)
    with _prepared(module, modes) as names, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own, about its internals
        warnings.filterwarnings("ignore", ".*_flat_weights")  # and about its recurrent layers
        try:
            exported = torch.export.export(flat, tuple(map(_blank, leaves_of(arguments, Spec))))
            # Decomposing traces it all a second time, and most models can do without.
            if not any(map(_has_effects, exported.graph.nodes)):
                recording = _read(exported, results[-1], names)
                if all(
                    step.op in (INPUT, STATE, CONSTANT, *CONVERTERS) for step in recording.steps
                ):
                    return recording
            _detach_results_of_no_grad(exported)
            return _read(exported.run_decompositions(_decompositions()), results[-1], names)
        except Exception as error:
            given = ", ".join(map(str, leaves_of(arguments, Spec)))
            cause = str(error).strip().partition("\n")[0]
            raise TraceError(
                f"{_failing_line(error)}: torch.export cannot trace {type(module).__name__} on "
                f"({given}): {cause}\n  The module must run on these inputs, and may not branch "
                "on a tensor's values; choose with torch.where instead."
            ) from error


class _Flat(torch.nn.Module):
    """Takes and returns tensors alone, and tells `note` how the module's result is nested."""

    def __init__(
        self, module: torch.nn.Module, arguments: Any, note: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self.module, self.arguments, self.note = module, arguments, note

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs, keywords = with_leaves(self.arguments, tensors, Spec)
        with _warning_of_own_gradients():
            result = _plain(self.module(*inputs, **keywords))
        self.note(result)
        return leaves_of(result, torch.Tensor)


def _warning_of_own_gradients() -> AbstractContextManager[Any]:
    """The export holds a custom Function's `forward` and no trace of its `backward`."""
    apply = vars(torch.autograd.Function)["apply"].__func__

    def warning(function: type, *arguments: Any, **keywords: Any) -> Any:
        if not function.__name__.startswith("GeneratedBackwardFor"):  # a custom op's, which stays
            warnings.warn(
                f"{function.__name__}.backward is not imported: gradients will be those of its "
                "forward. For others, make it a custom op and register a converter.",
                stacklevel=2,
            )
        return apply(function, *arguments, **keywords)

    return patch.object(torch.autograd.Function, "apply", classmethod(warning))


def _plain(result: Any) -> Any:
    """An output class becomes a Record. Any other object, such as a cache, becomes None."""
    if dataclasses.is_dataclass(result):
        own = {
            field.name: _plain(getattr(result, field.name)) for field in dataclasses.fields(result)
        }
        own = {name: member for name, member in own.items() if member is not None}
        return Record.of(own, own.values())
    if isinstance(result, Mapping):
        return {key: _plain(member) for key, member in result.items()}
    if isinstance(result, tuple | list):
        members = list(map(_plain, result))
        if names := getattr(result, "_fields", None):
            return Record.of(names, members)
        return members if isinstance(result, list) else tuple(members)
    return result if isinstance(result, torch.Tensor | int | float | str) else None


def _blank(spec: Spec) -> torch.Tensor:
    """A tensor on the CPU to trace with. A large one repeats one element, and takes no memory."""
    dtype = getattr(torch, spec.dtype.name)
    if spec.size > 1 << 16:
        return torch.zeros((), dtype=dtype, device="cpu").expand(spec.shape)
    return torch.zeros(spec.shape, dtype=dtype, device="cpu")


@contextmanager
def _prepared(module: torch.nn.Module, modes: Mapping[str, bool]) -> Iterator[set[str]]:
    """The module in these modes and on the CPU, and the names of its state.

    On the meta device, the constants that `forward` makes would have no values.
    """
    names = set()
    with ExitStack() as undo, torch.device("cpu"), torch.enable_grad():
        for path, member in module.named_modules(remove_duplicate=False):
            undo.callback(setattr, member, "training", member.training)
            member.training = modes[path]
            for holder, name, held in held_tensors(member):
                names.add(join(path, name))
                if not held.is_cpu:
                    undo.callback(holder.__setitem__, name, held)
                    blank = _blank(spec_of(held))
                    is_parameter = isinstance(held, torch.nn.Parameter)
                    holder[name] = (
                        torch.nn.Parameter(blank, held.requires_grad) if is_parameter else blank
                    )
        yield names


def _has_effects(node: Node) -> bool:
    """Whether it works in place, or is a region such as `no_grad` with a graph of its own."""
    schema = getattr(node.target, "_schema", None)
    return node.op == "get_attr" or bool(schema and schema.is_mutable)


def _detach_results_of_no_grad(exported: ExportedProgram) -> None:
    """Decomposing opens such a region, and would let gradients through."""
    graph = exported.graph
    region = torch.ops.higher_order.wrap_with_set_grad_enabled
    for node in graph.find_nodes(op="call_function", target=region):
        for result in [] if node.args[0] else list(node.users):
            readers = list(result.users)
            with graph.inserting_after(result):
                detached = graph.call_function(torch.ops.aten.detach.default, (result,))
            detached.meta = dict(result.meta)
            for reader in readers:
                reader.replace_input_with(result, detached)
    exported.graph_module.recompile()


def _decompositions() -> dict[Any, Any]:
    table = dict(_core_decompositions())
    return {op: function for op, function in table.items() if name_of(op) not in CONVERTERS}


@cache
def _core_decompositions() -> dict[Any, Any]:
    further = [getattr(torch.ops.aten, name) for name in _SPELLED_OUT.split()]
    core = torch.export.default_decompositions().materialize()
    return core | torch._decomp.get_decompositions(further)


def name_of(op: Any) -> str:
    return str(op).removesuffix(".default") if hasattr(op, "_schema") else op.__name__


def _read(exported: ExportedProgram, result: Any, state: set[str]) -> Recording:
    steps: dict[Node, Step] = {}
    known: dict[Node, Any] = {}
    ordered: list[Step] = []
    inputs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs}
    positions = {name: i for i, name in enumerate(exported.graph_signature.user_inputs)}

    def step_of(node: Node) -> Any:
        """A constant becomes a step where it is first read."""
        if isinstance(known.get(node), int | float):
            return known[node]
        if node not in steps:
            steps[node] = Step(CONSTANT, [array_of(compact(known[node]))], spec_of(known[node]))
            ordered.append(steps[node])
        return steps[node]

    for node in exported.graph.nodes:
        if node.op == "placeholder":
            given, spec = inputs[node.name], spec_of(node.meta["val"])
            name = (given.target or "").removeprefix("module.")
            if given.kind == InputKind.USER_INPUT:
                steps[node] = Step(INPUT, [positions[node.name]], spec)
            elif name in state:
                steps[node] = Step(STATE, [name], spec)
            else:
                known[node] = exported.constants[given.target].detach()
            ordered += [steps[node]] if node in steps else []
        elif node.op == "call_function" and (value := folded(node, known)) is not None:
            known[node] = value
        elif node.op != "output":
            steps[node] = step = _step(node, map_leaves(step_of, _arguments(node), Node))
            if step.op in _COPIES and step.out == step.arguments[0].out:
                steps[node] = step.arguments[0]
            else:
                ordered.append(step)

    returned, writes = [], {}
    outputs = exported.graph.output_node().args[0]
    for given, node in zip(exported.graph_signature.output_specs, outputs, strict=True):
        if given.kind == OutputKind.USER_OUTPUT:
            returned.append(step_of(node))
        elif given.kind != OutputKind.USER_INPUT_MUTATION:
            writes[given.target.removeprefix("module.")] = step_of(node)
    recording = Recording(ordered, with_leaves(result, returned, torch.Tensor), writes)
    fuse(recording)
    return pruned(recording)


def _arguments(node: Node) -> list[Any]:
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return list(node.args)
    given = dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
    values = [
        given.get(a.name, a.default_value) for a in schema.arguments if a.name not in _STORAGE
    ]
    return map_leaves(_DTYPES.get, values, torch.dtype)


def _step(node: Node, arguments: list[Any]) -> Step:
    stack = node.meta.get("nn_module_stack", {})
    calls = tuple(
        Call(path.removeprefix("module."), key)
        for key, (path, _) in stack.items()
        if path.startswith("module.")
    )
    op = name_of(node.target) if node.op == "call_function" else "getattr"
    try:
        out = map_leaves(spec_of, node.meta.get("val"), torch.Tensor)
    except ArgumentTypeError as error:
        out = error
    return Step(op, arguments, out, _source(node.meta.get("stack_trace", "")), calls)


def _source(stack_trace: str) -> str:
    """The innermost line outside PyTorch and shardsim, or else the line that imports."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    own = [(file, line) for file, line in frames if not file.startswith((_TORCH, __file__))]
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else user_line()


def _failing_line(error: Exception) -> str:
    return _source("".join(traceback.format_tb(error.__traceback__)))
