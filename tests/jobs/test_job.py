import pytest

from shardsim.errors import FileError
from shardsim.files import bundled
from shardsim.jobs.job import Job

LEAST = "model: {name: mlp}\nparallel:\n  devices: 4\n"


@pytest.mark.parametrize("name", bundled.names("configs"))
def test_bundled_jobs_load_and_find_their_files(name):
    assert Job(name).plan_options()["cluster"].is_file()


def test_only_the_parallel_keys_that_were_given_reach_the_planner(job):
    options = job(
        LEAST + "  tp: 2\n  dp:\n  memory_limit: 1 GiB\n", "parallel.zero_stage=0"
    ).plan_options()
    assert options["parallel"] == {"tp": 2, "zero_stage": 0}
    assert (options["devices"], options["memory_limit"]) == (4, 2**30)


def test_paths_are_relative_to_the_job_but_typed_ones_to_the_working_folder(
    job, tmp_path, monkeypatch
):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "s.yaml").touch()
    monkeypatch.chdir(elsewhere)
    written = job(LEAST + "  strategy: s.yaml\n", s_yaml="")
    typed = job(LEAST, "parallel.strategy=s.yaml")
    assert written.plan_options()["strategy"].samefile(tmp_path / "s.yaml")
    assert typed.plan_options()["strategy"].samefile(elsewhere / "s.yaml")


def test_an_override_replaces_its_alternative():
    assert Job("lenet", ["data.path=x.csv"]).data.name is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST.replace("4", "0"), ":3: parallel.devices: should be from 1 to 65,536, not 0"),
        (LEAST.replace("4", "65537"), ":3: parallel.devices: .*65,536, not 65,537"),
        (LEAST.replace("devices", "device"), ":3: parallel.device: .*Did you mean 'devices'"),
        ("model: {name: mlp}\n", ":1: parallel: this key is required"),
        (LEAST.replace("mlp", "mlp, heads: 2"), ":1: model.heads: a model of kind mlp takes only"),
        (LEAST.replace("mlp", "mlp, python: a.py"), ":1: model: .*not name and python"),
        (LEAST + "  memory_limit: 70 Gb\n", ":4: parallel.memory_limit: .*bits or bytes"),
        (LEAST.replace("mlp", "mlp, hidden: 1e12"), ":1: model.hidden: should be less than"),
        (LEAST + "  memory_limit: 0\n", ":4: parallel.memory_limit: .*above zero"),
        (LEAST + "cluster: emulted\n", ":4: cluster: .*Did you mean 'emulated'"),
        (LEAST + "  strategy: none.yaml\n", ":4: parallel.strategy: .*no such strategy file"),
        (LEAST + "data: {name: mnist, path: a}\n", ":4: data.path: cannot go with data.name"),
    ],
)
def test_errors_name_line_and_key(job, text, message):
    with pytest.raises(FileError, match=r"job\.yaml" + message):
        job(text).plan_options()
