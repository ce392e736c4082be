"""A kernel's function on a CPU, where one thread runs a tile."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value, create
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common.kernel_builder import KernelBuilder
from dawn_dist.targets.cpu.chips import CACHE_LINE, Chip

_CHAINS = 4
"""Independent accumulators in a reduction: an addition takes about four cycles, and a core starts one or two."""
_SCALAR_TILE = 2048
"""Elements in a tile of scalar loops."""


class CpuKernelBuilder(KernelBuilder):
    shuffles_pairs = True

    def __init__(self, function: ir.Operation | ir.OpView, chip: Chip) -> None:
        super().__init__(function)
        self.chip = chip
        self.lanes = chip.lanes("f32")

    def vector_width(self, extent: Size, most: int = 1) -> int:
        """Up to `most` vectors' worth, if the loop is long or they divide it, and no more lanes than it can fill."""
        count, width = indexing.estimate(extent), self.lanes * most
        while width > self.lanes and extent % width != 0 and count < 8 * width:
            width //= 2
        while width // 2 >= max(count, 2) and isinstance(extent, int):
            width //= 2
        return width

    def reduction_width(self, extent: Size) -> int:
        return self.vector_width(extent, _CHAINS)

    def share_out(self, count: Size, work: int) -> tuple[Value, Value]:
        return self.split_in_blocks({}, count, max(1, _SCALAR_TILE * indexing.estimate(count) // max(work, 1)))[1]

    def split_in_blocks(
        self, outer: indexing.Extents, count: Size, block: int
    ) -> tuple[dict[str, Value], tuple[Value, Value]]:
        """A tile takes one step of each `outer` loop, and a block of the next loop's `count`. Gives this tile's."""
        *indices, number = self.split([*outer.values(), ceildiv(count, block)])
        span = number * block, builder.minimum(number * block + block, self.size(count))
        return dict(zip(outer, indices, strict=True)), span

    def carve(self, kind: ir.Type, nbytes: Size, dynamic_sizes: Sequence[ir.Value]) -> ir.Value:
        offset = self.reserve(ceildiv(nbytes, CACHE_LINE) * CACHE_LINE)
        return create("memref.view", [self._scratch, offset.raw, *dynamic_sizes], [kind]).result

    def allocate(self, element: str, count: Size) -> Pointer:
        """Scratch memory, which starts on a cache line."""
        nbytes = count * elements.itemsize(element)
        return Pointer(self.carve(Pointer.type_for(element), nbytes, [self.size(count).raw]), element)
