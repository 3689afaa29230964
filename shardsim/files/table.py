"""A table of numbers from CSV, as spreadsheets and scripts save it."""

import csv
import re
import reprlib
from collections import Counter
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
        worded = next((i for i in (columns[-1], *columns) if self.is_worded(i)), None)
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
            is_data = 2 * len(numbers) >= sum(map(bool, cells)) and len(cells) > 1
            if is_data and not (is_named or is_counting):
                return header
            if len(cells) == self.width:
                header = [cell.lstrip("# ") for cell in cells]
            elif is_named:
                raise self.wrong_width(number, cells)
            del self.rows[number]
        raise FileError(f"{self.path}: the table has no rows of numbers.")

    def wrong_width(self, line: int, cells: list[str]) -> FileError:
        return FileError(
            f"{self.path}:{line}: the row has {len(cells)} values, and the others {self.width}."
        )

    def is_worded(self, column: int) -> bool:
        return not any(_NUMBER.fullmatch("".join(row[column:][:1])) for row in self.sample)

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

    def has(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self.rows.values()))

    def slow(self, columns: range, worded: int | None) -> Array:
        values = np.empty((len(self.rows), len(columns)), np.float32)
        words = []
        commas_are_decimal = (
            self.separator != "," and self.has(_DECIMAL_COMMA) and not self.has(_DECIMAL_POINT)
        )
        for index, (number, line) in enumerate(self.rows.items()):
            cells = self.cells(line)
            if len(cells) != self.width:
                raise self.wrong_width(number, cells)
            if worded is not None and cells[worded].lower() not in _MISSING:
                words.append(cells[worded].casefold())
                cells[worded] = "0"
            values[index] = [self.number(cells[i], commas_are_decimal, number, i) for i in columns]
        if worded is not None:
            values[:, worded - columns.start] = np.unique(words, return_inverse=True)[1]
        return values

    def number(self, cell: str, commas_are_decimal: bool, line: int, column: int) -> float:
        text = cell.replace("\u2212", "-")
        cause = "is not a number"
        if _NUMBER.fullmatch(text):
            if "," in text and not commas_are_decimal:
                cause = "has a comma that could mark decimals or thousands; write it with a point"
            elif abs(value := float(text.replace(",", "."))) < 3e38:
                return value
        raise FileError(f"{self.path}:{line}: {reprlib.repr(cell)} in column {column + 1} {cause}.")
