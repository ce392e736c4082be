"""Ops that work element by element."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce

from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, dtype_of, rule
from dawn_dist.lowerings.ops import arrays, scalars
from dawn_dist.lowerings.ops.tensors import Tensor, elementwise, full
from dawn_dist.plan.model import DType

_MATH = {
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Ceil", "Floor")},
    **{name + h: name.lower() + h for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan") for h in ("", "h")},
    "Round": "roundeven",
}


def _softplus(x: Value) -> Value:
    return select(x < 0.0, 0.0, x) + apply("math.log1p", apply("math.exp", -apply("math.absf", x)))


ACTIVATIONS: Mapping[str, Callable[[Value, Node], Value]] = {
    **{op: partial(lambda name, x, _: apply(name, x), f"math.{name}") for op, name in _MATH.items()},
    "Reciprocal": lambda x, _: 1.0 / x,
    "Relu": lambda x, _: select(x < 0, 0, x),
    "LeakyRelu": lambda x, n: select(x < 0.0, x * n["alpha"], x),
    "ThresholdedRelu": lambda x, n: select(x > n["alpha"], x, 0.0),
    "Elu": lambda x, n: select(x < 0.0, apply("math.expm1", x) * n["alpha"], x),
    "Celu": lambda x, n: select(x < 0.0, apply("math.expm1", x / n["alpha"]) * n["alpha"], x),
    "Selu": lambda x, n: select(x < 0.0, apply("math.expm1", x) * n["alpha"], x) * n["gamma"],
    "Sigmoid": lambda x, _: scalars.sigmoid(x),
    "HardSigmoid": lambda x, n: scalars.clamp(x * n["alpha"] + n["beta"], 0.0, 1.0),
    "Swish": lambda x, n: x * scalars.sigmoid(x * n["alpha"]),
    "HardSwish": lambda x, _: x * scalars.clamp(x * (1 / 6) + 0.5, 0.0, 1.0),
    "Softplus": lambda x, _: _softplus(x),
    "Softsign": lambda x, _: x / (apply("math.absf", x) + 1.0),
    "Mish": lambda x, _: x * apply("math.tanh", _softplus(x)),
    "Gelu": lambda x, n: scalars.gelu(x, n["approximate"]),
}
_PLAIN: Mapping[str, Callable[..., Value]] = {
    "Neg": operator.neg,
    **{prefix + "Not": operator.invert for prefix in ("", "Bitwise")},
    **{prefix + "And": operator.and_ for prefix in ("", "Bitwise")},
    **{prefix + "Or": operator.or_ for prefix in ("", "Bitwise")},
    **{prefix + "Xor": operator.xor for prefix in ("", "Bitwise")},
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
}
_ARITHMETIC: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Sum": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}
_RELATIONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}


@rule(*ACTIVATIONS)
def _activation(node: Node, x: Tensor) -> Tensor:
    wide = scalars.widened(x.dtype) if x.dtype.is_float or node.op == "Relu" else DType.F64

    def element(value: Value) -> Value:
        return scalars.convert(ACTIVATIONS[node.op](scalars.convert(value, x.dtype, wide), node), wide, x.dtype)

    return elementwise(element, x)


@rule(*_PLAIN)
def _plain(node: Node, *operands: Tensor) -> Tensor:
    is_positive = node.op == "PRelu" and scalars.is_unsigned(operands[0].dtype)
    return operands[0] if is_positive else elementwise(_PLAIN[node.op], *operands)


@rule(*_ARITHMETIC)
def _arithmetic(node: Node, *operands: Tensor) -> Tensor:
    return reduce(_ARITHMETIC[node.op], operands)


@rule("Mean")
def _mean(_: Node, first: Tensor, *others: Tensor) -> Tensor:
    return arrays.cast(sum(map(arrays.widen, others), arrays.widen(first)) / (1 + len(others)), first.dtype)


@rule("Max", "Min")
def _extreme(node: Node, *operands: Tensor) -> Tensor:
    op = partial(apply, scalars.combiner(node.op.lower(), operands[0].dtype))
    return elementwise(lambda *values: reduce(op, values), *operands)


@rule(*_RELATIONS)
def _relation(node: Node, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(partial(scalars.compared, _RELATIONS[node.op], dtype=x.dtype), x, y, dtype=DType.BOOL)


@rule("Where")
def _where(_: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(select, condition, x, y, dtype=x.dtype)


@rule("Abs")
def _abs(_: Node, x: Tensor) -> Tensor:
    return elementwise(partial(scalars.magnitude, dtype=x.dtype), x)


@rule("Sign")
def _sign(_: Node, x: Tensor) -> Tensor:
    def element(value: Value) -> Value:
        above, below = (scalars.compared(relation, value, value.filled(0), x.dtype) for relation in ("gt", "lt"))
        return select(above, 1, select(below, -1, value))

    return elementwise(element, x)


@rule("IsNaN")
def _is_nan(_: Node, x: Tensor) -> Tensor:
    return elementwise(scalars.is_nan, x, dtype=DType.BOOL)


@rule("IsInf")
def _is_inf(node: Node, x: Tensor) -> Tensor:
    high, low = (math.inf if node["detect_positive"] else math.nan), -math.inf if node["detect_negative"] else math.nan
    return elementwise(lambda value: value.equals(high) | value.equals(low), x, dtype=DType.BOOL)


@rule("Clip")
def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    def limit(beyond: str, value: Value, bound: Value) -> Value:
        return select(scalars.compared(beyond, value, bound, x.dtype), bound, value)

    for name, beyond, bound in (("min", "lt", low), ("max", "gt", high)):
        if name in node.attributes:
            bound = full((), x.dtype, node[name])
        if bound is not None:
            x = elementwise(partial(limit, beyond), x, arrays.reshape(bound, ()))
    return x


@rule("Pow")
def _power(_: Node, x: Tensor, y: Tensor) -> Tensor:
    wide = scalars.widened(x.dtype) if x.dtype.is_float else DType.F64

    def element(base: Value, exponent: Value) -> Value:
        power = apply("math.powf", scalars.convert(base, x.dtype, wide), scalars.convert(exponent, y.dtype, wide))
        return scalars.convert(power, wide, x.dtype)

    is_whole = not (x.dtype.is_float or y.dtype.is_float)
    return elementwise(partial(scalars.integer_power, dtype=y.dtype) if is_whole else element, x, y)


@rule("Mod")
def _modulo(node: Node, x: Tensor, y: Tensor) -> Tensor:
    def element(left: Value, right: Value) -> Value:
        rest = scalars.remainder(left, right, x.dtype, truncates=node["fmod"])
        # A zero has the divisor's sign too.
        return apply("math.copysign", rest, right) if x.dtype.is_float and not node["fmod"] else rest

    return elementwise(element, x, y)


@rule("BitShift")
def _shift(node: Node, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(partial(scalars.shift, dtype=x.dtype, left=node["direction"] == "LEFT"), x, y)


@rule("Cast")
def _cast(node: Node, x: Tensor) -> Tensor:
    return arrays.cast(x, dtype_of(node["to"]))


@rule("BitCast")
def _bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = dtype_of(node["to"])
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    if not (dtype.is_float or x.dtype.is_float):
        return arrays.cast(x, dtype)
    return elementwise(lambda value: value.cast("bitcast", scalars.element(dtype)), x, dtype=dtype)


@rule("Dropout")
def _dropout(_: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    if training is not None and training.number() and (ratio is None or ratio.number()):
        raise ValueError("dropout in training mode is random; export the model for inference")
    return [x, full(x.shape, DType.BOOL, 1)]
