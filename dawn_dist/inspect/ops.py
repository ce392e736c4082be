"""A model's ops, the launches that each takes part in, and the ways in which a user names some of them."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from dawn_dist.errors import UsageError, unknown
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan.launches import Launch, Plan
from dawn_dist.plan.model import Op

_IDS = re.compile(r"[0-9]+(?:,[0-9]+)+")
_SOURCE = re.compile(r"(?P<file>.+\.\w+)(?::(?P<line>[0-9]+))")


class OpRow(Struct, frozen=True):
    id: int
    name: str
    kind: str
    module: str
    source: str
    shapes: tuple[tuple[int | str, ...], ...]
    kernels: tuple[str, ...]
    part_of: str = ""


class Numbered(NamedTuple):
    number: int
    """Launches are numbered from 1, in the order in which they run."""
    launch: Launch
    at_load: bool

    def positions(self, ops: Collection[int]) -> set[int]:
        return {position for position, origins in enumerate(self.launch.origins, 1) if any(op in ops for op in origins)}

    def ops(self, positions: Collection[int] | None = None) -> list[int]:
        origins = enumerate(self.launch.origins, 1)
        return sorted({op for position, ops in origins if positions is None or position in positions for op in ops})


def launches(plan: Plan) -> list[Numbered]:
    return [Numbered(n, launch, n <= len(plan.load)) for n, launch in enumerate((*plan.load, *plan.call), 1)]


def positions(plan: Plan, ids: Collection[int]) -> dict[str, set[int]]:
    """For every kernel, those at which some launch of it has one of these ops."""
    found: dict[str, set[int]] = {}
    for numbered in launches(plan):
        found.setdefault(numbered.launch.kernel, set()).update(numbered.positions(ids))
    return found


def rows(stored: StoredJob, ops: Collection[Op] | None = None) -> list[OpRow]:
    """A row for each of the given ops, or for all ops."""
    kernels: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for numbered in launches(stored.plan) if stored.pin("partition") else ():
        for op_id in numbered.ops():
            kernels[op_id][numbered.launch.kernel] = None
    return [
        OpRow(
            op.id,
            op.name,
            op.kind,
            op.module,
            op.source,
            tuple(tuple(size if isinstance(size, int) else str(size) for size in shape) for shape in op.shapes),
            tuple(kernels[op.id]),
            op.part_of,
        )
        for op in (stored.ops.ops if ops is None else ops)
    ]


def select(stored: StoredJob, spelling: str) -> list[Op]:
    """The ops that ids, a name, a module's path, a kind, a function or `file.py:line` means, in that order."""
    ops, model = stored.ops.ops, stored.job.model
    if _IDS.fullmatch(spelling):
        return [op for each in dict.fromkeys(spelling.split(",")) for op in select(stored, each)]
    if spelling.isascii() and spelling.isdecimal():
        if len(spelling) > 12 or not 1 <= int(spelling) <= len(ops):
            raise UsageError(f"unknown op {spelling}; the ops of {model} have the ids 1 to {len(ops)}")
        return [ops[int(spelling) - 1]]
    # A module's path may end in a dot, which tells it from an id or an op's name.
    path = spelling.removesuffix(".")
    chosen = [op for op in ops if op.name == spelling] or [op for op in ops if f"{op.module}.".startswith(f"{path}.")]
    chosen = chosen or [op for op in ops if op.kind == spelling] or [op for op in ops if op.part_of == spelling]
    if chosen and spelling:
        return chosen
    if found := _SOURCE.fullmatch(spelling):
        return _on_line(ops, found["file"].removeprefix("./"), int(found["line"][:12]))
    names = {name for op in ops for name in (op.name, op.module, op.kind, op.part_of) if name}
    raise UsageError(f"{unknown('op or module', spelling, names)} (`dawn ops` lists them)")


def _on_line(ops: Collection[Op], file: str, line: int) -> list[Op]:
    places = [(op, *op.source.rpartition(":")[::2]) for op in ops if op.source]
    # An op has a library's path from its package on, and the user's whole, so either may be the longer.
    in_file = [
        (op, int(n))
        for op, path, n in places
        if f"/{path}".endswith(f"/{file}") or file.endswith(f"/{path}") or path == file
    ]
    if not in_file:
        raise UsageError(unknown("source file", file, {path.rpartition("/")[2] for _, path, _ in places}))
    if chosen := [op for op, number in in_file if number == line]:
        return chosen
    nearest = min((number for _, number in in_file), key=lambda number: abs(number - line))
    raise UsageError(f"no op comes from {file}:{line}; the nearest line that has one is {nearest}")
