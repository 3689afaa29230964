"""The time and memory of a whole step."""

from dataclasses import dataclass

from shardsim.cost.model import Costs
from shardsim.program.ir import Buffer, Call, Instruction, Program


@dataclass(frozen=True)
class Estimate:
    step_seconds: float
    stage_peak_bytes: list[int]

    @property
    def peak_bytes(self) -> int:
        return max(self.stage_peak_bytes)


def simulate(program: Program, costs: Costs) -> Estimate:
    seconds, peaks = [0.0] * program.stages, [0] * program.stages
    for stage, buffer, _ in program.state:
        peaks[stage] += buffer.shard_bytes
    resident = {buffer for _, buffer, _ in program.state}
    for section, runs in program.runs.items():
        seconds[section.stage] += runs * sum(map(costs.seconds, section.instructions))
        peaks[section.stage] += _peak(section.instructions, resident)
    return Estimate(max(seconds), peaks)


def _peak(instructions: list[Instruction], outside: set[Buffer]) -> int:
    live: set[Buffer] = set()
    held = peak = 0
    for one in reversed(instructions):
        new = set(one.inputs + one.outputs) - outside - live
        live |= new
        held += sum(buffer.shard_bytes for buffer in new)
        is_call = isinstance(one, Call)
        inner = (
            _peak(one.block.instructions, {*one.block.inputs, *one.block.outputs}) if is_call else 0
        )  # type: ignore[attr-defined]
        peak = max(peak, held + inner)
        held -= sum(buffer.shard_bytes for buffer in live.intersection(one.outputs))
        live.difference_update(one.outputs)
    return peak
