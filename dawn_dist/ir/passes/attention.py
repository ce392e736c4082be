"""Attention by its definition, as plain Linalg that stores all the scores. It shares no arithmetic with a schedule."""

import math
from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import elements, expressions, tensors
from dawn_dist.ir.graph.expressions import Apply, Number, Reduce, Scalar, Score
from dawn_dist.ir.graph.tensors import COLUMN, ROW
from dawn_dist.ir.linalg import nests, writer
from dawn_dist.ir.linalg.nests import AttentionNest, Nest
from dawn_dist.ir.linalg.signatures import read_signature
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.calls import BLOCK, Block, Masking, Undefined
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import indexing

_KEY, _DEPTH = "%key", "%depth"


def expand(module: ir.Module) -> None:
    """Rewrites an attention kernel in place, and leaves any other as it is."""
    if not modules.find(module, "func.call".__eq__):
        return
    if not isinstance(nest := nests.read_kernel(module), AttentionNest):
        return
    plain = modules.parse(writer.write_nest(as_nest(nest), read_signature(module)))
    # All of it stands for the call.
    modules.relocate(modules.main_function(plain), modules.position_location(1))
    modules.refill(module, plain)


def as_nest(nest: AttentionNest) -> Nest:
    """Halves are computed in float32."""
    attention = nest.attention
    element = attention.computed_in
    # A written kernel's result has an axis for each loop, so those of size 1 stay.
    loops = tensors.by_axis(attention.shape)
    index = tensors.identity(attention.shape)
    keys, depth = {_KEY: attention.keys}, {_DEPTH: attention.depth}
    query, column, key, term = index[-2], index[-1], symbol(_KEY), symbol(_DEPTH)
    zero, hidden = Number(element, 0.0), Number(element, -math.inf)

    def at(root: Scalar, row: Size, column: Size, score: Scalar = zero) -> Scalar:
        rewriter = expressions.Rewriter(loops | keys | depth, lambda node: score if isinstance(node, Score) else node)
        return rewriter.rewrite(root, {ROW: row, COLUMN: column})

    def operand(number: int, row: Size, column: Size) -> Scalar:
        return converted(at(attention.operands[number], row, column), element)

    def apply(op: str, *arguments: Scalar) -> Scalar:
        return Apply(element, op, arguments)

    def where_equal(value: Scalar, special: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
        return apply("arith.select", Apply("i1", "arith.cmpf", (value, special), "oeq"), then, otherwise)

    def total(over: dict[str, Size], value: Scalar) -> Scalar:
        return Reduce(element, "arith.addf", over, zero, value)

    scale: Scalar
    if attention.scale is None:
        scale = apply("math.rsqrt", apply("arith.sitofp", Number("i64", attention.depth)))
    else:
        scale = Number(element, attention.scale)
    matmul = total(depth, apply("arith.mulf", operand(0, query, term), operand(1, key, term)))
    score = apply("arith.mulf", matmul, scale)
    if attention.modifier:
        score = at(attention.modifier, query, key, score)
    unmasked, score = score, masked(score, [at(mask, query, key) for mask in attention.masks], attention.masking)
    if attention.blocks:
        block = at(attention.blocks, query // BLOCK, key // BLOCK)
        for state, then in ((Block.OPEN, unmasked), (Block.HIDDEN, hidden)):
            score = apply(
                "arith.select", Apply("i1", "arith.cmpi", (block, Number("i8", int(state))), "eq"), then, score
            )
    if attention.causal:
        score = causal(score, query, key)

    highest = Reduce(element, "arith.maxnumf", keys, hidden, score)
    weight = apply("math.exp", apply("arith.subf", score, where_equal(highest, hidden, zero, highest)))
    weights = total(keys, weight)
    if attention.masking.undefined is Undefined.ZERO_WEIGHTS:
        weight = where_equal(weight, weight, weight, zero)
        weights = apply("arith.select", Apply("i1", "arith.cmpf", (weights, zero), "ogt"), weights, hidden)
    result = apply("arith.divf", total(keys, apply("arith.mulf", weight, operand(2, key, column))), weights)
    if attention.masking.undefined is Undefined.ZERO_IF_HIDDEN:
        result = where_equal(weights, zero, zero, result)
    return Nest(loops, converted(result, attention.element), indexing.dot(index, nest.strides))


def masked(score: Scalar, masks: Sequence[Scalar], masking: Masking) -> Scalar:
    element = score.element
    for number, mask in enumerate(masks):
        if (fill := masking.fill(number)) is not None:
            score = Apply(element, "arith.select", (mask, score, Number(element, fill)))
            continue
        if mask.element == "i1":
            mask = Apply(element, "arith.select", (mask, Number(element, 0.0), Number(element, -math.inf)))
        score = Apply(element, "arith.addf", (score, converted(mask, element)))
    return score


def causal(score: Scalar, query: Size, key: Size) -> Scalar:
    visible = Apply("i1", "arith.cmpi", (Number("index", key), Number("index", query)), "sle")
    return Apply(score.element, "arith.select", (visible, score, Number(score.element, -math.inf)))


def converted(value: Scalar, element: str) -> Scalar:
    if value.element == element:
        return value
    return Apply(
        element, "arith.extf" if elements.bits(value.element) < elements.bits(element) else "arith.truncf", (value,)
    )
