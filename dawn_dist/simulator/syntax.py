"""Reads the pieces of a line of LLVM IR, as LLVM itself prints it. llvmlite can parse a module, but not change it."""

import re
from dataclasses import dataclass

from dawn_dist.simulator.regions import Space

NAME = r'(?:"[^"]*"|[-\w.$]+)'
_BRACKET = re.compile(r'"[^"]*"|[][(){}<>,]')
_SPACE = re.compile(r" addrspace\((\d+)\)")
_PLAIN_TYPE = re.compile(r"\w+(?: addrspace\(\d+\))?")
_ATTRIBUTE = re.compile(
    r"(?:align (\d+)|(?:captures|dereferenceable\w*|byval|range|nofpclass|initializes)\((?:[^()]|\([^()]*\))*\)"
    r'|noundef|nonnull|noalias|readonly|writeonly|readnone|nofree|inreg|signext|zeroext|immarg|"[^"]*") '
)
_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


class UnmodelledError(Exception):
    """Names what a line has that the simulator cannot run."""


@dataclass(frozen=True)
class Operand:
    type: str
    value: str
    align: int = 1
    """What its `align` attribute claims."""

    @property
    def space(self) -> Space:
        return space_in(self.type)

    def __str__(self) -> str:
        return f"{self.type} {self.value}"


def operand(text: str) -> Operand:
    kind, rest = take_type(text)
    align = 1
    while found := _ATTRIBUTE.match(rest):
        align, rest = int(found[1] or align), rest[found.end() :]
    return Operand(kind, rest, align)


def split(text: str) -> list[str]:
    """At the commas outside all brackets, up to a closing bracket that has no opening one."""
    pieces, start, depth, end = [], 0, 0, len(text)
    for token in _BRACKET.finditer(text):
        depth += (token[0] in "[({<") - (token[0] in "])}>")
        if depth < 0:
            end = token.start()
            break
        if token[0] == "," and not depth:
            pieces.append(text[start : token.start()].strip())
            start = token.end()
    return [*pieces, last] if (last := text[start:end].strip()) else pieces


def take_type(text: str) -> tuple[str, str]:
    """The type that `text` starts with, and the rest."""
    if plain := _PLAIN_TYPE.match(text):
        return plain[0], text[plain.end() :].lstrip()
    depth = 0
    for token in _BRACKET.finditer(text) if text[0] in "[<{" else ():
        depth += (token[0] in "[({<") - (token[0] in "])}>")
        if not depth:
            return text[: token.end()], text[token.end() :].lstrip()
    raise UnmodelledError("a named type in memory")


def elements(kind: str) -> tuple[int, str]:
    """The length and the element of a vector or an array."""
    count, _, element = kind[1:-1].partition(" x ")
    return int(count), element


def fields(kind: str) -> list[str]:
    """The types in a struct."""
    return split(kind[1:])


def bits(kind: str) -> int:
    """Of a number or a vector."""
    if re.match(r"<\d", kind):
        count, element = elements(kind)
        return count * bits(element)
    if kind in _FLOAT_BITS:
        return _FLOAT_BITS[kind]
    if re.fullmatch(r"i\d+", kind):
        return int(kind[1:])
    raise UnmodelledError(f"the type {kind} in memory")


def stored_bytes(kind: str) -> int:
    """What a load or a store touches."""
    return allocated_bytes(kind) if kind[0] == "[" else -(-bits(kind) // 8)


def allocated_bytes(kind: str) -> int:
    if kind[0] == "[":
        count, element = elements(kind)
        return count * allocated_bytes(element)
    return 1 << (stored_bytes(kind) - 1).bit_length()


def natural_alignment(kind: str) -> int:
    return natural_alignment(elements(kind)[1]) if kind[0] == "[" else allocated_bytes(kind)


def space_in(text: str) -> Space:
    number = int(found[1]) if (found := _SPACE.search(text)) else 0
    if number not in tuple(Space):
        raise UnmodelledError(f"address space {number}")
    return Space(number)


def without_spaces(text: str) -> str:
    return _SPACE.sub("", text).replace("addrspacecast ", "bitcast ")
