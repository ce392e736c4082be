"""Has the calling process traced, with every thread and process that it starts from then on. This cannot be undone."""

import ctypes
import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dawn_dist.frontends.deps.tracing import tracer
from dawn_dist.frontends.deps.tracing.abi import ABIS
from dawn_dist.frontends.deps.tracing.events import Settings, TracerCommand, TraceReport

_BOOT = f"import sys; sys.path.append(sys.argv[1]); from {tracer.__name__} import main; main(int(sys.argv[2]))"
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
_SET_MODE_FILTER = 1
_SPEC_ALLOW = 4
"""Without this flag, kernels before 5.16 slow a filtered process down with Spectre mitigations."""


class UntraceableError(Exception):
    """This machine does not let a process be traced. The text says what refused."""


class Session:
    def __init__(self, libraries: Iterable[str], placeholders: Iterable[str]) -> None:
        if (abi := ABIS.get(os.uname().machine)) is None:
            raise UntraceableError(f"the system calls of {os.uname().machine} are not known")
        libc = ctypes.CDLL(None, use_errno=True)
        getenv = ctypes.cast(libc.getenv, ctypes.c_void_p).value or 0
        environ = ctypes.addressof(ctypes.c_void_p.in_dll(libc, "environ"))
        settings = Settings(os.getpid(), getenv, environ, tuple(libraries), tuple(placeholders))
        self._report = os.memfd_create("trace")
        command = [sys.executable, "-I", "-S", "-c", _BOOT, str(Path(__file__).parents[4]), str(self._report)]
        pipe = subprocess.PIPE
        self._tracer = subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[self._report])
        assert self._tracer.stdin
        assert self._tracer.stdout
        # Yama lets only ancestors trace, unless the process names another. Without Yama this fails, and need not work.
        _call(libc.prctl, _PR_SET_PTRACER, self._tracer.pid, 0, 0, 0)
        with suppress(BrokenPipeError), self._tracer.stdin as stream:
            pickle.dump(settings, stream)
        with self._tracer.stdout as stream:
            answer = stream.read().decode().strip()
        if answer != "attached":
            raise UntraceableError(answer or f"the tracer ended with status {self._tracer.wait()}")
        code = ctypes.create_string_buffer(abi.filter())
        program = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(code)))
        _call(libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if _call(libc.syscall, abi.seccomp, _SET_MODE_FILTER, _SPEC_ALLOW, ctypes.addressof(program)):
            raise UntraceableError(f"seccomp: {os.strerror(ctypes.get_errno())}")

    def report(self) -> TraceReport:
        """All that has happened so far."""
        os.access(TracerCommand.REPORT, os.F_OK)
        if not (size := os.fstat(self._report).st_size):
            raise UntraceableError("the tracer saw no system call")
        report: TraceReport = pickle.loads(os.pread(self._report, size, 0))
        return report


@contextmanager
def untraced() -> Iterator[None]:
    """The files that this thread looks at meanwhile are none of the import's doing."""
    os.access(TracerCommand.PAUSE, os.F_OK)
    try:
        yield
    finally:
        os.access(TracerCommand.RESUME, os.F_OK)


def note(text: str) -> None:
    """Puts `text` into the report, from any traced process."""
    os.access(f"{TracerCommand.NOTE}:{text}", os.F_OK)


def _call(function: "ctypes._NamedFuncPointer", *arguments: int) -> int:
    return int(function(*map(ctypes.c_ulong, arguments)))
