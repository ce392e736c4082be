"""How two runs differ, and how two stored stages do."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from msgspec import Struct

from dawn_dist.artifacts.blobs import LostBlobError, digest_of
from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.runs import Run
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from dawn_dist.inspect import artifacts, lines, ops, textdiff
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.kernels import kernels
from dawn_dist.inspect.lines import LANGUAGES
from dawn_dist.inspect.runs import result
from dawn_dist.inspect.textdiff import Hunk
from dawn_dist.plan import codec
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Verdict
from dawn_dist.stages.pipeline import LOWERING, PIPELINE, Scope, Stage


class Change(Struct, frozen=True):
    before: float
    after: float


class JobChange(Struct, frozen=True):
    model: str
    target: str
    before: Status | None
    """None if the run has no such job."""
    after: Status | None
    failure: str | None = None
    first_stage: str | None = None
    """The first whose output differs, of those that both reached."""
    parts: tuple[str, ...] = ()
    error: Change | None = None
    spills: Change | None = None
    latency_ms: Change | None = None
    """Only on equal hardware, and where the two ranges from the fastest call to the slowest do not overlap."""


class RunDiff(Struct, frozen=True):
    before: str
    after: str
    newly_failing: tuple[JobChange, ...]
    newly_fixed: tuple[JobChange, ...]
    changed: tuple[JobChange, ...]
    unchanged: int


class TextDiff(Struct, frozen=True):
    before: str | None
    """A kernel's id, where the stage has kernels."""
    after: str | None
    hunks: tuple[Hunk, ...]


def of_runs(store: Store, before: Run, after: Run) -> RunDiff:
    old, new = ({(j.model, j.target): StoredJob(store, run, j) for j in run.snapshot.jobs} for run in (before, after))
    changes = [change for name in {**old, **new} if (change := _of_job(name, old.get(name), new.get(name)))]

    def crosses(one: Status | None, other: Status | None) -> bool:
        return one is not None and one.is_success and other in (Status.FAILED, Status.BLOCKED)

    failing = [change for change in changes if crosses(change.before, change.after)]
    fixed = [change for change in changes if crosses(change.after, change.before)]
    others = (c for c in changes if not crosses(c.before, c.after) and not crosses(c.after, c.before))
    unchanged = len({**old, **new}) - len(changes)
    return RunDiff(before.request.id, after.request.id, tuple(failing), tuple(fixed), tuple(others), unchanged)


def of_stages(
    jobs: tuple[StoredJob, StoredJob], stages: tuple[str, str], only: tuple[str | None, str | None], part: str | None
) -> list[TextDiff]:
    """Those that are not the same. A kernel that changed has another id, so it is paired by the ops that it holds."""
    old, new = (
        artifacts.read(job, stage, kernel=kernel, part=part)
        for job, stage, kernel in zip(jobs, stages, only, strict=True)
    )
    languages = {LANGUAGES.get((side[0].stage, side[0].part)) for side in (old, new)}
    if len(languages) > 1 or (language := languages.pop()) is None:
        raise UsageError("only code of one language can be compared: MLIR, LLVM IR or assembly; see --part")
    texts = [{artifact.kernel: artifact.content.decode(errors="replace") for artifact in side} for side in (old, new)]
    found = []
    for was, now in _pairs(jobs, texts[0], texts[1]):
        before, after = texts[0].get(was, ""), texts[1].get(now, "")
        if before == after:
            continue
        if hunks := textdiff.compare(lines.read(before, language), lines.read(after, language), language):
            found.append(TextDiff(was, now, tuple(hunks)))
    return found


def _pairs(
    jobs: tuple[StoredJob, StoredJob], old: Mapping[str | None, str], new: Mapping[str | None, str]
) -> Iterator[tuple[str | None, str | None]]:
    if len(old) == len(new) == 1:
        yield from zip(old, new, strict=True)
        return
    yield from ((name, name) for name in old if name in new)
    left, right = (
        _by_ops(job, [k for k in own if k not in other])
        for job, own, other in ((jobs[0], old, new), (jobs[1], new, old))
    )
    yield from ((left.pop(held), right.pop(held)) for held in list(left) if held in right)
    yield from zip_longest(left.values(), right.values())


def _by_ops(stored: StoredJob, names: list[str | None]) -> dict[object, str | None]:
    first = {each.launch.kernel: (*each.ops(), each.at_load) for each in reversed(ops.launches(stored.plan))}
    found: dict[object, str | None] = {}
    for name in names:
        held = first.get(name or "")
        found[held if held not in found else name] = name
    return found


def _of_job(name: tuple[str, str], old: StoredJob | None, new: StoredJob | None) -> JobChange | None:
    was, now = (result(stored.job, stored.run.state) if stored else None for stored in (old, new))
    plain = JobChange(*name, was.status if was else None, now.status if now else None, now.error if now else None)
    if not (old and new and was and now):
        return plain
    figures = {}
    if old.job.products != new.job.products:
        with suppress(LostBlobError):
            figures = _figures(old, new)
    is_same = not figures and (was.status, was.error) == (now.status, now.error)
    return None if is_same else JobChange(*name, plain.before, plain.after, plain.failure, **figures)


def _figures(old: StoredJob, new: StoredJob) -> dict[str, Any]:
    """The fields of `JobChange` that have something to say."""
    found: dict[str, Any] = {}
    for stage in LOWERING.values() if old.is_lowered else PIPELINE[:-1]:
        before, after = _outputs(old, stage), _outputs(new, stage)
        names = {*before, *after} if stage.scope is not Scope.KERNEL else before.keys() & after.keys()
        if before and after and (differing := {n.partition("/")[0] for n in names if before.get(n) != after.get(n)}):
            found |= {"first_stage": stage.name, "parts": tuple(sorted(differing))}
            break
    if found and old.job.products.kernel_pins and new.job.products.kernel_pins:
        spills = [sum(row.spills or 0 for row in kernels(stored)) for stored in (old, new)]
        found |= {"spills": Change(*spills)} if spills[0] != spills[1] else {}
    if old.pin("verify") and new.pin("verify"):
        was, now = (stored.part("verify", "report", Verdict) for stored in (old, new))
        if was.error is not None and now.error is not None and was.error != now.error:
            found["error"] = Change(was.error, now.error)
        if was.hardware == now.hardware and (a := was.latency) and (b := now.latency):
            is_apart = a.maximum_ms < b.minimum_ms or b.maximum_ms < a.minimum_ms
            found |= {"latency_ms": Change(a.median_ms, b.median_ms)} if is_apart and min(a.calls, b.calls) > 1 else {}
    return found


def _outputs(stored: StoredJob, stage: Stage) -> dict[str, Digest]:
    """Where the model's files and lines are is no difference: two machines would never agree."""
    if stage.name == "link" and stored.pin("link"):
        return {"program": digest_of(codec.encode(replace(stored.part("link", "program", Linked), ops="")))}
    if stored.is_lowered:
        return {"ir": stored.record(stage.name).parts["ir"]} if stored.pin(stage.name) else {}
    if stage.scope is not Scope.KERNEL:
        return stored.record(stage.name).output(with_sources=False) if stored.pin(stage.name) else {}
    owners = [k.id for k in stored.plan.kernels if stored.pin(stage.name, k.id)] if stored.pin("partition") else []
    return {f"{part}/{k}": digest for k in owners for part, digest in stored.record(stage.name, k).parts.items()}
