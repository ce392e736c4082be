"""The results of `ops`, `trace`, `passes`, `diff`, `bisect` and `repro`, as text or as JSON."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from dawn_dist.cli.results import announce
from dawn_dist.cli.terminal import count, print_json, print_table, say, say_all
from dawn_dist.errors import first_few
from dawn_dist.inspect.trace import named, shares, shortened

if TYPE_CHECKING:
    from dawn_dist.artifacts.records import Failure
    from dawn_dist.inspect.bisection import Culprit
    from dawn_dist.inspect.diff import Change, JobChange, RunDiff, TextDiff
    from dawn_dist.inspect.jobs import StoredJob
    from dawn_dist.inspect.ops import OpRow
    from dawn_dist.inspect.passes import Replay
    from dawn_dist.inspect.repro import Written
    from dawn_dist.inspect.textdiff import Hunk
    from dawn_dist.inspect.trace import Lineage, Trace, Use

_Styled = tuple[str, str]
_MARKS = {"-": "red", "+": "green", " ": ""}
_PYTHON_STACK = re.compile(r"^(?:Traceback \(most|Fatal Python error|(?:Current t|T)hread 0x)", re.MULTILINE)
_MOST_LISTED = 12
"""Ops or kernels at the head of a trace."""


def ops(stored: StoredJob, rows: Sequence[OpRow], json: bool) -> None:
    announce(stored)
    if json:
        return print_json(rows)
    cells = ((op.id, op.name, op.kind, op.module, op.source, _shapes(op), " ".join(op.kernels)) for op in rows)
    return print_table((">id", "name", "kind", "module", "source", "shapes", "kernels"), cells)


def trace(stored: StoredJob, found: Trace, most: int | None, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(found)
    head = [*_some([(_op(op), "bold") for op in found.ops], most), *_some([(_use(u), "") for u in found.kernels], most)]
    head += [(note, "yellow") for note in found.notes]
    sections = found.sections if most is None else shortened(found, most - len(head) - 2).sections
    body = []
    for section in sections:
        part = f" ({section.part})" if section.part in ("dialect", "ttir", "ttgir") else ""
        kernel = f", kernel {section.kernel}" if section.kernel else ""
        total = len(section.lines) + section.omitted
        size = f"{len(section.lines)} of {total} lines" if section.omitted else count(total, "line")
        step = f", {section.step}" if section.step else ""
        patterns = f" ({first_few(section.patterns, _MOST_LISTED)})" if section.patterns else ""
        body.append((f"── {section.stage}{part}{kernel}{step}{patterns}: {size}", "bold cyan"))
        texts = textwrap.dedent("\n".join(line.text.expandtabs(4) for line in section.lines)).split("\n")
        body += [
            (f"{line.number:>6}{'~' if line.inherited else ' '} {t}", "")
            for line, t in zip(section.lines, texts, strict=False)
        ]
    if any(line.inherited for section in sections for line in section.lines):
        body.append(("~ marks what has no origin of its own, such as a register move, and takes a neighbour's.", "dim"))
    if len(sections) < len(found.sections) or any(section.omitted for section in sections):
        body.append(("Some lines are left out; --all prints them, and --stage or --kernel narrows the trace.", "dim"))
    return say_all([*head, *body])


def lineage(stored: StoredJob, found: Lineage, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(found)
    say(f"{found.stage}{f', kernel {found.kernel}' if found.kernel else ''}, line {found.line.number}:", "bold cyan")
    say(f"  {found.line.text.strip()}")
    if found.line.inherited:
        say("It has no origin of its own, as a register move has none, and takes a neighbour's.", "dim")
    if not found.origins:
        dropper = "a pass" if stored.is_lowered else "LLVM"
        return say(f"It comes from no op: it is a declaration or a directive, or {dropper} has dropped its origin.")
    cells = ((each.launch, op.id, op.kind, op.module, op.source) for each in found.origins for op in each.ops)
    return print_table((">launch", ">op", "kind", "module", "source"), cells)


def replays(stored: StoredJob, found: Sequence[Replay], most: int | None, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(found)
    steps = [step for replay in found for step in replay.steps]
    # What a step printed is cut apart from its diff.
    diffs = [list(rows) for step in steps for rows in (_printed(step.printed), _hunks(step.hunks))]
    lengths = list(map(len, diffs))
    allowed = lengths if most is None else shares(lengths, most - len(steps) - 2 * len(found))
    cut = (_abridged(rows, share) for rows, share in zip(diffs, allowed, strict=True))
    printed = [line for replay in found for line in _replay(replay, cut)]
    if allowed != lengths:
        printed.append(
            ("Some lines are left out; --all or --step prints them, and --op or --kernel narrows it.", "dim")
        )
    return say_all(printed)


def run_diff(found: RunDiff, json: bool) -> None:
    if json:
        return print_json(found)
    groups = (("Newly failing", found.newly_failing, "red"), ("Newly fixed", found.newly_fixed, "green"))
    for title, changes, style in (*groups, ("Changed", [c for c in found.changed if c.before and c.after], "bold")):
        if changes:
            say(title, style)
            headers = ("model", "target", "status", "first difference", "error", "spills", "latency")
            print_table(headers, map(_change_row, changes))
            say_all((f"{c.model} ({c.target}): {c.failure}", "red") for c in changes if c.failure)
            say("")
    gone, new = (sum(getattr(change, side) is None for change in found.changed) for side in ("after", "before"))
    counts = (f"{count(found.unchanged, 'job')} unchanged", gone and f"{gone} only in the first", new and f"{new} new")
    return say(f"From {found.before} to {found.after}: {', '.join(str(words) for words in counts if words)}.")


def text_diffs(found: Sequence[TextDiff], json: bool) -> None:
    if json:
        return print_json(found)
    if not found:
        return say("They differ in nothing but numbering and locations, if at all.")
    for each in found:
        if each.before or each.after:
            names = dict.fromkeys(name or "none" for name in (each.before, each.after))
            say(f"── kernel {' -> '.join(names)}", "bold cyan")
        say_all(_hunks(each.hunks))
    return None


def culprit(stored: StoredJob, found: Culprit, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(found)
    if found.stage is None:
        say("It is wrong without any pass of yours and without LLVM's optimiser; `dawn repro` reduces it.", "red")
    elif found.change is None:
        say(f"The tile, the script or the order of steps that {found.stage} was given makes it wrong.", "red")
    else:
        kernel = f" of kernel {found.kernel}" if found.kernel else ""
        say(f"The result is first wrong with {found.change}, number {found.number} in {found.stage}{kernel}.", "red")
    if found.doubt:
        say(f"An earlier pass may be at fault, since without this one the job fails: {found.doubt}", "yellow")
    return say(f"It was compiled and verified {count(found.trials, 'time')}.", "dim")


def repro(stored: StoredJob, written: Written, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(written)
    if written.lines is None:
        say("It does not fail apart from its job, so the folder has a store with that job.")
    else:
        say(f"{written.lines} of {written.lines_before} lines of IR still fail in the same way.")
    weights = "with the weights" if written.has_weights else "without the weights"
    say(f"Wrote {written.folder}, {weights}: {', '.join(written.files)}.")
    return say(f"To replay it, run this there: {written.command}")


def replayed(failure: Failure | None, is_alike: bool, json: bool) -> None:
    if json:
        return print_json({"failure": failure, "same": is_alike})
    if failure is None:
        return say("It no longer fails.", "green")
    way = "the same way" if is_alike else "another way"
    return say(f"It fails in {way}, in {failure.stage}: {failure.describe()}", "red")


def _replay(replay: Replay, diffs: Iterator[list[_Styled]]) -> Iterator[_Styled]:
    if replay.kernel:
        yield f"Kernel {replay.kernel}", "bold"
    for step in replay.steps:
        took = "" if step.seconds is None else f"{step.seconds * 1000:.1f} ms, "
        yield f"── {step.name}: {took}-{step.removed} +{step.added}", "bold cyan"
        patterns = defaultdict(list)
        for rewrite in step.rewrites:
            patterns[rewrite.op, rewrite.pattern].append(rewrite)
        for (op, pattern), own in patterns.items():
            places, numbers = {each.place for each in own if each.place}, [each.number for each in own if each.number]
            alone = f": {named(numbers, 'rewrite')}" if numbers else ""
            yield f"   {pattern} rewrote {op}{f' ({named(places)})' if places else ''}{alone}", "cyan"
        if step.remark:
            yield f"   {step.remark}", "yellow"
        yield from (*next(diffs), *next(diffs))
    if replay.idle_steps:
        yield f"{count(replay.idle_steps, 'other step')} changed nothing of it.", "dim"
    if replay.failure:
        if replay.stage == "lower":
            yield from _printed(_PYTHON_STACK.split(replay.failure.output)[0])
        yield f"── {replay.failure.step or replay.stage} failed: {replay.failure.message}. It was given:", "bold red"
        yield from ((line, "") for line in (replay.given or "").splitlines())
    if replay.matches is False:
        cause = "the run's was edited, or Dawn or its tools have changed since, as `dawn why` would say"
        yield f"warning: this replay's output is not the stored one: {cause}.", "yellow"


def _printed(text: str) -> Iterator[_Styled]:
    return ((f"   printed: {line}", "dim") for line in text.splitlines())


def _hunks(hunks: Sequence[Hunk]) -> Iterator[_Styled]:
    for hunk in hunks:
        if hunk is not hunks[0]:
            yield "     …", "dim"
        texts = textwrap.dedent("\n".join(row.text.expandtabs(4) for row in hunk)).split("\n")
        yield from (
            (f"{row.number or '':>6} {row.mark} {t}", _MARKS[row.mark]) for row, t in zip(hunk, texts, strict=True)
        )


def _abridged(rows: list[_Styled], most: int) -> list[_Styled]:
    """Keeps some of what went and some of what came, even if all that went comes first."""
    if len(rows) <= most:
        return rows
    styles = (_MARKS["-"], _MARKS["+"])
    places = [[index for index, row in enumerate(rows) if row[1] == style] for style in styles]
    kept = (islice(indices, share) for indices, share in zip(places, shares(list(map(len, places)), most), strict=True))
    return [rows[index] for index in sorted(index for indices in kept for index in indices)] or rows[:most]


def _some(rows: list[_Styled], most: int | None) -> list[_Styled]:
    if most is None or len(rows) <= _MOST_LISTED:
        return rows
    return [*rows[: _MOST_LISTED - 1], (f"… and {len(rows) - _MOST_LISTED + 1} more", "dim")]


def _op(op: OpRow) -> str:
    return "  ".join(filter(None, (f"op {op.id}", op.name, op.kind, _shapes(op), op.module, op.source)))


def _shapes(op: OpRow) -> str:
    return " ".join(f"[{','.join(map(str, shape))}]" for shape in op.shapes)


def _use(use: Use) -> str:
    facts = (
        f"in kernel {use.kernel} ({use.kind}), {named(use.launches, 'launch')}",
        use.at_load and "run once, at load",
        use.fused_with and f"fused in partition with {named(use.fused_with)}",
        use.other_launches and f"shared with {count(use.other_launches, 'other launch', 'other launches')}",
    )
    return "; ".join(str(fact) for fact in facts if fact)


def _change_row(change: JobChange) -> Sequence[object]:
    def moved(figure: Change | None, form: str) -> str | None:
        return f"{figure.before:{form}} -> {figure.after:{form}}" if figure else None

    return (
        change.model,
        change.target,
        " -> ".join(dict.fromkeys(map(str, (change.before, change.after)))),
        change.first_stage and f"{change.first_stage} ({', '.join(change.parts)})",
        moved(change.error, ".1e"),
        moved(change.spills, ".0f"),
        change.latency_ms and f"{moved(change.latency_ms, '.3g')} ms",
    )
