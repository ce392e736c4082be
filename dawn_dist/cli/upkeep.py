"""`gc` and `fsck`. Each imports what it needs when it runs, which keeps `--help` quick."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dawn_dist.cli.options import STORE, Json, StoreUrl
from dawn_dist.errors import UsageError, first_few

if TYPE_CHECKING:
    from dawn_dist.artifacts.fsck import Checked, Finding
    from dawn_dist.artifacts.gc import Collected

_ROWS = 40
_NAMES = 2


def gc(
    keep: Annotated[
        list[str] | None, Option(metavar="RUN", help="Keep every run of this name, or an id or NAME~1. Repeatable.")
    ] = None,
    keep_last: Annotated[int | None, Option(min=0, metavar="N", help="Keep the N newest runs.")] = None,
    keep_within: Annotated[str | None, Option(metavar="TIME", help="Keep the runs of the last 12h, 30d or 2w.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be removed, and write nothing.")] = False,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Remove old runs, and all that no kept run needs. With no --keep option, every run is kept.

    Example: dawn gc --keep release --keep-last 3 --keep-within 30d
    """
    from dawn_dist.artifacts.gc import UnknownNeedsError, collect, preview
    from dawn_dist.artifacts.leases import BusyError
    from dawn_dist.artifacts.ownership import OwnershipError
    from dawn_dist.artifacts.retention import Keep
    from dawn_dist.artifacts.store import Store
    from dawn_dist.cli.terminal import print_json, say

    wanted = Keep(tuple(keep or ()), keep_last, None if keep_within is None else _age(keep_within))
    try:
        collected = (preview if dry_run else collect)(Store.open(store), wanted)
    except (BusyError, UnknownNeedsError) as error:
        say(f"dawn: {error}", stderr=True)
        raise typer.Exit(1) from None
    except OwnershipError as error:
        say(f"dawn: nothing was deleted: {error}", stderr=True)
        raise typer.Exit(1) from None
    (print_json if json else _print_collected)(collected)


def fsck(
    quick: Annotated[bool, Option("--quick", help="Go by the blobs' sizes, without reading them.")] = False,
    adopt: Annotated[
        bool,
        Option("--adopt", help="Vouch that no run is on a disk that is away, and no other store uses its folders."),
    ] = False,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Find missing and damaged files, so that the next run writes them again.

    Example: dawn fsck --store s3://bucket/dawn
    """
    from dawn_dist.artifacts.fsck import check
    from dawn_dist.artifacts.store import Store
    from dawn_dist.cli.terminal import print_json, say

    opened = Store.open(store)
    if adopt:
        opened.ownership.adopt()
    checked = check(opened, quick=quick, on_wait=lambda: say("Waiting for gc to end.", "dim", stderr=True))
    (print_json if json else _print_checked)(checked)
    raise typer.Exit(int(not checked.clean))


def _age(text: str) -> float:
    from dawn_dist.quantities import parse_seconds

    seconds = parse_seconds(text)
    # Whoever writes 30 means days, and would lose every run.
    if text.strip()[-1].isdigit():
        raise UsageError(f"--keep-within {text} needs a unit, as in {text.strip()}d")
    return seconds


def _print_collected(collected: "Collected") -> None:
    from rich.filesize import decimal

    from dawn_dist.cli.terminal import console, count, say, table

    did, kept = ("Would remove", "keep") if collected.dry_run else ("Removed", "kept")
    for run in collected.removed_runs:
        say(f"{did} run {run}", "dim")
    if rows := [(kind, each.count, decimal(each.bytes)) for kind, each in collected.removed.items() if each.count]:
        console().print(table((did.lower(), ">count", ">size"), rows))
    blobs = collected.kept_blobs
    say(
        f"{did} {decimal(collected.freed_bytes) if rows else 'nothing'}, and {kept} "
        f"{count(len(collected.kept_runs), 'run')} with {decimal(blobs.bytes)} in {count(blobs.count, 'blob')}."
    )
    if collected.live:
        say(f"While the store is in use ({first_few(collected.live, _NAMES)}), gc deletes nothing.", "yellow")


def _print_checked(checked: "Checked") -> None:
    from rich.filesize import decimal

    from dawn_dist.cli.terminal import count, say

    _print_findings("Damage:", checked.damage)
    _print_findings("Lost to these runs, which `dawn gc` can remove:", checked.lost)
    outcome = "clean" if checked.clean else f"{count(len(checked.damage), 'file')} missing or damaged"
    say(
        f"Checked {count(checked.runs, 'run')}, {count(checked.entries, 'index entry', 'index entries')} and "
        f"{count(checked.blobs, 'blob')} ({decimal(checked.bytes)}{', by size' if checked.quick else ''}): {outcome}.",
        "" if checked.clean else "red",
    )
    if checked.damage and checked.unwritable:
        say(f"The next run will not know of this: {checked.unwritable}", "yellow")
    elif checked.damage:
        say("`dawn compile` or `dawn resume` writes again what its models need.", "dim")


def _print_findings(title: str, findings: Sequence["Finding"]) -> None:
    from dawn_dist.cli.terminal import console, say, table

    if not findings:
        return
    rows = (
        (
            _short(f.path),
            f.problem,
            f.remedy,
            first_few(f.stages, _NAMES),
            first_few(f.models, _NAMES),
            first_few(f.runs[::-1], 1),
        )
        for f in findings[:_ROWS]
    )
    say(title)
    console().print(table(("file", "problem", "remedy", "stages", "models", "runs"), rows))
    say(f"and {len(findings) - _ROWS} more, which --json lists.\n" if len(findings) > _ROWS else "")


def _short(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/{name[:12]}" if not path.startswith("runs/") else path
