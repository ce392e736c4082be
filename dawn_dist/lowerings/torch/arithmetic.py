"""PyTorch's elementwise ops and conversions, as arithmetic on one element.

A `kind` is an element type as the torch dialect spells it, with its sign: `i1`, `ui8`, `si32`, `bf16`.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial

from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.elements import HALVES, is_float
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, compare, select

KINDS = ("i1", "ui8", "si8", "si16", "si32", "si64", "f16", "bf16", "f32", "f64")


def element(kind: str) -> str:
    return kind.lstrip("su")


def _is_unsigned(kind: str) -> bool:
    return kind in ("i1", "ui8")


def promote(left: str, right: str) -> str:
    """As `torch.promote_types`."""
    special = {frozenset(("ui8", "si8")): "si16", frozenset(HALVES): "f32"}
    return special.get(frozenset((left, right))) or max(left, right, key=KINDS.index)


def constant(number: float, kind: str) -> Value:
    """A Python number in that kind. An integer wraps around."""
    if is_float(kind):
        return builder.constant(number, kind)
    if kind == "i1":
        return builder.constant(bool(number), kind)
    half = 1 << (elements.bits(element(kind)) - 1)
    return builder.constant((int(number) + half) % (2 * half) - half, element(kind))


def convert(x: Value, source: str, kind: str) -> Value:
    wanted = element(kind)
    if x.element == wanted:
        return x
    if kind == "i1":
        return compare("une" if is_float(source) else "ne", x, 0)
    if is_float(source):
        if is_float(kind):
            return x.to_float(kind)
        # A float that a narrow integer cannot hold wraps around, as it does in PyTorch.
        between = "si64" if kind in ("ui8", "si64") else "si32"
        return convert(x.cast("fptosi", element(between)), between, kind)
    if is_float(kind):
        return x.cast("uitofp" if _is_unsigned(source) else "sitofp", "f32" if kind in HALVES else kind).to_float(kind)
    if elements.bits(wanted) < elements.bits(x.element):
        return x.cast("trunci", wanted)
    return x.cast("extui" if _is_unsigned(source) else "extsi", wanted)


def _compare(predicate: str, kind: str, x: Value, y: Value) -> Value:
    if is_float(kind):
        return compare("une" if predicate == "ne" else f"o{predicate}", x, y)
    return compare(predicate if predicate in ("eq", "ne") else ("u" if _is_unsigned(kind) else "s") + predicate, x, y)


def _add(kind: str, x: Value, y: Value, alpha: Value | None = None) -> Value:
    scaled = y if alpha is None else y * alpha
    return x | scaled if kind == "i1" else x + scaled


def _subtract(_: str, x: Value, y: Value, alpha: Value | None = None) -> Value:
    return x - (y if alpha is None else y * alpha)


def _divide(kind: str, x: Value, y: Value, mode: str | None = None) -> Value:
    if is_float(kind):
        return x / y if mode is None else apply(f"math.{mode}", x / y)
    return apply(
        "arith.divui" if _is_unsigned(kind) else "arith.divsi" if mode == "trunc" else "arith.floordivsi", x, y
    )


def _remainder(kind: str, x: Value, y: Value) -> Value:
    """It has the divisor's sign."""
    if _is_unsigned(kind):
        return x % y
    rest = apply("arith.remf" if is_float(kind) else "arith.remsi", x, y)
    return select(~rest.equals(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _power(kind: str, x: Value, exponent: Value) -> Value:
    if is_float(kind):
        return apply("math.powf", x, exponent)
    result, square = x.filled(1), x
    for bit in range(elements.bits(x.element) - (not _is_unsigned(kind))):
        result = select(((exponent >> bit) & 1).equals(0), result, result * square)
        square = square * square
    return result if _is_unsigned(kind) else select((exponent < 0) & ~(x.equals(1) | x.equals(-1)), 0, result)


def _shift_left(_: str, x: Value, count: Value) -> Value:
    return select(count.within(elements.bits(x.element)), x << count, 0)


def _shift_right(kind: str, x: Value, count: Value) -> Value:
    bits = elements.bits(x.element)
    if _is_unsigned(kind):
        return select(count.within(bits), apply("arith.shrui", x, count), 0)
    return x >> select(count.within(bits), count, bits - 1)


def _absolute(kind: str, x: Value) -> Value:
    return apply("math.absf", x) if is_float(kind) else x if _is_unsigned(kind) else select(x < 0, -x, x)


def _sign(kind: str, x: Value) -> Value:
    if _is_unsigned(kind):
        return convert(convert(x, kind, "i1"), "i1", kind)
    return select(x > 0, x.filled(1), select(x < 0, x.filled(-1), 0))


def _relu(kind: str, x: Value) -> Value:
    return x if _is_unsigned(kind) else select(compare("ugt" if is_float(kind) else "sgt", x, 0), x, 0)


def _gelu(_: str, x: Value, approximation: str) -> Value:
    if approximation == "tanh":
        odd = apply("math.tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        odd = apply("math.erf", x * math.sqrt(0.5))
    return x * ((odd + 1.0) * 0.5)


def _elu(_: str, x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return select(x > 0, x * scale, apply("math.expm1", x * input_scale) * (alpha * scale))


def _rounding(op: str, kind: str, x: Value) -> Value:
    return apply(op, x) if is_float(kind) else x


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *operands: function(*operands)


# fmt: off
_MATHS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "exp", "exp2", "expm1", "log",
    "log10", "log1p", "log2", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh",
)
# fmt: on
_BITWISE: Mapping[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}

PREDICATES: Mapping[str, Callable[..., Value]] = {
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": lambda kind, x: _compare("ne", kind, x, x),
    "isinf": lambda kind, x: _absolute(kind, x).equals(math.inf) if is_float(kind) else constant(False, "i1"),
}
"""Each takes the kind that its operands promote to, and those operands in that kind."""

FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    **{name: _plain(partial(apply, f"math.{name}")) for name in _MATHS},
    **{f"{family}_{name}": _plain(op) for name, op in _BITWISE.items() for family in ("bitwise", "logical")},
    **{name: partial(_rounding, f"math.{name}") for name in ("ceil", "floor", "trunc")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift_right),
    "round": partial(_rounding, "math.roundeven"),
    "add": _add,
    "sub": _subtract,
    "mul": _plain(operator.mul),
    "div": _divide,
    "remainder": _remainder,
    "pow": _power,
    "neg": _plain(operator.neg),
    "abs": _absolute,
    "sign": _sign,
    "relu": _relu,
    "leaky_relu": lambda _, x, slope: select(x > 0, x, x * slope),
    "elu": _elu,
    "gelu": _gelu,
    "sigmoid": lambda _, x: 1.0 / (apply("math.exp", -x) + 1.0),
    "where": _plain(select),
}
"""Each takes the kind of its result, and its operands in that kind. The condition of `where` stays a bool."""
