from typing import Annotated

import typer

from shardsim.cli.options import JsonOption, SetOption
from shardsim.cli.output import print_json, print_text, stdout_to_stderr

_SIDE = "A job, a plan from `plan --json`, or a strategy file from `plan -o`."


def command(
    first: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    second: Annotated[str, typer.Argument(metavar="B", help="The same.")],
    job: Annotated[
        str | None,
        typer.Option("--job", metavar="JOB", help="For strategy files; by default the other side."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set two jobs or plans side by side."""
    from shardsim.jobs.comparison import compare, comparison_text

    with stdout_to_stderr(as_json):
        comparison = compare(first, second, job, overrides or [])
    if as_json:
        print_json(comparison)
    else:
        print_text(comparison_text(comparison))
