"""Replays a stage from the store, step by step. It compiles what is stored, but runs none of it and writes nothing.

The passes of `dawn lower` are stored, so for those nothing runs at all.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace as changed
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from dawn_dist.artifacts.records import Failure
from dawn_dist.errors import UsageError, unknown
from dawn_dist.inspect import lines, ops, textdiff
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.lines import Language, Line
from dawn_dist.inspect.memory import MemoryBlobs
from dawn_dist.inspect.textdiff import Hunk, Row
from dawn_dist.plan import codec
from dawn_dist.plan.frames import MARK, PRINTED, Frame
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Digest, Op
from dawn_dist.plan.overrides import is_passes
from dawn_dist.plan.triton_calls import CONFIGURATION
from dawn_dist.scheduler.cache import code
from dawn_dist.scheduler.process import limits, process_pool
from dawn_dist.stages.contract import Blobs
from dawn_dist.stages.pipeline import LOWER, STAGES, Scope, Stage

_REPLAYED = ("linalg", "partition", "schedule", "llvm", "codegen")
_LANGUAGES = {"translate": Language.LLVM, "optimise": Language.LLVM, "generate": Language.ASSEMBLY}
"""The language of each step whose output is not MLIR."""


class Application(Struct, frozen=True, omit_defaults=True):
    """One match of a rewrite pattern."""

    place: int
    op: str
    pattern: str
    number: int | None = None
    """Among those of the stage that can be shown alone."""


class Step(Struct, frozen=True):
    name: str
    seconds: float | None
    removed: int
    added: int
    rewrites: tuple[Application, ...]
    hunks: tuple[Hunk, ...]
    printed: str = ""
    remark: str = ""


class Replay(Struct, frozen=True):
    stage: str
    kernel: str | None
    steps: tuple[Step, ...]
    """The steps that changed the IR, or printed something."""
    idle_steps: int
    failure: Failure | None
    given: str | None
    """The IR that the failing step was given."""
    matches: bool | None
    """Whether it ended with the stored output. None if there is none, or it failed."""


def replay(
    stored: StoredJob,
    name: str,
    kernel: str | None,
    chosen: Sequence[Op],
    *,
    trust: bool = False,
    rewrite: int | None = None,
) -> Iterator[Replay]:
    """One for each kernel, if the stage runs for each. With `chosen`, only what happened to those ops.

    With `rewrite`, only the application of that number.
    """
    if stored.is_lowered:
        if stored.stage(name) is not LOWER:
            raise UsageError(f"{name} has no passes; choose lower")
        yield _stored(stored, {op.id for op in chosen} or None, rewrite)
        return
    if name not in _REPLAYED:
        cause = f"{name} has no passes; choose from {', '.join(_REPLAYED)}"
        raise UsageError(cause if name in STAGES else unknown("stage", name, _REPLAYED))
    stage, ids = STAGES[name], {op.id for op in chosen}
    if stage.scope is not Scope.KERNEL:
        if kernel:
            raise UsageError(f"{name} runs for the whole model; leave out --kernel")
        yield _replay(stored, stage, None, ids or None, trust, rewrite)
        return
    positions = ops.positions(stored.plan, ids)
    failure = stored.job.failure
    one = kernel or (failure.kernel if failure and failure.stage == name and not ids else None)
    kernels = [each for each in positions if one in (None, each) and (positions[each] or not ids)]
    if not kernels:
        raise UsageError(
            f"no kernel{f' {kernel}' * bool(kernel)} holds those ops; `dawn trace` says what became of them"
        )
    if rewrite and len(kernels) > 1:
        raise UsageError("each kernel numbers its own rewrites; choose one with --kernel")
    for each in kernels:
        yield _replay(stored, stage, each, positions[each] or None, trust, rewrite)


def only(replays: Sequence[Replay], step: str) -> list[Replay]:
    """One of LLVM's passes answers to its own name, and to `optimise`."""

    def names_of(each: Step) -> set[str]:
        return {each.name, *each.name.split("/")}

    if step not in (names := {name for found in replays for each in found.steps for name in names_of(each)}):
        raise UsageError(f"of the steps that changed anything: {unknown('step', step, names)}")
    return [replace(r, steps=tuple(s for s in r.steps if step in names_of(s)), idle_steps=0) for r in replays]


def _stored(stored: StoredJob, wanted: set[int] | None, rewrite: int | None) -> Replay:
    blobs, failure = stored.store.blobs, stored.job.failure
    digests = [stored.record("parse").parts["ir"], *(each.record("lower").parts["ir"] for each in stored.steps())]
    frames = [each.part("lower", "step", Frame) for each in stored.steps()]
    if rewrite:
        return Replay("lower", None, (_alone(frames, rewrite, blobs),), 0, None, None, None)
    given, *texts = (blobs.get(digest).decode(errors="replace") for digest in digests)
    frames = [changed(frame, text=text) for frame, text in zip(frames, texts, strict=True)]
    steps, last, _ = _steps(given, Language.MLIR, frames, wanted)
    return Replay("lower", None, tuple(steps), len(frames) - len(steps), failure, last if failure else None, None)


def _replay(
    stored: StoredJob, stage: Stage, kernel: str | None, wanted: set[int] | None, trust: bool, rewrite: int | None
) -> Replay:
    request, scratch = stored.request(stage.name, kernel), MemoryBlobs(stored.store.blobs)
    # Even upstream has passes that write files.
    if not trust and (request.inputs.keys() - {*stage.reads, CONFIGURATION} or any(map(is_passes, request.options))):
        raise UsageError(
            f"{stage.name} was customised in run {stored.run.request.id}, so replaying it runs passes, a script or "
            "plugins that the store holds; if you trust whoever wrote the store, add --trust"
        )
    patterns = " ".join(map(str, sorted(wanted))) if wanted and stage.name == "linalg" else ""
    request = changed(request, options={**request.options, "module": stage.module, "patterns": patterns})
    allowed = limits.by_stage(stored.run.request.order, stored.model).get(stage.name, limits.Limits())
    with process_pool.for_request(process_pool.COMPILING, code.current(), request) as child:
        replayer = changed(stage, module="dawn_dist.stages.replay")
        made = child.run(replayer, request, scratch, allowed, threading.Event())
        seconds = child.usage.own_seconds
    given = scratch.get(request.inputs.get(CONFIGURATION) or request.inputs[stage.reads[0]]).decode(errors="replace")
    language = Language.LLVM if stage.name == "codegen" else Language.MLIR
    frames = [codec.decode(data.removeprefix(MARK), Frame) for data in scratch.in_order if data.startswith(MARK)]
    if rewrite:
        return Replay(stage.name, kernel, (_alone(frames, rewrite, scratch),), 0, None, None, None)
    if isinstance(made, dict) and stage.name == "codegen":
        frames = [Frame("generate", seconds, scratch.get(made["assembly"]).decode())]
    steps, given, before = _steps(given, language, frames, wanted)
    if isinstance(made, dict) and stage.name == "partition":
        frames.append(Frame("make-kernels", max(seconds - sum(frame.seconds or 0 for frame in frames), 0), None))
        after = _in_kernels(scratch, made, wanted)
        if hunk := _replacement(before, language, after, language):
            steps.append(_step(frames[-1], [hunk]))
    idle = len(frames) - len(steps)
    if not isinstance(made, dict):
        assert isinstance(made, Failure)
        return Replay(stage.name, kernel, tuple(steps), idle, made, given, None)
    made.pop(PRINTED, None)
    kept = stored.record(stage.name, kernel).output(with_sources=True) if stored.pin(stage.name, kernel) else None
    return Replay(stage.name, kernel, tuple(steps), idle, None, None, None if kept is None else made == kept)


def _steps(
    given: str, language: Language, frames: Sequence[Frame], wanted: set[int] | None
) -> tuple[list[Step], str, list[Line]]:
    """Those with something to show. Then the last IR, whole and as the wanted lines."""
    steps, numbers = [], count(1)
    before = _own(lines.read(given, language), wanted)
    for frame in frames:
        hunks = []
        if frame.text is not None and frame.text != given:
            given, was, language = frame.text, language, _LANGUAGES.get(frame.step.partition("/")[0], Language.MLIR)
            after = _own(lines.read(given, language), wanted)
            hunks, before = _difference(before, was, after, language, whole=wanted is not None), after
        applied = [Application(r.place, r.op, r.pattern, next(numbers) if r.after else None) for r in frame.rewrites]
        step = _step(frame, hunks, [each for each in applied if wanted is None or each.place in wanted])
        if step.hunks or (step.printed and wanted is None):
            steps.append(step)
    return steps, given, before


def _alone(frames: Sequence[Frame], number: int, blobs: Blobs) -> Step:
    kept = [(frame.step, each) for frame in frames for each in frame.rewrites if each.after]
    if number > len(kept):
        known = f"they are numbered 1 to {len(kept)}" if kept else "only --opt with an action log and plugins give any"
        raise UsageError(f"there is no rewrite {number}: {known}")
    name, one = kept[number - 1]
    before, after = (blobs.get(digest or "").decode(errors="replace") for digest in (one.before, one.after))
    if one.column:
        old, new = (lines.at_column(text, one.column) for text in (before, after))
        hunks = [_replacement(old, Language.MLIR, new, Language.MLIR)]
    else:
        hunks = textdiff.compare(lines.read(before, Language.MLIR), lines.read(after, Language.MLIR), Language.MLIR)
    return _step(Frame(name, None, None), hunks, [Application(one.place, one.op, one.pattern, number)])


def _in_kernels(scratch: MemoryBlobs, made: dict[str, Digest], wanted: set[int] | None) -> list[Line]:
    positions = ops.positions(codec.decode(scratch.get(made["plan"]), Plan), wanted or ())
    found = []
    for kernel, own in positions.items():
        if own or wanted is None:
            text = scratch.get(made[f"kernel/{kernel}"]).decode()
            found += [Line(0, f"// kernel {kernel}"), *_own(lines.read(text, Language.MLIR), own or None)]
    return found


def _own(whole: list[Line], wanted: set[int] | None) -> list[Line]:
    return whole if wanted is None else [line for line in whole if not wanted.isdisjoint(line.places)]


def _difference(before: list[Line], was: Language, after: list[Line], now: Language, *, whole: bool) -> list[Hunk]:
    if was is now:
        return textdiff.compare(before, after, now, context=len(before) + len(after) if whole else 2)
    return [_replacement(before, was, after, now)] if before or after else []


def _replacement(before: list[Line], was: Language, after: list[Line], now: Language) -> Hunk:
    sides = (("-", before, was), ("+", after, now))
    return tuple(
        Row(mark, line.number, lines.bare(line.text, language)) for mark, side, language in sides for line in side
    )


def _step(frame: Frame, hunks: Sequence[Hunk], applied: Sequence[Application] = ()) -> Step:
    removed, added = (sum(row.mark == mark for hunk in hunks for row in hunk) for mark in "-+")
    shown = tuple(hunk for hunk in hunks if hunk)
    return Step(frame.step, frame.seconds, removed, added, tuple(applied), shown, frame.printed, frame.remark)
