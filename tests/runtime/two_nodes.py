"""Runs a job on two Ray nodes, and prints its result. Start it with `in_namespaces`.

Each node has a network namespace without a default route, and one veth pair joins the two. All
of it lives in a process namespace, and so ends with this script.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.runtime.processes import PATIENCE, actors_of, result_of, start, wait_until

ROOT = Path(__file__).parents[2]
HEAD, OTHER = "10.77.0.1", "10.77.0.2"
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
OUTERMOST = UNSHARE if os.geteuid() == 0 else [*UNSHARE, "--map-root-user"]


def why_not():
    probe = [*OUTERMOST, "sh", "-c", "ip link add type veth && nsenter --version"]
    try:
        return subprocess.run(probe, capture_output=True, text=True, check=False).stderr
    except OSError as error:
        return str(error)


def in_namespaces(job, *flags):
    """The job's result."""
    command = [*OUTERMOST, sys.executable, "-m", "tests.runtime.two_nodes", str(job), *flags]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # short, for the paths of sockets
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        child = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TMPDIR": scratch}, **pipes)
        try:
            return result_of(child)
        finally:
            child.kill()


def launch(*addresses, prefix=()):
    command = [*prefix, "sh", str(ROOT / "cluster/ray.sh"), *addresses]
    node = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert any("Ray runtime started" in line for line in node.stdout), "Ray did not start"
    return node


def main(job, loses_node):
    assert os.getpid() == 1, "only ever in namespaces of its own"
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
    holder = subprocess.Popen(["unshare", "--net", "sleep", str(10 * PATIENCE)])
    wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/1/ns/net"))
    inside = ["nsenter", f"--target={holder.pid}", "--net"]
    subprocess.run(
        f"ip link add name head type veth peer name other netns {holder.pid}".split(), check=True
    )
    for prefix, link, address in ([], "head", HEAD), (inside, "other", OTHER):
        steps = f"link set lo up\naddr add {address}/24 dev {link}\nlink set dev {link} up\n"
        subprocess.run([*prefix, "ip", "-batch", "-"], input=steps, text=True, check=True)
        assert b"default" not in subprocess.check_output([*prefix, "ip", "route"])

    nodes = [launch(HEAD), launch(OTHER, f"{HEAD}:6379", prefix=inside)]
    run = start(job, f"--set=runtime.address={HEAD}:6379")
    assert run.stderr.readline().startswith("step 1/"), run.stderr.read()
    placed = [len(actors_of(node.pid)) for node in nodes]
    if loses_node:
        subprocess.run([*inside, "ip", "link", "set", "dev", "other", "down"], check=True)
    print(json.dumps(result_of(run) | {"placed": placed}))


if __name__ == "__main__":
    main(sys.argv[1], "--lose-node" in sys.argv)
