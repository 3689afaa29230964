"""Sockets between the driver and the actors. A dead peer shows as the end of the stream."""

import os
import secrets
import select
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

DRIVER = -1  # who calls, where others give their worker's number

_LENGTH = struct.Struct("<Q")
_GREETING = struct.Struct("<32si")


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes = b""
    node: str = ""
    name: str = ""  # of a Unix socket, for callers on the same node
    pid: int = 0


class Door:
    """Where an actor is called. Only those who were told its address through Ray get in."""

    def __init__(self, node: str, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listeners = [socket.create_server((host, 0), family=family, backlog=4096)]
        name = ""
        if hasattr(os, "memfd_create"):  # Linux, where a socket's name need not be a file
            name = f"\0shardsim-{secrets.token_hex(16)}"
            self._listeners.append(socket.create_server(name, family=socket.AF_UNIX, backlog=4096))
        port = self._listeners[0].getsockname()[1]
        self.address = Address(host, port, secrets.token_bytes(32), node, name, os.getpid())

    def admit(self, count: int, seconds: float) -> dict[int, socket.socket]:
        callers: dict[int, socket.socket] = {}
        while len(callers) < count:
            ready = readable(self._listeners, seconds)
            if not ready:
                raise TimeoutError(f"only {len(callers)} of {count} peers have connected")
            with suppress(OSError):  # a stranger, or a peer that died meanwhile
                caller = _tuned(ready[0].accept()[0], seconds)
                secret, who = _GREETING.unpack(read(caller, _GREETING.size))
                if secrets.compare_digest(secret, self.address.secret):
                    caller.settimeout(None)
                    callers[who] = caller
        return callers

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()


def call_at(address: Address, who: int, node: str, seconds: float | None) -> socket.socket:
    line = connect_to(address if node == address.node else address._replace(name=""), seconds)
    line.sendall(_GREETING.pack(address.secret, who))
    return line


def connect_to(address: Address, seconds: float | None) -> socket.socket:
    if not address.name:
        return _tuned(socket.create_connection((address.host, address.port), seconds), seconds)
    line = _tuned(socket.socket(socket.AF_UNIX), seconds)
    line.connect(address.name)
    return line


def hang_up(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)  # also wakes a thread that is blocked on it
    line.close()


def readable(lines: list[socket.socket], seconds: float) -> list[socket.socket]:
    poller, by_number = select.poll(), {line.fileno(): line for line in lines}
    for number in by_number:
        poller.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poller.poll(seconds * 1000)]


def send(line: socket.socket, message: bytes | bytearray) -> None:
    if len(message) < 1 << 16:
        line.sendall(_LENGTH.pack(len(message)) + message)
        return
    line.sendall(_LENGTH.pack(len(message)))
    rest = memoryview(message)
    while rest:  # unlike in `sendall`, a time-out then bounds a stall and not the whole message
        rest = rest[line.send(rest) :]


def receive(line: socket.socket) -> bytearray:
    return read(line, *_LENGTH.unpack(read(line, _LENGTH.size)))


def read(line: socket.socket, size: int) -> bytearray:
    rest = memoryview(message := bytearray(size))
    while rest:
        if not (count := line.recv_into(rest)):
            raise ConnectionError("the peer has hung up")
        rest = rest[count:]
    return message


def _tuned(line: socket.socket, seconds: float | None) -> socket.socket:
    line.settimeout(seconds)
    if line.family != socket.AF_UNIX:
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return line
