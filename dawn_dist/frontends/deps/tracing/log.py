"""Turns system calls into events. Each is seen before the kernel carries it out."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress

from dawn_dist.frontends.deps.tracing import events
from dawn_dist.frontends.deps.tracing.events import Access, Event, Found, Settings, TraceReport
from dawn_dist.frontends.deps.tracing.tracee import Tracee

_PLAIN, _AT = (None, 0), (0, 1)
_PROBES = ("stat", "lstat", "access", "readlink", "chdir", "getxattr", "lgetxattr", "listxattr", "llistxattr")
_PATHS: dict[str, list[tuple[Access, int | None, int]]] = {
    **{name: [(Access.PROBE, *_PLAIN)] for name in _PROBES},
    **{name: [(Access.PROBE, *_AT)] for name in ("newfstatat", "statx", "faccessat", "faccessat2", "readlinkat")},
    **{name: [(Access.WRITE, *_PLAIN)] for name in ("mkdir", "mknod", "truncate", "rmdir", "unlink")},
    **{name: [(Access.WRITE, *_AT)] for name in ("mkdirat", "mknodat", "unlinkat")},
    **{name: [(Access.READ, *_AT), (Access.WRITE, *_AT), (Access.REPLACE, 2, 3)] for name in ("renameat", "renameat2")},
    "rename": [(Access.READ, *_PLAIN), (Access.WRITE, *_PLAIN), (Access.REPLACE, None, 1)],
    "link": [(Access.READ, *_PLAIN), (Access.WRITE, None, 1)],
    "linkat": [(Access.READ, *_AT), (Access.WRITE, 2, 3)],
    "symlink": [(Access.WRITE, None, 1)],
    "symlinkat": [(Access.WRITE, 1, 2)],
    "creat": [(Access.REPLACE, *_PLAIN)],
    "execve": [(Access.READ, *_PLAIN)],
    "execveat": [(Access.READ, *_AT)],
}
"""What a call does to each path, and which of its arguments are the folder's descriptor and the name."""
_MACHINE = re.compile(r"/(proc|sys|dev(?!/shm(/|$)))(/|$)")
_PROCESS_LINK = re.compile(r"/proc/(?:self|thread-self|\d+)/(cwd|root|fd/\d+)(?=/)")
_ENVIRON = re.compile(r"/proc/[^/]+/environ")
_NAME_SERVICES = re.compile(r"(/var)?/(run/nscd|run/systemd/userdb|lib/sss/pipes)/")
"""The C library asks these for the user's name."""
_AF_UNIX, _AF_NETLINK = 1, 16
_LARGE = 16 << 20
"""Bytes. A larger file is hashed while the import goes on."""


class Log:
    def __init__(self, settings: Settings) -> None:
        self._libraries = settings.libraries
        self._placeholders = {events.snapshot(path)[1]: path for path in settings.placeholders}
        self._events: dict[tuple[Access, str], Event] = {}
        self._bound: set[bytes] = set()
        self._has_links = False
        self._hashers: dict[str, threading.Thread] = {}
        self._digests: dict[str, str] = {}
        self._one_hasher = threading.Lock()

    def call(self, tracee: Tracee, name: str, arguments: Sequence[int]) -> None:
        if name in _PATHS:
            self._has_links |= name.startswith("symlink")
            for access, folder, place in _PATHS[name]:
                self.file(tracee, access, tracee.path(None if folder is None else arguments[folder], arguments[place]))
        elif name == "open":
            self._open(tracee, tracee.path(None, arguments[0]), arguments[1])
        elif name in ("openat", "openat2"):
            flags = arguments[2] if name == "openat" else tracee.word(arguments[2])
            self._open(tracee, tracee.path(arguments[0], arguments[1]), flags)
        elif name in ("getdents", "getdents64"):
            self.file(tracee, Access.LIST, tracee.link(f"fd/{arguments[0] & 0xFFFFFFFF}"))
        elif name == "bind":
            self._bound.add(_socket_address(tracee, *arguments[1:3])[1])
        elif name in ("connect", "sendto"):
            self._reach(tracee, *(arguments[1:3] if name == "connect" else arguments[4:6]))
        elif name in ("sendmsg", "sendmmsg"):
            self._reach(tracee, tracee.word(arguments[1]), tracee.word(arguments[1] + 8))
        else:
            self.note(Access.UNKNOWN, f"it calls {name}, after which what it reads cannot be seen")

    def file(self, tracee: Tracee, access: Access, path: str) -> None:
        if (access, path) in self._events or not path.startswith("/"):
            return
        if link := _PROCESS_LINK.match(path):
            path = tracee.link(link[1]).rstrip("/") + path[link.end() :]
        if _MACHINE.match(path):
            if access is Access.READ and _ENVIRON.fullmatch(path):
                self.note(Access.ENVIRONMENT, "")
        elif access in (Access.WRITE, Access.REPLACE):
            self.note(access, path)
        else:
            self._look(access, path)
            # A link that the import made may be gone by the end, and what it led to is an input all the same.
            if self._has_links:
                self._look(access, os.path.realpath(path))

    def note(self, access: Access, subject: str) -> None:
        self._events.setdefault((access, subject), Event(access, subject))

    def report(self) -> TraceReport:
        for hasher in self._hashers.values():
            hasher.join()
        return TraceReport(list(self._events.values()), self._digests)

    def _open(self, tracee: Tracee, path: str, flags: int) -> None:
        mode = flags & os.O_ACCMODE
        if flags & (os.O_PATH | os.O_DIRECTORY):
            self.file(tracee, Access.PROBE, path)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            self.file(tracee, Access.PROBE if os.path.lexists(path) else Access.REPLACE, path)
        elif flags & os.O_TRUNC:
            self.file(tracee, Access.REPLACE, path)
        else:
            if mode != os.O_WRONLY:
                self.file(tracee, Access.READ, path)
            if mode != os.O_RDONLY or flags & os.O_CREAT:
                self.file(tracee, Access.WRITE, path)

    def _look(self, access: Access, path: str) -> None:
        if (access, path) in self._events:
            return
        is_own = (Access.REPLACE, path) in self._events
        found, stamp = events.snapshot(path) if is_own else events.settled_snapshot(path)
        names = events.folder_names(path) if access is Access.LIST else frozenset()
        self._events[access, path] = Event(access, path, found, stamp, names)
        if access is not Access.READ or found is not Found.FILE:
            return
        if placeholder := self._placeholders.pop(stamp, None):
            self._events.setdefault((access, placeholder), Event(access, placeholder, found, stamp))
            os.unlink(placeholder)  # noqa: PTH108
        elif int(stamp.split()[0]) > _LARGE and not (
            is_own or stamp in self._hashers or path.startswith(self._libraries)
        ):
            self._hashers[stamp] = threading.Thread(target=self._hash, args=(path, stamp), daemon=True)
            self._hashers[stamp].start()

    def _hash(self, path: str, stamp: str) -> None:
        import hashlib

        with self._one_hasher, suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
            self._digests[stamp] = hashlib.file_digest(file, "sha256").hexdigest()

    def _reach(self, tracee: Tracee, address: int, size: int) -> None:
        family, name = _socket_address(tracee, address, size)
        if family in (0, _AF_NETLINK) or (family == _AF_UNIX and name in self._bound):
            return
        if family != _AF_UNIX:
            self.note(Access.UNKNOWN, "it uses the network, and what it is told there may change")
            return
        path = tracee.path(None, address + 2) if name[:1] != b"\0" else None
        if path and _NAME_SERVICES.match(path):
            return
        if path and not os.path.lexists(path):
            self.file(tracee, Access.PROBE, path)
        else:
            peer = path or os.fsdecode(name[1:])
            self.note(Access.UNKNOWN, f"it talks to another program through the socket {peer!r}")


def _socket_address(tracee: Tracee, address: int, size: int) -> tuple[int, bytes]:
    """The family, which is 0 if there is no address, and the rest."""
    data = tracee.read(address, min(size & 0xFFFFFFFF, 128)) if address else b""
    return int.from_bytes(data[:2], "little"), data[2:].rstrip(b"\0")
