"""Which ranks hold each slice, as a table for the terminal or for a notebook."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from shardsim.layout import axes as ax
from shardsim.layout.axes import Axes

# From Paul Tol's "light" scheme, which colour-blind readers can tell apart under black text.
COLOURS = ("#77AADD", "#EE8866", "#EEDD88", "#FFAABB", "#99DDFF", "#44BB99", "#BBCC33", "#DDDDDD")

_SHOWN = 8  # rows or columns
_GAP = "..."


class Drawing(NamedTuple):
    title: str
    columns: list[str]
    rows: list[tuple[str, list[str]]]  # each with its heading

    def text(self) -> str:
        table = [["", *self.columns], *([heading, *cells] for heading, cells in self.rows)]
        margin, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        rule = f"{'':{margin}} +" + "".join("-" * (width + 2) + "+" for width in widths)

        def line(row: list[str], wall: str) -> str:
            cells = (f" {cell:^{n}} {wall}" for cell, n in zip(row[1:], widths, strict=True))
            return f"{row[0]:{margin}} {wall}{''.join(cells)}".rstrip()

        lines = [self.title, line(table[0], " "), rule]
        for row in table[1:]:
            lines += [line(row, "|"), rule]
        return "\n".join(filter(None, lines))

    def html(self) -> str:
        def headings(*texts: str) -> str:
            style = "text-align:center;font-weight:400;padding:.2em .5em"
            return "".join(f'<th style="{style}">{escape(text)}</th>' for text in texts)

        def cell(text: str, number: int) -> str:
            paint = f"background:{COLOURS[number % len(COLOURS)]};color:#111;" * (text != _GAP)
            return f'<td style="{paint}text-align:center;padding:.6em 1em">{text}</td>'

        step = min(len(self.columns), len(COLOURS) - 1)  # so that no cell is like the one above
        rows = [headings("", *self.columns)] + [
            headings(heading) + "".join(cell(text, i * step + j) for j, text in enumerate(cells))
            for i, (heading, cells) in enumerate(self.rows)
        ]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        style = "border-collapse:separate;border-spacing:2px"
        return f'<p><code>{escape(self.title)}</code></p><table style="{style}">{body}</table>'


def draw(title: str, down: Mapping[str, Axes], across: Mapping[str, Axes], copies: Axes) -> Drawing:
    """A cell per coordinate along the named axes. Its ranks differ along `copies`."""
    # A cell that lists several ranks is wide.
    rows, columns = _places(down, _SHOWN), _places(across, _SHOWN // (2 if copies else 1))

    def cell(row: int | None, column: int | None) -> str:
        if row is None or column is None:
            return _GAP
        ranks = sorted(ax.group(copies, row + column))
        if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
            return f"{ranks[0]}-{ranks[-1]}"
        return " ".join(_GAP if i is None else str(ranks[i]) for i in _some(len(ranks), 4))

    return Drawing(
        title,
        [heading for heading, _ in columns],
        [(heading, [cell(row, column) for _, column in columns]) for heading, row in rows],
    )


def _places(named: Mapping[str, Axes], most: int) -> list[tuple[str, int | None]]:
    """The heading and the first rank of each coordinate that is shown."""
    ranks = ax.group(tuple(axis for axes in named.values() for axis in axes), 0)

    def heading(rank: int) -> str:
        return ", ".join(f"{name}={ax.index(axes, rank)}" for name, axes in named.items())

    shown = _some(len(ranks), most)
    return [(_GAP, None) if i is None else (heading(ranks[i]), ranks[i]) for i in shown]


def _some(count: int, most: int) -> Sequence[int | None]:
    """All positions, or the first few, a gap and the last."""
    return range(count) if count <= most else [*range(most - 2), None, count - 1]
