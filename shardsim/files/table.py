"""A table of numbers from CSV, as spreadsheets and scripts save it."""

import csv
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardsim.dtypes import Array
from shardsim.errors import FileError

LABEL_NAMES = ("label", "labels", "class", "target", "y")

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_DECIMAL_POINT = re.compile(r"[0-9]\.[0-9]")
# One that cannot be marking thousands.
_DECIMAL_COMMA = re.compile(r"(\b0|[0-9]{4}),[0-9]|[0-9],(?![0-9]{3}\b)[0-9]")
_MISSING = ("", "na", "n/a", "nan", "null", "none", "-", "?")
_SAMPLE = 50


@dataclass(frozen=True)
class Table:
    values: Array
    names: list[str]  # lower case; empty without a header
    worded: int | None  # the one column of words, if any; `values` numbers them in sorted order


def parse_table(text: str, path: Path) -> Table:
    """Title rows, empty rows, empty columns and an unnamed index column are left out."""
    rows = {
        number: line for number, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"\xa0')
    }
    if not rows:
        raise FileError(f"{path}:1: the file is empty.")
    try:
        return _Parser(rows, path).table()
    except csv.Error as error:
        raise FileError(f"{path}: not valid CSV: {error}.") from None


def commas_are_decimal(texts: Collection[str]) -> bool:
    """If one of them cannot be marking thousands, and no point marks decimals."""
    return any(map(_DECIMAL_COMMA.search, texts)) and not any(map(_DECIMAL_POINT.search, texts))


def is_missing(cell: object) -> bool:
    return str(cell).lower() in _MISSING


class _Parser:
    def __init__(self, rows: dict[int, str], path: Path) -> None:
        self.rows, self.path = rows, path
        middle = list(rows.values())[len(rows) // 2 :][:_SAMPLE]
        # A comma comes last, since beside another separator it marks decimals.
        self.separator = max("\t;|,", key=lambda mark: sum(mark in line for line in middle))
        if not any(self.separator in line for line in middle):
            raise FileError(f"{path}: expected columns separated by commas, semicolons or tabs.")
        self.sample = [self.cells(line) for line in middle]
        self.width = Counter(map(len, self.sample)).most_common(1)[0][0]

    def cells(self, line: str) -> list[str]:
        row = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def table(self) -> Table:
        header = self.take_header()
        first = next((i for i, name in enumerate(header) if name), 0)
        while first < self.width and not any(row[first:][:1] != [""] for row in self.sample):
            first += 1
        if self.width - first < 2:
            raise FileError(f"{self.path}: a table needs a column of labels and one of inputs.")
        columns = range(first, self.width)
        worded = self.worded_among(columns)
        values = self.fast(columns) if worded is None else None
        if values is None:
            values = self.slow(columns, worded)
        names = [name.lower() for name in header[first:]]
        return Table(values, names, None if worded is None else worded - first)

    def take_header(self) -> list[str]:
        """Removes the rows above the numbers, and returns the last that is as wide as they."""
        header: list[str] = []
        for number in list(self.rows):
            cells = self.cells(self.rows[number])
            numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
            is_named = any(cell.lower() in LABEL_NAMES for cell in cells if len(cell) > 1)
            is_counting = len(numbers) > 7 and numbers == list(map(str, range(len(numbers))))
            is_mostly_numbers = 2 * len(numbers) >= sum(map(bool, cells)) and len(cells) > 1
            # A first row with a spoilt cell must not pass for a header, and be lost unseen.
            is_row = len(cells) == self.width and (numbers or self.shares_a_label(cells))
            if (is_mostly_numbers or is_row) and not (is_named or is_counting):
                return header
            if len(cells) == self.width:
                header = [cell.lstrip("# ") for cell in cells]
            elif is_named:
                raise self.wrong_width(number, cells)
            del self.rows[number]
        raise FileError(f"{self.path}: the table has no rows of numbers.")

    def shares_a_label(self, cells: list[str]) -> bool:
        rows = [row for row in self.sample if any(map(_NUMBER.fullmatch, row))]
        return any(a and a == b for row in rows for a, b in zip(cells, row, strict=False))

    def wrong_width(self, line: int, cells: list[str]) -> FileError:
        return FileError(
            f"{self.path}:{line}: the row has {len(cells)} values, and the others {self.width}."
        )

    def worded_among(self, columns: range) -> int | None:
        numeric = {i for row in self.sample for i, x in enumerate(row) if _NUMBER.fullmatch(x)}
        worded = [i for i in columns if i not in numeric]
        if len(worded) > 1:
            raise FileError(
                f"{self.path}: columns {worded[0] + 1} and {worded[1] + 1} hold no numbers, and "
                "only the labels may be words. Remove the other."
            )
        return worded[0] if worded else None

    def fast(self, columns: range) -> Array | None:
        """Plain rows at the speed of C. None leaves the rest, and every error, to `slow`."""
        if columns.start:
            return None
        try:
            values = np.loadtxt(
                self.rows.values(), np.float32, comments=None, delimiter=self.separator, ndmin=2
            )
        except ValueError:
            return None
        return values if values.shape[1] == self.width and np.isfinite(values).all() else None

    def slow(self, columns: range, worded: int | None) -> Array:
        values = np.empty((len(self.rows), len(columns)), np.float32)
        words = []
        takes_commas = self.separator != "," and commas_are_decimal(self.rows.values())
        for index, (number, line) in enumerate(self.rows.items()):
            cells = self.cells(line)
            if len(cells) != self.width:
                raise self.wrong_width(number, cells)
            if worded is not None and not is_missing(cells[worded]):
                words.append(unicodedata.normalize("NFKC", cells[worded]).casefold())
                cells[worded] = "0"
            values[index] = [self.number(cells[i], takes_commas, number, i) for i in columns]
        if worded is not None:
            values[:, worded - columns.start] = np.unique(words, return_inverse=True)[1]
        return values

    def number(self, cell: str, takes_commas: bool, line: int, column: int) -> float:
        text = cell.replace("\u2212", "-")
        cause = "is not a number"
        if _NUMBER.fullmatch(text):
            if "," in text and not takes_commas:
                cause = "has a comma that could mark decimals or thousands; write it with a point"
            elif abs(value := float(text.replace(",", "."))) < 3e38:
                return value
        raise FileError(f"{self.path}:{line}: {reprlib.repr(cell)} in column {column + 1} {cause}.")
