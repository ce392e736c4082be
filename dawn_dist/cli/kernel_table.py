"""The table of `dawn kernels`. Columns that a target has no figure for stay empty, and are left out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from dawn_dist.cli.terminal import print_wide, text

if TYPE_CHECKING:
    from dawn_dist.inspect.kernels import Figures, KernelRow

_MOST_OPS = 4
_QUALIFIERS = re.compile(r"\.aligned|\.row\.col.*")
"""PTX's layouts and types would take half a terminal. `--json` has the whole name."""


def print_kernels(rows: Sequence[KernelRow]) -> None:
    on_amd = any(row.scalar_registers is not None for row in rows)
    registers = (">vgpr" if on_amd else ">registers", ">agpr", ">sgpr")
    figures = ("vector", *registers, ">spills", ">scratch", ">shared", ">occupancy", "tile", "matrix")
    headers = ("kernel", "class", ">launches", *figures, "tuned", "ops", "schedule")
    print_wide(headers, (line for row in rows for line in _lines(row)))


def _lines(row: KernelRow) -> Iterator[Sequence[object]]:
    launches = f"{row.launches} at load" if row.at_load == row.launches else row.launches
    ops = ",".join(map(str, row.ops[:_MOST_OPS])) + (f" +{len(row.ops) - _MOST_OPS}" if row.ops[_MOST_OPS:] else "")
    yield row.id, row.kind, launches, *_figures(row), _tuned(row), ops, _schedule(row)
    # The candidates would fill a screen. `--json` has them.
    for attempt in () if row.tuning else row.attempts:
        outcome = "used" if attempt.used else "failed" if attempt.spills is None else "spills"
        yield (
            Text(f"  attempt {attempt.attempt}", "dim"),
            outcome,
            None,
            *_figures(attempt),
            None,
            None,
            _schedule(attempt),
        )


def _figures(of: Figures) -> Sequence[object]:
    on_gpu = of.threads is not None
    return (
        None if on_gpu or of.vectorized is None else "yes" if of.vectorized else "no",
        of.registers,
        of.accumulator_registers,
        of.scalar_registers,
        Text(str(of.spills), "yellow") if on_gpu and of.spills else of.spills,
        _bytes(of.scratch_bytes),
        _bytes(of.shared_bytes),
        None if of.occupancy is None else f"{of.occupancy:.0%}",
        of.tile,
        of.matrix_instruction and _QUALIFIERS.sub("", of.matrix_instruction),
    )


def _tuned(row: KernelRow) -> str | None:
    if row.tuning is None:
        return None
    return f"{winner.tile}, {winner.speedup:.2f}x" if (winner := row.tuning.winner) else "default"


def _schedule(of: Figures) -> Text:
    return text(of.schedule, "yellow" if of.serial else "")


def _bytes(size: int | None) -> str | int | None:
    if not size:
        return size
    return f"{size} B" if size < 1024 else f"{size / 1024:.3g} KiB"
