"""A verifier that works out again what lowering and pipelining claim."""

from shardsim.layout import axes as ax
from shardsim.program.ir import Accumulate, Program, Send, Transfer
from shardsim.program.order import Unrolled


def check_program(program: Program) -> None:
    """Asserts that the schedule ends, and that each buffer is made once, on its readers' stage."""
    unrolled = Unrolled(program)
    stages = {unrolled.slot(buffer): stage for stage, buffer, _ in program.state}
    for _, stage, buffer, layout in program.inputs:
        stages.update((unrolled.slot(buffer, m), stage) for m in range(layout.micro_batches))
    for step in unrolled.steps:
        instruction, stage, name, outputs = step.instruction, step.stage, step.name, step.outputs
        assert all(stages.get(slot) == stage for slot in step.inputs), f"{name} lacks an operand"
        if isinstance(instruction, Accumulate):
            assert not ax.in_time(instruction.outputs[0].layout.pending), name
        else:
            assert stages.keys().isdisjoint(outputs), f"{name} writes a buffer again"
        if isinstance(instruction, Transfer):
            ends = zip(
                (instruction.move.source, instruction.move.target),
                instruction.inputs + instruction.outputs,
                strict=True,
            )
            assert all(end.shard_shape == buffer.layout.shard_shape for end, buffer in ends), name
        stages.update(
            dict.fromkeys(outputs, instruction.to if isinstance(instruction, Send) else stage)
        )
    for stage, buffer in program.outputs:
        assert stages[unrolled.slot(buffer)] == stage and not buffer.layout.pending, buffer.name
    for stage, buffer, updated in program.state:
        if updated:
            assert stages[unrolled.slot(updated)] == stage, buffer.name
            assert updated.layout == buffer.layout and updated.dtype == buffer.dtype, buffer.name
