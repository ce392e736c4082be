"""The simulator as a driver, so that a program runs on it through the same launcher as on a GPU."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from dawn_dist.plan.binaries import GpuReport
from dawn_dist.runtime import host
from dawn_dist.runtime.gpu.driver import Node
from dawn_dist.runtime.tensors import Array
from dawn_dist.simulator import faults, kernels
from dawn_dist.simulator.faults import SimulatorError
from dawn_dist.simulator.kernels import Geometry
from dawn_dist.simulator.limits import MAX_BLOCKS
from dawn_dist.simulator.regions import Memory, Region, Space


class Simulator:
    """`kernels` maps a kernel's id to its LLVM IR, which runs in place of its binary. All work is done at once.

    The IR does not name its `chip`, which matters only where two chips give one instruction different results.
    """

    def __init__(self, kernels: Mapping[str, str], chip: str | None = None) -> None:
        self._kernels, self._chip = kernels, chip
        self._memory = Memory()

    def describe(self) -> str:
        return host.SIMULATOR

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, nbytes: int) -> int:
        return self._memory.allocate(nbytes, 0, "an allocation", writable=True)

    def allocate_view(
        self, nbytes: int, skipped: int, name: str, *, writable: bool = True, poisoned: bool = True
    ) -> int:
        """Memory that starts `skipped` bytes past an aligned address. Errors call it `name`.

        Unless it is `poisoned`, it holds zeros, and only the pages that are written cost anything.
        """
        return self._memory.allocate(nbytes, skipped, name, writable=writable, poisoned=poisoned)

    def free(self, address: int) -> None:
        region, span = self._find(address, 0)
        if span.start:
            raise SimulatorError(f"{address:#x} is not the start of an allocation")
        self._memory.free(region)

    def load(self, name: str, binary: bytes = b"", report: GpuReport | None = None) -> object:
        if name not in self._kernels:
            raise SimulatorError(f"the simulator was not given the LLVM IR of kernel {name}")
        return kernels.compiled(name, self._kernels[name])

    def unload(self, function: object) -> None:
        """Code goes when nothing refers to it."""

    def upload(self, address: int, source: Array) -> None:
        self.contents(address, source.nbytes)[:] = _as_bytes(source)

    def download(self, target: Array, address: int) -> None:
        _as_bytes(target)[:] = self.contents(address, target.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        np.copyto(self.contents(target, nbytes), self.contents(source, nbytes))

    def zero(self, address: int, nbytes: int) -> None:
        self.contents(address, nbytes).fill(0)

    def launch(self, function: object, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        if blocks < 1:
            raise SimulatorError(f"a launch has at least one block, not {blocks}")
        _kernel(function).run(self._memory, self._chip, Geometry((blocks, 1, 1), threads), range(blocks), arguments)

    def launch_blocks(self, function: object, blocks: Iterable[int], threads: int, arguments: Sequence[int]) -> None:
        """Runs only these blocks of a launch."""
        if (kernel := _kernel(function)).reads_grid:
            raise SimulatorError(
                f"kernel {kernel.name} asks for the size of its grid, so it can only be launched whole"
            )
        kernel.run(self._memory, self._chip, Geometry((MAX_BLOCKS, 1, 1), threads), blocks, arguments)

    def contents(self, address: int, nbytes: int) -> Array:
        """The device's own bytes, not a copy."""
        region, span = self._find(address, nbytes)
        return region.contents[span]

    def written(self, address: int, nbytes: int) -> Array:
        """A flag for each of these bytes, which a kernel's store sets, and the caller may clear."""
        region, span = self._find(address, nbytes)
        return np.zeros(nbytes, np.bool_) if region.written is None else region.written[span]

    def room_from(self, address: int) -> int:
        """Bytes to the end of the allocation."""
        region, span = self._find(address, 0)
        return region.nbytes - int(span.start)

    def build_graph(self, nodes: Sequence[Node]) -> object:
        """Each node runs as early as the graph lets it, and the latest first, so a missing edge shows."""
        depths: list[int] = []
        for node in nodes:
            depths.append(1 + max((depths[place] for place in node.after), default=0))
        return [nodes[place] for place in sorted(range(len(nodes)), key=lambda place: (depths[place], -place))]

    def replay(self, graph: object) -> None:
        if not isinstance(graph, list):
            raise SimulatorError(f"{graph!r} is not a graph that the simulator built")
        for node in graph:
            self.launch(node.function, node.blocks, node.threads, node.arguments)

    def discard(self, graph: object) -> None:
        """A graph holds nothing of the device's."""

    def synchronize(self) -> None:
        """There is never anything to wait for."""

    def close(self) -> None:
        self._memory = Memory()

    def _find(self, address: int, nbytes: int) -> tuple[Region, slice]:
        region = self._memory.near(address)
        if not region or region.space is not Space.GLOBAL or not 0 <= address - region.start <= region.nbytes - nbytes:
            place = faults.describe_access(self._memory, address, nbytes)
            raise SimulatorError(f"a call to the driver is out of bounds: {place}")
        return region, slice(address - region.start, address - region.start + nbytes)


def _kernel(function: object) -> kernels.Kernel:
    if not isinstance(function, kernels.Kernel):
        raise SimulatorError(f"{function!r} is not a function that the simulator loaded")
    return function


def _as_bytes(array: Array) -> Array:
    if not array.flags.c_contiguous:
        raise SimulatorError("an array that is copied to or from the device must be dense")
    return array.reshape(-1).view(np.uint8)
