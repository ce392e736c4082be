"""What the tracer reports, and what the traced process may ask of it."""

import os
import stat
import time
from enum import StrEnum
from typing import NamedTuple

_TICK, _COARSE_TICK = 0.02, 2.0
"""The longest steps of a file system's clock, in seconds: with fractions of a second, and without (as on FAT)."""


class Found(StrEnum):
    NOTHING = "nothing"
    FILE = "file"
    FOLDER = "folder"
    DEVICE = "device"
    """A device, a pipe or a socket."""


class Access(StrEnum):
    PROBE = "probe"
    """A look from outside, as by `stat`."""
    READ = "read"
    LIST = "list"
    WRITE = "write"
    REPLACE = "replace"
    """A write that leaves nothing of what was there."""
    GETENV = "getenv"
    ENVIRONMENT = "environment"
    """All the variables were passed on or read."""
    NOTE = "note"
    """What a traced process had the tracer pass on."""
    UNKNOWN = "unknown"
    """Something whose inputs cannot be seen."""


class Event(NamedTuple):
    """The first access of one kind to one subject, with what was there just before it."""

    access: Access
    subject: str
    """An absolute path, a variable's name, a note's text, or for `UNKNOWN` the reason."""
    found: Found = Found.NOTHING
    stamp: str = ""
    names: frozenset[str] = frozenset()
    """The members of a folder that was listed."""


class TraceReport(NamedTuple):
    events: list[Event]
    digests: dict[str, str]
    """By stamp, of the large files, which are hashed while the import goes on."""


class Settings(NamedTuple):
    pid: int
    getenv: int
    environ: int
    """The addresses of these two symbols of the C library."""
    libraries: tuple[str, ...]
    """Folders whose files need no digest."""
    placeholders: tuple[str, ...]
    """Files that have a real file's size and none of its bytes. Each is removed before it can be read."""


class TracerCommand(StrEnum):
    """The traced process gives one by probing this path, which stops it until the tracer has obeyed."""

    PAUSE = "/proc/dawn/pause"
    RESUME = "/proc/dawn/resume"
    REPORT = "/proc/dawn/report"
    NOTE = "/proc/dawn/note"
    """A colon and the text follow."""


def snapshot(path: str) -> tuple[Found, str]:
    """What is at `path`, and its stamp: of a file its size, mtime, ctime and inode, and of a folder its real path."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path costs more than the system call
    except (OSError, ValueError):
        # A link that leads nowhere can still be read, and its text is its stamp.
        return Found.NOTHING, os.readlink(path) if os.path.islink(path) else ""  # noqa: PTH114, PTH115
    if stat.S_ISDIR(status.st_mode):
        return Found.FOLDER, os.path.realpath(path)
    if not stat.S_ISREG(status.st_mode):
        return Found.DEVICE, ""
    # No tool can set ctime, so an edit shows even where the size and mtime were put back.
    return Found.FILE, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def settled_snapshot(path: str) -> tuple[Found, str]:
    """Returns once the last change of `path` is a clock tick old. Only then is every later edit sure to show."""
    found, stamp = snapshot(path)
    if found is Found.FILE:
        changed = int(stamp.split()[2])
        tick = _TICK if changed % 10**9 else _COARSE_TICK
        if (rest := changed / 1e9 + tick - time.time()) > 0:
            time.sleep(min(tick, rest))
    return found, stamp


def folder_names(path: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(path)) - {"__pycache__"}  # noqa: PTH208
    except OSError:
        return frozenset()
