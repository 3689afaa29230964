"""Strategy files: per-op strategies by name pattern."""

import re
from collections.abc import Iterator
from fnmatch import translate
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import FailFast, Field, StrictInt

from shardsim.errors import ArgumentError, StrategyError
from shardsim.files import bundled
from shardsim.files.documents import Document, Source
from shardsim.graph.ir import Strategy
from shardsim.layout.grid import Grid


class StrategyFile(Document):
    """Per-op strategies by name pattern."""

    description: str = ""
    mesh: dict[str, StrictInt] = Field(
        default={}, description="Axis sizes by name, the most major first. One may be -1: the rest."
    )
    ops: dict[str, Annotated[list[list[Any]], FailFast()]] = Field(
        description="Per op name or pattern, per input, per dimension: a cut count or mesh axes."
    )


class Strategies:
    """Called with an op's name, gives its strategy or None.

    A key matches the whole name or what follows any dot in it, so that it still matches when the
    net is wrapped. The longest exact key wins, then the first pattern in the file.
    """

    def __init__(self, by_key: dict[str, Strategy]) -> None:
        self.by_key = by_key
        self._patterns = {
            key: re.compile(translate(key)) for key in by_key if any(c in key for c in "*?[")
        }
        self._matched: set[str] = set()

    def __call__(self, name: str) -> Strategy | None:
        keys = list(self._matches(name))
        self._matched.update(keys)
        return self.by_key[keys[0]] if keys else None

    def unused(self) -> list[str]:
        """The keys that matched no name so far. `by_key[key].source` says where each stands."""
        return [key for key in self.by_key if key not in self._matched]

    def _matches(self, name: str) -> Iterator[str]:
        suffixes = [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]
        yield from (suffix for suffix in suffixes if suffix in self.by_key)
        yield from (key for key, rule in self._patterns.items() if any(map(rule.match, suffixes)))


def load_strategies(path_or_name: str | Path, devices: int) -> Strategies:
    source = Source(bundled.find("strategies", path_or_name))
    file = source.check(StrategyFile)
    grid = _grid(source, file.mesh, devices)
    by_key = {}
    for key, inputs in file.ops.items():
        try:
            cuts = _inputs(inputs, grid)
        except ArgumentError as error:
            raise source.error(["ops", key], str(error)) from None
        by_key[key] = Strategy(cuts, origin="file", source=source.place(["ops", key]))
    return Strategies(by_key)


def _grid(source: Source, mesh: dict[str, int], devices: int) -> Grid | None:
    if not mesh:
        return None
    sizes = list(mesh.values())
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise source.error(["mesh"], f"sizes are positive, and at most one is -1, not {sizes}.")
    fixed = abs(prod(sizes))
    if fixed > devices:
        raise StrategyError(
            f"{source.place(['mesh'])}: the mesh needs {fixed} devices, and there are {devices}."
        )
    if -1 in sizes:
        # Where the other axes do not divide the devices, the rest is rounded down.
        sizes[sizes.index(-1)] = devices // fixed
    try:
        return Grid(tuple(sizes), tuple(mesh))
    except ArgumentError as error:
        raise source.error(["mesh"], str(error)) from None


def _inputs(inputs: list[list[Any]], grid: Grid | None) -> tuple[Any, ...]:
    if all(type(cut) is int and cut > 0 for dims in inputs for cut in dims):
        return tuple(map(tuple, inputs))
    if grid is None:
        raise ArgumentError("cuts are positive whole numbers; axis names need a `mesh:` section.")
    return tuple(grid(*map(_axes, dims)) for dims in inputs)


def _axes(dim: Any) -> list[str]:
    if dim is None or (type(dim) is int and dim == 1) or str(dim).lower() == "none":
        return []
    names = dim if isinstance(dim, list) else [dim]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"beside axis names, a dimension is an axis, a list of axes or 1, not {dim!r}."
        )
    return names
