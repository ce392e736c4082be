"""One job's way through the pipeline, from its model's import to its status."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from dawn_dist.artifacts import records
from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.records import ASSURANCE, Failure, KernelPins, Key, Record, Status, Summary, Tuned
from dawn_dist.artifacts.runs import FailedStage, Job, ModelRequest, RunOptions
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Kernel, Plan
from dawn_dist.plan.model import Digest, OpTable, Reference
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Verdict
from dawn_dist.runtime.host import SIMULATOR
from dawn_dist.scheduler import custom, diagnosis
from dawn_dist.scheduler.cache import keys
from dawn_dist.scheduler.cache.code import PACKAGE
from dawn_dist.scheduler.cluster.placement import Site
from dawn_dist.scheduler.graph import TaskGraph, TaskPolicy
from dawn_dist.scheduler.process import limits
from dawn_dist.scheduler.rerun.parent_run import ParentRun
from dawn_dist.scheduler.tasks import Chain, Done, Forced, Lost, Outcome, Unplaced
from dawn_dist.scheduler.tuning import attempts, configurations, search
from dawn_dist.scheduler.tuning.attempts import Attempt
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import PIPELINE, STAGES, TUNING, Scope, Stage

T = TypeVar("T")


class _FailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class UnplacedError(Exception):
    """The nodes that were to verify a job are gone. A new `JobRunner` chooses others."""


def chain_for(
    graph: TaskGraph, order: RunOptions, model: ModelRequest, stages: tuple[Stage, ...], request: Request
) -> Chain:
    rerun, forced = model.rerun, None
    if rerun and rerun.edits is None:
        forced = Forced(rerun.stage, frozenset({graph.progress.run, *rerun.begun_in}))
    return Chain(stages, request, limits=limits.by_stage(order, model), forced=forced)


class JobRunner:
    """Raises `LostBlobError` if an input turns out to be gone. A new runner then finds its producer to be a miss."""

    def __init__(self, graph: TaskGraph, order: RunOptions, model: ModelRequest, job: Job, imported: Done) -> None:
        assert job.resolved is not None
        self._graph, self._store, self._order, self._model, self._job = graph, graph.store, order, model, job
        self._target: Target = job.resolved
        self._custom = custom.Custom(model, job.target, job.resolved)
        self._imported = imported
        self._parent = ParentRun(self._store, model.rerun) if model.rerun else None
        self._site: Site | None = None
        self._tunes = order.tune and not model.rerun
        self._is_repeatable = True
        """False once a candidate has failed, which like any failure is tried again in the next run."""
        self._done: list[Done] = []
        self._own_blobs: dict[Digest, int] = {}
        self._plan: Plan
        self._kernels: tuple[str, ...] = ()
        self._artifacts = {f"import.{part}": digest for part, digest in imported.record.parts.items()}
        """Named as in `Request.inputs`."""

    async def run(self) -> None:
        stages, reason = await self._stages()
        try:
            # A summary stands for what the zoo and today's Dawn would make, which a rerun need not be.
            await (self._walk(stages) if self._parent else self._run_or_recall(stages))
            # The lookups of an import and of a summary have only just seen all their blobs.
            if "link" in self._job.products.pins and (self._done or not self._model.readable):
                await asyncio.to_thread(self._check_program)
            self._job = self._finished(stages[-1].name if stages else "import", reason)
        except _FailedError as error:
            failure = error.failure
            if failure.op is not None:
                failure = diagnosis.in_model(failure, await self._read(self._imported, "ops", OpTable))
            self._job = replace(self._job, status=Status.FAILED, stage=failure.stage, failure=failure)
        job = await asyncio.to_thread(self._parent.concluded, self._job) if self._parent else self._job
        self._graph.progress.update(job)

    async def _stages(self) -> tuple[tuple[Stage, ...], str | None]:
        """The stages after `import` that will run, and why no real device will run the program."""
        stages = PIPELINE[1 : PIPELINE.index(STAGES[self._order.to]) + 1]
        if self._order.to == "verify" or self._tunes:
            self._site = await self._graph.executor.site(self._target)
        if self._order.to != "verify" or (site := self._site) is None:
            return stages, f"stopped after {self._order.to}, as asked"
        if site.hardware == SIMULATOR and self._parent and await asyncio.to_thread(self._parent.has_edited_assembly):
            return stages[:-1], "the simulator runs LLVM IR, so only a real device can check edited assembly"
        return stages if site.hardware else stages[:-1], site.reason

    async def _run_or_recall(self, stages: tuple[Stage, ...]) -> None:
        name = self._summary_key(stages)
        if summary := await asyncio.to_thread(self._summary, name):
            self._graph.progress.reused(summary.records)
            self._graph.progress.planned(self._target, summary.kernels)
            products = replace(summary.products, pins=self._job.products.pins | summary.products.pins)
            self._job = replace(self._job, products=products)
        else:
            await self._walk(stages)
            await asyncio.to_thread(self._summarise, name)

    async def _walk(self, stages: tuple[Stage, ...]) -> None:
        self._produce(dtype=(await self._read(self._imported, "reference", Reference)).dtype)
        kernel_stages = tuple(stage for stage in stages if stage.scope is Scope.KERNEL)
        for stage in stages:
            if stage.scope is not Scope.KERNEL:
                self._update(stage=stage.name)
                await self._run_stage(stage)
            elif stage is kernel_stages[0]:
                self._update(stage=stage.name)
                await self._run_kernels(kernel_stages)

    async def _run_stage(self, stage: Stage) -> None:
        inputs = {name: digest for name, digest in self._artifacts.items() if name.partition("/")[0] in stage.reads}
        chain, site = await self._chain((stage,), self._request(stage, inputs)), self._site_for(stage)
        ((outcome,),) = await self._graph.run(
            [dataclasses.replace(chain, hints=site.hints if site else {})], TaskPolicy(site)
        )
        if isinstance(result := self._take(outcome), Failure):
            raise _FailedError(result)
        self._offer(result)
        self._produce(pins=self._job.products.pins | {stage.name: result.pin})
        if stage.name == "partition":
            self._note_plan(await self._read(result, "plan", Plan))
        elif stage.name == "verify":
            self._note_verdict(await self._read(result, "report", Verdict))

    def _note_plan(self, plan: Plan) -> None:
        self._plan, self._kernels = plan, tuple(kernel.id for kernel in plan.kernels)
        self._graph.progress.planned(self._target, self._kernels)
        self._produce(launches=len(plan.load) + len(plan.call), kernels=len(plan.kernels))

    def _note_verdict(self, verdict: Verdict) -> None:
        latency = verdict.latency.median_ms if verdict.latency else None
        status = Status(verdict.status)
        self._produce(
            status=status,
            reason=verdict.reason,
            simulation=verdict.simulation,
            max_error=verdict.error,
            latency_ms=latency,
        )
        if status is Status.FAILED:
            message = verdict.reason or "the program does not match its reference"
            raise _FailedError(Failure("verify", message, kernel=verdict.kernel, ops=verdict.ops, wrong=True))

    async def _run_kernels(self, stages: tuple[Stage, ...]) -> None:
        # A rerun may have changed the kernels, and it has no zoo file in which to put that right.
        if not self._parent and (missing := self._custom.missing_kernel(self._plan)):
            advice = "an id changes with the model and the target; `dawn kernels` lists them"
            raise _FailedError(
                Failure(stages[0].name, f"the zoo file names the kernel {missing}, and there is none: {advice}")
            )
        chains = {kernel.id: await self._kernel_chain(stages, kernel) for kernel in self._plan.kernels}
        tunings = await self._tuned_before(chains)
        made = await attempts.make(self._graph, chains)
        used = {kernel: attempts.best(its_attempts) for kernel, its_attempts in made.items()}
        failures = []
        for kernel, its_attempts in made.items():
            for attempt in its_attempts:
                for outcome in attempt.trail:
                    if isinstance(result := self._take(outcome), Failure):
                        failures.append(diagnosis.in_kernel(result, kernel, self._plan))
        for kernel, found in (await self._tune(chains, used) if self._tunes and not failures else {}).items():
            made[kernel] += [new for new in found.attempts if all(new.pins != old.pins for old in made[kernel])]
            used[kernel] = found.winner[1] if found.winner else used[kernel]
            tunings |= {kernel: found.pins} if found.pins else {}
        for kernel, attempt in used.items():
            for done in (outcome for outcome in attempt.trail if isinstance(outcome, Done)):
                self._offer(done, f"/{kernel}")
        pins = KernelPins(
            {kernel: attempt.pins for kernel, attempt in used.items()},
            {kernel: tuple(attempt.pins for attempt in made[kernel]) for kernel in made if len(made[kernel]) > 1},
            tunings,
        )
        pins = await asyncio.to_thread(self._parent.attempts, pins) if self._parent else pins
        self._own_blobs[records.identity(pins)] = len(records.encode(pins))
        self._produce(kernel_pins=await asyncio.to_thread(self._store.pin, pins))
        if failures:
            raise _FailedError(failures[0])
        called = sorted({launch.kernel for launch in self._plan.call})
        reports = {kernel: report for kernel in called if (report := used[kernel].report)}
        self._produce(
            scalar_kernels=tuple(k for k, report in reports.items() if not report.gpu and not report.vectorized),
            spilling_kernels=tuple(k for k, report in reports.items() if report.gpu and report.spills),
            serial_kernels=tuple(k for k, report in reports.items() if report.gpu and report.gpu.serial),
        )

    async def _tune(self, chains: Mapping[str, Chain], defaults: Mapping[str, Attempt]) -> dict[str, search.Search]:
        assert self._site is not None
        if reason := search.obstacle(self._site):
            self._produce(tuned=Tuned(reason=reason))
            return {}
        self._update(stage="tune")
        tuner = search.Tuner(self._graph, self._site, self._take, search.untuned(self._artifacts, defaults))
        workloads = search.workloads(self._plan) | configurations.choices(self._plan, self._artifacts)
        searches = await tuner.search_all({k: (chains[k], defaults[k], workload) for k, workload in workloads.items()})
        self._is_repeatable = not any(found.met_a_failure for found in searches.values())
        self._produce(tuned=search.summary(searches))
        return searches

    async def _tuned_before(self, chains: dict[str, Chain]) -> dict[str, dict[str, Digest]]:
        """Gives a rerun's chains the tiles that had won, and returns the records that chose those."""
        if not self._parent:
            return {}
        free = {kernel for kernel, chain in chains.items() if not search.is_set_by_user(chain)}
        choices = configurations.choices(self._plan, self._artifacts)
        # A kernel's id starts its text's digest. The other configurations know nothing of an edit to that text.
        free -= {
            kernel for kernel in choices if not chains[kernel].request.inputs["partition.kernel"].startswith(kernel)
        }
        pins, tuned = await asyncio.to_thread(self._parent.tuning, free)
        winners = tuned.winners if tuned else {}
        for kernel, tile in winners.items():
            if tile and kernel not in choices:
                chains[kernel] = attempts.with_tile(chains[kernel], tile)
            elif tile and tile in choices[kernel].texts:
                chains[kernel] = choices[kernel].chain(chains[kernel], tile)
        self._produce(tuned=tuned)
        return pins

    async def _chain(self, stages: tuple[Stage, ...], request: Request, kernel: str | None = None) -> Chain:
        chain = chain_for(self._graph, self._order, self._model, stages, request)
        kept = await asyncio.to_thread(self._parent.kept, stages, kernel) if self._parent else {}
        return dataclasses.replace(chain, kept=kept)

    async def _kernel_chain(self, stages: tuple[Stage, ...], kernel: Kernel) -> Chain:
        inputs = {name: self._artifacts[f"{name}/{kernel.id}"] for name in stages[0].reads}
        additions = {stage.name: self._custom.of(stage.name, kernel) for stage in stages}
        request = additions.pop(stages[0].name).added_to(Request(inputs, self._target))
        chain = await self._chain(stages, request, kernel.id)
        return dataclasses.replace(chain, later=additions)

    def _take(self, outcome: Outcome) -> Done | Failure:
        if isinstance(outcome, Lost):
            raise LostBlobError(outcome.digest)
        if isinstance(outcome, Unplaced):
            raise UnplacedError
        if isinstance(outcome, Done):
            self._graph.progress.reused([outcome.pin])
            self._done.append(outcome)
        if isinstance(outcome, Failure):
            self._job = replace(self._job, failed_stages=(*self._job.failed_stages, *FailedStage.of(outcome)))
        assert isinstance(outcome, Done | Failure)
        return outcome

    def _offer(self, done: Done, suffix: str = "") -> None:
        """Makes a stage's parts the inputs of the stages after it."""
        stage = done.record.key.stage
        self._artifacts |= {f"{stage}.{part}{suffix}": digest for part, digest in done.record.parts.items()}

    def _check_program(self) -> None:
        """A hit on `verify` reads no weights, and a blob may have gone since a stage read or wrote it."""
        store, imported = self._store, self._imported.record
        link = store.pinned(self._job.products.pins["link"], Record)
        sizes: dict[Digest, int] = {}
        for record in (imported, *(done.record for done in self._done)):
            sizes |= record.blobs
        needed = (*store.part(link, "program", Linked).blobs(), *store.part(imported, "reference", Reference).blobs())
        if lost := store.blobs.lost({digest: sizes.get(digest) for digest in needed}):
            raise LostBlobError(lost[0])

    def _finished(self, stage: str, reason: str | None) -> Job:
        products, required = self._job.products, self._order.require
        status, reason = products.status or Status.COMPILED, "; ".join(filter(None, (products.reason, reason))) or None
        if required and ASSURANCE.index(status) < ASSURANCE.index(required):
            raise _FailedError(Failure("verify", f"it is only {status}, and {required} is required: {reason}"))
        return replace(self._job, status=status, stage=stage, reason=reason)

    def _request(self, stage: Stage, inputs: Mapping[str, Digest]) -> Request:
        tolerance = self._model.tolerance if stage.name == "verify" else None
        options = {} if tolerance is None else {"tolerance": repr(tolerance)}
        request = Request(inputs, None if stage.scope is Scope.MODEL else self._target, options)
        return self._custom.of(stage.name).added_to(request)

    def _site_for(self, stage: Stage) -> Site | None:
        return self._site if stage.name in ("verify", "tune") else None

    def _key(self, stage: Stage, request: Request) -> Key:
        return self._graph.key(stage, request, self._site_for(stage))

    def _summary_key(self, stages: tuple[Stage, ...]) -> Digest:
        """Every stage's key short of its inputs, all of which follow from the import's parts."""
        wanted = {"import.ir", *(name for stage in stages for name in stage.reads)}
        imported = {name: digest for name, digest in self._artifacts.items() if name in wanted}
        own = [self._key(stage, self._request(stage, {})) for stage in stages]
        plugins = [(f.name, f.digest) for f in self._model.plugins]
        # This module decides which attempts are made and what is warned of, so its code counts too.
        reachable = self._graph.code.digest(__name__, PACKAGE.name if plugins else None)
        used = keys.foreign(custom.plugins(self._model).added_to(Request({})))
        parts = (imported, own, self._custom.overrides, plugins, used, reachable)
        if self._tunes and self._site:
            searches = [self._key(stage, self._request(stage, {})) for stage in TUNING]
            return records.identity((*parts, searches, search.obstacle(self._site)))
        return records.identity(parts)

    def _summary(self, name: Digest) -> Summary | None:
        summary = self._store.summaries.get(name)
        return summary if summary and self._store.blobs.intact(summary.blobs) else None

    def _summarise(self, name: Digest) -> None:
        if not self._is_repeatable:
            return
        blobs, stages = dict(self._own_blobs), STAGES | {stage.name: stage for stage in TUNING}
        for done in self._done:
            key = done.record.key
            # A worker may have had other code, tools or hardware than the summary's key says.
            if not done.reusable or key != self._key(stages[key.stage], Request(key.inputs, key.target, key.options)):
                return
            blobs |= done.record.blobs | {done.pin: len(records.encode(done.record))}
        products = self._job.products
        own = replace(products, pins={stage: pin for stage, pin in products.pins.items() if stage != "import"})
        self._store.summaries.put(name, Summary(own, self._kernels, tuple(done.pin for done in self._done), blobs))

    async def _read(self, done: Done, part: str, kind: type[T]) -> T:
        return await asyncio.to_thread(self._store.part, done.record, part, kind)

    def _produce(self, **fields: Any) -> None:
        self._update(products=replace(self._job.products, **fields))

    def _update(self, **fields: Any) -> None:
        self._job = replace(self._job, **fields)
        self._graph.progress.update(self._job)
