"""Takes a file through `parse`, and through `lower` once for each pass, so that each pass is cached or fails alone."""

import asyncio
from collections.abc import Mapping

from msgspec.structs import replace

from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.records import Failure, JobOutputs, Record, Status
from dawn_dist.artifacts.runs import NO_TARGET, Job, ModelRequest, RunOptions
from dawn_dist.frontends.deps import reads
from dawn_dist.ir.passes import pipelines
from dawn_dist.plan.model import Digest, OpTable
from dawn_dist.scheduler import custom, diagnosis
from dawn_dist.scheduler.graph import TaskGraph, TaskPolicy
from dawn_dist.scheduler.jobs import chain_for
from dawn_dist.scheduler.tasks import Done, Lost
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import LOWER, PARSE, Stage


class LowerRunner:
    """Raises `LostBlobError` if an input turns out to be gone, as `JobRunner` does."""

    def __init__(self, graph: TaskGraph, order: RunOptions, model: ModelRequest) -> None:
        assert model.lowering is not None
        self._graph, self._order, self._model, self._lowering = graph, order, model, model.lowering
        self._job = Job(model.name, NO_TARGET, Status.RUNNING)

    async def run(self) -> None:
        lowering = self._lowering
        parsed = last = await self._run(
            PARSE, PARSE.name, {"source": lowering.file.digest}, {"file": lowering.file.path}
        )
        if isinstance(parsed, Failure):
            return self._update(status=Status.FAILED, failure=replace(parsed, step=None))
        for number, one in enumerate(lowering.passes, 1):
            assert isinstance(last, Record)
            inputs = {"ir": last.parts["generic"], **custom.plugins(self._model).inputs}
            options = {"pass": one} | ({"patterns": "named"} if lowering.patterns else {})
            if isinstance(last := await self._run(LOWER, f"{LOWER.name}/{number}", inputs, options), Failure):
                table = await asyncio.to_thread(self._graph.store.part, parsed, "ops", OpTable)
                failure = diagnosis.in_model(replace(last, step=pipelines.name(one)), table)
                return self._update(status=Status.FAILED, failure=failure)
        return self._update(status=Status.COMPILED, reason="it went through every pass, and nothing ran it")

    async def _run(
        self, stage: Stage, pin: str, inputs: Mapping[str, Digest], options: dict[str, str]
    ) -> Record | Failure:
        self._update(stage=stage.name)
        request = Request(inputs, None, options | ({"tool": self._lowering.tool} if self._lowering.tool else {}))
        chain = chain_for(self._graph, self._order, self._model, (stage,), request)
        ((outcome,),) = await self._graph.run([chain], TaskPolicy(accept=self._is_fresh))
        if isinstance(outcome, Lost):
            raise LostBlobError(outcome.digest)
        if isinstance(outcome, Failure):
            return outcome
        assert isinstance(outcome, Done)
        self._graph.progress.reused([outcome.pin])
        self._update(products=JobOutputs(self._job.products.pins | {pin: outcome.pin}))
        return outcome.record

    def _is_fresh(self, record: Record) -> bool:
        change = reads.changed(self._graph.store.part(record, "reads", reads.Reads), [self._graph.setup])
        if change and not self._job.import_cause:
            self._job = replace(self._job, import_cause=change)
            self._graph.progress.observer.note("lowering again", model=self._model.name, cause=change)
        return not change

    def _update(self, **fields: object) -> None:
        self._job = replace(self._job, **fields)
        self._graph.progress.update(self._job)
