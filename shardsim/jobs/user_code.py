"""Running the Python that a job names, and reporting its failures at the user's own line."""

import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardsim.errors import FileError, ShardsimError
from shardsim.files.documents import suggest
from shardsim.jobs.job import Job

_KEY = "model.python"
_LIBRARIES = (
    str(Path(__file__).parent.parent),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<",
)


@contextmanager
def reporting_user_errors(job: Job) -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        raise FileError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        if isinstance(error, ShardsimError) and (not own or ".py:" in str(error)):
            raise
        cause = f"{type(error).__name__}: {error}"
        if not own:
            raise job.error(_KEY, cause) from None
        raise FileError(f"{own[-1].filename}:{own[-1].lineno}: {cause}\n  {own[-1].line}") from None


def load_object(job: Job, reference: str) -> Any:
    """What `FILE.py:NAME` or `package.module:NAME` refers to. NAME defaults to `build`."""
    target, _, name = reference.rpartition(":")
    if not (target and name.isidentifier()):
        target, name = reference, "build"
    is_file = target.endswith(".py")
    path = job.path(_KEY, target if is_file else ".").absolute()
    if is_file and not path.is_file():
        raise job.error(_KEY, f"there is no file {path}.")
    # As for a script, the modules beside it can be imported.
    sys.path.insert(0, str(path.parent if is_file else path))
    with reporting_user_errors(job):
        module = _import_file(path) if is_file else importlib.import_module(target)
    if not hasattr(module, name):
        defined = [key for key, held in vars(module).items() if callable(held)]
        hint = suggest(name, defined) if defined else "Define a function that returns a Cell."
        raise job.error(_KEY, f"{target} defines no {name!r}. {hint}")
    return getattr(module, name)


def _import_file(path: Path) -> Any:
    # Under a name of ours, so that a file called `random.py` hides nothing.
    spec = importlib.util.spec_from_file_location(f"_shardsim_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
