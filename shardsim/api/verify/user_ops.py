"""What a user's op claims, tried on one device in float64: a wrong VJP is wrong there too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardsim.api.verify.report import Finding
from shardsim.api.verify.rounding import expanded, finite, fits_float32, wide_evaluate
from shardsim.api.verify.widen import wide_array
from shardsim.dtypes import Array, epsilon, float32, float64, is_float
from shardsim.errors import TraceError
from shardsim.graph import trace
from shardsim.graph.autodiff import gradients
from shardsim.graph.ir import Node


def check_claims(node: Node, operands: Sequence[Array]) -> list[Finding]:
    with np.errstate(all="ignore"):
        probe = _Probe(node, list(map(wide_array, operands)))
        try:
            return [*probe.expansion(), *probe.linearity(), *probe.vjp()]
        except TraceError as error:
            return [Finding("vjp", "error", str(error), node.name, node.source)]


class _Probe:
    def __init__(self, node: Node, operands: Sequence[Array]) -> None:
        self.node, self.op, self.rng = node, node.op, np.random.default_rng(0)
        self.floats = [i for i, x in enumerate(operands) if is_float(x.dtype)]
        self.sizes = {i: _sizes(operands[i]) for i in self.floats}
        # Real operands often sit on a kink, as zeros and ties do. A point beside them does not.
        beside = self._moved(operands, self.floats, lambda x: 1e-3 * self.rng.random(x.shape))
        is_inside = _non_finite(self._at(beside)) <= _non_finite(self._at(operands))
        self.point = beside if is_inside else operands
        self.results = self._at(self.point)
        is_single = any(is_float(y.dtype) and fits_float32(y) for y in self.results)
        self.epsilon = epsilon(float32 if is_single else float64)

    def expansion(self) -> Iterator[Finding]:
        if self.op.has_kernel and self.op.has_expand:
            others = list(map(wide_array, expanded(self.op, self.point)))
            if difference := self._difference(others, self.results):
                yield self._finding("expand", f"expand and kernel disagree: {difference}.")

    def linearity(self) -> Iterator[Finding]:
        for group in self.op.linear(*(x.spec for x in self.node.inputs)):
            if not set(group) <= set(self.floats):
                continue
            # Two parts, as two ranks might hold them.
            first = self._moved(self.point, group, lambda x: self.rng.standard_normal(x.shape))
            second = [x - first[i] if i in group else x for i, x in enumerate(self.point)]
            parts = list(zip(self._at(first), self._at(second), strict=True))
            scale = max(float(np.abs(finite(a * 1.0)).max(initial=0)) for a, _ in parts)
            if difference := self._difference([a + b for a, b in parts], self.results, scale):
                yield self._finding(
                    "linear",
                    f"linear() lists the operands {list(group)}, but the results on two parts of "
                    f"them do not add up to the result on their sum: {difference}.",
                )

    def vjp(self) -> Iterator[Finding]:
        """Along a random direction of each operand, the VJP must give the kernel's slope."""
        cotangents = {
            i: self.rng.standard_normal(y.shape) * np.isfinite(y)
            for i, y in enumerate(self.results)
            if is_float(y.dtype)
        }
        if not (self.op.has_vjp and cotangents):
            return
        for i, gradient in zip(self.floats, self._gradients(cotangents), strict=True):
            direction = np.asarray(self.rng.standard_normal(self.point[i].shape))
            # Short steps suit an op with kinks, and long ones an operand of little influence.
            steps = (self.epsilon ** (1 / root) for root in (2, 3, 6))
            doubt, slope = min(self._slope(i, direction, step, cotangents) for step in steps)
            if gradient is None:
                if abs(slope) > doubt:
                    message = f"vjp gives operand {i} no gradient, though the result depends on it."
                    yield replace(self._finding("vjp", message), severity="warning")
                continue
            terms = gradient * self.sizes[i] * direction
            claimed = float((finite(terms) if _non_finite(self.results) else terms).sum())
            if doubt < np.inf and not abs(claimed - slope) <= doubt:
                yield self._finding(
                    "vjp",
                    f"vjp gives a wrong gradient for operand {i}: along a random direction it "
                    f"implies a slope of {claimed:.6g}, and finite differences give {slope:.6g}.",
                )

    def _slope(
        self, operand: int, direction: Array, step: float, cotangents: dict[int, Array]
    ) -> tuple[float, float]:
        """How far a central difference may be off, and that difference."""
        ahead = self._at(self._moved(self.point, [operand], lambda _: step * direction))
        behind = self._at(self._moved(self.point, [operand], lambda _: -step * direction))
        if _non_finite(ahead + behind) > 2 * _non_finite(self.results):
            return np.inf, 0  # the step left the op's domain
        doubt = slope = 0.0
        for i, dy in cotangents.items():
            y, rise = self.results[i], finite(ahead[i] - behind[i]) / (2 * step)
            # The second difference bounds what kinks and curvature add to the first.
            bend = np.abs(finite(ahead[i] + behind[i] - 2 * y)) / step
            rounding = 16 * self.epsilon * np.abs(finite(y)) / step
            doubt += 4 * float(np.linalg.norm(dy * (4 * bend + rounding + step * np.abs(rise))))
            slope += float((dy * rise).sum())
        return doubt, slope

    def _gradients(self, cotangents: dict[int, Array]) -> list[Array | None]:
        tape = trace.Trace(eager=True, source=self.node.source)
        with trace.tracing(tape):
            inputs = list(map(trace.constant, self.point))
            result = self.op(*inputs)
            outputs = result if isinstance(result, tuple) else (result,)
            seeds = [
                (outputs[i], trace.constant(np.asarray(dy, outputs[i].dtype)))
                for i, dy in cotangents.items()
            ]
            found = gradients(tape, 0, seeds, [inputs[i] for i in self.floats])
        return [trace.data_of(dx) if dx in tape.gradient_of else None for dx in found]

    def _moved(
        self, point: Sequence[Array], which: Sequence[int], by: Callable[[Array], Any]
    ) -> Sequence[Array]:
        return [
            np.asarray(x + self.sizes[i] * by(x)) if i in which else x for i, x in enumerate(point)
        ]

    def _at(self, point: Sequence[Array]) -> list[Array]:
        return wide_evaluate(self.node, point)

    def _difference(
        self, results: Sequence[Array], expected: Sequence[Array], scale: float = 0
    ) -> str | None:
        for ours, theirs in zip(results, expected, strict=True):
            size = max(scale, float(np.abs(finite(theirs * 1.0)).max(initial=0)))
            wrong = ~np.isclose(ours, theirs, 0, size * self.epsilon**0.5, equal_nan=True)
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return f"{ours[at]:.6g} against {theirs[at]:.6g} at index {list(at)}"
        return None

    def _finding(self, kind: str, message: str) -> Finding:
        return Finding(
            kind, "error", f"{self.op.name}: {message}", self.node.name, self.node.source
        )


def _non_finite(arrays: Sequence[Array]) -> int:
    return sum(int((~np.isfinite(y)).sum()) for y in arrays)


def _sizes(x: Array) -> Array:
    """How far each element may be moved: by its own magnitude, or if zero by the typical one."""
    size = np.abs(finite(x))
    return np.where(size > 0, size, (size.mean() if size.any() else 1.0))
