"""A kernel's function on a GPU, where a block of threads runs a tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value, create
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import facts
from dawn_dist.targets.common.kernel_builder import KernelBuilder
from dawn_dist.targets.gpu.chips import WIDEST, Chip
from dawn_dist.targets.gpu.vendor import Vendor, numbering

GLOBAL, SHARED = 1, 3
"""LLVM's address spaces, on both vendors."""
THREADS = 256
"""In a block, unless a schedule has a reason: several blocks then fit a multiprocessor, whatever their registers."""


@dataclass(frozen=True)
class SharedRegion:
    """Shared memory, which may hold different things in turn."""

    raw: ir.Value
    nbytes: int

    def view(self, element: str) -> Pointer:
        count = builder.constant(self.nbytes // elements.itemsize(element))
        operands = [self.raw, builder.constant(0).raw, count.raw]
        return Pointer(create("memref.view", operands, [Pointer.type_for(element, SHARED)]).result, element)


class GpuKernelBuilder(KernelBuilder):
    def __init__(self, function: ir.Operation | ir.OpView, chip: Chip, vendor: Vendor) -> None:
        super().__init__(function)
        self.chip, self.vendor = chip, vendor
        self._regions: list[SharedRegion] = []

    @property
    def threads(self) -> int:
        return int(self.stated(facts.THREADS)) if facts.THREADS in self.function.attributes else 1

    @cached_property
    def thread(self) -> Value:
        with ir.InsertionPoint.at_block_begin(self.function.regions[0].blocks[0]):
            return Value.of(numbering(self.vendor.thread_id, self.threads)).cast("index_castui", "index")

    @property
    def lane(self) -> Value:
        return self.thread % self.chip.warp

    def launch(self, threads: int, blocks: Sequence[Size]) -> list[Value]:
        """This block's place in a grid of `blocks`."""
        self.state(facts.THREADS, threads)
        return self.split(blocks)

    def launch_groups(self, count: Size, size: int = 1) -> Value:
        """Starts `count` groups of `size` threads, and some more to fill the last block. Gives this group's number."""
        threads = max(size, THREADS)
        if size > self.chip.warp:
            threads = size  # It combines through shared memory, which is the whole block's.
        while threads > max(size, self.chip.warp) and threads // 2 >= indexing.estimate(count) * size:
            threads //= 2
        (block,) = self.launch(threads, [ceildiv(count, threads // size)])
        return block * (threads // size) + self.thread // size

    def reduction_width(self, extent: Size) -> int | None:
        return None

    def share_out(self, count: Size, work: int) -> tuple[Value, Value]:
        number = self.launch_groups(count)
        return number, builder.minimum(number + 1, self.size(count))

    def carve(self, kind: ir.Type, nbytes: Size, dynamic_sizes: Sequence[ir.Value]) -> ir.Value:
        each, threads = ceildiv(nbytes, WIDEST) * WIDEST, self.threads * shapes.parse(self.stated(facts.TILES))
        offset = self.reserve(each * threads) + (self.tile * self.threads + self.thread) * self.size(each)
        generic = create("memref.memory_space_cast", [self._scratch], [Pointer.type_for("i8")]).result
        return create("memref.view", [generic, offset.raw, *dynamic_sizes], [kind]).result

    def share(self, nbytes: int, alignment: int = WIDEST) -> SharedRegion:
        if (total := nbytes + sum(region.nbytes for region in self._regions)) > self.chip.block_shared:
            raise StageError(f"it needs {total} bytes of shared memory, and a block may have {self.chip.block_shared}")
        if (static := total - max([nbytes, *(region.nbytes for region in self._regions)])) > self.chip.static_shared:
            raise StageError(f"it needs {static} bytes of static shared memory, and may have {self.chip.static_shared}")
        kind = ir.MemRefType.get([nbytes], builder.type_of("i8"), memory_space=builder.integer_attribute(SHARED))
        name = f"shared{len(self._regions)}"
        with ir.InsertionPoint(self.function):
            create(
                "memref.global",
                sym_name=ir.StringAttr.get(name),
                sym_visibility=ir.StringAttr.get("private"),
                type=ir.TypeAttr.get(kind),
                initial_value=ir.UnitAttr.get(),
                alignment=builder.integer_attribute(alignment),
            )
        found = ir.Operation.create("memref.get_global", [kind], attributes={"name": ir.FlatSymbolRefAttr.get(name)})
        self._regions.append(SharedRegion(found.result, nbytes))
        return self._regions[-1]

    def state_tile(self, tile: object, smaller: object | None) -> None:
        self.state(facts.TILE, tile)
        if smaller:
            self.state(facts.SMALLER_TILE, smaller)

    def alignment(self, buffer: int) -> int:
        return int(self.stated(facts.ALIGNMENTS).split()[buffer])

    def exchange(self, value: Value, distance: int) -> Value:
        """The scalar that the thread `thread ^ distance` of this warp passes."""
        bits = elements.bits(value.element)
        whole = f"i{bits}"
        if value.element != whole:
            op = "index_cast" if value.element == "index" else "bitcast"
            return self.exchange(value.cast(op, whole), distance).cast(op, value.element)
        if bits < 32:
            return self.exchange(value.cast("extui", "i32"), distance).cast("trunci", whole)
        if bits == 32:
            return self.vendor.exchange(value, self.lane, distance)
        low, high = (self.exchange(half.cast("trunci", "i32"), distance) for half in (value, value >> 32))
        return low.cast("extui", whole) | high.cast("extui", whole) << 32

    def combine(self, op: str, value: Value, size: int) -> Value:
        """Over each aligned group of `size` lanes. All of them get the very same result, as `op` commutes."""
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            value = builder.apply(op, value, self.exchange(value, distance))
        return value


def vector_width(extent: Size, element: str) -> int:
    """The most elements in one access that leave no ragged end."""
    width = WIDEST // elements.itemsize(element)
    while extent % width != 0:
        width //= 2
    return width
