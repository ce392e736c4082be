"""`doctor`."""

from typing import TYPE_CHECKING

import typer

from dawn_dist.cli.options import STORE, Address, Json, StoreUrl

if TYPE_CHECKING:
    from dawn_dist.inspect.doctor import Check


def doctor(store: StoreUrl = STORE, address: Address = None, json: Json = False) -> None:
    """List the front ends, targets, devices, store and cluster that are usable, and how to get the others.

    Example: dawn doctor --address head:6379 --store s3://bucket/dawn
    """
    from dawn_dist.cli.terminal import print_json
    from dawn_dist.inspect.doctor import examine

    checks = examine(store, address)
    (print_json if json else _print)(checks)
    raise typer.Exit(int(any(check.essential and not check.usable for check in checks)))


def _print(checks: list["Check"]) -> None:
    """Not a table, which would fold a command so that it could not be copied."""
    from dawn_dist.cli.terminal import say_all

    kinds, names = max(len(check.kind) for check in checks), max(len(check.name) for check in checks)
    lines = []
    for check in checks:
        verdict, style = ("yes", "") if check.usable else ("no", "red" if check.essential else "yellow")
        lines.append((f"{check.kind:{kinds}}  {check.name:{names}}  {verdict:3}  {check.detail}".rstrip(), style))
        if check.fix:
            lines.append((f"{'':{kinds}}    $ {check.fix}", "bold"))
    say_all(lines)
