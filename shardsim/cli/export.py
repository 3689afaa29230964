import sys
from pathlib import Path
from typing import Annotated

import typer

from shardsim.cli.options import JobArgument, SetOption, Target, opened


def command(
    job: JobArgument,
    target: Annotated[Target, typer.Option("--to", help="The framework.", case_sensitive=False)],
    overrides: SetOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, standard output."),
    ] = None,
) -> None:
    """Write a job's plan as code or flags for the framework that will run it."""
    from shardsim.files.writing import write_text
    from shardsim.jobs.exporting import export

    with opened(job, overrides, as_json=True) as workload:
        plan, text, notes = export(workload, target.value)
    if not plan.to_dict()["estimate"]["fits"]:
        notes.append("the plan does not fit in the devices' memory.")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    if output is None:
        print(text, end="")
    else:
        write_text(output, text)
