"""Ops and their locations in MLIR's generic form, which is the same for every dialect and needs none of them loaded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

STRING = r'"(?:[^"\\]++|\\.)*+"'
PLACE = re.compile(r'"op":(\d+):(\d+)')
_OP = re.compile(rf'\s*(?:%[^"=]*= )?({STRING})\(')
_BRACKET = re.compile(rf"{STRING}| loc\(|[()]")
_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)\n", re.MULTILINE)
_DEFINITION = re.compile(r"[#!][\w.$-]+ = ")
_MODULE = ("module", '"builtin.module"')
_USE = re.compile(rf"{STRING}|#loc\d*(?![\w.<])")
_MARKED = re.compile(rf"{PLACE.pattern}|{STRING}")


@dataclass
class Printed:
    kind: str
    parent: int | None
    """An index among the ops."""
    first: int
    last: int = -1
    """The line that has its type and its location."""
    blocks: list[int] = field(default_factory=list)
    """The lines with its blocks' arguments."""


def ops(lines: list[str]) -> list[Printed]:
    """In program order. The first is the outermost module."""
    found: list[Printed] = []
    unclosed: list[int] = []
    for number, line in enumerate(lines):
        if start := _OP.match(line):
            found.append(Printed(start[1][1:-1], unclosed[-1] if unclosed else None, number))
            unclosed.append(len(found) - 1)
        if unclosed and line.lstrip().startswith("^"):
            found[unclosed[-1]].blocks.append(number)
        elif unclosed and location(line):
            found[unclosed.pop()].last = number
    return found


def location(line: str) -> str:
    """What the `loc(...)` at the end of a line holds, or nothing."""
    return next((line[start:end] for start, end in _locations(line) if end == len(line) - 1), "")


def relocate(lines: list[str], op: Printed, place: str) -> None:
    """Its blocks' arguments too."""
    for number in (*op.blocks, op.last):
        spans = list(_locations(lines[number]))
        for start, end in reversed(spans[-1:] if number == op.last else spans):
            lines[number] = lines[number][:start] + place + lines[number][end:]


def inlined(text: str) -> str:
    """With no aliases for locations. MLIR's own flag for that also drops the module's resources."""
    aliases = dict(_ALIAS.findall(text))

    @cache
    def expanded(token: str) -> str:
        return _USE.sub(lambda use: expanded(use[0]), aliases[token]) if token in aliases else token

    lines = []
    for line in _ALIAS.sub("", text).strip("\n").split("\n"):
        if "#loc" in line:
            for start, end in reversed(list(_locations(line))):
                line = line[:start] + _USE.sub(lambda use: expanded(use[0]), line[start:end]) + line[end:]
            # What is left is a location that serves as an attribute.
            line = _USE.sub(lambda use: f"loc({expanded(use[0])})" if use[0] in aliases else use[0], line)
        lines.append(line)
    # An alias that only locations use, as for a debug scope, comes after the module, where no other place may use it.
    start = next((number for number, line in enumerate(lines) if line.startswith(_MODULE)), len(lines))
    lines[start:] = sorted(lines[start:], key=lambda line: not _DEFINITION.match(line))
    return "\n".join(lines) + "\n"


def marked(text: str) -> str:
    """Each op gets a column of its own, which a pattern passes on to the ops that it makes in its place."""
    lines = text.split("\n")
    for column, op in enumerate(ops(lines), 1):
        place = location(lines[op.last])
        own = PLACE.sub(rf'"op":\1:{column}', place) if PLACE.search(place) else f'"op":0:{column}'
        start = len(lines[op.last]) - len(place) - 1
        if place == "unknown" or PLACE.search(place):
            lines[op.last] = f"{lines[op.last][:start]}{own})"
    return "\n".join(lines)


def unmarked(text: str) -> str:
    def plain(token: re.Match[str]) -> str:
        return token[0] if token[1] is None else "unknown" if token[1] == "0" else f'"op":{token[1]}:0'

    return _MARKED.sub(plain, text)


def _locations(line: str) -> Iterator[tuple[int, int]]:
    depth = start = 0
    for token in _BRACKET.finditer(line) if " loc(" in line else ():
        if depth:
            depth += (token[0] in ("(", " loc(")) - (token[0] == ")")
            if not depth:
                yield start, token.start()
        elif token[0] == " loc(":
            depth, start = 1, token.end()
