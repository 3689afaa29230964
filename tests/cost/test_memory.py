"""Predicted live bytes against what the executor really holds."""

import pytest

from shardsim.cost.liveness import stage_memories
from shardsim.jobs.job import Job
from shardsim.jobs.kinds import build_workload
from shardsim.program.ir import Compute
from shardsim.runtime.executor import Executor
from tests.cost.machines import planned, stack

TINY = "model={name: transformer, layers: 4, hidden: 16, heads: 2, vocab: 32, seq: 16}"


def held_by_stage(workload, plan, monkeypatch):
    """The most bytes that each stage's first rank holds after any instruction."""
    program, step_once = plan._planned.program, Executor.step
    most, owners = [0] * program.stages, {}

    def observe(step, slots):
        if isinstance(step.instruction, Compute) and step.instruction.op.is_free:
            owners[step.outputs[0]] = owners.get(step.inputs[0], step.inputs[0])
        rank = step.stage * program.stage_devices
        sizes = {owners.get(n, n): own[rank].nbytes for n, own in slots.items() if rank in own}
        most[step.stage] = max(most[step.stage], sum(sizes.values()))

    def observed(executor, *arguments):
        executor.observer = observe
        return step_once(executor, *arguments)

    monkeypatch.setattr(Executor, "step", observed)
    with plan:
        plan.run(*workload.batch(0), backend="local")
    return most


@pytest.mark.parametrize(
    ("job", "keys", "tolerance"),
    [
        ("lenet", None, 0),
        ("mlp", None, 0),
        ("tiny-gpt", "devices: 4, dp: 2, tp: 2, sequence_parallel: true", 0),
        ("tiny-gpt", "devices: 2, dp: 2, zero_stage: 3, recompute: full", 0),
        ("tiny-gpt", "devices: 2, dp: 2, zero_stage: 1, micro_batch: 2", 0.01),
        # The executor delivers a send at once, and a device when it is first read.
        ("tiny-gpt", "devices: 2, pp: 2, micro_batch: 4, schedule: gpipe", 0.03),
        ("tiny-gpt", "devices: 2, pp: 2, micro_batch: 4, schedule: interleaved-1f1b", 0.03),
        ("tiny-gpt", "devices: 2, pp: 2, micro_batch: 4, schedule: zero-bubble", 0.03),
    ],
)
def test_live_bytes_are_the_executors(job, keys, tolerance, monkeypatch):
    overrides = [TINY, "data=", "train.global_batch=16", f"parallel={{{keys}}}"] if keys else []
    workload = build_workload(Job(job, ["data=", *overrides]))
    plan = workload.plan()
    held = held_by_stage(workload, plan, monkeypatch)
    assert plan.to_dict()["estimate"]["stage_peak_bytes"] == pytest.approx(held, rel=tolerance)


def test_the_tensors_alive_at_the_peak_are_one_per_micro_batch_in_flight():
    estimate = planned(4, 8, 8 * 256, dp=1, pp=4, micro_batch=256).estimate
    for stage, in_flight in ((1, 3), (2, 2)):
        peak = estimate.stage_peak(stage)
        assert (peak.phase, peak.largest[0].copies) == ("backward", in_flight)
        assert peak.largest[0].bytes == in_flight * 256 * 8 * 4
        assert sum(peak.by_kind.values()) == peak.bytes


def test_an_update_in_place_needs_no_second_copy():
    def weights(in_place):
        program = planned(4, 100, 1).program
        return stage_memories(program, in_place)[0].before[-1].sum() // (4 * 100**2)

    assert (weights(True), weights(False)) == (4, 8)


def test_the_allocator_adds_its_slack():
    bare = planned(4, 100, 10).estimate.peak_bytes
    padded = planned(4, 100, 10, stack(allocator_slack=0.5, fixed_bytes=1000)).estimate.peak_bytes
    assert padded == round(1.5 * bare + 1000)
