"""A program's collectives, as the plan lists them."""

from typing import NamedTuple, get_args

from shardsim.graph.ir import Phase
from shardsim.layout.moves import total_size
from shardsim.program.ir import Instruction, Program, Send, Transfer


class Collective(NamedTuple):
    kind: str
    op: str
    phase: Phase
    group_size: int
    bytes: int  # received by all devices together in one step
    reason: str
    runs: int  # in one step
    stage: int
    instruction: Instruction


def collectives(program: Program) -> list[Collective]:
    found = []
    for section, name, instruction in program.walk():
        if isinstance(instruction, Transfer) and instruction.move.elements:
            move = instruction.move
            kind, size, elements, reason = (
                move.kind,
                move.group_size,
                move.elements,
                instruction.reason,
            )
            counted = max(move.source.micro_batches, move.target.micro_batches)
            entry = (str(kind), size, elements, reason, counted)
        elif isinstance(instruction, Send):
            layout = instruction.inputs[0].layout
            which = {1: "the next", -1: "the previous"}.get(
                instruction.to - section.stage, "another"
            )
            reason = f"{which} stage needs it"
            entry = ("Send", 2, total_size(layout), reason, layout.micro_batches)
        else:
            continue
        what, size, elements, reason, counted = entry
        runs = program.runs[section]
        nbytes = elements * runs // counted * instruction.inputs[0].dtype.itemsize
        phase = instruction.label.phase
        found.append(
            Collective(what, name, phase, size, nbytes, reason, runs, section.stage, instruction)
        )
    return sorted(found, key=lambda entry: get_args(Phase).index(entry.phase))
