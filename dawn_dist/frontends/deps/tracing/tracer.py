"""The process that traces an import. It lives as long as any process that it traces.

A thread could not do this job: native code that holds the GIL would wait for it for ever. Nor is it a seccomp
listener, because a signal then makes a waiting `stat` fail with EINTR, which callers take for a missing file.
"""

import os
import pickle
import signal
import sys

from dawn_dist.frontends.deps.tracing import tracee as ptrace
from dawn_dist.frontends.deps.tracing.abi import ABIS
from dawn_dist.frontends.deps.tracing.events import Access, Settings, TracerCommand
from dawn_dist.frontends.deps.tracing.log import Log
from dawn_dist.frontends.deps.tracing.tracee import Tracee

_WALL = 0x40000000
_EXEC, _SECCOMP, _STOP = 4, 7, 128
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
"""TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL."""
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def main(report_fd: int) -> None:
    """Takes its settings from standard input, and closes standard output once it has attached or said why it cannot."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tracer = _Tracer(pickle.load(sys.stdin.buffer), report_fd)
    try:
        tracer.attach()
    except OSError as error:
        sys.exit(print(f"ptrace: {error.strerror}"))
    os.write(1, b"attached")
    os.dup2(2, 1)
    tracer.run()


class _Tracer:
    def __init__(self, settings: Settings, report_fd: int) -> None:
        self._settings, self._report_fd = settings, report_fd
        self._abi = ABIS[os.uname().machine]
        self._log = Log(settings)
        self._tracees: dict[int, Tracee] = {}

    def attach(self) -> None:
        """Tries all that it will need before it changes anything, since until then it can still let go."""
        first = self._tracees[self._settings.pid] = Tracee(self._settings.pid)
        first.ptrace(ptrace.SEIZE)
        first.ptrace(ptrace.INTERRUPT)
        while (status := os.waitpid(first.tid, _WALL)[1]) >> 16 != _STOP:
            first.ptrace(ptrace.CONT, 0, os.WSTOPSIG(status))
        first.system_call()
        first.set_registers(first.registers())
        first.patch(self._settings.getenv, b"")
        first.ptrace(ptrace.SETOPTIONS, 0, _OPTIONS)
        first.patch(self._settings.getenv, self._abi.breakpoint)
        first.ptrace(ptrace.CONT)

    def run(self) -> None:
        while True:
            try:
                tid, status = os.waitpid(-1, _WALL)
            except ChildProcessError:
                return
            tracee = self._tracees.get(tid) or self._tracees.setdefault(tid, Tracee(tid))
            if not os.WIFSTOPPED(status):
                self._tracees.pop(tid).close()
                continue
            event, number = status >> 16, os.WSTOPSIG(status)
            passed_on = 0 if event else number
            try:
                if event == _SECCOMP:
                    self._system_call(tracee)
                elif event == _EXEC:
                    self._executed(tracee)
                elif passed_on == signal.SIGTRAP and self._getenv(tracee):
                    passed_on = 0
            except (FileNotFoundError, ProcessLookupError):
                pass  # It was killed meanwhile, or gave a descriptor that is not open.
            except OSError as error:
                self._log.note(Access.UNKNOWN, f"one of its processes cannot be inspected ({error.strerror})")
            try:  # noqa: SIM105 - this runs for every call
                tracee.ptrace(ptrace.LISTEN if event == _STOP and number in _STOPPING else ptrace.CONT, 0, passed_on)
            except ProcessLookupError:
                pass

    def _system_call(self, tracee: Tracee) -> None:
        convention, number, *arguments = tracee.system_call()
        name = self._abi.calls.get(number) if convention == self._abi.audit_arch else None
        if name is None:
            self._log.note(Access.UNKNOWN, "it runs a program for another kind of processor")
        elif name in ("access", "faccessat") and self._obey(tracee, arguments[name != "access"]):
            return
        elif not tracee.pauses:
            self._log.call(tracee, name, arguments)

    def _obey(self, tracee: Tracee, path: int) -> bool:
        """False if the path at this address is no command."""
        command, _, text = os.fsdecode(tracee.string(path)).partition(":")
        if command == TracerCommand.REPORT:
            with open(self._report_fd, "wb", closefd=False) as file:
                file.seek(0)
                pickle.dump(self._log.report(), file)
        elif command == TracerCommand.NOTE:
            self._log.note(Access.NOTE, text)
        elif command in (TracerCommand.PAUSE, TracerCommand.RESUME):
            tracee.pauses += 1 if command == TracerCommand.PAUSE else -1
        else:
            return False
        return True

    def _executed(self, tracee: Tracee) -> None:
        tracee.close()
        fresh = self._tracees[tracee.tid] = Tracee(tracee.tid)
        self._log.note(Access.ENVIRONMENT, "")
        # The kernel opens a script's interpreter with no call that could be seen.
        self._log.file(fresh, Access.READ, fresh.link("exe"))

    def _getenv(self, tracee: Tracee) -> bool:
        """Reading a variable takes no system call, so `getenv` starts with a breakpoint. False for any other trap.

        The function is carried out here, because another thread could slip through while this one stepped over it.
        """
        abi, registers = self._abi, tracee.registers()
        if registers[abi.pc] - abi.breakpoint_skip != self._settings.getenv:
            return False
        name = tracee.string(registers[abi.argument])
        self._log.note(Access.GETENV, os.fsdecode(name))
        entries, size = tracee.pointers(tracee.word(self._settings.environ)), len(name) + 1
        values = (entry + size for entry in entries if tracee.read(entry, size) == name + b"=")
        registers[abi.result] = next(values, 0) if name else 0
        if abi.link is None:
            registers[abi.pc] = tracee.word(registers[abi.sp])
            registers[abi.sp] += 8
        else:
            registers[abi.pc] = registers[abi.link]
        tracee.set_registers(registers)
        return True
