"""The arithmetic of attention's online softmax, on scalars or vectors. Every target's schedule uses it."""

import math

from dawn_dist.ir.graph import elements, expressions
from dawn_dist.ir.graph.expressions import Score
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Attention
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, select
from dawn_dist.ir.mlir.calls import BLOCK, Block, Undefined
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.ir.passes import float32_maths

_NEGLIGIBLE = -80.0
"""A score this far below the highest gets a weight of 0, rather than one whose products are subnormal and slow."""


def scale(attention: Attention, depth: Value, element: str) -> Operand:
    if attention.scale is not None:
        return attention.scale
    if isinstance(attention.depth, int):
        return 1 / math.sqrt(max(attention.depth, 1))
    return builder.apply("math.rsqrt", depth.cast("index_cast", "i64").cast("sitofp", element))


def modified(attention: Attention, scope: Scope, score: Value) -> Value:
    """`scope` is at the score's `ROW` and `COLUMN`."""
    if attention.modifier is None:
        return score
    inside = scope.bind({})
    inside.known.update({node: score for node in expressions.walk(attention.modifier) if isinstance(node, Score)})
    return inside.value(attention.modifier).broadcast(score.lanes)


def masked(attention: Attention, scope: Scope, score: Value) -> Value:
    """With no fill, a bool is added as 0 or minus infinity, as PyTorch does, so it hides no NaN."""
    for number, mask in enumerate(map(scope.value, attention.masks)):
        if (fill := attention.masking.fill(number)) is not None:
            score = select(mask, score, fill)
        elif elements.is_float(mask.element):
            score = score + mask.to_float(score.element)
        else:
            score = score + select(mask, score.filled(0.0), -math.inf)
    return score


def block(attention: Attention, scope: Scope, query: Value, key: Value) -> Value:
    """The `Block` of a score. `scope` has the batch axes."""
    if attention.blocks is None:
        return builder.constant(Block.MIXED if attention.masks else Block.OPEN, "i8")
    return scope.bind({ROW: query // BLOCK, COLUMN: key // BLOCK}).value(attention.blocks)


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


def applied(attention: Attention, weight: Value) -> Value:
    """What multiplies the values. The row's total takes the weight as it is."""
    is_cleared = attention.masking.undefined is Undefined.ZERO_WEIGHTS
    return select(weight.equals(weight), weight, 0.0) if is_cleared else weight


def share(attention: Attention, total: Value) -> Value:
    """What normalises a row. The total is 0 if the row sees no key, and NaN if it has a score that is."""
    match attention.masking.undefined:
        case Undefined.ZERO_IF_HIDDEN:
            return select(total.equals(0.0), 0.0, 1.0 / total)
        case Undefined.ZERO_WEIGHTS:
            return select(total > 0.0, 1.0 / total, 0.0)
    return 1.0 / total
