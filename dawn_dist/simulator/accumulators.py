"""Finds where a kernel uses the result of a `wgmma`, and checks there that the thread has waited for it.

The result is an ordinary value in LLVM IR, so each gets a ticket that says which wait it needs. The ticket follows it
through whatever only renames registers. Another `wgmma` may accumulate into it with no wait. All else is a use.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from dawn_dist.simulator import syntax
from dawn_dist.simulator.ptx import parser
from dawn_dist.simulator.syntax import NAME

_VALUE = re.compile(rf"%{NAME}")
_DEFINITION = re.compile(rf"(%{NAME}) = (\w+) (.*)")
_INCOMING = re.compile(rf"\[ ([^][]*), (%{NAME}) \]")
_LABEL = re.compile(rf"{NAME}:")
_MOVES = ("extractvalue", "insertvalue", "extractelement", "insertelement", "shufflevector", "bitcast", "freeze")


@dataclass
class Checks:
    """The instructions to add around each line, by its number."""

    before: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    after: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))


def checks(lines: Sequence[str]) -> Checks:
    found, start = Checks(), 0
    for number, line in enumerate(lines):
        if line.startswith("define "):
            start = number
        elif line == "}" and any("wgmma.mma_async" in each for each in lines[start:number]):
            _Function(lines, range(start + 1, number)).add_to(found)
    return found


class _Function:
    def __init__(self, lines: Sequence[str], numbers: range) -> None:
        self._defined: dict[str, int] = {}
        self._results: list[str] = []
        self._sources: dict[str, list[str]] = {}
        self._phis: dict[str, list[tuple[str, str]]] = {}
        self._block: dict[int, int] = {}
        self._uses: dict[int, list[str]] = {}
        self._tied: dict[str, dict[str, str]] = {}
        block, fields = 0, []
        for number in numbers:
            block += bool(_LABEL.match(lines[number]))
            self._block[number] = block
            if (found := _DEFINITION.match(lines[number])) and found[2] == "extractvalue":
                fields.append((found[1], syntax.split(found[3])))
            self._read(number, lines[number], found)
        for name, (struct, index, *_) in fields:
            if (tied := self._tied.get(struct.rpartition(" ")[2])) is not None:
                self._sources[name] = [tied[f"${index}"]] if f"${index}" in tied else []
        self._pending = self._reached()

    def _read(self, number: int, line: str, found: re.Match[str] | None) -> None:
        name, opcode, rest = found.groups() if found else ("", "", line)
        self._defined[name] = number
        if opcode == "phi":
            self._phis[name] = _INCOMING.findall(rest)
            self._sources[name] = [value for value, _ in self._phis[name]]
        elif opcode in _MOVES:
            self._sources[name] = _VALUE.findall(rest)
        elif call := parser.parse(line):
            assembly, arguments = call
            given = {register: each.value for register, each in zip(assembly.inputs, arguments, strict=True)}
            multiplies = [each for each in assembly.statements if each.opcode.startswith("wgmma.mma_async")]
            used = assembly.mentioned()
            if multiplies and name:
                self._results.append(name)
                used -= {register for each in multiplies for register in parser.listed(each.operands[0])}
            elif assembly.result.startswith("{"):
                self._tied[name] = {register: value for register, value in given.items() if register not in used}
            elif "$0" in given.keys() - used and name:
                self._sources[name] = [given["$0"]]
            self._uses[number] = [value for register, value in given.items() if register in used]
        elif not _LABEL.match(line):
            self._uses[number] = _VALUE.findall(rest)

    def _reached(self) -> set[str]:
        users = defaultdict(list)
        for name, sources in self._sources.items():
            for source in sources:
                users[source].append(name)
        reached, work = set(self._results), list(self._results)
        while work:
            new = set(users[work.pop()]) - reached
            reached |= new
            work += new
        return reached

    def _origins(self, name: str) -> set[str]:
        """The `wgmma`s and phis that a value is made of."""
        origins, seen, work = set(), {name}, [name]
        while work:
            if (name := work.pop()) not in self._pending:
                continue
            if name in self._phis or name not in self._sources:
                origins.add(name)
            else:
                work += (new := set(self._sources[name]) - seen)
                seen |= new
        return origins

    def _classes(self, incoming: dict[str, list[set[str]]]) -> dict[str, str]:
        """Maps each origin to the first that always has the same ticket, as all of a loop's accumulators do."""
        first = {name: name for name in self._results} | dict.fromkeys(incoming, "")
        while True:
            seen: dict[object, str] = {}
            refined = dict(first)
            for name, edges in incoming.items():
                labels = (label for _, label in self._phis[name])
                tickets = frozenset(
                    zip(labels, (frozenset(first[each] for each in edge) for edge in edges), strict=True)
                )
                refined[name] = seen.setdefault((self._block[self._defined[name]], first[name], tickets), name)
            if refined == first:
                return first
            first = refined

    def add_to(self, found: Checks) -> None:
        phis = {name: edges for name, edges in self._phis.items() if name in self._pending}
        incoming = {name: [self._origins(value) for value, _ in edges] for name, edges in phis.items()}
        first = self._classes(incoming)

        def tickets(origins: set[str]) -> list[str]:
            return sorted({f"%sim.ticket.{self._defined[first[name]]}" for name in origins})

        for name in self._results:
            found.after[self._defined[name]].append(f"{tickets({name})[0]} = call i64 @sim.wgmma.ticket()")
        for name in (name for name in phis if first[name] == name):
            edges: list[str] = []
            for origins, (value, label) in zip(incoming[name], phis[name], strict=True):
                latest, *others = tickets(origins) or ["0"]
                for i, other in enumerate(others):
                    joined = f"%sim.ticket.{self._defined[name]}.{len(edges)}.{i}"
                    found.after[self._defined[value]].append(
                        f"{joined} = call i64 @llvm.umax(i64 {latest}, i64 {other})"
                    )
                    latest = joined
                edges.append(f"[ {latest}, {label} ]")
            found.after[self._defined[name]].append(f"{tickets({name})[0]} = phi i64 {', '.join(edges)}")
        checked = set()
        for number, values in self._uses.items():
            for ticket in tickets(set().union(*map(self._origins, values))):
                if (self._block[number], ticket) not in checked:
                    checked.add((self._block[number], ticket))
                    found.before[number].append(f"call void @sim.wgmma.redeem(i64 {ticket})")
