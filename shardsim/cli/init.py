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
    from shardsim.files.writing import write_text

    source = bundled.find("configs", like)
    text, beside = read_text(source), source.with_suffix(".txt")
    with accessing(file), open(file, "x", encoding="utf-8") as new:
        new.write(text)
    if beside.exists() and not (copy := file.with_name(beside.name)).exists():  # the job's data
        write_text(copy, read_text(beside))
    print(f"Wrote {file}. Edit it, then try: shardsim plan {file}")
