"""A software profile: how a training stack runs a program.

The switches say what the stack does. The numbers say how well, and `shardsim calibrate` fits them.
Their defaults are round figures for eager PyTorch on a GPU.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from shardsim.files import bundled, documents
from shardsim.files.units import Bytes, Seconds


def _key(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Validation(documents.Document):
    """The runs that a profile was tried on, each predicted by a fit that had not seen it."""

    runs: PositiveInt
    clusters: tuple[str, ...]
    devices: tuple[PositiveInt, PositiveInt]
    features: tuple[str, ...]
    # Measured over predicted: four runs in five lie between the two.
    step_ratio: tuple[PositiveFloat, PositiveFloat]
    memory_ratio: tuple[PositiveFloat, PositiveFloat] | None = None


class Software(documents.Document):
    """A training stack."""

    name: str = "a generic stack"

    # These change the program itself, and not only its price.
    fp32_gradients: bool = _key(True, "Narrow gradients accumulate and are reduced in float32.")
    regathers: bool = _key(False, "Under sequence parallelism, the backward pass gathers again.")
    recomputes_all: bool = _key(False, "Recomputation runs a region to its end.")
    defers_reductions: bool = _key(False, "In a pipeline, ZeRO 2 reduces once a step, as ZeRO 1.")
    selective: Literal["cells", "products"] = _key(
        "cells", "Selective recomputation repeats the cheap cells, or all but every other product."
    )
    stages: Literal["even", "greedy"] = _key(
        "even", "Stages get equal layers, or each fills up until it has its share of the FLOPs."
    )

    fuses: Literal["ops", "chains", "all"] = _key(
        "ops", "One kernel serves one op, a chain of element-wise ops, or all between two products."
    )
    overlaps_gathers: bool = _key(True, "Weights are gathered ahead of their use.")
    overlaps_reductions: bool = _key(True, "Gradients are reduced during the backward pass.")
    overlaps_backward: bool = _key(False, "The backward pass has tp_overlap in any case.")
    overlaps_sends: bool = _key(False, "A stage works on while it sends.")
    scatters_sends: bool = _key(False, "Replicas each send a part, which the receivers gather.")
    persistent_buffers: bool = _key(False, "Gradients and narrow weights are never freed.")
    frees_late: bool = _key(False, "What collectives used is freed long after the host drops it.")
    in_place: bool = _key(True, "New state overwrites the old, and an op's steps one another.")

    matmul_efficiency: float = _key(0.9, "Of the device's best product.", gt=0, le=1)
    fused_efficiency: float = _key(0.5, "Of the peak, for fused products: attention.", gt=0, le=1)
    memory_efficiency: float = _key(0.6, "Of the memory bandwidth.", gt=0, le=1)
    composite_efficiency: float = _key(0.4, "The same, for kernels like softmax.", gt=0, le=1)
    operand_stall: float = _key(0.5, "Share of a product's traffic that is not hidden.", ge=0)
    ragged_stall: float = _key(1, "The further share if its rows are misaligned.", ge=0)
    fp8_passes: float = _key(1.5, "Passes over a product's operands to scale and cast them.", ge=0)
    kernel_gap: Seconds = _key(4e-6, "The device's time to start and drain a kernel.", ge=0)
    kernel_launch: Seconds = _key(2e-5, "The host's time to issue a kernel.", ge=0)
    collective_launch: Seconds = _key(1e-4, "The host's time to issue a collective.", ge=0)
    send_overhead: Seconds = _key(3e-4, "For two stages to meet for a transfer.", ge=0)
    intra_node_efficiency: float = _key(0.9, "Of a benchmark's bandwidth in a node.", gt=0, le=1)
    inter_node_efficiency: float = _key(0.8, "Of a benchmark's between nodes.", gt=0, le=1)
    interference: float = _key(0.2, "Compute lost per second of overlapped transfer.", ge=0, le=1)
    tp_hidden: float = _key(0.5, "Share of blocking collectives that tp_overlap hides.", ge=0, le=1)
    straggling: float = _key(0.005, "Slowdown of the slowest device per doubling of nodes.", ge=0)
    step_overhead: Seconds = _key(5e-3, "Loading data, logging and the like.", ge=0)

    activation_factor: float = _key(1.1, "Activations kept, over those the program needs.", gt=0)
    workspace: float = _key(1.5, "Temporaries, in float32 copies of the largest activation.", ge=0)
    late_frees: float = _key(16, "With frees_late, the buffers that wait to be freed.", ge=0)
    buckets: float = _key(0.5, "Persistent buffers: copies of all-reduced gradients.", ge=0)
    staging: float = _key(0.5, "The same of scattered gradients, during the update.", ge=0)
    stranding: float = _key(0.5, "Share of freed activations that it cannot reuse.", ge=0, le=1)
    allocator_slack: float = _key(0.05, "Reserved but unused, as a share of what is live.", ge=0)
    fixed_bytes: Bytes = _key(2**28, "The libraries' own workspaces.", ge=0)

    validation: Validation | None = None

    def unfitted(self) -> "Software":
        """The same switches, with the default numbers."""
        return Software.model_validate(
            {k: value for k, value in self if isinstance(value, bool | str)}
        )


def features(parallel: Mapping[str, Any], precision: str) -> list[str]:
    """What a job relies on that a validation may not have seen, from its `parallel` keys."""
    used = [key for key in ("tp", "pp", "cp", "ep") if (parallel.get(key) or 1) > 1]
    used += [key for key in ("zero_stage", "tp_overlap") if parallel.get(key)]
    used += ["zero-bubble"] * (parallel.get("schedule") == "zero-bubble")
    return used + [precision] * (precision in ("fp32", "fp8"))


def load_software(name_or_path: str | Path | None) -> Software:
    if name_or_path is None:
        return Software()
    path = bundled.find("software", name_or_path)
    software = documents.load(path, Software)
    is_named = "name" in software.model_fields_set
    return software if is_named else software.model_copy(update={"name": path.stem})
