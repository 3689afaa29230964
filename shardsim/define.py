"""What it takes to define an op as shardsim defines its own. See docs/writing-ops.md."""

from shardsim.graph.factors import Parts, Rule, Windowed
from shardsim.graph.ir import Spec
from shardsim.graph.op import Op, Shard
from shardsim.layout.layout import Region, Window

__all__ = ["Op", "Parts", "Region", "Rule", "Shard", "Spec", "Window", "Windowed"]
