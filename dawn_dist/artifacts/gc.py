"""Removes the runs that are not kept, and all that only they need."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct

from dawn_dist.artifacts import inventory, records
from dawn_dist.artifacts.backends import PARTIAL, Listed
from dawn_dist.artifacts.blobs import shards
from dawn_dist.artifacts.files import StoreError
from dawn_dist.artifacts.inventory import Pinned, StoredRun, blobs_of
from dawn_dist.artifacts.leases import TERM_SECONDS, Holder
from dawn_dist.artifacts.records import Record
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.runs import INCOMPLETE, REQUEST, RUN_FILE, RUN_ID
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import Digest

# Readers and waiting writers write here even while gc runs.
_NEVER_IDLE = ("damaged", "live")
_FOLDERS = ("runs", "jobs", "stages", "hub", "blobs", *_NEVER_IDLE)
_PARTIAL_FILE = re.compile(
    rf"((jobs|stages|hub|blobs)/[0-9a-f]{{2}}|runs/{RUN_ID.pattern}|damaged|live)/{re.escape(PARTIAL)}[0-9a-f]{{16}}"
)


class UnknownNeedsError(StoreError):
    """There is no telling what a kept run needs."""


class Amount(Struct, frozen=True):
    count: int
    bytes: int

    @staticmethod
    def of(files: Iterable[Listed]) -> "Amount":
        sizes = [file.size for file in files]
        return Amount(len(sizes), sum(sizes))


class Collected(Struct, frozen=True):
    dry_run: bool
    kept_runs: tuple[str, ...]
    removed_runs: tuple[str, ...]
    removed: dict[str, Amount]
    """The `runs`, `summaries`, `records`, `blobs` and `leftovers`."""
    freed_bytes: int
    kept_blobs: Amount
    live: tuple[str, ...]
    """In a dry run, those that seem to be at work, beside whom `gc` would delete nothing."""


class _Plan(NamedTuple):
    kept_runs: list[StoredRun]
    kept_blobs: list[Listed]
    runs: list[StoredRun]
    summaries: list[Listed]
    records: list[Listed]
    blobs: list[Listed]
    leftovers: list[Listed]

    def steps(self) -> list[list[str]]:
        """What names a file goes before it, so that nothing is left naming what is gone."""
        others = [file for run in self.runs for name, file in run.files.items() if name not in (REQUEST, INCOMPLETE)]
        requests = [run.files[REQUEST] for run in self.runs if REQUEST in run.files]
        steps = (others, requests, self.summaries, self.records, self.blobs, self.leftovers)
        return [*([file.name for file in step] for step in steps), self.flags()]

    def flags(self) -> list[str]:
        """With these, a run that is half removed is not taken for a damaged one."""
        return [f"runs/{run.id}/{INCOMPLETE}" for run in self.runs]

    def report(self, *, dry_run: bool, live: Iterable[Holder] = ()) -> Collected:
        removed = {
            "runs": Amount(len(self.runs), sum(file.size for run in self.runs for file in run.files.values())),
            "summaries": Amount.of(self.summaries),
            "records": Amount.of(self.records),
            "blobs": Amount.of(self.blobs),
            "leftovers": Amount.of(self.leftovers),
        }
        kept, gone = (tuple(run.id for run in runs) for runs in (self.kept_runs, self.runs))
        freed = sum(amount.bytes for amount in removed.values())
        return Collected(dry_run, kept, gone, removed, freed, Amount.of(self.kept_blobs), tuple(map(str, live)))


def collect(store: Store, keep: Keep) -> Collected:
    """Raises `BusyError` beside a live run, and `OwnershipError` if some runs may be out of sight."""
    with store.leases.alone() as exclusive:
        plan = _plan(store, keep, exclusive.now, exclusive.stale)
        for name in plan.flags():
            store.files.write(name, b"")
        for step in plan.steps():
            store.files.delete_all(step)
        for name in (*plan.flags(), *(file.name for file in plan.leftovers if file.name.startswith("runs/"))):
            store.files.prune(name.rpartition("/")[0])
    return plan.report(dry_run=False)


def preview(store: Store, keep: Keep) -> Collected:
    """Writes nothing, so it has no lease to tell the store's time by, and goes by this machine's."""
    now, holders = time.time(), store.leases.holders()
    live = [holder for holder in holders if holder.is_live(now)]
    stale = [holder for holder in holders if holder not in live]
    return _plan(store, keep, now, stale).report(dry_run=True, live=live)


def _plan(store: Store, keep: Keep, now: float, stale: Sequence[Holder]) -> _Plan:
    files = store.files
    store.ownership.check()
    listed = {folder: files.listing(folder) for folder in _FOLDERS}
    runs = inventory.read_runs(files, listed["runs"])
    chosen = keep.choose(runs, store.runs) | {run.id for run in runs if run.is_linked}
    kept = [run for run in runs if run.id in chosen]
    entries = inventory.read_entries(files, store.stages, listed["stages"])
    indexed = {records.identity(entry.record): entry.record for entry in entries if entry.record}
    pinned = Pinned(store, inventory.roots_of(kept), indexed)
    _refuse_to_guess(kept, pinned)

    needed = pinned.needed()
    held = pinned.records | _also_held(kept, pinned, indexed, needed)
    needed.update(held, *map(blobs_of, held.values()))
    # These may or may not be blobs: a listing of Dawn's files, or the text that a user edited.
    needed.update(digest for record in held.values() for digest in (record.key.code, *record.key.inputs.values()))
    held_keys = {records.identity(record.key) for pin, record in indexed.items() if pin in held}

    blobs = shards(listed["blobs"], "blobs")
    leftovers = [file for digest, file in store.blobs.marked().items() if digest not in needed]
    leftovers += [Listed(holder.name, 0, holder.modified) for holder in stale]
    leftovers += [file for folder in _FOLDERS for file in listed[folder] if _is_abandoned(file, folder, now)]
    ids = {run.id for run in runs}
    leftovers += [file for file in listed["runs"] if (found := RUN_FILE.fullmatch(file.name)) and found[1] not in ids]
    summaries = inventory.read_entries(files, store.summaries, listed["jobs"])
    # A disk may have gone away, or another store have come, while all this was read.
    store.ownership.check()
    return _Plan(
        kept_runs=kept,
        kept_blobs=[file for digest, file in blobs.items() if digest in needed],
        runs=[run for run in runs if run.id not in chosen],
        summaries=[entry.file for entry in summaries if not (entry.record and needed.issuperset(entry.record.blobs))],
        records=[entry.file for entry in entries if not (entry.record and entry.key in held_keys)],
        blobs=[file for digest, file in blobs.items() if digest not in needed],
        leftovers=leftovers,
    )


def _refuse_to_guess(kept: Sequence[StoredRun], pinned: Pinned) -> None:
    broken = {root for root in pinned.roots if any(pin in pinned.unreadable for pin, _ in pinned.pins(root))}
    for run in kept:
        lost = [f"a record of {job.model}" for job in run.jobs if not broken.isdisjoint(job.roots)]
        for what in (*run.unreadable, *lost):
            raise UnknownNeedsError(
                f"nothing was deleted: {what} of run {run.id} cannot be read, so there is no telling what that run "
                "needs; see `dawn fsck`, and leave the run out by giving --keep the others' ids, or with --keep-last"
            )


def _also_held(
    kept: Sequence[StoredRun], pinned: Pinned, indexed: Mapping[Digest, Record], needed: Set[Digest]
) -> dict[Digest, Record]:
    """The records in the index that no kept run pins, but that compiling one again would hit."""
    work = {_work(record) for record in pinned.records.values()}
    ids = {run.id for run in kept}
    held = {pin: record for pin, record in indexed.items() if record.run in ids or _work(record) in work}
    # A run that was cut short has not pinned its last stages, nor the hits that led to them.
    unfinished = {run.id for run in kept if not run.finished}
    pending = [record for record in held.values() if record.run in unfinished]
    producers = defaultdict(list)
    for pin, record in indexed.items() if pending else ():
        for digest in record.parts.values():
            producers[digest].append(pin)
    seen = set(needed)
    while pending:
        for digest in set(pending.pop().key.inputs.values()) - seen:
            seen.add(digest)
            found = {pin: indexed[pin] for pin in producers[digest]}
            held |= found
            pending += found.values()
    return held


def _work(record: Record) -> Digest:
    """Equal for records of which one can take the other's place in the index, as when two runs did the same stage.

    A traced stage's key does not cover the files that it read, so there the output counts too.
    """
    imported = {name: part for name, part in record.parts.items() if name != "reads"}
    return records.identity((record.key, imported if "reads" in record.parts else None))


def _is_abandoned(file: Listed, folder: str, now: float) -> bool:
    is_partial = _PARTIAL_FILE.fullmatch(file.name) is not None
    return is_partial and (folder not in _NEVER_IDLE or now - file.modified > TERM_SECONDS)
