"""All that shardsim asks of Ray: to start, place and end actors.

Run as a script, this file is the keeper: a process that is Ray's driver in the user's stead, and
that cleans up once the user's program is gone, however it went. To start quickly it imports
nothing of shardsim, and so speaks in built-in types.
"""

import ctypes
import importlib
import logging
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

_START_SECONDS = 120
_SET_CHILD_SUBREAPER = 36
# Warm actors reserve no CPU, which would keep the user's own Ray tasks waiting for ever.
_BUNDLE = {"memory": float(64 << 20)}
_STORE_BYTES = 80 << 20  # about the least that Ray accepts; no tensor passes through it


class Devices:
    """The Ray actor."""

    def __init__(self) -> None:
        self._actor = importlib.import_module("shardsim.runtime.actor").Actor()

    def listen(self) -> Any:
        ray = _ray()
        node, host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return self._actor.listen(node, host)

    def serve(self, index: int, addresses: Sequence[Any]) -> None:
        self._actor.serve(index, addresses)


class Launcher:
    """Works in a process that is connected to Ray."""

    def __init__(self) -> None:
        self._actors: list[Any] = []
        self._groups: list[Any] = []

    def survey(self) -> tuple[str, int]:
        """This process's node, and the cores of all nodes."""
        ray = _ray()
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
        if len(ray.nodes()) == 1 and hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        return ray.get_runtime_context().get_node_id(), cores

    def link(self, size: int) -> list[Any]:
        """Have at least `size` actors connect to each other. Returns their addresses."""
        ray = _ray()
        if size > len(self._actors):
            self._add(size - len(self._actors))
        calls = [actor.listen.remote() for actor in self._actors]
        addresses = ray.get(calls, timeout=_START_SECONDS)
        for index, actor in enumerate(self._actors):
            actor.serve.remote(index, addresses)
        return addresses

    def remove(self) -> None:
        ray = _ray()
        while self._actors:
            ray.kill(self._actors.pop())
        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())

    def _add(self, count: int) -> None:
        ray = _ray()
        self._groups.append(group := ray.util.placement_group([_BUNDLE] * count, "SPREAD"))
        if not group.wait(_START_SECONDS):
            raise RuntimeError(f"there is no room for {count} more actors")
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        kind = ray.remote(num_cpus=0)(Devices)
        for bundle in sorted(nodes, key=nodes.get):  # so that neighbouring ranks share a node
            where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, bundle)
            self._actors.append(kind.options(scheduling_strategy=where).remote())


def _ray() -> Any:
    ray = sys.modules["ray"]
    if not ray.is_initialized():  # any call would now start a Ray with the default settings
        raise RuntimeError("Ray was shut down")
    return ray


def _start_private(home: str, undo: ExitStack) -> None:
    """By default Ray contacts addresses outside the machine. See "Privacy" in docs/runtime.md."""
    if sys.platform == "linux":  # so that actors whose raylet has died are still our descendants
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.mkdir(home, 0o700)
    undo.callback(shutil.rmtree, home, ignore_errors=True)
    undo.callback(_end_descendants)
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_enable_metrics_collection="0",
    )
    node = importlib.import_module("ray._private.node")
    for service in ("api_server", "monitor", "log_monitor"):  # half of the start, and of no use
        setattr(node.Node, f"start_{service}", lambda *_, **__: None)
    scratch = f"{home}/r"  # not `home` itself, because Ray opens its folder to all users
    _connect("local", num_gpus=0, object_store_memory=_STORE_BYTES, _temp_dir=scratch)


def _join(address: str, undo: ExitStack) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    _connect(address)
    undo.callback(_ray().shutdown)  # which ends our actors, and leaves the cluster running


def _connect(address: str, **options: Any) -> None:
    options |= {"logging_level": logging.ERROR, "log_to_driver": False, "_skip_env_hook": True}
    importlib.import_module("ray").init(address, include_dashboard=False, **options)


def _end_descendants() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not (psutil := sys.modules.get("psutil")):  # Ray brings it, before it starts anything
        return
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()


def _keep(address: str, home: str, requests: BinaryIO, replies: BinaryIO) -> None:
    """Answer each (method, arguments) with (error, result), until None or the pipe's end."""
    with ExitStack() as undo, suppress(EOFError, BrokenPipeError):
        launcher = None
        while request := pickle.load(requests):
            try:
                if launcher is None:
                    _join(address, undo) if address else _start_private(home, undo)
                    launcher = Launcher()
                reply: Any = None, getattr(launcher, request[0])(*request[1])
            except Exception as error:
                reply = str(error) or repr(error), None
            replies.write(pickle.dumps(reply))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever Ray prints is no reply
    try:
        _keep(sys.argv[1], sys.argv[2], sys.stdin.buffer, pipe)
    finally:
        os._exit(0)  # Ray's own exit handlers would look for processes that are gone
