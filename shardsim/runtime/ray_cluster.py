"""Joining a Ray, and placing actors on it. All that the driver asks of Ray is here."""

import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardsim.errors import ArgumentError, RunError
from shardsim.runtime.channels import Address, connect_to
from shardsim.runtime.private_ray import LOOPBACK, PrivateRay

_START_SECONDS = 120
# Warm actors reserve no CPU, which would keep the user's own Ray tasks waiting for ever.
_BUNDLE = {"memory": float(64 << 20)}

_private: PrivateRay | None = None
_joined: str | None = None  # the address by which we joined, if we did


def join(address: str | None) -> None:
    """Use the Ray that this program is connected to, else the one at `address`, else our own."""
    global _joined
    if is_joined():
        if address and address not in ("auto", _joined, _context().gcs_address):
            raise ArgumentError(
                f"This program already uses the Ray at {_context().gcs_address}, and cannot join "
                f"{address} too. Give every plan the same address."
            )
        return
    _stop_private()
    address = address or os.environ.get("RAY_ADDRESS")
    try:
        if address:
            _join_existing(address)
        else:
            _join_private()
    except (OSError, ValueError, RuntimeError) as error:
        what = f"join the Ray at {address}" if address else "start Ray"
        raise RunError(f"Cannot {what}: {error}. The backend 'local' needs no Ray.") from error
    _joined = address


def is_joined() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def cores() -> int:
    import ray

    count = max(1, int(ray.cluster_resources().get("CPU", 1)))  # type: ignore[no-untyped-call]
    if _private and hasattr(os, "sched_getaffinity"):
        return min(count, len(os.sched_getaffinity(0)))
    return count


def own_node() -> str:
    return _context().get_node_id()


class Placed(NamedTuple):
    """Actors that were started together, those of one node next to each other."""

    actors: list[Any]
    group: Any

    def remove(self) -> None:
        import ray

        if is_joined():
            for actor in self.actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self.group)


def place(kind: type, count: int) -> Placed:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group = ray.util.placement_group([_BUNDLE] * count, strategy="SPREAD")
    if not group.wait(_START_SECONDS):
        ray.util.remove_placement_group(group)
        raise RunError(f"Ray found no room for {count} actors. Ask for fewer, or add a node.")
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    remote: Any = ray.remote(num_cpus=0)(kind)
    strategies = [PlacementGroupSchedulingStrategy(group, i) for i in sorted(nodes, key=nodes.get)]
    return Placed([remote.options(scheduling_strategy=s).remote() for s in strategies], group)


def results(calls: Sequence[Any], seconds: float = _START_SECONDS) -> list[Any]:
    import ray

    try:
        return ray.get(list(calls), timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise RunError(f"Ray's actors did not answer within {seconds:g} s.") from None
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray's actors cannot be reached: {error}") from None


def _join_existing(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto":
        if not (host and port.isdigit() and int(port) < 1 << 16) or "://" in host:
            raise ArgumentError("an address is HOST:PORT, as `ray start --head` prints it")
        # Ray itself would keep trying for minutes.
        connect_to(Address(host=host.strip("[]"), port=int(port)), seconds=10).close()
    with _environment({"RAY_USAGE_STATS_ENABLED": "0"}):
        _init(address)


def _join_private() -> None:
    global _private
    atexit.register(_stop_private, os.getpid())  # before Ray's own handler, so that it runs last
    _private = PrivateRay()
    with _environment(_private.settings):
        import ray._private.ray_constants as constants

        # The user may have imported Ray before, without the setting that keeps it on loopback.
        before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
        try:
            _init(_private.address(), _node_ip_address=LOOPBACK, _skip_env_hook=True)
        finally:
            constants.ENABLE_RAY_CLUSTER = before


def _init(address: str, **options: Any) -> None:
    import ray

    on_term = signal.getsignal(signal.SIGTERM)
    quietly: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    ray.init(address, include_dashboard=False, **quietly, **options)
    if on_term is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_term)  # Ray has put its own in the place of the user's


def _stop_private(owner: int | None = None) -> None:
    global _private
    if _private and owner in (None, os.getpid()):
        if is_joined() and owner:
            sys.modules["ray"].shutdown()
        _private.stop()
        _private = None


def _context() -> Any:
    return sys.modules["ray"].get_runtime_context()


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the user's environment is back, also where Ray has changed it."""
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        for key in os.environ.keys() - before.keys():
            del os.environ[key]
        os.environ.update(before)
