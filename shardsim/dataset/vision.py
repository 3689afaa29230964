"""Steps for `Dataset.map`, on images of shape [height, width, channel]."""

from collections.abc import Sequence

import numpy as np

from shardsim.dataset.transforms import Step

__all__ = ["HWC2CHW", "Normalize", "Rescale"]


def Rescale(rescale: float, shift: float) -> Step:
    return lambda image: (image * rescale + shift).astype(np.float32)


def Normalize(mean: Sequence[float], std: Sequence[float]) -> Step:
    return lambda image: ((image - np.array(mean)) / np.array(std)).astype(np.float32)


def HWC2CHW() -> Step:
    return lambda image: np.moveaxis(image, -1, 0) if image.ndim == 3 else image
