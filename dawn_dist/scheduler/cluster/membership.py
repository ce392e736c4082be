"""The nodes of a cluster as they come and go, and which of them may be given work."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from dawn_dist.plan.binaries import Target
from dawn_dist.scheduler.cluster import node_probe, ray_client
from dawn_dist.scheduler.cluster.node_probe import Device, Machine, NodeRequirements, Rejection
from dawn_dist.scheduler.cluster.placement import Needs, Node

# A node that was refused for a passing cause, such as a store that was restarting, is asked again after this long.
_PARDON_SECONDS = 15
_CENSUS_SECONDS = 1.0
_GLANCE_SECONDS = 0.05

Notify = Callable[[str, Node, str], None]
"""Is given an event, its node and its cause."""


class Membership:
    def __init__(self, requirements: NodeRequirements | None, timeout: float, notify: Notify) -> None:
        """Without `requirements`, the nodes are this machine, and none is probed. `timeout` is for an answer."""
        self._requirements, self._timeout, self.notify = requirements, timeout, notify
        self.nodes: dict[str, Node] = {}
        self.machines: dict[str, Machine] = {}
        """The machine of each node that is in use."""
        self.rejections: dict[str, Rejection] = {}
        self.losses = 0
        """Goes up whenever a node can no longer be counted on."""
        self.gains = 0
        self._node_probes: dict[str, asyncio.Task[None]] = {}
        self._device_probes: dict[tuple[str, Target], asyncio.Task[Device]] = {}
        self._update(ray_client.nodes())
        self._counting = asyncio.create_task(self._count())

    @property
    def usable(self) -> list[Node]:
        return [self.nodes[name] for name in self.machines]

    @property
    def can_compile(self) -> bool:
        return any(node.cpus for node in self.usable)

    def lacks(self, needs: Needs) -> bool:
        """Whether all the nodes that a task is bound to are out of use."""
        return bool(needs.nodes) and needs.nodes.isdisjoint(self.machines)

    async def settled(self) -> None:
        """Returns when every node has been admitted or set aside."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                while self._unheard():
                    await asyncio.sleep(_GLANCE_SECONDS)
        for name in self._unheard():
            self.set_aside(name, Rejection("it does not answer"))

    async def refresh(self) -> None:
        """A head that does not answer is as good as no nodes."""
        alive: Sequence[Node] = ()
        with suppress(TimeoutError, ray_client.CallLostError):
            alive = await asyncio.wait_for(ray_client.nodes_soon(), self._timeout)
        self._update(alive)

    def set_aside(self, name: str, rejection: Rejection) -> None:
        """Until it passes a new probe."""
        if name in self.nodes and name not in self.rejections:
            self._withdraw(name)
            self._object(name, rejection)
            self._start_node_probe(name)

    async def devices(self, target: Target) -> list[tuple[Node, Device]]:
        """What each node with a GPU has for `target`. No probe reserves the device, so a busy node answers too."""
        nodes = [node for node in self.usable if node.gpus]
        for node in nodes:
            if (node.id, target) not in self._device_probes:
                self._device_probes[node.id, target] = asyncio.create_task(self._probe_device(node, target))
        probes = [self._device_probes[node.id, target] for node in nodes]
        if probes:
            await asyncio.wait(probes, timeout=self._timeout)
        for node, probe in zip(nodes, probes, strict=True):
            if not probe.done():
                self.set_aside(node.id, Rejection("it does not answer"))
        answered = ((node, probe) for node, probe in zip(nodes, probes, strict=True) if node.id in self.machines)
        return [(node, probe.result()) for node, probe in answered if probe.done() and not probe.cancelled()]

    def close(self) -> None:
        for pending in (self._counting, *self._node_probes.values(), *self._device_probes.values()):
            pending.cancel()

    async def _count(self) -> None:
        while True:
            await asyncio.sleep(_CENSUS_SECONDS)
            await self.refresh()

    def _update(self, alive: Sequence[Node]) -> None:
        before, self.nodes = self.nodes, {node.id: node for node in alive}
        for name in before.keys() - self.nodes.keys():
            self._withdraw(name)
            self.rejections.pop(name, None)
            self.notify("node left", before[name], "Ray no longer lists it as alive")
        for name in self.nodes.keys() - before.keys():
            self._start_node_probe(name)

    def _unheard(self) -> list[str]:
        return [name for name in self.nodes if name not in self.machines and name not in self.rejections]

    def _withdraw(self, name: str) -> None:
        self.losses += 1
        self.machines.pop(name, None)
        if name in self._node_probes:
            self._node_probes.pop(name).cancel()
        for key in [key for key in self._device_probes if key[0] == name]:
            self._device_probes.pop(key).cancel()

    def _object(self, name: str, rejection: Rejection) -> None:
        if name not in self.rejections:
            self.losses += 1
            self.notify("node refused", self.nodes[name], rejection.text)
        self.rejections[name] = rejection

    def _start_node_probe(self, name: str) -> None:
        if self._requirements is None:
            self.rejections.pop(name, None)
            self.machines[name] = Machine.here()
        else:
            self._node_probes[name] = asyncio.create_task(self._probe_node(name, self._requirements))

    async def _probe_node(self, name: str, requirements: NodeRequirements) -> None:
        while True:
            try:
                found = await _ask(name, node_probe.examine, requirements)
            except ray_client.CallLostError as error:
                found = Rejection(f"it did not finish its probe ({error})")
            if isinstance(found, Machine):
                self.rejections.pop(name, None)
                self.machines[name] = found
                self.gains += 1
                return
            self._object(name, found)
            await asyncio.sleep(_PARDON_SECONDS)

    async def _probe_device(self, node: Node, target: Target) -> Device:
        try:
            device: Device = await _ask(node.id, node_probe.probe, target)
        except ray_client.CallLostError as error:
            return Device(refusal=f"looking for the device failed ({error})")
        return device


async def _ask(node: str, function: Callable[..., Any], *arguments: object) -> Any:
    call = ray_client.RemoteCall(Needs(cpus=0, nodes=frozenset({node})), (), function, *arguments)
    try:
        return [message async for message in call][-1]
    except asyncio.CancelledError:
        call.cancel()
        raise
