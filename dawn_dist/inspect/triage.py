"""A run's failures by cause, and how they differ from those that are known."""

import re
from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

import tomli_w
from msgspec import Struct

from dawn_dist.artifacts.backends import Folder
from dawn_dist.artifacts.records import Failure, Status
from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import user_files
from dawn_dist.frontends.config.toml_file import TomlFile
from dawn_dist.inspect.runs import Report, Result
from dawn_dist.plan import limits

_LONGEST_CAUSE = 160
_PARTICULARS = (
    (r"(?<![\w.])/[^\s:'\",;)]+(:\d+)?", "FILE"),
    (r" \(op \d+[^()]*\)", ""),
    (r"\b(?=[a-f]*\d)[0-9a-f]{12,}\b|\b0x[0-9a-f]+", "ID"),
    (r"(?<![A-Za-z_\d])\d+(\.\d+)?(e[-+]?\d+)?", "N"),
    (r"\[[-N, ]*\]", "[N]"),
    (r"\s+", " "),
)
"""What differs between two models that fail for one reason."""

Known = Mapping[str, Mapping[str, str]]
"""A cause, or its start, by target and then by model."""


class Kind(StrEnum):
    """The gravest first."""

    WRONG = "wrong result"
    CRASH = "crash"
    LIMIT = "over a limit"
    FAULT = "fault in Dawn"
    UNSUPPORTED = "unsupported"
    REFUSED = "refused"
    BLOCKED = "blocked"


class Group(Struct, frozen=True):
    kind: Kind
    cause: str
    jobs: tuple[tuple[str, str], ...]
    """The model and the target of each job."""
    example: str
    """The first one's error in full."""


class MissingOp(Struct, frozen=True):
    name: str
    blocks: tuple[str, ...]
    alone: int
    """How many of those models miss no other op."""


class Surprise(Struct, frozen=True):
    model: str
    target: str
    expected: str | None
    found: str | None
    """None, like `expected`, for success."""


class Triage(Struct, frozen=True):
    run: str
    jobs: int
    failed: int
    groups: tuple[Group, ...]
    missing_ops: tuple[MissingOp, ...]
    surprises: tuple[Surprise, ...] | None
    """None if no failures were given as known."""

    @property
    def is_clean(self) -> bool:
        return not (self.failed if self.surprises is None else self.surprises)


def triage(report: Report, known: Known | None = None) -> Triage:
    grouped: defaultdict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        if found := cause(result):
            grouped[found].append(result)
    groups = [
        Group(kind(first), text, tuple((r.model, r.target) for r in (first, *rest)), first.error or first.reason or "")
        for text, (first, *rest) in grouped.items()
    ]
    groups.sort(key=lambda group: (list(Kind).index(group.kind), -len(group.jobs), group.cause))
    surprises = None if known is None else tuple(filter(None, (_surprise(r, known) for r in report.results)))
    failed = sum(len(group.jobs) for group in groups)
    return Triage(report.run, len(report.results), failed, tuple(groups), _missing_ops(report), surprises)


def kind(result: Result) -> Kind:
    """Classifies a job that failed or is blocked."""
    if (failure := result.failure) is None:
        return Kind.BLOCKED
    signs = {
        Kind.LIMIT: failure.limit,
        Kind.CRASH: failure.signal,
        Kind.FAULT: failure.unexpected,
        Kind.UNSUPPORTED: failure.missing,
        Kind.WRONG: failure.wrong,
    }
    return next((found for found, sign in signs.items() if sign), Kind.REFUSED)


def cause(result: Result) -> str | None:
    """None unless the job failed or is blocked."""
    if result.failure:
        return f"{kind(result)} in {result.failure.stage}{_detail(result.failure)}"
    return str(Kind.BLOCKED) if result.status is Status.BLOCKED else None


def read_known(path: Path) -> Known:
    return _known_file(path).tables


def update_known(path: Path, report: Report) -> None:
    """Makes the file expect what this run found. Only the lines that are wrong change, and all at once."""
    import tomlkit

    file = _known_file(path) if path.exists() else None
    tables: Any = tomlkit.parse(file.text if file else "")
    changes = filter(None, (_surprise(result, file.tables if file else {}) for result in report.results))
    for change in sorted(changes, key=lambda change: (change.target, change.model)):
        if change.found is None:
            del tables[change.target][change.model]
            continue
        # tomlkit would spell an escape character as TOML 1.1 does, which tomllib cannot read.
        ((key, value),) = tomlkit.parse(tomli_w.dumps({change.model: change.found})).body
        tables.setdefault(change.target, tomlkit.table())[key] = value
    real = path.resolve()
    try:
        mode = real.stat().st_mode if file else None
        Folder().write(str(real), tables.as_string().encode())
        if mode:
            real.chmod(mode)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _known_file(path: Path) -> TomlFile:
    file = TomlFile(path, user_files.shown(path), limits.IR_BYTES)
    if not all(isinstance(t, dict) and all(isinstance(v, str) for v in t.values()) for t in file.tables.values()):
        raise UsageError(f'{file.name} must have a table for each target, with lines like model = "cause"')
    return file


def _detail(failure: Failure) -> str:
    if failure.missing:
        return f": {', '.join(sorted(failure.missing))}"
    if failure.wrong:
        return ""
    if failure.limit or failure.signal:
        return f": {failure.limit or failure.signal}" + (f", at {failure.step}" if failure.step else "")
    text = failure.message
    for pattern, placeholder in _PARTICULARS:
        text = re.sub(pattern, placeholder, text)
    return f": {text[:_LONGEST_CAUSE].strip()}"


def _surprise(result: Result, known: Known) -> Surprise | None:
    expected, found = known.get(result.target, {}).get(result.model), cause(result)
    # One more missing op is a change, even where it comes last in the list.
    is_list = result.failure and result.failure.missing and expected and ": " in expected
    is_expected = found.startswith(expected) if found and expected is not None and not is_list else found == expected
    return None if is_expected or not result.status.is_final else Surprise(result.model, result.target, expected, found)


def _missing_ops(report: Report) -> tuple[MissingOp, ...]:
    lacks: defaultdict[str, set[str]] = defaultdict(set)
    for result in report.results:
        lacks[result.model].update(result.failure.missing if result.failure else ())
    blocked: defaultdict[str, list[str]] = defaultdict(list)
    for model, names in lacks.items():
        for name in names:
            blocked[name].append(model)
    ops = (MissingOp(name, tuple(models), sum(len(lacks[m]) == 1 for m in models)) for name, models in blocked.items())
    return tuple(sorted(ops, key=lambda op: (-len(op.blocks), -op.alone, op.name)))
