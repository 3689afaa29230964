"""Checkpoint files: whole tensors in safetensors, with a format version, checksums and notes."""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardsim import dtypes
from shardsim.dtypes import Array
from shardsim.errors import FileError
from shardsim.files.text import accessing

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
    with accessing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, save(arrays, {_KEY: header}))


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


def _replace(path: Path, content: bytes) -> None:
    draft, folder = f".{path.name}.{os.getpid()}.draft", os.open(path.parent, os.O_RDONLY)
    try:
        try:  # a file without a name is not left behind, even by a process that is killed
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
            is_named = False
        except (AttributeError, OSError):
            descriptor = os.open(draft, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o666, dir_fd=folder)
            is_named = True
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
            if not is_named:
                os.link(f"/proc/self/fd/{descriptor}", draft, dst_dir_fd=folder)
        os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        os.fsync(folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
        os.close(folder)
