"""What a rerun takes from the run before it, and how its own output compares."""

from collections.abc import Collection
from functools import cached_property

from msgspec.structs import replace

from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.records import JobOutputs, KernelPins, Record, Tuned
from dawn_dist.artifacts.runs import Job, Rerun
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import Digest
from dawn_dist.plan.verdict import Verdict
from dawn_dist.stages.pipeline import PIPELINE, STAGES, Scope, Stage


def kept_pin(rerun: Rerun, kernels: KernelPins, stage: Stage, kernel: str | None) -> Digest | None:
    """The record that stands for a stage, whatever the cache holds and whatever has changed in Dawn since."""
    start, edits = STAGES[rerun.stage], rerun.edits
    if stage is start and edits and (kernel or stage.name) in edits:
        return edits[kernel or stage.name]
    is_before = PIPELINE.index(stage) < PIPELINE.index(start) + (edits is not None)
    chosen = edits if edits is not None else [rerun.kernel or kernel]
    is_aside = kernel is not None and start.scope is Scope.KERNEL and kernel not in chosen
    return _pin(rerun.before, kernels, stage.name, kernel) if is_before or is_aside else None


class ParentRun:
    """The run that a rerun starts from. Its methods read the store."""

    def __init__(self, store: Store, rerun: Rerun) -> None:
        self._store, self._rerun = store, rerun

    def kept(self, stages: tuple[Stage, ...], kernel: str | None = None) -> dict[str, Record]:
        """A record that has lost a blob is left for its stage to make again, unless the user wrote it."""
        kept = {}
        for stage in stages:
            if pin := kept_pin(self._rerun, self._kernels, stage, kernel):
                record = self._store.pinned(pin, Record)
                if self._store.blobs.intact(record.blobs) or record.key.is_edit:
                    kept[stage.name] = record
        return kept

    def has_edited_assembly(self) -> bool:
        kept = (self.kept((STAGES["codegen"],), kernel) for kernel in self._kernels.kernels)
        return any(record.key.is_edit for records in kept for record in records.values())

    def attempts(self, now: KernelPins) -> KernelPins:
        """A kernel that is as it was keeps the attempts that led to it."""
        before = self._kernels
        same = {k: made for k, made in before.attempts.items() if now.kernels.get(k) == before.kernels[k]}
        return replace(now, attempts=same | now.attempts)

    def tuning(self, kernels: Collection[str]) -> tuple[dict[str, dict[str, Digest]], Tuned | None]:
        """What had been measured of these kernels. A rerun measures nothing itself."""
        pins = {kernel: its_pins for kernel, its_pins in self._kernels.tunings.items() if kernel in kernels}
        if tuned := self._rerun.before.tuned:
            winners = {kernel: tile for kernel, tile in tuned.winners.items() if kernel in kernels}
            tuned = replace(
                tuned, winners=winners, skipped={k: why for k, why in tuned.skipped.items() if k in kernels}
            )
        return pins, tuned

    def concluded(self, job: Job) -> Job:
        """If nothing changed, all that the earlier run made of the later stages still holds."""
        before, now = self._rerun.before, job.products
        kernels = self._store.kernel_pins(now)
        places = [(stage, None) for stage in now.pins] + [(s, k) for k, pins in kernels.kernels.items() for s in pins]
        places.sort(key=lambda place: list(STAGES).index(place[0]))
        pairs = {
            f"{stage}/{kernel}" if kernel else stage: (
                _pin(before, self._kernels, stage, kernel),
                _pin(now, kernels, stage, kernel),
            )
            for stage, kernel in places
        }
        outputs = {place: [self._output(pin) for pin in pins] for place, pins in pairs.items() if pins[0] != pins[1]}
        changed = tuple(place for place, (old, new) in outputs.items() if old and new and old != new)
        if not changed and not all(old and new for old, new in outputs.values()):
            return job  # There is nothing to compare some of it with.
        if changed or job.failure or "verify" in now.pins or not self._rerun.carries:
            return replace(job, changed=changed)
        merged = {k: pins | kernels.kernels.get(k, {}) for k, pins in self._kernels.kernels.items()}
        pins = KernelPins(kernels.kernels | merged, self._kernels.attempts | kernels.attempts, self._kernels.tunings)
        carried = replace(
            now,
            pins=before.pins | now.pins,
            kernel_pins=self._store.pin(pins) if pins.kernels else None,
            launches=now.launches or before.launches,
            kernels=now.kernels or before.kernels,
            tuned=before.tuned,
        )
        return replace(job, changed=(), products=carried)

    def _output(self, pin: Digest | None) -> object:
        """A stage's output without its latency, which is never the same twice."""
        if pin is None:
            return None
        try:
            record = self._store.pinned(pin, Record)
            if record.key.stage != "verify":
                # A program that is carried over must not name source lines that have moved.
                return record.output(with_sources=True)
            verdict = self._store.part(record, "report", Verdict)
        except LostBlobError:
            return None
        return verdict.status, verdict.error

    @cached_property
    def _kernels(self) -> KernelPins:
        return self._store.kernel_pins(self._rerun.before)


def _pin(products: JobOutputs, kernels: KernelPins, stage: str, kernel: str | None) -> Digest | None:
    return kernels.kernels.get(kernel, {}).get(stage) if kernel else products.pins.get(stage)
