"""The simulator as a driver that also takes the launches which state their own grid."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dawn_dist.runtime.gpu.driver import Node, TiledTensor
from dawn_dist.simulator import kernels
from dawn_dist.simulator.device import Simulator
from dawn_dist.simulator.kernels import Geometry
from dawn_dist.simulator.tensor_maps import TensorMap


class GridSimulator(Simulator):
    def issue(self, node: Node) -> None:
        if node.grid is None:
            return self.launch(node.function, node.blocks, node.threads, node.arguments)
        maps = {place: self._tensor_map(node.arguments[place], tiled) for place, tiled in node.grid.tensor_maps.items()}
        words = [maps.get(place, word) for place, word in enumerate(node.arguments)]
        geometry = Geometry(node.grid.blocks, node.threads, node.grid.shared)
        self._kernel(node.function).run(self._memory, self._chip, geometry, range(geometry.blocks), words)
        for address in maps.values():
            self.free(address)
        return None

    def replay(self, graph: object) -> None:
        assert isinstance(graph, list), "`build_graph` gives the nodes in order"
        for node in graph:
            self.issue(node)

    def _kernel(self, function: object) -> kernels.Kernel:
        assert isinstance(function, kernels.Kernel)
        return function

    def _tensor_map(self, address: int, tiled: TiledTensor) -> int:
        # A map holds only the sizes and strides of its tensor, so no element of this one is read.
        strides = [stride * tiled.dtype.itemsize for stride in tiled.strides]
        tensor = as_strided(np.empty(1, f"u{tiled.dtype.itemsize}"), tiled.shape, strides)
        encoded = TensorMap(tensor, tiled.box.shape, tiled.box.swizzle).encode(address)  # type: ignore[arg-type]
        self.upload(place := self.allocate(len(encoded)), np.frombuffer(encoded, np.uint8))
        return place
