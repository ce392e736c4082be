"""Why a job's stages ran: the parts of their keys that are not what they were in the run before."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import StrEnum
from itertools import islice

from msgspec import Struct

from dawn_dist.artifacts.blobs import digest_of, sharded
from dawn_dist.artifacts.records import EDIT, Key, Record
from dawn_dist.artifacts.runs import RunRequest
from dawn_dist.errors import DawnError, first_few
from dawn_dist.frontends.deps import reads
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import Digest
from dawn_dist.plan.overrides import PLUGIN
from dawn_dist.plan.triton_calls import COMPILER
from dawn_dist.plan.tuning import CANDIDATE
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import LOWER, Scope, Stage

_MOST_RUNS = 20
"""To look back through for a stage that the latest did not reach."""
_MOST_NAMES = 4


class Kind(StrEnum):
    INPUT = "input"
    OPTION = "option"
    TOOL = "tool"
    CODE = "code"
    TARGET = "target"
    HARDWARE = "hardware"
    SOURCE = "source"
    """Something that an import read."""
    EDIT = "edit"
    RERUN = "rerun"
    FIRST = "first"
    MISSING = "missing"
    """The key is the same, and the store no longer had its result."""


class Change(Struct, frozen=True):
    kind: Kind
    name: str = ""
    before: str | None = None
    after: str | None = None

    def describe(self) -> str:
        subject = f"{self.kind} {self.name}".strip()
        if self.kind in (Kind.INPUT, Kind.CODE):
            return f"{subject} changed"
        if self.before or self.after:
            return f"{subject}: {self.before or 'none'} -> {self.after or 'none'}"
        return self.name


class StageReasons(Struct, frozen=True):
    stage: str
    executed: int
    cached: int
    changes: tuple[Change, ...]
    pending: tuple[Change, ...]
    """What would make a compile on this machine run it again now."""


class Reasons(Struct, frozen=True):
    run: str
    model: str
    target: str
    compared_with: str | None
    stages: tuple[StageReasons, ...]


def why(stored: StoredJob) -> Reasons:
    job, earlier = stored.job, list(islice(_earlier(stored), _MOST_RUNS))
    stages = []
    for stage in stored.stages.values():
        if records := _records(stored, stage):
            before = next(filter(None, (_records(other, stage) for other in earlier)), {})
            stages.append(_explain(stored, stage, records, before))
    compared = earlier[0].run.request.id if earlier else None
    return Reasons(stored.run.request.id, job.model, job.target, compared, tuple(stages))


def _earlier(stored: StoredJob) -> Iterator[StoredJob]:
    """The job in earlier runs: its parent's, and then the newest first. Those for its own target go before others."""
    store, this, job = stored.store, stored.run.request, stored.job

    def jobs(request: RunRequest) -> list[StoredJob]:
        run = store.runs.load(request)
        others = (StoredJob(store, run, other) for other in run.snapshot.jobs if other.model == job.model)
        return [other for other in others if other.is_lowered == stored.is_lowered]

    older = (r for r in store.runs.requests() if r.id < this.id and any(m.name == job.model for m in r.models))
    chosen = list(islice((r for r in older if r.id == this.parent or not r.order.edited), _MOST_RUNS))
    chosen.sort(key=lambda request: request.id != this.parent)
    found = [other for request in chosen for other in jobs(request)]
    yield from sorted(found, key=lambda other: other.job.target != job.target)


def _records(stored: StoredJob, stage: Stage) -> dict[str | None, Record]:
    """The stage's record for each kernel or pass. An old run may have lost some."""
    with suppress(DawnError):
        if stage is LOWER:
            return {str(each.step): each.record(stage.name) for each in stored.steps()}
        owners = [kernel.id for kernel in stored.plan.kernels] if stage.scope is Scope.KERNEL else [None]
        return {owner: stored.record(stage.name, owner) for owner in owners if stored.pin(stage.name, owner)}
    return {}


def _explain(
    stored: StoredJob, stage: Stage, records: Mapping[str | None, Record], before: Mapping[str | None, Record]
) -> StageReasons:
    run, changes, executed = stored.run.request.id, [], 0
    for owner, record in records.items():
        ran = record.run == run
        executed += ran
        # A new kernel has no record of its own, but any other from the same compiler shows what else changed.
        compiler = record.key.options.get(COMPILER)
        alike = (each for each in before.values() if each.key.options.get(COMPILER) == compiler)
        old = before.get(owner) or next(alike, None)
        found = list(_differences(stored, old.key, record.key, is_same_owner=owner in before)) if old else []
        if record.key.is_edit:
            found = [Change(Kind.EDIT, "its output was edited")]
        elif ran and stage.is_traced and stored.job.import_cause:
            found.append(Change(Kind.SOURCE, stored.job.import_cause))
        changes += found or ([_fallback(stored, stage, old)] if ran else [])
    pending = (change for record in records.values() for change in _pending(stored, stage, record))
    return StageReasons(stage.name, executed, len(records) - executed, _distinct(changes), _distinct(list(pending)))


def _fallback(stored: StoredJob, stage: Stage, old: Record | None) -> Change:
    if any(model.rerun and model.rerun.stage == stage.name for model in stored.run.request.models):
        return Change(Kind.RERUN, "`dawn rerun` asked for it")
    if old is None:
        return Change(Kind.FIRST, "no earlier run of the model finished it")
    return Change(Kind.MISSING, "the key is the same, but the cache had no usable result for it")


def _differences(stored: StoredJob, old: Key, new: Key, *, is_same_owner: bool = True) -> Iterator[Change]:
    inputs: defaultdict[str, list[str]] = defaultdict(list)
    for name in _changed(old.inputs, new.inputs):
        part, _, kernel = name.partition("/")
        part, kernel = (name, "") if name.startswith(PLUGIN) else (part, kernel)
        inputs[part] += [kernel] if kernel else []
    for part, kernels in inputs.items():
        if part != EDIT:
            owner = "tile" if part.startswith(CANDIDATE) else "kernel"
            yield Change(Kind.INPUT, f"{part} ({owner} {first_few(kernels, _MOST_NAMES)})" if kernels else part)
    for name in _changed(old.options, new.options) if is_same_owner else ():
        yield Change(Kind.OPTION, name, old.options.get(name), new.options.get(name))
    if old.target != new.target:
        yield Change(Kind.TARGET, "", _spelt(old.target), _spelt(new.target))
    if old.hardware != new.hardware:
        yield Change(Kind.HARDWARE, "", old.hardware, new.hardware)
    # Another kind of target, or an edit, brings its own code and tools.
    if old.is_edit or (old.target and new.target and old.target.kind != new.target.kind):
        return
    for name in _changed(old.tools, new.tools):
        yield Change(Kind.TOOL, name, old.tools.get(name), new.tools.get(name))
    if old.code != new.code:
        listings = [_listing(stored, key) for key in (old, new)]
        yield Change(Kind.CODE, first_few(_changed(*listings), _MOST_NAMES) if all(listings) else "")


def _pending(stored: StoredJob, stage: Stage, record: Record) -> Iterator[Change]:
    key = record.key
    if key.is_edit:
        return
    now = keys.key(stage, Request(key.inputs, key.target, key.options), code.current(), key.hardware)
    yield from _differences(stored, key, now)
    if "reads" in record.parts and (change := reads.changed(stored.store.part(record, "reads", reads.Reads))):
        yield Change(Kind.SOURCE, change)


def _listing(stored: StoredJob, key: Key) -> dict[str, Digest]:
    """The digest of each of Dawn's files that a key covers. The store need not have it."""
    reach = keys.reach(stored.stages[key.stage], Request(key.inputs, key.target))
    current = code.current()
    if current.digest(*reach) == key.code:
        return dict(json.loads(current.listing(*reach)))
    data = stored.store.files.read(sharded("blobs", key.code))
    return dict(json.loads(data)) if data and digest_of(data) == key.code else {}


def _changed(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def _spelt(target: Target | None) -> str | None:
    return f"{target.triple} {target.chip}" if target else None


def _distinct(changes: list[Change]) -> tuple[Change, ...]:
    return tuple(dict.fromkeys(changes))
