"""The driver's side of the Ray backend: warm actors that all plans share.

Ray starts, places and ends the actors. Steps go over sockets of our own, which cost a tenth of a
Ray call and show a death at once.
"""

import os
import pickle
import socket
import threading
import weakref
from collections.abc import Mapping, Sequence
from itertools import count
from time import monotonic
from typing import Any

from shardsim.errors import DeviceLostError, RunError
from shardsim.program.ir import Program
from shardsim.runtime import channels, ray_cluster
from shardsim.runtime.actor import PULSE_SECONDS, Actor, Done, Failed, Pulse, Request
from shardsim.runtime.transport import Packing


class _Lost(Exception):
    """Its argument is the actor that has died or cannot be reached."""


class _Stuck(Exception):
    """Its argument holds the last pulse, if any, of each actor that has not answered."""


class Pool:
    """After any failure or interrupt all sockets are closed, and the next call links up anew.

    So no message of an abandoned call is ever mistaken for one of the next.
    """

    def __init__(self) -> None:
        self.pids: list[int] = []
        self.loss: str | None = None  # why the actors are gone
        self.lock, self.owner = threading.RLock(), os.getpid()
        self._node = ray_cluster.own_node()
        self._placed: list[ray_cluster.Placed] = []
        self._lines: list[socket.socket] = []
        self._closed: list[list[int]] = []  # per actor, plans that it has yet to be told of

    @property
    def is_alive(self) -> bool:
        """An idle actor sends nothing, so a line that is readable has ended."""
        with self.lock:
            return not (self.loss or channels.readable(self._lines, 0)) and ray_cluster.is_joined()

    @property
    def is_linked(self) -> bool:
        return bool(self._lines)

    def grow(self, size: int) -> None:
        if (missing := size - len(self._closed)) > 0:
            self._placed.append(ray_cluster.place(Actor, missing))
            self._closed += [[] for _ in range(missing)]
            self._unlink()

    def forget(self, plan: int, size: int) -> None:
        """The garbage collector may call this at any moment, so it only leaves a note."""
        for closed in self._closed[:size]:
            closed.append(plan)

    def discard(self, loss: str) -> None:
        self.loss = self.loss or loss
        self._unlink()
        while self._placed:
            self._placed.pop().remove()

    def ask(self, request: Request, arguments: Sequence[bytes], timeout: float) -> list[Any]:
        """Give the first actors one pickled argument each. Returns their results."""
        try:
            self._link()
            for index, argument in enumerate(arguments):
                self._send(index, request, argument, timeout)
            replies = self._replies(len(arguments), timeout)
            if failures := [reply.error for reply in replies if isinstance(reply, Failed)]:
                raise next(filter(None, failures), RunError("A link between two actors broke."))
        except BaseException:
            self._unlink()
            raise
        return [reply.result for reply in replies]

    def _link(self) -> None:
        if self._lines:
            return
        actors = [actor for placed in self._placed for actor in placed.actors]
        try:
            if not ray_cluster.is_joined():
                raise RunError("Ray was shut down.")
            doors = ray_cluster.results([actor.listen.remote() for actor in actors])
            addresses, self.pids = (list(column) for column in zip(*doors, strict=True))
            for index, (actor, address) in enumerate(zip(actors, addresses, strict=True)):
                actor.serve.remote(index, addresses)
                self._lines.append(channels.call_at(address, channels.DRIVER, self._node, 10))
        except (RunError, OSError) as error:
            self.discard(str(error))
            raise DeviceLostError(str(error)) from None

    def _unlink(self) -> None:
        while self._lines:
            channels.hang_up(self._lines.pop())

    def _send(self, index: int, request: Request, argument: bytes, timeout: float) -> None:
        line, closed = self._lines[index], tuple(self._closed[index])
        try:
            line.settimeout(timeout)
            channels.send(line, pickle.dumps(request._replace(closed=closed)))
            channels.send(line, argument)
        except OSError:
            raise _Lost(index) from None
        del self._closed[index][: len(closed)]

    def _replies(self, size: int, timeout: float) -> list[Any]:
        replies: dict[int, Done | Failed] = {}
        waiting = {line: index for index, line in enumerate(self._lines[:size])}
        pulses: dict[int, Pulse] = {}
        clock = _Patience(timeout)
        while waiting:
            for line in channels.readable(list(waiting), PULSE_SECONDS):
                index = waiting[line]
                try:
                    message = pickle.loads(channels.receive(line))
                except OSError:
                    raise _Lost(index) from None
                if not isinstance(message, Pulse):
                    replies[waiting.pop(line)] = message
                elif message.position is not None and message == pulses.get(index):
                    continue
                else:
                    pulses[index] = message
                clock.renew()
            if clock.has_run_out():
                raise _Stuck({index: pulses.get(index) for index in waiting.values()})
        return [replies[index] for index in range(size)]


class _Patience:
    """Counts only the time in which the driver runs, so that Ctrl-Z or sleep is no time-out."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._left, self._last = seconds, seconds, monotonic()

    def renew(self) -> None:
        self._left, self._last = self._seconds, monotonic()

    def has_run_out(self) -> bool:
        last, self._last = self._last, monotonic()
        self._left -= min(self._last - last, 2 * PULSE_SECONDS)
        return self._left < 0


_pool: Pool | None = None
_serials = count(1)


class RayWorkers:
    """One program's executors, on the first actors of the pool."""

    def __init__(
        self, program: Program, actors: int | None, address: str | None, timeout: float
    ) -> None:
        global _pool
        if _pool and not _pool.is_alive:
            _pool.discard("An actor has died, or Ray was shut down.")
        ray_cluster.join(address)
        if not _pool or _pool.loss:
            _pool = Pool()
        self.pool, self._timeout = _pool, timeout
        self.count = min(actors or ray_cluster.cores(), program.devices)
        self.packing = Packing(program.devices, self.count)
        self._plan, self._last, self._committed = next(_serials), 0, 0
        self._forget = weakref.finalize(self, self.pool.forget, self._plan, self.count)
        with self.pool.lock:
            self.pool.grow(self.count)
        self.call("open", [(program, self.packing, index) for index in range(self.count)])

    @property
    def is_lost(self) -> bool:
        return self.pool.loss is not None

    @property
    def is_idle(self) -> bool:
        return self.pool.is_linked and self.pool.is_alive and self.pool.owner == os.getpid()

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        from shardsim.runtime.shipping import shipped  # it imports Ray, which `join` must do first

        if self.pool.owner != os.getpid():
            raise RunError("A forked process cannot use its parent's Ray actors. Use 'spawn'.")
        if self.pool.loss:
            raise DeviceLostError(f"The devices and their state were lost. {self.pool.loss}")
        has_code = method in ("open", "load")
        pickled = [shipped(one) if has_code else pickle.dumps(one, 5) for one in arguments]
        request = Request(self._plan, method, next(_serials), self._committed, ())
        self._last = request.serial
        with self.pool.lock:
            try:
                return self.pool.ask(request, pickled, self._timeout)
            except _Lost as lost:
                loss = f"The actor of {self._ranks(*lost.args)} has died or cannot be reached."
            except _Stuck as stuck:
                loss = self._describe(*stuck.args)
            self.pool.discard(loss)
        raise DeviceLostError(loss)

    def commit(self) -> None:
        """The actors learn of it with the next call."""
        self._committed = self._last

    def close(self) -> None:
        self._forget()
        if self.is_idle:
            self.call("status", [None] * self.count)

    def _ranks(self, index: int) -> str:
        first, *others = self.packing.ranks(index)
        return f"ranks {first} to {others[-1]}" if others else f"rank {first}"

    def _describe(self, pulses: Mapping[int, Pulse | None]) -> str:
        lines = [f"No device has made progress for {self._timeout:g} s (see runtime.timeout):"]
        for index, pulse in pulses.items():
            if pulse is None:
                doing = "silent"
            elif pulse.waits_for is None:
                doing = f"busy at {pulse.place}"
            else:
                doing = f"waiting for {self._ranks(pulse.waits_for)} at {pulse.place}"
            lines.append(f"  {self._ranks(index)}: {doing}")
        return "\n".join(lines)
