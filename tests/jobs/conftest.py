import pytest

from shardsim.jobs.job import Job


@pytest.fixture
def job(tmp_path):
    """Makes a job of YAML text, in a folder that also holds the files given as keywords."""

    def job(text, *overrides, **files):
        for name, content in {"job_yaml": text, **files}.items():
            (tmp_path / name.replace("_", ".")).write_text(content)
        return Job(tmp_path / "job.yaml", overrides)

    return job
