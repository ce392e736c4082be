"""What a tile knows of its head, however it takes the queries."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value, select
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.targets.common import online_softmax
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder

QUERY, KEY, VALUE = range(3)


@dataclass(frozen=True)
class Keys:
    """A block of them."""

    first: Value
    count: Value
    is_masked: Value


class Head:
    def __init__(self, kernel: CpuKernelBuilder, nest: AttentionNest, batch: Mapping[str, Value]) -> None:
        self.kernel, self.attention, self._address, self._batch = kernel, nest.attention, nest.address, batch
        *_, self.queries, self.width = self.attention.shape
        self.element = self.attention.computed_in
        self.lanes = kernel.chip.lanes(self.element)

    def scope(self, rows: Size, columns: Size) -> Scope:
        return self.kernel.scope(self.attention.extents(rows, columns)).bind(self._batch)

    def matrix(self, operand: int) -> Scope:
        return self.scope(*self.attention.matrices[operand])

    def read(self, operand: int, scope: Scope, row: Value) -> Value:
        """A vector of a row, at the columns that `scope` is at."""
        assert scope.lanes is not None
        loaded = scope.bind({ROW: row}).value(self.attention.operands[operand])
        return loaded.to_float(self.element).broadcast(scope.lanes.count)

    def write(self, scope: Scope, row: Value, value: Value) -> None:
        scope.bind({ROW: row}).store(self.kernel.writes[0], self._address, value.to_float(self.attention.element))

    def scale(self) -> Operand:
        return online_softmax.scale(self.attention, self.kernel.size(self.attention.depth), self.element)

    def masked(self, scope: Scope, score: Value) -> Value:
        score = online_softmax.masked(self.attention, scope, score)
        if not self.attention.causal:
            return score
        assert scope.lanes is not None
        # The lead is capped, and a key is less than a block ahead of any query that meets it, so 32 bits do.
        lead = builder.minimum(scope.indices[ROW] - scope.indices[COLUMN], scope.lanes.count).cast("index_cast", "i32")
        steps = builder.lane_numbers(scope.lanes.count).cast("index_cast", "i32")
        return select((lead + steps if scope.lanes.loop == ROW else lead - steps) >= 0, score, -math.inf)

    def allocate(self, count: Size) -> Pointer:
        return self.kernel.allocate(self.element, count)

    def fill(self, start: Pointer, count: Operand, number: float) -> None:
        with builder.loop(0, count, self.lanes) as position:
            (start + position).store(builder.constant(number, self.element, self.lanes))


def rounded_up(count: Size, unit: int) -> Size:
    return ceildiv(count, unit) * unit
