"""Random primitives. `set_seed` fixes what they draw; their own seeds are mixed in with it."""

from typing import Any, ClassVar

from shardsim.common.functions.arguments import shape_of
from shardsim.common.settings import count, number
from shardsim.common.tensor import Tensor
from shardsim.dtypes import bool_, float32, int32
from shardsim.errors import ShapeError
from shardsim.graph.source import user_line
from shardsim.ops.primitive import Bare, Primitive
from shardsim.primitives import random
from shardsim.primitives.random import next_key

__all__ = [
    "Dropout", "DropoutDoMask", "DropoutGenMask", "StandardNormal", "UniformCandidateSampler",
    "UniformInt", "UniformReal",
]  # fmt: skip


class StandardNormal(Primitive):
    op: ClassVar[Any] = random.StandardNormal

    def __init__(self, seed: int = 0, seed2: int = 0) -> None:
        self._seed = _joined(seed, seed2)

    def __call__(self, shape: Any) -> Tensor:
        return self._apply(self.op(shape_of(shape), float32, self._seed), next_key())


class UniformReal(StandardNormal):
    op = random.UniformReal


class UniformInt(Primitive):
    def __init__(self, seed: int = 0, seed2: int = 0) -> None:
        self._seed = _joined(seed, seed2)

    def __call__(self, shape: Any, minval: Any, maxval: Any) -> Tensor:
        op = random.UniformInt(shape_of(shape), int32, self._seed)
        return self._apply(op, next_key(), minval, maxval)


class Dropout(Primitive):
    """Gives the result and a boolean mask of its shape."""

    def __init__(self, keep_prob: float = 0.5, Seed0: int = 0, Seed1: int = 0) -> None:
        self.keep_prob = number("keep_prob", keep_prob, 0, 1, "(]")
        super().__init__(random.Dropout(self.keep_prob, _joined(Seed0, Seed1)))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply(self._op, x, next_key())


class DropoutGenMask(Primitive):
    """Gives a boolean mask of that shape, where MindSpore packs its bits."""

    def __init__(self, Seed0: int = 0, Seed1: int = 0) -> None:
        self._seed = _joined(Seed0, Seed1)

    def __call__(self, shape: Any, keep_prob: Any) -> Tensor:
        op = random.DropoutGenMask(shape_of(shape), bool_, self._seed)
        return self._apply(op, next_key(), Tensor(keep_prob))


class DropoutDoMask(Bare):
    def __call__(self, x: Tensor, mask: Tensor, keep_prob: Any) -> Tensor:
        return self._apply(random.DropoutDoMask(), x, mask, Tensor(keep_prob))


class UniformCandidateSampler(Primitive):
    def __init__(
        self,
        num_true: int,
        num_sampled: int,
        unique: bool,
        range_max: int,
        seed: int = 0,
        remove_accidental_hits: bool = False,
    ) -> None:
        self.num_true, sampled = count("num_true", num_true), count("num_sampled", num_sampled)
        self.remove_accidental_hits = remove_accidental_hits
        limit = count("range_max", range_max, least=sampled if unique else 1)
        seed = count("seed", seed, least=0)
        super().__init__(
            random.UniformCandidateSampler(sampled, limit, unique, seed, remove_accidental_hits)
        )

    def __call__(self, true_classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if true_classes.shape[1:] != (self.num_true,):
            raise ShapeError(
                f"{user_line()}: the true classes must be of shape (batch, {self.num_true}), not "
                f"{true_classes.shape}."
            )
        return self._apply(self._op, true_classes, next_key())


def _joined(first: int, second: int) -> int:
    return (count("a seed", first, least=0) << 31 ^ count("a seed", second, least=0)) % 2**62
