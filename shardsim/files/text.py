"""Text, in whichever encoding and line ending it was saved."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardsim.errors import FileError

MAX_BYTES = 4 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


@contextmanager
def accessing(path: str | Path) -> Iterator[None]:
    """Turns the system's refusal to read or write `path` into a FileError."""
    if "\0" in str(path):
        raise FileError(f"{str(path)!r} is not a file name.")
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}.") from None


def read_text(path: str | Path, limit: int = MAX_BYTES) -> str:
    with accessing(path), open(path, "rb") as file:
        raw = file.read(limit + 1)
        if len(raw) > limit:
            size = max(Path(path).stat().st_size, len(raw))
            raise FileError(f"{path}: the file has {size:,} bytes; the limit is {limit:,}.")
    return decode(raw, path)


def decode(raw: bytes, path: str | Path) -> str:
    """The text without a byte-order mark, its lines ending in a line feed."""
    for encoding in _encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            text = text.lstrip("\ufeff").removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise FileError(f"{path}: this is not text, or not in an encoding we know. Save it as UTF-8.")


def _encodings(raw: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return (encoding,)
    if 0 in raw[:2]:
        return ("utf-16-le" if raw[0] else "utf-16-be",)
    return ("utf-8", "cp1252")
