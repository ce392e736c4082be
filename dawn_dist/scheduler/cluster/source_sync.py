"""Sends a local source to workers that cannot see it. `frontends.deps.mirror` is the other end.

A parcel starts with what the source's text imports. An import that wants more says so, and is run again with that.
"""

import ast
import json
import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from dawn_dist.artifacts.blobs import BlobStore
from dawn_dist.frontends.deps import installed, mirror, reads
from dawn_dist.frontends.deps.mirror import Listing, Shipment
from dawn_dist.frontends.deps.reads import Found, PathState, Reads
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan import codec
from dawn_dist.scheduler.cluster.projects import Project

_SERIES = 2
"""Once an import has wanted this many files whose names differ only in their numbers, it gets the rest of them too."""
_MACHINES_OWN = re.compile(r".*/\.|/(etc|bin|sbin|lib\w*|usr/(local/)?(bin|sbin|lib\w*|share))/|.*/torchinductor_")
"""Each machine's own programs, settings and caches, which libraries look at."""


class Shipper:
    """A run's uploads, each file once."""

    def __init__(self, blobs: BlobStore) -> None:
        self.blobs = blobs
        self.is_needed = False
        """Whether any worker has turned out not to see this machine's files."""
        self._sent: dict[PathState, PathState] = {}
        # A file is held in memory whole, so they go one at a time.
        self._lock = threading.Lock()

    def send(self, path: str) -> PathState | None:
        """None for a file that cannot be read."""
        with self._lock:
            entry = reads.settled(path)
            if entry not in self._sent or self._sent[entry].digest in self.blobs.damaged:
                try:
                    data = Path(path).read_bytes()
                except OSError:
                    return None
                self._sent[entry] = replace(entry, digest=self.blobs.put(data))
            return self._sent[entry]


class SourceBundle:
    def __init__(self, shipper: Shipper, source: Source) -> None:
        self._shipper, self._source = shipper, source
        self._wanted: set[Path] = set()
        self._listed: set[Path] = set()

    def expect(self, paths: Iterable[str]) -> None:
        """The files that the last import was sent and used."""
        self._wanted.update(Path(os.path.normpath(path)) for path in paths)

    def want(self, paths: Iterable[str]) -> str | None:
        """What an import looked at and lacked. Gives the reason if that cannot be sent."""
        project = Project(self._source)
        for path in (Path(os.path.normpath(each)) for each in paths):
            is_file = os.path.isfile(path)  # noqa: PTH113 - it never raises
            # Until a file has a placeholder, an import that opens it cannot be told from one that only looks for it.
            if is_file and path.parent not in self._listed:
                self._wanted.add(path.parent)
            elif is_file and (refusal := project.refusal(path)):
                return f"it reads {path}, and {refusal}"
            else:
                self._wanted.add(path)
        return None

    def hints(self) -> dict[str, str]:
        """The options that let an import find its files on any worker."""
        search = reads.search_path(is_remote=True)
        hints = {"anchor": reads.look(mirror.anchor(self._source)).stamp, "search_path": json.dumps(search)}
        if self._shipper.is_needed:
            hints["shipment"] = self._shipper.blobs.put(codec.encode(self._pack()))
        return hints

    def _pack(self) -> Shipment:
        source, location = self._source, Path(self._source.location)
        search = reads.search_path(is_remote=True)
        own = filter(None, (None if source.kind is Kind.HUB else source.location, source.examples))
        wanted, project = {path for path in self._wanted if _is_users(str(path))}, Project(source)
        paths = {path for path in wanted | _series(wanted) if not (path.is_file() and project.refusal(path))}
        paths |= set(map(Path, (*own, *search)))
        if source.kind is Kind.PYTHON:
            root = next(folder for folder in location.parents if not (folder / "__init__.py").exists())
            paths |= {root, Path(source.folder or root)}
            paths |= {folder / "__init__.py" for folder in location.parents if root in folder.parents}
            paths |= _imported(paths, [root, location.parent, *map(Path, search)])
        elif source.folder:
            paths.add(Path(source.folder))
        elif source.kind is Kind.CHECKPOINT:
            paths |= {*location.glob("*config.json"), *location.glob("*.index.json"), *weight_files(location)}
        files = [entry for path in sorted(paths) if path.is_file() and (entry := self._shipper.send(str(path)))]
        folders = {next(place for place in (path, *path.parents) if place.is_dir()) for path in paths}
        self._listed = folders
        sent = {entry.path for entry in files}
        # An unreadable file is left out of its folder, or the import would ask for it without end.
        hidden = {str(path) for path in paths if not path.is_dir()} - sent
        listings = tuple(_listing(folder, hidden) for folder in sorted(folders))
        inner = (f"{e.path}/__init__.py" for listing in listings for e in listing.entries if e.found is Found.FOLDER)
        packages = (reads.look(path) for path in inner if path not in hidden)
        return Shipment(tuple(files), listings, tuple(entry for entry in packages if entry.found is Found.FILE))


def weight_files(checkpoint: Path) -> list[Path]:
    return list(checkpoint.glob("model*.safetensors")) or list(checkpoint.glob("pytorch_model*.bin"))


def unseen(read: Reads, since: float) -> str | None:
    """A file of this machine that an import elsewhere looked for by its whole path, and did not find as it is here."""
    for entry in read.entries:
        here = reads.look(entry.path)
        if here.found is Found.NOTHING or _MACHINES_OWN.match(entry.path) or not _is_users(entry.path):
            continue
        if here.found is Found.FILE and here.changed_ns > since * 1e9:
            continue  # It was edited meanwhile, and the next run will see that.
        is_other = entry.digest and here.found is Found.FILE and here.stamp != entry.stamp
        if here.found is not entry.found or (is_other and reads.file_digest(entry.path) != entry.digest):
            return entry.path
    return None


def _is_users(path: str) -> bool:
    return installed.owner(path) is installed.Owner.USER


def _listing(folder: Path, hidden: set[str]) -> Listing:
    paths = (str(folder / name) for name in sorted(reads.folder_names(str(folder))))
    found = (reads.look(path) for path in paths if path not in hidden)
    entries = tuple(entry for entry in found if entry.found in (Found.FILE, Found.FOLDER))
    return Listing(reads.look(str(folder)), entries, tuple(reads.times(entry.path) for entry in entries))


def _series(paths: Iterable[Path]) -> set[Path]:
    def pattern(path: Path) -> Path:
        return path.with_name(re.sub("[0-9]+", "0", path.name))

    counts = Counter(pattern(path) for path in paths if path.is_file())
    begun = {name for name, count in counts.items() if count >= _SERIES}
    return {path for folder in {name.parent for name in begun} for path in folder.iterdir() if pattern(path) in begun}


def _imported(paths: Iterable[Path], search: list[Path]) -> set[Path]:
    """The user's modules that these files import, directly or not."""
    found: set[Path] = set()
    pending = [path for path in paths if path.suffix == ".py"]
    while pending:
        for module in _modules(pending.pop(), search):
            if module not in found:
                found.add(module)
                pending.append(module)
    return found


def _modules(file: Path, search: list[Path]) -> Iterator[Path]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], search
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            folders = list(file.parents[node.level - 1 : node.level]) if node.level else search
        else:
            continue
        for folder in folders:
            for parts in (name.split(".") for name in names):
                stems = [folder.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
                candidates = (path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py"))
                yield from (path for path in candidates if path.is_file() and _is_users(str(path)))
