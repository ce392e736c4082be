"""The process in which stages run, and the messages that it exchanges with its parent.

It knows no store: its blobs pass through the parent, which thereby sees all that a stage reads and writes.
"""

import ctypes
import faulthandler
import fcntl
import gc
import importlib
import mmap
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from dawn_dist import activity
from dawn_dist.errors import DawnError, FaultError, OutdatedError, StageError, UnshippedError, UnsupportedError
from dawn_dist.plan.model import Digest
from dawn_dist.plan.overrides import PLUGIN
from dawn_dist.scheduler.process import unkeyed
from dawn_dist.scheduler.process.transfer import Arena, Shared
from dawn_dist.stages.contract import Parts, Request

STEP_BYTES = 128
WHERE = signal.SIGUSR1
"""Makes the child print its Python stack, even from within native code."""
_PR_SET_CHILD_SUBREAPER = 36
_YOUNG_OBJECTS = 50_000
"""Between collections. A stage builds one large graph, which Python's default of 700 has it walk again and again."""


@dataclass(frozen=True)
class Began:
    """The libraries are loaded, and the stage's own time starts."""

    pid: int


@dataclass(frozen=True)
class Get:
    digest: Digest


@dataclass(frozen=True)
class Put:
    data: bytes | Shared


@dataclass(frozen=True)
class Expect:
    digests: tuple[Digest, ...]


@dataclass(frozen=True)
class Returned:
    parts: Parts


@dataclass(frozen=True)
class Raised:
    message: str
    step: str | None = None
    op: int | None = None
    missing: tuple[str, ...] = ()
    unexpected: bool = False


@dataclass(frozen=True)
class Unshipped:
    """An import needs these paths of the driver's machine. With none, it needs its source."""

    paths: tuple[str, ...]


@dataclass(frozen=True)
class Outdated:
    """The process has loaded a library that has changed since."""

    cause: str


@dataclass(frozen=True)
class Unkeyed:
    """A plugin has read something that is in no key, so neither the answer nor the process may be used again."""


Answer = Returned | Raised | Unshipped


class Channel:
    """The two ends speak strictly in turn, so nothing waits unread in a buffer."""

    def __init__(self, end: socket.socket) -> None:
        self._stream = end.makefile("rwb")

    def send(self, message: object) -> None:
        pickle.dump(message, self._stream, pickle.HIGHEST_PROTOCOL)
        self._stream.flush()

    def receive(self) -> Any:
        return pickle.load(self._stream)

    def ask(self, message: object) -> Any:
        self.send(message)
        return self.receive()

    def close(self) -> None:
        self._stream.close()


class _ParentBlobs:
    def __init__(self, channel: Channel, arena: Arena) -> None:
        self._channel, self._arena = channel, arena

    def get(self, digest: Digest) -> bytes:
        return bytes(self._arena.borrow(self._channel.ask(Get(digest))))

    def put(self, data: bytes | memoryview) -> Digest:
        digest: Digest = self._channel.ask(Put(self._arena.pack(data)))
        return digest

    def expect(self, digests: Iterable[Digest]) -> None:
        self._channel.ask(Expect(tuple(digests)))


def serve(socket_fd: int, lifeline_fd: int, step_fd: int, arena_fd: int, expected: Iterable[str] = ()) -> None:
    """A stage whose module has `preload` gets a process of its own each time, forked after that has run.

    The `expected` modules are loaded before anything is asked for.
    """
    _die_with_parent(lifeline_fd)
    faulthandler.enable()
    faulthandler.register(WHERE)
    # If the machine runs out of memory, the kernel should take this process, and not its worker or the raylet.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    activity.listen(lambda step: os.pwrite(step_fd, step.encode()[:STEP_BYTES].ljust(STEP_BYTES), 0))
    os.set_inheritable(socket_fd, False)
    channel = Channel(socket.socket(fileno=socket_fd))
    gc.set_threshold(_YOUNG_OBJECTS)
    for name in expected:
        with suppress(Exception), _loading():  # The stage that needs it reports the error.
            importlib.import_module(name)
    while True:
        name, request = channel.receive()
        try:
            with _loading():
                module = importlib.import_module(name)
                if forks := hasattr(module, "preload"):
                    module.preload(request)
        except Exception as error:
            channel.send(Outdated(str(error)) if isinstance(error, OutdatedError) else _explain(error))
            continue
        work = partial(_run, module, request, channel, Arena(arena_fd))
        _in_fork(work, lifeline_fd) if forks else work()


@contextmanager
def _loading() -> Iterator[None]:
    """What a library makes as it loads is never garbage, so no collection need look at it, now or later."""
    loaded = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > loaded:
            gc.freeze()
        gc.enable()


def _run(module: ModuleType, request: Request, channel: Channel, arena: Arena) -> None:
    channel.ask(Began(os.getpid()))
    plugins = frozenset(name.removeprefix(PLUGIN) for name in request.inputs if name.startswith(PLUGIN))
    read = unkeyed.watch(plugins) if plugins and not hasattr(module, "preload") else None
    answer: Answer
    try:
        answer = Returned(dict(module.run(request, _ParentBlobs(channel, arena))))
    except UnshippedError as error:
        answer = Unshipped(error.paths)
    except (Exception, SystemExit) as error:
        answer = _explain(error)
    _flush()
    if read:
        channel.ask(Unkeyed())
    channel.send(answer)


def _explain(error: BaseException) -> Raised:
    traceback.print_exception(error)
    _flush()
    if isinstance(error, StageError):
        missing = error.missing if isinstance(error, UnsupportedError) else ()
        return Raised(str(error), error.step, error.op, missing, unexpected=isinstance(error, FaultError))
    if isinstance(error, DawnError):
        return Raised(str(error))
    return Raised(f"{type(error).__name__}: {error}", unexpected=True)


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(OSError, ValueError):
            stream.flush()


def _in_fork(work: Callable[[], None], lifeline_fd: int) -> None:
    """If the fork dies before it has answered, this process dies in the same way, so the parent sees no difference."""
    _flush()
    # The fork's orphans, such as its tracer, come to this process. A container's first process may never reap them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    gc.freeze()  # Or the fork's first collection would copy every page.
    with mmap.mmap(-1, 1) as answered:
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                _die_with_parent(lifeline_fd)
                work()
                answered[0] = 1
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1 - answered[0])
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-pid, 0)
        if not answered[0]:
            _end_with(status)
    _die_with_parent(lifeline_fd)


def _end_with(status: int) -> NoReturn:
    if status < 0:
        faulthandler.disable()
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _die_with_parent(lifeline_fd: int) -> None:
    """Has the kernel kill this process group when the pipe's other end closes.

    A watching thread would never wake while native code holds the GIL, and PR_SET_PDEATHSIG fires when the
    parent's *thread* ends and spares the processes that a model starts.
    """
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
