from pathlib import Path
from typing import Annotated

import typer

from shardsim.cli.options import Backend, BackendOption, RulesOption


def command(
    program: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM", help="A script or module, and its own arguments."),
    ],
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module's name.")] = False,
    backend: BackendOption = Backend.RAY,
    rules: RulesOption = None,
    verify: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Compare each planned graph with one device."),
    ] = None,
) -> None:
    """Run code in which `import mindspore` means shardsim."""
    from shardsim.compat import execute
    from shardsim.runtime.host import keep_freed_memory

    keep_freed_memory(at_any_size=backend == Backend.LOCAL)
    status = execute(
        program[0],
        program[1:],
        is_module=is_module,
        backend=backend.value,
        rules=rules.value if rules else None,
        verify_path=verify,
    )
    raise typer.Exit(status)
