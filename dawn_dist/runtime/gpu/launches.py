"""A plan's launches at known sizes, in the calling convention of `plan/binaries.py`."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from dawn_dist.plan.binaries import GpuReport
from dawn_dist.plan.launches import Launch, Parameter
from dawn_dist.plan.program import Linked
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.faults import LaunchFailedError
from dawn_dist.runtime.gpu.dependencies import dependencies
from dawn_dist.runtime.gpu.driver import Driver, Grid, GridDriver, Node, TiledTensor
from dawn_dist.runtime.layout import needs
from dawn_dist.runtime.validation import Sizes

SCRATCH, STATUS = -1, -2
"""The numbers of the two buffers that the launcher adds to the plan's."""

_WORD = np.dtype(np.int32)
# CUDA counts a grid's blocks in 31 bits, and HIP its threads in 32.
_MAX_BLOCKS, _MAX_ROCM_THREADS = (1 << 31) - 1, (1 << 32) - 1
_MAX_CUDA_ROWS = 65_535
"""Blocks along y, and along z."""


@dataclass(frozen=True)
class _Step:
    launch: Launch
    number: int
    """Its place among all the launches, of which those with no blocks have no step."""
    blocks: int
    threads: int
    views: tuple[tuple[int, int], ...]
    """A buffer and an offset in bytes."""
    dims: tuple[int, ...]
    has_scratch: bool
    grid: Grid | None


class Launches:
    """Holds no address, so it stays good when memory moves. Launches share their scratch, and take turns at it."""

    def __init__(self, linked: Linked, launches: Iterable[Launch], sizes: Sizes) -> None:
        self._steps = []
        scratch = 0
        for number, launch in enumerate(launches):
            report = linked.kernels[launch.kernel].report
            assert report.gpu is not None, "validation refuses a GPU kernel without its report"
            blocks, nbytes = (sizes[size] for size in needs(report, launch.dims))
            blocks, nbytes = (each * math.prod(launch.grid) for each in (blocks, nbytes))
            if linked.target.kind == "cuda" and max(launch.grid[1:], default=0) > _MAX_CUDA_ROWS:
                raise OverflowError(f"a kernel has the grid {launch.grid}, and y and z end at {_MAX_CUDA_ROWS:,}")
            if blocks <= 0 or sizes.skips(launch):
                continue
            limit = _MAX_ROCM_THREADS // report.gpu.threads if linked.target.kind == "rocm" else _MAX_BLOCKS
            if blocks > min(limit, _MAX_BLOCKS):
                raise OverflowError(f"a kernel would have {blocks:,} blocks, and the limit is {limit:,}")
            scratch = max(scratch, nbytes)
            views = tuple((v.buffer, sizes[v.offset] * v.dtype.itemsize) for v in (*launch.reads, *launch.writes))
            dims = tuple(sizes[dim] for dim in launch.dims)
            grid = _grid(launch, report.gpu) if launch.grid else None
            self._steps.append(_Step(launch, number, blocks, report.gpu.threads, views, dims, nbytes > 0, grid))
        self._has_grids = any(step.grid for step in self._steps)
        self.nbytes = {SCRATCH: scratch, STATUS: len(self._steps) * _WORD.itemsize}

    def __bool__(self) -> bool:
        return bool(self._steps)

    def without(self, numbers: Collection[int]) -> "Launches":
        rest = copy.copy(self)
        rest._steps = [step for step in self._steps if step.number not in numbers]
        return rest

    def clear(self, driver: Driver, addresses: Mapping[int, int]) -> None:
        if self._has_grids and not isinstance(driver, GridDriver):
            raise LoadError(f"{driver.describe()} was not set up to launch Triton kernels")
        if self._steps:
            driver.zero(addresses[STATUS], self.nbytes[STATUS])

    def issue(self, driver: Driver, functions: Mapping[str, object], addresses: Mapping[int, int]) -> None:
        for _, launch in self.each(driver, functions, addresses):
            launch()

    def each(
        self, driver: Driver, functions: Mapping[str, object], addresses: Mapping[int, int]
    ) -> Iterator[tuple[int, Callable[[], None]]]:
        """The number of each launch that has blocks, and what issues it."""
        for step, node in zip(self._steps, self._unordered(functions, addresses), strict=True):
            if node.grid:
                yield step.number, partial(cast(GridDriver, driver).issue, node)
            else:
                yield step.number, partial(driver.launch, node.function, node.blocks, node.threads, node.arguments)

    def nodes(self, functions: Mapping[str, object], addresses: Mapping[int, int], repeats: int = 1) -> list[Node]:
        """Of a graph in which launches that share no written buffer, such as sibling projections, run side by side."""
        nodes = list(self._unordered(functions, addresses)) * repeats
        accesses = (
            ({v.buffer for v in step.launch.reads}, {v.buffer for v in step.launch.writes} | _scratch_of(step))
            for step in self._steps * repeats
        )
        return [node._replace(after=after) for node, after in zip(nodes, dependencies(accesses), strict=True)]

    def finish(self, driver: Driver, addresses: Mapping[int, int]) -> None:
        """Waits for the device, and raises `LaunchFailedError` for the first launch that left a status."""
        statuses = np.zeros(len(self._steps), _WORD)
        if self._steps:
            driver.download(statuses, addresses[STATUS])
        driver.synchronize()
        for index in np.flatnonzero(statuses):
            raise LaunchFailedError(self._steps[index].launch, int(statuses[index]))

    def _unordered(self, functions: Mapping[str, object], addresses: Mapping[int, int]) -> Iterator[Node]:
        for index, step in enumerate(self._steps):
            pointers = [addresses[buffer] + offset for buffer, offset in step.views]
            arguments = [*pointers, addresses[SCRATCH], addresses[STATUS] + index * _WORD.itemsize, *step.dims]
            if step.grid:
                arguments = [_word(each, pointers, addresses[SCRATCH]) for each in step.launch.parameters]
            yield Node(functions[step.launch.kernel], step.blocks, step.threads, arguments, grid=step.grid)


def _word(parameter: Parameter, pointers: Sequence[int], scratch: int) -> int:
    if parameter.is_scratch:
        return scratch
    return parameter.bits if parameter.view is None else pointers[parameter.view]


def _grid(launch: Launch, report: GpuReport) -> Grid:
    (x, y, z), boxes = launch.grid, iter(report.tensor_maps)
    maps = {
        place: TiledTensor(each.dtype, each.shape, each.strides, next(boxes))
        for place, each in enumerate(launch.parameters)
        if each.shape and each.dtype
    }
    return Grid((x, y, z), report.dynamic_shared, maps)


def _scratch_of(step: _Step) -> set[int]:
    return {SCRATCH} if step.has_scratch else set()
