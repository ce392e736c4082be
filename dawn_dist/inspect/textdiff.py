"""The difference of two texts of IR, leaving out what only numbering makes differ."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from rapidfuzz.distance import Indel

from dawn_dist.inspect import lines
from dawn_dist.inspect.lines import Language, Line

_NAMES = {
    Language.MLIR: re.compile(r"[%^][\w.$-]+"),
    Language.LLVM: re.compile(r"%[\w.$-]+|^[\w.$-]+(?=:)|[!#]\d+"),
    # PTX's registers are virtual. A real register's number is part of the code.
    Language.ASSEMBLY: re.compile(r"%(?:p|rs|r|rd|f|fd)\d+(?=[,;}\]+ ])(?!.*%[re][a-d]x)|(?:\.L|\$L__)\w+"),
}
_NOISE = re.compile(
    r"!\d+ = .*!DI|!\d+ = !\{|\t\.(?:loc|cfi_\w+|file)\b|(?:\.L|\$L__)(?:tmp|func_)\w+:|\s*(?:[#;]|//)|\s*$"
)
_DEFINITION = re.compile(r"(?:%[\w.$-]+(?::\d+)?, )*%[\w.$-]+(?::\d+)? = ")
_COMMENT = re.compile(r"\s+(?:#|;|//) .*")


class Row(Struct, frozen=True):
    mark: str
    """`-`, `+` or a space."""
    number: int
    """The line's number in the old text for `-`, and else in the new."""
    text: str


Hunk = tuple[Row, ...]


def compare(old: Sequence[Line], new: Sequence[Line], language: Language, context: int = 2) -> list[Hunk]:
    stretches = groupby(
        _rows(_cleaned(old, language), _cleaned(new, language), _NAMES[language]), lambda r: r.mark == " "
    )
    rows = [row for _, stretch in stretches for row in sorted(stretch, key=lambda row: row.mark == "+")]
    near = {
        at for index, row in enumerate(rows) if row.mark != " " for at in range(index - context, index + context + 1)
    }
    runs = groupby(enumerate(rows), lambda pair: pair[0] in near)
    return [tuple(row for _, row in run) for is_shown, run in runs if is_shown]


def _cleaned(whole: Sequence[Line], language: Language) -> list[Line]:
    if language is Language.MLIR:
        return [line._replace(text=lines.bare(line.text, language)) for line in whole]
    kept = (line for line in whole if not _NOISE.match(line.text))
    return [line._replace(text=_COMMENT.sub("", lines.bare(line.text, language))) for line in kept]


def _rows(old: Sequence[Line], new: Sequence[Line], names: re.Pattern[str]) -> Iterator[Row]:
    """Lines are paired without their names. A pair still differs if its values come from other places."""
    shapes: dict[str, int] = {}
    before, after = (
        [shapes.setdefault(names.sub("%", line.text.strip()), len(shapes)) for line in t] for t in (old, new)
    )
    renaming = _Renaming(names)
    for span in Indel.opcodes(before, after):
        gone, come = old[span.src_start : span.src_end], new[span.dest_start : span.dest_end]
        if span.tag != "equal":
            for mark, side in (("-", gone), ("+", come)):
                for line in side:
                    renaming.unpaired(line.text, is_old=mark == "-")
                    yield Row(mark, line.number, line.text)
            continue
        for was, now in zip(gone, come, strict=True):
            if renaming.agrees(was.text, now.text):
                yield Row(" ", now.number, now.text)
            else:
                yield from (Row("-", was.number, was.text), Row("+", now.number, now.text))


class _Renaming:
    """Which new name stands for which old one. A name is bound where it is defined, or else at its first use."""

    def __init__(self, names: re.Pattern[str]) -> None:
        self._names = names
        self._new: dict[str, str] = {}
        self._old: dict[str, str] = {}

    def agrees(self, was: str, now: str) -> bool:
        pairs = list(zip(self._names.findall(was), self._names.findall(now), strict=True))
        defined, agrees = self._defined(was), True
        for old, new in pairs:
            if old not in defined:
                agrees &= (self._new.setdefault(old, new), self._old.setdefault(new, old)) == (new, old)
        for old, new in pairs:
            if old in defined:
                self._new[old], self._old[new] = new, old
        return agrees

    def unpaired(self, text: str, *, is_old: bool) -> None:
        for name in self._defined(text):
            (self._new if is_old else self._old).pop(name, None)

    def _defined(self, text: str) -> set[str]:
        """MLIR uses a name again in each region, for results, block arguments and loop variables."""
        if text.lstrip().startswith(("^", "func.func", "llvm.func", "define")):
            return set(self._names.findall(text))
        return {name for head in _DEFINITION.findall(text) for name in self._names.findall(head)}
