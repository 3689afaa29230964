from pathlib import Path
from typing import Annotated

import typer

from shardsim.cli.options import JobArgument, JsonOption, SetOption, Target, opened
from shardsim.cli.output import print_json


def command(
    job: JobArgument,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    tokens: Annotated[
        float | None,
        typer.Option(
            min=1, max=1e30, help="Also say how long training on so many takes, as in 15e12."
        ),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Also write the simulated step, for Perfetto."),
    ] = None,
    target: Annotated[
        Target | None,
        typer.Option("--for", help="Plan only what it can express.", case_sensitive=False),
    ] = None,
) -> None:
    """Print a job's plan, with its estimated time and memory."""
    with opened(job, overrides, as_json) as workload:
        if target:
            from shardsim.jobs.exporting import export

            plan = export(workload, target.value).plan
        else:
            plan = workload.plan()
    if trace:
        from shardsim.report import write_trace

        write_trace(plan, trace, workload.job.name)
    if as_json:
        print_json(plan.to_dict(tokens))
    else:
        print(plan.to_text(tokens))
