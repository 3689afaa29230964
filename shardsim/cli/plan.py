from shardsim.cli.options import JobArgument, JsonOption, SetOption, opened
from shardsim.cli.output import print_json


def command(job: JobArgument, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Print a job's plan, with its estimated time and memory."""
    with opened(job, overrides, as_json) as workload:
        plan = workload.plan()
    if as_json:
        print_json(plan.to_dict())
    else:
        print(plan)
