"""Tells the constants of a model's code, which stay in the IR, from its weights, and does arithmetic on them."""

import math
import warnings
from collections.abc import Sequence
from typing import cast

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from dawn_dist.errors import StageError
from dawn_dist.frontends.onnx import files
from dawn_dist.frontends.onnx.graphs import OnnxValue
from dawn_dist.runtime.tensors import Array

_SETTINGS = {"Pow": (1,), "Where": (1, 2), "Clip": (1, 2), "Pad": (2,)}
"""For each op, the operands that are settings and not trained weights, if they are scalars."""
_SHAPE_ARITHMETIC = frozenset(
    """Abs Add And Cast Ceil Clip Concat ConstantOfShape CumSum Div Equal Expand Flatten Floor Gather GatherElements
    Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg NonZero Not Or Pad Pow Range Reciprocal ReduceMax
    ReduceMin ReduceProd ReduceSum Relu Reshape Round ScatterElements ScatterND Sign Slice Split Sqrt Squeeze Sub Sum
    Tile Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
)
_LISTED = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def literals(graph: GraphProto) -> set[str]:
    """Exporters make initializers of the scalars in a model's code too, so these are told by their use."""
    weights = {tensor.name for tensor in graph.initializer}
    nodes = list(files.nested(graph.node))
    # A scalar on either side of a matmul of two activations is attention's scale.
    matmuls = [node for node in nodes if node.op_type == "MatMul" and weights.isdisjoint(node.input)]
    factors, scores = ({name for node in matmuls for name in getattr(node, side)} for side in ("input", "output"))
    found: set[str] = set()
    for node in nodes:
        found.update(name for place, name in enumerate(node.input) if place in _SETTINGS.get(node.op_type, ()))
        if node.op_type in ("Mul", "Div") and not (factors.isdisjoint(node.output) and scores.isdisjoint(node.input)):
            found.update(node.input)
    return found & {tensor.name for tensor in graph.initializer if math.prod(tensor.dims) == 1}


def array(tensor: TensorProto) -> Array:
    try:
        if files.is_external(tensor):
            element = helper.tensor_dtype_to_np_dtype(tensor.data_type).newbyteorder("<")
            return np.frombuffer(files.mapped(tensor), element).reshape(tensor.dims)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise StageError(f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}: {error}") from None


def held_by(node: NodeProto) -> TensorProto:
    """What a `Constant` holds."""
    (attribute,) = node.attribute
    if attribute.name == "value":
        return cast(TensorProto, attribute.t)
    if attribute.name not in _LISTED:
        raise ValueError(f"{attribute.name} is not supported")
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), _LISTED[attribute.name]))


def worked_out(value: OnnxValue) -> Array | None:
    """The elements of a value of any size, if they follow from constants and weights by shape arithmetic."""
    if value.weight is not None:
        return array(value.weight)
    if (operation := value.operation) is None or operation.node is None:
        return None if value.known is None or value.known.dtype == object else value.known
    operands: list[Array | None] = []
    for operand in operation.operands:
        operands.append(worked_out(operand) if operand else None)
        if operand and operands[-1] is None:
            return None
    results = evaluate(operation.node, operation.version, operands)
    return results[operation.results.index(value)] if results else None


def evaluate(node: NodeProto, opset: int, operands: Sequence[Array | None]) -> list[Array] | None:
    """By ONNX's reference implementation. None if that has no answer, or the op is best left to its rule."""
    if node.op_type not in _SHAPE_ARITHMETIC:
        return None
    feeds = {name: value for name, value in zip(node.input, operands, strict=False) if value is not None}
    inputs, outputs = ([*map(helper.make_empty_tensor_value_info, names)] for names in (feeds, node.output))
    try:
        with warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(helper.make_graph([node], "", inputs, outputs), {"": opset}).run(None, feeds)
    except Exception:
        return None
    return list(map(np.asarray, results)) if all(isinstance(x, np.ndarray | np.generic) for x in results) else None
