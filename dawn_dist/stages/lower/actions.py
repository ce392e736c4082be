"""Which rewrite patterns matched. MLIR's action log lists every pattern that was tried, and not how it fared."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from dawn_dist.plan.frames import Rewrite
from dawn_dist.plan.model import Digest
from dawn_dist.stages.lower import generic

MOST_PROBES = 100
"""Runs of the tool for one pass."""
_EVENT = re.compile(r"^\[thread [^\]]*\] (?:completed|begins \([^)]*\) Action (.*))", re.MULTILINE)
_PATTERN = re.compile(r'`apply-pattern pattern: (?P<name>.*?)`? \((?P<op>[^"()]*"(?P<kind>[^"]+)"\(.*)')
_NAMESPACE = re.compile(r"(?:\(anonymous namespace\)|\{anonymous\}|\w+)::")
_NUMBERING = re.compile(r"[%^][\w#:.$-]+|(?<=[#!])[a-z_]+\d*\b| loc\(.*")


@dataclass(frozen=True)
class Try:
    number: int
    """From 0, as MLIR's debug counter counts."""
    pattern: str
    kind: str
    place: int
    column: int | None
    is_greedy: bool
    is_last: bool
    """A driver tries an op's patterns until one matches, so only the last in a row can have."""

    def rewrite(self, before: Digest, after: Digest, column: int | None = None) -> Rewrite:
        return Rewrite(self.place, self.kind, self.pattern, before, after, column)


def read(log: str) -> list[Try]:
    tried: list[tuple[re.Match[str] | None, bool]] = []
    is_last: list[bool] = []
    # For each action that has begun, its words, and the row of tries that are directly inside it.
    inside: list[tuple[str, list[int]]] = [("", [])]
    for words in _EVENT.findall(log):
        if not words:
            del inside[max(1, len(inside) - 1) :]
            continue
        if words.startswith("`apply-pattern"):
            found, row = _PATTERN.match(words), inside[-1][1]
            before = [each for index in row if (each := tried[index][0])]
            if found and before and all(b["op"] == found["op"] and b["name"] != found["name"] for b in before):
                is_last[row[-1]] = False
            else:
                row.clear()
            row.append(len(tried))
            tried.append((found, any(outer.startswith("GreedyPatternRewriteIteration") for outer, _ in inside)))
            is_last.append(True)
        inside.append((words, []))
    return [_try(n, found, is_greedy, is_last[n]) for n, (found, is_greedy) in enumerate(tried) if found]


def _try(number: int, found: re.Match[str], is_greedy: bool, is_last: bool) -> Try:
    place = generic.PLACE.search(found["op"].rpartition(" loc(")[2])
    name = _NAMESPACE.sub("", found["name"]) or "an unnamed pattern"
    return Try(number, name, found["kind"], int(place[1]) if place else 0, place and int(place[2]), is_greedy, is_last)


def converted(tries: Sequence[Try], before: str, after: str) -> list[Try]:
    """The matches of a dialect conversion: the last try on each op that is gone, or has other types or attributes.

    A conversion that is cut short rolls everything back, so `Search` cannot find these. Both texts are marked.
    """
    candidates = [each for each in tries if each.is_last and not each.is_greedy and each.column]
    was, now = (_signatures(text) if candidates else {} for text in (before, after))

    def has_changed(op: tuple[int | None, str]) -> bool:
        return op not in now or (op in was and was[op].isdisjoint(now[op]))

    return [each for each in candidates if has_changed((each.column, each.kind))]


def _signatures(text: str) -> dict[tuple[int | None, str], set[str]]:
    """By column and kind."""
    lines, found = text.split("\n"), defaultdict[tuple[int | None, str], set[str]](set)
    for op in generic.ops(lines):
        for _, column in generic.PLACE.findall(generic.location(lines[op.last])):
            found[int(column), op.kind].add(" ".join(_NUMBERING.sub("", lines[n]).strip() for n in (op.first, op.last)))
    return found


class Search:
    """Bisects for the matches of the greedy driver, which also folds and erases ops, so that their fate tells nothing.

    To skip a try that fails changes nothing. So one matched if the pass ends otherwise with it than without.
    """

    def __init__(self, tries: Sequence[Try], state: Callable[[int], str | None]) -> None:
        """`state` gives the IR after a pass that may make only so many tries."""
        self._tries, self._state = tries, state
        self._states: dict[int, str | None] = {}
        self.remark = ""

    def matches(self) -> Iterator[tuple[Try, str, str]]:
        """Each with the IR before and after it."""
        for is_greedy, stretch in groupby(self._tries, lambda each: each.is_greedy):
            if is_greedy and (candidates := [each for each in stretch if each.is_last]):
                yield from self._among(candidates, candidates[0].number)

    def _among(self, candidates: Sequence[Try], start: int) -> Iterator[tuple[Try, str, str]]:
        before, after = self._probe(start), self._probe(candidates[-1].number + 1)
        if before is None or after is None or before == after:
            return
        if len(candidates) == 1:
            yield candidates[0], before, after
            return
        half = len(candidates) // 2
        yield from self._among(candidates[:half], start)
        yield from self._among(candidates[half:], candidates[half - 1].number + 1)

    def _probe(self, count: int) -> str | None:
        if count not in self._states:
            if len(self._states) >= MOST_PROBES:
                self.remark = f"Later rewrites are not named: the search stops after {MOST_PROBES} runs of the tool."
                return None
            self._states[count] = self._state(count)
            if self._states[count] is None:
                self.remark = "Some rewrites are not named: with a debug counter, the tool gave no IR."
        return self._states[count]
