"""The checks in order: read the plan, run it, run it in float64, then try the users' own ops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shardsim.api.plan import MAX_DEVICES_TO_RUN, Plan, plan, plan_for
from shardsim.api.request import Setup
from shardsim.api.verify.compare import compare, is_explicit_collective
from shardsim.api.verify.gradients import backward_plan
from shardsim.api.verify.mindspore import departures
from shardsim.api.verify.per_rank import compare_step
from shardsim.api.verify.report import Finding, Report
from shardsim.api.verify.user_ops import check_claims
from shardsim.api.verify.waste import waste, written_nodes
from shardsim.api.verify.widen import wide_array, wide_plan
from shardsim.dtypes import Array, float64, is_float
from shardsim.errors import ArgumentError, PlanError, ShardsimError, TraceError
from shardsim.files.units import size
from shardsim.graph import random, trace
from shardsim.graph.ir import Graph, Spec
from shardsim.layout import axes as ax
from shardsim.layout.layout import Region
from shardsim.planner.plan import Planned
from shardsim.planner.request import Parallel
from shardsim.program.ir import Compute
from shardsim.runtime import host

MAX_FLOPS = 1e12  # a check runs them several times in float64: minutes on a few cores
MAX_KERNELS = 5e6
_SEVERITIES = ("error", "warning", "info")


def verify(
    net: Callable[..., Any], *inputs: Any, backend: str = "local", **keywords: Any
) -> Report:
    """Plan `net` as `ms.plan` does with these keywords, and compare one step with one device.

    Outputs, gradients and updated state are compared. The net and the random counters are left
    as they were. Where inputs are `Spec`s or the job is too large, it gets the static checks only.
    """
    with _counters_kept():
        return verify_plan(plan(net, *inputs, **keywords), inputs, backend)


def verify_plan(made: Plan, inputs: Sequence[Any], backend: str = "local") -> Report:
    """The same for a plan that exists, and may be in the middle of training."""
    if backend not in ("local", "ray"):
        raise ArgumentError(f"The backend is 'ray' or 'local', not {backend!r}.")
    planned = made._planned
    findings, compared = _read(planned), 0
    skipped = _too_large(planned)
    if not skipped and any(isinstance(x, Spec) for x in inputs):
        skipped = "Its inputs are shapes without values."
    if not skipped:
        with _counters_kept():
            check = _Check(made._setup, planned, made._arrays(inputs), backend)
            findings += check.run()
        compared = check.compared
        if not compared and all(finding.severity != "error" for finding in findings):
            skipped = "Each rank has values of its own, and none has a counterpart on one device."
    if skipped:
        findings.append(Finding("not-compared", "info", f"{skipped} Only the static checks apply."))
    return Report(planned.options.devices, _merged(findings), compared, skipped)


def static_findings(planned: Planned) -> list[Finding]:
    """What can be said without running anything."""
    return _merged(_read(planned))


def _read(planned: Planned) -> list[Finding]:
    return [*waste(planned), *departures(planned)]


class _Check:
    def __init__(
        self, setup: Setup, planned: Planned, arguments: list[Array], backend: str
    ) -> None:
        self.setup, self.planned, self.arguments, self.backend = setup, planned, arguments, backend
        # Asked once: a graph that is traced again has the same feeds.
        self.fed = [produce() for produce in planned.graph.feeds.values()]
        self.compared = 0

    def run(self) -> Iterator[Finding]:
        planned, options = self.planned, self.planned.options
        if options.devices > 1 and not options.is_planned:
            yield from self._per_rank()
            return
        for node, name in written_nodes(planned).items():
            if is_explicit_collective(node, options.stage_devices):
                message = "An explicit collective has no meaning on one device, and is trusted."
                yield Finding("per-rank", "info", message, name, node.source)
        found = list(self._judged(planned))
        if not planned.graph.gradient_of and all(one.severity != "error" for one in found):
            try:
                backward = backward_plan(self.setup, planned)
            except (PlanError, TraceError) as error:
                message = f"Gradients were not compared, as they cannot be planned: {error}"
                found.append(Finding("no-gradients", "warning", message))
            else:
                found += self._judged(backward) if backward else ()
        yield from found

    def _judged(self, planned: Planned) -> Iterator[Finding]:
        given = self._given(planned.graph)
        verdict = compare(planned, given, self.backend)
        self.compared = max(self.compared, verdict.compared)
        nodes = planned.graph.distinct_nodes()
        is_narrow = any(
            is_float(x.dtype) and x.dtype != float64 for n in nodes for x in n.inputs + n.outputs
        )
        try:
            if is_narrow and not verdict.mismatch:
                verdict = compare(wide_plan(planned), list(map(wide_array, given)), self.backend)
            distinct = {(n.op, *(x.spec for x in n.inputs)): n for n in reversed(verdict.operands)}
            for node in reversed(distinct.values()):
                yield from check_claims(node, verdict.operands[node])
        except Exception as error:
            if not verdict.operands:  # our own ops all take float64
                raise
            message = f"Only gross faults were looked for, as an op fails in float64: {error}"
            yield Finding("no-float64", "warning", message)
        if verdict.mismatch:
            yield verdict.mismatch

    def _per_rank(self) -> Iterator[Finding]:
        request = replace(
            self.setup.request, devices=1, parallel=Parallel(), reporter=0, split_inputs=False
        )
        try:
            single = plan_for(replace(self.setup, request=request))._planned
        except ShardsimError:  # the net is written for one rank's shapes
            return
        ours, theirs = ([x.spec for x in own.graph.feeds] for own in (self.planned, single))
        if ours != theirs:
            return
        if any(node.op.is_users for node in single.graph.distinct_nodes()):
            yield from self._judged(single)
        self.compared = 0
        if self.planned.options.split_inputs:
            self.compared, findings = compare_step(
                self.planned,
                self._given(self.planned.graph),
                single,
                self._given(single.graph),
                self.backend,
            )
            yield from findings

    def _given(self, graph: Graph) -> list[Array]:
        """An array for each of the graph's inputs. A lazy parameter stays lazy."""
        state = [
            s.content(Region.all_of(s.spec.shape)) if callable(s.content) else s.read()
            for s in graph.reads
        ]
        return [*self.arguments, *state, *self.fed, *map(trace.data_of, graph.constants)]


def _too_large(planned: Planned) -> str | None:
    program = planned.program
    refusal = "It is too large to execute:"
    if program.devices > MAX_DEVICES_TO_RUN:
        return f"{refusal} {program.devices:,} devices, against {MAX_DEVICES_TO_RUN:,} at most."
    elements, flops, kernels = 2 * sum(x.size for x in planned.graph.inputs), 0.0, 0
    for section, _, one in program.walk():
        runs = program.runs[section]
        kernels += runs * program.stage_devices
        distinct = runs * max((ax.ways(ax.in_space(y.layout.axes)) for y in one.outputs), default=0)
        for y in one.outputs:
            elements += y.layout.shard_size * distinct
        if isinstance(one, Compute):
            reads, writes = ([b.shard for b in side] for side in (one.inputs, one.outputs))
            flops += one.op.flops(reads, writes) * distinct
    # Every tensor is kept in float64, in shards and whole, and so are the gradients.
    needed = elements * 8 * (2 if planned.graph.gradient_of else 6)
    present = host.memory_bytes() // 2
    if needed > present:
        return (
            f"{refusal} a check would keep {size(needed)}, and half this host is {size(present)}."
        )
    if flops > MAX_FLOPS:
        return f"{refusal} {flops:.1e} FLOPs in a step, against {MAX_FLOPS:.0e} at most."
    if kernels > MAX_KERNELS:
        return f"{refusal} {kernels:.1e} kernels in a step, against {MAX_KERNELS:.0e} at most."
    return None


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """What is said of many ops alike is said once."""
    groups: dict[tuple[str, str], dict[str, Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.message), {}).setdefault(finding.op, finding)
    merged = []
    for first, *others in (group.values() for group in groups.values()):
        names = ", ".join(other.op for other in others[:3])
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        merged.append(
            replace(first, message=f"{first.message} Also at {names}{more}.") if others else first
        )
    return sorted(merged, key=lambda finding: _SEVERITIES.index(finding.severity))


@contextmanager
def _counters_kept() -> Iterator[None]:
    before = random.WEIGHTS.counter, random.OPERATIONS.counter
    try:
        yield
    finally:
        random.WEIGHTS.counter, random.OPERATIONS.counter = before
