from pathlib import Path
from typing import Annotated

import typer


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")] = Path("job.yaml"),
    like: Annotated[
        str, typer.Option("--from", metavar="JOB", help="The bundled job to start from.")
    ] = "mlp",
) -> None:
    """Write a commented job to start from."""
    from shardsim.files import bundled
    from shardsim.files.text import accessing, read_text

    text = read_text(bundled.find("configs", like))
    with accessing(file), open(file, "x", encoding="utf-8") as new:
        new.write(text)
    print(f"Wrote {file}. Edit it, then try: shardsim plan {file}")
