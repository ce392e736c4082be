"""Arithmetic on elements of any type. MLIR's integers have no sign, so what depends on one takes the type."""

import math

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, apply, compare, select
from dawn_dist.plan.model import DType


def element(dtype: DType) -> str:
    return "i1" if dtype is DType.BOOL else dtype.replace("u", "i")


def is_unsigned(dtype: DType) -> bool:
    return dtype is DType.BOOL or dtype.startswith("u")


def widened(dtype: DType) -> DType:
    """The type that arithmetic on it is done in."""
    return DType.F32 if dtype.is_half else dtype


def limits(dtype: DType) -> tuple[float, float]:
    if dtype.is_float:
        return -math.inf, math.inf
    count = 2 if dtype is DType.BOOL else 1 << 8 * dtype.itemsize
    return (0, count - 1) if is_unsigned(dtype) else (-count // 2, count // 2 - 1)


def constant(number: float, dtype: DType) -> Value:
    """An integer wraps around."""
    if dtype is DType.BOOL:
        number = bool(number)
    elif not dtype.is_float:
        half = 1 << 8 * dtype.itemsize - 1
        number = (int(number) + half) % (2 * half) - half
    return builder.constant(number, element(dtype))


def convert(value: Value, old: DType, new: DType) -> Value:
    wanted = element(new)
    if value.element == wanted:
        return value
    if new is DType.BOOL:
        return compare("une" if old.is_float else "ne", value, 0)
    if old.is_float and new.is_float:
        return value.to_float(wanted)
    if old.is_float:
        return value.to_float(widened(old)).cast("fptoui" if is_unsigned(new) else "fptosi", wanted)
    if new.is_float:
        return value.cast("uitofp" if is_unsigned(old) else "sitofp", widened(new)).to_float(wanted)
    if new.itemsize < old.itemsize:
        return value.cast("trunci", wanted)
    return value.cast("extui" if is_unsigned(old) else "extsi", wanted)


def compared(relation: str, left: Value, right: Value, dtype: DType) -> Value:
    """`relation` is `eq`, `ne`, `lt`, `le`, `gt` or `ge`. Only `ne` holds for NaN."""
    if dtype.is_float:
        return compare("une" if relation == "ne" else f"o{relation}", left, right)
    return compare(("" if relation in ("eq", "ne") else "u" if is_unsigned(dtype) else "s") + relation, left, right)


def is_extreme(value: Value, extreme: Value, dtype: DType) -> Value:
    """Whether an element is the one that a `max` or `min` gave. Those keep a NaN, so any NaN is."""
    return value.equals(extreme) | is_nan(value) if dtype.is_float else value.equals(extreme)


def combiner(kind: str, dtype: DType) -> str:
    if kind not in ("add", "mul", "max", "min"):
        raise ValueError(f"the reduction {kind!r} is not supported")
    return elements.combiner(kind, element(dtype), unsigned=is_unsigned(dtype))


def identity(kind: str, dtype: DType) -> float:
    value = elements.identity(combiner(kind, dtype), element(dtype))
    return limits(dtype)[1] if value < 0 and is_unsigned(dtype) else value


def divide(left: Value, right: Value, dtype: DType) -> Value:
    """Integers round towards zero."""
    return left / right if dtype.is_float else apply(f"arith.div{'u' if is_unsigned(dtype) else 's'}i", left, right)


def remainder(left: Value, right: Value, dtype: DType, *, truncates: bool = False) -> Value:
    """It has the divisor's sign, or the dividend's if the division `truncates`."""
    if is_unsigned(dtype):
        return left % right
    rest = apply("arith.remf" if dtype.is_float else "arith.remsi", left, right)
    return rest if truncates else select(~rest.equals(0) & ((rest < 0) ^ (right < 0)), rest + right, rest)


def integer_power(base: Value, exponent: Value, dtype: DType) -> Value:
    """By squaring. `dtype` is the exponent's. A negative one gives 0, unless the base is 1 or -1."""
    result, square = base.filled(1), base
    for bit in range(elements.bits(exponent.element) - (not is_unsigned(dtype))):
        result, square = select(((exponent >> bit) & 1).equals(0), result, result * square), square * square
    return result if is_unsigned(dtype) else select((exponent < 0) & ~(base.equals(1) | base.equals(-1)), 0, result)


def shift(value: Value, count: Value, dtype: DType, *, left: bool) -> Value:
    """A count out of range shifts every bit out, where MLIR leaves the result undefined."""
    bits = elements.bits(value.element)
    if left or is_unsigned(dtype):
        return select(count.within(bits), apply("arith.shli" if left else "arith.shrui", value, count), 0)
    return value >> select(count.within(bits), count, bits - 1)


def sigmoid(x: Value) -> Value:
    return 1.0 / (apply("math.exp", -x) + 1.0)


def gelu(x: Value, approximation: str) -> Value:
    if approximation == "tanh":
        odd = apply("math.tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        odd = apply("math.erf", x * math.sqrt(0.5))
    return x * ((odd + 1.0) * 0.5)


def magnitude(value: Value, dtype: DType) -> Value:
    if dtype.is_float:
        return apply("math.absf", value)
    return value if is_unsigned(dtype) else select(value < 0, -value, value)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    """Of a float or a signed integer. NaN stays NaN."""
    return select(value < low, low, select(value > high, high, value))


def is_nan(value: Value) -> Value:
    return compare("uno", value, value)


def as_index(value: Value, size: int | Value) -> Value:
    """A signed position, which counts from the end if it is negative."""
    position = value.cast("index_cast", "index")
    return select(position < 0, position + size, position)
