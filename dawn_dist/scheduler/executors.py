"""Where tasks run: in this process's own children, on a private Ray, or on a cluster."""

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from dawn_dist import quantities
from dawn_dist.artifacts.files import Files
from dawn_dist.errors import DawnError, UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.overrides import PLUGIN
from dawn_dist.runtime import host
from dawn_dist.scheduler.cache import code
from dawn_dist.scheduler.cluster import placement
from dawn_dist.scheduler.cluster.node_probe import Machine, NodeRequirements
from dawn_dist.scheduler.cluster.placement import Needs, Node, Site
from dawn_dist.scheduler.process import process_pool, worker
from dawn_dist.scheduler.progress import Observer
from dawn_dist.scheduler.tasks import Chain, Task, Trail
from dawn_dist.stages.pipeline import PIPELINE
from dawn_dist.targets import registry

if TYPE_CHECKING:
    from dawn_dist.scheduler.cluster.dispatcher import Dispatcher

# Each child of `InProcess` holds a compiler of some hundred megabytes for as long as the program lives.
_MOST_CHILDREN = 8
_SILENCE = "30s"


class Executor(ABC):
    """Runs tasks. Unless a subclass says otherwise, its only machine is this one."""

    is_remote = False
    batch = 8
    """Chains in a task. A kernel compiles in tens of milliseconds and a task on Ray costs a few."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        """What has befallen the nodes."""
        self._here: Machine | None = None

    async def open(self, files: Files, token: str, targets: Collection[str]) -> None:  # noqa: B027
        """Raises `UsageError` unless some worker has the tools for `targets`, and finds the file `token` in `files`."""

    def machines(self) -> Sequence[Machine]:
        self._here = self._here or Machine.here()
        return (self._here,)

    async def site(self, target: Target) -> Site:
        return placement.here(target)

    @abstractmethod
    async def run(self, task: Task, needs: Needs) -> list[Trail]:
        """Waits its turn if too many tasks are out."""

    @abstractmethod
    def close(self) -> None:
        """Ends whatever is still running."""


class InProcess(Executor):
    """For one model, whose stages take less time than Ray does to start."""

    batch = 1

    def __init__(self) -> None:
        super().__init__()
        self._cores = min(host.threads(), _MOST_CHILDREN)
        self._slots, self._turn = asyncio.Semaphore(self._cores), asyncio.Lock()
        self._stop = threading.Event()
        self._modules: list[str] = []
        self._foreseen = {"import": self._cores - 1, "linalg": self._cores}
        """How many compilers to have started by each of these stages, which leave the other cores idle."""

    async def open(self, files: Files, token: str, targets: Collection[str]) -> None:
        if all(name in registry.NAMES for name in targets):
            stages = (stage.module for stage in PIPELINE if stage.name not in ("import", "verify"))
            self._modules = [*stages, *sorted({registry.backend_module(registry.kind(name)) for name in targets})]

    async def run(self, task: Task, needs: Needs) -> list[Trail]:
        async with AsyncExitStack() as held:
            # A measurement takes every core. Two that each had some would wait for ever.
            async with self._turn:
                for _ in range(min(needs.cpus, self._cores)):
                    await held.enter_async_context(self._slots)
            self._start_compilers(task.chains[0])
            return await asyncio.to_thread(worker.execute, task, self._stop)

    def close(self) -> None:
        self._stop.set()

    def _start_compilers(self, chain: Chain) -> None:
        count = self._foreseen.pop(chain.stages[0].name, 0)
        if count and self._modules and not any(name.startswith(PLUGIN) for name in chain.request.inputs):
            process_pool.start_compilers(count, code.current(), self._modules)


class PrivateRay(Executor):
    """Neither imports nor starts Ray until there is a task."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._silence = observer, _silence()
        self._dispatcher: Dispatcher | None = None
        self._unusable: Exception | None = None
        self._files: Files

    async def open(self, files: Files, token: str, targets: Collection[str]) -> None:
        self._files = files

    async def run(self, task: Task, needs: Needs) -> list[Trail]:
        if self._unusable:
            raise self._unusable
        return await (self._dispatcher or self._start()).run(task, needs)

    def close(self) -> None:
        self._unusable = DawnError("the run is over")
        if self._dispatcher:
            self._dispatcher.close()

    def _start(self) -> "Dispatcher":
        self._observer.note("starting Ray")
        from dawn_dist.scheduler.cluster import ray_client
        from dawn_dist.scheduler.cluster.dispatcher import Dispatcher

        try:
            ray_client.start_private()
            self._dispatcher = Dispatcher(None, self._silence, 0, lambda *_: None, self._files)
        except Exception as error:
            self._unusable = error
            raise
        return self._dispatcher


class OnCluster(Executor):
    is_remote = True

    def __init__(self, address: str, wait: float, observer: Observer) -> None:
        """`wait` is how long an autoscaler may take to add a node."""
        super().__init__()
        self._address, self._wait, self._observer, self._silence = address, wait, observer, _silence()
        self._dispatcher: Dispatcher | None = None

    async def open(self, files: Files, token: str, targets: Collection[str]) -> None:
        requirements = NodeRequirements.of(files.url, token, targets)
        from dawn_dist.scheduler.cluster import ray_client
        from dawn_dist.scheduler.cluster.dispatcher import Dispatcher

        await ray_client.join(self._address)
        held: list[tuple[str, Node, str]] = []
        # If the cluster turns out to be unusable, the error is all that is said.
        self._dispatcher = dispatcher = Dispatcher(
            requirements, self._silence, self._wait, lambda *news: held.append(news), files
        )
        await dispatcher.sites.muster()
        dispatcher.membership.notify = self._notify
        for news in held:
            self._notify(*news)

    def machines(self) -> Sequence[Machine]:
        return list(self._opened.membership.machines.values())

    async def site(self, target: Target) -> Site:
        return await self._opened.sites.of(target)

    async def run(self, task: Task, needs: Needs) -> list[Trail]:
        return await self._opened.run(task, needs)

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()

    @property
    def _opened(self) -> "Dispatcher":
        assert self._dispatcher is not None
        return self._dispatcher

    def _notify(self, event: str, node: Node, cause: str) -> None:
        self.notices.append(f"{event}: {node.name}: {cause}")
        self._observer.note(event, node=node.name, cause=cause)


def on_cluster(address: str | None, wait: float, observer: Observer) -> OnCluster | None:
    """None for the addresses that mean this machine."""
    return OnCluster(address, wait, observer) if address and address != "local" else None


def _silence() -> float:
    """The seconds for which a running task may send no heartbeat."""
    try:
        return max(2.0, quantities.parse_seconds(os.environ.get("DAWN_SILENCE") or _SILENCE))
    except UsageError as error:
        raise UsageError(f"DAWN_SILENCE: {error}") from None
