"""Finds the job that a command means, and reads its records."""

from collections.abc import Iterable
from functools import cached_property
from typing import TypeVar

from dawn_dist.artifacts.records import EDIT, KernelPins, Record, Tuned
from dawn_dist.artifacts.runs import NO_TARGET, Job, ModelRequest, Run, RunRequest
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError, unknown
from dawn_dist.ir.passes import pipelines
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Digest, OpTable
from dawn_dist.scheduler.custom import Custom
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import LOWER, LOWERING, RECORDED, STAGES, TUNING, Scope, Stage
from dawn_dist.targets import registry

T = TypeVar("T")


class StoredJob:
    def __init__(self, store: Store, run: Run, job: Job, attempt: int | None = None, step: int | None = None) -> None:
        """With `attempt`, which counts from 1, each kernel's records are that attempt's, and not those in use.

        With `step`, which does too, the record of `lower` is that pass's, and not the last one's.
        """
        self.store, self.run, self.job, self.attempt, self.step = store, run, job, attempt, step

    @property
    def is_lowered(self) -> bool:
        return self.job.target == NO_TARGET

    @property
    def stages(self) -> dict[str, Stage]:
        """All that a job of its kind may have records of."""
        return LOWERING if self.is_lowered else RECORDED

    @property
    def first_stage(self) -> str:
        return next(iter(self.stages))

    def stage(self, name: str) -> Stage:
        if name in self.stages:
            return self.stages[name]
        if self.is_lowered and name in RECORDED:
            raise UsageError(f"{self.job.model} is from `dawn lower`, whose stages are parse and lower, and not {name}")
        raise UsageError(unknown("stage", name, self.stages))

    @cached_property
    def passes(self) -> list[str]:
        """The names of those that `dawn lower` was given."""
        lowering = self.model.lowering
        return [pipelines.name(one) for one in lowering.passes] if lowering else []

    def steps(self) -> list["StoredJob"]:
        """The job after each of the passes that it got through."""
        every = (StoredJob(self.store, self.run, self.job, step=step) for step in range(1, len(self.passes) + 1))
        return [stored for stored in every if stored.pin(LOWER.name)]

    def after(self, step: str) -> "StoredJob":
        """`step` is the number or the name of a pass."""
        if not self.is_lowered:
            raise UsageError("only `dawn lower` stores the IR after each pass; `dawn passes` replays a stage's")
        numbers = [number for number, name in enumerate(self.passes, 1) if step in (name, str(number))]
        if not numbers:
            raise UsageError(f"{unknown('pass', step, set(self.passes))} (or give 1 to {len(self.passes)})")
        if len(numbers) > 1:
            raise UsageError(f"{step} runs several times; give its number: {', '.join(map(str, numbers))}")
        return StoredJob(self.store, self.run, self.job, step=numbers[0])

    def at(self, attempt: int, kernel: str | None = None) -> "StoredJob":
        most = max((self.attempts(each) for each in ([kernel] if kernel else self._kernel_pins.kernels)), default=0)
        if attempt > most:
            whose = f"kernel {kernel} has" if kernel else f"the kernels of {self.job.model} have at most"
            raise UsageError(f"there is no attempt {attempt}: {whose} {most}")
        return StoredJob(self.store, self.run, self.job, attempt)

    def attempts(self, kernel: str) -> int:
        """How many times a kernel was scheduled."""
        return len(self._attempts(kernel))

    def pin(self, stage: str, kernel: str | None = None) -> Digest | None:
        if stage not in self.stages:
            return None
        if self.is_lowered:
            return self.job.products.pins.get(f"{stage}/{self.step or len(self.passes)}" if stage == "lower" else stage)
        if RECORDED[stage] in TUNING:
            return self._kernel_pins.tunings.get(kernel or "", {}).get(stage)
        if STAGES[stage].scope is not Scope.KERNEL:
            return self.job.products.pins.get(stage)
        if self.attempt is None:
            return self._kernel_pins.kernels.get(kernel or "", {}).get(stage)
        attempts = self._attempts(kernel or "")
        return attempts[self.attempt - 1].get(stage) if self.attempt <= len(attempts) else None

    def record(self, stage: str, kernel: str | None = None) -> Record:
        if pin := self.pin(stage, kernel):
            return self.store.pinned(pin, Record)
        job = self.job
        cause = f"it failed in {job.failure.stage}" if job.failure else job.reason or "it has not got that far"
        if self.is_lowered and stage not in LOWERING:
            raise UsageError(f"{job.model} is from `dawn lower`, so it has no kernels and no program")
        if stage == LOWER.name and job.failure and job.failure.step:
            cause = f"it failed in {job.failure.step}, and --step shows the IR after an earlier pass"
        if self.stages[stage] in TUNING:
            tuned = job.products.tuned or Tuned(reason=cause if self.run.request.order.tune else "it had no --tune")
            cause = tuned.reason or tuned.skipped.get(
                kernel or "", "only kernels with other tiles or configurations to try are timed"
            )
        which = f"{stage} for kernel {kernel}" if kernel else stage
        raise UsageError(f"{job.model} has no {which} in run {self.run.request.id}: {cause}")

    def part(self, stage: str, name: str, kind: type[T], kernel: str | None = None) -> T:
        return self.store.part(self.record(stage, kernel), name, kind)

    @cached_property
    def plan(self) -> Plan:
        return self.part("partition", "plan", Plan)

    @cached_property
    def ops(self) -> OpTable:
        return self.part(self.first_stage, "ops", OpTable)

    @property
    def model(self) -> ModelRequest:
        return self.run.model_of(self.job)

    def input(self, name: str, kernel: str | None) -> Digest:
        """One that is named as in a stage's `reads`."""
        stage, _, part = name.partition(".")
        owner = kernel if STAGES[stage].scope is Scope.KERNEL else None
        return self.record(stage, owner).parts[f"{part}/{kernel}" if part == "kernel" else part]

    def request(self, name: str, kernel: str | None) -> Request:
        """A stage that failed has no record, so its request is made up from the stages before it."""
        stage, job = STAGES[name], self.job
        target = None if stage.scope is Scope.MODEL else job.resolved
        plain = Request({each: self.input(each, kernel) for each in stage.reads}, target)
        if self.pin(name, kernel):
            key = self.record(name, kernel).key
            return Request({**{n: d for n, d in key.inputs.items() if n != EDIT}, **plain.inputs}, target, key.options)
        assert job.resolved is not None
        owner = self.plan.kernel(kernel) if kernel else None
        return Custom(self.model, job.target, job.resolved).of(name, owner).added_to(plain)

    def kernel_pins(self) -> list[Digest]:
        """The pinned records of every attempt at every kernel, and of their tuning."""
        made = (pins for kernel in self._kernel_pins.kernels for pins in self._attempts(kernel))
        return [pin for pins in (*made, *self._kernel_pins.tunings.values()) for pin in pins.values()]

    def has(self, stage: str, part: str, kernel: str | None = None) -> bool:
        return self.pin(stage, kernel) is not None and part in self.record(stage, kernel).parts

    def kernel(self, prefix: str) -> str:
        """The id of the one kernel that starts with `prefix`."""
        known = [kernel.id for kernel in self.plan.kernels]
        matches = [kernel for kernel in known if kernel.startswith(prefix)]
        if len(matches) > 1:
            raise UsageError(f"{prefix!r} starts several kernels' ids: {', '.join(matches)}")
        if not matches:
            raise UsageError(unknown("kernel", prefix, known))
        return matches[0]

    def _attempts(self, kernel: str) -> tuple[dict[str, Digest], ...]:
        pins = self._kernel_pins
        return pins.attempts.get(kernel, (pins.kernels[kernel],)) if kernel in pins.kernels else ()

    @cached_property
    def _kernel_pins(self) -> KernelPins:
        return self.store.kernel_pins(self.job.products)


def find_compiled(store: Store, model: str, target: str | None = None, run: str | None = None) -> StoredJob:
    """As `find`, for a command that needs kernels or a program. It looks past the runs of `dawn lower`."""
    if not (found := find(store, model, target, run)).is_lowered:
        return found
    for request in () if run or target else store.runs.preferred():
        if not request.order.edited and any(entry.name == model and not entry.lowering for entry in request.models):
            return find(store, model, None, request.id)
    raise UsageError(
        f"{model} is from `dawn lower` in run {found.run.request.id}, so it has no kernels and no program; "
        "ops, trace, passes, show, diff and why read it, and `dawn lower` runs it again"
    )


def find(store: Store, model: str, target: str | None = None, run: str | None = None) -> StoredJob:
    """Without `run`, the latest unedited one that has `model` for `target`, this user's before anyone else's."""
    target = target and registry.respelt(target)
    unedited = (request for request in store.runs.preferred() if not request.order.edited)
    requests: Iterable[RunRequest] = [store.runs.find(run).request] if run else unedited
    models: set[str] = set()
    targets: set[str] = set()
    for request in requests:
        models.update(entry.name for entry in request.models)
        its_targets = [name for entry in request.models if entry.name == model for name in entry.targets]
        targets.update(its_targets)
        if target is None and len(its_targets) > 1:
            raise UsageError(f"run {request.id} has {model} for {', '.join(its_targets)}; choose one with --target")
        if its_targets and target in (None, *its_targets):
            found = store.runs.load(request)
            jobs = (job for job in found.snapshot.jobs if job.model == model and target in (None, job.target))
            return StoredJob(store, found, next(jobs))
    if not run and not targets:
        edited = (r for r in store.runs.preferred() if any(entry.name == model for entry in r.models))
        if latest := next(edited, None):
            raise UsageError(f"only edited runs have {model}; name one, as in --run {latest.id}")
    raise UsageError(
        f"{model}: {unknown('target', target or '', targets)}" if targets else unknown("model", model, models)
    )
