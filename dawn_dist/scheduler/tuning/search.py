"""The search for a tile or a Triton configuration: candidates compile like any kernel, and one task times them."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from dawn_dist.artifacts.records import Failure, Tuned
from dawn_dist.plan import codec, measured, shapes
from dawn_dist.plan.launches import KernelClass, Plan, Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.overrides import SCRIPT, TILE
from dawn_dist.plan.tuning import CANDIDATE, DROPPED, Candidates, Tuning, checking
from dawn_dist.runtime import host
from dawn_dist.scheduler.cluster.placement import Site
from dawn_dist.scheduler.graph import TaskGraph, TaskPolicy
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.scheduler.tasks import Chain, Done, Outcome
from dawn_dist.scheduler.tuning import attempts
from dawn_dist.scheduler.tuning.attempts import Attempt
from dawn_dist.scheduler.tuning.configurations import Choices
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import CANDIDATES, TUNE, Stage

_FOOTPRINTS = ((32 << 20, 256 << 20), (2 << 20, 8 << 20), (0, 0))
"""From how many bytes a model's weights count as how many: they come from memory, from the last cache, or from a
core's own. The exact figure would keep two models from sharing a result."""
_LIMITS = Limits(seconds=600)
"""A candidate may never end. A limit that the user sets for `verify` goes before this."""


@dataclass(frozen=True)
class Workload:
    """How a model uses a kernel, as far as that decides its speed."""

    dims: tuple[int, ...]
    weights: tuple[int, ...]
    """The places of the reads that are the same in every call."""
    footprint: int


@dataclass
class Search:
    attempts: list[Attempt] = field(default_factory=list)
    """One for each candidate."""
    pins: dict[str, Digest] = field(default_factory=dict)
    """The pinned records of `candidates` and `tune`."""
    winner: tuple[str, Attempt] | None = None
    cause: str | None = None
    """Why nothing was measured."""
    met_a_failure: bool = False


def obstacle(site: Site) -> str | None:
    """Why nothing can be timed there."""
    if site.hardware == host.SIMULATOR:
        return f"{site.reason or 'there is no such GPU here'}, and the simulator measures no time"
    return None if site.hardware else site.reason


def workloads(plan: Plan) -> dict[str, Workload | None]:
    """For each contraction that calls use, its largest launch at the example's sizes, if the example fixes any."""
    sizes = plan.signature.example_sizes
    contractions = {kernel.id for kernel in plan.kernels if kernel.kind is KernelClass.CONTRACTION}
    launches = [launch for launch in plan.call if launch.kernel in contractions]
    read = {view.buffer: plan.buffers[view.buffer] for launch in launches for view in launch.reads}
    lasting = {n: buffer.nbytes for n, buffer in read.items() if buffer.space in (Space.WEIGHT, Space.CONSTANT)}
    total = sum(shapes.evaluate(nbytes, {}) for nbytes in lasting.values())
    footprint = next(counted for least, counted in _FOOTPRINTS if total >= least)
    found: dict[str, list[Workload]] = {launch.kernel: [] for launch in launches}
    for launch in launches:
        positive = (*launch.when, *launch.writes[0].shape)
        if not measured.among(*launch.dims, *positive) and all(shapes.evaluate(size, sizes) > 0 for size in positive):
            weights = tuple(place for place, view in enumerate(launch.reads) if view.buffer in lasting)
            dims = tuple(shapes.evaluate(dim, sizes) for dim in launch.dims)
            found[launch.kernel].append(Workload(dims, weights, footprint if weights else 0))
    return {kernel: max(uses, key=lambda use: prod(use.dims), default=None) for kernel, uses in found.items()}


def is_set_by_user(chain: Chain) -> bool:
    return TILE in chain.request.options or SCRIPT in chain.request.inputs


def untuned(artifacts: Mapping[str, Digest], defaults: Mapping[str, Attempt]) -> dict[str, Digest]:
    """The reference, and what `link` would read with no winners."""
    inputs = {name: artifacts[name] for name in ("partition.plan", "import.weights", "import.ops", "import.reference")}
    for kernel, default in defaults.items():
        inputs |= _machine_code(default, "codegen.", f"/{kernel}")
    return inputs


def summary(searches: Mapping[str, Search]) -> Tuned:
    winners = {k: search.winner[0] if search.winner else None for k, search in searches.items() if not search.cause}
    return Tuned(winners, {kernel: search.cause for kernel, search in searches.items() if search.cause})


class Tuner:
    def __init__(
        self, graph: TaskGraph, site: Site, take: Callable[[Outcome], Done | Failure], model: Mapping[str, Digest]
    ) -> None:
        """`take` is shown every outcome, and raises for one that is neither a record nor a failure.

        `model` has the inputs with which `tune` can run the untuned program on its example.
        """
        self._graph, self._site, self._take = graph, site, take
        self._model = model

    async def search_all(
        self, kernels: Mapping[str, tuple[Chain, Attempt, Workload | Choices | None]]
    ) -> dict[str, Search]:
        """Lets every search end before it raises for one, since other jobs may be waiting for their tasks."""
        ends = await asyncio.gather(*(self._search(*each) for each in kernels.values()), return_exceptions=True)
        for error in (end for end in ends if isinstance(end, BaseException)):
            raise error
        return {kernel: end for kernel, end in zip(kernels, ends, strict=True) if isinstance(end, Search)}

    async def _search(self, chain: Chain, default: Attempt, workload: Workload | Choices | None) -> Search:
        """`chain` is the one that made `default`."""
        if is_set_by_user(chain):
            return Search(cause="its schedule is set by an override")
        if isinstance(workload, Choices):
            return await self._configure(chain, default, workload)
        if workload is None:
            return Search(cause="it is empty in the example, or its sizes depend on data")
        kernel, dims = {"partition.kernel": chain.request.inputs["partition.kernel"]}, _spelt(workload.dims)
        listed = await self._run(CANDIDATES, Request(kernel, chain.request.target, {"dims": dims}), chain)
        if isinstance(listed, Failure):
            return Search(cause=f"no tiles could be listed: {listed.describe()}", met_a_failure=True)
        search = Search(pins={CANDIDATES.name: listed.pin})
        tiles = (await asyncio.to_thread(self._graph.store.part, listed.record, "tiles", Candidates)).tiles
        if not tiles:
            return replace(search, cause="its schedule has no other tiles")
        search.attempts = await attempts.once(self._graph, [attempts.with_tile(chain, tile) for tile in tiles])
        options = {"dims": dims, "weights": _spelt(workload.weights), "footprint": str(workload.footprint)}
        request = Request(kernel | _machine_code(default, "codegen."), chain.request.target, options)
        return await self._measure(search, dict(zip(tiles, search.attempts, strict=True)), request, chain)

    async def _configure(self, chain: Chain, default: Attempt, choices: Choices) -> Search:
        if not choices.texts and not choices.dropped:
            return Search(cause="it is a Triton kernel with one configuration")
        search = Search(await attempts.once(self._graph, [choices.chain(chain, name) for name in choices.texts]))
        inputs = _machine_code(default, "codegen.")
        options = {"dims": "", "launches": codec.encode(choices.uses).decode()}
        options |= {DROPPED + name: cause for name, cause in choices.dropped.items()}
        if choices.uses.has_integers:
            inputs |= self._model
            options["kernel"] = choices.kernel
        request = Request(inputs, chain.request.target, options)
        return await self._measure(search, dict(zip(choices.texts, search.attempts, strict=True)), request, chain)

    async def _measure(self, search: Search, made: Mapping[str, Attempt], base: Request, chain: Chain) -> Search:
        """A candidate that ends the process, or leaves a GPU unusable, is dropped, and the rest start again."""
        ends = {tile: [self._take(outcome) for outcome in attempt.trail][-1] for tile, attempt in made.items()}
        dropped = {tile: _cause(end) for tile, end in ends.items() if isinstance(end, Failure)}
        while True:
            inputs = dict(base.inputs)
            for tile in (tile for tile in made if tile not in dropped):
                inputs |= _machine_code(made[tile], CANDIDATE, f"/{tile}")
            options = {**base.options, **{DROPPED + tile: cause for tile, cause in dropped.items()}}
            outcome = await self._run(TUNE, Request(inputs, base.target, options), chain)
            if isinstance(outcome, Done):
                break
            if (culprit := next((tile for tile in made if outcome.step == checking(tile)), None)) is None:
                return replace(search, cause=f"it could not be timed: {outcome.describe()}", met_a_failure=True)
            dropped[culprit] = _cause(outcome)
        winner = (await asyncio.to_thread(self._graph.store.part, outcome.record, "report", Tuning)).winner
        return replace(
            search,
            pins=search.pins | {TUNE.name: outcome.pin},
            winner=(winner.tile, made[winner.tile]) if winner else None,
            met_a_failure=bool(dropped),
        )

    async def _run(self, stage: Stage, request: Request, like: Chain) -> Done | Failure:
        site = self._site if stage is TUNE else None
        chain = Chain((stage,), request, site.hints if site else {}, {stage.name: like.limits.get("verify", _LIMITS)})
        ((outcome,),) = await self._graph.run([chain], TaskPolicy(site))
        return self._take(outcome)


def _machine_code(attempt: Attempt, prefix: str, suffix: str = "") -> dict[str, Digest]:
    done = attempt.trail[-1]
    assert isinstance(done, Done)
    return {f"{prefix}{part}{suffix}": done.record.parts[part] for part in ("binary", "report")}


def _cause(failure: Failure) -> str:
    """The cause enters a cache key, so it names no node."""
    return f"it failed in {failure.stage}: {failure.message}"


def _spelt(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))
