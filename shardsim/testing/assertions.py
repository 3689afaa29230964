"""One-line tests of a cell, a function or an op."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hypothesis import HealthCheck, Phase, given, reject, settings

from shardsim.api.verify import verify
from shardsim.errors import StrategyError
from shardsim.graph.ir import Node
from shardsim.graph.op import Op
from shardsim.nn.cell import Cell
from shardsim.ops.primitive import Primitive
from shardsim.testing.choices import Choices
from shardsim.testing.strategies import choosing, traced_nodes


def assert_verifies(net: Callable[..., Any], *inputs: Any, **keywords: Any) -> None:
    """`ms.verify` with these arguments must compare the net with one device, and find it equal."""
    report = verify(net, *inputs, **keywords)
    if not report.ok or report.skipped:
        errors = [str(finding) for finding in report.findings if finding.severity == "error"]
        raise AssertionError("\n".join(errors) or f"Nothing was compared. {report.skipped}")


def assert_any_strategy(
    net: Callable[..., Any], *inputs: Any, examples: int = 50, max_devices: int = 8
) -> None:
    """A cell, a primitive or an `Op` must equal one device under random strategies for its ops.

    The examples are the same on every run. A failure is shrunk, and names its strategies.
    """
    net = Primitive(net) if isinstance(net, Op) else net
    held = _held_primitives(net, inputs)

    def draw(pick: Choices) -> tuple[int, dict[str, tuple[Any, ...]]]:
        devices = pick.between(2, max_devices)
        chosen = {path: node for path, (_, node) in held.items() if pick.chance(90)}
        return devices, {path: pick.strategy(node, devices) for path, node in chosen.items()}

    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        report_multiple_bugs=False,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )
    @given(choosing(draw))
    def check(case: tuple[int, dict[str, tuple[Any, ...]]]) -> None:
        devices, strategies = case
        for path, (primitive, _) in held.items():
            primitive.shard(strategies.get(path))
        try:
            assert_verifies(net, *inputs, devices=devices, mode="semi_auto")
        except StrategyError:
            if not strategies:
                raise
            reject()  # a primitive that is called on several shapes fits few strategies
        except AssertionError as error:
            lines = [f"{path}.shard({strategy})" for path, strategy in strategies.items()]
            lines.append(f"print(ms.verify(net, *inputs, devices={devices}))")
            script = "\n".join(lines).replace("Layout(", "ms.Layout(")
            raise AssertionError(f"{error}\nTo see it again:\n{script}") from None

    with _strategies_kept([primitive for primitive, _ in held.values()]):
        check()


def _held_primitives(
    net: Callable[..., Any], inputs: tuple[Any, ...]
) -> dict[str, tuple[Primitive, Node]]:
    """The primitives that the net holds and calls, by their path in Python, with a call of each."""
    paths: dict[Primitive, str] = {net: "net"} if isinstance(net, Primitive) else {}
    for path, cell in net.cells_and_names("net") if isinstance(net, Cell) else ():
        for name, primitive in cell._members(Primitive):
            paths.setdefault(primitive, re.sub(r"\.(\d+)\b", r"[\1]", f"{path}.{name}"))
    nodes = reversed(traced_nodes(net, inputs))
    calls = {node.owner: node for node in nodes if node.owner in paths}
    return {path: (own, calls[own]) for own, path in paths.items() if own in calls}


@contextmanager
def _strategies_kept(primitives: list[Primitive]) -> Iterator[None]:
    before = [primitive._strategy for primitive in primitives]
    try:
        yield
    finally:
        for primitive, strategy in zip(primitives, before, strict=True):
            primitive._strategy = strategy
