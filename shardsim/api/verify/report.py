"""What `ms.verify` returns."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

FORMAT = 1


@dataclass(frozen=True)
class Finding:
    """An error is a wrong number. A warning is waste or a surprise, and info is neither."""

    kind: str
    severity: Literal["error", "warning", "info"]
    message: str
    op: str = ""
    source: str = ""
    ranks: tuple[int, ...] = ()  # that hold wrong elements
    indices: tuple[tuple[int, ...], ...] = ()  # of the first few, in the whole tensor

    def __str__(self) -> str:
        place = ", ".join(filter(None, [self.source, self.op]))
        text = textwrap.fill(self.message, 100, initial_indent="  ", subsequent_indent="  ")
        return f"{self.severity} [{self.kind}] {place}".rstrip() + f"\n{text}"


@dataclass(frozen=True)
class Report:
    devices: int
    findings: list[Finding]  # the gravest first
    compared: int = 0  # tensors
    skipped: str | None = None  # why nothing was compared

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        findings = [
            asdict(one) | {"ranks": list(one.ranks), "indices": list(map(list, one.indices))}
            for one in self.findings
        ]
        return {"format": FORMAT, "ok": self.ok, **vars(self), "findings": findings}

    def __str__(self) -> str:
        devices = f"{self.devices:,} device{'s' * (self.devices > 1)}"
        if not self.ok:
            verdict = f"FAILED on {devices}."
        elif self.skipped:
            verdict = f"NOT COMPARED: the plan for {devices} had the static checks only."
        else:
            verdict = f"OK: {self.compared:,} tensors on {devices} were compared with one device."
        return "\n\n".join([verdict, *map(str, self.findings)])
