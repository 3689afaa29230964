"""A program loaded onto devices, whose state stays there between steps."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from shardsim.dtypes import Array
from shardsim.errors import ArgumentError
from shardsim.graph.ir import Spec
from shardsim.graph.state import State
from shardsim.program.ir import Program
from shardsim.runtime.executor import Executor, Pieces
from shardsim.runtime.transport import Packing


class Workers(Protocol):
    """The executors of one program, wherever they run."""

    count: int

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every executor. Returns their results."""
        ...

    def close(self) -> None: ...


class LocalWorkers:
    """All ranks on one executor, in this process."""

    count = 1

    def __init__(self, program: Program) -> None:
        self.executor = Executor(program, Packing(program.devices))

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(self.executor, method)(*arguments)]

    def close(self) -> None:
        pass


def start_workers(
    program: Program, backend: str, actors: int | None = None, address: str | None = None
) -> Workers:
    if backend == "local":
        return LocalWorkers(program)
    raise ArgumentError(f"The backend is 'ray' or 'local', not {backend!r}.")


class Session:
    def __init__(self, program: Program, states: Sequence[State], workers: Workers) -> None:
        self.program, self.workers = program, workers
        self._indices = {state: index for index, state in enumerate(states)}
        self._loaded: dict[State, int] = {}

    @property
    def actors(self) -> int:
        return self.workers.count

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec]) -> list[Array]:
        """One step. Returns the whole outputs, whose shapes and types are `specs`."""
        for state, index in self._indices.items():
            if self._loaded.get(state) != state.version:
                self.workers.call(
                    "put", index, state.read() if state.content is None else state.content
                )
                self._loaded[state] = state.version
        outputs = self.workers.call("step", inputs)
        self.workers.call("commit")
        for state, resident in zip(self._indices, self.program.state, strict=True):
            if resident.updated:
                state.updated_at(self)
                self._loaded[state] = state.version
        return [_whole(spec, parts) for spec, *parts in zip(specs, *outputs, strict=True)]

    def fetch(self, state: State) -> Array:
        return _whole(state.spec, self.workers.call("get", self._indices[state]))

    def close(self) -> None:
        """Bring home the state that lives only here, and free the devices."""
        for state in self._indices:
            if state.home is self:
                state.read()
                state.home = None
        self.workers.close()


def _whole(spec: Spec, parts: Iterable[Pieces]) -> Array:
    whole = np.empty(spec.shape, spec.dtype)
    for pieces in parts:
        for region, shard in pieces:
            whole[region.slices] = shard
    return whole
