"""Steps for `Dataset.map`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardsim.common.functions.arguments import dtype_of
from shardsim.dtypes import Array

__all__ = ["Compose", "OneHot", "TypeCast"]

Step = Callable[[Array], Array]


def TypeCast(data_type: Any) -> Step:
    dtype = dtype_of(data_type)
    return lambda x: np.asarray(x).astype(dtype)


def OneHot(num_classes: int) -> Step:
    return np.eye(num_classes, dtype=np.int32).__getitem__


def Compose(transforms: Sequence[Step]) -> Step:
    def composed(x: Array) -> Array:
        for step in transforms:
            x = step(x)
        return x

    return composed
