"""A copy of the driver's files, on a worker that cannot see them.

It lies under a folder of its own, with each file at its path on the driver. A file whose name was sent without its
bytes is a placeholder with its size and time. The tracer removes it before it can be opened. That import is void, and
is run again when the driver has sent the file.
"""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dawn_dist.errors import StageError, UnshippedError
from dawn_dist.frontends.deps import reads
from dawn_dist.frontends.deps.reads import Found, ModuleSearch, PathState, Reads
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan.model import Digest, OpTable

_NEWEST = 4
"""So many of a folder's members get a ctime of their own. Each may have to wait for the clock's next tick."""


@dataclass(frozen=True)
class Listing:
    folder: PathState
    entries: tuple[PathState, ...]
    times: tuple[tuple[int, int], ...]
    """The mtime and the ctime of each entry."""


@dataclass(frozen=True)
class Shipment:
    files: tuple[PathState, ...]
    """The digest of each file names its blob."""
    listings: tuple[Listing, ...]
    """Listings of at least the folders that hold the files."""
    packages: tuple[PathState, ...] = ()
    """The `__init__.py` of each folder in those, which decides whether an import would take it."""


def anchor(source: Source) -> str:
    """If this file has the same inode and times on two machines, they share the source's file system."""
    if source.kind is Kind.HUB:
        return str(source.examples)
    return str(Path(source.location, "config.json")) if source.kind is Kind.CHECKPOINT else source.location


class Mirror:
    def __init__(self, root: str, shipment: Shipment, read: Callable[[Digest], bytes]) -> None:
        self._root = root
        self._listed = {listing.folder.path: listing for listing in shipment.listings}
        named = [entry for listing in shipment.listings for entry in (listing.folder, *listing.entries)]
        named += shipment.packages
        self._known = {entry.path: entry for entry in (*named, *shipment.files)}
        self._hollow = {path for path, e in self._known.items() if e.found is Found.FILE and e.digest is None}
        self.placeholders = [self.inside(path) for path in self._hollow if self._known[path].size]
        for entry in named:
            if entry.found is Found.FOLDER:
                Path(self.inside(entry.path)).mkdir(parents=True, exist_ok=True)
        for path in self._hollow:
            with Path(self.inside(path)).open("wb") as file:
                file.truncate(self._known[path].size)
        for entry in shipment.files:
            Path(self.inside(entry.path)).write_bytes(read(str(entry.digest)))
        for listing in shipment.listings:
            self._set_times(listing)
        self._above = {str(parent) for path in self._listed for parent in Path(path).parents}

    def source(self, source: Source) -> Source:
        folder, examples = (path and self.inside(path) for path in (source.folder, source.examples))
        location = source.location if source.kind is Kind.HUB else self.inside(source.location)
        return dataclasses.replace(source, location=location, folder=folder, examples=examples)

    def do_without_trace(self, refusal: str, *, runs_code: bool) -> None:
        """Dawn's own readers fail on a missing file, but the user's code might go on to build another model."""
        if runs_code:
            raise StageError(f"its files cannot be sent: {refusal}; put them on a file system that the workers mount")
        for path in self.placeholders:
            Path(path).unlink()

    def check(self, read: Reads) -> None:
        """Raises if the import looked at anything that may not be here as it is on the driver."""
        outside = ((self._outside(entry.path), entry) for entry in read.entries)
        lacked = [path for path, entry in outside if path and not self._is_faithful(path, entry)]
        searched = filter(None, (self._outside(search.folder) for search in read.searches))
        lacked += (path for path in searched if not self._is_faithful(path, PathState(path, Found.FOLDER, digest="")))
        if lacked:
            raise UnshippedError(lacked)

    def reads(self, read: Reads) -> Reads:
        """What the import read, with the paths that it would have had on the driver."""
        on_the_way = {self._root, *map(str, Path(self._root).parents)}
        opened = (self._outside(entry.path) for entry in read.entries if entry.found is Found.FILE and entry.digest)
        return dataclasses.replace(
            read,
            entries=tuple(self._entry(entry) for entry in read.entries if entry.path not in on_the_way),
            module_folders=tuple(folder.removeprefix(self._root) for folder in read.module_folders),
            searches=tuple(
                ModuleSearch(self._outside(each.folder) or each.folder, each.offered) for each in read.searches
            ),
            shipped=tuple(path for path in opened if path in self._known and path not in self._hollow),
            ages=tuple(tuple(self._outside(path) or path for path in paths) for paths in read.ages),
            unrepeatable=read.unrepeatable and read.unrepeatable.replace(self._root, ""),
        )

    def ops(self, table: OpTable) -> OpTable:
        ops = tuple(dataclasses.replace(op, source=op.source.removeprefix(self._root)) for op in table.ops)
        return dataclasses.replace(table, ops=ops)

    def inside(self, path: str) -> str:
        """As at the real root, `..` leads no higher than this one."""
        return self._root + os.path.normpath("/" + path.lstrip("/"))

    def _set_times(self, listing: Listing) -> None:
        """A model may load whichever checkpoint is the latest. A ctime cannot be set, but their order can be kept."""
        members = sorted(zip(listing.times, listing.entries, strict=True), key=lambda member: member[0][1])
        previous = 0
        for place, ((modified, _), entry) in enumerate(members, 1 - len(members)):
            os.utime(path := self.inside(entry.path), ns=(modified, modified))
            while place > -_NEWEST and reads.times(path)[1] == previous:
                os.utime(path, ns=(modified, modified))
            previous = reads.times(path)[1]

    def _outside(self, path: str) -> str | None:
        normal = os.path.normpath(path)
        return normal.removeprefix(self._root) if normal.startswith(self._root + os.sep) else None

    def _is_faithful(self, path: str, entry: PathState) -> bool:
        if path in self._hollow:
            was_opened = entry.digest is not None or reads.look(entry.path) != entry
            return self._known[path].is_empty_file or not was_opened
        if path in self._known or path in self._above:
            was_listed = entry.found is Found.FOLDER and entry.digest is not None
            return path in self._listed or not was_listed
        # It is known to be missing if the nearest folder that is known at all was sent with all its names.
        nearest = next(str(p) for p in Path(path).parents if str(p) in self._known or str(p) in self._above)
        return nearest in self._listed or self._known.get(nearest, entry).found is Found.FILE

    def _entry(self, entry: PathState) -> PathState:
        if (path := self._outside(entry.path)) is None:
            return entry
        there = self._known.get(path) or PathState(
            path, *((Found.FOLDER, path) if path in self._above else (Found.NOTHING,))
        )
        if there.found is Found.FOLDER and entry.digest is not None:
            names = (Path(member.path).name for member in self._listed[path].entries)
            return dataclasses.replace(there, digest=reads.names_digest(names))
        return there
