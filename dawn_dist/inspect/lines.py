"""Reads from a stage's text where each of its lines came from, without loading a compiler."""

import re
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise, takewhile
from typing import NamedTuple

from dawn_dist.targets.triton import texts


class Language(StrEnum):
    MLIR = "mlir"
    LLVM = "llvm"
    ASSEMBLY = "assembly"


LANGUAGES = {
    ("import", "ir"): Language.MLIR,
    ("linalg", "ir"): Language.MLIR,
    ("partition", "kernel"): Language.MLIR,
    ("schedule", "ttir"): Language.MLIR,
    ("schedule", "ttgir"): Language.MLIR,
    ("schedule", "ir"): Language.MLIR,
    ("llvm", "dialect"): Language.MLIR,
    ("llvm", "ir"): Language.LLVM,
    ("codegen", "assembly"): Language.ASSEMBLY,
    ("parse", "ir"): Language.MLIR,
    ("parse", "generic"): Language.MLIR,
    ("lower", "ir"): Language.MLIR,
    ("lower", "generic"): Language.MLIR,
}
"""Each stage's parts that are code, in the order in which they are made."""


class Line(NamedTuple):
    number: int
    text: str
    places: tuple[int, ...] = ()
    """Op ids, or in a kernel positions."""
    is_code: bool = False
    """It starts an op or an instruction, as a label, a directive or a closing brace does not."""
    is_inherited: bool = False
    """The line has no location of its own, and took its neighbour's."""


_PLACE = re.compile(r'"(?:op|kernel)":(\d+):')
_PLAIN_LOCATION = re.compile(r' loc\((?:unknown|"\w+":\d+:\d+)\)')
"""Nearly all are of this form, and need no search for their closing parenthesis."""
_MLIR_FRAME = ("module ", "func.func ", "llvm.func ", "#", "//")
_CONSTANT = re.compile(r"    (%[\w.$-]+) = (?:arith\.constant|llvm\.mlir\.constant|torch\.constant)")
"""A constant at the top of a function, where no other value has its name."""
_NAME = re.compile(r"%[\w.$-]+")
_LAYOUT = re.compile(r"(#\w+) = #(?:ttg|ttng|amdg)\.")
_ALIAS = re.compile(r"#\w+")
_DEBUG = re.compile(r", !dbg !(\d+)")
# A position has no column. An op that a user wrote without a location has its line and column in that text.
_DEBUG_LINE = re.compile(r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+), scope", re.MULTILINE)
_LOC = re.compile(r"\t\.loc\t\d+ (\d+) (\d+)")
_INSTRUCTION = re.compile(r"\t@?!?%?[a-z]")
_MOVE = re.compile(
    r"\t(?:[vk]?mov[a-z0-9]*\t%\w+, %\w+"  # x86
    r"|(?:[vk]?mov\w*|ld[rp]|st[rp])\t.*(?:Spill|Reload)$"  # to or from the stack
    r"|v?p?xor\w*\t(%\w+), \1\b|(?:v?mov|vp?broadcast)\w*\t\.LCPI"  # of a constant, on x86
    r"|f?mov\t[vwxqds]\d+\S*, [vwxqds]\d+"  # AArch64
    r"|mov\.\w+ +\t%\w+, %[a-z]+\d+;"  # PTX
    r"|(?:[sv]_mov_|v_pk_mov_|v_accvgpr_)\w+ \S+, [asv][\d\[])"  # AMDGCN
)


_PTX_RESULT = re.compile(r"\t[a-z][\w.]*\s+%\w+,")
_LANES_ON = "\ts_or_b64 exec, exec"
"""AMDGCN's end of a masked access."""


def read(text: str, language: Language) -> list[Line]:
    if language is Language.MLIR:
        return _with_layouts(_with_shared_constants(_mlir(text)))
    return list(_llvm(text)) if language is Language.LLVM else _assembly(text)


def at_column(text: str, column: int) -> list[Line]:
    """The lines of the ops in MLIR whose locations have this column."""
    chosen = re.sub(r'"op":\d+:(\d+)', lambda place: f'"op":{int(place[1] == str(column))}:0', text)
    return [line for line in _mlir(chosen) if 1 in line.places]


def bare(text: str, language: Language) -> str:
    """A line without its location."""
    if language is Language.LLVM:
        return _DEBUG.sub("", text)
    if language is Language.MLIR:
        text = _PLAIN_LOCATION.sub("", text)
    while language is Language.MLIR and (start := text.rfind(" loc(")) >= 0:
        depth, end = 1, start + len(" loc(")
        while depth and end < len(text):
            depth, end = depth + (text[end] == "(") - (text[end] == ")"), end + 1
        text = text[:start] + text[end:]
    return text


def _mlir(text: str) -> list[Line]:
    """An op with a body has its location after its last closing brace, which then counts for all its own lines."""
    lines: list[Line] = []
    open_ops: list[list[int]] = []
    for index, line in enumerate(text.splitlines()):
        words = line.strip()
        if index and words.startswith("(") and words.endswith("{"):  # As `linalg.map` prints its body's arguments.
            lines.append(Line(index + 1, line))
            open_ops.append([index - 1, index])
            continue
        is_inner = words.startswith(("}", "^")) and bool(open_ops)
        lines.append(Line(index + 1, line, is_code=bool(words) and not is_inner and not words.startswith(_MLIR_FRAME)))
        if words.startswith("^") or (is_inner and words.endswith("{")):
            open_ops[-1].append(index) if open_ops else None
        elif words.endswith("{") or (words.startswith(_MLIR_FRAME) and "{" in words and not words.endswith(")")):
            open_ops.append([index])
        else:
            own = [*open_ops.pop(), index] if is_inner else [index]
            # Only `dawn lower` makes a function one of the ops.
            if (start := words.rfind(" loc(")) >= 0 and (lines[own[0]].is_code or words.startswith(' loc("op"', start)):
                places = tuple(dict.fromkeys(map(int, _PLACE.findall(words, start))))
                for member in own:
                    lines[member] = lines[member]._replace(places=places)
    return lines


def _with_shared_constants(lines: list[Line]) -> list[Line]:
    """MLIR merges equal constants and drops their locations, so such a one belongs to every op that uses it."""
    constants = {found[1]: line for line in lines if not line.places and (found := _CONSTANT.match(line.text))}
    users: dict[str, dict[int, None]] = {name: {} for name in constants}
    for line in lines if constants else ():
        for name in users.keys() & _NAME.findall(line.text):
            users[name] |= dict.fromkeys(line.places)
    for name, line in constants.items():
        lines[line.number - 1] = line._replace(places=tuple(users[name]))
    return lines


def _with_layouts(lines: list[Line]) -> list[Line]:
    """Triton defines each layout once, at the top. That line belongs to every op whose types have the layout."""
    head = takewhile(lambda line: not line.is_code, lines)
    layouts = {found[1]: line for line in head if (found := _LAYOUT.match(line.text))}
    users: dict[str, dict[int, None]] = {name: {} for name in layouts}
    # Backwards, since a layout may name an earlier one as its parent.
    for line in reversed(lines) if layouts else ():
        if found := _LAYOUT.match(line.text):
            lines[line.number - 1] = line = line._replace(places=tuple(users.get(found[1], ())))
        for name in users.keys() & _ALIAS.findall(line.text):
            users[name] |= dict.fromkeys(line.places)
    return lines


def _llvm(text: str) -> Iterator[Line]:
    positions = {node: int(position) for node, position in _DEBUG_LINE.findall(text)}
    for number, line in enumerate(text.splitlines(), 1):
        position = positions.get(found[1]) if (found := _DEBUG.search(line)) else None
        yield Line(number, line, (position,) if position else (), is_code=line.startswith("  "))


def _assembly(text: str) -> list[Line]:
    """The register allocator's moves have line 0. A spill goes with the instruction before it, the rest the next."""
    lines, position = [], 0
    for number, words in enumerate(text.splitlines(), 1):
        if found := _LOC.match(words):
            position = int(found[1]) if found[2] == "0" else 0
        is_code = _INSTRUCTION.match(words) is not None
        is_own = is_code or words.startswith("\t\t{%")  # PTX gives each operand of a matrix instruction a line.
        lines.append(Line(number, words, (position,) if is_own and position else (), is_code))
    for direction in (-1, 1):
        neighbour: tuple[int, ...] = ()
        for line in lines[::direction]:
            if line.places:
                neighbour = neighbour if line.is_inherited else line.places
            elif neighbour and _MOVE.match(line.text) and (direction == 1 or not line.text.endswith("Spill")):
                lines[line.number - 1] = line._replace(places=neighbour, is_inherited=True)
    return _in_triton(lines) if texts.is_tritons(text[: text.find("\n")]) else lines


def _in_triton(lines: list[Line]) -> list[Line]:
    """What LLVM merges, moves or adds has line 0. The end of a mask goes with what it masked, and in PTX, where a
    register seldom has two values, an instruction goes with the first to use its result.
    """
    for before, line in pairwise([line for line in lines if line.is_code]):
        if not line.places and before.places and line.text.startswith(_LANES_ON):
            lines[line.number - 1] = line._replace(places=before.places, is_inherited=True)
    users: dict[str, tuple[int, ...]] = {}
    for line in (line for line in reversed(lines) if line.is_code):
        registers = _NAME.findall(line.text)
        if not line.places and registers and _PTX_RESULT.match(line.text) and (places := users.get(registers[0])):
            lines[line.number - 1] = line = line._replace(places=places, is_inherited=True)
        users |= dict.fromkeys(registers, line.places) if line.places else {}
    return lines
