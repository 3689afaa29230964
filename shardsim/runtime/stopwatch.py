"""Measuring when each rank works on which instruction."""

from collections.abc import Iterable
from time import time
from typing import NamedTuple


class Span(NamedTuple):
    """The times are seconds on the wall clock, which is all that several machines share."""

    rank: int
    name: str
    kind: str  # of the op or the collective
    phase: str
    micro_batch: int
    source: str
    start: float
    stop: float


class Stopwatch:
    def __init__(self) -> None:
        self.is_running = False
        self.spans: list[Span] = []

    def begin(self, name: str, kind: str, phase: str, micro_batch: int, source: str) -> None:
        self._what, self._start = (name, kind, phase, micro_batch, source), time()

    def lap(self, ranks: Iterable[int]) -> None:
        """These ranks have worked on the instruction since it began, or since the last lap."""
        stop = time()
        self.spans += [Span(rank, *self._what, self._start, stop) for rank in ranks]
        self._start = time()
