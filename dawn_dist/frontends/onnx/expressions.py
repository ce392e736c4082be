"""A model's arithmetic on shapes, where some of the sizes are expressions over its dimensions.

Such a constant is an array of objects. An element is an integer or an expression, whatever the tensor's type, and a
truth is 0 or 1. A float may also be a `Ratio`, on its way to being rounded. Floats are taken to be exact, which
`hold_within` makes sure of once a size comes to depend on one.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import NodeProto

from dawn_dist.frontends.onnx import constants
from dawn_dist.lowerings.ops import scalars, sizes
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

_MOVED: Mapping[str, Sequence[int] | None] = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "Reshape", "Slice", "Split", "Squeeze"), (0,)),
    **dict.fromkeys(("Tile", "Transpose", "Unsqueeze"), (0,)),
    "Concat": None,
    "ScatterElements": (0, 2),
    "ScatterND": (0, 2),
}
"""Ops that only rearrange elements, each with the operands that have those. None stands for all."""
_EXACT_BELOW = {DType.F32: 1 << 24, DType.F64: 1 << 53}
_FINEST = 1 << 10
"""The largest denominator of a float that is taken for a fraction, and not for a rounded number."""


class _InexpressibleError(Exception):
    """No shape expression is the same number, so the op is left to its rule."""


@dataclass(frozen=True)
class Ratio:
    top: Size
    bottom: Size
    """It is always positive."""


def array(elements: Any, dtype: DType) -> Array:
    """An array of `dtype` if no element is an expression, and otherwise one of objects."""
    found = np.array(elements, object)
    if symbols(found):
        return found
    return _each(lambda x: operator.truediv(*_sides(x)) if isinstance(x, Ratio) else x, found).astype(dtype.long_name)


def symbols(elements: Array) -> frozenset[str]:
    sides = (side for each in elements.flat for side in _sides(each)) if elements.dtype == object else ()
    return frozenset().union(*(side.symbols for side in sides if isinstance(side, shapes.Expr)))


def _sides(element: Any) -> tuple[Any, ...]:
    return (element.top, element.bottom) if isinstance(element, Ratio) else (element,)


def is_whole(elements: Array) -> bool:
    return elements.dtype != object or all(isinstance(each, int | shapes.Expr) for each in elements.flat)


def evaluate(
    node: NodeProto, opset: int, operands: Sequence[Array | None], taken: DType, made: DType
) -> list[Array] | None:
    """`taken` is the type of the first operand, and `made` that of the results. None if there is no exact answer."""
    if taken.is_half or made.is_half:
        return None
    try:
        if node.op_type in _MOVED:
            return [array(each, made) for each in _moved(node, opset, operands)]
        result = _computed(node, [None if each is None else _each(_exact, each) for each in operands], taken, made)
    except _InexpressibleError:
        return None
    return [array(result, made)] if made.is_float or hold_within(result, made) else None


def hold_within(elements: Array, dtype: DType) -> bool:
    """Keeps to the sizes at which these numbers neither wrap around nor round. False if there are none."""
    if dtype in (DType.BOOL, DType.I64):
        return True
    low, high = (-_EXACT_BELOW[dtype], _EXACT_BELOW[dtype]) if dtype.is_float else map(int, scalars.limits(dtype))
    tops = (_sides(each)[0] for each in elements.flat if not isinstance(each, float))
    return all(sizes.insist("le", low, top) and sizes.insist("le", top, high) for top in tops)


def _each(function: Callable[..., Any], *operands: Any) -> Array:
    return np.array(
        np.frompyfunc(function, len(operands), 1)(*(np.asarray(x).astype(object) for x in operands)), object
    )


def _moved(node: NodeProto, opset: int, operands: Sequence[Array | None]) -> list[Array]:
    """ONNX's own implementation moves a number that stands for each element."""
    elements, numbered = list[Any](), list(operands)
    for place, operand in enumerate(operands):
        if operand is not None and place in (_MOVED[node.op_type] or range(len(operands))):
            numbered[place] = (np.arange(operand.size) + len(elements)).reshape(operand.shape)
            elements += (int(x) if isinstance(x, float) and x.is_integer() else x for x in operand.ravel().tolist())
    combines = any(each.name == "reduction" and each.s != b"none" for each in node.attribute)
    is_plain = not combines and all(each is None or each.dtype != object for each in numbered)
    if not is_plain or (results := constants.evaluate(node, opset, numbered)) is None:
        raise _InexpressibleError
    return [_each(elements.__getitem__, result) for result in results]


def _computed(node: NodeProto, operands: Sequence[Any], taken: DType, made: DType) -> Array:
    given = {attribute.name: attribute.i for attribute in node.attribute}
    match node.op_type:
        case "Cast" if made is DType.BOOL:
            return _each(lambda x: sizes.truth("ne", _ratio(x).top, 0), *operands)
        case "Cast":
            return _each(_whole if made.is_float else _truncated, *operands)
        case "Div":
            return _each(_quotient if taken.is_float else lambda a, b: _truncated(_quotient(a, _divisor(b))), *operands)
        case "Mod" if not taken.is_float:
            rounded = _truncated if given.get("fmod") else _floor
            return _each(lambda a, b: a - b * rounded(_quotient(a, _divisor(b))), *operands)
        case "Clip" if not given:
            result = operands[0]
            for bound, limit in zip(operands[1:], ("Max", "Min"), strict=False):
                result = result if bound is None else _each(_BY_ELEMENT[limit], result, bound)
            return np.asarray(result)
        case op if op in _REDUCED and operands[0].ndim == 1 and not given.get("noop_with_empty_axes"):
            total = reduce(_BY_ELEMENT[_REDUCED[op]], operands[0].tolist())
            return np.array([total] if given.get("keepdims", 1) else total, object)
        case "Max" | "Min" | "Sum" as op:
            return np.asarray(reduce(partial(_each, _BY_ELEMENT[op]), operands))
        case op if op in _BY_ELEMENT:
            return _each(_BY_ELEMENT[op], *operands)
    raise _InexpressibleError


def _exact(element: Any) -> Size | Ratio:
    if isinstance(element, float):
        if not (element * _FINEST).is_integer():
            raise _InexpressibleError
        return _reduced(*element.as_integer_ratio())
    return element if isinstance(element, shapes.Expr | Ratio) else int(element)


def _reduced(top: Size, bottom: Size) -> Size | Ratio:
    return Ratio(top, bottom) if (quotient := shapes.exact(top, bottom)) is None else quotient


def _ratio(number: Size | Ratio) -> Ratio:
    return number if isinstance(number, Ratio) else Ratio(number, 1)


def _unrounded(number: Size | Ratio) -> Ratio:
    """A float holds a quotient exactly only if the divisor is a power of two."""
    ratio = _ratio(number)
    if not isinstance(ratio.bottom, int) or _FINEST % ratio.bottom:
        raise _InexpressibleError
    return ratio


def _whole(number: Size | Ratio) -> Size:
    if isinstance(number, Ratio):
        raise _InexpressibleError
    return number


def _sum(left: Size | Ratio, right: Size | Ratio) -> Size | Ratio:
    a, b = _unrounded(left), _unrounded(right)
    bottom = shapes.maximum(a.bottom, b.bottom)
    return _reduced(a.top * (bottom // a.bottom) + b.top * (bottom // b.bottom), bottom)


def _product(left: Size | Ratio, right: Size | Ratio) -> Size | Ratio:
    a, b = _unrounded(left), _unrounded(right)
    return _reduced(a.top * b.top, a.bottom * b.bottom)


def _quotient(left: Size | Ratio, right: Size | Ratio) -> Size | Ratio:
    a, b = _unrounded(left), _unrounded(right)
    sign = -1 if sizes.at_most(b.top, -1) else 1
    if not sizes.at_most(1, b.top * sign):
        raise _InexpressibleError
    return _reduced(a.top * b.bottom * sign, a.bottom * b.top * sign)


def _divisor(size: Size) -> Size:
    """The divisor of an integer division. A dynamic one is required to be positive."""
    if isinstance(size, int) or not sizes.insist("le", 1, size):
        return size
    return sizes.maximum(size, 1)


def _floor(number: Size | Ratio) -> Size:
    return _ratio(number).top // _ratio(number).bottom


def _ceiling(number: Size | Ratio) -> Size:
    return shapes.ceildiv(_ratio(number).top, _ratio(number).bottom)


def _truncated(number: Size | Ratio) -> Size:
    """Rounded towards zero, as a cast to an integer is."""
    if not isinstance(number, Ratio):
        return number
    return sizes.maximum(_floor(number), 0) + sizes.minimum(_ceiling(number), 0)


def _on_whole(function: Callable[..., Size]) -> Callable[..., Size]:
    return lambda *numbers: function(*map(_whole, numbers))


def _power(base: Size, exponent: Size) -> Size:
    if not (isinstance(exponent, int) and 0 <= exponent <= 4):
        raise _InexpressibleError
    return shapes.product([base] * exponent)


_ON_WHOLE: Mapping[str, Callable[..., Size]] = {
    "Max": sizes.maximum,
    "Min": sizes.minimum,
    "Abs": lambda x: sizes.maximum(x, -x),
    "Relu": lambda x: sizes.maximum(x, 0),
    "Pow": _power,
    "Equal": partial(sizes.truth, "eq"),
    "LessOrEqual": partial(sizes.truth, "le"),
    "Less": lambda a, b: sizes.truth("le", a + 1, b),
    "GreaterOrEqual": lambda a, b: sizes.truth("le", b, a),
    "Greater": lambda a, b: sizes.truth("le", b + 1, a),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": lambda a, b: a + b - a * b,
    "Xor": lambda a, b: a + b - 2 * a * b,
    "Where": lambda condition, a, b: b + condition * (a - b),
}
_BY_ELEMENT: Mapping[str, Callable[..., Size | Ratio]] = {
    **{op: _on_whole(function) for op, function in _ON_WHOLE.items()},
    "Add": _sum,
    "Sum": _sum,
    "Sub": lambda a, b: _sum(a, _product(b, -1)),
    "Mul": _product,
    "Neg": partial(_product, -1),
    "Floor": _floor,
    "Ceil": _ceiling,
}
_REDUCED = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
