"""Turns requests for stages into cache hits or tasks, with one task in flight for a key."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from dawn_dist.artifacts import records
from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.records import Failure, Key, Record
from dawn_dist.artifacts.store import Store
from dawn_dist.frontends.deps.reads import Setup
from dawn_dist.plan.model import Digest
from dawn_dist.scheduler import diagnosis
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.scheduler.cluster.placement import Needs, Site
from dawn_dist.scheduler.executors import Executor
from dawn_dist.scheduler.process.isolation import ProcessEnvironment
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.scheduler.progress import Progress
from dawn_dist.scheduler.tasks import Chain, Done, Task, Trail, TransientFailure
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import Stage

_PAUSES = (0.5, 2.0, 5.0)
"""Seconds before each retry of a task that had a transient failure."""


@dataclass(frozen=True)
class TaskPolicy:
    """What sets `import` and `verify` apart from the other stages. The functions are called in a thread."""

    site: Site | None = None
    accept: Callable[[Record], bool] | None = None
    """A last word on a record that the store offers."""
    prepare: Callable[[Chain], tuple[Chain, Needs]] | None = None
    """Is called only for a miss."""


@dataclass(frozen=True)
class _Flight:
    trail: asyncio.Future[Trail]
    limits: Mapping[str, Limits]


@dataclass(frozen=True)
class _Miss:
    name: Digest
    whole: Chain
    hits: Trail
    rest: Chain
    needs: Needs


_PLAIN = TaskPolicy()


class TaskGraph:
    """The graph is never built whole. Each job is a coroutine that asks for a stage once it has the inputs."""

    def __init__(
        self, store: Store, executor: Executor, progress: Progress, process_environment: ProcessEnvironment
    ) -> None:
        self.store, self.executor, self.progress = store, executor, progress
        self._process_environment = process_environment
        self.code = code.current()
        self.setup = Setup.here()
        self._flights: dict[Digest, _Flight] = {}
        self._listed: set[Digest] = set()

    def key(self, stage: Stage, request: Request, site: Site | None = None) -> Key:
        return keys.key(stage, request, self.code, site.hardware if site else None)

    async def run(self, chains: Sequence[Chain], policy: TaskPolicy = _PLAIN, *, apart: bool = False) -> list[Trail]:
        """What becomes of each chain. One that another job has already asked for is only waited for.

        With `apart`, that holds only for a job with the same limits.
        """
        names = [
            records.identity((self.key(c.stages[0], c.request, policy.site), c.later, apart and c.limits))
            for c in chains
        ]
        mine = {name: chain for name, chain in zip(names, chains, strict=True) if name not in self._flights}
        self._flights.update({name: _Flight(asyncio.Future(), chain.limits) for name, chain in mine.items()})
        flights = [self._flights[name] for name in names]
        try:
            await self._fly(mine, policy, ())
        except Exception as error:
            # Other jobs may be waiting for these.
            for name, flight in zip(names, flights, strict=True):
                if name in mine and not flight.trail.done():
                    flight.trail.set_result((diagnosis.of_error(mine[name].stages[0].name, error),))
            raise
        trails = []
        for chain, flight in zip(chains, flights, strict=True):
            trail = await flight.trail
            # Another model's tighter limit must not fail this one.
            if isinstance(last := trail[-1], Failure) and last.limit and flight.limits != chain.limits:
                (trail,) = await self.run([chain], policy, apart=True)
            trails.append(trail)
        return trails

    async def _fly(
        self, chains: Mapping[Digest, Chain], policy: TaskPolicy, transients: tuple[TransientFailure, ...]
    ) -> None:
        lookups = (asyncio.to_thread(self._look_up, name, chain, policy) for name, chain in chains.items())
        missed = []
        for name, found in zip(chains, await asyncio.gather(*lookups), strict=True):
            if isinstance(found, _Miss):
                missed.append(found)
            else:
                self._land(name, found)
        # After a transient failure each chain goes alone, in case one of them was its cause.
        size = 1 if transients else self.executor.batch
        batches = (missed[start : start + size] for start in range(0, len(missed), size))
        await asyncio.gather(*(self._submit(batch, policy, transients) for batch in batches))

    def _look_up(self, name: Digest, whole: Chain, policy: TaskPolicy) -> Trail | _Miss:
        hits: Trail = ()
        chain = whole
        try:
            while record := self._hit(chain, policy):
                hits = (*hits, Done.found(record))
                if (following := chain.after(record)) is None:
                    return hits
                chain = following
            self._list_code(chain)
            rest, needs = replace(chain, kept={}), policy.site.needs if policy.site else Needs()
            if policy.prepare:
                rest, needs = policy.prepare(rest)
        except Exception as error:
            return (*hits, diagnosis.of_error(chain.stages[0].name, error))
        return _Miss(name, whole, hits, rest, needs)

    def _hit(self, chain: Chain, policy: TaskPolicy) -> Record | None:
        stage = chain.stages[0]
        if (kept := chain.kept.get(stage.name)) and (kept.key.is_edit or kept.key.inputs == chain.request.inputs):
            return kept
        try:
            record = self.store.lookup(self.key(stage, chain.request, policy.site))
            accepted = record and chain.accepts(record) and (policy.accept is None or policy.accept(record))
        except LostBlobError:
            return None
        return record if accepted else None

    def _list_code(self, chain: Chain) -> None:
        """Stores what a key's `code` is the digest of, so that `why` can name the files that changed."""
        for stage in chain.stages:
            own = (
                chain.later[stage.name].added_to(Request({}, chain.request.target))
                if stage.name in chain.later
                else None
            )
            reach = keys.reach(stage, own or chain.request)
            if (digest := self.code.digest(*reach)) not in self._listed:
                self._listed.add(digest)
                self.store.blobs.put(self.code.listing(*reach))

    async def _submit(
        self, batch: Sequence[_Miss], policy: TaskPolicy, transients: tuple[TransientFailure, ...]
    ) -> None:
        chains, damaged = tuple(miss.rest for miss in batch), frozenset(self.store.blobs.damaged)
        hardware = policy.site.hardware if policy.site else None
        task = Task(self.store.files.url, self.progress.run, chains, damaged, self._process_environment, hardware)
        needs = replace(batch[0].needs, shunned=frozenset(filter(None, (transient.node for transient in transients))))
        again, transient, tries = {}, None, len(transients)
        for miss, trail in zip(batch, await self.executor.run(task, needs), strict=True):
            if isinstance(last := trail[-1], TransientFailure):
                if tries < len(_PAUSES):
                    again[miss.name], transient = miss.whole, last
                    continue
                failure = Failure(
                    miss.rest.stages[len(trail) - 1].name, f"{last.cause}; it was tried {tries + 1} times"
                )
                trail = (*trail[:-1], failure)
            self._land(miss.name, miss.hits + trail)
        if transient:
            self.progress.retried(transient.cause)
            await asyncio.sleep(_PAUSES[tries])
            # Through the store again, which has whatever the lost task had finished.
            await self._fly(again, policy, (*transients, transient))

    def _land(self, name: Digest, trail: Trail) -> None:
        for outcome in trail:
            if isinstance(outcome, Failure):
                self.progress.executed(outcome.stage, None)
            elif isinstance(outcome, Done) and outcome.record.run == self.progress.run:
                self.progress.executed(outcome.record.key.stage, outcome.pin)
                self.store.blobs.damaged.difference_update(outcome.record.blobs if outcome.executed else ())
        if not (flight := self._flights[name]).trail.done():
            flight.trail.set_result(trail)
        # From here on the store answers for a success. A failure stays, so that it is not repeated in this run.
        if not isinstance(trail[-1], Failure):
            del self._flights[name]
