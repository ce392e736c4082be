"""`lower`, which takes any MLIR through any passes."""

from typing import Annotated

import typer
from typer import Argument, Option

from dawn_dist.cli.options import STORE, Json, Name, StoreUrl


def lower(
    file: Annotated[str, Argument(metavar="FILE", help="MLIR of any dialect, as text or bytecode.")],
    pipeline: Annotated[str, Option(metavar="PASSES", help="As for --pass-pipeline; builtin.module may be left out.")],
    opt: Annotated[
        str | None, Option(metavar="TOOL", help="A program like mlir-opt. Default: the built-in bindings.")
    ] = None,
    plugin: Annotated[
        list[str] | None, Option(metavar="FILE", help="Passes and patterns written in Python. Repeatable.")
    ] = None,
    no_patterns: Annotated[bool, Option("--no-patterns", help="Name no rewrite patterns, which is quicker.")] = False,
    name: Name = None,
    time_limit: Annotated[str | None, Option(metavar="TIME", help="For each pass, as in 90s.")] = None,
    memory_limit: Annotated[str | None, Option(metavar="SIZE", help="For each pass, as in 16GiB.")] = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Take any MLIR through any passes, as a run that ops, trace, passes, show, diff and serve read.

    Example: dawn lower examples/blur.mlir --pipeline lower-affine,convert-scf-to-cf --opt mlir-opt
    """
    from dawn_dist.cli import live, results
    from dawn_dist.scheduler import driver
    from dawn_dist.scheduler.lower import request

    wanted = request.make(
        file,
        pipeline,
        tool=opt,
        plugins=plugin or (),
        patterns=not no_patterns,
        name=name,
        time_limit=time_limit,
        memory_limit=memory_limit,
    )
    with live.observer() as observer:
        run = driver.lower(store, wanted, observer)
    raise typer.Exit(results.run(run, json))
