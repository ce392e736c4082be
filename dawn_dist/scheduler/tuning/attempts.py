"""A job's kernels through their stages, and again with a smaller tile for as long as one spills."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.model import Digest
from dawn_dist.plan.overrides import TILE
from dawn_dist.scheduler.graph import TaskGraph
from dawn_dist.scheduler.tasks import Chain, Done, Trail


@dataclass(frozen=True)
class Attempt:
    trail: Trail
    report: KernelReport | None
    """None if it did not get through `codegen`."""

    @property
    def pins(self) -> dict[str, Digest]:
        return {outcome.record.key.stage: outcome.pin for outcome in self.trail if isinstance(outcome, Done)}


async def make(graph: TaskGraph, chains: Mapping[str, Chain]) -> dict[str, list[Attempt]]:
    """Each kernel's attempts, in order. A tile that the user chose stays, as does a schedule kept from before."""
    attempts: dict[str, list[Attempt]] = {kernel: [] for kernel in chains}
    tried: set[tuple[str, str]] = set()
    pending = dict(chains)
    while pending:
        made, pending = dict(zip(pending, await once(graph, list(pending.values())), strict=True)), {}
        for kernel, attempt in made.items():
            attempts[kernel].append(attempt)
            first, report = chains[kernel], attempt.report
            tile = report.gpu.smaller_tile if report and report.spills and report.gpu else None
            is_fixed = TILE in first.request.options or "schedule" in first.kept
            if tile and not is_fixed and (kernel, tile) not in tried:
                tried.add((kernel, tile))
                pending[kernel] = with_tile(first, tile)
    return attempts


async def once(graph: TaskGraph, chains: Sequence[Chain]) -> list[Attempt]:
    trails = await graph.run(chains)
    return list(map(Attempt, trails, await asyncio.gather(*(_report(graph, trail) for trail in trails))))


def with_tile(chain: Chain, tile: str) -> Chain:
    return replace(chain, request=replace(chain.request, options={**chain.request.options, TILE: tile}))


def best(attempts: Sequence[Attempt]) -> Attempt:
    """The one that spills least, and of several the one with the largest tile."""
    return min(attempts, key=lambda attempt: (attempt.report is None, attempt.report.spills if attempt.report else 0))


async def _report(graph: TaskGraph, trail: Trail) -> KernelReport | None:
    last = trail[-1]
    if not isinstance(last, Done) or last.record.key.stage != "codegen":
        return None
    return await asyncio.to_thread(graph.store.part, last.record, "report", KernelReport)
