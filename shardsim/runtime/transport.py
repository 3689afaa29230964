"""How ranks are packed onto workers, and all that a worker knows of the others."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from shardsim.dtypes import Array
from shardsim.graph.ir import Spec


class Packing(NamedTuple):
    """Neighbouring ranks share a worker."""

    devices: int
    workers: int = 1

    def ranks(self, worker: int) -> range:
        start, stop = (self.devices * w // self.workers for w in (worker, worker + 1))
        return range(start, stop)

    def worker(self, rank: int) -> int:
        return ((rank + 1) * self.workers - 1) // self.devices


class Transport(Protocol):
    def swap(
        self, outgoing: Mapping[int, Sequence[Array]], incoming: Mapping[int, Sequence[Spec]]
    ) -> Mapping[int, Sequence[Array]]:
        """Trade arrays with the workers that are the keys of both mappings, who do likewise.

        What is returned may be overwritten by the next call.
        """
        ...
