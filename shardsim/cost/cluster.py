"""A cluster file: the devices and the links between them."""

from pathlib import Path

from pydantic import Field

from shardsim.files import bundled, documents
from shardsim.files.units import Bytes, BytesPerSecond, Flops, Seconds


class PeakFlops(documents.Document):
    fp32: Flops = Field(gt=0)
    fp16: Flops | None = Field(default=None, gt=0)
    bf16: Flops | None = Field(default=None, gt=0)
    fp8: Flops | None = Field(default=None, gt=0)


class Cluster(documents.Document):
    name: str = ""
    peak_flops: PeakFlops
    memory_bytes: Bytes = Field(gt=0)
    memory_bandwidth: BytesPerSecond = Field(gt=0)
    devices_per_node: int = Field(gt=0)
    intra_node_bandwidth: BytesPerSecond = Field(gt=0)
    inter_node_bandwidth: BytesPerSecond = Field(gt=0)
    intra_node_latency: Seconds = Field(default=2e-6, ge=0)
    inter_node_latency: Seconds = Field(default=5e-6, ge=0)


def load_cluster(name_or_path: str | Path) -> Cluster:
    return documents.load(bundled.find("cluster", name_or_path), Cluster)
