"""YAML and JSON as plain values that remember their lines, within limits on size and depth.

The tree is built here from PyYAML's events, so that a limit stops the reading at once and scalars
follow YAML 1.2: `1e-3` is a number, `010` is ten, and `no` and `12:30` are text.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from shardsim.errors import FileError
from shardsim.files.text import MAX_BYTES

MAX_DEPTH = 32

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,99}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}


class Section(dict[str, Any]):
    """A mapping that knows where each of its keys was written."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}

    def put(self, key: str, value: Any, place: str) -> None:
        self[key] = value
        self.places[key] = place

    def copy(self) -> "Section":
        section = Section()
        section.update(self)
        section.places.update(self.places)
        return section


def parse(text: str, name: str, numbered: bool = True) -> Any:
    """The one document in `text`, or None. Places read `name:line`, or `name` if not `numbered`."""
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs
    text = text.replace("\xa0", " ")  # as pasted from a web page
    reader = _Reader(yaml.parse(text, _LOADER), name, numbered)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, reader) from None
    except (yaml.YAMLError, UnicodeError):
        line = next((i for i, row in enumerate(text.split("\n")) if not row.isprintable()), 0)
        raise FileError(f"{reader.place(line)}: control characters are not allowed.") from None


class _Anchor(NamedTuple):
    value: Any
    size: int
    height: int


class _Reader:
    def __init__(self, events: Iterator[Any], name: str, numbered: bool) -> None:
        self.events, self.name, self.numbered = events, name, numbered
        self.anchors: dict[str, _Anchor] = {}
        self.size = 0  # about the bytes that the document takes with its aliases written out
        self.deepest = 0

    def place(self, line: int) -> str:
        return f"{self.name}:{line + 1}" if self.numbered else self.name

    def error(self, event: Any, cause: str) -> FileError:
        return FileError(f"{self.place(event.start_mark.line)}: {cause}")

    def document(self) -> Any:
        found = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self.node(event, 0)
                if found is not None and value is not None:
                    raise self.error(event, "a second document starts here; a file holds one.")
                found = found if value is None else value
        return found

    def node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(
                    event,
                    f"the alias *{event.anchor} has no finished anchor before it. "
                    "Text that starts with * needs quotes.",
                )
            anchor = self.anchors[event.anchor]
            self.count(event, anchor.size, depth + anchor.height)
            return anchor.value
        if event.anchor is None:
            return self.value(event, depth)
        size, deepest, self.deepest = self.size, self.deepest, depth
        value = self.value(event, depth)
        self.anchors[event.anchor] = _Anchor(value, self.size - size, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return value

    def value(self, event: Any, depth: int) -> Any:
        if event.tag and event.tag not in _TAGS:
            raise self.error(event, f"the tag {event.tag} is not read; write a plain value.")
        if isinstance(event, yaml.ScalarEvent):
            self.count(event, len(event.value) + 1, depth)
            is_text = event.tag.endswith("str") if event.tag else event.style
            return event.value if is_text else _scalar(event.value)
        self.count(event, 1, depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.node(item, depth + 1) for item in self.members()]
        return self.section(depth + 1)

    def members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def section(self, depth: int) -> Section:
        section, merged = Section(), []
        for event in self.members():
            place = self.place(event.start_mark.line)
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error(event, "a key is plain text; put this one in quotes.")
            self.node(event, depth)
            key, value = event.value, self.node(next(self.events), depth)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, Section) for other in merged):
                    raise self.error(event, "<< merges mappings only.")
            elif key in section:
                raise self.error(event, f"duplicate key {key!r}, first at {section.places[key]}.")
            else:
                section.put(key, value, place)
        for other in merged:
            for key in other:
                if key not in section:
                    section.put(key, other[key], other.places[key])
        return section

    def count(self, event: Any, size: int, depth: int) -> None:
        self.size += size
        if self.size > MAX_BYTES:
            raise self.error(
                event,
                f"with its aliases expanded the file has reached {self.size:,} bytes; "
                f"the limit is {MAX_BYTES:,}.",
            )
        if depth > self.deepest:
            self.deepest = depth
            if depth > MAX_DEPTH:
                raise self.error(event, f"nested {depth} levels deep; the limit is {MAX_DEPTH}.")


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, reader: _Reader) -> FileError:
    line, start = (getattr(mark, "line", None) for mark in (error.problem_mark, error.context_mark))
    line = line or 0
    cause = f"{error.problem} {error.context or ''}".strip()
    if start is not None and start != line:
        cause += f" that starts on line {start + 1}"
    row = "".join(text.split("\n")[line : line + 1])
    if "\t" in row[: len(row) - len(row.lstrip())]:
        cause = "the line is indented with a tab; use spaces"
    elif "nesting depth" in cause:  # libyaml reads ahead, and so meets its own limit first
        cause = f"nested hundreds of levels deep; the limit is {MAX_DEPTH}"
    elif error.context and "alias" in error.context:
        cause = "text that starts with * needs quotes"
    return FileError(f"{reader.place(line)}: not valid YAML or JSON: {cause}.")
