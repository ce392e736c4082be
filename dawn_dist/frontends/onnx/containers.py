"""Sequences and optionals inside a model. A sequence is a tuple of values, and leaves no trace in the IR."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from dawn_dist.frontends.onnx import expressions, graphs
from dawn_dist.frontends.onnx.graphs import OnnxValue
from dawn_dist.lowerings.ops.sizes import NotStaticError, fixed

Translate = Callable[[NodeProto, list[Any]], Sequence[Any]]

OPSET = 13
"""The opset of the nodes that these ops become."""
OPS = (
    *("SequenceEmpty", "SequenceConstruct", "SequenceLength", "SequenceAt", "SequenceInsert", "SequenceErase"),
    *("SplitToSequence", "ConcatFromSequence", "Optional", "OptionalHasElement", "OptionalGetElement"),
)


def resolve(node: NodeProto, operands: list[Any], translate: Translate) -> list[Any]:
    given, (name,) = {attribute.name: attribute.i for attribute in node.attribute}, node.output
    first, *others = operands or [None]

    def apply(op: str, *values: OnnxValue, outputs: int = 1, **attributes: Any) -> Sequence[Any]:
        taken, made = [f"input{k}" for k in range(len(values))], [f"{name}_{k}" for k in range(outputs)]
        return translate(helper.make_node(op, taken, made, **attributes), list(values))

    match node.op_type:
        case "SequenceEmpty" | "SequenceConstruct":
            return [tuple(operands)]
        case "SequenceLength":
            return [graphs.constant(name, np.array(len(first), np.int64))]
        case "SequenceAt":
            return [first[_place(_numbers(others[0]), first)]]
        case "SequenceInsert":
            place = _numbers(others[1]) if others[1:] else len(first)
            return [(*first[:place], others[0], *first[place:])]
        case "SequenceErase":
            place = _place(_numbers(others[0]) if others else -1, first)
            return [first[:place] + first[place + 1 :]]
        case "ConcatFromSequence":
            if given.get("new_axis"):
                first = [apply("Unsqueeze", each, _listed([given["axis"]]))[0] for each in first]
            return list(apply("Concat", *first, axis=given["axis"]))
        case "SplitToSequence":
            axis, split = given.get("axis", 0), others[0] if others else graphs.constant(name, np.array(1))
            if not split.shape:
                step, whole = _numbers(split), fixed(first.shape[axis])
                split = _listed([min(step, whole - start) for start in range(0, whole, step)])
            pieces = apply("Split", first, split, outputs=fixed(split.shape[0]), axis=axis)
            is_kept = others or given.get("keepdims", 1)
            return [tuple(each if is_kept else apply("Squeeze", each, _listed([axis]))[0] for each in pieces)]
        case "OptionalHasElement":
            return [graphs.constant(name, np.array(first is not None))]
    return [first]


def _place(position: int, sequence: Sequence[OnnxValue]) -> int:
    if not -len(sequence) <= position < len(sequence):
        raise ValueError(f"a sequence of {len(sequence)} tensors has no position {position}")
    return position % len(sequence)


def _listed(numbers: Sequence[int]) -> OnnxValue:
    return graphs.constant("listed", np.array(numbers, np.int64))


def _numbers(value: OnnxValue) -> Any:
    if value.known is None:
        raise ValueError(f"its operand {value.name!r} must be a constant")
    if dimensions := expressions.symbols(value.known):
        raise NotStaticError(dimensions)
    return value.known.tolist()
