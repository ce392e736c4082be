"""Elementary functions in float32, as arithmetic with no branch and no table, so that they run on any vector.

Each takes a scalar or a vector. All follow C's library for NaN, infinities, signed zeros and subnormal numbers, and
are within a few units in the last place elsewhere. The polynomials are minimax fits, lowest power first. The helpers
that `float64_maths` imports take either width.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir.builder import Operand, Value, apply, compare, multiply_add, respell, select

_LN2 = math.log(2)
_LN2_HIGH = 355 / 512
"""So few bits that its product with any exponent is exact."""
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""Adding this leaves the nearest integer in a float's low bits."""
_ROOT_HALF_BITS = 0x3F3504F3
_TWO_OVER_PI = 0xA2F9836_E4E4415_29FC275_7D1F534_DDC0DB6_295993C_439041F
"""Its first 196 binary digits."""

_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.0013814559)
_LOG = (0.66666776, 0.39977542, 0.2987173)
_SIN = (-0.16666655, 0.00833216, -0.00019515284)
_COS = (1.0, -0.5, 0.04166662, -0.0013886682, 2.4383568e-05)
_ERF = (
    (1.1283791, 0.19040668, 0.05274876, 0.0037656277, 0.00028488322, 2.050089e-06),
    (1.0, 0.50207627, 0.11410921, 0.014969238, 0.0011625387, 3.809176e-05),
)
_TANH = (
    (1.0, 0.13379721, 0.003494038, 2.0583535e-05, 1.33191405e-08),
    (1.0, 0.46713036, 0.025871087, 0.00032830983, 7.762049e-07),
)


def exp(x: Value) -> Value:
    # Lanes that underflow compute on 0 instead: a subnormal result costs some chips a hundred cycles.
    vanishes = x < -104.0
    twos, excess = _exp_parts(select(vanishes, 0.0, at_most(x, 89.0)))
    return select(vanishes, 0.0, scaled(excess + 1.0, twos))


def exp_of_normal(x: Value) -> Value:
    """Half the work of `exp`, and right only for NaN and where the result is a normal number."""
    twos, excess = _exp_parts(x)
    power = power_of_two(twos)
    return multiply_add(excess, power, power)


def expm1(x: Value) -> Value:
    twos, excess = _exp_parts(at_least(at_most(x, 89.0), -20.0))
    half = power_of_two(twos - 1)
    return select(x.equals(0.0), x, multiply_add(excess, half, half - 0.5) * 2.0)


def exp2(x: Value) -> Value:
    return _exp_of_double(_double(x) * _LN2)


def log(x: Value) -> Value:
    exponent, fraction = _log_parts(x)
    s = fraction / (fraction + 2.0)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    small = multiply_add(s, s * s * polynomial(s * s, _LOG) - fraction, fraction)
    value = multiply_add(exponent, _LN2_HIGH, multiply_add(exponent, _LN2 - _LN2_HIGH, small))
    return log_edges(x, value)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    return select(rounded.equals(1.0) | x.equals(math.inf), x, log_edges(rounded, log(rounded) * (x / (rounded - 1.0))))


def log2(x: Value) -> Value:
    return _single(_log_as_double(x) * (1 / _LN2))


def log10(x: Value) -> Value:
    return _single(_log_as_double(x) * (1 / math.log(10)))


def power(base: Value, exponent: Value) -> Value:
    return signed_power(base, exponent, _exp_of_double(_log_as_double(absolute(base)) * _double(exponent)))


def signed_power(base: Value, exponent: Value, magnitude: Value) -> Value:
    """The power, given `exp(exponent * log |base|)`."""
    magnitude = select(absolute(base).equals(1.0), 1.0, magnitude)
    is_whole = _rounded(exponent).equals(exponent)
    is_odd = is_whole & ~_rounded(exponent * 0.5).equals(exponent * 0.5)
    signed = select(is_odd, apply("math.copysign", magnitude, base), magnitude)
    is_complex = (base < 0.0) & (base > -math.inf) & ~is_whole
    return select(exponent.equals(0.0), 1.0, select(is_complex, math.nan, signed))


def erf(x: Value) -> Value:
    return _saturating(x, 3.92, *_ERF)


def tanh(x: Value) -> Value:
    return _saturating(x, 9.02, *_TANH)


def sin(x: Value) -> Value:
    return select(x.equals(0.0), x, sine(*_quadrant(x)))


def cos(x: Value) -> Value:
    quadrant, rest = _quadrant(x)
    return sine(quadrant + 1, rest)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "math.powf": power,
    **{f"math.{f.__name__}": f for f in (exp, expm1, exp2, log, log1p, log2, log10, erf, tanh, sin, cos, tan)},
}

# fmt: off
_SAME_NAME = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "erfc", "exp", "exp2",
    "expm1", "log", "log10", "log1p", "log2", "sin", "sinh", "tan", "tanh",
)
# fmt: on
LIBM = {"arith.remf": "fmod", "math.powf": "pow", **{f"math.{name}": name for name in _SAME_NAME}}
"""The ops that no chip has an instruction for, with their names in C's library."""


def expand(module: ir.Module) -> None:
    """Replaces those ops. Half precision computes in float32. Float64 is left to the target."""
    respell(module, FUNCTIONS, lambda op, kind, *x: None if kind == "f64" else computed(FUNCTIONS[op], "f32", *x))


def computed(function: Callable[..., Value], element: str, *operands: Value) -> Value:
    """In one type of float, for operands and a result of another."""
    return function(*(operand.to_float(element) for operand in operands)).to_float(operands[0].element)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, next_highest, highest = coefficients
    total = multiply_add(x, highest, next_highest)
    for coefficient in reversed(lower):
        total = multiply_add(total, x, coefficient)
    return total


def _saturating(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """An odd function that rounds to ±1 from `limit` on."""
    square = x * x
    ratio = x * polynomial(square, numerator) / polynomial(square, denominator)
    return apply("math.copysign", select(square >= limit * limit, 1.0, at_most(absolute(ratio), 1.0)), x)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """An integer n and a small e, with exp(x) = 2^n (1 + e)."""
    shifted = multiply_add(x, 1 / _LN2, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = multiply_add(whole, _LN2_HIGH - _LN2, multiply_add(whole, -_LN2_HIGH, x))
    return shifted.cast("bitcast", "i32") - _ROUNDER_BITS, _small_expm1(rest)


def _small_expm1(x: Value) -> Value:
    return multiply_add(x * x, polynomial(x, _EXP), x)


def _exp_of_double(x: Value) -> Value:
    x = at_least(at_most(x, 89.0), -105.0)
    whole = _rounded(x * (1 / _LN2))
    return scaled(_small_expm1(_single(x - whole * _LN2)) + 1.0, _integer(_single(whole)))


def scaled(x: Value, n: Value) -> Value:
    """x 2^n, in two steps, since 2^n alone may overflow or be subnormal."""
    half = n >> 1
    return x * power_of_two(half) * power_of_two(n - half)


def power_of_two(n: Value) -> Value:
    """A float as wide as the integer `n`."""
    bias, fraction_bits, element = (127, 23, "f32") if n.element == "i32" else (1023, 52, "f64")
    return ((n + bias) << fraction_bits).cast("bitcast", element)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """A whole e and an f with x = 2^e (1 + f), where 1 + f is within a factor √2 of 1."""
    is_subnormal = x < 2.0**-126
    bits = select(is_subnormal, x * 2.0**23, x).cast("bitcast", "i32")
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    fraction = (bits - (exponent << 23)).cast("bitcast", "f32") - 1.0
    return select(is_subnormal, exponent - 23, exponent).cast("sitofp", "f32"), fraction


def _log_as_double(x: Value) -> Value:
    """Right to ten digits, so that a large multiple of it still fills a float."""
    exponent, fraction = map(_double, _log_parts(x))
    s = fraction / (fraction + 2.0)
    value = multiply_add(exponent, _LN2, s * polynomial(s * s, [2 / odd for odd in range(1, 15, 2)]))
    return log_edges(_double(x), value)


def log_edges(x: Value, value: Value) -> Value:
    return select(x > 0.0, select(x < math.inf, value, x), select(x.equals(0.0), x.filled(-math.inf), math.nan))


def _quadrant(x: Value) -> tuple[Value, Value]:
    """An integer q and an r within ±π/4, with x = q π/2 + r modulo 2π, for any float however large.

    A float times 28 bits of 2/π is exact as a double, and so is dropping the whole turns from each such product.
    """
    wide = _double(x)
    quarters = wide.filled(0.0)
    for shift in range(168, -1, -28):
        part = wide * math.ldexp(_TWO_OVER_PI >> shift & (1 << 28) - 1, shift - 196)
        quarters = quarters + (part - _rounded(part * 0.25) * 4.0)
    whole = _rounded(quarters)
    return _integer(_single(whole)), _single((quarters - whole) * (math.pi / 2))


def sine(quadrant: Value, rest: Value, sin: Sequence[float] = _SIN, cos: Sequence[float] = _COS) -> Value:
    square = rest * rest
    odd = multiply_add(rest * square, polynomial(square, sin), rest)
    value = select((quadrant & 1).equals(0), odd, polynomial(square, cos))
    return select((quadrant & 2).equals(0), value, -value)


def _integer(whole: Value) -> Value:
    """Unlike a conversion, this is defined for NaN."""
    return (whole + _ROUNDER).cast("bitcast", "i32") - _ROUNDER_BITS


def at_most(x: Value, limit: Operand) -> Value:
    """NaN stays NaN."""
    return select(compare("olt", limit, x), limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    return select(compare("ogt", limit, x), limit, x)


def absolute(x: Value) -> Value:
    return apply("math.absf", x)


def _rounded(x: Value) -> Value:
    return apply("math.roundeven", x)


def _double(x: Value) -> Value:
    return x.to_float("f64")


def _single(x: Value) -> Value:
    return x.to_float("f32")
