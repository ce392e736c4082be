"""All that one program holds on a GPU, and the lock under which its driver is used."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import LinkedKernel
from dawn_dist.runtime.errors import ClosedError, DriverError, ProgramError
from dawn_dist.runtime.gpu.driver import Driver


class Resources:
    """Gives everything back on `close`, and closes the driver once no output is left on the device.

    A finaliser can run in any thread at any moment, even in the middle of a call. So it only queues its work
    with `soon`, and whoever has the lock does that work on leaving.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.closed = False
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._queued: deque[Callable[[], None]] = deque()
        self._memory: set[int] = set()
        self._lent: set[int] = set()
        self._functions: list[object] = []
        self._graphs: dict[int, object] = {}
        self._wait: Callable[[], None] | None = None
        self._failed = False

    @contextmanager
    def held(self, *, even_closed: bool = False) -> Iterator[Driver]:
        """The methods from `allocate` to `discard` are for use in here."""
        if self._process != os.getpid():
            raise ProgramError(
                "a GPU program does not survive a fork; start the process with `spawn`, and load it there"
            )
        try:
            with self._lock:
                if self.closed and not even_closed:
                    raise ClosedError("the program is closed")
                yield self.driver
        except DriverError:
            self._failed = True
            raise
        finally:
            self._work_off()

    def allocate(self, nbytes: int) -> int:
        address = self.driver.allocate(max(nbytes, 1))
        self._memory.add(address)
        return address

    def free(self, address: int) -> None:
        """No work that uses the memory may be under way."""
        self.settle()
        self._memory.remove(address)
        self.driver.free(address)

    def lend(self, address: int) -> None:
        """Memory that is lent outlasts `close`."""
        self._lent.add(address)

    def take_back(self, address: int, wait: Callable[[], None] | None) -> None:
        """Ends a loan. `wait` must be called before the memory is written or freed, which `settle` does."""
        self._lent.remove(address)
        self._wait = wait or self._wait
        if self.closed:
            self._release()

    def settle(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None

    def load(self, name: str, kernel: LinkedKernel, read: Callable[[Digest], bytes]) -> object:
        assert kernel.report.gpu is not None, "validation refuses a GPU kernel without its report"
        self._functions.append(self.driver.load(name, read(kernel.binary), kernel.report.gpu))
        return self._functions[-1]

    def keep(self, graph: object) -> object:
        self._graphs[id(graph)] = graph
        return graph

    def discard(self, graph: object) -> None:
        self.driver.discard(self._graphs.pop(id(graph)))

    def soon(self, action: Callable[[], None]) -> None:
        if self._process == os.getpid():
            self._queued.append(action)
            self._work_off()

    def close(self) -> None:
        """Waits for the call in progress."""
        if self._process == os.getpid():
            with self.held(even_closed=True):
                self._shut()

    def abandon(self) -> None:
        """`close`, for a finaliser."""
        self.soon(self._shut)

    def _work_off(self) -> None:
        while self._queued and self._lock.acquire(blocking=False):
            try:
                # The caller has nothing to do with this work. A device that has failed says so again at the next call.
                with suppress(ProgramError):
                    while self._queued:
                        self._queued.popleft()()
            finally:
                self._lock.release()

    def _shut(self) -> None:
        if not self.closed:
            self.closed = True
            self._release()

    def _release(self) -> None:
        driver = self.driver
        steps: list[Callable[[], None]] = [driver.synchronize, self.settle]
        steps += (partial(driver.discard, graph) for graph in self._graphs.values())
        steps += (partial(driver.unload, function) for function in self._functions)
        steps += (partial(driver.free, address) for address in self._memory - self._lent)
        if not self._lent:
            steps.append(driver.close)
        self._graphs, self._functions, self._memory = {}, [], set(self._lent)
        failures = []
        for step in steps:
            try:
                step()
            except ProgramError as failure:
                failures.append(failure)
        # After a fault on the device every call fails alike, and the first error is the one that explains it.
        if failures and not self._failed:
            raise failures[0]
