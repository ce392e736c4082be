"""Writes a folder in which a failed job fails again, from as little as will do."""

import shlex
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace as changed
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dawn_dist import __version__
from dawn_dist.artifacts.records import Failure, Record
from dawn_dist.artifacts.runs import Counts, Snapshot, State
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from dawn_dist.inspect import cases, ops
from dawn_dist.inspect.cases import Case
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan import measured, shapes
from dawn_dist.scheduler.process import limits
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import PIPELINE, STAGES, Scope

_CUT = changed(STAGES["linalg"], name="cut", module="dawn_dist.stages.cut")
_Texts = dict[str, bytes]
_SOME_COUNT = 37
"""Stands in for a data-dependent size, which has no example."""


class Written(Struct, frozen=True):
    folder: str
    command: str
    files: tuple[str, ...]
    has_weights: bool
    lines_before: int | None
    """The length of the IR before it was reduced."""
    lines: int | None


def write(stored: StoredJob, folder: Path) -> Written:
    job = stored.job
    if job.failure is None:
        raise UsageError(
            f"{job.model} is {job.status} in run {stored.run.request.id}, so there is no failure to repeat"
        )
    if job.failure.stage == "import":
        raise UsageError(
            f"{job.model} failed in import, before there was any IR; `dawn rerun --from import` repeats that"
        )
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        written = _write(stored, job.failure, folder)
        (folder / "README").write_text(_readme(stored, job.failure, written.command))
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from None
    return replace(written, files=tuple(sorted(path.name for path in folder.iterdir())))


def _write(stored: StoredJob, failure: Failure, folder: Path) -> Written:
    for case, texts in _starts(stored, failure):
        found = cases.attempt(case, texts)
        # A kernel alone words its wrong result in its own way.
        is_wrong = found is not None and (found.stage, found.step, failure.stage) == ("verify", "compare", "verify")
        if found and (is_wrong or cases.is_alike(failure, found)):
            case, main = replace(case, failure=replace(found, output="")), STAGES[case.first].reads[0]
            least = _reduced(case, texts, main)
            cases.write(folder, case, least)
            before, after = (len(each[main].splitlines()) for each in (texts, least))
            return Written(str(folder), "dawn repro --replay .", (), False, before, after)
    has_weights = failure.stage == "verify"
    copy_job(stored, Store.create(str(folder / "store")), has_weights)
    run = stored.run.request
    words = [
        "dawn",
        "rerun",
        stored.job.model,
        "--from",
        failure.stage,
        "--store",
        "store",
        "--run",
        run.order.name or "repro",
    ]
    return Written(str(folder), shlex.join(words), (), has_weights, None, None)


def _starts(stored: StoredJob, failure: Failure) -> Iterator[tuple[Case, _Texts]]:
    """The earliest stage first, since a fix to Dawn may be anywhere after it. A later one keeps a user's edit."""
    kernel, stage = failure.kernel, STAGES[failure.stage]
    if kernel:
        firsts = [s for s in PIPELINE[: PIPELINE.index(stage) + 1] if s.scope is Scope.KERNEL]
    else:
        firsts = [stage] if stage.name in ("linalg", "partition") else []
    allowed = limits.by_stage(stored.run.request.order, stored.model).get(stage.name, Limits())
    requests = {each.name: stored.request(each.name, kernel) for each in firsts}
    options = {name: dict(request.options) for name, request in requests.items()}
    custom = {n: d for name, r in requests.items() for n, d in r.inputs.items() if n not in STAGES[name].reads}
    dims: tuple[int, ...] = ()
    if kernel:
        launch = next(each.launch for each in ops.launches(stored.plan) if each.launch.kernel == kernel)
        examples = stored.plan.signature.example_sizes | dict.fromkeys(measured.among(*launch.dims), _SOME_COUNT)
        dims = tuple(shapes.evaluate(size, examples) for size in launch.dims)
    for first in firsts:
        limited, versions = (allowed.seconds, allowed.memory), _versions(stored)
        case = Case(first.name, failure, stored.job.resolved, options, dims, *limited, versions, tuple(custom))
        inputs = {name: stored.input(name, kernel) for name in cases.needs(first.name, stage.name)} | custom
        yield case, {name: stored.store.blobs.get(digest) for name, digest in inputs.items()}


def _reduced(case: Case, texts: _Texts, main: str) -> _Texts:
    """Halves its way to the earliest op that the failure can end with, and then the latest that it can start with."""
    given = {"ir": texts[main]} | ({"signature": b""} if "import.signature" in texts else {})
    counted = (
        cases.apply(_CUT, given, Request({}), Limits()) if case.first in ("linalg", "partition", "schedule") else None
    )
    if not isinstance(counted, dict) or case.failure.limit == "time":
        return texts
    least = texts

    def fails(first: int, last: int) -> bool:
        nonlocal least
        made = cases.apply(_CUT, given, Request({}, None, {"first": str(first), "last": str(last)}), Limits())
        if isinstance(made, Failure):
            return False
        trial = texts | {main: made["ir"]} | ({"import.signature": made["signature"]} if "signature" in made else {})
        if is_alike := cases.is_alike(case.failure, cases.attempt(case, trial)):
            least = trial
        return is_alike

    # The whole is known to fail, so each search leaves it out and ends there if nothing less does.
    last = bisect_left(range(int(counted["count"]) - 1), True, key=lambda end: fails(0, end))
    bisect_left(range(last), True, key=lambda length: fails(last - length, last))
    return least


def copy_job(stored: StoredJob, copy: Store, with_tensors: bool) -> None:
    store, job, request = stored.store, stored.job, stored.run.request
    pins = [*job.products.pins.values(), *stored.kernel_pins()]
    needed = {*pins, *filter(None, [job.products.kernel_pins]), *(file.digest for file in stored.model.files)}
    for record in (store.pinned(pin, Record) for pin in pins):
        needed.update(record.blobs if with_tensors or record.key.stage != "import" else record.parts.values())
    for digest in needed:
        copy.blobs.put(store.blobs.get(digest))
    model = replace(stored.model, targets=(job.target,), rerun=None, imported=None)
    started = copy.runs.start(replace(request.order, name=request.order.name or "repro"), (model,))
    copy.runs.save(started.id, Snapshot(State.FINISHED, started.started, Counts(), (job,)))


def _versions(stored: StoredJob) -> dict[str, str]:
    """The versions of the tools that made the run's records."""
    kernel = stored.job.failure.kernel if stored.job.failure else None
    owners = ((stage.name, kernel if stage.scope is Scope.KERNEL else None) for stage in PIPELINE)
    keys = [stored.record(*owner).key for owner in owners if stored.pin(*owner)]
    return {"dawn-dist": __version__} | {tool: v for key in keys for tool, v in key.tools.items()}


def _readme(stored: StoredJob, failure: Failure, command: str) -> str:
    versions = "".join(f"    {tool} {version}\n" for tool, version in _versions(stored).items())
    return (
        f"{stored.job.model} for {stored.job.target} failed in {failure.stage}: {failure.describe()}\n\n"
        f"To see it again, run this in this folder:\n\n    {command}\n\nIt happened with:\n\n{versions}"
    )
