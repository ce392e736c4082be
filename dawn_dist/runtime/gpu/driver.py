"""What the launcher asks of a GPU. CUDA, HIP and the simulator each provide it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from dawn_dist.plan.binaries import GpuReport, TensorMapBox
from dawn_dist.plan.model import DType
from dawn_dist.runtime.tensors import Array


class TiledTensor(NamedTuple):
    """What a tensor map says, apart from its address. Strides count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: TensorMapBox


class Grid(NamedTuple):
    """Of a launch that is not a row of blocks with a word for each argument."""

    blocks: tuple[int, int, int]
    shared: int
    tensor_maps: Mapping[int, TiledTensor]
    """By the place of an argument, which holds the tensor's address."""


class Node(NamedTuple):
    """A launch in a graph."""

    function: object
    blocks: int
    threads: int
    arguments: Sequence[int]
    after: tuple[int, ...] = ()
    """The places of the earlier nodes that must end first. It may run beside any that it does not follow."""
    grid: Grid | None = None


@runtime_checkable
class GridDriver(Protocol):
    """A driver that can launch a node with a `grid`, alone or in a graph."""

    def issue(self, node: Node) -> None: ...


class Driver(Protocol):
    """One device and one stream. Addresses are the device's. Work runs in order, at the latest in `synchronize`."""

    def describe(self) -> str:
        """The hardware and driver that a measurement holds for."""

    def current(self) -> AbstractContextManager[None]:
        """Makes the device the calling thread's, for a while. Each method does that too, where it is not yet."""

    def allocate(self, nbytes: int) -> int:
        """Uninitialised, and aligned to 256 bytes. `nbytes` is at least 1."""

    def free(self, address: int) -> None: ...

    def load(self, name: str, binary: bytes, report: GpuReport) -> object:
        """The function in the binary of the kernel whose id is `name`."""

    def unload(self, function: object) -> None: ...

    def upload(self, address: int, source: Array) -> None:
        """From a dense array, which may be dropped at once, but not changed until `synchronize` returns."""

    def download(self, target: Array, address: int) -> None:
        """Into a dense array, which is filled by the time that `synchronize` returns."""

    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    def zero(self, address: int, nbytes: int) -> None: ...

    def launch(self, function: object, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        """Each argument is 64 bits wide."""

    def build_graph(self, nodes: Sequence[Node]) -> object: ...

    def replay(self, graph: object) -> None: ...

    def discard(self, graph: object) -> None: ...

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """After all memory, functions and graphs have been given back."""
