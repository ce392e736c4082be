"""What the store says about stages and jobs. Equal records have equal bytes."""

from enum import StrEnum
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from dawn_dist.artifacts.blobs import digest_of
from dawn_dist.artifacts.files import StoreError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import Digest, DType
from dawn_dist.plan.verdict import Simulation

T = TypeVar("T")

EDIT = "edit"
"""The input that is the user's text, in the key of an edited record."""
_SEAL = b',"$sha256":"'


def encode(record: object, order: Literal["deterministic"] | None = "deterministic") -> bytes:
    """With no `order`, a dict keeps its own, which is for people to read."""
    try:
        return msgspec.json.encode(record, order=order)
    except UnicodeEncodeError:
        return encode(as_utf8(record), order)


def as_utf8(record: object) -> object:
    """Python keeps each byte of a file's name that it cannot decode as a surrogate, which JSON cannot hold."""
    if isinstance(record, str):
        return record.encode(errors="backslashreplace").decode()
    if isinstance(record, dict):
        return {as_utf8(key): as_utf8(value) for key, value in record.items()}
    if isinstance(record, tuple | list):
        return [as_utf8(item) for item in record]
    return as_utf8(plain) if isinstance(plain := msgspec.to_builtins(record), dict | list | tuple) else plain


def seal(record: Struct) -> bytes:
    """For a file whose name is not its digest. The last field is the digest of the record without that field."""
    body = encode(record)
    return b'%s%s%s"}' % (body[:-1], _SEAL, digest_of(body).encode())


def unseal(data: bytes | None, kind: type[T]) -> T | None:
    """None for a file that is missing or damaged. Earlier releases wrote no digest."""
    start, field, digest = (data or b"").rpartition(_SEAL)
    if field and digest.rstrip() != b'%s"}' % digest_of(start + b"}").encode():
        return None
    return decode_or_none(data, kind)


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StoreError(f"the store holds a damaged {kind.__name__}: {error}") from None


def decode_or_none(data: bytes | None, kind: type[T]) -> T | None:
    """None for a file that is missing or damaged."""
    try:
        return None if data is None else decode(data, kind)
    except StoreError:
        return None


def identity(record: object) -> Digest:
    return digest_of(encode(record))


class Key(Struct, frozen=True):
    """All that decides a stage's output, by name, so that two keys can be compared to see what changed."""

    stage: str
    inputs: dict[str, Digest]
    options: dict[str, str]
    target: Target | None
    code: Digest
    """Of a listing of Dawn's files with their digests. The listing is a blob, which only `why` reads."""
    tools: dict[str, str]
    hardware: str | None = None
    """Only the key of a measurement names hardware."""

    @property
    def is_edit(self) -> bool:
        """Whether the user wrote the output. Such a record is pinned by its run, and is in no index."""
        return EDIT in self.inputs


class Record(Struct, frozen=True, omit_defaults=True):
    """One execution of a stage. The record is itself a blob, and its digest is called its pin."""

    key: Key
    parts: dict[str, Digest]
    blobs: dict[Digest, int]
    """The size of every blob that the stage put, whether a part or named inside one."""
    host: str
    started: float
    seconds: float
    run: str = ""
    """The id of the run that executed it."""
    node: str | None = None
    """The name of its node, in a cluster."""
    store_seconds: float = 0
    """The part of `seconds` that went to reading and writing blobs."""
    memory: int = 0
    """The most resident bytes that were seen. They are sampled, so a short stage has no figure."""

    def output(self, *, with_sources: bool) -> dict[str, Digest]:
        """The parts by which two executions are the same or not. An import's `reads` has file times, so never counts.

        Its `ops` say where in the user's files each op is. They change nothing that is computed, but `link` keeps them.
        """
        ignored = ("reads", "printed") if with_sources else ("reads", "printed", "ops")
        return {name: digest for name, digest in self.parts.items() if name not in ignored}


class KernelPins(Struct, frozen=True):
    """A blob that pins each kernel's records, by kernel and then by stage."""

    kernels: dict[str, dict[str, Digest]]
    attempts: dict[str, tuple[dict[str, Digest], ...]] = {}
    """For a kernel that was scheduled more than once, every attempt in order. `kernels` has the one that is used."""
    tunings: dict[str, dict[str, Digest]] = {}
    """The records that chose a kernel's tile. The candidates' own are among its attempts."""


class Status(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    VERIFIED = "verified"
    SIMULATED = "simulated"
    COMPILED = "compiled"
    FAILED = "failed"
    BLOCKED = "blocked"

    @property
    def is_final(self) -> bool:
        return self not in (Status.WAITING, Status.RUNNING)

    @property
    def is_success(self) -> bool:
        return self in ASSURANCE


ASSURANCE = (Status.COMPILED, Status.SIMULATED, Status.VERIFIED)
"""The ways in which a job succeeds, the weakest first."""


class Failure(Struct, frozen=True, omit_defaults=True):
    """Belongs to a run, and is never a cache hit."""

    stage: str
    message: str
    step: str | None = None
    kernel: str | None = None
    op: int | None = None
    """As `StageError.op` in a task's result; always an op id of the model in a job."""
    op_kind: str | None = None
    ops: tuple[int, ...] = ()
    """For a wrong result, all the ops of the launch that diverges."""
    source: str | None = None
    """`file:line` in the model's code."""
    missing: tuple[str, ...] = ()
    """All the model's ops that have no lowering."""
    wrong: bool = False
    """The program ran, and did not do what the model does."""
    unexpected: bool = False
    """The stage raised an exception that Dawn did not mean, so this is no refusal but a fault."""
    signal: str | None = None
    limit: str | None = None
    """`time` or `memory`, if the stage was stopped at that limit."""
    node: str | None = None
    output: str = ""
    """The end of what the stage's process printed, with the traceback if it was not a `StageError`."""
    started: float | None = None
    """None unless a worker executed the stage and saw it fail."""
    seconds: float = 0

    def describe(self) -> str:
        places = (
            self.step and f"step {self.step}",
            f"kernel {self.kernel}" if self.kernel and self.kernel not in self.message else None,
            f"op {self.op} {self.op_kind or ''}".strip() if self.op else None,
            self.source if self.source and self.source not in self.message else None,
            self.node and f"on {self.node}",
        )
        where = ", ".join(filter(None, places))
        return f"{self.message} [{where}]" if where else self.message


class Tuned(Struct, frozen=True):
    """What came of `--tune` for a job."""

    winners: dict[str, str | None] = {}
    """For each contraction that was timed, its tile, or None if none beat the default."""
    skipped: dict[str, str] = {}
    """Why each of the other kernels was not timed."""
    reason: str | None = None
    """Why nothing could be timed at all."""


class JobOutputs(Struct, frozen=True, omit_defaults=True):
    """What a job has in the store so far, with the figures that a listing needs so as not to read it."""

    pins: dict[str, Digest] = {}
    """The records of the stages that run for a model or a job. The Nth pass of `dawn lower` is `lower/N`."""
    kernel_pins: Digest | None = None
    dtype: DType | None = None
    launches: int = 0
    kernels: int = 0
    scalar_kernels: tuple[str, ...] = ()
    """The CPU kernels that run in every call and are not vectorised."""
    spilling_kernels: tuple[str, ...] = ()
    """The GPU kernels that run in every call and spill registers."""
    serial_kernels: tuple[str, ...] = ()
    """Those that run in every call on a GPU and do real work on one thread."""
    tuned: Tuned | None = None
    status: Status | None = None
    """This and the rest are from `verify`'s verdict."""
    reason: str | None = None
    simulation: Simulation | None = None
    max_error: float | None = None
    latency_ms: float | None = None


class Summary(Struct, frozen=True):
    """All that follows from one import for one target, so that an unchanged job is one lookup."""

    products: JobOutputs
    kernels: tuple[str, ...]
    records: tuple[Digest, ...]
    blobs: dict[Digest, int]
    """Every blob that it needs, the records among them."""


class HubPin(Struct, frozen=True):
    """The commit that a hub source stays at until it is refreshed."""

    commit: str
