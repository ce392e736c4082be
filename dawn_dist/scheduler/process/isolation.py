"""Runs a stage in a child process, so that a crash, a hang or a leak costs that stage and nothing more."""

import fcntl
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from dawn_dist.artifacts.records import Failure
from dawn_dist.errors import OutdatedError
from dawn_dist.frontends.deps import reads
from dawn_dist.runtime.ahead import ReadAhead
from dawn_dist.scheduler.cache.code import PACKAGE
from dawn_dist.scheduler.process import child
from dawn_dist.scheduler.process.child import (
    Answer,
    Began,
    Channel,
    Expect,
    Get,
    Outdated,
    Put,
    Raised,
    Returned,
    Unshipped,
)
from dawn_dist.scheduler.process.limits import Limits, resident
from dawn_dist.scheduler.process.transfer import Arena
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.pipeline import Stage

_POLL_SECONDS = 0.1
_LOADING_SECONDS = 600
"""For a child to load its libraries, which may be on a slow shared disk."""
_OUTPUT_BYTES = 8000
_MESSAGE_CHARACTERS = 20_000
"""An error may quote a whole file, and every snapshot of the run holds it."""
_MOST_OUTPUT = 16 << 20
# The child must run the very package that its parent took the keys from, however the parent found it.
_BOOT = (
    "import sys; sys.path.insert(0, sys.argv.pop()); import dawn_dist; del sys.path[0]; "
    "from dawn_dist.scheduler.process.child import serve; "
    "serve(*(int(sys.argv.pop(1)) for _ in range(4)), sys.argv.pop().split())"
)


@dataclass(frozen=True)
class ProcessEnvironment:
    """Where the user's code expects to run. What is left out is the worker's own."""

    folder: str | None = None
    environment: Mapping[str, str] | None = field(default=None, repr=False)


@dataclass
class Usage:
    """The time and memory that one stage has used."""

    pid: int | None = None
    """None until its libraries are loaded."""
    since: float = field(default_factory=time.monotonic)
    store_seconds: float = 0
    memory: int = 0
    is_unkeyed: bool = False

    @property
    def own_seconds(self) -> float:
        """A slow store is not the stage's fault."""
        return time.monotonic() - self.since - self.store_seconds


class _StoppedError(Exception):
    def __init__(self, cause: str, limit: str | None = None) -> None:
        super().__init__(cause)
        self.limit = limit


class Child:
    def __init__(self, process_environment: ProcessEnvironment, expected: Sequence[str] = ()) -> None:
        """The child starts to load the `expected` modules at once."""
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(_LOADING_SECONDS)
        self._channel = Channel(self._socket)
        # In memory, so that a stage's last words survive a full disk.
        self._output = os.fdopen(os.memfd_create("output"), "a+b", buffering=0)
        self._step = os.fdopen(os.memfd_create("step"), "r+b", buffering=0)
        self._shared = os.fdopen(os.memfd_create("blobs"), "r+b", buffering=0)
        fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)
        held, self._lifeline = os.pipe()
        folder, environment = process_environment.folder, process_environment.environment or os.environ
        self._scrubbed = partial(reads.masked, environment=dict(environment))
        descriptors = (far_end.fileno(), held, self._step.fileno(), self._shared.fileno())
        with far_end, os.fdopen(held):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(str, descriptors), " ".join(expected), str(PACKAGE.parent)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                cwd=folder if folder and os.access(folder, os.X_OK) else None,
                env={**environment, "PYTHONHASHSEED": "0"},
                start_new_session=True,
            )
        self._ended = False
        self.usage = Usage()
        """What the last stage to run has used."""

    @property
    def alive(self) -> bool:
        return not self._ended and self._process.poll() is None

    def run(
        self, stage: Stage, request: Request, blobs: Blobs, limits: Limits, stop: threading.Event
    ) -> Parts | Failure | Unshipped:
        """An error from `blobs` ends the child and is raised here, where the stage cannot mistake it for its own."""
        self._output.truncate(0)
        self._step.truncate(0)
        self.usage = Usage()
        try:
            self._channel.send((stage.module, request))
            with closing(ReadAhead(blobs.get)) as ahead:
                answer = self._converse(blobs, ahead, limits, stop)
            self._shared.truncate(0)
        except _StoppedError as error:
            return self._died(stage, str(error), error.limit)
        except TimeoutError:
            return self._died(stage, "its process stopped answering")
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            return self._died(stage, None)
        except BaseException:
            self.close()
            raise
        if isinstance(answer, Raised):
            message, step = self._scrubbed(answer.message)[:_MESSAGE_CHARACTERS], answer.step or self._last_step()
            return Failure(
                stage.name,
                message,
                step,
                op=answer.op,
                missing=answer.missing,
                unexpected=answer.unexpected,
                output=self._printed(),
            )
        return answer.parts if isinstance(answer, Returned) else answer

    def close(self) -> None:
        self.abandon()
        self._process.kill()
        self._process.wait()

    def abandon(self) -> None:
        """Lets go of the child, which dies with its process group unless another process still holds it."""
        if self._ended:
            return
        self._ended = True
        os.close(self._lifeline)
        with suppress(OSError):
            self._channel.close()
        for held in (self._socket, self._output, self._step, self._shared):
            held.close()

    def _converse(self, blobs: Blobs, ahead: ReadAhead, limits: Limits, stop: threading.Event) -> Answer:
        checked = time.monotonic()
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        arena = Arena(self._shared.fileno())
        while True:
            if poller.poll(_POLL_SECONDS * 1000):
                asked = time.monotonic()
                match message := self._channel.receive():
                    case Began(pid):
                        self.usage = Usage(pid, asked)
                        self._channel.send(None)
                    case Get(digest):
                        self._channel.send(arena.pack(ahead.get(digest)))
                    case Put(data):
                        self._channel.send(blobs.put(arena.borrow(data)))
                    case Expect(digests):
                        ahead.expect(digests)
                        self._channel.send(None)
                    case child.Unkeyed():
                        self.usage.is_unkeyed = True
                        self._channel.send(None)
                    case Outdated(cause):
                        raise OutdatedError(cause)
                    case Returned() | Raised() | Unshipped():
                        return message
                self.usage.store_seconds += time.monotonic() - asked
            elif self._process.poll() is not None:  # A process that it forked still holds the socket.
                raise EOFError
            if (now := time.monotonic()) - checked >= _POLL_SECONDS:
                checked = now
                self._enforce(limits, stop)

    def _enforce(self, limits: Limits, stop: threading.Event) -> None:
        usage = self.usage
        if stop.is_set():
            raise _StoppedError("the run was interrupted")
        if self._output_size() > _MOST_OUTPUT:
            self._output.truncate(0)
        if usage.pid is None:
            if usage.own_seconds > _LOADING_SECONDS:
                raise _StoppedError(f"its libraries did not load in {_LOADING_SECONDS} s")
            return
        usage.memory = max(usage.memory, resident(usage.pid))
        if usage.memory > limits.memory_here:
            raise _StoppedError(f"it went over its memory limit of {limits.memory_here >> 20} MiB", "memory")
        if usage.own_seconds > limits.seconds:
            self._ask_where(usage.pid)
            raise _StoppedError(f"it ran past its time limit of {limits.seconds:g} s", "time")

    def _ask_where(self, pid: int) -> None:
        before, deadline = self._output_size(), time.monotonic() + 1
        with suppress(OSError):
            os.kill(pid, child.WHERE)
            while self._output_size() == before and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _died(self, stage: Stage, cause: str | None, limit: str | None = None) -> Failure:
        output, step = self._printed(), self._last_step()
        self.close()
        status = self._process.returncode
        name = next((known.name for known in signal.Signals if known == -status), None)
        ending = f"its process was killed by {name}" if name else f"its process exited with status {status}"
        if name == "SIGKILL":
            ending += f", as when the machine runs out of memory; it was last seen with {self.usage.memory >> 20} MiB"
        return Failure(stage.name, cause or ending, step, signal=name, limit=limit, output=output)

    def _last_step(self) -> str | None:
        return os.pread(self._step.fileno(), child.STEP_BYTES, 0).decode(errors="replace").strip() or None

    def _output_size(self) -> int:
        return os.fstat(self._output.fileno()).st_size

    def _printed(self) -> str:
        # Twice as much is read, so that the cut cannot leave half of a secret.
        end = os.pread(self._output.fileno(), 2 * _OUTPUT_BYTES, max(0, self._output_size() - 2 * _OUTPUT_BYTES))
        return self._scrubbed(end.decode(errors="replace"))[-_OUTPUT_BYTES:]
