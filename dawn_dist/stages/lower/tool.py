"""The engine that is a program like `mlir-opt`."""

import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dawn_dist.errors import StageError
from dawn_dist.ir.passes import pipelines
from dawn_dist.stages.contract import Blobs
from dawn_dist.stages.lower import actions, generic
from dawn_dist.stages.lower.engine import Applied, nested
from dawn_dist.stages.printed import Printed

_ALWAYS = ("--mlir-disable-threading", "--allow-unregistered-dialect", "--mlir-print-debuginfo")
_GENERIC, _LOG = "--mlir-print-op-generic", "--log-actions-to"
_NOISE = re.compile(r"ExecutionContext registered on the context\n?")
_ERROR = re.compile(r"^(?:op:(?P<op>\d+):\d+: |<stdin>:(?P<line>\d+):\d+: |.*?)(?:error: )+(?P<words>.*)", re.MULTILINE)
_DUMP = re.compile(r"^// -----// IR Dump After .*\n", re.MULTILINE)


@dataclass(frozen=True)
class _Ended:
    status: int
    output: str | None
    printed: str
    log: str


class Tool:
    def __init__(self, path: str, blobs: Blobs, *, names_patterns: bool) -> None:
        self._path, self._blobs, self._names_patterns = path, blobs, names_patterns

    def print(self, source: bytes, *, is_generic: bool) -> str:
        return self._checked(self._run(source, *[_GENERIC] * is_generic))

    def apply(self, one: str, text: str) -> Applied:
        given, logs, remark = generic.marked(text), self._names_patterns, ""
        while (ended := self._run(given.encode(), _pipeline(one), _GENERIC, logs=logs)).status:
            if logs and "Unknown command line argument" in ended.printed and _LOG in ended.printed:
                logs, remark = False, "The tool has no action log, so no pattern is named."
            elif inner := nested(one, ended.printed):
                one = inner
            else:
                break
        output, printed = self._checked(ended), Printed()
        print(ended.printed, end="")
        ir, tries = self.print(output.encode(), is_generic=False), actions.read(ended.log)
        rewrites = {}
        if converted := actions.converted(tries, given, output):
            around = (self._put(self.print(given.encode(), is_generic=False)), self._put(ir))
            rewrites = {each.number: each.rewrite(*around, each.column) for each in converted}
        search = actions.Search(tries, partial(self._state, one, given))
        rewrites |= {each.number: each.rewrite(self._put(old), self._put(new)) for each, old, new in search.matches()}
        in_order = tuple(rewrites[number] for number in sorted(rewrites))
        return Applied(output, ir, printed.take(), in_order, remark or search.remark)

    def _state(self, one: str, text: str, count: int) -> str | None:
        """The IR after a pass that may try only its first `count` patterns. Cut short, it may fail or not verify."""
        counter = f"--mlir-debug-counter=apply-pattern-skip=0,apply-pattern-count={count}"
        dumps = ("--verify-each=false", "--mlir-print-ir-after-failure", "--mlir-print-ir-module-scope")
        ended = self._run(text.encode(), _pipeline(one), counter, *dumps)
        if not ended.status:
            return ended.output
        _, *dumped = _DUMP.split(ended.printed)
        return generic.inlined(dumped[-1].partition("\nDebugCounter")[0]) if dumped else None

    def _put(self, text: str) -> str:
        return self._blobs.put(text.encode())

    def _run(self, source: bytes, *options: str, logs: bool = False) -> _Ended:
        with tempfile.TemporaryDirectory(prefix="dawn-lower-") as folder:
            output, log = Path(folder, "output"), Path(folder, "log")
            command = [self._path, *_ALWAYS, *options, *[f"{_LOG}={log}"] * logs, "-o", str(output)]
            try:
                done = subprocess.run(command, input=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            except OSError as error:
                raise StageError(f"cannot run {self._path}: {error.strerror}") from None
            made, logged = (path.read_text("utf-8", "replace") if path.exists() else None for path in (output, log))
        printed = _NOISE.sub("", done.stdout.decode(errors="replace"))
        return _Ended(done.returncode, made and generic.inlined(made), printed, logged or "")

    def _checked(self, ended: _Ended) -> str:
        if not ended.status and ended.output:
            return ended.output
        print(ended.printed, end="")
        name = Path(self._path).name
        if ended.status < 0:
            raise StageError(f"{name} was killed: {signal.strsignal(-ended.status)}")
        if not ended.status:
            raise StageError(f"{name} wrote no IR to the file after -o, as `mlir-opt` does")
        if error := _ERROR.search(ended.printed):
            line, words = f"line {error['line']}: " if error["line"] else "", error["words"].rpartition("error: ")[2]
            raise StageError(line + words, op=int(error["op"] or 0) or None)
        first = ended.printed.strip().partition("\n")[0]
        raise StageError(f"{name} ended with status {ended.status}{first and ': '}{first}")


def _pipeline(one: str) -> str:
    return f"--pass-pipeline={pipelines.MODULE}({one})"
