import pytest

from shardsim.runtime import host


@pytest.mark.parametrize("written", ["max\n", f"{2**63 - 4096}\n", None])
def test_a_container_without_a_limit_has_the_hosts_memory(written, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CONTAINER_LIMITS", ())
    whole = host.memory_bytes()
    if written:
        (tmp_path / "limit").write_text(written)
    monkeypatch.setattr(host, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    assert host.memory_bytes() == whole


def test_a_containers_limit_is_the_memory(tmp_path, monkeypatch):
    (tmp_path / "limit").write_text("1048576\n")
    monkeypatch.setattr(host, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    assert host.memory_bytes() == 2**20
