"""Tells, from the order of an import's accesses to files, which were its inputs and which it made for itself."""

import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from dawn_dist.frontends.deps import installed, reads
from dawn_dist.frontends.deps.installed import Owner
from dawn_dist.frontends.deps.reads import Found, PathState
from dawn_dist.frontends.deps.tracing.events import Access, TraceReport

_NO_INPUT = re.compile(
    r".*/__pycache__(/|$)"
    r"|/etc/(ld\.so\.(cache|preload)|nsswitch\.conf|passwd|group|localtime)$|/usr/(lib|share)/locale/|/usr/lib.*/gconv/"
    r"|/(usr/)?lib(64)?(/\w+-linux-gnu)?$"
)
"""Bytecode, whose source counts instead, and the C library's own tables and folders. What it loads by them counts."""


class Accesses:
    def __init__(self, report: TraceReport, also_read: Iterable[PathState]) -> None:
        self.variables: set[str] = set()
        self.has_all_variables = False
        self.notes: list[str] = []
        self.unknown: str | None = None
        """Why some of the inputs are not known, if they are not."""
        self._digests = dict(report.digests)
        self._first = {entry.path: entry for entry in also_read}
        self._opened = set(self._first)
        self._listings: dict[str, frozenset[str]] = {}
        self._written: set[str] = set()
        self._written_unseen: set[str] = set()
        self._own: set[str] = set()
        for access, subject, found, stamp, names in report.events:
            if access is Access.GETENV:
                self.variables.add(subject)
            elif access is Access.ENVIRONMENT:
                self.has_all_variables = True
            elif access is Access.NOTE:
                self.notes.append(subject)
            elif access is Access.UNKNOWN:
                self.unknown = self.unknown or subject
            else:
                self._add(access, PathState(_normal(subject), found, stamp), names)

    def add_module(self, path: str) -> None:
        """One that was loaded, perhaps before the trace began."""
        path = _normal(path)
        if path not in self._own and path not in self._written:
            if path not in self._first:
                self._first[path] = reads.settled(path)
            self._opened.add(path)

    def paths(self) -> set[str]:
        return set(self._first)

    def absent(self) -> set[str]:
        return {path for path, entry in self._first.items() if entry.found is Found.NOTHING}

    def was_read(self, path: str) -> bool:
        return path in self._opened

    def is_temporary(self, path: str) -> bool:
        """Whether it, or a folder above it, was made or removed by the import, and is gone."""
        while path and not (path in self._written and not os.path.lexists(path)):
            path = path.rpartition(os.sep)[0]
        return bool(path)

    def names_for_next_time(self, folder: str, names: frozenset[str]) -> frozenset[str]:
        """A folder's `names`, with what the import itself added or removed."""
        made = {path.rpartition(os.sep)[2] for path in self._written if path.rpartition(os.sep)[0] == folder}
        return (names - made) | (reads.folder_names(folder) & made) if made else names

    def entries(self, paths: Iterable[str]) -> tuple[PathState, ...]:
        # To resolve a library's file or a temporary one is to probe the folders above it, which others may lack.
        homes = (*installed.site_folders(), __file__, os.__file__, sys.executable, f"{tempfile.gettempdir()}/file")
        above = {str(folder) for home in homes for folder in Path(home).parents}
        skipped = (above | {site.rstrip(os.sep) for site in installed.site_folders()}) - self._listings.keys()
        inputs = (path for path in sorted(paths) if path not in skipped and not _is_metadata(path))
        return tuple(filter(None, map(self._final, inputs)))

    def ages(self, entries: Iterable[PathState]) -> tuple[tuple[str, ...], ...]:
        """`Reads.ages`. The times of any other file count through its stamp."""
        members: dict[str, list[str]] = {folder: [] for folder in sorted(self._listings)}
        for entry in entries:
            folder, name = os.path.split(entry.path)
            if (entry.found is Found.FOLDER or entry.is_empty_file) and name not in (os.curdir, os.pardir):
                members.get(os.path.realpath(folder), []).append(entry.path)
        return tuple(reads.by_age(paths) for paths in members.values() if len(paths) > 1)

    def _add(self, access: Access, entry: PathState, names: frozenset[str]) -> None:
        path = entry.path
        if access in (Access.WRITE, Access.REPLACE):
            self._written.add(path)
            if path not in self._first:
                self._written_unseen.add(path)
            # A file that is replaced without a look at it is the import's own, and never an input.
            if access is Access.REPLACE and path not in self._first:
                self._own.add(path)
        elif (
            path not in self._own and installed.owner(path) in (Owner.USER, Owner.LIBRARY) and not _NO_INPUT.match(path)
        ):
            self._first.setdefault(path, entry)
            if access is Access.LIST:
                self._listings.setdefault(path, names)
            elif access is Access.READ and path not in self._written:
                self._opened.add(path)

    def _final(self, path: str) -> PathState | None:
        first, is_opened = self._first[path], path in self._opened
        if path in self._written_unseen and first.found is Found.FOLDER and path not in self._listings:
            return None  # It makes sure of this folder, whether it is there or not.
        if path in self._written and not (is_opened and first.found is Found.FILE):
            # Made where it was missing, as a cache is: the next import would read what this one left.
            first, is_opened = reads.settled(path), True
            if first.found is Found.NOTHING:
                return None
        if self.is_temporary(path.rpartition(os.sep)[0]):
            return None
        if first.found is Found.DEVICE and is_opened:
            self.unknown = self.unknown or f"{path} is not a regular file"
        if first.found is Found.FOLDER and path in self._listings:
            names = self.names_for_next_time(path, self._listings[path])
            return dataclasses.replace(first, digest=reads.names_digest(names))
        # Download caches touch their empty markers on every use, and only a digest shows that nothing changed.
        if first.found is not Found.FILE or not (is_opened or first.is_empty_file):
            return first
        digest = self._digests.get(first.stamp) or reads.file_digest(path)
        # If the file has changed since it was opened, the digest is not of what was read, and the stamp must decide.
        return dataclasses.replace(first, digest=digest) if reads.look(path) == first else first


def _normal(path: str) -> str:
    """Outside libraries `..` is kept, since it need not undo a symbolic link."""
    normal = os.path.normpath(path)
    return path if "/../" in f"{path}/" and installed.owner(normal) is Owner.USER else normal


def _is_metadata(path: str) -> bool:
    """A distribution's version and fingerprint stand for its notes."""
    return (installed.root(path) or "").endswith(".dist-info")
