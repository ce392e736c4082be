"""Tiles in shared memory, and the copying of an operand into them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dawn_dist.ir.graph import elements, tensors
from dawn_dist.ir.graph.contractions import Factor
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value
from dawn_dist.ir.mlir.evaluation import Scope, decode, emit_number
from dawn_dist.plan import shapes
from dawn_dist.symbolic import indexing
from dawn_dist.targets.gpu.chips import WIDEST
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder, vector_width
from dawn_dist.targets.gpu.vendor import SharedMatrix

_BANK_PIECES = 8
"""The banks of shared memory span 128 bytes: this many of the widest accesses."""
_NARROWEST_COPY = 4


@dataclass(frozen=True)
class SharedTile:
    """`rows` runs of `depth` elements, both powers of two.

    A row's 16-byte pieces are swizzled by its number, so that the same piece of any eight adjacent rows lies in
    different banks. Rows eight apart are swizzled alike. A tile that is deeper than the banks are wide is cut into
    panels that are not, one after the other. This is the layout that `wgmma` reads.
    """

    start: Pointer
    rows: int
    depth: int

    def __add__(self, offset: Operand) -> "SharedTile":
        return replace(self, start=self.start + offset)

    @property
    def pitch(self) -> int:
        """Elements from one row to the next."""
        return min(self.depth, _BANK_PIECES * self._piece)

    @property
    def _piece(self) -> int:
        return WIDEST // elements.itemsize(self.start.element)

    def at(self, row: Value, k: Operand) -> Pointer:
        pieces = self.pitch // self._piece
        twist = row // (_BANK_PIECES // pieces) % pieces
        panel, k = self._split(k)
        return self.start + row * self.pitch + ((twist * self._piece) ^ k) + panel

    def matrix(self, row: Operand, k: int, *, transposed: bool = False) -> SharedMatrix:
        """For an instruction that swizzles addresses itself."""
        panel, within = self._split(k)
        start = self.start + row * self.pitch + (panel + within)
        return SharedMatrix(start, self.pitch, self.rows * self.pitch, transposed)

    def _split(self, k: Operand) -> tuple[Operand, Operand]:
        """Where the panel of `k` starts, and its place in a row of that."""
        return (0, k) if self.depth == self.pitch else (k // self.pitch * (self.rows * self.pitch), k % self.pitch)


@dataclass(frozen=True)
class Matrix:
    """An operand in global memory. Each group of loops is stepped as one."""

    factor: Factor
    rows: indexing.Extents
    depth: indexing.Extents


class Stager:
    """Copies tiles of a matrix. Beyond its depth come zeros, and beyond its last row that row again, or zeros too."""

    def __init__(
        self, kernel: GpuKernelBuilder, scope: Scope, matrix: Matrix, like: SharedTile, zeros_below: bool = False
    ) -> None:
        self.kernel, self.scope, self.matrix, self.like, self.zeros_below = kernel, scope, matrix, like, zeros_below
        load = self.load = matrix.factor.load
        self.address, self.buffer = matrix.factor.address, matrix.factor.memory.buffer
        self.width = self._width()
        self.fill = load.tensor.fill if isinstance(load.tensor, Padded) else None
        is_plain = load.element == like.start.element and (self.fill is None or repr(self.fill.value) == "0.0")
        is_wide = self.width * elements.itemsize(load.element) >= _NARROWEST_COPY
        self.copies = kernel.vendor.copies if is_plain and is_wide else None

    def start(self, tile: SharedTile, top: Value, first: Value, *, may_end: bool) -> Callable[[], None]:
        """Starts to copy from row `top` and depth `first`, and gives what finishes that.

        Between the two, the data is on its way to registers. Asynchronous copies are instead committed and waited for.
        `may_end` says that the depth may end before the tile does.
        """
        stores: list[Callable[[], None]] = []
        with modules.location_of(self.load.origins) as location:
            for row, k in self._pieces():
                stores += self._copy(tile.at(row, k), top + row, first + k, may_end)

        def finish() -> None:
            with location:
                for store in stores:
                    store()

        return finish

    def _copy(self, target: Pointer, row: Value, k: Value, may_end: bool) -> list[Callable[[], None]]:
        matrix, scope = self.matrix, self.scope
        height, depth = (shapes.product(loops.values()) for loops in (matrix.rows, matrix.depth))
        present = k.within(scope.size(depth)) if may_end else None
        if height % self.like.rows != 0 and self.zeros_below:
            present = builder.every(present, row.within(scope.size(height)))
        elif height % self.like.rows != 0:
            row = builder.minimum(row, scope.size(height - 1))
        scope = scope.bind(scope.unravel(matrix.rows, row) | scope.unravel(matrix.depth, k))
        wanted = builder.every(present, *scope.inside(self.load))
        offset = scope.size(self.address)
        # A thread with nothing to read is given the operand's first element, which is always there.
        source = self.kernel.reads[self.buffer]
        source += builder.select(wanted, offset, 0) if wanted else offset
        if self.copies:
            self.copies.start(target, source, self.width, wanted)
            return []
        loaded = source.load(self.width if self.width > 1 else None)

        def store() -> None:
            value = builder.select(wanted, loaded, emit_number(self.fill, {}, {})) if wanted and self.fill else loaded
            value = builder.select(present, value, 0.0) if present else value
            value = value if value.element == target.element else decode(matrix.factor, value)
            target.store(value.to_float(target.element))

        return [store]

    def _pieces(self) -> list[tuple[Value, Value]]:
        """The row and `k` of each vector that this thread copies. Adjacent threads take adjacent memory."""
        tile, threads, thread = self.like, self.kernel.threads, self.kernel.thread
        down_rows = self.width == 1 and indexing.stride(self.address, list(self.matrix.rows)[-1]) == 1
        fast = tile.rows if down_rows else tile.depth // self.width
        numbers = range(0, tile.rows * tile.depth // self.width, threads)
        places = [(thread // fast + number // fast, thread % fast + number % fast) for number in numbers]
        return [(minor, major) if down_rows else (major, minor * self.width) for major, minor in places]

    def _width(self) -> int:
        """Elements that are adjacent, aligned, and all on one side of any padding."""
        load, (run, extent) = self.load, list(self.matrix.depth.items())[-1]
        if indexing.stride(self.address, run) != 1 or run in tensors.padded_loops(load):
            return 1
        aligned = self.kernel.alignment(self.buffer) // elements.itemsize(load.element)
        each = self.like.rows * self.like.depth // self.kernel.threads
        starts = shapes.substitute(self.address, {run: 0})
        kinds = (load.element, self.like.start.element)
        return min(aligned, each, *(vector_width(size, e) for size in (extent, starts) for e in kinds))
