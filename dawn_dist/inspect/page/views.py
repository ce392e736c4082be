"""What the page asks of a store."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice

from msgspec import Struct

from dawn_dist.artifacts.records import Record, Status
from dawn_dist.artifacts.runs import FailedStage, Job, Run
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from dawn_dist.inspect import artifacts, diff, jobs, lines, ops, passes, runs
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.kernels import KernelRow, kernels
from dawn_dist.inspect.lines import LANGUAGES
from dawn_dist.plan.model import Digest
from dawn_dist.plan.verdict import Verdict

_MOST_RUNS = 50


@dataclass(frozen=True)
class Query:
    store: Store
    given: Mapping[str, str]
    recent: deque[StoredJob]
    """Jobs whose plans have been decoded, which takes long for a large one. One that has moved on is not reused."""
    trust: bool = False

    def __getitem__(self, name: str) -> str:
        if name not in self.given:
            raise UsageError(f"this view needs `{name}` in its address")
        return self.given[name]

    def run(self, name: str = "run") -> Run:
        return self.store.runs.find(self.given.get(name))

    def job(self, run: str = "run") -> StoredJob:
        spelling = self.given.get(run) or self.run(run).request.id
        found = jobs.find(self.store, self["model"], self.given.get("target"), spelling)
        for stored in list(self.recent):
            if (stored.run.request.id, stored.job) == (found.run.request.id, found.job):
                stored.run = found.run
                return stored
        self.recent.append(found)
        return found


class Listed(Struct, frozen=True):
    """From a run's request alone: every view needs the list, and a large run's snapshot is slow to read."""

    run: str
    name: str | None
    parent: str | None
    edited: bool


class Span(Struct, frozen=True):
    """One execution. Its start counts from the run's."""

    node: str
    stage: str
    model: str
    target: str
    start: float
    seconds: float
    failed: bool


class Launched(Struct, frozen=True):
    kernel: str
    at_load: bool
    origins: tuple[tuple[int, ...], ...]


class Model(Struct, frozen=True):
    result: runs.Result
    ops: list[ops.OpRow]
    kernels: list[KernelRow]
    launches: list[Launched]
    kernel_ms: Mapping[str, float]
    passes: list[str]
    """Those of `dawn lower` that the job got through."""


class Text(Struct, frozen=True):
    language: str
    lines: list[tuple[str, tuple[int, ...]]]
    """The lines, stripped of their location text, each with the places that it comes from."""


def _runs(query: Query) -> list[Listed]:
    requests = islice(query.store.runs.requests(), _MOST_RUNS)
    return [Listed(request.id, request.order.name, request.parent, request.order.edited) for request in requests]


def _timeline(query: Query) -> list[Span]:
    """An execution that several jobs share counts once, and goes to the last of them."""
    store, run = query.store, query.run()

    def span(job: Job, stage: str, node: str, done: Record | FailedStage) -> Span:
        # A program that does not match its reference leaves a record of `verify` all the same.
        failed = isinstance(done, FailedStage) or (stage == "verify" and job.products.status is Status.FAILED)
        return Span(node, stage, job.model, job.target, done.started - run.request.started, done.seconds, failed)

    def pins(job: Job) -> list[Digest]:
        return [*job.products.pins.values(), *StoredJob(store, run, job).kernel_pins()]

    found = zip(run.snapshot.jobs, store.files.each(pins, run.snapshot.jobs), strict=True)
    owners = {pin: job for job, own in found for pin in own}
    done = zip(owners.values(), store.files.each(lambda pin: store.pinned(pin, Record), owners), strict=True)
    spans = [span(job, r.key.stage, r.node or r.host, r) for job, r in done if r.run == run.request.id]
    failures = {one: job for job in run.snapshot.jobs for one in (*job.failed_stages, *FailedStage.of(job.failure))}
    spans += [span(job, one.stage, one.node or run.request.host, one) for one, job in failures.items()]
    return sorted(spans, key=lambda each: each.start)


def _model(query: Query) -> Model:
    stored = query.job()
    is_planned = stored.pin("partition") is not None
    launches = ops.launches(stored.plan) if is_planned else []
    return Model(
        runs.result(stored.job, stored.run.state),
        ops.rows(stored) if stored.pin(stored.first_stage) else [],
        kernels(stored) if is_planned else [],
        [Launched(each.launch.kernel, each.at_load, each.launch.origins) for each in launches],
        stored.part("verify", "report", Verdict).kernel_ms if stored.pin("verify") else {},
        stored.passes[: len(stored.steps())],
    )


def _text(query: Query) -> Text:
    stage, part = query["stage"], query["part"]
    if (language := LANGUAGES.get((stage, part))) is None:
        raise UsageError(f"the {part} of {stage} is not code")
    stored = query.job().after(query["step"]) if "step" in query.given else query.job()
    first, *_ = artifacts.read(stored, stage, kernel=query.given.get("kernel"), part=part)
    read = lines.read(first.content.decode(errors="replace"), language)
    return Text(language, [(lines.bare(line.text, language), line.places) for line in read])


def _passes(query: Query) -> list[passes.Replay]:
    stored, kernel, op = query.job(), query.given.get("kernel"), query.given.get("op")
    chosen = ops.select(stored, op) if op else []
    if not re.fullmatch(r"[0-9]{1,9}", rewrite := query.given.get("rewrite", "0")):
        raise UsageError(f"{rewrite!r} is not the number of a rewrite")
    whole = kernel and stored.kernel(kernel)
    return list(passes.replay(stored, query["stage"], whole, chosen, trust=query.trust, rewrite=int(rewrite)))


def _text_diff(query: Query) -> list[diff.TextDiff]:
    stage = query["stage"]
    return diff.of_stages((query.job("before"), query.job()), (stage, stage), (None, None), None)


VIEWS: dict[str, Callable[[Query], object]] = {
    "/api/runs": _runs,
    "/api/run": lambda query: runs.report(query.run()),
    "/api/timeline": _timeline,
    "/api/model": _model,
    "/api/text": _text,
    "/api/passes": _passes,
    "/api/diff": lambda query: diff.of_runs(query.store, query.run("before"), query.run()),
    "/api/text-diff": _text_diff,
}
