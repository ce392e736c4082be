"""Where a contraction's operands lie on a CPU, and how its sums become its output."""

from dawn_dist.ir.graph import tensors
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value
from dawn_dist.ir.mlir.evaluation import Scope, emit_number
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import ceildiv, symbol
from dawn_dist.symbolic import indexing
from dawn_dist.targets.cpu.blocks import PANEL, PANEL_LOOP, Blocking
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder


class Operands:
    def __init__(self, kernel: CpuKernelBuilder, nest: Nest, blocking: Blocking) -> None:
        self._kernel, self._nest, self._blocking = kernel, nest, blocking
        self._matmul, self._lanes = blocking.contraction, blocking.tile.lanes
        self.width = nest.loops[blocking.column]
        self._panel_address = shapes.substitute(
            tensors.address(self._matmul.right), {blocking.column: symbol(PANEL_LOOP) * PANEL}
        )
        self._padding = self._fill_padding()

    def scope(self, batch: list[Value]) -> Scope:
        extents = {**self._nest.extents, PANEL_LOOP: ceildiv(self.width, PANEL)}
        return self._kernel.scope(extents).bind(dict(zip(self._blocking.batch, batch, strict=True)))

    def steps(self) -> tuple[Value, Value]:
        """How far the left operand and the right move with each step of the run."""
        left, right = (
            self._kernel.size(indexing.stride(tensors.address(side), self._blocking.run) or 0)
            for side in (self._matmul.left, self._matmul.right)
        )
        return left, right

    def left(self, scope: Scope) -> Pointer:
        """The start of a run."""
        left = self._matmul.left
        pointer = self._kernel.reads[tensors.memory_of(left.tensor).buffer] + scope.size(tensors.address(left))
        inside = builder.every(*scope.inside(left))
        return pointer if inside is None or self._padding is None else pointer.unless(~inside, self._padding)

    def panels(self, scope: Scope, group: Value, columns: int) -> list[Pointer]:
        """Of the right operand's `group`th `columns`. A group at the edge repeats the last panel."""
        count = columns // PANEL
        numbers = [group * count + offset for offset in range(count)]
        if (panels := ceildiv(self.width, PANEL)) % count != 0:
            numbers = [builder.minimum(number, scope.size(panels - 1)) for number in numbers]
        pointer = self._kernel.reads[tensors.memory_of(self._matmul.right.tensor).buffer]
        return [pointer + scope.bind({PANEL_LOOP: number}).size(self._panel_address) for number in numbers]

    def vectors(self, panels: list[Pointer]) -> list[Pointer]:
        return [panel + lane for panel in panels for lane in range(0, PANEL, self._lanes)]

    def finish(self, scope: Scope, acc: Pointer, first: Value, columns: int) -> None:
        """The epilogue of the row that `scope` is at, for the `sums` of up to `columns` from the `first`."""
        nest, column = self._nest, self._blocking.column

        def write(inside: Scope, _: object) -> None:
            inside.known[self._matmul.sum] = (acc + (inside.indices[column] - first)).load(self._lanes)
            inside.store(self._kernel.writes[0], nest.address, inside.value(nest.value))

        scope.hoist(nest.value)
        scope.sweep(column, self._lanes, write, span=(first, builder.minimum(first + columns, scope.size(self.width))))

    def _fill_padding(self) -> Pointer | None:
        """One run of the padding's value, which stands in for every run that falls outside the tensor."""
        if not isinstance(padded := self._matmul.left.tensor, Padded):
            return None
        count = ceildiv(self._nest.extents[self._blocking.run], self._lanes) * self._lanes
        run = self._kernel.allocate(padded.element, count)
        with builder.loop(0, self._kernel.size(count), self._lanes) as position:
            (run + position).store(emit_number(padded.fill, {}, {}).broadcast(self._lanes))
        return run
