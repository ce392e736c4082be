"""All the jobs of a run, model by model: one import, a runner for each target, and a retry where a blob was lost."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.records import Failure, JobOutputs, Record, Status
from dawn_dist.artifacts.runs import Job, ModelRequest, RunOptions
from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import Digest
from dawn_dist.scheduler import custom, diagnosis
from dawn_dist.scheduler.cache.imports import Import, Imported
from dawn_dist.scheduler.cluster.source_sync import Shipper
from dawn_dist.scheduler.graph import TaskGraph
from dawn_dist.scheduler.jobs import JobRunner, UnplacedError, chain_for
from dawn_dist.scheduler.lower.job import LowerRunner
from dawn_dist.scheduler.tasks import Done, Lost
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import STAGES

# Each open model holds its plans and records, so this bounds the driver's memory however large the zoo is.
_OPEN_MODELS = 256
# A blob can be lost twice in good faith, when a task that began before the damage was known does not rewrite it.
_LOSSES = 2
_PLACINGS = 4


async def build_all(
    graph: TaskGraph, order: RunOptions, models: Sequence[ModelRequest], targets: Mapping[str, Target]
) -> None:
    pending, shipper = iter(models), Shipper(graph.store.blobs)

    async def work() -> None:
        for model in pending:
            await _Build(graph, shipper, order, model, targets).run()

    await asyncio.gather(*(work() for _ in range(min(len(models), _OPEN_MODELS))))


class _Build:
    def __init__(
        self, graph: TaskGraph, shipper: Shipper, order: RunOptions, model: ModelRequest, targets: Mapping[str, Target]
    ) -> None:
        self._shipper = shipper
        self._graph, self._order, self._model, self._targets = graph, order, model, targets

    async def run(self) -> None:
        losses: Counter[Digest] = Counter()
        refresh = self._order.refresh
        while self._unfinished():
            errors = await self._attempt(refresh)
            refresh = False
            for digest in {error.digest for error in errors}:
                losses[digest] += 1
                self._graph.store.blobs.distrust([digest])
                self._graph.progress.observer.note("blob lost", model=self._model.name, blob=digest)
                if losses[digest] > _LOSSES:
                    self._give_up(digest)

    async def _attempt(self, refresh: bool) -> list[LostBlobError]:
        if self._model.lowering:
            return await self._lower()
        for job in self._unfinished():
            self._update(job, status=Status.RUNNING, stage="import", resolved=self._targets[job.target])
        try:
            imported = await self._import(refresh)
        except LostBlobError as error:
            return [error]
        except UsageError:  # The run is set up wrongly, as when Ray cannot start, and no model would fare better.
            raise
        except Exception as error:
            for job in self._unfinished():
                self._fail(job, diagnosis.of_error("import", error))
            return []
        walks = [self._walk(job, imported) for job in self._unfinished()] if imported else []
        return list(filter(None, await asyncio.gather(*walks)))

    async def _lower(self) -> list[LostBlobError]:
        try:
            await LowerRunner(self._graph, self._order, self._model).run()
        except LostBlobError as error:
            return [error]
        return []

    async def _import(self, refresh: bool) -> Done | None:
        graph, model = self._graph, self._model
        if model.refusal and not model.rerun:
            imported = Imported(Failure("import", model.refusal))
        elif model.readable:
            # The packages that its plugins use are not in the key, since the import's trace shows them.
            request = Request(custom.plugins(model).inputs, None, model.options)
            chain = chain_for(graph, self._order, model, (STAGES["import"],), request)
            imported = await Import(graph, self._shipper, model, refresh=refresh).run(chain)
        elif model.imported:
            record = await asyncio.to_thread(graph.store.pinned, model.imported, Record)
            imported = Imported(Done.found(record), model.rerun.hub_commit if model.rerun else None)
        else:
            self._block("its source cannot be reached, and was not imported before")
            return None
        outcome = imported.outcome
        if isinstance(outcome, Lost):
            raise LostBlobError(outcome.digest)
        if isinstance(outcome, Failure):
            for job in self._unfinished():
                self._fail(job, outcome)
            return None
        assert isinstance(outcome, Done)
        graph.progress.reused([outcome.pin])
        for job in self._unfinished():
            products = JobOutputs({"import": outcome.pin})
            self._update(job, hub_commit=imported.hub_commit, import_cause=imported.cause, products=products)
        return outcome

    async def _walk(self, job: Job, imported: Done) -> LostBlobError | None:
        try:
            for _ in range(_PLACINGS):
                with suppress(UnplacedError):
                    await JobRunner(self._graph, self._order, self._model, job, imported).run()
                    return None
            reached = self._graph.progress.jobs[job.model, job.target]
            self._fail(reached, Failure("verify", f"the nodes chosen for it were lost {_PLACINGS} times"))
        except LostBlobError as error:
            return error
        except UsageError:
            raise
        except Exception as error:
            reached = self._graph.progress.jobs[job.model, job.target]
            self._fail(reached, diagnosis.of_error(reached.stage or "import", error))
        return None

    def _give_up(self, digest: Digest) -> None:
        cause = "writing it again did not help" if self._model.readable else "this run does not have the model's source"
        self._block(f"blob {digest[:12]} is missing or damaged, and {cause}")

    def _unfinished(self) -> list[Job]:
        jobs = (self._graph.progress.jobs[self._model.name, target] for target in self._model.targets)
        return [job for job in jobs if not job.status.is_final]

    def _block(self, reason: str) -> None:
        for job in self._unfinished():
            self._update(job, status=Status.BLOCKED, reason=reason)

    def _fail(self, job: Job, failure: Failure) -> None:
        self._update(job, status=Status.FAILED, failure=failure)

    def _update(self, job: Job, **fields: Any) -> None:
        self._graph.progress.update(replace(job, **fields))
