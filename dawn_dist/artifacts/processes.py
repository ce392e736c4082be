"""Names a process so that another can tell whether it has ended, where that can be told for certain."""

import hashlib
import os
import socket
from pathlib import Path
from typing import NamedTuple

_NOWHERE = "0"


class Process(NamedTuple):
    place: str
    """Equal only where ids mean the same processes. Containers can share a host's name, so that is not enough."""
    pid: int
    born: int
    """The start time in ticks since boot, which tells apart two processes with one id."""

    @staticmethod
    def current() -> "Process":
        pid = os.getpid()
        if (place := _place()) == _NOWHERE or (found := _stat(pid)) is None:
            return Process(_NOWHERE, pid, 0)
        return Process(place, pid, found[1])

    @property
    def has_ended(self) -> bool:
        """False for one on another machine, or in another container."""
        if not self._is_here:
            return False
        try:
            os.kill(self.pid, 0)
        except (ProcessLookupError, OverflowError):
            return True
        except OSError:
            pass  # It is another user's.
        found = _stat(self.pid)
        return found is not None and (found[0] == "Z" or found[1] != self.born)

    @property
    def is_suspended(self) -> bool:
        """Whether the process is stopped, as after Ctrl-Z or in a debugger."""
        return self._is_here and _stat(self.pid) in (("T", self.born), ("t", self.born))

    @property
    def _is_here(self) -> bool:
        return self.place != _NOWHERE and self.place == _place()


def _place() -> str:
    own = Path("/proc/self")
    try:
        if own.readlink().name != str(os.getpid()):  # This /proc belongs to another namespace.
            return _NOWHERE
        spaces = [str(link.readlink()) for link in (own / "ns/pid", own / "ns/time") if link.is_symlink()]
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return _NOWHERE
    return hashlib.sha256(repr((socket.gethostname(), boot, spaces)).encode()).hexdigest()[:16] if spaces else _NOWHERE


def _stat(pid: int) -> tuple[str, int] | None:
    """A process's state and start time."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return (fields[0].decode(), int(fields[19])) if fields else None
