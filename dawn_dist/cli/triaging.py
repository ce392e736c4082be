"""`triage`, and the `--expect` of the commands that start a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dawn_dist.cli.options import STORE, Expect, Json, RunOption, StoreUrl, WhichRun, one_run

if TYPE_CHECKING:
    from dawn_dist.artifacts.runs import Run
    from dawn_dist.inspect.triage import Known, Triage


def triage(
    run: WhichRun = None,
    named: RunOption = None,
    expect: Expect = None,
    update: Annotated[bool, Option("--update", help="Write this run's failures to the file of --expect.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write the run as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Also write the run as Markdown.")] = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Group a run's failures by cause, and rank the missing ops by the models that they block.

    Example: dawn triage nightly --expect known.toml --junit nightly.xml
    """
    from dawn_dist.artifacts.store import Store
    from dawn_dist.cli.terminal import print_json
    from dawn_dist.inspect import runs, summaries, triage

    if update and not expect:
        raise typer.BadParameter("--update needs --expect FILE")
    report = runs.report(Store.open(store).runs.find(one_run(run, named)))
    if update and expect:
        triage.update_known(expect, report)
    found = triage.triage(report, read_known(expect))
    for path, render in ((junit, summaries.junit), (markdown, summaries.markdown)):
        if path:
            _write(path, render(report, found))
    print_json(found) if json else _print(found)
    raise typer.Exit(int(not found.is_clean))


def read_known(expect: Path | None) -> "Known | None":
    if expect is None:
        return None
    from dawn_dist.inspect import triage

    return triage.read_known(expect)


def conclude(run: "Run", known: "Known | None", json: bool) -> int:
    """Prints a run's result, and returns the exit status."""
    from dawn_dist.cli import results

    status = results.run(run, json)
    if known is None:
        return status
    from dawn_dist.inspect import runs, triage

    found = triage.triage(runs.report(run), known)
    if not json:
        _print_surprises(found)
    return int(not found.is_clean)


def _print(found: "Triage") -> None:
    from dawn_dist.cli.terminal import count, print_table, say
    from dawn_dist.inspect.summaries import few

    say(f"Run {found.run}: {found.failed} of {count(found.jobs, 'job')} failed or blocked.")
    for group in found.groups:
        say(f"\n{count(len(group.jobs), 'job')}: {group.cause}", "bold")
        say(f"  {few(model for model, _ in group.jobs)}")
        say(f"  {group.jobs[0][0]}: {group.example}", "dim")
    if found.missing_ops:
        say("")
        rows = ((op.name, len(op.blocks), op.alone, few(op.blocks)) for op in found.missing_ops)
        print_table(("missing op", ">blocks", ">alone", "models"), rows)
    if found.surprises is not None:
        _print_surprises(found)


def _print_surprises(found: "Triage") -> None:
    from dawn_dist.cli.terminal import count, say
    from dawn_dist.inspect.summaries import change

    say(f"\n{count(len(found.surprises or ()), 'change')} from the known failures.")
    for surprise in found.surprises or ():
        say(f"{surprise.model} ({surprise.target}) {change(surprise)}", "red" if surprise.found else "yellow")


def _write(path: Path, text: str) -> None:
    from dawn_dist.errors import UsageError

    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
