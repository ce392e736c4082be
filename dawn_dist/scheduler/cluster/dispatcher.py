"""Tasks on Ray's nodes: how many are out, and when one is given up for lost."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from dawn_dist.artifacts.files import Files
from dawn_dist.scheduler.cluster import ray_client
from dawn_dist.scheduler.cluster.autoscaling import Autoscaler
from dawn_dist.scheduler.cluster.membership import Membership, Notify
from dawn_dist.scheduler.cluster.node_probe import NodeRequirements, Rejection
from dawn_dist.scheduler.cluster.placement import Needs
from dawn_dist.scheduler.cluster.slots import Slots
from dawn_dist.scheduler.process import worker
from dawn_dist.scheduler.tasks import Outcome, Task, Trail, TransientFailure, Unplaced

_TICK_SECONDS = 1.0
_PROBE_SILENCES = 4
"""A node's first answer takes a new process and a copy of Dawn, so it may be this many times as slow as a beat."""

_Lane = tuple[frozenset[str], int]
"""The nodes and the GPUs that tasks ask for."""
_ANYWHERE: _Lane = (frozenset(), 0)


@dataclass(eq=False)
class _Flight:
    """Its time is counted in the watch's ticks, so a driver that was suspended does not blame the nodes."""

    losses: int
    """The membership's count of nodes lost, when the task was sent."""
    timeout: float
    """How long the task may wait to start."""
    ending: asyncio.Future[list[Trail] | Rejection | TransientFailure | None] = field(default_factory=asyncio.Future)
    """None if it never started."""
    node: str | None = None
    quiet: float = 0

    def end(self, ending: list[Trail] | Rejection | TransientFailure | None) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)


class Dispatcher:
    def __init__(
        self, requirements: NodeRequirements | None, silence: float, wait: float, notify: Notify, files: Files
    ) -> None:
        """Takes over a connection to Ray. A private one needs no `requirements`."""
        self._requirements, self._silence, self._wait, self._files = requirements, silence, wait, files
        self.membership = Membership(requirements, _PROBE_SILENCES * silence, notify)
        self.sites = Autoscaler(self.membership, wait, silence)
        self._flights: set[_Flight] = set()
        self._objectors: set[str | None] = set()
        self._lanes: dict[_Lane, Slots] = {}
        self._deserted = 0.0
        """How long the cluster has had no node to compile on."""
        self._watching = asyncio.create_task(self._watch())

    async def run(self, task: Task, needs: Needs) -> list[Trail]:
        async with self._slot(needs):
            timeout = 2 * self._silence
            while True:
                if self.membership.lacks(needs):
                    return [(Unplaced(),) for _ in task.chains]
                if self._is_deserted():
                    return [(TransientFailure("the cluster has no usable node left"),) for _ in task.chains]
                if self._files.is_down:  # Or else each task in turn would wait its own minute for it.
                    return [(TransientFailure(f"the store {self._files.shown} does not answer"),) for _ in task.chains]
                ending = await self._fly(task, needs, timeout)
                if isinstance(ending, TransientFailure):
                    return [(ending,) for _ in task.chains]
                if ending is not None:
                    return ending
                # Each new try goes to the back of Ray's queue, where a task for a busy node must get its turn.
                timeout *= 2

    def close(self) -> None:
        self._watching.cancel()
        self.sites.close()
        self.membership.close()
        ray_client.disconnect()

    async def _fly(self, task: Task, needs: Needs, timeout: float) -> list[Trail] | TransientFailure | None:
        membership = self.membership
        # Ray would wait for ever for a node with more memory than any has.
        most = max((node.memory for node in membership.usable if node.cpus), default=0)
        needs = replace(needs, memory=min(needs.memory, most))
        flight = _Flight(membership.losses, timeout)
        able = {node.id for node in membership.usable if (node.id in needs.nodes if needs.nodes else node.cpus)}
        avoided = membership.rejections.keys() | (needs.shunned if able - needs.shunned else set())
        call = ray_client.RemoteCall(needs, avoided, _serve, task, self._requirements)
        reading = asyncio.create_task(self._read(call, flight))
        self._flights.add(flight)
        try:
            ending = await flight.ending
        finally:
            self._flights.discard(flight)
            reading.cancel()
        if isinstance(ending, Rejection):
            await membership.refresh()
            is_new = flight.node in membership.nodes and flight.node not in self._objectors
            self._objectors.add(flight.node)
            membership.set_aside(flight.node or "", ending)
            # A node's first rejection costs the task nothing. One that keeps passing its probe must not loop.
            return (
                None
                if is_new
                else TransientFailure(f"its worker{self._where(flight)} was refused: {ending.text}", flight.node)
            )
        if not isinstance(ending, list):
            call.cancel()
            return ending and replace(ending, node=flight.node)
        return [(*trail[:-1], self._placed(trail[-1], flight)) for trail in ending]

    def _placed(self, outcome: Outcome, flight: _Flight) -> Outcome:
        return (
            TransientFailure(f"{outcome.cause}{self._where(flight)}", flight.node)
            if isinstance(outcome, TransientFailure)
            else outcome
        )

    async def _read(self, call: ray_client.RemoteCall, flight: _Flight) -> None:
        try:
            async for message in call:
                if isinstance(message, ray_client.Beat):
                    flight.node, flight.quiet = message.node, 0
                else:
                    flight.end(message)
        except ray_client.CallLostError as error:
            # Ray lists a dead node as alive for some seconds more, and the run may be over by then.
            if not flight.ending.done() and (node := self.membership.nodes.get(flight.node or "")):
                self.membership.notify("task lost", node, str(error))
            flight.end(TransientFailure(f"Ray lost the task{self._where(flight)} ({error})"))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._deserted = 0 if self.membership.can_compile else self._deserted + _TICK_SECONDS
            for lane in self._lanes.values():
                lane.admit()
            for flight in self._flights:
                flight.quiet += _TICK_SECONDS
                self._judge(flight)

    def _judge(self, flight: _Flight) -> None:
        if flight.node is None:
            # It may be queued on a node that has since frozen, where Ray would leave it.
            if flight.losses != self.membership.losses or flight.quiet > flight.timeout or self._is_deserted():
                flight.end(None)
        elif flight.quiet > self._silence:
            silence = f"gave no sign of life for {self._silence:g} s"
            flight.end(TransientFailure(f"its worker{self._where(flight)} {silence}"))
            self.membership.set_aside(flight.node, Rejection(f"it {silence}"))

    @asynccontextmanager
    async def _slot(self, needs: Needs) -> AsyncIterator[None]:
        """A measurement on a CPU also queues with the compiles, or they would never all leave its cores at once."""
        async with AsyncExitStack() as stack:
            for lane in dict.fromkeys([(needs.nodes, needs.gpus), *([] if needs.gpus else [_ANYWHERE])]):
                if lane not in self._lanes:
                    self._lanes[lane] = Slots(partial(self._room, *lane))
                await stack.enter_async_context(self._lanes[lane].taken())
            yield

    def _room(self, nodes: frozenset[str], gpus: int) -> int:
        """One task running and one queued for each CPU or device keeps them all busy."""
        chosen = (node for node in self.membership.usable if not nodes or node.id in nodes)
        return 2 * max(1, sum(node.gpus if gpus else node.cpus for node in chosen))

    def _is_deserted(self) -> bool:
        return self._deserted > max(self._wait, self._silence)

    def _where(self, flight: _Flight) -> str:
        node = self.membership.nodes.get(flight.node or "")
        return f" on {node.name}" if node and self._requirements else ""


def _serve(task: Task, requirements: NodeRequirements | None) -> list[Trail] | Rejection:
    """On a worker. A node that has only just joined can be given a task before it is probed."""
    if requirements is None:
        return worker.execute(task)
    return requirements.rejection() or worker.execute(task, node=ray_client.name_here())
