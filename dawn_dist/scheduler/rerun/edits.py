"""Turns what `dawn show` printed, as the user edited it, into records that stand in for a stage's own."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from dawn_dist.artifacts.records import EDIT, Failure, Record
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config import user_files
from dawn_dist.plan.model import Digest
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.scheduler.process import process_pool
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.scheduler.process.worker import Ledger
from dawn_dist.stages.contract import Parts, Request
from dawn_dist.stages.pipeline import EDITING, PIPELINE, Scope, Stage

_HEADING = re.compile(r"^(?://|;|#) kernel ([0-9a-f]+)[ \t]*\n", re.MULTILINE)
_CHECK_LIMITS = Limits(seconds=300)


@dataclass(frozen=True)
class _Section:
    text: str
    lines_before: int = 0


def make(
    store: Store, stage: Stage, file: Path, originals: Mapping[str, Record], kernel: str | None
) -> dict[str, Digest]:
    """Both `originals` and the result are by kernel, or for a stage with one text by the stage's name.

    A text that is as it was is left out. All that is wrong with the file is a `UsageError`.
    """
    if stage in PIPELINE[-2:]:
        raise UsageError(f"{stage.name} leaves no IR to edit; the last stage that does is codegen")
    text, shown = _read(file), user_files.shown(file)
    has_kernels = stage.scope is not Scope.MODEL
    sections = _split(text, kernel, list(originals), shown) if has_kernels else {stage.name: _Section(text)}
    edited: dict[str, Record] = {}
    for name, section in sections.items():
        # All the kernels of `partition` are parts of one record.
        owner, part = ("partition", f"kernel/{name}") if stage.name == "partition" else (name, stage.writes[0])
        original = edited.get(owner, originals[name])
        if store.blobs.get(original.parts[part]).decode().strip() != section.text.strip():
            try:
                edited[owner] = _replace(store, stage, original, part, section.text)
            except _RejectedError as error:
                line = f":{error.line + section.lines_before}" if error.line else ""
                raise UsageError(f"{shown}{line}: {f'kernel {name}: ' * has_kernels}{error}") from None
    return {name: store.pin(record) for name, record in edited.items()}


class _RejectedError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.line = failure.op


def _read(file: Path) -> str:
    text = user_files.decode(user_files.read_file(file), f"save {user_files.shown(file)} as UTF-8")
    if not text.strip():
        raise UsageError(f"{user_files.shown(file)} is empty")
    return text


def _split(text: str, kernel: str | None, known: list[str], shown: str) -> dict[str, _Section]:
    if kernel and kernel not in known:
        raise UsageError(f"kernel {kernel} did not get through that stage, so there is no output to take the place of")
    headings = list(_HEADING.finditer(text))
    if not headings:
        if kernel is None and len(known) > 1:
            raise UsageError(f"{shown} has no line `kernel ID` to say whose text it is; name the kernel with --kernel")
        return {kernel or known[0]: _Section(text)}
    sections = {}
    for heading, end in zip(headings, [*(later.start() for later in headings[1:]), len(text)], strict=True):
        lines, name = text.count("\n", 0, heading.end()), heading[1]
        if name not in known or name in sections:
            cause = f"kernel {name} comes twice" if name in sections else unknown("kernel", name, known)
            raise UsageError(f"{shown}:{lines}: {cause}")
        sections[name] = _Section(text[heading.end() : end], lines)
    if kernel and kernel not in sections:
        raise UsageError(f"{shown} has no text for kernel {kernel}")
    return {kernel: sections[kernel]} if kernel else sections


def _replace(store: Store, stage: Stage, original: Record, part: str, text: str) -> Record:
    ledger, source, key = Ledger(store.blobs), code.current(), original.key
    written = ledger.put(text.encode())
    request = Request(
        {**key.inputs, EDIT: written, "original": original.parts[part]}, key.target, {"stage": stage.name}
    )
    with process_pool.for_request(process_pool.COMPILING, source, request) as child:
        made = child.run(EDITING, request, ledger, _CHECK_LIMITS, threading.Event())
    if isinstance(made, Failure):
        raise _RejectedError(made)
    assert isinstance(made, dict)
    # A kernel's other parts would describe the text that is gone. A model's still hold.
    parts: Parts = made if stage.scope is Scope.KERNEL else original.parts | {part: written}
    own = keys.key(EDITING, request, source)
    record = ledger.record(replace(key, inputs=key.inputs | {EDIT: written}, code=own.code, tools=own.tools), parts)
    return record if stage.scope is Scope.KERNEL else replace(record, blobs=original.blobs | record.blobs)
