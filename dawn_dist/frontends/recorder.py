"""Turns what an import does to files, the environment and `sys.modules` into `Reads`. `watching` feeds it."""

import dataclasses
import hashlib
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from dawn_dist.frontends import installed, reads
from dawn_dist.frontends.installed import Owner
from dawn_dist.frontends.reads import Entry, Found, Package, Reads
from dawn_dist.plan.model import Digest

_SYSTEM = ("/proc/", "/sys/", "/dev/")
_SHARED_MEMORY = "/dev/shm/"
_LARGE = 16 << 20
"""Bytes. A larger file is hashed while the import goes on, this much at a time."""


class Recorder:
    """Each method that takes a path is called just before the import does that to it. Paths are absolute."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._search_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        self._thread = threading.local()
        self._first: dict[str, Entry] = {}
        self._opened: set[str] = set()
        self._listings: dict[str, frozenset[str]] = {}
        self._written: set[str] = set()
        self._own: set[str] = set()
        self._library_files: set[str] = set()
        self._variables: set[str] = set()
        self._unrepeatable: str | None = None
        self._hasher = ThreadPoolExecutor(1)
        self._digests: dict[Entry, Future[Digest | None]] = {}

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "paused", False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What this thread does meanwhile is none of the import's doing."""
        before, self._thread.paused = self.is_paused, True
        try:
            yield
        finally:
            self._thread.paused = before

    def probe(self, path: str) -> None:
        if path not in self._first and self._is_input(path):
            self._first[path] = reads.settled(path)

    def read(self, path: str) -> None:
        if installed.owner(path) is Owner.LIBRARY and "__pycache__" not in path:
            self._library_files.add(path)
        elif self._is_input(path):
            self.probe(path)
            if path not in self._written:
                self._opened.add(path)
                self._hash_meanwhile(self._first[path])

    def list_folder(self, path: str) -> None:
        if path not in self._listings and self._is_input(path):
            self.probe(path)
            self._listings[path] = reads.folder_names(path)

    def write(self, path: str, *, replaces: bool) -> None:
        """A file that is replaced without a look at it is the import's own, and never an input."""
        self._written.add(path)
        if replaces and path not in self._first:
            self._own.add(path)

    def read_variable(self, name: str) -> None:
        self._variables.add(name)

    def lose_track(self, reason: str) -> None:
        self._unrepeatable = self._unrepeatable or reason

    def expect_module(self, path: str) -> None:
        """An import would find a module at `path`, which may be in a site folder, if there were one."""
        if installed.owner(path) in (Owner.USER, Owner.LIBRARY) and reads.look(path).found is Found.NOTHING:
            self._first.setdefault(path, Entry(path, Found.NOTHING))

    def finish(self, hub_commit: str | None) -> Reads:
        modules = _module_files()
        own_modules = [path for path in modules if installed.owner(path) is Owner.USER]
        packages, unowned = _packages(self._library_files | modules)
        for path in (*own_modules, *unowned):
            self._first.setdefault(path, reads.settled(path))
            self._opened.add(path)
        entries = tuple(filter(None, map(self._final, sorted(self._first))))
        variables = tuple(reads.variable(name, self._environment.get(name)) for name in sorted(self._variables))
        return Reads(entries, packages, variables, self._module_folders(), hub_commit, self._unrepeatable)

    def _hash_meanwhile(self, entry: Entry) -> None:
        def digest() -> Digest | None:
            with self.paused():
                return _mapped_digest(entry.path)

        if entry not in self._digests and entry.found is Found.FILE and entry.size > _LARGE:
            self._digests[entry] = self._hasher.submit(digest)

    def _with_digest(self, entry: Entry) -> Entry:
        if entry.found is not Found.FILE:
            return entry
        started = self._digests.get(entry)
        return dataclasses.replace(entry, digest=started.result() if started else reads.file_digest(entry.path))

    def _is_input(self, path: str) -> bool:
        is_system = (path + os.sep).startswith(_SYSTEM) and not path.startswith(_SHARED_MEMORY)
        return not is_system and path not in self._own and installed.owner(path) is Owner.USER

    def _final(self, path: str) -> Entry | None:
        first = self._first[path]
        if any(str(parent) in self._written and not parent.exists() for parent in Path(path).parents):
            return None  # It was in a temporary folder.
        if path in self._written and not (path in self._opened and first.found is Found.FILE):
            # Made where it was missing, as a cache is: the next import would read what this one left.
            first = reads.settled(path)
            if first.found is Found.NOTHING:
                return None
            self._opened.add(path)
        if first.found is Found.DEVICE and path in self._opened:
            self.lose_track(f"{path} is not a regular file")
        if first.found is Found.FOLDER and path in self._listings:
            made = {Path(other).name for other in self._written if str(Path(other).parent) == path}
            names = (self._listings[path] - made) | (reads.folder_names(path) & made)
            return dataclasses.replace(first, digest=reads.names_digest(names))
        # Download caches touch their empty markers on every use, and only a digest shows that nothing changed.
        entry = self._with_digest(first) if path in self._opened or first.is_empty_file else first
        # If the file has changed since it was opened, the digest is not of what was read, and the stamp must decide.
        return entry if reads.look(path) == first else first

    def _module_folders(self) -> tuple[str, ...]:
        tops = [name for name in sys.modules if "." not in name]
        parents = {
            str(Path(path).parent.parent if Path(path).stem == "__init__" else Path(path).parent)
            for path in _module_files(*tops)
            if installed.owner(path) is Owner.USER
        }
        # A folder that the import put there itself, as it does the source's, would be put there again.
        return tuple(sorted(f for f in parents if 0 < sys.path.count(f) <= self._search_path.count(f)))


def _mapped_digest(path: str) -> Digest | None:
    """It copies nothing, but ends the process if the file is cut short meanwhile, so it is not for the driver."""
    hashed = hashlib.sha256()
    try:
        with Path(path).open("rb", buffering=0) as file:
            size, flags = os.fstat(file.fileno()).st_size, mmap.MAP_SHARED | mmap.MAP_POPULATE
            for start in range(0, size, _LARGE):
                with mmap.mmap(file.fileno(), min(_LARGE, size - start), flags, mmap.PROT_READ, offset=start) as pages:
                    hashed.update(pages)
    except (OSError, ValueError):
        return reads.file_digest(path)
    return hashed.hexdigest()


def prepare_recording() -> None:
    """Does beforehand what `finish` would for the modules that are already loaded."""
    _packages(_module_files())


def _module_files(*names: str) -> set[str]:
    """Of the named modules, or of all. The process's main module is Dawn's."""
    chosen = [sys.modules[name] for name in names or list(sys.modules) if name not in ("__main__", "__mp_main__")]
    # Not `getattr`: lazy modules import things when asked for an attribute.
    files = [getattr(module, "__dict__", {}).get("__file__") for module in chosen]
    return {file for file in files if isinstance(file, str) and file.startswith(os.sep)}


def _packages(files: set[str]) -> tuple[tuple[Package, ...], list[str]]:
    """The distributions that own any of `files`, and the files in site folders that none owns."""
    roots = {file: installed.root(file) for file in files if installed.owner(file) is Owner.LIBRARY}
    used, owned, packages = set(roots.values()), set[str](), []
    for name, distribution in sorted(installed.distributions().items()):
        if shared := distribution.roots() & used:
            owned |= shared
            manifest = dataclasses.replace(reads.settled(distribution.manifest), digest=distribution.fingerprint())
            packages.append(Package(name, distribution.version, manifest))
    return tuple(packages), [file for file, root in roots.items() if root not in owned]
