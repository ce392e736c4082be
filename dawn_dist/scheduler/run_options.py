"""From what the user asked for to the models of a run."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from dawn_dist.artifacts.records import ASSURANCE, Status
from dawn_dist.artifacts.runs import ModelRequest, Run, RunOptions, Runs
from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config import notation, user_files, zoo
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.scheduler.progress import Observer
from dawn_dist.stages.pipeline import STAGES
from dawn_dist.targets import registry


def make(
    sources: Sequence[str],
    *,
    targets: Sequence[str] = (),
    dtype: str | None = None,
    only: Sequence[str] = (),
    to: str = "verify",
    require: str | None = None,
    refresh: bool = False,
    trust: bool = False,
    tune: bool = False,
    name: str | None = None,
    time_limits: Sequence[str] = (),
    memory_limits: Sequence[str] = (),
) -> RunOptions:
    if to not in STAGES:
        raise UsageError(unknown("stage", to, STAGES))
    if require is not None and require not in ASSURANCE:
        raise UsageError(f"--require: {unknown('status', require, map(str, ASSURANCE))}")
    required = Status(require) if require else None
    if required and to not in (("link", "verify") if required is Status.COMPILED else ("verify",)):
        raise UsageError(f"--require {require} cannot be met by a run that stops after {to}")
    if tune and list(STAGES).index(to) < list(STAGES).index("codegen"):
        raise UsageError(f"--tune times machine code, so the run cannot stop after {to}")
    targets = [registry.check(target) for target in targets]
    order = RunOptions(tuple(sources), str(Path.cwd()), tuple(targets), tuple(only), to, required, refresh, name, dtype)
    seconds, memory = zoo.parse_limits("time_limit", time_limits), zoo.parse_limits("memory_limit", memory_limits)
    return replace(order, time_limits=seconds, memory_limits=memory, trust=trust, tune=tune)


def with_limits_of(order: RunOptions, other: RunOptions) -> RunOptions:
    seconds, memory = order.time_limits | other.time_limits, order.memory_limits | other.memory_limits
    return replace(order, time_limits=seconds, memory_limits=memory)


def read(order: RunOptions, runs: Runs | None = None) -> tuple[ModelRequest, ...]:
    """`runs` say which of a folder's files had a name first, where several could have it."""
    base, holder = Path(order.folder), partial(_holder, runs) if runs else None
    return tuple(
        ModelRequest(
            model.name,
            source.to_options(),
            targets,
            model.tolerance,
            tile=model.tile,
            plugins=model.plugins,
            custom=model.custom,
            time_limits=dict(model.time_limits),
            memory_limits=dict(model.memory_limits),
            refusal=model.refusal,
        )
        for model in zoo.read_models(
            order.sources,
            targets=order.targets,
            dtype=order.dtype,
            only=order.only,
            base=base,
            trust=order.trust,
            holder=holder,
        )
        for source, targets in model.imports().items()
    )


def _holder(runs: Runs, name: str, locations: Collection[str]) -> str | None:
    """The one of `locations` that was last compiled as `name`."""
    unseen = set(locations)
    for request in runs.requests():
        for model in request.models:
            location = model.options.get("location", "")
            if location in unseen and model.name == name:
                return location
            # A file has the name of its path in a folder's run, but a zoo file may have called it anything.
            if location.endswith(f"/{model.name}"):
                unseen.discard(location)
        if not unseen:
            break
    return None


def read_again(parent: Run, observer: Observer, runs: Runs | None = None) -> tuple[ModelRequest, ...]:
    """A file that is gone is made up for from the parent run. One that is there, but wrong, is an error."""
    order, before = parent.request.order, parent.request.models
    if rerun := before[0].rerun:
        return (replace(before[0], rerun=replace(rerun, begun_in=(*rerun.begun_in, parent.request.id))),)
    try:
        return read(order, runs)
    except UsageError as error:
        reachable = tuple(model.name for model in before if is_reachable(model))
        zoos = [user_files.locate(name, Path(order.folder)) for name in order.sources if not notation.is_source(name)]
        if len(reachable) == len(before) and all(path.exists() for path in zoos):
            raise
        if order.sources:
            observer.note("going on from the store", cause=str(error))
    edited: tuple[ModelRequest, ...] = ()
    with suppress(UsageError):
        edited = read(replace(order, only=reachable), runs)
    imported = {(job.model, job.target): job.products.pins.get("import") for job in parent.snapshot.jobs}
    models: list[ModelRequest] = []
    for name, its_imports in groupby(before, lambda model: model.name):
        if name in reachable:
            unedited = [replace(model, readable=True, imported=None) for model in its_imports]
            models += [model for model in edited if model.name == name] or unedited
        else:
            models += (replace(m, readable=False, imported=imported[name, m.targets[0]]) for m in its_imports)
    return tuple(models)


def is_reachable(model: ModelRequest) -> bool:
    if not model.options:  # It was a live module.
        return False
    source = Source.from_options(model.options)
    return source.kind is Kind.HUB or Path(source.location).exists()
