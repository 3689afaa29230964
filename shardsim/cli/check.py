import typer

from shardsim.cli.options import (
    Backend,
    BackendOption,
    JobArgument,
    JsonOption,
    RulesOption,
    SetOption,
    opened,
)
from shardsim.cli.output import print_json


def command(
    job: JobArgument,
    overrides: SetOption = None,
    backend: BackendOption = Backend.LOCAL,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare one sharded training step with one device."""
    from shardsim.api.verify import verify

    with opened(job, overrides, as_json) as workload:
        options = workload.job.plan_options()
        report = verify(workload.step, *workload.batch(0), **options, backend=backend.value)
    if as_json:
        print_json(report.to_dict())
    else:
        print(report)
    raise typer.Exit(0 if report.ok else 1)
