"""Spells scalar ops with others where upstream has no lowering, or one that traps or needs a library."""

import math
from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, select

_LEAST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}


def _integer_power(element: str, base: Value, exponent: Value) -> Value:
    """By squaring. A negative power is 0, unless the base is 1 or -1."""
    bits = select(exponent < 0, exponent & 1, exponent)
    count = elements.bits(element) - apply("math.ctlz", bits.reduce("or"))

    def step(_: Value, now: list[Value]) -> list[Value]:
        total, square, left = now
        return [select((left & 1).equals(0), total, total * square), square * square, left >> 1]

    total = builder.fold(0, count.cast("index_cast", "index"), 1, [base.filled(1), base, bits], step)[0]
    return select((exponent < 0) & ~(base.equals(1) | base.equals(-1)), 0, total)


def _float_power(element: str, base: Value, exponent: Value) -> Value:
    wide = _wide(base)
    return apply("math.powf", wide, exponent.cast("sitofp", wide.element)).to_float(element)


def _conversion(element: str, x: Value) -> Value | None:
    """No chip converts between a half and a float64, or the other half, in one step."""
    return None if "f32" in (element, x.element) else x.to_float(element)


def _size(x: Value) -> Value:
    return apply("math.absf", _wide(x))


def _wide(x: Value) -> Value:
    return x.to_float("f32") if x.element in elements.HALVES else x


_SPELLINGS: Mapping[str, Callable[..., Value | Sequence[Value] | None]] = {
    "math.ipowi": _integer_power,
    "math.fpowi": _float_power,
    "math.fma": lambda element, *operands: apply("math.fma", *map(_wide, operands)).to_float(element),
    "math.clampf": lambda _, x, low, high: apply("arith.maximumf", apply("arith.minimumf", x, high), low),
    "math.isnan": lambda _, x: ~x.equals(x),
    "math.isinf": lambda _, x: _size(x).equals(math.inf),
    "math.isfinite": lambda _, x: _size(x) < math.inf,
    "math.isnormal": lambda _, x: (_size(x) < math.inf) & (_size(x) >= _LEAST_NORMAL[x.element]),
    "math.sincos": lambda _, x: [apply("math.sin", x), apply("math.cos", x)],
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.convertf"), _conversion),
}


def expand(module: ir.Module) -> None:
    builder.respell(module, _SPELLINGS, lambda op, *arguments: _SPELLINGS[op](*arguments))
