"""What a trace may have read of Python's state, so that a kept plan is known to be stale."""

import zlib
from dis import get_instructions
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shardsim.common.parameter import Parameter
from shardsim.common.tensor import Tensor

_Names = tuple[str, ...] | None  # the attributes that count; None for all


def fingerprint(*roots: Any) -> list[Any]:
    """Equal for as long as nothing changes that the roots hold, or as functions refer to.

    A parameter's value is no part of it, since a plan reads that anew.
    """
    marks: list[Any] = []
    seen: set[tuple[int, _Names]] = set()
    waiting: list[tuple[Any, _Names]] = [(root, None) for root in roots]
    while waiting:
        held, names = waiting.pop()
        if isinstance(held, int | float | str | np.generic | np.dtype | None):
            marks.append((type(held), held))
        elif isinstance(held, list | tuple | dict | set):
            marks.append((type(held), len(held)))
            if (id(held), names) not in seen:
                seen.add((id(held), names))
                members = [*held, *held.values()] if isinstance(held, dict) else held
                waiting += ((member, names) for member in members)
        else:
            # With the object itself its id stays its own. Equal ids never reach its `==`.
            marks.append((id(held), held, _content(held)))
            if (id(held), names) not in seen:
                seen.add((id(held), names))
                waiting += _referred_to(held, names)
    return marks


def _content(held: Any) -> Any:
    if isinstance(held, Parameter):
        return held.requires_grad, held.parallel_optimizer, held.dtype
    if isinstance(held, Tensor):
        return vars(held).get("_value")
    return zlib.crc32(held.tobytes()) if isinstance(held, np.ndarray) else None


def _referred_to(held: Any, names: _Names) -> list[tuple[Any, _Names]]:
    """Of an object that a function refers to, only the attributes that it `names` count."""
    if isinstance(held, MethodType):
        code = getattr(held.__func__, "__code__", None)
        return [(held.__func__, None), (held.__self__, code and _names_in(code, "ATTR", "METHOD"))]
    if isinstance(held, FunctionType):
        code, known = held.__code__, {} if _is_ours(held) else held.__globals__
        named = [known[name] for name in _names_in(code, "GLOBAL") if name in known]
        closed = [cell.cell_contents for cell in held.__closure__ or () if cell != CellType()]
        return [(x, _names_in(code, "ATTR", "METHOD")) for x in (*closed, *named)]
    if isinstance(held, type | ModuleType) or (_is_ours(type(held)) and not callable(held)):
        return []
    construct = getattr(type(held), "construct", None)
    names = None if construct else names
    own = getattr(held, "__dict__", {}).items()
    found = [x for name, x in own if name != "_plans" and (names is None or name in names)]
    return [(x, names) for x in (construct, *found)]


@lru_cache(maxsize=1 << 10)
def _names_in(code: CodeType, *kinds: str) -> tuple[str, ...]:
    """What the code, or a function inside it, loads in one of these ways."""
    loads = [f"LOAD_{kind}" for kind in kinds]
    own = {step.argval for step in get_instructions(code) if step.opname in loads}
    inner = (_names_in(x, *kinds) for x in code.co_consts if isinstance(x, CodeType))
    return tuple(sorted(own.union(*inner)))


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).startswith("shardsim.")
