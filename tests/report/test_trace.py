import json
from collections import defaultdict
from itertools import pairwise

import pytest

from shardsim.cli import main
from shardsim.report import trace, write_trace
from tests.report.plans import job_plan


def tracks_of(path):
    """Each track's slices, which may not overlap, and each counter's samples."""
    events, tracks = json.loads(path.read_text())["traceEvents"], defaultdict(list)
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for event in events:
        if event["ph"] != "M":
            tracks[names[event["tid"]] if event["ph"] == "X" else event["name"]].append(event)
    for own in tracks.values():
        assert all(a["ts"] + a.get("dur", 0) <= b["ts"] for a, b in pairwise(own))
    return tracks


def test_the_trace_shows_the_simulated_step(tmp_path, capfd):
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "tiny-gpt", "--json", "--trace", str(tmp_path / "step.json")])
    estimate = json.loads(capfd.readouterr().out)["estimate"]
    tracks = tracks_of(tmp_path / "step.json")

    looped = [e for e in tracks["stage 1"] if e["cat"] != "once"]
    order = [(e["cat"], e["args"]["micro_batch"]) for e in looped]
    assert order == [("forward", 0), ("backward", 0), ("forward", 1), ("backward", 1)]
    end = max(e["ts"] + e["dur"] for stage in (0, 1) for e in tracks[f"stage {stage}"])
    assert end == pytest.approx(estimate["step_seconds"] * 1e6, abs=0.01)
    for stage, peak in enumerate(estimate["stage_peak_bytes"]):
        tasks, ops = (sum(e["dur"] for e in tracks[f"stage {stage}{x}"]) for x in ("", " ops"))
        assert ops == pytest.approx(tasks, rel=1e-3)
        held = [sum(e["args"].values()) for e in tracks[f"stage {stage} bytes"]]
        assert max(held) == pytest.approx(peak, abs=6)


def test_a_long_step_opens_only_the_first_micro_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_PIECES", 10)
    write_trace(job_plan("tiny-gpt"), tmp_path / "step.json")
    tracks = tracks_of(tmp_path / "step.json")
    assert {e["args"]["micro_batch"] for e in tracks["stage 0"]} == {None, 0, 1}
    assert {e["args"]["micro_batch"] for e in tracks["stage 0 ops"]} == {None, 0}
