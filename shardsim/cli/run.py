import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shardsim.cli.options import Backend, BackendOption, JobArgument, JsonOption, SetOption, opened
from shardsim.cli.output import print_json

_LOG_LINES = 10


def command(
    job: JobArgument,
    overrides: SetOption = None,
    backend: BackendOption = Backend.RAY,
    as_json: JsonOption = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the job's last checkpoint.")
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Write each rank's last steps, for Perfetto."),
    ] = None,
) -> None:
    """Plan a job, then train it on emulated devices."""
    from shardsim.jobs.training import train

    with opened(job, overrides, as_json) as workload, _progress(workload.job.train.steps) as show:
        result = train(workload, backend.value, show, resume, trace)
    losses = result.losses
    if diverged := [step for step, loss in enumerate(losses, 1) if not math.isfinite(loss)]:
        print(f"warning: the loss is not finite at step {diverged[0]}.", file=sys.stderr)
    if as_json:
        print_json(asdict(result))
        return
    where = f"{result.actors} Ray actors" if backend is Backend.RAY else "this process"
    print(f"devices   {workload.job.parallel.devices}, emulated in {where}")
    print(f"steps     {len(losses)}, median {result.step_seconds * 1e3:.1f} ms")
    print(f"loss      {losses[0]:.4f} -> {losses[-1]:.4f}")
    if result.restarts:
        print(f"restarts  {result.restarts}")
    if result.accuracy is not None:
        print(f"accuracy  {result.accuracy:.3f} on held-out examples")


@contextmanager
def _progress(steps: int) -> Iterator[Callable[[int, float], None]]:
    """A bar on a terminal, and a few lines in a log. Both go to standard error."""
    from rich import progress
    from rich.console import Console

    def log(step: int, loss: float) -> None:
        if step in (1, steps) or step % math.ceil(steps / _LOG_LINES) == 0:
            print(f"step {step}/{steps}  loss {loss:.4f}", file=sys.stderr)

    console = Console(stderr=True)
    if not console.is_interactive:
        yield log
        return
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("starting", total=steps)
        yield lambda step, loss: bar.update(task, completed=step, description=f"loss {loss:.4f}")
