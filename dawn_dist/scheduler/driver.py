"""A run from its request to its last snapshot."""

import asyncio
import os
from collections.abc import Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from dawn_dist.artifacts.leases import LapsedError, Lease
from dawn_dist.artifacts.runs import Job, ModelRequest, Run, RunOptions, State
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.scheduler import custom, executors, run_options
from dawn_dist.scheduler.cluster import placement
from dawn_dist.scheduler.executors import Executor, InProcess, PrivateRay
from dawn_dist.scheduler.graph import TaskGraph
from dawn_dist.scheduler.lower.request import LowerRequest
from dawn_dist.scheduler.models import build_all
from dawn_dist.scheduler.process.isolation import ProcessEnvironment
from dawn_dist.scheduler.progress import Observer, Progress
from dawn_dist.scheduler.rerun import reruns

# Lookups wait on the store, not on a CPU.
_THREADS = 32
_LEASE_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class RunContext:
    """Where a run takes place, and who is told of it."""

    observer: Observer = field(default_factory=Observer)
    address: str | None = None
    wait: float = 0
    """How long an autoscaling cluster may take to add a node."""

    def cluster(self) -> Executor | None:
        return executors.on_cluster(self.address, self.wait, self.observer)


def compile_zoo(store_url: str, order: RunOptions, context: RunContext) -> Run:
    store = Store(store_url)
    check_shared(store)
    models = run_options.read(order, store.runs)
    return _drive_at(Store.create(store_url), order, models, None, context)


def lower(store_url: str, wanted: LowerRequest, observer: Observer) -> Run:
    """On this machine, which has the tool."""
    store = Store.create(store_url)
    check_shared(store)
    with _announced(store, observer):
        store.blobs.put(wanted.source)
        return _drive_at(store, wanted.order, (wanted.model,), None, RunContext(observer))


def resume(store_url: str, run: str | None, limits: RunOptions, context: RunContext) -> Run:
    """Of `limits`, only the limits count. They go before the run's own."""
    check_shared(Store(store_url))
    store = Store.open(store_url)
    with _announced(store, context.observer):
        parent = store.runs.find(run)
        if any(model.lowering for model in parent.request.models):
            advice = "repeat that command, which runs only the passes that the store lacks"
            raise UsageError(f"run {parent.request.id} is from `dawn lower`; {advice}")
        # A refresh that the parent finished need not be made twice.
        refreshed = all("import" in job.products.pins for job in parent.snapshot.jobs)
        order = replace(parent.request.order, refresh=parent.request.order.refresh and not refreshed)
        models = run_options.read_again(parent, context.observer, store.runs)
        return _drive_at(store, run_options.with_limits_of(order, limits), models, parent.request.id, context)


def rerun(store: Store, parent: Run, job: Job, wanted: reruns.RerunRequest, context: RunContext) -> Run:
    """One job needs no Ray, unless it is to run on a cluster."""
    with _announced(store, context.observer):
        order, model = reruns.make(store, parent, job, wanted)
        executor, process_environment = context.cluster() or InProcess(), ProcessEnvironment(order.folder)
        return drive(store, order, (model,), executor, parent.request.id, context.observer, process_environment)


def drive(
    store: Store,
    order: RunOptions,
    models: tuple[ModelRequest, ...],
    executor: Executor,
    parent: str | None = None,
    observer: Observer | None = None,
    process_environment: ProcessEnvironment | None = None,
) -> Run:
    """Closes `executor`. After Ctrl-C it records the run as interrupted, and raises `KeyboardInterrupt`."""
    watching = observer or Observer()

    async def main(lease: Lease) -> Run:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        with closing(executor):
            # A cluster that cannot be used is bad input, and must not leave a run that hides the last good one.
            await executor.open(store.files, lease.name, {name for model in models for name in model.targets})
            targets = _resolve(models, executor)
            custom.store_files(models, store.blobs)
            request = store.runs.start(order, models, parent)
            watching.started(request)
            progress = Progress(request, store.runs, watching, executor.notices)
            graph = TaskGraph(store, executor, progress, process_environment or ProcessEnvironment())
            with progress.recorded():
                try:
                    await asyncio.to_thread(store.blobs.begin_run)
                    await _while_leased(store, build_all(graph, order, models, targets))
                except (asyncio.CancelledError, LapsedError):
                    store.files.give_up()
                    raise
            return Run(request, progress.snapshot(State.FINISHED))

    with _announced(store, watching) as held:
        return _wait_for(main(held))


@contextmanager
def _announced(store: Store, observer: Observer) -> Iterator[Lease]:
    """No `gc` deletes anything while this lasts."""
    store.ownership.claim()
    with store.leases.held(on_wait=lambda: observer.note("waiting for gc to end")) as lease:
        yield lease


async def _while_leased(store: Store, work: Coroutine[None, None, None]) -> None:
    """Workers write under their driver's lease, so once that has lapsed they must get no more tasks."""
    task = asyncio.create_task(work)
    try:
        while not task.done():
            await asyncio.wait([task], timeout=_LEASE_POLL_SECONDS)
            store.files.check_fences()
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def _drive_at(
    store: Store, order: RunOptions, models: tuple[ModelRequest, ...], parent: str | None, context: RunContext
) -> Run:
    is_alone = len({model.name for model in models}) == 1 and not context.address
    executor = context.cluster() or (InProcess() if is_alone else PrivateRay(context.observer))
    # Ray changes its workers' variables, so an import is given the user's. They never leave this machine.
    process_environment = ProcessEnvironment(order.folder, None if executor.is_remote else dict(os.environ))
    return drive(store, order, models, executor, parent, context.observer, process_environment)


def check_shared(store: Store) -> None:
    if "memory" in store.files.protocols:
        raise UsageError("a memory:// store cannot be seen by Ray's worker processes; use a folder or an object store")


def _resolve(models: Collection[ModelRequest], executor: Executor) -> dict[str, Target]:
    """In a rerun, plain `cpu` keeps the meaning that its records have."""
    kept = {model.targets[0]: model.rerun.target for model in models if model.rerun and model.rerun.target}
    names = {name for model in models if not model.lowering for name in model.targets} - kept.keys()
    return kept | {name: placement.resolve(name, executor.machines()) for name in names}


def _wait_for(work: Coroutine[None, None, Run]) -> Run:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _wait_in_thread(work)
    # A loop of our own, so as not to replace one that the caller has set but is not running.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work)


def _wait_in_thread(work: Coroutine[None, None, Run]) -> Run:
    """A notebook already runs an event loop in this thread."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    with ThreadPoolExecutor(1) as thread:
        loop = runner.get_loop()
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.submit(runner.close)
