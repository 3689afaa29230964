"""Timelines in the trace event format, which Perfetto opens."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardsim.files.text import accessing


class Slice(NamedTuple):
    track: int
    name: str
    category: str
    start: float  # seconds
    stop: float
    details: Mapping[str, Any]


def write_trace(path: Path, title: str, tracks: Mapping[int, str], slices: Iterable[Slice]) -> None:
    """The earliest slice starts at time 0."""
    slices = sorted(slices, key=lambda one: one.start)
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": title}}
    ]
    for track, name in tracks.items():
        place = {"ph": "M", "pid": 0, "tid": track + 1}
        events.append(place | {"name": "thread_name", "args": {"name": name}})
        events.append(place | {"name": "thread_sort_index", "args": {"sort_index": track}})
    for track, name, category, *times, details in slices:
        start, stop = (round((time - slices[0].start) * 1e6, 3) for time in times)
        place = {"ph": "X", "pid": 0, "tid": track + 1, "ts": start, "dur": round(stop - start, 3)}
        events.append(place | {"name": name, "cat": category, "args": details})
    with accessing(path):
        path.write_text(json.dumps({"format": 1, "traceEvents": events}))
