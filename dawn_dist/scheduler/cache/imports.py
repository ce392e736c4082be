"""A model's `import` stage, which alone depends on the world outside the store."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dawn_dist.artifacts import records
from dawn_dist.artifacts.records import Failure, HubPin, Record
from dawn_dist.artifacts.runs import ModelRequest
from dawn_dist.frontends.deps import reads
from dawn_dist.frontends.sources import SUFFIXES, Kind, Source
from dawn_dist.scheduler.cluster.placement import Needs
from dawn_dist.scheduler.cluster.source_sync import Shipper, SourceBundle, unseen, weight_files
from dawn_dist.scheduler.graph import TaskGraph, TaskPolicy
from dawn_dist.scheduler.process.child import Unshipped
from dawn_dist.scheduler.tasks import Chain, Done, Outcome

_FRAMEWORK_BYTES = 512 << 20
_COPIES = 3
"""Of its weights that an import may hold: as read, as converted, and on their way to the store."""
_ROUNDS = 256
"""Of asking the driver for files. An import stops at the first that it lacks, unless it can do without."""


@dataclass(frozen=True)
class Imported:
    outcome: Outcome
    hub_commit: str | None = None
    cause: str | None = None
    """Why the stored import could not be used."""


class Import:
    def __init__(self, graph: TaskGraph, shipper: Shipper, model: ModelRequest, *, refresh: bool) -> None:
        self._graph, self._shipper, self._model, self._refresh = graph, shipper, model, refresh
        self._source = Source.from_options(model.options)
        self._pin: HubPin | None = None
        self._stale: Record | None = None
        self._cause: str | None = None
        self._since = time.time()
        self._bundle = SourceBundle(shipper, self._source)

    async def run(self, chain: Chain) -> Imported:
        store, source = self._graph.store, self._source
        # Kept apart from the import's key, so that neither new inputs nor a new Dawn moves a branch.
        branch = records.identity((source.location, source.revision))
        if source.kind is Kind.HUB and not self._refresh:
            self._pin = await asyncio.to_thread(store.hub_pins.get, branch)
        hints = {"pinned_commit": self._pin.commit} if self._pin else {"refresh": "yes"} if self._refresh else {}
        outcome = await self._import(replace(chain, hints=hints))
        is_new = isinstance(outcome, Done) and outcome.record.run == self._graph.progress.run
        if isinstance(outcome, Done) and is_new and self._graph.executor.is_remote and source.function:
            outcome = await asyncio.to_thread(self._as_here, outcome)
        if not isinstance(outcome, Done) or source.kind is not Kind.HUB:
            return Imported(outcome, None, self._cause)
        commit = (await asyncio.to_thread(store.part, outcome.record, "reads", reads.Reads)).hub_commit
        if commit and HubPin(commit) != self._pin:
            await asyncio.to_thread(store.hub_pins.put, branch, HubPin(commit))
        return Imported(outcome, commit, self._cause)

    async def _import(self, chain: Chain) -> Outcome:
        for _ in range(_ROUNDS):
            ((outcome,),) = await self._graph.run([chain], TaskPolicy(accept=self._is_fresh, prepare=self._prepare))
            if not isinstance(outcome, Unshipped):
                return outcome
            if refusal := self._bundle.want(outcome.paths):
                return Failure("import", refusal)
            self._shipper.is_needed = True
        advice = "put its files on a file system that the workers mount"
        return Failure("import", f"it still asked for more of the driver's files after {_ROUNDS} tries; {advice}")

    def _as_here(self, done: Done) -> Done | Failure:
        """A worker that lacks one of the user's files may build another model, which would verify all the same."""
        read, node = self._graph.store.part(done.record, "reads", reads.Reads), done.record.node
        if path := unseen(read, self._since):
            advice = "reach it from __file__ or the working folder, so that it is sent, or put it on the nodes"
            return Failure(
                "import", f"it looked for {path}, which the worker does not have as it is here; {advice}", node=node
            )
        for variable in read.variables:
            if variable.by_model and self._graph.setup.differs(variable, read.salt):
                cause = f"{self._model.name} read {variable.name}, which is not what it is on the driver"
                self._graph.executor.notices.append(f"other variable: {node}: {cause}")
                self._graph.progress.observer.note("other variable", node=str(node), cause=cause)
        return done

    def _is_fresh(self, record: Record) -> bool:
        if record == self._stale:
            return False
        read = self._graph.store.part(record, "reads", reads.Reads)
        if self._refresh:
            change: str | None = "--refresh was given"
        elif self._pin and self._pin.commit != read.hub_commit:
            change = "its branch was refreshed"
        else:
            change = self._change(read)
        if change:
            self._stale, self._cause = record, change
            self._bundle.expect(read.shipped)
            if not self._refresh:
                self._graph.progress.observer.note("importing again", model=self._model.name, cause=change)
        return not change

    def _change(self, read: reads.Reads) -> str | None:
        """Files are the driver's. Packages and variables are those of a machine that could run the import."""
        return reads.changed(read, [machine.setup or self._graph.setup for machine in self._graph.executor.machines()])

    def _prepare(self, chain: Chain) -> tuple[Chain, Needs]:
        if self._graph.executor.is_remote and (self._source.kind is not Kind.HUB or self._source.examples):
            chain = replace(chain, hints={**chain.hints, **self._bundle.hints()})
        memory = max(_FRAMEWORK_BYTES + _COPIES * self._size(), self._stale.memory if self._stale else 0)
        limit = chain.limits["import"].memory if "import" in chain.limits else None
        return chain, Needs(memory=min(memory, limit or memory))

    def _size(self) -> int:
        """Of the model's weights, as far as that is known before it is loaded."""
        source = self._source
        if self._stale:
            return sum(self._stale.blobs.values())
        if source.kind is Kind.CHECKPOINT:
            with suppress(OSError):
                return sum(path.stat().st_size for path in weight_files(Path(source.location)))
        if source.kind in SUFFIXES.values():
            with suppress(OSError):
                return Path(source.location).stat().st_size
        if source.kind is Kind.HUB:
            with suppress(ImportError):
                from dawn_dist.frontends.hub import download

                return download.weights_size(source.location, self._pin.commit if self._pin else source.revision)
        return 0
