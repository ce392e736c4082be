"""Lowers elementwise ops, with PyTorch's broadcasting, type promotion and Python scalars.

Upstream's lowering and its folders get those wrong for many types, so this runs before them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch_mlir import ir

from dawn_dist.ir.graph.elements import HALVES
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Value, create
from dawn_dist.lowerings.linalg import generics, tensors
from dawn_dist.lowerings.ops import scalars
from dawn_dist.lowerings.torch import arithmetic
from dawn_dist.lowerings.torch.arithmetic import DTYPES, FUNCTIONS, PREDICATES
from dawn_dist.lowerings.torch.operands import constant, is_constant, producer
from dawn_dist.plan.model import DType

_NAME = re.compile(r"torch\.(?:aten|prims)\.(\w+)(?:\.(?:Tensor|Scalar|self|dtype$)\w*)?")
_TENSOR = re.compile(rf"!torch\.vtensor<\[([\d?,]*)\],({'|'.join(DTYPES)})>")
_NUMBERS = {"!torch.bool": DType.BOOL, "!torch.int": DType.I64, "!torch.float": DType.F64}
_OPTIONS = ("torch.constant.none", "torch.constant.str")
_CONVERSIONS = {"to": slice(1), "convert_element_type": slice(1), "scalar_tensor": slice(1), "full": slice(1, 2)}
"""Each with the operand that it converts."""
_EXACT_SCALARS = ("mul", "div", "leaky_relu")
"""On halves, PyTorch does these in float32, without rounding a scalar operand to a half first."""
_WRITTEN = "dawn.written"
"""Until `mark_roundings`, on a cast that the model writes. It is a `to`, where a decomposition's is a prim."""


@dataclass(frozen=True)
class _Argument:
    dtype: DType
    given: Any
    """A value of the torch dialect, or a Python number."""
    shape: tuple[int, ...] | None = None
    """None unless the operand is a tensor."""

    @property
    def priority(self) -> int:
        """In promotion: Python scalars, then tensors of rank 0, then the others."""
        return 0 if self.shape is None else 1 + bool(self.shape)

    @property
    def builtin_type(self) -> ir.Type:
        element = builder.type_of(scalars.element(self.dtype))
        return element if self.shape is None else ir.RankedTensorType.get(list(self.shape), element)

    def builtin(self) -> ir.Value:
        kind = self.builtin_type
        return create(f"torch_c.to_{kind if self.shape is None else 'builtin_tensor'}", [self.given], [kind]).result


def lower(module: ir.Module) -> None:
    for op in modules.find(module, lambda name: name == "torch.operator" or _function(name) is not None):
        name = _function(op.attributes["name"].value if op.name == "torch.operator" else op.name)
        if name is None or len(op.results) != 1 or (result := _tensor(op.result)) is None:
            continue
        operands = list(op.operands)[_CONVERSIONS.get(name, slice(None))]
        options = [constant(value) for value in operands if producer(value) in _OPTIONS]
        arguments = [each for value in operands if (each := _argument(value))]
        if len(arguments) + len(options) < len(operands):
            continue
        if name in _CONVERSIONS and operands[0].type == op.result.type:
            modules.replace(op, operands[0])
            continue
        if name in ("add", "sub") and len(arguments) == 3 and arguments[2].given == 1:
            arguments.pop()
        with ir.InsertionPoint(op), op.location:
            inputs = [each.builtin() for each in arguments if each.priority]
            kind = result.builtin_type
            sizes = _listed_sizes(op.operands[0], kind) if name == "full" else _broadcast_sizes(inputs, kind)
            made = _lowered(name, result.dtype, arguments, options, inputs, generics.empty(kind, sizes))
            modules.replace(op, create("torch_c.from_builtin_tensor", [made], [op.result.type]).result)


def mark_roundings(module: ir.Module) -> None:
    """A conversion to a half that only ends an op, such as a matmul, need not round inside a kernel."""
    for op in modules.find(module, "arith.truncf".__eq__):
        if _WRITTEN in op.attributes:
            del op.attributes[_WRITTEN]
        elif str(op.result.type) in HALVES:
            op.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")


def _function(op: str) -> str | None:
    name = match[1] if (match := _NAME.fullmatch(op)) else None
    return name if name in FUNCTIONS or name in PREDICATES or name in _CONVERSIONS else None


def _tensor(value: ir.Value) -> _Argument | None:
    if (match := _TENSOR.fullmatch(str(value.type))) is None:
        return None
    sizes = (ir.ShapedType.get_dynamic_size() if size == "?" else int(size) for size in match[1].split(",") if size)
    return _Argument(DTYPES[match[2]], value, tuple(sizes))


def _argument(value: ir.Value) -> _Argument | None:
    """None if it is no number, or has a type that Dawn does not compute in."""
    # The importer boxes a Python float that stands for a tensor as a float32, whatever the op's type is.
    if producer(value) == "torch.prim.NumToTensor.Scalar":
        return _argument(value.owner.operands[0])
    if dtype := _NUMBERS.get(str(value.type)):
        return _Argument(dtype, constant(value) if is_constant(value) else value)
    return _tensor(value)


def _listed_sizes(sizes: ir.Value, kind: ir.Type) -> list[Operand]:
    listed = (_Argument(DType.I64, size) for size in (sizes.owner.operands if generics.is_dynamic(kind) else ()))
    return [Value.of(size.builtin()).cast("index_cast", "index") for size in listed]


def _broadcast_sizes(inputs: Sequence[ir.Value], kind: ir.Type) -> list[Operand]:
    """A dynamic size is never broadcast, so all that meet on an axis must be equal."""
    sizes: list[Operand] = []
    for axis in range(-kind.rank, 0):
        whole = [each for each in inputs if each.type.rank >= -axis and each.type.shape[axis] != 1]
        found = [generics.sizes_of(each)[axis] for each in whole] or [1]
        for other in found[1:]:
            if isinstance(other, Value) or isinstance(found[0], Value):
                tensors.require(builder.compare("eq", found[0], other), "the sizes of its operands must be equal")
        sizes.append(found[0])
    return sizes


def _lowered(
    name: str, dtype: DType, arguments: list[_Argument], options: list[Any], inputs: list[ir.Value], output: ir.Value
) -> ir.Value:
    loops, inner = generics.loops(output.type.rank), _computed_in(name, dtype, arguments)
    numbers = {each: each.builtin() for each in arguments if not each.priority and isinstance(each.given, ir.Value)}

    def index(tensor: ir.Value) -> list[ir.AffineExpr]:
        first = len(loops) - tensor.type.rank
        sizes = zip(tensor.type.shape, output.type.shape[first:], loops[first:], strict=True)
        return [ir.AffineConstantExpr.get(0) if own == 1 != whole else loop for own, whole, loop in sizes]

    def body(*elements: Value) -> Value:
        loaded = iter(elements)

        def operand(argument: _Argument, wanted: DType) -> Value:
            if not isinstance(argument.given, ir.Value):
                return scalars.constant(argument.given, wanted)
            value = next(loaded) if argument.priority else Value.of(numbers[argument])
            converted = arithmetic.convert(value, argument.dtype, wanted)
            if name == "to" and converted is not value and wanted.is_half:
                converted.raw.owner.attributes[_WRITTEN] = ir.UnitAttr.get()
            return converted

        values = [operand(each, DType.BOOL if (name, n) == ("where", 0) else inner) for n, each in enumerate(arguments)]
        if name in PREDICATES:
            return PREDICATES[name](*values, dtype=inner)
        if name in _CONVERSIONS:
            return values[0]
        return arithmetic.convert(FUNCTIONS[name](*values, *options, dtype=inner), inner, dtype)

    return generics.generic(inputs, output, generics.maps_over(len(loops), *map(index, inputs), loops), body)


def _computed_in(name: str, dtype: DType, arguments: Sequence[_Argument]) -> DType:
    if name in PREDICATES:
        return _promoted(arguments)
    loses_digits = dtype.is_half and name in _EXACT_SCALARS and not _fits(arguments[1], dtype)
    return scalars.widened(dtype) if loses_digits or name in ("gelu", "elu") else dtype


def _fits(argument: _Argument, half: DType) -> bool:
    """Whether converting it to that half is what PyTorch does, or loses nothing."""
    if isinstance(argument.given, ir.Value):
        return argument.priority == 2 or argument.dtype == half
    return bool(ir.FloatAttr.get(builder.type_of(half.value), float(argument.given)).value == argument.given)


def _promoted(arguments: Sequence[_Argument]) -> DType:
    """As `torch.result_type`: an operand of lower priority counts only if it is in a higher category."""
    found = []
    for priority in (2, 1, 0):
        if dtypes := [each.dtype for each in arguments if each.priority == priority]:
            dtype = reduce(arithmetic.promote, dtypes)
            found.append(DType.F32 if (priority, dtype) == (0, DType.F64) else dtype)
    return max(found, key=lambda dtype: (dtype.is_float, dtype is not DType.BOOL))
