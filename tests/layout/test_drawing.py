import re

import shardsim as ms

GRID = ms.Layout((2, 2, 2), ("a", "b", "c"))


def cells(drawn):
    rows = [line.split("|")[1:-1] for line in str(drawn).splitlines() if "|" in line]
    return [[cell.strip() for cell in row] for row in rows]


def test_a_layout_draws_its_ranks():
    assert str(ms.Layout((2, 3), ("dp", "mp"))).splitlines() == [
        "Layout((2, 3), ('dp', 'mp'))",
        "       mp=0   mp=1   mp=2",
        "     +------+------+------+",
        "dp=0 |  0   |  1   |  2   |",
        "     +------+------+------+",
        "dp=1 |  3   |  4   |  5   |",
        "     +------+------+------+",
    ]


def test_a_placement_draws_who_holds_each_slice():
    assert cells(GRID(("c", "a"), "None")) == [["0 2"], ["4 6"], ["1 3"], ["5 7"]]
    assert cells(GRID("c", "None", "a")) == [["0 2", "4 6"], ["1 3", "5 7"]]
    assert cells(GRID("None", "a")) == [["0-3", "4-7"]]
    assert cells(GRID("None")) == [["0-7"]]


def test_a_large_grid_shows_its_corners():
    drawn = cells(ms.Layout((128, 128), ("dp", "tp")))
    assert len(drawn) == len(drawn[0]) == 8
    assert drawn[0][-2:] == ["...", "127"] and drawn[-1][-1] == "16383"


def test_a_notebook_gets_the_same_cells_and_names_as_text():
    placement = ms.Layout((2, 2), ("<b>", "x"))("x", "<b>")
    assert re.findall(r"<td.*?>(.*?)</td>", placement._repr_html_()) == ["0", "2", "1", "3"]
    assert "<b>" not in placement._repr_html_() + placement.grid._repr_html_()
