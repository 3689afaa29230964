"""Global settings, as in MindSpore."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass
class ParallelSettings:
    device_num: int = 1
    global_rank: int = 0
    parallel_mode: str = "stand_alone"
    gradients_mean: bool = False
    full_batch: bool = False
    enable_parallel_optimizer: bool = False
    optimizer_weight_shard_size: int = -1
    pipeline_stages: int = 1
    grad_accumulation_step: int = 1


@dataclass
class GeneralSettings:
    backend: str = "local"  # where `net(x)` and `Model.train` run under a parallel mode
    cluster: str = "emulated"


# These two objects are changed in place, never replaced.
parallel = ParallelSettings()
general = GeneralSettings()


def set_context(**settings: Any) -> None:
    vars(general).update(settings)


def set_auto_parallel_context(**settings: Any) -> None:
    vars(parallel).update(settings)


def reset_auto_parallel_context() -> None:
    vars(parallel).update({field.name: field.default for field in fields(ParallelSettings)})
