from pathlib import Path
from typing import Annotated

import typer

from shardsim.cli.options import JobArgument, SetOption, opened
from shardsim.cli.output import progress


def command(
    job: JobArgument,
    overrides: SetOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", help="By default, the job's name."),
    ] = None,
) -> None:
    """Write a job's plan as one self-contained page."""
    from shardsim.report import write_report

    with opened(job, overrides) as workload, progress() as show:
        plan = workload.plan(progress=show)
    path = output or Path(f"{workload.job.name}.html")
    write_report(plan, path, workload.job.name)
    print(f"Wrote {path}")
