"""Learning rates as lists, with one for each step. They change once an epoch."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from shardsim.common.settings import count
from shardsim.common.tensor import Tensor
from shardsim.errors import ArgumentError
from shardsim.graph.source import user_line
from shardsim.nn import schedules

__all__ = [
    "cosine_decay_lr", "exponential_decay_lr", "inverse_decay_lr", "natural_exp_decay_lr",
    "piecewise_constant_lr", "polynomial_decay_lr", "warmup_lr",
]  # fmt: skip


def piecewise_constant_lr(milestone: Sequence[int], learning_rates: Sequence[float]) -> list[float]:
    lengths = [stop - start for start, stop in pairwise([0, *milestone])]
    if len(lengths) != len(learning_rates) or min(lengths, default=0) < 1:
        raise ArgumentError(
            f"{user_line()}: the milestones must be positive and rising, with one rate for each."
        )
    return np.repeat(learning_rates, lengths).tolist()


def _listed(kind: type[schedules._Decay]) -> Callable[..., list[float]]:
    def rates(
        learning_rate: float,
        decay_rate: float,
        total_step: int,
        step_per_epoch: int,
        decay_epoch: int,
        is_stair: bool = False,
    ) -> list[float]:
        schedule = kind(learning_rate, decay_rate, decay_epoch, is_stair)
        return _by_epoch(schedule, total_step, step_per_epoch)

    return rates


exponential_decay_lr = _listed(schedules.ExponentialDecayLR)
natural_exp_decay_lr = _listed(schedules.NaturalExpDecayLR)
inverse_decay_lr = _listed(schedules.InverseDecayLR)


def cosine_decay_lr(
    min_lr: float, max_lr: float, total_step: int, step_per_epoch: int, decay_epoch: int
) -> list[float]:
    schedule = schedules.CosineDecayLR(min_lr, max_lr, decay_epoch)
    return _by_epoch(schedule, total_step, step_per_epoch)


def polynomial_decay_lr(
    learning_rate: float,
    end_learning_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    power: float,
    update_decay_epoch: bool = False,
) -> list[float]:
    schedule = schedules.PolynomialDecayLR(
        learning_rate, end_learning_rate, decay_epoch, power, update_decay_epoch
    )
    return _by_epoch(schedule, total_step, step_per_epoch)


def warmup_lr(
    learning_rate: float, total_step: int, step_per_epoch: int, warmup_epoch: int
) -> list[float]:
    return _by_epoch(schedules.WarmUpLR(learning_rate, warmup_epoch), total_step, step_per_epoch)


def _by_epoch(schedule: schedules.LearningRateSchedule, steps: int, per_epoch: int) -> list[float]:
    epochs = np.arange(count("total_step", steps)) // count("step_per_epoch", per_epoch)
    return schedule.construct(Tensor(epochs.astype(np.float64))).asnumpy().tolist()
