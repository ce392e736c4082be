"""Progress on standard error: a live table for a terminal, and JSON lines for anything else."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import structlog
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.runs import NO_TARGET, Job, RunRequest, Snapshot
from dawn_dist.cli import terminal
from dawn_dist.scheduler.progress import Observer
from dawn_dist.stages.pipeline import LOWERING, STAGES


@contextmanager
def observer() -> Iterator[Observer]:
    """While it lasts, SIGTERM ends a run as Ctrl-C does, since that is how batch systems ask for a stop."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _Screen().shown() if sys.stderr.isatty() else nullcontext(_Log()) as watching:
        try:
            yield watching
        except KeyboardInterrupt:
            if watching.can_resume:
                watching.note("interrupted", advice="`dawn resume` goes on from here")
            raise
        finally:
            signal.signal(signal.SIGTERM, before)


class _Log(Observer):
    can_resume = False

    def __init__(self) -> None:
        processors: list[structlog.typing.Processor] = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(),
        ]
        self._log = structlog.wrap_logger(structlog.WriteLogger(sys.stderr), processors)
        self._stages: dict[tuple[str, str], str | None] = {}

    def started(self, request: RunRequest) -> None:
        self.can_resume = not any(model.lowering for model in request.models)
        self._log = self._log.bind(run=request.id)
        models = len({model.name for model in request.models})
        self._log.info("run started", name=request.order.name, parent=request.parent, models=models)

    def changed(self, job: Job) -> None:
        log = self._log.bind(model=job.model, target=job.target, stage=job.stage)
        if job.failure:
            log.error("job failed", error=job.failure.describe())
        elif job.status.is_final:
            log.info("job finished", status=job.status, reason=job.reason)
        elif self._stages.get((job.model, job.target)) != job.stage:
            self._stages[job.model, job.target] = job.stage
            log.info("stage reached")

    def note(self, event: str, **details: str) -> None:
        self._log.info(event, **details)


class _Screen(Observer):
    can_resume = False

    def __init__(self) -> None:
        self._console = terminal.console(stderr=True)
        self._jobs: dict[tuple[str, str], Job] = {}
        self._start = time.monotonic()

    @contextmanager
    def shown(self) -> Iterator["_Screen"]:
        with Live(console=self._console, get_renderable=self._render, transient=True, redirect_stdout=False):
            yield self

    def started(self, request: RunRequest) -> None:
        self.can_resume = not any(model.lowering for model in request.models)
        self._jobs = {(job.model, job.target): job for job in Snapshot.first(request).jobs}

    def changed(self, job: Job) -> None:
        self._jobs[job.model, job.target] = job

    def note(self, event: str, **details: str) -> None:
        self._console.print(terminal.text(": ".join((event, *details.values())), "dim"), soft_wrap=True)

    def _render(self) -> RenderableType:
        jobs = list(self._jobs.values())
        if not jobs:
            return ""
        finished = sum(job.status.is_final for job in jobs)
        if len(jobs) > (room := max(1, self._console.height - 3)):
            jobs = sorted(jobs, key=lambda job: job.status is not Status.RUNNING)[:room]
        rows = ((job.model, job.target, _bar(job), job.status if job.status.is_final else job.stage) for job in jobs)
        footer = f"{finished} of {terminal.count(len(self._jobs), 'job')} done, {time.monotonic() - self._start:.0f} s"
        return Group(terminal.table(("model", "target", "progress", ""), rows), Text(footer, "dim"))


def _bar(job: Job) -> Text:
    stage = "codegen" if job.stage == "tune" else job.stage
    stages = list(LOWERING if job.target == NO_TARGET else STAGES)
    passed = stages.index(stage) + job.status.is_success if stage else 0
    return Text.assemble(("━━" * passed, "red" if job.failure else "green"), ("╌╌" * (len(stages) - passed), "dim"))
