"""A Triton kernel's text at each stage: a header with what its IR does not say, and each op's location in place."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.binaries import TensorMapBox

_HEADER = re.compile(r"^(?://|;) triton (\{.*\})[ \t]*$", re.MULTILINE)
_DEFINITION = re.compile(r"^#loc(\d*) = loc\((.*)\)\n?", re.MULTILINE)
_DEBUG = re.compile(r", !dbg !\d+")
_VALUE = re.compile(r"%[\w.]+")
_ALIAS = re.compile(r"#loc(\d*)\b")


@dataclass(frozen=True)
class Header:
    version: str
    """Of the Triton that read the kernel's Python."""
    options: Mapping[str, int]
    """Such as `num_warps`. One that is another vendor's is ignored."""
    under_2gb: bool
    """Every tensor is, so AMD's buffer instructions can reach all of it."""
    shared: int = 0
    """This and the rest are known from `llvm` on."""
    threads: int = 0
    scratch: int = 0
    """Bytes of global memory for each block, where it keeps the tensor maps that it makes."""
    tensor_maps: tuple[TensorMapBox, ...] = ()
    configuration: str | None = None
    """Its name, if the kernel has `@triton.autotune`."""

    def above(self, text: str, comment: str = "//") -> str:
        return f"{comment} triton {codec.encode(self).decode()}\n{text}"


def is_tritons(text: str) -> bool:
    return _HEADER.search(text) is not None


def header(text: str) -> Header:
    if not (found := _HEADER.search(text)):
        raise StageError("a Triton kernel's text must keep its comment `triton {...}`, which holds its options")
    try:
        return codec.decode(found[1].encode(), Header)
    except codec.FormatError as error:
        raise StageError(f"the comment `triton {{...}}` is {error}") from None


def with_hoisted_located(llvm_ir: str) -> str:
    """LLVM drops the location of what it hoists out of a loop. Such an instruction takes that of its first user."""
    lines, users = llvm_ir.split("\n"), dict[str, str]()
    for number in reversed(range(len(lines))):
        if not (line := lines[number]).startswith("  "):
            if line.startswith("define "):
                users.clear()
            continue
        if " = phi " in line:
            continue
        if not _DEBUG.search(line) and (location := users.get(line.split()[0])):
            lines[number] = line = line + location
        if found := _DEBUG.search(line):
            users |= dict.fromkeys(_VALUE.findall(line), found[0])
    return "\n".join(lines)


def with_locations_in_place(printed: str) -> str:
    """Triton prints locations as aliases, so none of its lines could be read alone."""
    defined = dict(_DEFINITION.findall(printed))

    @cache
    def expanded(number: str) -> str:
        return _ALIAS.sub(lambda alias: expanded(alias[1]), defined[number])

    return _ALIAS.sub(lambda alias: expanded(alias[1]), _DEFINITION.sub("", printed)).rstrip() + "\n"
