"""Each command's result on standard output, as a table or as JSON."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec
from rich.filesize import decimal
from rich.text import Text

from dawn_dist.artifacts.records import Status, Tuned
from dawn_dist.artifacts.runs import NO_TARGET, Run, State
from dawn_dist.cli.kernel_table import print_kernels
from dawn_dist.cli.terminal import console, count, print_json, print_table, printable, say, say_all, table, text
from dawn_dist.errors import UsageError
from dawn_dist.inspect.runs import Listing, Report, Result, report

if TYPE_CHECKING:
    from dawn_dist.inspect.artifacts import Artifact, Entry
    from dawn_dist.inspect.bench import Benchmark, Share
    from dawn_dist.inspect.jobs import StoredJob
    from dawn_dist.inspect.kernels import KernelRow
    from dawn_dist.inspect.programs import Exported
    from dawn_dist.inspect.why import Reasons

# Enough for the end of a traceback. `--json` has more.
_OUTPUT_LINES = 6
_MOST_SHARES = 12


def run(shown: Run, json: bool) -> int:
    """Returns the exit status."""
    outcome = report(shown)
    if json:
        print_json(outcome)
    else:
        _print_report(outcome)
    return int(outcome.has_failed)


def _print_report(outcome: Report) -> None:
    headers = ("model", "target", "status", "type", ">kernels", ">warnings", ">error", ">latency", "commit")
    print_table(headers, map(_result_row, outcome.results))
    say_all(remark for result in outcome.results for remark in _remarks(result))
    for notice in outcome.notices:
        say(f"warning: {notice}", "yellow")
    stages, kernels = outcome.stages, outcome.kernels
    launches = count(kernels.launches, "launch", "launches")
    lowered = next((result for result in outcome.results if result.target == NO_TARGET), None)
    compiled = "" if lowered else f" Kernels: {kernels.unique} unique, {kernels.compiled} compiled, in {launches}."
    say(
        f"\nRun {_title(outcome)}: {_state(outcome)}, {outcome.seconds:.1f} s. "
        f"Stages: {stages.executed} executed, {stages.cached} cached.{compiled}"
    )
    if lowered:
        if lowered.failed_stage == "lower":
            say(f"`dawn passes {shlex.quote(lowered.model)} lower` shows the passes up to the failure.", "dim")
    elif outcome.has_failed and outcome.state is not State.LIVE and not outcome.edited:
        say(f"`dawn resume {outcome.run}` reads the sources again and runs only what is missing.", "dim")
    if outcome.edited:
        say(f"Other commands take an edited run only when told to, with --run {outcome.name or outcome.run}.", "dim")


def _state(outcome: Report) -> str:
    heard = (
        f" on {outcome.host}, last heard {outcome.silent_seconds:.0f} s ago"
        if outcome.silent_seconds is not None
        else ""
    )
    return f"{outcome.state}{heard}{', edited' * outcome.edited}"


def _result_row(result: Result) -> Sequence[object]:
    return (
        result.model,
        result.target,
        _status(result),
        result.dtype,
        result.kernels or None,
        len(result.warnings) or None,
        None if result.max_error is None else f"{result.max_error:.1e}",
        None if result.latency_ms is None else _milliseconds(result.latency_ms),
        (result.hub_commit or "")[:10],
    )


def _status(result: Result) -> Text:
    detail = {Status.RUNNING: result.stage, Status.SIMULATED: result.simulation}.get(result.status)
    return text(result.status).append(f" {detail}" if detail else "")


def _remarks(result: Result) -> Iterator[tuple[str, str]]:
    job = f"{result.model} ({result.target})"
    if result.failure:
        yield f"\n{job} failed in {result.failed_stage}: {result.error}", "red"
        if result.failure.signal:
            yield from ((f"    {line}", "dim") for line in result.failure.output.splitlines()[:_OUTPUT_LINES])
    elif result.reason:
        yield f"{job} is {result.status}: {result.reason}", ""
    if result.changed is not None and (result.changed or not result.failure):
        yield f"{job} {_changes(result.changed)}", ""
    if result.tuned:
        yield from _tuning(job, result.tuned)
    yield from ((f"warning: {job} calls {warning}", "yellow") for warning in result.warnings)


def _tuning(job: str, tuned: Tuned) -> Iterator[tuple[str, str]]:
    if tuned.reason:
        yield f"warning: {job} is not tuned, and keeps the default tiles: {tuned.reason}", "yellow"
        return
    faster = sum(map(bool, tuned.winners.values()))
    yield f"{job} is tuned: a candidate beat the default for {faster} of {count(len(tuned.winners), 'kernel')}", ""
    for cause, number in Counter(tuned.skipped.values()).items():
        yield f"    {number} more {'was' if number == 1 else 'were'} not timed: {cause}", "dim"


def _changes(changed: Sequence[str]) -> str:
    stages = Counter(place.partition("/")[0] for place in changed)
    places = (f"{stage} ({count(n, 'kernel')})" if stage not in changed else stage for stage, n in stages.items())
    return f"has other output than before in {', '.join(places)}" if changed else "has the same output as before"


def runs(listings: Sequence[Listing], json: bool) -> None:
    if json:
        return print_json(listings)
    rows = (
        (
            entry.run,
            entry.name,
            f"{entry.state}{', edited' * entry.edited}",
            entry.user,
            f"{entry.started.astimezone():%Y-%m-%d %H:%M}",
            f"{entry.seconds:.0f} s",
            ", ".join(f"{number} {status}" for status, number in entry.jobs.items()),
        )
        for entry in listings
    )
    return console().print(table(("run", "name", "state", "user", "started", ">time", "jobs"), rows))


def listing(stored: StoredJob, entries: Sequence[Entry], json: bool) -> None:
    announce(stored)
    if json:
        return print_json(entries)
    rows = ((entry.stage, entry.part, entry.count, decimal(entry.size)) for entry in entries)
    return console().print(table(("stage", "part", ">count", ">size"), rows))


def texts(stored: StoredJob, artifacts: Sequence[Artifact], json: bool, *, headed: bool) -> None:
    """In a pipe, one artifact is printed byte for byte."""
    on_terminal = sys.stdout.isatty()
    if any(artifact.is_binary for artifact in artifacts) and (json or on_terminal):
        raise UsageError("a binary is not text; redirect it to a file, without --json")
    announce(stored)
    if json:
        return print_json([{"stage": a.stage, "part": a.part, "kernel": a.kernel, "text": _text(a)} for a in artifacts])
    if not artifacts:
        say("No line of this stage comes from that op: it was folded into others, or removed.", stderr=True)
    for artifact in artifacts:
        if headed and artifact.kernel and not artifact.is_binary:
            sys.stdout.buffer.write(f"{artifact.heading}\n".encode())
        content = artifact.content
        if on_terminal:
            content = printable(msgspec.json.format(_text(artifact)) if artifact.is_json else _text(artifact)).encode()
        sys.stdout.buffer.write(content if artifact.is_binary or content.endswith(b"\n") else content + b"\n")
    return None


def kernels(stored: StoredJob, rows: Sequence[KernelRow], json: bool) -> None:
    announce(stored)
    if json:
        return print_json(rows)
    return print_kernels(rows)


def reasons(stored: StoredJob, found: Reasons, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(found)
    rows = (
        (stage.stage, stage.executed or None, stage.cached or None, "\n".join(c.describe() for c in stage.changes))
        for stage in found.stages
    )
    console().print(
        table(
            ("stage", ">executed", ">cached", f"since run {found.compared_with}" if found.compared_with else "why"),
            rows,
        )
    )
    if failure := stored.job.failure:
        say(f"It failed in {failure.stage}. A failure is never cached, so the next run tries that stage again.")
    pending = [f"  {stage.stage}: {change.describe()}" for stage in found.stages for change in stage.pending]
    command = "`dawn lower`" if stored.is_lowered else "A compile"
    return say("\n".join([f"{command} on this machine would now execute:", *pending])) if pending else None


def benchmark(stored: StoredJob, result: Benchmark, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(result)
    latency = result.latency
    times = map(_milliseconds, (latency.median_ms, latency.minimum_ms, latency.maximum_ms, result.load_ms))
    headers = ("model", "target", ">median", ">minimum", ">maximum", ">load", ">calls", ">threads")
    console().print(table(headers, [(result.model, result.target, *times, latency.calls, latency.threads)]))
    for names, shares in ((("kernel", "class"), result.by_kernel), (("op", "source"), result.by_op)):
        if shares:
            say("")
            columns = (*names, ">launches", ">time", ">share", ">GFLOP/s", ">GB/s")
            print_table(columns, map(_share_row, shares[:_MOST_SHARES]))
            if rest := shares[_MOST_SHARES:]:
                say(f"{len(rest)} more take {sum(share.share for share in rest):.1%}; --json has them all.", "dim")
    return say(f"On {f'{result.node}: ' if result.node else ''}{result.hardware}.", "dim")


def _share_row(of: Share) -> Sequence[object]:
    rates = (None if rate is None else f"{rate:.1f}" for rate in (of.gflops, of.gigabytes_per_second))
    return of.name, of.detail, of.launches, _milliseconds(of.ms), f"{of.share:.1%}", *rates


def exported(stored: StoredJob, result: Exported, json: bool) -> None:
    announce(stored)
    if json:
        return print_json(result)
    return say(f"Wrote {result.path}: {result.model} for {result.target}, {result.status}, {decimal(result.size)}.")


def announce(stored: StoredJob) -> None:
    """Said only once the command has succeeded, so that an error stays one line."""
    say(f"{stored.job.model} for {stored.job.target}, from run {stored.run.request.id}", "dim", stderr=True)


def _title(outcome: Report) -> str:
    return f"{outcome.run} ({outcome.name})" if outcome.name else outcome.run


def _text(artifact: Artifact) -> str:
    return artifact.content.decode(errors="replace")


def _milliseconds(value: float) -> str:
    return f"{value:.{3 if value < 1 else 1}f} ms"
