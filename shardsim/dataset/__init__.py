"""Small data sets in memory, with the pipeline steps of `mindspore.dataset`."""

from shardsim.dataset import transforms, vision
from shardsim.dataset.pipeline import Dataset
from shardsim.dataset.sources import GeneratorDataset, MnistDataset, NumpySlicesDataset, config

__all__ = [
    "Dataset", "GeneratorDataset", "MnistDataset", "NumpySlicesDataset", "config", "transforms",
    "vision",
]  # fmt: skip
