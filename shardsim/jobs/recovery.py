"""A job's progress: saved every so many steps, and restored after a fault or with `--resume`."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardsim.dtypes import Array
from shardsim.errors import FileError
from shardsim.files import checkpoints
from shardsim.files.text import accessing
from shardsim.graph import random
from shardsim.graph.ir import Spec
from shardsim.graph.state import State
from shardsim.jobs.job import Job

_KEY = "runtime.checkpoint_dir"
_FILES = "step-" + "[0-9]" * 9 + ".safetensors"
_OURS = "shardsim/"  # starts the names of tensors that are no state
_HISTORY = f"{_OURS}history"


class _Mark(NamedTuple):
    contents: dict[str, Any]  # an array for each state, or before the first step its initializer
    by_rank: dict[str, dict[int, Array]]  # in data_parallel mode, where ranks' values differ
    history: list[tuple[float, float]]
    draws: int


class Progress:
    """Batches are a function of the step's number, so that number is also the data's position."""

    def __init__(self, job: Job, states: Iterable[State], resume: bool) -> None:
        self.history: list[tuple[float, float]] = []  # each step's loss and seconds
        self._job, self._states = job, _named(states)
        self._files: list[Path] = []  # this run's, oldest first
        written = job.runtime.checkpoint_dir
        self.folder = job.path(_KEY, written) if written else None
        if self.folder is None:
            if resume:
                raise job.error(_KEY, "--resume needs the folder that the run has saved to.")
            return
        with accessing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        found = sorted(self.folder.glob(_FILES))
        self._mark = self._now()
        if resume and found:
            self._mark = self._newest(found)
            self.roll_back()
            note(f"resuming after step {self.steps}, from {self._files[-1]}")
        elif resume:
            note(f"{self.folder} has no checkpoint yet, so the run starts from step 1")
        elif found:
            note(f"this run will replace the checkpoints in {self.folder}; --resume would use them")

    @property
    def steps(self) -> int:
        return len(self.history)

    def record(self, loss: float, seconds: float) -> None:
        self.history.append((loss, seconds))
        is_due = self.steps % self._job.runtime.checkpoint_every == 0
        if self.folder and (is_due or self.steps == self._job.train.steps):
            self._save(self.folder)

    def roll_back(self) -> None:
        """To the last checkpoint."""
        for name, state in self._states.items():
            state.write(self._mark.contents[name])
            state.by_rank = self._mark.by_rank.get(name, {})
        self.history, random.OPERATIONS.counter = list(self._mark.history), self._mark.draws

    def _now(self) -> _Mark:
        contents = {
            name: state.read() if self.history or state.content is None else state.content
            for name, state in self._states.items()
        }
        by_rank = {name: state.by_rank for name, state in self._states.items() if state.by_rank}
        return _Mark(contents, by_rank, list(self.history), random.OPERATIONS.counter)

    def _save(self, folder: Path) -> None:
        mark, path = self._now(), folder / f"step-{self.steps:09}.safetensors"
        arrays = mark.contents | {_HISTORY: np.array(mark.history)}
        for name, own in mark.by_rank.items():
            arrays |= {_of_rank(name, rank): array for rank, array in own.items()}
        notes = {
            "job": self._settings(),
            "random": [random.OPERATIONS.seed, mark.draws],
            "ranks": {name: len(own) for name, own in mark.by_rank.items()},
        }
        checkpoints.write(path, checkpoints.Checkpoint(arrays, notes))
        self._mark, self._files = mark, [*self._files[-1:], path]
        with accessing(folder):
            for old in set(folder.glob(_FILES)) - set(self._files):
                old.unlink(missing_ok=True)

    def _newest(self, files: list[Path]) -> _Mark:
        """A damaged file is passed over for the one before it. One of another job is refused."""
        *earlier, path = files
        try:
            arrays, notes = checkpoints.read(path)
        except FileError as error:
            if not earlier:
                raise
            note(str(error))
            return self._newest(earlier)
        if cause := self._mismatch(checkpoints.Checkpoint(arrays, notes)):
            raise FileError(f"{path}: {cause}. Resume the job that wrote it, or drop --resume.")
        self._files = [path]
        history = [(loss, seconds) for loss, seconds in arrays[_HISTORY].tolist()]
        by_rank = {
            name: {rank: arrays[_of_rank(name, rank)] for rank in range(count)}
            for name, count in notes["ranks"].items()
        }
        return _Mark(dict(arrays), by_rank, history, notes["random"][1])

    def _mismatch(self, checkpoint: checkpoints.Checkpoint) -> str | None:
        arrays, notes = checkpoint
        if "job" not in notes or _HISTORY not in arrays:
            return "this checkpoint is not from `shardsim run`"
        ours, theirs = self._settings(), notes["job"]
        for key in sorted({*ours, *theirs}):
            if ours.get(key) != theirs.get(key):
                return f"{key} was {theirs.get(key)} in this checkpoint, and is now {ours.get(key)}"
        saved = {name: Spec(x.shape, x.dtype) for name, x in arrays.items() if _OURS not in name}
        for name in sorted({*saved, *self._states}):
            was, spec = saved.get(name), self._states[name].spec if name in self._states else None
            if was != spec:
                return f"{name} is {was or 'absent'} here, and {spec or 'absent'} in the model"
        if (steps := len(arrays[_HISTORY])) > self._job.train.steps:
            return f"it is at step {steps}, past train.steps ({self._job.train.steps})"
        return None

    def _settings(self) -> dict[str, Any]:
        """All that decides the losses. The plan and the number of steps do not."""
        sections = self._job.file.model_dump(mode="json", include={"model", "train", "data"})
        del sections["train"]["steps"]
        return {
            f"{section}.{key}": setting
            for section, settings in sections.items()
            for key, setting in (settings or {}).items()
        }


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _of_rank(name: str, rank: int) -> str:
    return f"{_OURS}rank {rank}/{name}"


def _named(states: Iterable[State]) -> dict[str, State]:
    """States that share a name are numbered, in the order in which the model first uses them."""
    named, seen = {}, Counter[str]()
    for state in states:
        seen[state.name] += 1
        named[state.name if seen[state.name] == 1 else f"{state.name}#{seen[state.name]}"] = state
    return named
