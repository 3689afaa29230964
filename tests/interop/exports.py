"""Exporting jobs that a test has written, and loading the result."""

import json
import runpy
from types import SimpleNamespace

from shardsim.jobs.exporting import export
from shardsim.jobs.job import Job
from shardsim.jobs.kinds import build_workload


def workload_of(folder, model, parallel, **train):
    train = {"global_batch": 8, "optimizer": "sgd", "lr": 1.0} | train
    file = folder / "job.json"
    file.write_text(json.dumps({"model": model, "parallel": parallel, "train": train}))
    return build_workload(Job(file))


def exported(folder, target, model, parallel, **train):
    """The workload and its export, which is also written to `planned.py`."""
    workload = workload_of(folder, model, parallel, **train)
    result = export(workload, target)
    (folder / "planned.py").write_text(result.text)
    return workload, result


def loaded(folder):
    return SimpleNamespace(**runpy.run_path(str(folder / "planned.py")))
