"""What a run did, or is doing. A report costs no read beyond the run's request and snapshot."""

import time
from collections import Counter
from datetime import UTC, datetime
from itertools import islice

from msgspec import Struct

from dawn_dist.artifacts.records import Failure, JobOutputs, Status, Tuned
from dawn_dist.artifacts.runs import Job, Run, State
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import DType
from dawn_dist.plan.verdict import Simulation


class StageCounts(Struct, frozen=True):
    executed: int
    cached: int


class KernelCounts(Struct, frozen=True):
    launches: int
    unique: int
    compiled: int


class Result(Struct, frozen=True):
    model: str
    target: str
    status: Status
    simulation: Simulation | None
    failed_stage: str | None
    error: str | None
    """The failure in words."""
    reason: str | None
    """Why a job that did not fail is not `verified`."""
    stage: str | None
    chip: str | None
    dtype: DType | None
    """The narrowest floating type that the model computes in."""
    hub_commit: str | None
    launches: int
    kernels: int
    scalar_kernels: tuple[str, ...]
    spilling_kernels: tuple[str, ...]
    serial_kernels: tuple[str, ...]
    warnings: tuple[str, ...]
    """The three above, in words."""
    tuned: Tuned | None
    """None without `--tune`."""
    max_error: float | None
    latency_ms: float | None
    failure: Failure | None
    changed: tuple[str, ...] | None
    """In a rerun, each `STAGE` or `STAGE/KERNEL` whose output is not what it was."""


class Report(Struct, frozen=True):
    run: str
    name: str | None
    parent: str | None
    state: State
    edited: bool
    host: str
    seconds: float
    silent_seconds: float | None
    """The time since the last heartbeat of a run that has not ended."""
    retries: int
    notices: tuple[str, ...]
    stages: StageCounts
    kernels: KernelCounts
    results: tuple[Result, ...]

    @property
    def has_failed(self) -> bool:
        return any(result.status in (Status.FAILED, Status.BLOCKED) for result in self.results)


class Listing(Struct, frozen=True):
    run: str
    name: str | None
    parent: str | None
    state: State
    edited: bool
    user: str
    started: datetime
    seconds: float
    jobs: dict[Status, int]


def report(run: Run) -> Report:
    request, counts, state = run.request, run.snapshot.counts, run.state
    results = tuple(result(job, state) for job in run.snapshot.jobs)
    silent = time.time() - run.snapshot.heartbeat
    return Report(
        run=request.id,
        name=request.order.name,
        parent=request.parent,
        state=state,
        edited=request.order.edited,
        host=request.host,
        silent_seconds=round(max(0, silent), 1) if state in (State.LIVE, State.DEAD) else None,
        retries=counts.retries,
        notices=run.snapshot.notices,
        seconds=round(run.snapshot.heartbeat - request.started, 3),
        stages=StageCounts(counts.executed, counts.cached),
        kernels=KernelCounts(sum(r.launches for r in results), counts.unique_kernels, counts.compiled_kernels),
        results=results,
    )


def listings(store: Store, limit: int) -> list[Listing]:
    """The newest runs first."""
    found = []
    for request in islice(store.runs.requests(), limit):
        of = report(store.runs.load(request))
        started = datetime.fromtimestamp(int(request.started), UTC)
        jobs = dict(Counter(result.status for result in of.results))
        found.append(Listing(of.run, of.name, of.parent, of.state, of.edited, request.user, started, of.seconds, jobs))
    return found


def result(job: Job, state: State) -> Result:
    abandoned = state is not State.LIVE and not job.status.is_final
    ending = "the run's driver died" if state is State.DEAD else "the run was interrupted"
    return Result(
        model=job.model,
        target=job.target,
        status=Status.BLOCKED if abandoned else job.status,
        simulation=job.products.simulation,
        failed_stage=job.failure.stage if job.failure else None,
        error=job.failure.describe() if job.failure else None,
        reason=ending if abandoned else job.reason,
        stage=job.stage,
        chip=job.resolved.chip if job.resolved else None,
        dtype=job.products.dtype,
        hub_commit=job.hub_commit,
        launches=job.products.launches,
        kernels=job.products.kernels,
        scalar_kernels=job.products.scalar_kernels,
        spilling_kernels=job.products.spilling_kernels,
        serial_kernels=job.products.serial_kernels,
        warnings=_warnings(job.products),
        tuned=job.products.tuned,
        max_error=job.products.max_error,
        latency_ms=job.products.latency_ms,
        failure=job.failure,
        changed=job.changed,
    )


def _warnings(products: JobOutputs) -> tuple[str, ...]:
    found = {
        "left in scalar loops": products.scalar_kernels,
        "spilling registers": products.spilling_kernels,
        "doing real work on one thread": products.serial_kernels,
    }
    return tuple(
        f"{len(kernels)} kernel{'s' * (len(kernels) > 1)} {fault}: {', '.join(kernels)}"
        for fault, kernels in found.items()
        if kernels
    )
