"""Printing. Names and messages come from users and stores, so none is ever taken as markup or as an escape code."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import compress

import msgspec
from rich.console import Console
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from dawn_dist.artifacts.records import Status, as_utf8, encode

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GAP = 2
_MOST_FOLDED_ROWS = 200
_COLOURS = {
    Status.WAITING: "dim",
    Status.RUNNING: "blue",
    Status.VERIFIED: "green",
    Status.SIMULATED: "cyan",
    Status.COMPILED: "yellow",
    Status.FAILED: "bold red",
    Status.BLOCKED: "magenta",
}


def console(*, stderr: bool = False) -> Console:
    # In a pipe, a table is as wide as it needs to be, so that each row stays on one line.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def printable(words: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(as_utf8(words)))


def text(value: object, style: str = "") -> Text:
    if isinstance(value, Status):
        return Text(value, _COLOURS[value])
    return value if isinstance(value, Text) else Text("" if value is None else printable(str(value)), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A header that starts with `>` is for a column of numbers. A column that no row fills is left out."""
    cells = [list(map(text, row)) for row in rows]
    filled = [not cells or any(row[column].plain for row in cells) for column in range(len(headers))]
    built = Table(box=None, pad_edge=False, header_style="bold")
    for header in compress(headers, filled):
        built.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    for row in cells:
        built.add_row(*compress(row, filled))
    return built


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As `table`, which takes milliseconds a row to fold its cells into the terminal. A long table is not folded."""
    output, cells = console(), [list(map(text, row)) for row in rows]
    if len(cells) <= _MOST_FOLDED_ROWS:
        return output.print(table(headers, cells))
    lines: list[list[Segment]] = [[] for _ in range(len(cells) + 1)]
    for header, *column in zip(headers, *cells, strict=True):
        if width := max(cell.cell_len for cell in column):
            width = max(width, len(name := header.lstrip(">")))
            for line, cell in zip(lines, (Text(name, "bold"), *column), strict=True):
                padding = " " * (width - cell.cell_len)
                padded = padding + cell.plain if header.startswith(">") else cell.plain + padding
                line.append(Segment(" " * _GAP * bool(line) + padded, output.get_style(cell.style or "none")))
    return output.print(Segments(segment for line in lines for segment in (*line, Segment.line())), crop=False)


def print_wide(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that the terminal has no room for go on in another table, which repeats the first column."""
    output, cells = console(), [list(map(text, row)) for row in rows]
    widths = {
        column: max(len(header.lstrip(">")), *(row[column].cell_len for row in cells))
        for column, header in enumerate(headers)
        if any(row[column].plain for row in cells)
    }
    groups = [[0]]
    for column in list(widths)[1:]:
        if len(groups[-1]) > 1 and sum(widths[other] + _GAP for other in groups[-1]) + widths[column] > output.width:
            groups.append([0])
        groups[-1].append(column)
    for group in groups:
        if group is not groups[0]:
            output.line()
        output.print(table([headers[c] for c in group], ([row[c] for c in group] for row in cells)))


def say(words: str, style: str = "", *, stderr: bool = False) -> None:
    say_all([(words, style)], stderr=stderr)


def say_all(lines: Iterable[tuple[str, str]], *, stderr: bool = False) -> None:
    """Prints each line in its own style."""
    output = console(stderr=stderr)
    styled = (Segment(printable(words), output.get_style(style or "none")) for words, style in lines)
    output.print(Segments(styled, new_lines=True), crop=False)


def print_json(record: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(encode(record, order=None)) + b"\n")


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
