"""Keeps writers and `gc` apart, on stores that have no locks.

Each side writes a file under `live/` and only then looks for the other's, so at least one of the two sees the other.
A writer that sees `gc` waits, and a `gc` that sees anyone leaves. The files are empty and their names say whose they
are: one listing tells all, and `gc` can start on a full disk.
"""

import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from dawn_dist.artifacts.files import Files, StoreError
from dawn_dist.artifacts.processes import Process

REFRESH_SECONDS = 5.0
TERM_SECONDS = 180.0
"""A lease that is this much older than one's own is stale. It outlasts an outage that retries can bridge."""
_POLL_SECONDS = 0.5
_LEAVING_SECONDS = 10.0
_NAME = re.compile(r"live/(writer|gc)_([\w.-]*)_([0-9]{1,9})_([0-9]+)_([0-9a-f]+)_[0-9a-f]+")


class BusyError(StoreError):
    """`gc` cannot have the store to itself."""


class LapsedError(StoreError):
    """A writer's lease went unrefreshed, so `gc` may have taken what it had written or found."""


class Holder(NamedTuple):
    name: str
    is_gc: bool
    host: str
    process: Process
    modified: float

    def __str__(self) -> str:
        return f"process {self.process.pid} on {self.host}"

    def is_live(self, now: float) -> bool:
        """`now` is by the store's clock. A writer that is suspended here may be in the middle of a write."""
        if self.process.has_ended:
            return False
        return now - self.modified <= TERM_SECONDS or (not self.is_gc and self.process.is_suspended)


class Lease:
    def __init__(self, files: Files, kind: str) -> None:
        host, process = re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname())[:64], Process.current()
        self.name = f"live/{kind}_{host}_{process.pid}_{process.born}_{process.place}_{secrets.token_hex(8)}"
        """Of an empty file that is in the store for as long as the lease is held."""
        self._files = files
        self._over = threading.Event()
        self._refreshed = _clocks()
        self._lapsed = False

    @property
    def lapsed(self) -> bool:
        """Whether it ever went unrefreshed for so long that others may soon have taken it to be stale."""
        if max(now - then for now, then in zip(_clocks(), self._refreshed, strict=True)) > TERM_SECONDS / 2:
            self._lapsed = True
        return self._lapsed

    def check(self) -> None:
        if self.lapsed:
            raise LapsedError(
                f"stopped: the lease on {self._files.shown} could not be kept up for {TERM_SECONDS / 2:.0f} s, as "
                "when a process is suspended or cut off, and gc may have run meanwhile; `dawn resume` goes on"
            )

    def refresh(self, *, retry: bool = True) -> None:
        # The store may stamp the file at any time from now on, and the gap is known only once the write has ended.
        began = _clocks()
        self._files.write(self.name, b"", retry=retry, fenced=False)
        self._lapsed, self._refreshed = self.lapsed, began

    @contextmanager
    def announced(self) -> Iterator[None]:
        keeper = threading.Thread(target=self._keep, name="dawn-lease", daemon=True)
        self.refresh()
        keeper.start()
        try:
            yield
        finally:
            self._over.set()
            keeper.join(_LEAVING_SECONDS)

    def _keep(self) -> None:
        """The removal is here too, so that no refresh can come after it."""
        while not self._over.wait(REFRESH_SECONDS) and not self.lapsed:
            with suppress(StoreError):
                self.refresh(retry=False)
        with suppress(StoreError):
            self._files.delete(self.name, retry=False, fenced=False)


class ExclusiveLease:
    """The right of `gc` to delete."""

    def __init__(self, files: Files, lease: Lease, now: float, stale: list[Holder]) -> None:
        self.now = now
        """When it began, by the store's clock."""
        self.stale = stale
        self._files, self._lease = files, lease
        self._looked = time.monotonic()

    def check(self) -> None:
        """Raises if the right is gone."""
        if self.stale and time.monotonic() - self._looked > REFRESH_SECONDS:
            self._looked, silent = time.monotonic(), {holder.name: holder.modified for holder in self.stale}
            for holder in _holders(self._files):
                if not holder.is_gc and holder.modified > silent.get(holder.name, holder.modified):
                    raise BusyError(f"gc stopped early, since a run that had fallen silent is live again ({holder})")
        if self._lease.lapsed:
            raise BusyError("gc stopped early: it could not keep up its lease, so a run may have begun; run it again")


class Leases:
    def __init__(self, files: Files, *, is_private: bool = False) -> None:
        """No `gc` can know of a private store, so there a lapse does no harm."""
        self._files, self._is_private = files, is_private

    @contextmanager
    def held(self, on_wait: Callable[[], None] | None = None) -> Iterator[Lease]:
        """Announces a writer, and waits for a `gc` that was there first, calling `on_wait` once if there is one.

        Whatever was read from the store before may have been deleted since. Each use has its own file, so they nest.
        Once the lease has lapsed, every write raises `LapsedError`.
        """
        lease = Lease(self._files, "writer")
        with lease.announced():
            while True:
                now, others = self._look(lease)
                if not any(other.is_gc and other.is_live(now) for other in others):
                    break
                if on_wait:
                    on_wait()
                    on_wait = None
                time.sleep(_POLL_SECONDS)
            with nullcontext() if self._is_private else self._files.fenced(lease.check):
                yield lease

    @contextmanager
    def alone(self) -> Iterator[ExclusiveLease]:
        """Announces `gc`, and raises `BusyError` if anyone else is live."""
        lease = Lease(self._files, "gc")
        with lease.announced():
            now, stale = self._only_stale(lease)
            if unsure := {holder.name for holder in stale if not holder.is_gc and not holder.process.has_ended}:
                # If the store has just come back from a long outage, live writers look stale until their next refresh.
                time.sleep(2 * REFRESH_SECONDS)
                now, stale = self._only_stale(lease, unsure)
            exclusive = ExclusiveLease(self._files, lease, now, stale)
            with self._files.fenced(exclusive.check):
                yield exclusive

    def holders(self) -> list[Holder]:
        """Live or not."""
        return _holders(self._files)

    def _only_stale(self, lease: Lease, among: set[str] | None = None) -> tuple[float, list[Holder]]:
        """With `among`, other writers came after `lease`, and are waiting for it."""
        now, others = self._look(lease)
        live = [other for other in others if other.is_live(now)]
        for other in live:
            if among is None or other.name in among:
                what = "another gc is at work" if other.is_gc else "a run is live"
                raise BusyError(f"nothing was deleted, since {what} ({other}); try again when it has ended")
        return now, [other for other in others if other not in live]

    def _look(self, lease: Lease) -> tuple[float, list[Holder]]:
        """The store's time, as told by one's own lease, and everyone else."""
        for _ in range(3):
            holders = {holder.name: holder for holder in self.holders()}
            if own := holders.pop(lease.name, None):
                return own.modified, list(holders.values())
            lease.refresh()
        raise StoreError(f"the store {self._files.shown} does not list a file that was just written to it")


def _holders(files: Files) -> list[Holder]:
    return [
        Holder(file.name, found[1] == "gc", found[2], Process(found[5], int(found[3]), int(found[4])), file.modified)
        for file in files.listing("live")
        if (found := _NAME.fullmatch(file.name))
    ]


def _clocks() -> tuple[float, float]:
    """The first stands still while the machine sleeps, and the second can be set back."""
    return time.monotonic(), time.time()
