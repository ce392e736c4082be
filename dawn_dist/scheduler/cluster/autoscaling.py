"""Finds the nodes that a run needs, and has an autoscaler add those that are missing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.scheduler.cluster import placement, ray_client
from dawn_dist.scheduler.cluster.membership import Membership
from dawn_dist.scheduler.cluster.placement import Needs, Site

_GLANCE_SECONDS = 0.2


class Autoscaler:
    def __init__(self, membership: Membership, wait: float, grace: float) -> None:
        """`wait` is how long an autoscaler may take to add a node, and `grace` how long a lost one to come back."""
        self._membership, self._wait, self._grace = membership, wait, grace
        self._found: dict[Target, asyncio.Task[Site]] = {}
        self._gains: dict[Target, int] = {}
        """The membership's count of nodes gained, when each target's nodes were last chosen."""

    async def muster(self) -> None:
        """Waits for every node's answer, and raises if the cluster cannot be used."""
        membership = self._membership

        async def has_worker() -> bool:
            return membership.can_compile

        await membership.settled()
        await self._summon(Needs(), has_worker, self._wait)
        rejections = sorted(membership.rejections.items(), key=lambda item: not item[1].is_fatal)
        if rejections and (rejections[0][1].is_fatal or not membership.can_compile):
            name, rejection = rejections[0]
            raise UsageError(f"node {membership.nodes[name].name} cannot be used: {rejection.text}")
        if not membership.can_compile:
            advice = f", and none came in {self._wait:g} s" if self._wait else "; if it autoscales, add --wait 10m"
            raise UsageError(f"the Ray cluster has no node with a CPU for tasks{advice}")

    async def of(self, target: Target) -> Site:
        """The same for the whole run, unless its nodes are lost, or it had none and another has come."""
        found = self._found.get(target)
        if found is None:
            self._found[target] = asyncio.create_task(self._find(target, self._wait))
        elif found.done() and self._membership.lacks(found.result().needs):
            self._found[target] = asyncio.create_task(self._find(target, max(self._wait, self._grace)))
        elif found.done() and found.result().reason and self._gains[target] != self._membership.gains:
            self._found[target] = asyncio.create_task(self._find(target, 0))
        return await asyncio.shield(self._found[target])

    def close(self) -> None:
        for pending in self._found.values():
            pending.cancel()

    async def _find(self, target: Target, wait: float) -> Site:
        async def has_come() -> bool:
            # If a node has the label and no working device, an autoscaler sees no need for another.
            is_claimed = any(placement.claims_to_run(node, target) for node in self._membership.usable)
            return is_claimed or (await self._choose(target)).reason is None

        came = await self._summon(placement.summons(target), has_come, wait)
        self._gains[target] = self._membership.gains
        site = await self._choose(target)
        return site if came or not site.reason else replace(site, reason=f"{site.reason}; none came in {wait:g} s")

    async def _choose(self, target: Target) -> Site:
        membership = self._membership
        if target.kind == "cpu":
            return placement.among_cpus(target, [(node, membership.machines[node.id]) for node in membership.usable])
        return placement.among_gpus(target, await membership.devices(target))

    async def _summon(self, needs: Needs, has_come: Callable[[], Awaitable[bool]], wait: float) -> bool:
        """A task that no node can run is what tells an autoscaler to add one. False if the wait ran out."""
        if not wait or await has_come():
            return True
        call = ray_client.RemoteCall(needs, self._membership.rejections.keys(), int)
        try:
            async with asyncio.timeout(wait):
                while not await has_come():
                    await asyncio.sleep(_GLANCE_SECONDS)
        except TimeoutError:
            return False
        finally:
            call.cancel()
        return True
