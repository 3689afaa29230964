"""Whole programs on Ray: what they leave behind, and where they can run."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from shardsim.jobs.job import Job
from shardsim.jobs.kinds import build_workload
from shardsim.jobs.training import train
from tests.runtime import two_nodes
from tests.runtime.processes import (
    PATIENCE,
    actors_of,
    descendants,
    have_ended,
    result_of,
    start,
    wait_until,
    write_job,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")

USERS_RAY = """
import os
import ray
import shardsim as ms
from tests.runtime.nets import batch, training, values
from tests.runtime.processes import actors_of, descendants

ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20,
         _temp_dir=os.environ["HOME"])
before, local, net = dict(os.environ), training(), training()
ms.plan(local, batch(), devices=2).run(batch(), backend="local")
ms.plan(net, batch(), devices=2).run(batch(), backend="ray")
assert values(net) == values(local) and dict(os.environ) == before
assert list(descendants(os.getpid()).values()).count("raylet") == 1 and actors_of(os.getpid())
assert ray.is_initialized() and ray.available_resources()["CPU"] == 1
"""


@pytest.fixture
def scratch():
    """A home and a temporary folder, with a name short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def undisturbed(folder):
    return train(build_workload(Job(write_job(folder))), "local").losses


def test_a_killed_driver_leaves_nothing_and_is_resumed(tmp_path, scratch):
    expected = undisturbed(tmp_path)
    job = write_job(tmp_path, checkpoint_dir="saved", checkpoint_every=2, actors=2)
    private = {"HOME": str(scratch), "TMPDIR": str(scratch)}
    with start(job, "--set=runtime.slow={rank: 0, seconds: 0.5}", **private) as run:
        wait_until(lambda: list(tmp_path.glob("saved/step-*")))
        started = descendants(run.pid)
        assert len(actors_of(run.pid)) == 2
        assert [folder.stat().st_mode & 0o777 for folder in scratch.iterdir()] == [0o700]
        run.kill()
    wait_until(lambda: have_ended(started))
    assert list(scratch.iterdir()) == []

    resumed = start(job, "--resume", "--set=runtime.actors=1", **private)
    assert resumed.stderr.readline().startswith("note: resuming after step")
    assert result_of(resumed)["losses"] == expected
    assert list(scratch.iterdir()) == []


def test_ctrl_c_in_a_long_step_ends_everything_at_once(tmp_path, scratch):
    job = write_job(tmp_path, actors=1, slow={"rank": 0, "seconds": 1e4}, timeout=1e4)
    with start(job, HOME=str(scratch), TMPDIR=str(scratch)) as run:
        wait_until(lambda: actors_of(run.pid))
        started = descendants(run.pid)
        run.send_signal(signal.SIGINT)
        _, errors = run.communicate(timeout=PATIENCE)
    assert run.returncode == 130 and "Traceback" not in errors
    assert have_ended(started) and list(scratch.iterdir()) == []


def test_a_ray_that_the_user_started_is_used_and_left_running(scratch):
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(
        [sys.executable, "-c", USERS_RAY],
        cwd=two_nodes.ROOT,
        env=os.environ | quiet | {"HOME": str(scratch)},
        timeout=PATIENCE,
        check=True,
    )


def test_two_nodes_give_the_losses_of_one(tmp_path):
    if reason := two_nodes.why_not():
        pytest.skip(f"network namespaces cannot be made here: {reason}")
    expected = undisturbed(tmp_path)
    # The delay keeps the actors alive while they are counted.
    job = write_job(tmp_path, actors=3, slow={"rank": 0, "seconds": 0.1})
    result = two_nodes.in_namespaces(job)
    assert sorted(result["placed"]) == [1, 2]
    assert result["losses"] == expected
