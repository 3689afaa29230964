"""Keeping standard output fit for terminals and for other programs."""

import json
import math
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

_QUIET_SECONDS = 3
_ERASE = "\r\x1b[K"


@contextmanager
def stdout_to_stderr(enabled: bool) -> Iterator[None]:
    """Also for child processes and compiled code, which write to the descriptor."""
    if not enabled:
        yield
        return
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows news on standard error once work lasts: in place on a terminal, else now and then."""
    is_terminal, due = sys.stderr.isatty(), time.monotonic() + _QUIET_SECONDS

    def report(news: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (0.1 if is_terminal else 10)
            line = f"{_ERASE}{news}" if is_terminal else f"{news}\n"
            print(line, end="", file=sys.stderr, flush=True)

    try:
        yield report
    finally:
        print(_ERASE * is_terminal, end="", file=sys.stderr, flush=True)


def print_text(*paragraphs: object) -> None:
    """A terminal gets long lines folded between a table's cells, or else between words."""
    lines = "\n\n".join(map(str, paragraphs)).split("\n")
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns
        lines = [part for line in lines for part in _folded(line, width)]
    print(*lines, sep="\n")


def _folded(line: str, width: int) -> Iterator[str]:
    margin = " " * min(len(line) - len(line.lstrip()) + 4, width // 2)
    while len(line) > width and (cells := re.match(r"(.*\S)  ", line[: width + 2])):
        yield cells[1]
        line = margin + line[cells.end(1) :].lstrip()
    yield from textwrap.wrap(line, width, subsequent_indent=margin, break_on_hyphens=False) or [""]


def print_json(document: Any) -> None:
    print(json.dumps(_finite(document), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
