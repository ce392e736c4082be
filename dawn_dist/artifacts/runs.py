"""Runs: what was asked for, written first, and a snapshot of how far it has got."""

import getpass
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum

from msgspec import Struct

from dawn_dist.artifacts import records
from dawn_dist.artifacts.files import Files
from dawn_dist.artifacts.processes import Process
from dawn_dist.artifacts.records import Failure, JobOutputs, Status
from dawn_dist.errors import UsageError, unknown
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import Digest
from dawn_dist.plan.overrides import Override, UserFile

REQUEST, SNAPSHOT, LAST = "request.json", "snapshot.json", "last.json"
"""The files in a run's folder."""
INCOMPLETE = "incomplete"
"""An empty file that is there while the folder is being made or removed, when the others may rightly be missing."""

NO_TARGET = "mlir"
"""Stands for the target of a job of `dawn lower`."""

HEARTBEAT_SECONDS = 2.0
# Many beats, to allow for a slow store and for clocks that differ a little.
_SILENCE_SECONDS = 30.0
RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9]{3}[0-9a-f]{4}")
RUN_FILE = re.compile(rf"runs/({RUN_ID.pattern})/({'|'.join(map(re.escape, (REQUEST, SNAPSHOT, LAST, INCOMPLETE)))})")
_NAME = re.compile(r"[^~\x00-\x1f\x7f\ud800-\udfff]{1,100}")


class Rerun(Struct, frozen=True, omit_defaults=True):
    """Makes a job go on from the records of an earlier run."""

    stage: str
    """The first that is not taken from `before`."""
    before: JobOutputs
    target: Target | None
    kernel: str | None = None
    """The only kernel to run again."""
    edits: dict[str, Digest] | None = None
    """The pins of the records that the user's text takes the place of `stage` with, by kernel or else by stage."""
    carries: bool = False
    """Whether the later stages of `before` may be kept, if the run stops early and changes nothing."""
    hub_commit: str | None = None
    begun_in: tuple[str, ...] = ()
    """The runs that this one resumes. What they executed is not executed again."""


class Lowering(Struct, frozen=True):
    """What `dawn lower` was asked."""

    file: UserFile
    passes: tuple[str, ...]
    tool: str | None
    """None for the built-in bindings."""
    patterns: bool


class ModelRequest(Struct, frozen=True, omit_defaults=True):
    """One import of a model, with the targets that use it. A model has one for each type that it is compiled in."""

    name: str
    options: dict[str, str]
    """The options of the model's `import` stage, which say what its source is."""
    targets: tuple[str, ...]
    tolerance: float | None = None
    imported: Digest | None = None
    """The pin of the `import` record to go on from, for a model whose source is not read."""
    readable: bool = True
    tile: str | None = None
    plugins: tuple[UserFile, ...] = ()
    custom: tuple[Override, ...] = ()
    """These go before `tile`."""
    time_limits: dict[str, float] = {}
    """Seconds, by stage."""
    memory_limits: dict[str, int] = {}
    rerun: Rerun | None = None
    refusal: str | None = None
    """Why something that a folder holds cannot be imported at all."""
    lowering: Lowering | None = None

    @property
    def files(self) -> list[UserFile]:
        scripts = (override.file for override in self.custom if override.file)
        return [*self.plugins, *scripts, *([self.lowering.file] if self.lowering else [])]


class RunOptions(Struct, frozen=True, omit_defaults=True):
    """What the user asked for, from which `resume` reads the sources again."""

    sources: tuple[str, ...] = ()
    folder: str = ""
    targets: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    to: str = "verify"
    require: Status | None = None
    refresh: bool = False
    name: str | None = None
    dtype: str | None = None
    time_limits: dict[str, float] = {}
    """The limit of each stage, which takes precedence over a model's own."""
    memory_limits: dict[str, int] = {}
    edited: bool = False
    """The program comes from IR that the user wrote."""
    trust: bool = False
    """A `.pt2` file that a folder or a glob turns up may be loaded."""
    tune: bool = False


class RunRequest(Struct, frozen=True):
    id: str
    order: RunOptions
    models: tuple[ModelRequest, ...]
    parent: str | None
    user: str
    host: str
    process: Process
    started: float


class FailedStage(Struct, frozen=True):
    """An execution that left no record."""

    stage: str
    node: str | None
    started: float
    seconds: float

    @staticmethod
    def of(failure: Failure | None) -> "tuple[FailedStage, ...]":
        if failure is None or failure.started is None:
            return ()
        return (FailedStage(failure.stage, failure.node, failure.started, failure.seconds),)


class Job(Struct, frozen=True, omit_defaults=True):
    model: str
    target: str
    """The target as the user named it."""
    status: Status = Status.WAITING
    stage: str | None = None
    """The stage that it is in, or the last that it reached."""
    resolved: Target | None = None
    hub_commit: str | None = None
    products: JobOutputs = JobOutputs()
    reason: str | None = None
    failure: Failure | None = None
    failed_stages: tuple[FailedStage, ...] = ()
    """All that failed after `import`: several kernels may, and so may a candidate of tuning in a job that succeeds."""
    import_cause: str | None = None
    """Why a stored import of the same key could not be used."""
    changed: tuple[str, ...] | None = None
    """In a rerun, each `STAGE` or `STAGE/KERNEL` whose output is not what it was."""


class Counts(Struct, frozen=True):
    """Work that several jobs share counts once."""

    executed: int = 0
    cached: int = 0
    unique_kernels: int = 0
    compiled_kernels: int = 0
    retries: int = 0
    """Tasks that were sent again, after a lost node or an error of the store."""


class State(StrEnum):
    LIVE = "live"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    DEAD = "dead"
    """Its driver vanished. Never stored: a reader tells it from the heartbeat."""


class Snapshot(Struct, frozen=True):
    state: State
    heartbeat: float
    counts: Counts
    jobs: tuple[Job, ...]
    notices: tuple[str, ...] = ()
    """What befell the cluster: nodes that were refused or lost."""

    @staticmethod
    def first(request: RunRequest) -> "Snapshot":
        jobs = tuple(
            Job(model.name, target, products=JobOutputs({"import": model.imported} if model.imported else {}))
            for model in request.models
            for target in model.targets
        )
        return Snapshot(State.LIVE, request.started, Counts(), jobs)


class Run(Struct, frozen=True):
    request: RunRequest
    snapshot: Snapshot

    @property
    def state(self) -> State:
        if self.snapshot.state is not State.LIVE:
            return self.snapshot.state
        silent = time.time() - self.snapshot.heartbeat > _SILENCE_SECONDS
        return State.DEAD if silent or self.request.process.has_ended else State.LIVE

    def model_of(self, job: Job) -> ModelRequest:
        return next(model for model in self.request.models if model.name == job.model and job.target in model.targets)


def read_request(files: Files, run_id: str) -> RunRequest | None:
    request = records.unseal(files.read(f"runs/{run_id}/{REQUEST}"), RunRequest)
    return request if request and request.id == run_id else None


def read_snapshot(files: Files, run_id: str) -> Snapshot | None:
    snapshot = records.unseal(files.read(f"runs/{run_id}/{SNAPSHOT}"), Snapshot)
    if snapshot and snapshot.state is State.LIVE:
        return records.unseal(files.read(f"runs/{run_id}/{LAST}"), Snapshot) or snapshot
    return snapshot


class Runs:
    def __init__(self, files: Files) -> None:
        self._files = files

    def start(self, order: RunOptions, models: tuple[ModelRequest, ...], parent: str | None = None) -> RunRequest:
        if order.name is not None and (not _NAME.fullmatch(order.name) or RUN_ID.fullmatch(order.name)):
            raise UsageError(f"{order.name!r} cannot name a run: use 1 to 100 characters, without '~', and no run's id")
        now = datetime.now(UTC)
        run_id = f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{secrets.token_hex(2)}"
        request = RunRequest(
            run_id, order, models, parent, _user(), socket.gethostname(), Process.current(), now.timestamp()
        )
        self._files.write(f"runs/{run_id}/{INCOMPLETE}", b"")
        self._files.write(f"runs/{run_id}/{REQUEST}", records.seal(request))
        self.save(run_id, Snapshot.first(request))
        self._files.delete(f"runs/{run_id}/{INCOMPLETE}")
        return request

    def save(self, run_id: str, snapshot: Snapshot) -> None:
        """A server can carry out a write that was given up on, so a heartbeat may land after the last snapshot."""
        is_final = snapshot.state is not State.LIVE and not self._files.local
        for name in (SNAPSHOT, LAST) if is_final else (SNAPSHOT,):
            self._files.write(f"runs/{run_id}/{name}", records.seal(snapshot))

    def load(self, request: RunRequest) -> Run:
        """A run whose snapshot is missing, damaged or of other jobs is one of which nothing is known to be done."""
        snapshot = read_snapshot(self._files, request.id)
        asked = {(model.name, target) for model in request.models for target in model.targets}
        if snapshot and {(job.model, job.target) for job in snapshot.jobs} == asked:
            return Run(request, snapshot)
        return Run(request, Snapshot.first(request))

    def requests(self) -> Iterator[RunRequest]:
        """The newest first, each read only when it is asked for."""
        return filter(None, map(self._request, reversed(self._files.names("runs"))))

    def preferred(self) -> Iterator[RunRequest]:
        """This user's runs, the newest first, and then everyone else's."""
        user, others = _user(), []
        for request in self.requests():
            if request.user == user:
                yield request
            else:
                others.append(request)
        yield from others

    def find(self, spelling: str | None) -> Run:
        """The run that an id, a name or `NAME~N` means. The default is this user's latest."""
        base, tilde, back = (spelling or "").partition("~")
        if tilde and not re.fullmatch(r"\d{1,18}", back):
            raise UsageError(f"{spelling!r} is not a run: write NAME~1 for the one before NAME")
        if not tilde and (request := self._request(base)):
            return self.load(request)
        matching = (r for r in self.requests() if r.order.name == base) if base else self.preferred()
        count = 0
        for count, request in enumerate(matching, 1):
            if count > int(back or 0):
                return self.load(request)
        if count:
            raise UsageError(f"there is no run {spelling!r}: the oldest is '{base}~{count - 1}'")
        if not base:
            raise UsageError(f"the store {self._files.shown} has no runs; start one with `dawn compile`")
        raise UsageError(unknown("run", base, {name for r in self.requests() for name in (r.id, r.order.name) if name}))

    def _request(self, run_id: str) -> RunRequest | None:
        return read_request(self._files, run_id) if RUN_ID.fullmatch(run_id) else None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return str(os.getuid())
