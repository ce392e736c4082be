"""What an import read, and whether all of it is still the same. `recorder` writes these records."""

import hashlib
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from dawn_dist.frontends import installed
from dawn_dist.plan.model import Digest

_TICK, _COARSE_TICK = 0.02, 2.0
"""The longest steps of a file system's clock, in seconds: with fractions of a second, and without (as on FAT)."""


class Found(StrEnum):
    NOTHING = "nothing"
    FILE = "file"
    FOLDER = "folder"
    DEVICE = "device"
    """Or a pipe or a socket."""


@dataclass(frozen=True)
class Entry:
    """What was at a path."""

    path: str
    found: Found
    stamp: str = ""
    """Of a file, its size, mtime, ctime and inode. Of a folder, the real path."""
    digest: Digest | None = None
    """Of a file's bytes or a folder's names. None if the import only looked at it from outside."""

    @property
    def changed_ns(self) -> int:
        """A file's ctime."""
        return int(self.stamp.split()[2])

    @property
    def size(self) -> int:
        """Of a file."""
        return int(self.stamp.split()[0])

    @property
    def is_empty_file(self) -> bool:
        return self.found is Found.FILE and not self.size


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    manifest: Entry
    """The installer's list of files and hashes, whose digest is the distribution's fingerprint."""


@dataclass(frozen=True)
class Variable:
    name: str
    digest: Digest | None
    """None if it was unset. The value may be a secret, so it is never stored."""


@dataclass(frozen=True)
class Reads:
    entries: tuple[Entry, ...] = ()
    packages: tuple[Package, ...] = ()
    variables: tuple[Variable, ...] = ()
    module_folders: tuple[str, ...] = ()
    """Folders of `sys.path`, from `PYTHONPATH` or an editable install, in which modules were found."""
    hub_commit: str | None = None
    unrepeatable: str | None = None
    """Why this import can never be reused, if it cannot."""


@dataclass(frozen=True)
class Setup:
    """What an import would find on another machine, apart from files."""

    packages: Mapping[str, tuple[str, Digest]]
    """Each one's version and fingerprint."""
    variables: frozenset[Variable]

    @staticmethod
    def here() -> "Setup":
        packages = {name: (found.version, found.fingerprint()) for name, found in installed.distributions().items()}
        return Setup(packages, frozenset(variable(name, value) for name, value in os.environ.items()))


def changed(reads: Reads, setups: Sequence[Setup | None] = ()) -> str | None:
    """The first thing that differs now, or None if the import is still good. Never touches the network.

    With `setups`, the packages and variables must be those of one of them. None stands for this machine's.
    """
    by_machine = (next(_setup_differences(reads, setup), None) for setup in setups or [None])
    first = next(by_machine)
    in_setup = first if first and all(by_machine) else None
    return reads.unrepeatable or in_setup or next(_file_differences(reads), None)


def settled(path: str) -> Entry:
    """Looks at `path` once its last change is a clock tick old. Only then is every later edit sure to show."""
    entry = look(path)
    if entry.found is Found.FILE:
        tick = _TICK if entry.changed_ns % 10**9 else _COARSE_TICK
        time.sleep(min(tick, max(0.0, entry.changed_ns / 1e9 + tick - time.time())))
    return entry


def look(path: str) -> Entry:
    """What is at `path` now, without a digest."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path costs more than the system call
    except (OSError, ValueError):
        return Entry(path, Found.NOTHING)
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, Found.FOLDER, os.path.realpath(path))
    if not stat.S_ISREG(status.st_mode):
        return Entry(path, Found.DEVICE)
    # No tool can set ctime, so an edit shows even where the size and mtime were put back.
    return Entry(path, Found.FILE, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}")


def file_digest(path: str) -> Digest | None:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def folder_names(path: str) -> frozenset[str]:
    try:
        return frozenset(child.name for child in Path(path).iterdir()) - {"__pycache__"}
    except OSError:
        return frozenset()


def names_digest(names: Iterable[str]) -> Digest:
    return hashlib.sha256(os.fsencode("/".join(sorted(names)))).hexdigest()


def variable(name: str, value: str | None) -> Variable:
    return Variable(name, None if value is None else hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest())


def _setup_differences(reads: Reads, setup: Setup | None) -> Iterator[str]:
    here = {} if setup else installed.distributions()
    for package in reads.packages:
        now = setup.packages.get(package.name) if setup else None
        if found := here.get(package.name):
            is_untouched = look(found.manifest).stamp == package.manifest.stamp
            now = found.version, str(package.manifest.digest) if is_untouched else found.fingerprint()
        if now is None:
            yield f"the package {package.name} is no longer installed"
        elif now[0] != package.version:
            yield f"the package {package.name} changed from {package.version} to {now[0]}"
        elif now[1] != package.manifest.digest:
            yield f"the package {package.name} was installed again, with other files"
    for recorded in reads.variables:
        there = (other for other in setup.variables if other.name == recorded.name) if setup else iter(())
        if next(there, variable(recorded.name, None if setup else os.environ.get(recorded.name))) != recorded:
            yield f"the environment variable {recorded.name} changed"


def _file_differences(reads: Reads) -> Iterator[str]:
    for folder in reads.module_folders:
        if folder not in map(os.path.abspath, sys.path):
            yield f"{folder} is no longer searched for modules"
    for entry in reads.entries:
        if difference := _difference(entry, look(entry.path)):
            yield f"{entry.path} {difference}"


def _difference(then: Entry, now: Entry) -> str | None:
    if now.found is not then.found:
        return "was removed" if now.found is Found.NOTHING else "was created"
    if now.found is Found.FOLDER:
        if now.stamp != then.stamp:
            return "leads to another folder"
        return None if then.digest is None or then.digest == names_digest(folder_names(now.path)) else "has other files"
    if now.stamp == then.stamp or (then.digest is not None and then.digest == file_digest(now.path)):
        return None
    return "changed"
