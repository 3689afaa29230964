"""A software profile: how a training stack runs a program."""

from pathlib import Path

from shardsim.files import bundled, documents


class Software(documents.Document):
    # These three change the program itself, and not only its price.
    fp32_gradients: bool = True  # narrow gradients accumulate over micro-batches in float32
    regathers: bool = False  # under sequence parallelism, the backward pass gathers again
    recomputes_all: bool = False  # recomputation runs a region to its end


def load_software(name_or_path: str | Path | None) -> Software:
    if name_or_path is None:
        return Software()
    return documents.load(bundled.find("software", name_or_path), Software)
