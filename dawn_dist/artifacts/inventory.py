"""Reads a whole store's runs, index entries and records, for `gc` and `fsck`. It writes nothing."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from dawn_dist.artifacts import records
from dawn_dist.artifacts.backends import Listed
from dawn_dist.artifacts.blobs import shards
from dawn_dist.artifacts.files import Files
from dawn_dist.artifacts.index import Index
from dawn_dist.artifacts.records import JobOutputs, KernelPins, Record, Status
from dawn_dist.artifacts.runs import (
    INCOMPLETE,
    REQUEST,
    RUN_FILE,
    RUN_ID,
    SNAPSHOT,
    ModelRequest,
    State,
    read_request,
    read_snapshot,
)
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import Digest

T = TypeVar("T")

KERNELS = "kernels"
"""Takes the place of a stage's name, for the blob that pins a job's kernels."""
USER_FILE = "plugins"
"""Takes the place of a stage's name, for the blob of a plugin, a script or the file of `dawn lower`."""


class Root(NamedTuple):
    """A pin in a run's own files."""

    pin: Digest
    stage: str


class StoredJob(NamedTuple):
    model: str
    target: str
    status: Status
    has_source: bool
    """False if it goes on from records that it was given, which it cannot make again."""
    roots: tuple[Root, ...]


class StoredRun(NamedTuple):
    id: str
    name: str | None
    started: float | None
    """None if its request cannot be read, which also hides its name."""
    edited: bool
    finished: bool
    jobs: tuple[StoredJob, ...]
    files: dict[str, Listed]
    unreadable: tuple[str, ...]
    """Those of its files that are damaged, or are missing and should not be."""
    is_linked: bool
    """The file's folder is a symbolic link, through which nothing is deleted."""


class Entry(NamedTuple, Generic[T]):
    key: Digest
    file: Listed
    record: T | None
    """None if it is damaged."""


def read_runs(files: Files, listing: Sequence[Listed]) -> list[StoredRun]:
    """The oldest first."""
    found: dict[str, dict[str, Listed]] = defaultdict(dict)
    # A listing has a link to a folder as one file, but readers follow it.
    links = {name for file in listing if RUN_ID.fullmatch(name := file.name.removeprefix("runs/"))}
    for file in (*listing, *(file for name in links for file in files.listing(f"runs/{name}"))):
        if match := RUN_FILE.fullmatch(file.name):
            found[match[1]][match[2]] = file
    ids = sorted(links.union(name for name, listed in found.items() if listed.keys() != {INCOMPLETE}))
    return list(files.each(lambda name: _read_run(files, name, found[name], is_linked=name in links), ids))


def read_entries(files: Files, index: Index[T], listing: Iterable[Listed]) -> list[Entry[T]]:
    listed = shards(listing, index.folder)

    def read(key: Digest) -> Entry[T] | None:
        data = files.read(listed[key].name)
        return None if data is None else Entry(key, listed[key], index.decode(key, data))

    return [entry for entry in files.each(read, listed) if entry is not None]


class Pinned:
    """The records that some roots lead to."""

    def __init__(self, store: Store, roots: Iterable[Root], copies: Mapping[Digest, Record]) -> None:
        """`copies` are from the index, by pin. They save a request, and stand in for a pin that is lost."""
        self.roots = frozenset(roots)
        self.unreadable: set[Digest] = set()
        self._store = store
        self._kernels = self._read({root.pin for root in self.roots if root.stage == KERNELS}, KernelPins)
        pins = {pin for root in self.roots for pin, stage in self.pins(root) if stage not in (KERNELS, USER_FILE)}
        self.records = {pin: copies[pin] for pin in pins if pin in copies}
        self.records |= self._read(pins - self.records.keys(), Record)

    def pins(self, root: Root) -> Iterator[Root]:
        yield root
        if kernels := self._kernels.get(root.pin):
            attempts = (attempt for its_attempts in kernels.attempts.values() for attempt in its_attempts)
            for pins in (*kernels.kernels.values(), *attempts, *kernels.tunings.values()):
                yield from (Root(pin, stage) for stage, pin in pins.items())

    def needs(self, root: Root) -> Iterator[tuple[Digest, str]]:
        """Every blob, with the stage that made it."""
        for pin, stage in self.pins(root):
            yield pin, stage
            if record := self.records.get(pin):
                yield from ((digest, stage) for digest in blobs_of(record))

    def needed(self) -> set[Digest]:
        return {digest for root in self.roots for digest, _ in self.needs(root)}

    def _read(self, pins: set[Digest], kind: type[T]) -> dict[Digest, T]:
        def read(pin: Digest) -> tuple[Digest, T | None]:
            return pin, records.decode_or_none(self._store.blobs.peek(pin), kind)

        found = {pin: record for pin, record in self._store.files.each(read, pins) if record is not None}
        self.unreadable |= pins - found.keys()
        return found


def blobs_of(record: Record) -> set[Digest]:
    return {*record.blobs, *record.parts.values()}


def roots_of(runs: Iterable[StoredRun]) -> Iterator[Root]:
    return (root for run in runs for job in run.jobs for root in job.roots)


def _read_run(files: Files, run_id: str, listed: dict[str, Listed], *, is_linked: bool) -> StoredRun:
    request, snapshot = read_request(files, run_id), read_snapshot(files, run_id)
    faults = {REQUEST: request is None, SNAPSHOT: snapshot is None and (SNAPSHOT in listed or INCOMPLETE not in listed)}
    asked = {(model.name, target): model for model in (request.models if request else ()) for target in model.targets}
    made = {(job.model, job.target): job for job in (snapshot.jobs if snapshot else ())}
    jobs = []
    for name in asked | made:
        model, job = asked.get(name), made.get(name)
        roots = {*(_given(model) if model else ()), *(_products(job.products) if job else ())}
        has_source = model is not None and model.readable and model.rerun is None
        # Night after night, runs name the same records.
        shared = tuple(Root(sys.intern(pin), sys.intern(stage)) for pin, stage in roots)
        jobs.append(StoredJob(*name, job.status if job else Status.WAITING, has_source, shared))
    return StoredRun(
        id=run_id,
        name=request.order.name if request else None,
        started=request.started if request else None,
        edited=request is not None and request.order.edited,
        finished=snapshot is not None and snapshot.state is State.FINISHED,
        jobs=tuple(jobs),
        files=listed,
        unreadable=tuple(name for name, faulty in faults.items() if faulty),
        is_linked=is_linked,
    )


def _given(model: ModelRequest) -> Iterator[Root]:
    yield from (Root(file.digest, USER_FILE) for file in model.files)
    if model.imported:
        yield Root(model.imported, "import")
    if model.rerun:
        yield from _products(model.rerun.before)
        yield from (Root(pin, model.rerun.stage) for pin in (model.rerun.edits or {}).values())


def _products(products: JobOutputs) -> Iterator[Root]:
    yield from (Root(pin, stage) for stage, pin in products.pins.items())
    if products.kernel_pins:
        yield Root(products.kernel_pins, KERNELS)
