"""Cluster files, software profiles, and what an estimate says of them."""

import pytest

from shardsim.cost.cluster import load_cluster
from shardsim.cost.software import load_software
from shardsim.errors import FileError
from shardsim.files import bundled
from shardsim.jobs.job import Job
from shardsim.jobs.kinds import build_workload

SMALL = ["model.layers=2", "train.global_batch=8", "parallel={devices: 8, dp: 2, tp: 4}"]


def plan(*overrides):
    return build_workload(Job("gpt3-175b", [*SMALL, *overrides])).plan()


def estimate(*overrides):
    return plan(*overrides).to_dict()["estimate"]


@pytest.mark.parametrize("name", sorted({*bundled.names("cluster")} - {"emulated"}))
def test_every_cluster_gives_a_plausible_estimate(name):
    assert 0.1 < estimate(f"cluster={name}", "software=")["mfu"] < 0.8


@pytest.mark.parametrize("name", sorted({*bundled.names("software")} - {"ideal"}))
def test_every_stack_is_calibrated(name):
    software = load_software(name)
    assert software.validation.runs > 1
    assert software.matmul_efficiency != software.unfitted().matmul_efficiency


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_bandwidth: 2039 GB/s\n", "", "memory_bandwidth: this key is required"),
        ("80 GiB", "80 Gb", "memory_bytes: the unit 'Gb' could mean bits or bytes"),
        ("25 GB/s", "25 gb/s", "inter_node_bandwidth: the unit 'gb' could mean bits or bytes"),
        ("fp32: 19.5 TFLOP/s, fp16: 312 TFLOP/s, bf16", "fp8", "peak_flops: give at least one"),
    ],
)
def test_a_bad_figure_is_named(old, new, message, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(bundled.find("cluster", "a100-80gb").read_text().replace(old, new))
    with pytest.raises(FileError, match=message):
        load_cluster(path)


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("cluster=ascend-910", "No run of Megatron-LM on Ascend 910"),
        ("cluster=tpu-v4", "TPU v4 has no fp16 rate, so products are priced as bf16"),
        ("parallel={devices: 4, tp: 4}", "validated on 8 to 2,520 devices"),
        ("parallel={devices: 8, cp: 8}", "No validated run of Megatron-LM uses cp"),
        ("software=", "generic stack is not validated"),
    ],
)
def test_a_job_outside_the_validation_is_warned_of(override, warning):
    assert warning not in str(plan())
    assert warning in " ".join(estimate(override)["warnings"])


def test_throughput_and_budget_follow_from_the_step():
    found = plan().to_dict(tokens=1e12)["estimate"]
    step, tokens, hidden = found["step_seconds"], 8 * 2048, 12288
    flops = tokens * (6 * (2 * 12 * hidden + 51200) * hidden + 12 * 2 * hidden * 2048)
    assert found["model_flops"] == flops
    assert found["mfu"] == pytest.approx(flops / step / 8 / 312e12)
    assert found["tokens_per_second"] == pytest.approx(tokens / step)
    assert found["budget"]["device_hours"] == pytest.approx(1e12 / tokens * step * 8 / 3600)
    assert found["step_seconds_range"][0] <= step <= found["step_seconds_range"][1]
    assert sum(found["split_seconds"].values()) == pytest.approx(step)


def test_per_op_recomputation_lies_between_none_and_full():
    keys = "software=torchtitan", "model.layers=4", "train.global_batch=32"
    none, selective, full = (
        estimate(*keys, f"parallel.recompute={how}") for how in ("none", "selective", "full")
    )
    assert none["step_seconds"] < selective["step_seconds"] < full["step_seconds"]
    assert none["peak_bytes"] > selective["peak_bytes"] > full["peak_bytes"]


def test_greedy_stages_count_the_output_layer():
    # The output layer has the FLOPs of four of these layers, so each stage's share is five.
    model = "model={name: transformer, layers: 16, hidden: 8, heads: 1, vocab: 512, seq: 2, "
    keys = [model + "gated_ffn: true, flash_attention: true}", "parallel={devices: 4, pp: 4}"]
    program = plan(*keys, "software=nanotron")._planned.program
    stages = [s.stage for s, name, _ in program.walk() if name.endswith("ffn.mul")]
    assert [stages.count(stage) // stages.count(3) for stage in range(4)] == [5, 5, 5, 1]
