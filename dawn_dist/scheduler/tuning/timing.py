"""Times a stored program on a node of a cluster that can run it."""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.records import Failure
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import Digest
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.scheduler.executors import Executor
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.scheduler.tasks import Chain, Done, Lost, Task, TransientFailure
from dawn_dist.stages.bench import Timing
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import BENCH


def on_node(
    store: Store, executor: Executor, inputs: Mapping[str, Digest], target: Target, seconds: float, threads: int | None
) -> tuple[Timing, str | None]:
    """The timing, and the name of the node. It has the cores or the device to itself."""

    async def main(token: str) -> tuple[Timing, str | None]:
        with closing(executor):
            await executor.open(store.files, token, ())
            site = await executor.site(target)
            if site.reason:
                raise UsageError(f"nothing can be timed: {site.reason}")
            if threads and site.threads and not 1 <= threads <= site.threads:
                raise UsageError(f"--threads must be from 1 to {site.threads}, the cores that a matching node has")
            hints = replace(site, threads=threads or site.threads).hints
            request, limits = Request(inputs, target, {"seconds": str(seconds)}), Limits(Limits.seconds + seconds)
            chain = Chain((BENCH,), request, hints, {BENCH.name: limits})
            ((outcome,),) = await executor.run(Task(store.files.url, "", (chain,), hardware=site.hardware), site.needs)
        match outcome:
            case Done(record):
                return store.part(record, "timing", Timing), record.node
            case Lost(digest):
                raise LostBlobError(digest)
            case Failure():
                raise ProgramError(outcome.describe())
        raise ProgramError(
            outcome.cause if isinstance(outcome, TransientFailure) else "the node that could run it was lost"
        )

    with store.leases.held() as lease:
        return asyncio.run(main(lease.name))
