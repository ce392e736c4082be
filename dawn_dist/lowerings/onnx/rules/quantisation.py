"""Integers that stand for floats, by a scale and a zero point."""

from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, dtype_of, rule
from dawn_dist.lowerings.onnx.rules.windows import convolve
from dawn_dist.lowerings.ops import arrays, scalars
from dawn_dist.lowerings.ops.arrays import cast
from dawn_dist.lowerings.ops.tensors import Tensor, elementwise, full
from dawn_dist.plan.model import DType


def _spread(node: Node, x: Tensor, parameter: Tensor) -> Tensor:
    """A scale or a zero point, which may be for the whole of `x`, for each slice of it, or for each block."""
    if block := node.get("block_size"):
        return arrays.along(parameter, x.axis(node["axis"]), x.shape[node["axis"]], lambda k: k // block)
    return arrays.on_axis(parameter, node.get("axis", 1), x.rank)


def _quantised(x: Tensor, zero: Tensor) -> Tensor:
    def element(value: Value, offset: Value) -> Value:
        shifted = apply("math.roundeven", value) + scalars.convert(offset, zero.dtype, x.dtype)
        lowest, highest = scalars.limits(zero.dtype)
        held = select(scalars.is_nan(shifted), lowest, scalars.clamp(shifted, lowest, highest))
        return scalars.convert(held, x.dtype, zero.dtype)

    return elementwise(element, x, zero, dtype=zero.dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return cast(x, DType.I32)
    return cast(x, DType.I32) - cast(arrays.on_axis(zero, axis, x.rank) if zero.rank < 2 else zero, DType.I32)


@rule("QuantizeLinear")
def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = dtype_of(node["output_dtype"]) if node.get("output_dtype") else DType.U8
    precision = dtype_of(node["precision"]) if node.get("precision") else scale.dtype
    ratio = arrays.widen(cast(x, precision) / cast(_spread(node, x, scale), precision))
    return _quantised(ratio, _spread(node, x, zero) if zero else full((), dtype, 0))


@rule("DequantizeLinear")
def _dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    centred = cast(x, DType.I32) - cast(_spread(node, x, zero), DType.I32) if zero else x
    result = cast(centred, DType.F32) * cast(_spread(node, x, scale), DType.F32)
    return cast(result, dtype_of(node["output_dtype"]) if node.get("output_dtype") else scale.dtype)


@rule("DynamicQuantizeLinear")
def _quantize_to_fit(_: Node, x: Tensor) -> list[Tensor]:
    low, high = (arrays.reshape(arrays.reduce(kind, x, range(x.rank)), ()) for kind in ("min", "max"))
    low = elementwise(lambda value: select(value < 0.0, value, 0.0), low)
    spread = elementwise(lambda top, bottom: select(top > 0.0, top, 0.0) - bottom, high, low)
    scale = elementwise(lambda value: select(value > 0.0, value / 255.0, 1.0), spread)
    zero = _quantised(low / scale * -1.0, full((), DType.U8, 0))
    return [_quantised(x / scale, zero), scale, zero]


@rule("MatMulInteger")
def _matmul(_: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return arrays.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@rule("ConvInteger")
def _convolve(node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None) -> Tensor:
    return convolve(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0))


@rule("QLinearMatMul", "QLinearConv")
def _requantised(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = operands
    if node.op == "QLinearConv":
        total = convolve(node, _centred(a, a_zero, 1), _centred(b, b_zero, 0), *bias)
        b_scale = arrays.on_axis(b_scale, 1, total.rank)
    else:
        total = _matmul(node, a, b, a_zero, b_zero)
        a_scale = arrays.on_axis(a_scale, -2, total.rank) if a_scale.rank < 2 else a_scale
    factor = cast(a_scale, DType.F32) * cast(b_scale, DType.F32) / cast(scale, DType.F32)
    return _quantised(cast(total, DType.F32) * factor, zero)
