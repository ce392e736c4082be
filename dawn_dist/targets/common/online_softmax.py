"""What every target's schedule of attention shares: one head's operands, and the arithmetic of its online softmax."""

import math
from collections.abc import Sequence

from dawn_dist.ir.graph import elements, expressions, tensors
from dawn_dist.ir.graph.expressions import Score
from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, select
from dawn_dist.ir.mlir.calls import BLOCK, Block, Undefined
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.ir.passes import float32_maths
from dawn_dist.plan.shapes import Size
from dawn_dist.targets.common.kernel_builder import KernelBuilder

QUERY, KEY, VALUE = range(3)
_NEGLIGIBLE = -80.0
"""A score this far below the highest gets a weight of 0, rather than one whose products are subnormal and slow."""


class Head:
    """One attention head's scores, masks and softmax, on scalars or on vectors."""

    def __init__(self, kernel: KernelBuilder, nest: AttentionNest, batch: Sequence[Value], element: str) -> None:
        """`batch` has the index along each of the batch's loops, and `element` is the type of a score."""
        self.kernel, self.attention, self.element, self._address = kernel, nest.attention, element, nest.address
        *outer, self.queries, self.width = self.attention.shape
        self._batch = dict(zip(tensors.axes(outer), batch, strict=True))

    def scope(self, rows: Size, columns: Size) -> Scope:
        return self.kernel.scope(self.attention.extents(rows, columns)).bind(self._batch)

    def matrix(self, operand: int) -> Scope:
        return self.scope(*self.attention.matrices[operand])

    def write(self, scope: Scope, row: Value, value: Value) -> None:
        scope.bind({ROW: row}).store(self.kernel.writes[0], self._address, value.to_float(self.attention.element))

    def scale(self) -> Operand:
        if self.attention.scale is not None:
            return self.attention.scale
        if isinstance(depth := self.attention.depth, int):
            return 1 / math.sqrt(max(depth, 1))
        return builder.apply(
            "math.rsqrt", self.kernel.size(depth).cast("index_cast", "i64").cast("sitofp", self.element)
        )

    def modified(self, scope: Scope, score: Value) -> Value:
        """`scope` is at the score's `ROW` and `COLUMN`."""
        if (modifier := self.attention.modifier) is None:
            return score
        inside = scope.bind({})
        inside.known.update({node: score for node in expressions.walk(modifier) if isinstance(node, Score)})
        return inside.value(modifier).broadcast(score.lanes)

    def masked(self, scope: Scope, score: Value) -> Value:
        """With no fill, a bool is added as 0 or minus infinity, as PyTorch does, so it hides no NaN."""
        for number, mask in enumerate(map(scope.value, self.attention.masks)):
            if (fill := self.attention.masking.fill(number)) is not None:
                score = select(mask, score, fill)
            elif elements.is_float(mask.element):
                score = score + mask.to_float(score.element)
            else:
                score = score + select(mask, score.filled(0.0), -math.inf)
        return score

    def mask_state(self, query: Value, key: Value) -> Value:
        """The `Block` of a score."""
        if (blocks := self.attention.blocks) is None:
            return builder.constant(Block.MIXED if self.attention.masks else Block.OPEN, "i8")
        return self.scope(*self.attention.grid).bind({ROW: query // BLOCK, COLUMN: key // BLOCK}).value(blocks)

    def applied(self, weight: Value) -> Value:
        """What multiplies the values. The row's total takes the weight as it is."""
        is_cleared = self.attention.masking.undefined is Undefined.ZERO_WEIGHTS
        return select(weight.equals(weight), weight, 0.0) if is_cleared else weight

    def share(self, total: Value) -> Value:
        """What normalises a row. The total is 0 if the row sees no key, and NaN if it has a score that is."""
        match self.attention.masking.undefined:
            case Undefined.ZERO_IF_HIDDEN:
                return select(total.equals(0.0), 0.0, 1.0 / total)
            case Undefined.ZERO_WEIGHTS:
                return select(total > 0.0, 1.0 / total, 0.0)
        return 1.0 / total


def higher(highest: Value, score: Value) -> Value:
    """A NaN never becomes the highest. It reaches the result through its weight."""
    return select(score > highest, score, highest)


def floor(highest: Value) -> Value:
    """What a row's scores are measured from, even while it has seen none."""
    return select(highest.equals(-math.inf), 0.0, highest)


def weight(score: Value, highest: Value) -> Value:
    gap = score - floor(highest)
    if gap.element == "f32":
        return select(gap < _NEGLIGIBLE, 0.0, float32_maths.exp_of_normal(gap))
    return builder.apply("math.exp", select(gap < _NEGLIGIBLE, -math.inf, gap))
