"""A Ray of our own on loopback, under a keeper process that cleans up when the driver is gone.

The keeper is this file, run as a script. It outlives a driver that is killed, which no handler
in the driver could.
"""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# Without these, and the file that `_keep` writes, Ray contacts addresses outside the machine.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOOPBACK = "127.0.0.1"

_STORE_BYTES = 80 << 20  # about the least that Ray accepts; no tensor passes through it
_LONGEST_FOLDER = 24  # Ray's sockets lie deep below it, and a socket's path has 107 bytes


class PrivateRay:
    """Starts in the background. A driver joins it with `settings` in its environment."""

    def __init__(self) -> None:
        self.settings = QUIET | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        environment = os.environ | self.settings
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONUSERBASE": site.getuserbase(),  # which would move with HOME
            "OPENBLAS_NUM_THREADS": "1",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
        }
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
            start_new_session=True,  # Ctrl-C is the driver's to handle
        )

    def address(self) -> str:
        """Wait until Ray is up."""
        assert self._keeper.stdout
        outcome, _, detail = self._keeper.stdout.readline().strip().partition(" ")
        if outcome != "up":
            raise OSError(detail or "its keeper process ended")
        return detail

    def stop(self) -> None:
        self._keeper.communicate("stop\n")  # closing is not enough if a forked child has the pipe


def _keep() -> None:
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="shardsim-", dir=parent) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = home
        import ray

        try:
            context = ray.init(
                "local",
                num_gpus=0,
                object_store_memory=_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                _temp_dir=home,
                _skip_env_hook=True,
            )
            _report(f"up {context.address_info['gcs_address']}")
            sys.stdin.readline()
        finally:
            _end_descendants()


def _end_descendants() -> None:
    import psutil  # type: ignore[import-untyped]  # Ray brings it

    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                os.sched_yield()
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _report(line: str) -> None:
    os.write(_REPORTS, f"{' '.join(line.split())}\n".encode())


if __name__ == "__main__":
    _REPORTS = os.dup(1)
    os.dup2(2, 1)  # whatever Ray prints is not a report
    try:
        _keep()
    except Exception as error:
        _report(f"failed {error}")
    os._exit(0)  # Ray's own exit handlers would look for the processes that are gone
