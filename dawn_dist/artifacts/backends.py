"""Single attempts at a store's files: system calls for a folder, and fsspec for the rest."""

# ruff: noqa: PTH103, PTH105, PTH108, PTH116, PTH120, PTH123, PTH208

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

PARTIAL = ".partial-"
"""Starts the name of a file that is still being written, or whose writer was killed."""
# One request writes an object whole, and there are no folders to make.
_OBJECT_STORES = frozenset({"gs", "gcs", "abfs", "az", "memory"})


class Listed(NamedTuple):
    name: str
    size: int
    modified: float
    """By the store's clock, which need not agree with this machine's."""


class Backend(Protocol):
    """Paths are whole. What is not there raises `FileNotFoundError`, except in `walk` and `delete`."""

    batch: int
    """The most paths that `delete` takes."""

    def read(self, path: str, span: range | None) -> bytes: ...
    def size(self, path: str) -> int: ...
    def names(self, path: str) -> list[str]: ...
    def walk(self, path: str) -> Iterator[Listed]: ...
    def write(self, path: str, data: bytes | memoryview) -> None: ...
    def delete(self, paths: Sequence[str]) -> None: ...


class Folder:
    """A cold run makes tens of thousands of these calls, and fsspec or pathlib would cost more than they do."""

    batch = 1

    def read(self, path: str, span: range | None) -> bytes:
        with open(path, "rb", buffering=0 if span is None else -1) as file:
            if span is None:
                return file.read()
            file.seek(span.start)
            return file.read(len(span))

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def walk(self, path: str) -> Iterator[Listed]:
        try:
            entries = list(os.scandir(path))
        except FileNotFoundError:
            return
        for entry in entries:
            # Through a link, `gc` would delete files that are not the store's.
            if entry.is_dir(follow_symlinks=False):
                yield from self.walk(entry.path)
                continue
            with suppress(FileNotFoundError):
                found = entry.stat(follow_symlinks=entry.is_file())
                yield Listed(entry.path, found.st_size, found.st_mtime)

    def write(self, path: str, data: bytes | memoryview) -> None:
        partial, flags = _beside(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            try:
                descriptor = os.open(partial, flags, 0o666)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                descriptor = os.open(partial, flags, 0o666)
            try:
                view = memoryview(data)
                rest = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            finally:
                os.close(descriptor)
            os.replace(partial, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(partial)
            raise

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.unlink(path)


class Fsspec:
    batch = 1

    def __init__(self, fs: Any, protocols: frozenset[str]) -> None:
        self._fs, self._writes_whole = fs, bool(protocols & _OBJECT_STORES)

    def read(self, path: str, span: range | None) -> bytes:
        return bytes(self._fs.cat_file(path) if span is None else self._fs.cat_file(path, span.start, span.stop))

    def size(self, path: str) -> int:
        return int(self._fs.size(path))

    def names(self, path: str) -> list[str]:
        return [found.rstrip("/").rpartition("/")[2] for found in self._fs.ls(path, detail=False)]

    def walk(self, path: str) -> Iterator[Listed]:
        for found, details in self._fs.find(path, detail=True).items():
            with suppress(FileNotFoundError):
                yield Listed(found, int(details["size"]), self._modified(found, details))

    def write(self, path: str, data: bytes | memoryview) -> None:
        if self._writes_whole:
            self._fs.pipe_file(path, bytes(data))
            return
        partial = _beside(path)
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        try:
            self._fs.pipe_file(partial, bytes(data))
            self._fs.mv(partial, path)
        except BaseException:
            with suppress(OSError):
                self._fs.rm_file(partial)
            raise

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                self._fs.rm_file(path)

    def _modified(self, path: str, details: dict[str, Any]) -> float:
        """Each file system has its own word for it in a listing, and asking for it apart costs a request."""
        when = details.get("mtime") or details.get("last_modified") or self._fs.modified(path)
        return float(when if isinstance(when, int | float) else when.timestamp())


def _beside(path: str) -> str:
    return f"{path.rpartition('/')[0]}/{PARTIAL}{secrets.token_hex(8)}"
