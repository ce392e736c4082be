"""The commands that take what a run left in the store, and list, print, time or export it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dawn_dist.cli import completion, running
from dawn_dist.cli.options import (
    STORE,
    Address,
    After,
    InRun,
    Json,
    Kernel,
    Model,
    Part,
    RunOption,
    StoreUrl,
    Target,
    Trust,
    Wait,
    WhichRun,
    find_compiled,
    find_job,
    one_run,
)


def runs(
    limit: Annotated[int, Option(min=1, metavar="N", help="How many to list.")] = 30,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """List the runs in the store, the newest first.

    Example: dawn runs --store s3://bucket/dawn
    """
    from dawn_dist.artifacts.store import Store
    from dawn_dist.cli import results
    from dawn_dist.inspect.runs import listings

    results.runs(listings(Store.open(store), limit), json)


def status(run: WhichRun = None, named: RunOption = None, store: StoreUrl = STORE, json: Json = False) -> None:
    """Show how a run ended, or how far it has got.

    Example: dawn status nightly~1
    """
    from dawn_dist.artifacts.store import Store
    from dawn_dist.cli import results

    raise typer.Exit(results.run(Store.open(store).runs.find(one_run(run, named)), json))


def show(
    model: Model,
    stage: Annotated[
        str | None,
        Argument(metavar="[STAGE]", help="Without it, lists what is stored.", autocompletion=completion.stages),
    ] = None,
    kernel: Kernel = None,
    op: Annotated[
        str | None, Option("--op", metavar="OP", help="Only its lines. An id, a name, a module's path or file.py:line.")
    ] = None,
    part: Part = None,
    attempt: Annotated[
        int | None, Option(min=1, metavar="N", help="If it spilled or was tuned. Default: the one in use.")
    ] = None,
    step: After = None,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Print what a stage left in the store.

    Example: dawn show minilm codegen --kernel 3fa2
    """
    from dawn_dist.cli import results
    from dawn_dist.inspect import artifacts

    if stage is None and (part or op is not None):
        raise typer.BadParameter("--part and --op need a STAGE, as in `dawn show MODEL linalg --op 7`")
    stored = find_job(store, model, target, run, step)
    if attempt:
        stored = stored.at(attempt, stored.kernel(kernel) if kernel else None)
    if stage is None:
        results.listing(stored, artifacts.listing(stored, kernel), json)
    else:
        results.texts(stored, artifacts.read(stored, stage, kernel=kernel, part=part, op=op), json, headed=not kernel)


def kernels(
    model: Model, target: Target = None, run: InRun = None, store: StoreUrl = STORE, json: Json = False
) -> None:
    """List a model's kernels, with their classes, registers and spills, and on a GPU their memory and tiles.

    Example: dawn kernels minilm
    """
    from dawn_dist.cli import results
    from dawn_dist.inspect.kernels import kernels

    stored = find_compiled(store, model, target, run)
    results.kernels(stored, kernels(stored), json)


def why(model: Model, target: Target = None, run: InRun = None, store: StoreUrl = STORE, json: Json = False) -> None:
    """Say why a model's stages ran again, and what would make them run now.

    Example: dawn why minilm
    """
    from dawn_dist.cli import results
    from dawn_dist.inspect.why import why

    stored = find_job(store, model, target, run)
    results.reasons(stored, why(stored), json)


def bench(
    model: Model,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="S", help="How long to keep calling.")] = 3.0,
    threads: Annotated[int | None, Option(metavar="N", help="Default: every CPU that this process may use.")] = None,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    address: Address = None,
    wait: Wait = None,
    json: Json = False,
) -> None:
    """Time a model's program on this machine, or on a cluster's node that can run it.

    Example: dawn bench minilm --threads 1
    """
    from dawn_dist.cli import results
    from dawn_dist.inspect.bench import bench

    stored = find_compiled(store, model, target, run)
    with running.context(address, wait) as context:
        timed = bench(stored, seconds=seconds, threads=threads, cluster=context.cluster())
    results.benchmark(stored, timed, json)


def export(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")],
    force: Annotated[bool, Option("--force", help="Even if the job failed, so that its answers may be wrong.")] = False,
    target: Target = None,
    run: InRun = None,
    store: StoreUrl = STORE,
    json: Json = False,
) -> None:
    """Write a program and its weights to one file, for dawn_dist.load.

    Example: dawn export minilm -o minilm.dawn
    """
    from dawn_dist.cli import results
    from dawn_dist.inspect import programs

    stored = find_compiled(store, model, target, run)
    if not run:
        programs.check_not_renamed(stored)
    results.exported(stored, programs.export(stored, output, force=force), json)


def serve(
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="With 0, any that is free.")] = 8642,
    trust: Trust = False,
    store: StoreUrl = STORE,
) -> None:
    """Show the store as a web page, on this machine only, to whoever has the address that it prints.

    Example: dawn serve --store s3://bucket/dawn
    """
    from dawn_dist.artifacts.store import Store
    from dawn_dist.inspect.page.server import Server

    with Server(Store.open(store), port, trust=trust) as server:
        print(server.url, flush=True)
        server.serve_forever()
