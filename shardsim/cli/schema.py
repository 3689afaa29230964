from enum import StrEnum
from pkgutil import resolve_name
from typing import Annotated

import typer

from shardsim.cli.output import print_json

_MODELS = {
    "job": "shardsim.jobs.schema:JobFile",
    "strategy": "shardsim.files.strategies:StrategyFile",
    "cluster": "shardsim.cost.cluster:Cluster",
    "software": "shardsim.cost.software:Software",
}
Kind = StrEnum("Kind", list(_MODELS))  # type: ignore[misc]


def command(kind: Annotated[Kind, typer.Argument(case_sensitive=False)]) -> None:
    """Print the JSON Schema of a kind of file, for editors."""
    from shardsim.files.documents import schema

    print_json(schema(resolve_name(_MODELS[kind])))
