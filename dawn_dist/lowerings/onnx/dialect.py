"""How ONNX is written in MLIR: as torch-mlir does, with a `torch.operator` for each node."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.attributes import SHAPE, SHAPES, read_sizes
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

OPERATOR, TERMINATOR, NONE = "torch.operator", "torch.operator_terminator", "torch.constant.none"
OP_PREFIX, ATTRIBUTE_PREFIX = "onnx.", "torch.onnx."
VERSION = "dawn.version"
"""On a node: the opset in which its op last changed."""
BODIES = "dawn.bodies"
"""On a node with regions: the name of the attribute that each one is."""
EXPECT = "Expect"
"""Dawn's own op, which fails a call unless its two operands are equal."""
CONSTANT, VALUE = "Constant", "value"
"""A constant's value is the flat list of its elements. A shape expression among them is a string."""
MEASURES = "measures"
"""Dawn's own attribute of a node whose result's size depends on data: the dimension that stands for that size."""
LEAST = "dawn.least"
"""On the function: the smallest value of each dimension."""

_NAMES = {dtype: re.sub("^u", "ui", re.sub("^i", "si", dtype)) for dtype in DType} | {DType.BOOL: "i1"}
_TYPE = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],(\w+)>")


def write_type(shape: Sequence[Size], dtype: DType) -> ir.Type:
    marked = (str(size) if isinstance(size, int) else "?" for size in shape)
    return ir.Type.parse(f"!torch.vtensor<[{','.join(marked)}],{_NAMES[dtype]}>")


def read_type(kind: ir.Type, stated: ir.StringAttr | None = None) -> tuple[tuple[Size, ...], DType]:
    """A dynamic type needs its sizes `stated`."""
    match = _TYPE.fullmatch(str(kind))
    if not match or (dtype := next((dtype for dtype, name in _NAMES.items() if name == match[2]), None)) is None:
        raise StageError(f"{kind} is not a tensor of a known rank and type")
    if "?" not in match[1]:
        return tuple(map(int, filter(None, match[1].split(",")))), dtype
    if stated is None or write_type(read_sizes(stated), dtype) != kind:
        raise StageError(f"a {kind} needs sizes that fit it in the attribute {SHAPE} or {SHAPES}")
    return read_sizes(stated), dtype


def read_constant(elements: Sequence[Any], shape: Sequence[Size]) -> Array:
    parsed: list[Any] = [shapes.parse(each) if isinstance(each, str) else each for each in elements]
    return np.reshape(parsed, [shapes.evaluate(size, {}) for size in shape])


def write_attribute(value: Any) -> ir.Attribute:
    if isinstance(value, list):
        return ir.ArrayAttr.get(list(map(write_attribute, value)))
    if isinstance(value, shapes.Expr):
        return ir.StringAttr.get(str(value))
    if isinstance(value, int):
        return builder.integer_attribute((value + (1 << 63)) % (1 << 64) - (1 << 63))
    return ir.StringAttr.get(value) if isinstance(value, str) else ir.FloatAttr.get(ir.F64Type.get(), float(value))


def read_attribute(attribute: ir.Attribute) -> Any:
    return list(map(read_attribute, attribute)) if isinstance(attribute, ir.ArrayAttr) else attribute.value
