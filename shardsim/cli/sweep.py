from typing import Annotated

import typer

from shardsim.cli.options import JobArgument, JsonOption, SetOption, TimeLimitOption
from shardsim.cli.output import print_json, print_text, progress, stdout_to_stderr
from shardsim.errors import ArgumentError


def command(
    job: JobArgument,
    devices: Annotated[str, typer.Option(metavar="N,N,...", help="Counts, as in 64,128,256.")],
    tokens: Annotated[
        float | None,
        typer.Option(min=1, max=1e30, help="Count hours for so many, and not for train.steps."),
    ] = None,
    time_limit: TimeLimitOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the best plan for each of several device counts."""
    from shardsim.jobs.sweep import sweep, sweep_text

    words = devices.replace(",", " ").split()
    if not words or not all(word.isascii() and word.isdigit() and len(word) < 10 for word in words):
        raise ArgumentError(f"--devices takes whole numbers, as in 64,128,256, not {devices!r}.")
    with stdout_to_stderr(as_json), progress() as report:
        result = sweep(job, list(map(int, words)), overrides or [], tokens, time_limit, report)
    if as_json:
        print_json(result)
    else:
        print_text(sweep_text(result))
    if not any(size["fits"] for size in result["sizes"]):
        raise typer.Exit(1)
