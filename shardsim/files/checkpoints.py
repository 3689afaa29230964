"""Checkpoint files: whole tensors in safetensors, with a format version, checksums and notes."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardsim import dtypes
from shardsim.dtypes import Array
from shardsim.errors import FileError
from shardsim.files.text import accessing
from shardsim.files.writing import write_bytes

FORMAT = 1

_KEY = "shardsim"  # in safetensors' metadata
_DTYPES = {"BOOL": dtypes.bool_, "BF16": dtypes.bfloat16, "F8_E4M3": dtypes.float8} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}


class Checkpoint(NamedTuple):
    arrays: Mapping[str, Array]
    notes: Mapping[str, Any]  # whatever JSON can hold


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Whatever happens, `path` holds either what it held before or the whole checkpoint."""
    from safetensors.numpy import save

    arrays = {name: np.asarray(array, order="C") for name, array in checkpoint.arrays.items()}
    sums = {name: _checksum(array) for name, array in arrays.items()}
    header = json.dumps({"format": FORMAT, "crc32": sums, "notes": checkpoint.notes})
    write_bytes(path, save(arrays, {_KEY: header}), makes_folder=True)


def read(path: Path) -> Checkpoint:
    """Also reads safetensors files that others have written, which have no notes."""
    from safetensors import SafetensorError, deserialize

    with accessing(path):
        raw = path.read_bytes()
    try:
        entries = deserialize(raw)
    except SafetensorError as error:
        raise FileError(
            f"{path}: the checkpoint is truncated, or is not in the safetensors format "
            f"({len(raw):,} bytes; {error}). Use an earlier one."
        ) from None
    arrays = {}
    for name, entry in sorted(entries):
        if entry["dtype"] not in _DTYPES:
            raise FileError(f"{path}: {name} has the type {entry['dtype']}, which shardsim lacks.")
        arrays[name] = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    metadata = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")]).get("__metadata__") or {}
    return Checkpoint(arrays, _checked(path, metadata[_KEY], arrays) if _KEY in metadata else {})


def _checked(path: Path, text: str, arrays: Mapping[str, Array]) -> dict[str, Any]:
    try:
        header = json.loads(text)
        if (version := header["format"]) == FORMAT:
            sums, notes = dict(header["crc32"]), dict(header["notes"])
    except (ValueError, TypeError, KeyError):
        raise FileError(
            f"{path}: the checkpoint's notes are damaged. Use an earlier one."
        ) from None
    if version != FORMAT:
        raise FileError(
            f"{path}: the checkpoint has format {version}, and this shardsim reads {FORMAT}. "
            "Upgrade shardsim."
        )
    for name in sorted({*sums, *arrays}):
        if name not in arrays or sums.get(name) != _checksum(arrays[name]):
            raise FileError(
                f"{path}: the checkpoint is damaged: {name} does not have the checksum that it "
                "was saved with. Use an earlier one."
            )
    return notes


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)
