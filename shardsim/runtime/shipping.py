"""Pickling a program for actors that may be unable to import the user's code."""

import io
import site
import sys
import sysconfig
from contextlib import ExitStack
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from shardsim.errors import RunError
from shardsim.graph.op import Op

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def shipped(content: Any) -> bytes:
    """Classes and functions that are not installed travel with their code."""
    with io.BytesIO() as file, ExitStack() as undo:
        try:
            _Pickler(file, undo).dump(content)
        except Exception as error:
            raise RunError(
                f"An op or initializer cannot be sent to Ray's actors: {error}. Keep open files, "
                "locks and the like out of what it refers to, or use the backend 'local'."
            ) from error
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, undo: ExitStack) -> None:
        super().__init__(file, protocol=5)
        self._undo = undo

    def reducer_override(self, held: Any) -> Any:
        if isinstance(held, ModuleType):
            self._send_code_of(held)
        elif isinstance(held, type | FunctionType) and held.__module__ in sys.modules:
            self._send_code_of(sys.modules[held.__module__])
        reduced = super().reducer_override(held)
        if isinstance(held, type) and issubclass(held, Op) and reduced is not NotImplemented:
            # The class is rebuilt empty and filled afterwards, so it must not be checked yet.
            rebuild, (metaclass, *arguments), *rest = reduced
            return rebuild, (partial(metaclass, abstract=True), *arguments), *rest
        return reduced

    def _send_code_of(self, module: ModuleType) -> None:
        name, file = module.__name__, getattr(module, "__file__", None) or ""
        is_own = file.endswith(".py") and not file.startswith(_INSTALLED)
        is_settled = name in cloudpickle.list_registry_pickle_by_value() or name not in sys.modules
        if is_own and not is_settled and name.partition(".")[0] != "shardsim":
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
