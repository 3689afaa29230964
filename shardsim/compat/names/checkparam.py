"""The few of MindSpore's argument checks that models borrow."""

from collections.abc import Sequence
from typing import Any

from shardsim.common.settings import count, one_of
from shardsim.errors import ArgumentTypeError
from shardsim.graph.source import user_line

__all__ = [
    "Validator", "check_bool", "check_non_negative_int", "check_positive_int", "check_string",
    "check_subclass", "check_value_type",
]  # fmt: skip


def check_value_type(name: str, value: Any, types: Any, prim_name: str | None = None) -> Any:
    types = tuple(types) if isinstance(types, list | tuple) else (types,)
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise ArgumentTypeError(f"{user_line()}: {name} must be of {types}, not {value!r}.")
    return value


def check_subclass(name: str, dtype: Any, dtypes: Any, prim_name: str | None = None) -> None:
    if dtype not in (dtypes if isinstance(dtypes, list | tuple) else (dtypes,)):
        raise ArgumentTypeError(f"{user_line()}: {name} must be among {dtypes}, not {dtype}.")


def check_bool(value: Any, arg_name: str = "the argument", prim_name: str | None = None) -> bool:
    return check_value_type(arg_name, value, bool)


def check_positive_int(value: Any, arg_name: str = "the argument", prim_name: Any = None) -> int:
    return count(arg_name, value)


def check_non_negative_int(
    value: Any, arg_name: str = "the argument", prim_name: Any = None
) -> int:
    return count(arg_name, value, least=0)


def check_string(
    value: str, valid: Sequence[str], arg_name: str = "the argument", prim_name: Any = None
) -> str:
    return one_of(arg_name, value, valid)


Validator = type("Validator", (), {name: staticmethod(globals()[name]) for name in __all__[1:]})
