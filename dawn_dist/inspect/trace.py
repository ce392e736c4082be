"""What some ops became at every stage, and which ops a line of any stage came from."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from dawn_dist.errors import UsageError, first_few, unknown
from dawn_dist.inspect import artifacts, lines, ops, textdiff
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.lines import LANGUAGES, Language, Line
from dawn_dist.inspect.ops import Numbered, OpRow
from dawn_dist.plan.frames import Frame
from dawn_dist.plan.model import Op
from dawn_dist.stages.pipeline import LOWERING, STAGES, Scope

_BACKWARD = re.compile(rf"(?P<stage>{'|'.join([*STAGES, *LOWERING])}):(?P<line>[0-9]{{1,9}})")
_MOST_NAMED = 8
_LEAST_LINES = 5
_ARITHMETIC = (
    re.compile(r"fma|fmul|mma\b|math\.|matmul|aten\."),
    re.compile(r"fma|fmul|mma\b|math\.|linalg\.|arith\.\w+f |\bf(?:add|sub|div|cmp)\b|p[sd]\t|[._]b?f(?:16|32)\b"),
)
"""Products and functions, and all floating-point work."""


class Shown(Struct, frozen=True):
    number: int
    """In what `dawn show` prints of its stage, with `--kernel` if it has one."""
    text: str
    inherited: bool


class Section(Struct, frozen=True):
    stage: str
    part: str
    kernel: str | None
    lines: tuple[Shown, ...]
    omitted: int = 0
    step: str | None = None
    """In `lower`, the pass that left these lines."""
    patterns: tuple[str, ...] = ()


class Use(Struct, frozen=True):
    """A kernel that holds some of the traced ops."""

    kernel: str
    kind: str
    launches: tuple[int, ...]
    at_load: bool
    fused_with: tuple[int, ...]
    other_launches: int
    """How often the same kernel is launched for other ops."""


class Trace(Struct, frozen=True):
    ops: tuple[OpRow, ...]
    kernels: tuple[Use, ...]
    sections: tuple[Section, ...]
    notes: tuple[str, ...]
    """Where an op was fused, folded or removed."""


class Origin(Struct, frozen=True):
    launch: int | None
    ops: tuple[OpRow, ...]


class Lineage(Struct, frozen=True):
    stage: str
    part: str
    kernel: str | None
    line: Shown
    origins: tuple[Origin, ...]
    """One for each launch of the kernel."""


def is_line(spelling: str) -> bool:
    return _BACKWARD.fullmatch(spelling) is not None


def forward(stored: StoredJob, chosen: Sequence[Op], kernel: str | None = None, stages: Collection[str] = ()) -> Trace:
    """With `kernel` or `stages`, it has the lines of only those."""
    traced = dict.fromkeys(stage for stage, _ in LANGUAGES if stage in stored.stages)
    for stage in set(stages) - traced.keys():
        raise UsageError(f"--stage: {unknown('stage', stage, traced, list_all=True)}")
    if stored.is_lowered:
        found = _through_passes(stored, chosen)
        return replace(found, sections=tuple(s for s in found.sections if s.stage in (stages or traced)))
    ids = {op.id for op in chosen}
    every = ops.launches(stored.plan) if stored.pin("partition") else []
    involved: defaultdict[str, list[Numbered]] = defaultdict(list)
    for numbered in every:
        if numbered.positions(ids):
            involved[numbered.launch.kernel].append(numbered)
    if kernel and kernel not in involved:
        raise UsageError(f"kernel {kernel} holds none of those ops; they are in {', '.join(involved) or 'no kernel'}")
    shown = {name: launches for name, launches in involved.items() if kernel in (None, name)}

    sections, present = [], {}
    for stage in ("import", "linalg"):
        if stored.pin(stage):
            whole = _lines(stored, stage, "ir", None)
            present[stage] = {op for line in whole for op in line.places}
            present[stage] |= {op.id for op in chosen if op.launched_by in present[stage]}
            sections.append(_section(stage, "ir", None, whole, ids))
    if every:
        present["partition"] = {op for launches in involved.values() for each in launches for op in each.ops()}
    notes = list(_fates(stored, chosen, present))
    for name, launches in shown.items():
        positions = set().union(*(each.positions(ids) for each in launches))
        own = list(_in_kernel(stored, name, positions))
        sections += own
        if gone := next((section for section in own if not section.lines), None):
            notes.append(
                f"In kernel {name}, no line is its own from {gone.stage} on: it was merged into its neighbours."
            )
    uses = tuple(_use(stored, launches, ids, every) for launches in shown.values())
    return Trace(
        tuple(ops.rows(stored, chosen)),
        uses,
        tuple(s for s in sections if s.lines and s.stage in (stages or traced)),
        tuple(notes),
    )


def _through_passes(stored: StoredJob, chosen: Sequence[Op]) -> Trace:
    """A section for each pass that changed the ops' lines, or for the one that the job stands after."""
    ids, notes = {op.id for op in chosen}, []

    def own(job: StoredJob, stage: str) -> list[Line]:
        return [line for line in _lines(job, stage, "ir", None) if not ids.isdisjoint(line.places)]

    before = own(StoredJob(stored.store, stored.run, stored.job), "parse")
    sections = [_section("parse", "ir", None, before, ids)]
    for each in [stored] if stored.step else stored.steps():
        after, frame = own(each, "lower"), each.part("lower", "step", Frame)
        if after and (stored.step or textdiff.compare(before, after, Language.MLIR)):
            patterns = tuple(dict.fromkeys(rewrite.pattern for rewrite in frame.rewrites if rewrite.place in ids))
            sections.append(replace(_section("lower", "ir", None, after, ids), step=frame.step, patterns=patterns))
        was, now = (ids & {op for line in side for op in line.places} for side in (before, after))
        if gone := was - now:
            fate = "was folded or erased, or what replaced it has another location"
            notes.append(f"No line is left of {named(gone)} after {frame.step}: it {fate}.")
        before = after
    if failure := stored.job.failure:
        notes.append(f"The job failed in {failure.step or failure.stage}.")
    return Trace(tuple(ops.rows(stored, chosen)), (), tuple(sections), tuple(notes))


def shortened(trace: Trace, most: int) -> Trace:
    """To about `most` lines, headings included. If there are too many kernels for that, the last are left out."""
    kept = trace.sections[: max(1, most // _LEAST_LINES)]
    allowed = shares([len(section.lines) for section in kept], most - len(kept))
    sections = (
        replace(section, lines=_busiest(section.lines, share), omitted=len(section.lines) - share)
        for section, share in zip(kept, allowed, strict=True)
    )
    return replace(trace, sections=tuple(sections))


def shares(wants: Sequence[int], total: int) -> list[int]:
    """Even shares, of which one that wants less leaves the rest to the others."""
    given, left = [0] * len(wants), max(0, total)
    for done, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        given[index] = min(wants[index], left // (len(wants) - done))
        left -= given[index]
    return given


def backward(stored: StoredJob, spelling: str, kernel: str | None = None, part: str | None = None) -> Lineage:
    """`spelling` is `STAGE:LINE`, where the line counts in what `dawn show` prints with the same kernel and part."""
    found = _BACKWARD.fullmatch(spelling)
    assert found is not None
    stage, number = found["stage"], int(found["line"])
    texts = artifacts.read(stored, stage, kernel=kernel, part=part)
    if (stage, texts[0].part) not in LANGUAGES:
        raise UsageError(f"the {texts[0].part} of {stage} is not code, so its lines have no origin")
    for artifact in texts:
        language = LANGUAGES[stage, artifact.part]
        whole = lines.read(artifact.content.decode(errors="replace"), language)
        number -= bool(artifact.kernel and not kernel)  # Its heading.
        if number <= len(whole):
            break
        number -= len(whole)
    else:
        raise UsageError(f"{stage} has no line {found['line']}")
    if number < 1:
        raise UsageError(f"line {found['line']} of {stage} is not one of its code")
    line, table = whole[number - 1], {row.id: row for row in ops.rows(stored)}
    if artifact.kernel is None:
        origins = [Origin(None, tuple(table[op] for op in line.places if op in table))]
    else:
        launches = (each for each in ops.launches(stored.plan) if each.launch.kernel == artifact.kernel)
        origins = [Origin(each.number, tuple(table[op] for op in each.ops(line.places))) for each in launches]
    shown = Shown(line.number, lines.bare(line.text, language), line.is_inherited)
    return Lineage(stage, artifact.part, artifact.kernel, shown, tuple(origin for origin in origins if origin.ops))


def named(ids: Collection[int], noun: str = "op") -> str:
    plural = "" if len(ids) == 1 else "es" if noun.endswith("ch") else "s"
    return f"{noun}{plural} {first_few(sorted(ids), _MOST_NAMED)}"


def _lines(stored: StoredJob, stage: str, part: str, kernel: str | None) -> list[Line]:
    (artifact,) = artifacts.read(stored, stage, kernel=kernel, part=part)
    return lines.read(artifact.content.decode(errors="replace"), LANGUAGES[stage, part])


def _section(stage: str, part: str, kernel: str | None, whole: Sequence[Line], wanted: set[int]) -> Section:
    own = (line for line in whole if not wanted.isdisjoint(line.places))
    shown = (Shown(line.number, lines.bare(line.text, LANGUAGES[stage, part]), line.is_inherited) for line in own)
    return Section(stage, part, kernel, tuple(shown))


def _in_kernel(stored: StoredJob, kernel: str, positions: set[int]) -> Iterator[Section]:
    for stage, part in (each for each in LANGUAGES if each[0] in STAGES):
        scope = STAGES[stage].scope
        if (stage, part) == ("schedule", "ir") and stored.has(stage, "ttgir", kernel):
            continue  # They are one text.
        if scope is Scope.JOB or (scope is Scope.KERNEL and stored.has(stage, part, kernel)):
            yield _section(stage, part, kernel, _lines(stored, stage, part, kernel), positions)


def _use(stored: StoredJob, launches: Sequence[Numbered], ids: set[int], every: Sequence[Numbered]) -> Use:
    kernel = stored.plan.kernel(launches[0].launch.kernel)
    others = {op for each in launches for op in each.ops() if not each.launch.grid} - ids
    shared = sum(each.launch.kernel == kernel.id for each in every) - len(launches)
    numbers, at_load = tuple(each.number for each in launches), all(each.at_load for each in launches)
    return Use(kernel.id, kernel.kind, numbers, at_load, tuple(sorted(others)), shared)


def _fates(stored: StoredJob, chosen: Sequence[Op], present: dict[str, set[int]]) -> Iterator[str]:
    """`present` has, for each stage that ran, the ops that are still to be seen after it."""
    left = {op.id for op in chosen}
    for stage, seen in present.items():
        if gone := left - seen:
            step = f"`dawn passes {stored.job.model} linalg --op {min(gone)}` shows the pass"
            cause = {
                "import": "left no IR in import: an op that only picks a result or checks a type has none",
                "linalg": f"was folded or removed in linalg, as an identity, a constant or a repeat is; {step}",
                "partition": "was removed in partition: no kernel computes it or reads through it",
            }[stage]
            yield f"{named(gone).capitalize()} {cause if len(gone) == 1 else cause.replace('was ', 'were ', 1)}."
        left &= seen
    if failure := stored.job.failure:
        yield f"The job failed in {failure.stage}."


def _busiest(shown: Sequence[Shown], count: int) -> tuple[Shown, ...]:
    """The stretch with the most arithmetic, since the start is mostly addresses."""
    totals = [0, *accumulate(sum(bool(kind.search(line.text)) for kind in _ARITHMETIC) for line in shown)]
    start = max(range(len(shown) - count + 1), key=lambda first: totals[first + count] - totals[first])
    return tuple(shown[start : start + count])
