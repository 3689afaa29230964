"""Finding the user's line."""

import os
import sys
from functools import cache
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = _PACKAGE + "models" + os.sep


def user_line() -> str:
    """`file.py:line` of the innermost caller outside shardsim. Bundled models count as outside."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if name := _user_file(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return "<unknown>"


@cache
def _user_file(path: str) -> str | None:
    is_ours = path.startswith(_PACKAGE) and not path.startswith(_MODELS)
    return None if is_ours or path.endswith("contextlib.py") else os.path.basename(path)
