"""A job's kernels: what each is, where it came from, and how well it compiled."""

from collections import defaultdict
from typing import Any

from msgspec import Struct, field

from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.launches import KernelClass, Launch
from dawn_dist.plan.overrides import TILE
from dawn_dist.plan.tuning import Tuning


class Figures(Struct, frozen=True, kw_only=True):
    """From `codegen`'s report. A figure is None before that stage, and where the target has no such thing."""

    vectorized: bool | None = None
    registers: int | None = None
    accumulator_registers: int | None = None
    scalar_registers: int | None = None
    spills: int | None = None
    scratch_bytes: int | None = None
    """The local memory of each GPU thread."""
    shared_bytes: int | None = None
    threads: int | None = None
    occupancy: float | None = None
    tile: str | None = None
    matrix_instruction: str | None = None
    serial: bool | None = None
    schedule: str | None = None


class Attempt(Figures, frozen=True):
    attempt: int
    used: bool
    asked: str | None
    """The option `tile` that `schedule` was given."""


class KernelRow(Figures, frozen=True):
    id: str
    kind: KernelClass = field(name="class")
    launches: int
    at_load: int
    """How many of the launches run once, when the program is loaded."""
    ops: tuple[int, ...]
    attempts: tuple[Attempt, ...]
    """Empty unless it was scheduled more than once."""
    tuning: Tuning | None


def kernels(stored: StoredJob) -> list[KernelRow]:
    plan = stored.plan
    launches: defaultdict[str, list[Launch]] = defaultdict(list)
    for launch in (*plan.load, *plan.call):
        launches[launch.kernel].append(launch)
    return [
        KernelRow(
            id=kernel.id,
            kind=kernel.kind,
            launches=len(launches[kernel.id]),
            at_load=sum(launch.kernel == kernel.id for launch in plan.load),
            ops=tuple(sorted({op for launch in launches[kernel.id] for ops in launch.origins for op in ops})),
            attempts=_attempts(stored, kernel.id),
            tuning=stored.part("tune", "report", Tuning, kernel.id) if stored.pin("tune", kernel.id) else None,
            **_figures(stored, kernel.id),
        )
        for kernel in plan.kernels
    ]


def _attempts(stored: StoredJob, kernel: str) -> tuple[Attempt, ...]:
    if (count := stored.attempts(kernel)) < 2:
        return ()
    views = {number: stored.at(number, kernel) for number in range(1, count + 1)}
    used = stored.pin("schedule", kernel)
    return tuple(
        Attempt(number, view.pin("schedule", kernel) == used, _asked(view, kernel), **_figures(view, kernel))
        for number, view in views.items()
    )


def _asked(stored: StoredJob, kernel: str) -> str | None:
    return stored.record("schedule", kernel).key.options.get(TILE) if stored.pin("schedule", kernel) else None


def _figures(stored: StoredJob, kernel: str) -> dict[str, Any]:
    """The fields of `Figures`."""
    if not stored.pin("codegen", kernel):
        return {}
    report = stored.part("codegen", "report", KernelReport, kernel)
    figures = {
        "vectorized": report.vectorized,
        "registers": report.registers,
        "spills": report.spills,
        "schedule": report.schedule,
    }
    if (gpu := report.gpu) is None:
        return figures
    return figures | {
        "accumulator_registers": gpu.accumulator_registers,
        "scalar_registers": gpu.scalar_registers,
        "scratch_bytes": gpu.private,
        "shared_bytes": gpu.shared,
        "threads": gpu.threads,
        "occupancy": gpu.occupancy,
        "tile": gpu.tile,
        "matrix_instruction": gpu.matrix_instruction,
        "serial": gpu.serial,
    }
