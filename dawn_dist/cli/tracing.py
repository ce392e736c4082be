"""The commands that follow ops through the stages: `ops`, `trace`, `passes`, `diff`, `bisect` and `repro`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dawn_dist.cli import completion
from dawn_dist.cli.options import (
    STORE,
    After,
    InRun,
    Json,
    Kernel,
    Model,
    Part,
    StoreUrl,
    Target,
    Trust,
    find_compiled,
    find_job,
)

_OP = "An id, a name, a module's path or file.py:line."
_LINES = 200

Everything = Annotated[bool, Option("--all", help="Leave no line out.")]
Lines = Annotated[int, Option("--lines", min=1, metavar="N", help="About how many lines to print.")]


def ops(
    model: Model,
    op: Annotated[str | None, Argument(metavar="[OP]", help=f"Only these. {_OP}")] = None,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """List a model's ops, with their modules, source lines, shapes and kernels.

    Example: dawn ops minilm encoder.layer.0.attention
    """
    from dawn_dist.cli import traces
    from dawn_dist.inspect import ops

    stored = find_job(store, model, target, run)
    traces.ops(stored, ops.rows(stored, None if op is None else ops.select(stored, op)), json)


def trace(
    model: Model,
    op: Annotated[str, Argument(metavar="OP", help=f"{_OP} Or STAGE:LINE, to go back from a line that show prints.")],
    stage: Annotated[
        list[str] | None,
        Option("--stage", metavar="STAGE", help="Only this stage. Repeatable.", autocompletion=completion.stages),
    ] = None,
    kernel: Kernel = None,
    part: Part = None,
    step: After = None,
    lines: Lines = _LINES,
    everything: Everything = False,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Print what an op became at every stage, or where a line came from.

    Example: dawn trace minilm encoder.layer.3.intermediate --stage codegen
    """
    from dawn_dist.cli import traces
    from dawn_dist.inspect import ops, trace

    if stage and trace.is_line(op):
        raise typer.BadParameter(f"{op} names its stage, so leave out --stage")
    if part and not trace.is_line(op):
        raise typer.BadParameter("--part is for going back from STAGE:LINE; an op's trace has every part")
    stored = find_job(store, model, target, run, step)
    whole = stored.kernel(kernel) if kernel else None
    if trace.is_line(op):
        return traces.lineage(stored, trace.backward(stored, op, whole, part), json)
    found = trace.forward(stored, ops.select(stored, op), whole, stage or ())
    return traces.trace(stored, found, None if everything or json else lines, json)


def passes(
    model: Model,
    stage: Annotated[
        str, Argument(metavar="STAGE", help="From linalg to codegen, or lower.", autocompletion=completion.stages)
    ],
    op: Annotated[str | None, Option("--op", metavar="OP", help=f"Only what happened to these. {_OP}")] = None,
    kernel: Kernel = None,
    step: Annotated[
        str | None, Option(metavar="NAME", help="Only the steps of this name, with no line left out.")
    ] = None,
    rewrite: Annotated[
        int | None, Option(min=1, metavar="N", help="Only this application of a pattern, by its number.")
    ] = None,
    trust: Trust = False,
    lines: Lines = _LINES,
    everything: Everything = False,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Replay a stage, and show what each of its passes changed.

    Example: dawn passes minilm llvm --op 42
    """
    from dawn_dist.cli import traces
    from dawn_dist.inspect import ops, passes

    stored = find_job(store, model, target, run)
    chosen = [] if op is None else ops.select(stored, op)
    whole = stored.kernel(kernel) if kernel else None
    replays = list(passes.replay(stored, stage, whole, chosen, trust=trust, rewrite=rewrite))
    replays = passes.only(replays, step) if step else replays
    traces.replays(stored, replays, None if everything or step or rewrite else lines, json)


def diff(
    before: Annotated[str, Argument(metavar="A", help="A run: an id, a name, or NAME~1 for the one before.")],
    after: Annotated[str, Argument(metavar="B", help="Another, or the same.")],
    model: Annotated[list[str] | None, Option(metavar="M", help="With --stage, compare this model's IR.")] = None,
    stage: Annotated[list[str] | None, Option("--stage", metavar="STAGE", help="Compare this stage's IR.")] = None,
    kernel: Annotated[list[str] | None, Option(metavar="K", help="Only this kernel.")] = None,
    target: Annotated[list[str] | None, Option(metavar="T", help="Needed if a run has several.")] = None,
    part: Part = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Compare two runs, or a stage's IR in each.

    Give --model, --stage, --kernel or --target twice for a different one on each side.

    Example: dawn diff nightly~1 nightly --model minilm --stage schedule
    """
    from dawn_dist.artifacts.store import Store
    from dawn_dist.cli import traces
    from dawn_dist.inspect import diff, jobs

    opened = Store.open(store)
    if not (model or stage or kernel or target or part):
        found = diff.of_runs(opened, opened.runs.find(before), opened.runs.find(after))
        traces.run_diff(found, json)
        raise typer.Exit(int(bool(found.newly_failing)))
    if not (model and stage):
        raise typer.BadParameter("to compare IR, give both --model and --stage")
    if any(len(values or ()) > 2 for values in (model, stage, kernel, target)):
        raise typer.BadParameter("an option is given once for both sides, or twice")
    old = jobs.find(opened, model[0], target[0] if target else None, before)
    new = jobs.find(opened, model[-1], target[-1] if target else None, after)
    only = (kernel[0], kernel[-1]) if kernel else (None, None)
    traces.text_diffs(diff.of_stages((old, new), (stage[0], stage[-1]), only, part), json)


def bisect(
    model: Model,
    trust: Trust = False,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Find the first pass, of yours or of LLVM's, that makes a model's result wrong.

    Example: dawn bisect minilm --trust
    """
    from dawn_dist.cli import traces
    from dawn_dist.inspect import bisection

    stored = find_compiled(store, model, target, run)
    traces.culprit(stored, bisection.bisect(stored, trust=trust), json)


def repro(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="A model that failed.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="The folder to write.")] = None,
    replay: Annotated[Path | None, Option(metavar="DIR", help="Run the failure in such a folder again.")] = None,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Write a folder with the smallest input that still fails, and a command that replays it.

    Example: dawn repro minilm -o bug
    """
    from dawn_dist.cli import traces
    from dawn_dist.inspect import cases, repro

    if replay and not (model or output):
        case, texts = cases.read(replay)
        found = cases.attempt(case, texts)
        traces.replayed(found, cases.is_alike(case.failure, found), json)
        raise typer.Exit(int(found is not None))
    if replay or not (model and output):
        raise typer.BadParameter("give either MODEL and -o DIR, or --replay DIR")
    stored = find_compiled(store, model, target, run)
    traces.repro(stored, repro.write(stored, output), json)
