"""The memory that calls use in turn, and the graphs that hold its addresses."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence

from dawn_dist.runtime.errors import OutOfMemoryError
from dawn_dist.runtime.gpu.driver import Node
from dawn_dist.runtime.gpu.resources import Resources

REMEMBERED_GRAPHS = 64


class Workspace:
    """An allocation for each buffer, which grows to the largest call so far. Use it under the resources' lock."""

    def __init__(self, resources: Resources, constants: Mapping[int, int]) -> None:
        self.addresses = dict(constants)
        self.clear_statuses = 0
        """Bytes of status words that are known to be 0, as they are after every call that had no fault."""
        self._resources = resources
        self._allocation: dict[int, int] = {}
        self._graphs: OrderedDict[Hashable, object] = OrderedDict()

    def fit(self, nbytes: Mapping[int, int]) -> None:
        short = {buffer: size for buffer, size in nbytes.items() if size > self._allocation.get(buffer, -1)}
        if not short:
            return
        try:
            # With room to spare, or a sequence that grows by one token a call would never keep a graph.
            self._replace(
                {buffer: max(size, self._allocation.get(buffer, 0) * 3 // 2) for buffer, size in short.items()}
            )
        except OutOfMemoryError:
            self._drop(list(self._allocation))
            try:
                self._replace(nbytes)
            except OutOfMemoryError:
                self._drop(list(self._allocation))
                raise

    def graph(self, key: Hashable, nodes: Callable[[], Sequence[Node]]) -> object:
        if key not in self._graphs:
            if len(self._graphs) >= REMEMBERED_GRAPHS:
                self._resources.discard(self._graphs.popitem(last=False)[1])
            self._graphs[key] = self._resources.keep(self._resources.driver.build_graph(nodes()))
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _replace(self, nbytes: Mapping[int, int]) -> None:
        self._drop([buffer for buffer in nbytes if buffer in self._allocation])
        for buffer, size in nbytes.items():
            self.addresses[buffer] = self._resources.allocate(size)
            self._allocation[buffer] = size

    def _drop(self, buffers: list[int]) -> None:
        # A call that was interrupted may have left work behind.
        self._resources.driver.synchronize()
        self.clear_statuses = 0
        while self._graphs:
            self._resources.discard(self._graphs.popitem()[1])
        for buffer in buffers:
            del self._allocation[buffer]
            self._resources.free(self.addresses.pop(buffer))
