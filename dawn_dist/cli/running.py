"""The commands that start a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dawn_dist.cli import completion, triaging
from dawn_dist.cli.options import (
    STORE,
    Address,
    Expect,
    InRun,
    Json,
    MemoryLimit,
    Model,
    Name,
    RunOption,
    StoreUrl,
    Target,
    TimeLimit,
    To,
    Wait,
    WhichRun,
    distinct_keys,
    find_compiled,
    one_run,
)

if TYPE_CHECKING:
    from dawn_dist.scheduler.driver import RunContext

Require = Annotated[str | None, Option(metavar="STATUS", help="Fail a job on anything less.")]


def compile_(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE", help="A zoo file, a model file, a folder, a glob or hf:org/name.")
    ],
    target: Annotated[
        list[str] | None,
        Option(metavar="T", help="Replaces the zoo's targets. Repeatable.", autocompletion=completion.targets),
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="f32, f16 or bf16. Replaces the zoo's, for every target.")
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Only models with such names. Repeatable.")] = None,
    to: To = "verify",
    name: Name = None,
    require: Require = None,
    refresh: Annotated[bool, Option("--refresh", help="Import again, and move hub branches to their heads.")] = False,
    trust: Annotated[bool, Option("--trust", help="Load the .pt2 files in a folder, which can run code.")] = False,
    tune: Annotated[bool, Option("--tune", help="Time each contraction's tiles, and use the fastest.")] = False,
    expect: Expect = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    store: StoreUrl = STORE,
    address: Address = None,
    wait: Wait = None,
    json: Json = False,
) -> None:
    """Compile and verify models, reusing all that the store has.

    Example: dawn compile zoo.toml --only 'bert*' --target cpu:aarch64
    """
    from dawn_dist.scheduler import driver, run_options

    known = triaging.read_known(expect)
    order = run_options.make(
        sources,
        targets=target or (),
        dtype=dtype,
        only=only or (),
        to=to,
        require=require,
        refresh=refresh,
        trust=trust,
        tune=tune,
        name=name,
        time_limits=time_limit or (),
        memory_limits=memory_limit or (),
    )
    with context(address, wait) as where:
        run = driver.compile_zoo(store, order, where)
    raise typer.Exit(triaging.conclude(run, known, json))


def resume(
    run: WhichRun = None,
    named: RunOption = None,
    expect: Expect = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    store: StoreUrl = STORE,
    address: Address = None,
    wait: Wait = None,
    json: Json = False,
) -> None:
    """Finish a failed or interrupted run, reading its sources again.

    Example: dawn resume nightly --time-limit codegen=10m
    """
    from dawn_dist.scheduler import driver, run_options

    known = triaging.read_known(expect)
    limits = run_options.make((), time_limits=time_limit or (), memory_limits=memory_limit or ())
    with context(address, wait) as where:
        child = driver.resume(store, one_run(run, named), limits, where)
    raise typer.Exit(triaging.conclude(child, known, json))


def rerun(
    model: Model,
    start: Annotated[
        str,
        Option(
            "--from",
            metavar="STAGE",
            help="The stage to execute again, or that --ir is for.",
            autocompletion=completion.stages,
        ),
    ],
    to: To = "verify",
    kernel: Annotated[str | None, Option(metavar="K", help="Only this kernel: its id, or the start of it.")] = None,
    ir: Annotated[
        Path | None, Option("--ir", metavar="FILE", help="What `dawn show MODEL STAGE` printed, edited.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="tile, script, STAGE.last, plugin, ... Repeatable.")
    ] = None,
    target: Target = None,
    run: InRun = None,
    name: Name = None,
    require: Require = None,
    time_limit: TimeLimit = None,
    memory_limit: MemoryLimit = None,
    store: StoreUrl = STORE,
    address: Address = None,
    wait: Wait = None,
    json: Json = False,
) -> None:
    """Run a stage again from the store, or go on from IR that you edited.

    Example: dawn rerun minilm --from schedule --kernel 3fa2 --ir edited.mlir
    """
    from dawn_dist.cli import results
    from dawn_dist.scheduler import driver, run_options
    from dawn_dist.scheduler.rerun import reruns

    order = run_options.make(
        (), to=to, require=require, name=name, time_limits=time_limit or (), memory_limits=memory_limit or ()
    )
    stored = find_compiled(store, model, target, run)
    wanted = reruns.RerunRequest(start, order, stored.kernel(kernel) if kernel else None, ir, distinct_keys(settings))
    with context(address, wait) as where:
        child = driver.rerun(stored.store, stored.run, stored.job, wanted, where)
    raise typer.Exit(results.run(child, json))


@contextmanager
def context(address: str | None, wait: str | None) -> Iterator["RunContext"]:
    from dawn_dist import quantities
    from dawn_dist.cli import live
    from dawn_dist.errors import UsageError
    from dawn_dist.scheduler.driver import RunContext

    try:
        seconds = quantities.parse_seconds(wait or "0")
    except UsageError as error:
        raise UsageError(f"--wait: {error}") from None
    with live.observer() as observer:
        yield RunContext(observer, address, seconds)
