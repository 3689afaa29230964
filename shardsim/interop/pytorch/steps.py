"""An exported module as plain data, with nothing of PyTorch in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

# What a step is if it applies no op. Its one argument is a position, a name or an array.
INPUT, STATE, CONSTANT = "input", "state", "constant"


class Call(NamedTuple):
    path: str  # of the module
    key: str  # differs between two calls of one module


@dataclass(eq=False, repr=False)
class Step:
    op: str
    arguments: list[Any]  # all of the schema's, in order; a tensor is the step that gives it
    out: Any  # a Spec, or a list of them
    source: str = ""
    calls: tuple[Call, ...] = ()  # the modules that are running, the outermost first


class Recording(NamedTuple):
    steps: list[Step]
    result: Any  # what the module returns, with a step for each tensor
    writes: dict[str, Step]  # the new values of buffers


class Record(tuple[Any, ...]):
    """Stands in for an output class: `out.logits`, `out["logits"]` and `out[0]` all work."""

    _fields: tuple[str, ...]

    @staticmethod
    def of(names: Iterable[str], members: Iterable[Any]) -> "Record":
        record = Record(members)
        record._fields = tuple(names)
        vars(record).update(zip(record._fields, record, strict=True))
        return record

    def _make(self, members: Iterable[Any]) -> "Record":
        return Record.of(self._fields, members)

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: Any = Step) -> Any:
    """The same nesting of tuples, lists and dicts, with `function` applied to each `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch, kind) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        branches = [map_leaves(function, branch, kind) for branch in tree]
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(branches)
    return tree


def leaves(tree: Any, kind: Any = Step) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree, kind)
    return found


def with_leaves(tree: Any, new: Iterable[Any], kind: Any) -> Any:
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), tree, kind)


def pruned(recording: Recording) -> Recording:
    """Without the steps that no result needs."""
    live = set(leaves([recording.result, recording.writes]))
    for step in reversed(recording.steps):
        if step in live:
            live.update(leaves(step.arguments))
    return recording._replace(steps=[step for step in recording.steps if step in live])
