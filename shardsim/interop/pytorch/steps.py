"""An exported module as plain data, with nothing of PyTorch in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardsim.common.tree import leaves_of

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


def pruned(recording: Recording) -> Recording:
    """Without the steps that no result needs."""
    live = set(leaves_of([recording.result, recording.writes], Step))
    for step in reversed(recording.steps):
        if step in live:
            live.update(leaves_of(step.arguments, Step))
    return recording._replace(steps=[step for step in recording.steps if step in live])
