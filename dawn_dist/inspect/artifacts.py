"""What a job's stages left in the store, whole or cut down to one op."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from dawn_dist.artifacts.records import Record
from dawn_dist.errors import UsageError, unknown
from dawn_dist.inspect import lines, ops
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.lines import LANGUAGES
from dawn_dist.plan.frames import PRINTED
from dawn_dist.stages.pipeline import LOWER, PIPELINE, Scope, Stage

_OF_SOME = (PRINTED, "ttir", "ttgir")
_COMMENTS = {("llvm", "ir"): ";", ("codegen", "assembly"): "#"}


class Entry(Struct, frozen=True):
    """One part of one stage, over all the job's kernels if each has its own."""

    stage: str
    part: str
    count: int
    size: int


class Artifact(Struct, frozen=True):
    stage: str
    part: str
    kernel: str | None
    content: bytes

    @property
    def is_binary(self) -> bool:
        return self.part == "binary"

    @property
    def is_json(self) -> bool:
        return self.part not in ("ir", "ttir", "ttgir", "kernel", "dialect", "assembly", "binary", "generic", "printed")

    @property
    def heading(self) -> str:
        """A comment, in the artifact's own language, that names its kernel."""
        return f"{_COMMENTS.get((self.stage, self.part), '//')} kernel {self.kernel}"


def listing(stored: StoredJob, kernel: str | None = None) -> list[Entry]:
    only = stored.kernel(kernel) if kernel else None
    sizes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for stage in stored.stages.values():
        for _, record in _records(stored, stage, only):
            for name, digest in record.parts.items():
                part, _, its_kernel = name.partition("/")
                if not (only and its_kernel) or its_kernel == only:
                    sizes[stage.name, part].append(record.blobs.get(digest, 0))
    order = [(stage.name, part) for stage in stored.stages.values() for part in stage.writes]
    return [Entry(*name, len(sizes[name]), sum(sizes[name])) for name in order if name in sizes]


def read(
    stored: StoredJob, stage_name: str, *, kernel: str | None = None, part: str | None = None, op: str | None = None
) -> list[Artifact]:
    """One artifact, or one for each kernel. With `op`, only the lines that came from the ops that it names."""
    stage = stored.stage(stage_name)
    if stored.step and stage is not LOWER:
        raise UsageError(f"--step is for lower, and {stage.name} has no passes")
    part = part or stage.writes[0]
    if part not in stage.writes:
        raise UsageError(f"{stage.name}: {unknown('part', part, stage.writes)}")
    if op is not None and (stage.name, part) not in LANGUAGES:
        raise UsageError(f"--op needs code, which the {part} of {stage.name} is not")
    if stored.attempt and (stage.scope is not Scope.KERNEL or stage not in PIPELINE):
        repeated = ", ".join(each.name for each in PIPELINE if each.scope is Scope.KERNEL)
        raise UsageError(f"{stage.name} runs only once; --attempt is for {repeated}")
    if kernel and stage.scope is not Scope.KERNEL and part != "kernel":
        raise UsageError(f"the {part} of {stage.name} is for the whole model; leave out --kernel")
    artifacts = list(_whole(stored, stage, part, stored.kernel(kernel) if kernel else None))
    if len(artifacts) > 1 and artifacts[0].is_binary:
        raise UsageError("each kernel has its own binary; choose one with --kernel")
    return artifacts if op is None else _slices(stored, artifacts, op)


def _records(stored: StoredJob, stage: Stage, only: str | None) -> list[tuple[str | None, Record]]:
    owners: list[str | None] = [None]
    if stage.scope is Scope.KERNEL:
        owners = [k.id for k in stored.plan.kernels if only in (None, k.id)] if stored.pin("partition") else []
    return [(owner, stored.record(stage.name, owner)) for owner in owners if stored.pin(stage.name, owner)]


def _whole(stored: StoredJob, stage: Stage, part: str, only: str | None) -> Iterator[Artifact]:
    # Asking for a record that is not there raises the error that says why.
    records = _records(stored, stage, only) or [(only, stored.record(stage.name, only))]
    # A pass may print for only some of the kernels, and only Triton's have TTIR and TTGIR.
    for kernel, record in [each for each in records if part not in _OF_SOME or part in each[1].parts] or records:
        if part == "kernel":
            names = {k.id: f"kernel/{k.id}" for k in stored.plan.kernels if only in (None, k.id)}
            yield from (
                Artifact(stage.name, part, k, stored.store.blobs.get(record.parts[n])) for k, n in names.items()
            )
        elif part in record.parts:
            yield Artifact(stage.name, part, kernel, stored.store.blobs.get(record.parts[part]))
        else:
            raise UsageError(f"the {stage.name} of {stored.job.model} has no part {part!r}")


def _slices(stored: StoredJob, artifacts: list[Artifact], spelling: str) -> list[Artifact]:
    ids, slices = {op.id for op in ops.select(stored, spelling)}, []
    for whole in artifacts:
        if wanted := ops.positions(stored.plan, ids)[whole.kernel] if whole.kernel else ids:
            read = lines.read(whole.content.decode(errors="replace"), LANGUAGES[whole.stage, whole.part])
            if content := "".join(f"{line.text}\n" for line in read if not wanted.isdisjoint(line.places)):
                slices.append(Artifact(whole.stage, whole.part, whole.kernel, content.encode()))
    return slices
