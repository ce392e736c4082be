"""Finds the first pass that makes a result wrong, by compiling and verifying the job with fewer and fewer of them.

Only what a program can do without is left out: the user's changes to the passes, and LLVM's optimisations.
"""

import json
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from dawn_dist.inspect import repro
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan.overrides import CHANGES, LIMIT, OPTIMISE, Override
from dawn_dist.scheduler import driver
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.stages.pipeline import STAGES, Scope

_STAGES = ("linalg", "schedule", "llvm")
_ALL = 1 << 30


class Culprit(Struct, frozen=True):
    stage: str | None
    """None if the result is wrong without any pass that can be left out."""
    change: str | None = None
    """None if it is the stage's tile, script or order of steps."""
    number: int | None = None
    """Its place among the stage's changes, or among LLVM's passes, from 1."""
    kernel: str | None = None
    doubt: str | None = None
    """How the job fails just before it, if it has no right result there either."""
    trials: int = 0


def bisect(stored: StoredJob, *, trust: bool = False) -> Culprit:
    """It works in a store of its own, and writes nothing to the job's."""
    job, request = stored.job, stored.run.request
    if not (job.failure and job.failure.wrong):
        how = f"failed in {job.failure.stage}, and not with a wrong result" if job.failure else f"is {job.status}"
        raise UsageError(f"{job.model} {how} in run {request.id}, so there is nothing to bisect")
    if request.order.edited:
        raise UsageError(f"run {request.id} has IR that was edited by hand, which no pass would make again")
    if stored.plan.has_triton_kernels:
        raise UsageError(f"{job.model} has Triton kernels, whose passes cannot be left out, so it is not bisected")
    if stored.model.custom and not trust:
        raise UsageError(
            f"{job.model} was customised in run {request.id}, so compiling it again runs passes, a script or plugins "
            "that the store holds; if you trust whoever wrote the store, add --trust"
        )
    with tempfile.TemporaryDirectory(prefix="dawn-bisect-") as folder:
        scratch = Store.create(folder, is_private=True)
        repro.copy_job(stored, scratch, with_tensors=True)

        @cache
        def trial(custom: tuple[Override, ...]) -> StoredJob:
            imported = job.products.pins["import"]
            model = replace(stored.model, targets=(job.target,), rerun=None, readable=False, imported=imported)
            order = replace(request.order, to="verify", require=None, tune=False, refresh=False)
            run = driver.drive(scratch, order, (replace(model, custom=custom),), InProcess())
            return StoredJob(scratch, run, run.snapshot.jobs[0])

        return replace(_search(trial, stored.model.custom), trials=trial.cache_info().misses)


def _search(trial: Callable[[tuple[Override, ...]], StoredJob], custom: tuple[Override, ...]) -> Culprit:
    if not _is_wrong(again := trial(custom)):
        how = f"fails in {again.job.failure.stage}" if again.job.failure else f"is {again.job.status}"
        raise UsageError(f"compiled again here, without tuning, {again.job.model} {how}, so there is nothing to bisect")
    if _is_wrong(trial(())):
        found = _within("llvm", lambda count: trial((Override("llvm", f"{OPTIMISE}.{LIMIT}", str(count)),)))
        return found if found.change else Culprit(None)
    upto = {s: tuple(each for each in custom if each.stage in _STAGES[: n + 1]) for n, s in enumerate(_STAGES)}
    stage = next(stage for stage in _STAGES if _is_wrong(trial(upto[stage])))
    # Only the kernels that have changes get a limit, so that the others compile once.
    scopes = dict.fromkeys((each.target, each.kernel) for each in custom if each.stage == stage)

    def limited(count: int) -> StoredJob:
        return trial((*upto[stage], *(Override(stage, LIMIT, str(count), None, *scope) for scope in scopes)))

    return _within(stage, limited)


def _within(stage: str, limited: Callable[[int], StoredJob]) -> Culprit:
    """Every kernel gets the same limit, so the pass is the last one of the kernel that then diverges."""
    most = max(map(len, _changes(limited(_ALL), stage).values()), default=0)
    count = bisect_left(range(most), True, key=lambda count: _is_wrong(limited(count)))
    if not count:
        return Culprit(stage)
    first = limited(count if count < most else _ALL)
    kernel = first.job.failure.kernel if first.job.failure else None
    last = {owner: made[count - 1] for owner, made in _changes(first, stage).items() if len(made) >= count}
    change = last.get(kernel) or " or ".join(dict.fromkeys(last.values()))
    before = limited(count - 1).job.failure
    return Culprit(stage, change, count, kernel if kernel in last else None, before.describe() if before else None)


def _changes(stored: StoredJob, stage: str) -> dict[str | None, Sequence[str]]:
    is_planned = STAGES[stage].scope is Scope.KERNEL and stored.pin("partition")
    owners: list[str | None] = [kernel.id for kernel in stored.plan.kernels] if is_planned else [None]
    parts = {owner: stored.record(stage, owner).parts[CHANGES] for owner in owners if stored.has(stage, CHANGES, owner)}
    return {owner: json.loads(stored.store.blobs.get(digest)) for owner, digest in parts.items()}


def _is_wrong(stored: StoredJob) -> bool:
    return stored.job.failure is not None and stored.job.failure.wrong
