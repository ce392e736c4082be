"""Where a contraction's operands lie on a CPU, and how its accumulators become its output."""

from dawn_dist.ir.graph.contractions import Factor
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value
from dawn_dist.ir.mlir.evaluation import Scope, emit_number
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import ceildiv, symbol
from dawn_dist.symbolic import indexing
from dawn_dist.targets.cpu.blocks import PANEL_LOOP, Blocking
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder
from dawn_dist.targets.cpu.microkernel import Stream


class Operands:
    def __init__(self, kernel: CpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
        self._kernel, self._nest, self._blocking = kernel, nest, blocking
        self._left, self._right = blocking.contraction.left, blocking.contraction.right
        self._lanes, self._panel = blocking.tile.lanes, blocking.tile.panel
        self.width = nest.loops[blocking.column]
        self.panel_count = ceildiv(self.width, self._panel)
        self._panel_address = shapes.substitute(
            self._right.address, {blocking.column: symbol(PANEL_LOOP) * self._panel}
        )
        self._padding = self._fill_padding()

    def scope(self, batch: list[Value]) -> Scope:
        extents = {**self._nest.extents, PANEL_LOOP: self.panel_count}
        return self._kernel.scope(extents).bind(dict(zip(self._blocking.batch, batch, strict=True)))

    def left(self, scope: Scope) -> Pointer:
        """Where the left operand's innermost loop of K starts, or a run of fill values if it lies in the padding."""
        pointer = self._kernel.reads[self._left.memory.buffer] + scope.size(self._left.address)
        inside = builder.every(*scope.inside(self._left.load))
        return pointer if inside is None or self._padding is None else pointer.unless(~inside, self._padding)

    def panels(self, scope: Scope, group: Value, columns: int) -> list[Pointer]:
        """Of the right operand's `group`th `columns`. A group at the edge repeats the last panel."""
        count = columns // self._panel
        numbers = [group * count + offset for offset in range(count)]
        if self.panel_count % count != 0:
            numbers = [builder.minimum(number, scope.size(self.panel_count - 1)) for number in numbers]
        pointer = self._kernel.reads[self._right.memory.buffer]
        return [pointer + scope.bind({PANEL_LOOP: number}).size(self._panel_address) for number in numbers]

    def streams(self, runs: list[Pointer], panels: list[Pointer]) -> tuple[Stream, Stream]:
        """The microkernel's operands, from the start of each row's run and of each panel."""

        def stream(starts: list[Pointer], side: Factor) -> Stream:
            return Stream(starts, self._kernel.size(indexing.stride(side.address, self._blocking.run) or 0), side)

        vectors = [panel + lane for panel in panels for lane in range(0, self._panel, self._lanes)]
        return stream(runs, self._left), stream(vectors, self._right)

    def finish(self, scope: Scope, acc: Pointer, first: Value, columns: int) -> None:
        """The epilogue of the row that `scope` is at, for the accumulators of up to `columns` from the `first`."""
        nest, column, total = self._nest, self._blocking.column, self._blocking.contraction.sum

        def write(inside: Scope, _: object) -> None:
            inside.known[total] = (acc + (inside.indices[column] - first)).load(self._lanes)
            inside.store(self._kernel.writes[0], nest.address, inside.value(nest.value))

        scope.hoist(nest.value)
        scope.sweep(column, self._lanes, write, span=(first, builder.minimum(first + columns, scope.size(self.width))))

    def _fill_padding(self) -> Pointer | None:
        """One run of the padding's value, which stands in for every run that falls outside the tensor."""
        if not isinstance(padded := self._left.load.tensor, Padded):
            return None
        count = ceildiv(self._nest.extents[self._blocking.run], self._lanes) * self._lanes
        run = self._kernel.allocate(padded.element, count)
        with builder.loop(0, self._kernel.size(count), self._lanes) as position:
            (run + position).store(emit_number(padded.fill, {}, {}).broadcast(self._lanes))
        return run
