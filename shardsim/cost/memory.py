"""From live bytes to what a stack's allocator reserves."""

from typing import NamedTuple

import numpy as np

from shardsim.cost.liveness import ROLES, StageMemory
from shardsim.cost.model import Costs
from shardsim.cost.outline import transfer_itemsize
from shardsim.cost.software import Software
from shardsim.dtypes import Array
from shardsim.layout.moves import REDUCING
from shardsim.program.ir import Transfer


class Peak(NamedTuple):
    """A moment at which a stage may be fullest, with its live bytes by role."""

    task: int
    position: int
    weight: float
    optimizer: float
    gradient: float
    activation: float
    input: float
    largest: float = 0  # activation, in the passes
    reduced: float = 0  # gradients, in the update

    def by_kind(self, software: Software) -> dict[str, float]:
        kinds = {
            "weights": self.weight,
            "gradients": self.gradient,
            "optimizer": self.optimizer,
            "activations": self.activation * software.activation_factor + self.input,
            "buffers": self.largest * software.workspace + self.reduced * software.staging,
        }
        slack = sum(kinds.values()) * software.allocator_slack + software.fixed_bytes
        return kinds | {"slack": slack}

    def reserved(self, software: Software) -> float:
        return sum(self.by_kind(software).values())


def peaks(stage: StageMemory, costs: Costs) -> list[Peak]:
    """The fullest moment of the passes, and that of the update. The profile decides between them."""
    reduced = sum(
        one.inputs[0].layout.shard_size * transfer_itemsize(one, costs)
        for one in stage.line
        if isinstance(one, Transfer)
        and one.move.kind in REDUCING
        and one.inputs[0].role == "gradient"
    )
    made = (y for one in stage.line for y in one.outputs if y.role == "activation")
    largest = max((buffer.shard_bytes for buffer in made), default=0)
    floor = pinned(stage, reduced) if costs.software.persistent_buffers else np.zeros(len(ROLES))
    moving = floor == 0
    is_update = np.array([one.label.phase == "update" for one in stage.line], bool)

    found = [Peak(0, 0, *np.maximum(stage.before[0], floor).tolist())]
    for wanted, extra in ((~is_update, {"largest": largest}), (is_update, {"reduced": reduced})):
        moments = []
        for first, rises, tasks in stage.runs:
            positions = np.flatnonzero(wanted[first : first + len(rises)])
            if positions.size:
                task = int(tasks[(stage.before[tasks] @ moving).argmax()])
                i = int(positions[(rises[positions] @ moving).argmax()])
                moments.append((task, first + i, np.maximum(stage.before[task] + rises[i], floor)))
        if moments:
            task, position, held = max(moments, key=lambda moment: moment[2].sum())
            found.append(Peak(task, position, *held.tolist(), **extra))
    return found


def pinned(stage: StageMemory, reduced: float) -> Array:
    """Bytes by role that a stack with persistent buffers holds throughout."""
    tops = [stage.before[tasks].max(0) + rises.max(0) for _, rises, tasks in stage.runs]
    top = dict(zip(ROLES, np.max([stage.before[0], *tops], axis=0), strict=True))
    kept = {"weight": top["weight"], "gradient": max(top["gradient"], reduced)}
    return np.array([kept.get(role, 0.0) for role in ROLES])
