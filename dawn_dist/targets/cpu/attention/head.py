"""What a tile knows of its head, however it takes the queries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value, select
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.targets.common.online_softmax import Head
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder


@dataclass(frozen=True)
class Keys:
    """A block of keys, which a tile takes in one step."""

    first: Value
    count: Value
    is_masked: Value


class CpuHead(Head):
    kernel: CpuKernelBuilder

    def __init__(self, kernel: CpuKernelBuilder, nest: AttentionNest, batch: Sequence[Value]) -> None:
        super().__init__(kernel, nest, batch, nest.attention.computed_in)
        self.lanes = kernel.chip.lanes(self.element)

    def read(self, operand: int, scope: Scope, row: Value) -> Value:
        """A vector of a row, at the columns that `scope` is at."""
        assert scope.lanes is not None
        loaded = scope.bind({ROW: row}).value(self.attention.operands[operand])
        return loaded.to_float(self.element).broadcast(scope.lanes.count)

    def masked(self, scope: Scope, score: Value) -> Value:
        """Applies the masks, and then the causal flag."""
        score = super().masked(scope, score)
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
