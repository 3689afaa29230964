import shutil
import textwrap
from pathlib import Path

from shardsim.cli.options import JsonOption
from shardsim.cli.output import print_json


def command(as_json: JsonOption = False) -> None:
    """List the bundled jobs, strategies, clusters and software."""
    from shardsim.files import bundled

    kinds: dict[str, bundled.Kind] = {
        "jobs": "configs",
        "strategies": "strategies",
        "clusters": "cluster",
        "software": "software",
    }
    listed = {
        title: [_entry(bundled.folder(kind) / f"{name}.yaml") for name in bundled.names(kind)]
        for title, kind in kinds.items()
    }
    if as_json:
        print_json(listed)
        return
    columns = shutil.get_terminal_size().columns
    for title, entries in listed.items():
        print(f"{title}:")
        width = max((len(entry["name"]) for entry in entries), default=0)
        for entry in entries:
            name = f"  {entry['name']:{width}}  "
            lines = textwrap.wrap(entry["description"], max(columns - len(name), 16))
            print((name + f"\n{' ' * len(name)}".join(lines)).rstrip())


def _entry(path: Path) -> dict[str, str]:
    from shardsim.files.documents import Source

    description = Source(path).root.get("description", "")
    return {"name": path.stem, "description": description, "path": str(path)}
