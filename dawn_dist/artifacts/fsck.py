"""Finds what is missing or damaged in a store, and sees to it that no run counts on it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dawn_dist.artifacts import inventory, records
from dawn_dist.artifacts.blobs import is_digest, sharded, shards
from dawn_dist.artifacts.files import StoreError
from dawn_dist.artifacts.index import Index
from dawn_dist.artifacts.inventory import Entry, Pinned, Root, StoredJob, StoredRun, blobs_of
from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.runs import SNAPSHOT
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import Digest

_HASHED_AT_ONCE = 8
"""Each thread that hashes holds a chunk of its blob in memory."""


class Problem(StrEnum):
    MISSING = "missing"
    DAMAGED = "damaged"


class Remedy(StrEnum):
    MARKED = "marked"
    """The next run that needs the blob writes it again."""
    RESTORED = "restored"
    """A record, from its copy in the index."""
    REMOVED = "removed"
    """The file is gone, and so is all in the index that named it."""


class Finding(Struct, frozen=True):
    path: str
    problem: Problem
    remedy: Remedy | None
    runs: tuple[str, ...]
    models: tuple[str, ...]
    stages: tuple[str, ...]


class Checked(Struct, frozen=True):
    clean: bool
    quick: bool
    runs: int
    entries: int
    blobs: int
    bytes: int
    damage: tuple[Finding, ...]
    lost: tuple[Finding, ...]
    """What only past runs miss, or no run can write again. A store is clean in spite of these."""
    unwritable: str | None
    """Why nothing could be remedied."""


@dataclass
class _Users:
    """Who names a file."""

    runs: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    stages: set[str] = field(default_factory=set)
    latest: list[tuple[StoredRun, StoredJob]] = field(default_factory=list)
    """The jobs among them that no later run has done again."""
    indexed: bool = False

    def finding(self, path: str, problem: Problem, remedy: Remedy | None) -> Finding:
        runs, models, stages = (tuple(sorted(filter(None, names))) for names in (self.runs, self.models, self.stages))
        return Finding(path, problem, remedy, runs, models, stages)


def check(store: Store, *, quick: bool = False, on_wait: Callable[[], None] | None = None) -> Checked:
    """`quick` goes by sizes, and hashes only the blobs that are marked or look wrong."""
    store.ownership.check_links()
    with ExitStack() as stack:
        unwritable = None
        try:
            # Beside gc, all that it deletes would seem to be lost.
            stack.enter_context(store.leases.held(on_wait))
        except StoreError as error:
            unwritable = str(error)
        scan = _Scan(store, quick)
        if unwritable is None:
            try:
                store.ownership.check()
                scan.remedy()
            except StoreError as error:
                unwritable = str(error)
        return scan.report(unwritable)


class _Scan:
    def __init__(self, store: Store, quick: bool) -> None:
        self._store, self._quick, files = store, quick, store.files
        # Read in the opposite order to that of writing, so that a live run's work in progress is never missing.
        self._runs = inventory.read_runs(files, files.listing("runs"))
        self._summaries = inventory.read_entries(files, store.summaries, files.listing("jobs"))
        self._stages = inventory.read_entries(files, store.stages, files.listing("stages"))
        self._hub = inventory.read_entries(files, store.hub_pins, files.listing("hub"))
        self._copies = {records.identity(entry.record): entry.record for entry in self._stages if entry.record}
        self._pinned = Pinned(store, inventory.roots_of(self._runs), self._copies)
        self._marks = store.blobs.marked()
        self._blobs = shards(files.listing("blobs"), "blobs")
        self._problems = self._bad_blobs()
        self._damaged_keys = {entry.key for entry in self._stages if entry.record is None}
        self._users = self._find_users()

    def report(self, unwritable: str | None) -> Checked:
        found = [*self._run_findings(), *self._entry_findings(), *map(self._blob_finding, sorted(self._problems))]
        if unwritable:
            found = [(replace(finding, remedy=None), counts) for finding, counts in found]
        damage = tuple(finding for finding, counts in found if counts)
        return Checked(
            clean=not damage,
            quick=self._quick,
            runs=len(self._runs),
            entries=len(self._stages) + len(self._summaries) + len(self._hub),
            blobs=len(self._blobs),
            bytes=sum(file.size for file in self._blobs.values()),
            damage=damage,
            lost=tuple(finding for finding, counts in found if not counts),
            unwritable=unwritable,
        )

    def remedy(self) -> None:
        """A blob loses its mark only when the index no longer names it, and its wrong bytes are gone."""
        files, blobs = self._store.files, self._store.blobs
        remedies = {digest: self._remedy(digest) for digest in self._problems}
        for digest, remedy in remedies.items():
            if remedy is Remedy.RESTORED:
                self._store.pin(self._copies[digest])
            elif remedy is Remedy.MARKED and digest not in self._marks:
                blobs.mark(digest)
        gone = {digest for digest, remedy in remedies.items() if remedy is not Remedy.RESTORED}
        self._drop(self._store.summaries, [e for e in self._summaries if not e.record or gone & e.record.blobs.keys()])
        self._drop(self._store.stages, [e for e in self._stages if not e.record or gone & blobs_of(e.record)])
        self._drop(self._store.hub_pins, [e for e in self._hub if not e.record])
        for digest, remedy in remedies.items():
            # A live run may have written it again meanwhile.
            if remedy is Remedy.REMOVED and self._examine(digest) is Problem.DAMAGED:
                files.delete(sharded("blobs", digest))
        files.delete_all([file.name for key, file in self._marks.items() if remedies.get(key) is not Remedy.MARKED])

    def _drop(self, index: Index[Any], entries: Sequence[Entry[Any]]) -> None:
        files = self._store.files
        now = files.each(index.get, [entry.key for entry in entries])
        files.delete_all(
            [entry.file.name for entry, record in zip(entries, now, strict=True) if record == entry.record]
        )

    def _bad_blobs(self) -> dict[Digest, Problem]:
        sizes: dict[Digest, int] = {}
        for pin, record in (self._copies | self._pinned.records).items():
            sizes |= record.blobs | {pin: len(records.encode(record))}
        for summary in self._summaries:
            sizes |= summary.record.blobs if summary.record else {}
        suspects = (self._pinned.needed() | sizes.keys()) - self._blobs.keys()
        suspects |= self._pinned.unreadable | (self._marks.keys() & self._blobs.keys())
        suspects |= {
            key for key, file in self._blobs.items() if not self._quick or file.size != sizes.get(key, file.size)
        }
        order = sorted(suspects)
        problems = self._store.files.in_threads(self._examine_listed, order, _HASHED_AT_ONCE)
        return {digest: problem for digest, problem in zip(order, problems, strict=True) if problem}

    def _examine_listed(self, digest: Digest) -> Problem | None:
        listed = self._blobs.get(digest)
        return None if listed and self._store.blobs.matches(digest, listed.size) else self._examine(digest)

    def _examine(self, digest: Digest) -> Problem | None:
        size = self._store.files.size(sharded("blobs", digest)) if is_digest(digest) else None
        if size is None:
            return Problem.MISSING
        return None if self._store.blobs.matches(digest, size) else Problem.DAMAGED

    def _find_users(self) -> dict[Digest, _Users]:
        """By the digest of each bad blob, and by the key of each damaged entry."""
        users: dict[Digest, _Users] = defaultdict(_Users)
        hits = {root: found for root in self._pinned.roots if (found := self._hits(root))}
        for run, job, is_latest in _jobs(self._runs) if hits else ():
            for digest, stage in {hit for root in job.roots for hit in hits.get(root, ())}:
                users[digest].runs.add(run.id)
                users[digest].models.add(job.model)
                users[digest].stages.add(stage)
                if is_latest:
                    users[digest].latest.append((run, job))
        for pin, record in self._copies.items():
            for digest in self._problems.keys() & {pin, *blobs_of(record)}:
                users[digest].runs.add(record.run)
                users[digest].stages.add(record.key.stage)
                users[digest].indexed = True
        for summary in self._summaries:
            for digest in self._problems.keys() & (summary.record.blobs.keys() if summary.record else ()):
                users[digest].indexed = True
        return users

    def _hits(self, root: Root) -> list[tuple[Digest, str]]:
        hits = [need for need in self._pinned.needs(root) if need[0] in self._problems]
        if self._damaged_keys:
            found = filter(None, (self._pinned.records.get(pin) for pin, _ in self._pinned.pins(root)))
            keys = ((records.identity(record.key), record.key.stage) for record in found)
            hits += [hit for hit in keys if hit[0] in self._damaged_keys]
        return hits

    def _remedy(self, digest: Digest) -> Remedy | None:
        if not is_digest(digest):
            return None
        if digest in self._copies:
            return Remedy.RESTORED
        return Remedy.MARKED if self._users[digest].latest else Remedy.REMOVED

    def _blob_finding(self, digest: Digest) -> tuple[Finding, bool]:
        """What is wrong with a blob, and whether that counts as damage."""
        users, remedy, is_new = self._users[digest], self._remedy(digest), digest not in self._marks
        counts = (
            remedy is Remedy.RESTORED
            or any(not self._has_tried(run, job, digest) for run, job in users.latest)
            or (is_new and (users.indexed or not users.runs))
        )
        return users.finding(f"blobs/{digest[:2]}/{digest}", self._problems[digest], remedy), counts

    def _has_tried(self, run: StoredRun, job: StoredJob, digest: Digest) -> bool:
        """Whether a job that has no source has ended since the blob was marked, without writing it."""
        if job.has_source or not run.finished or digest not in self._marks:
            return False
        snapshot = run.files.get(SNAPSHOT)
        return job.status is Status.BLOCKED or bool(snapshot and self._marks[digest].modified < snapshot.modified)

    def _entry_findings(self) -> Iterator[tuple[Finding, bool]]:
        entries: list[Entry[Any]] = [*self._stages, *self._summaries, *self._hub]
        for entry in entries:
            if entry.record is None:
                yield self._users[entry.key].finding(entry.file.name, Problem.DAMAGED, Remedy.REMOVED), True

    def _run_findings(self) -> Iterator[tuple[Finding, bool]]:
        """Nothing can write a run's files again, so a later run is all the remedy there is."""
        for run in self._runs:
            users = _Users({run.id}, {job.model for job in run.jobs})
            for name in run.unreadable:
                problem = Problem.DAMAGED if name in run.files else Problem.MISSING
                yield users.finding(f"runs/{run.id}/{name}", problem, None), run is self._runs[-1]


def _jobs(runs: Sequence[StoredRun]) -> Iterator[tuple[StoredRun, StoredJob, bool]]:
    """With whether it is the latest of its model and target. An edited run takes the place of no unedited one."""
    done: set[tuple[str, str, bool]] = set()
    for run in reversed(runs):
        for job in run.jobs:
            yield run, job, (job.model, job.target, run.edited) not in done
            if job.status.is_final:
                done |= {(job.model, job.target, True), (job.model, job.target, run.edited)}
