"""LLVM's optimiser pass by pass, and with the user's changes.

LLVM's options hold for the rest of a process and cannot be unset, so all that needs one happens in a fork.
"""

import os
import re
import signal
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import llvmlite.binding as llvm

from dawn_dist import activity
from dawn_dist.errors import StageError, unknown
from dawn_dist.ir.passes import steps
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.overrides import OPTIMISE
from dawn_dist.targets.common import machine

# fmt: off
_ADDED = {
    "adce": "aggressive_dce", "aggressive-instcombine": "aggressive_instcombine", "dce": "dead_code_elimination",
    "break-crit-edges": "break_critical_edges", "dse": "dead_store_elimination", "instcombine": "instruction_combine",
    "instnamer": "instruction_namer", "jump-threading": "jump_threading", "lcssa": "lcssa",
    "loop-deletion": "loop_deletion", "loop-reduce": "loop_strength_reduce", "loop-rotate": "loop_rotate",
    "loop-simplify": "loop_simplify", "loop-unroll": "loop_unroll", "loop-unroll-and-jam": "loop_unroll_and_jam",
    "lower-switch": "lower_switch", "memcpyopt": "mem_copy_opt", "newgvn": "new_gvn", "reassociate": "reassociate",
    "reg2mem": "register_to_memory", "sccp": "sccp", "simplifycfg": "simplify_cfg", "sink": "sinking", "sroa": "sroa",
}
"""The passes that can be added, by LLVM's names and llvmlite's. llvmlite cannot parse a pipeline."""
# fmt: on
_EVENT = re.compile(
    r"^(?:(?:OptDisable|BISECT): (NOT )?running pass (?:\(\d+\) )?(\S+) on .*|\*\*\* IR Dump After (\S+).* \*\*\*)\n",
    re.MULTILINE,
)
_NO_PASS = "no-such-pass"
"""Only with some pass to leave out does LLVM name those that it runs."""


@dataclass
class Changes:
    """To the default pipeline, which llvmlite builds in one piece."""

    first: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    last: list[str] = field(default_factory=list)
    limit: int | None = None
    """Only so many of its optional passes run. LLVM cannot do this and remove passes too."""
    ran: list[str] | None = None
    """None until it has run. With `removed` or `limit`, its optional passes in order."""


_changes: list[Changes] = []


@contextmanager
def changed(changes: Changes) -> Iterator[None]:
    for name in (*changes.first, *changes.last):
        if name not in _ADDED:
            cause = unknown("pass", name, _ADDED, list_all=True)
            raise StageError(f"of LLVM's passes that can be added: {cause}", step=OPTIMISE)
    _changes.append(changes)
    try:
        yield
    finally:
        _changes.pop()


def optimised(text: str, target: Target) -> str:
    """Each of the three phases has a context of its own, since one that has run a pass ignores later options."""
    changes = _changes[-1] if _changes else Changes()
    with machine.parsed(_with(changes.first, text, target), target) as module:
        if changes.removed or changes.limit is not None or steps.is_watched():
            text, log = _in_fork(module, target, changes)
            _read(log, changes)
        else:
            machine.optimise(module, target)
            text, changes.ran = str(module), []
    return _with(changes.last, text, target)


def _with(names: list[str], text: str, target: Target) -> str:
    if not names:
        return text
    with machine.parsed(text, target) as module:
        for name in names:
            with steps.taken(f"{OPTIMISE}/{name}", lambda: str(module)):
                manager = llvm.create_new_module_pass_manager()
                getattr(manager, f"add_{_ADDED[name]}_pass")()
                manager.run(module, machine.pass_builder(target))
        return str(module)


def _in_fork(module: llvm.ModuleRef, target: Target, changes: Changes) -> tuple[str, str]:
    """The optimised IR, and what LLVM said of its passes."""
    options = [f"--opt-disable={','.join(changes.removed) or _NO_PASS}", "--opt-disable-enable-verbosity"]
    options = options if changes.limit is None else [f"--opt-bisect-limit={changes.limit}"]
    options += ["--print-changed=quiet", "--print-module-scope"] * steps.is_watched()
    activity.begin(OPTIMISE)
    with tempfile.TemporaryDirectory(prefix="dawn-llvm-") as folder:
        output, log = Path(folder, "output"), Path(folder, "log")
        if (pid := os.fork()) == 0:
            try:
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
                for option in options:
                    llvm.set_option("dawn", option)
                machine.optimise(module, target)
                output.write_text(str(module), "utf-8")
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        status, said = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), log.read_text("utf-8", "replace")
        if status:
            last = [name for _, name, _ in _EVENT.findall(said) if name][-1:]
            how = signal.strsignal(-status) if status < 0 else said.strip().rpartition("\n")[2]
            raise StageError(f"LLVM's optimiser died: {how}", step="/".join([OPTIMISE, *last]))
        return output.read_text("utf-8"), said


def _read(log: str, changes: Changes) -> None:
    """Tells the watchers of each pass that ran. A dump of the IR follows one that changed it."""
    events, skipped, pending = list(_EVENT.finditer(log)), set(), None
    changes.ran = []
    for event, end in zip(events, [*(later.start() for later in events[1:]), len(log)], strict=False):
        is_skipped, name, dumped = event.groups()
        if dumped:
            # A pass that LLVM requires is named only by its class.
            steps.report(f"{OPTIMISE}/{pending or dumped}", log[event.end() : end])
        elif pending:
            steps.report(f"{OPTIMISE}/{pending}", None)
        pending = None if is_skipped else name
        if name:
            skipped.add(name) if is_skipped else changes.ran.append(name)
    for name in changes.removed:
        if name not in skipped:
            cause = unknown("pass", name, set(changes.ran), list_all=True)
            raise StageError(f"of LLVM's passes that can be removed: {cause}", step=OPTIMISE)
