"""Arithmetic on elements of any type. MLIR's integers have no sign, so what depends on one takes the type."""

import math

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, compare, select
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
    if not dtype.is_float:
        half = 1 if dtype is DType.BOOL else 1 << 8 * dtype.itemsize - 1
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


def ordered(relation: str, left: Value, right: Value, dtype: DType) -> Value:
    """`relation` is `lt`, `le`, `gt` or `ge`."""
    return compare(("o" if dtype.is_float else "u" if is_unsigned(dtype) else "s") + relation, left, right)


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


def magnitude(value: Value, dtype: DType) -> Value:
    if dtype.is_float:
        return apply("math.absf", value)
    return value if is_unsigned(dtype) else select(value < 0, -value, value)


def clamp(value: Value, low: float, high: float) -> Value:
    """Of a float or a signed integer. NaN stays NaN."""
    return select(value < low, low, select(value > high, high, value))


def is_nan(value: Value) -> Value:
    return compare("uno", value, value)


def as_index(value: Value, size: int | Value) -> Value:
    """A signed position, which counts from the end if it is negative."""
    position = value.cast("index_cast", "index")
    return select(position < 0, position + size, position)
