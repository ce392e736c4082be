"""C's maths library in float64, for chips that have none. It needs a fused multiply-add, as every GPU has.

Each function takes a scalar or a vector, and follows C for NaN, infinities, signed zeros and subnormal numbers. The
polynomials are Taylor series. A pair is a number with twice the digits: a float, and what that leaves out.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, apply, select
from dawn_dist.ir.passes import float32_maths as shared
from dawn_dist.ir.passes.float32_maths import absolute, at_least, at_most, log_edges, polynomial

Pair = tuple[Value, Value]

_LN2 = Fraction("0.693147180559945309417232121458176568")
_LN10 = Fraction("2.302585092994045684017991454684364208")
_LN2_HIGH = round(_LN2 * 2**42) / 2**42
"""So few bits that its product with any exponent is exact."""
_LN2_LOW = float(_LN2 - Fraction(_LN2_HIGH))
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**52, 0x4338 << 48
"""Adding this leaves the nearest integer in a float's low bits."""
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_HUGE = 2.0**60
"""Adding 1 to it changes nothing."""

_EXP = [1 / math.factorial(n) for n in range(2, 15)]
_LOG = [2 / n for n in range(3, 27, 2)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(1, 22)]
_ERF = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) * 2 / math.sqrt(math.pi) for n in range(19)]


def _words_of_two_over_pi(count: int) -> list[int]:
    """Its whole part and then its digits in base 2^64, as signed integers. Machin's formula gives π."""
    one = 1 << 64 * (count + 1)
    fifth, rest = (
        sum((-1) ** n * (one // k ** (2 * n + 1)) // (2 * n + 1) for n in range(16 * count)) for k in (5, 239)
    )
    return [((2 * one << 64 * word) // (16 * fifth - 4 * rest) + 2**63) % 2**64 - 2**63 for word in range(count)]


_TWO_OVER_PI = _words_of_two_over_pi(20)


def exp(x: Value) -> Value:
    return _exp_of_pair(x, x.filled(0.0))


def exp2(x: Value) -> Value:
    return _exp_of_pair(*_times((x, x.filled(0.0)), _LN2))


def expm1(x: Value) -> Value:
    twos, rest, tail = _exp_parts(at_least(x, -40.0), x.filled(0.0))
    half = shared.power_of_two(twos - 1)
    return select(absolute(x) < 1 / _HUGE, x, _fma(rest + tail, half, half - 0.5) * 2.0)


def log(x: Value) -> Value:
    return _log_pair(x)[0]


def log2(x: Value) -> Value:
    return log_edges(x, Value.__add__(*_times(_log_pair(x), 1 / _LN2)))


def log10(x: Value) -> Value:
    return log_edges(x, Value.__add__(*_times(_log_pair(x), 1 / _LN10)))


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    high, low = _log_pair(rounded)
    return select(rounded.equals(1.0), x, log_edges(rounded, high + (low + (x - (rounded - 1.0)) / rounded)))


def power(base: Value, exponent: Value) -> Value:
    return shared.signed_power(base, exponent, _exp_of_pair(*_times(_log_pair(absolute(base)), exponent)))


def cbrt(x: Value) -> Value:
    return _signed(_exp_of_pair(*_times(_log_pair(absolute(x)), Fraction(1, 3))), x)


def sin(x: Value) -> Value:
    return select(x.equals(0.0), x, shared.sine(*_quadrant(x), _SIN, _COS))


def cos(x: Value) -> Value:
    quadrant, rest = _quadrant(x)
    return shared.sine(quadrant + 1, rest, _SIN, _COS)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def atan2(y: Value, x: Value) -> Value:
    is_steep = absolute(y) > absolute(x)
    less, more = absolute(select(is_steep, x, y)), absolute(select(is_steep, y, x))
    slope = select(less.equals(more), select(less.equals(0.0), less, 1.0), less / more)
    is_turned = slope > math.sqrt(2) - 1
    small = select(is_turned, (slope - 1.0) / (slope + 1.0), slope)
    angle = _fma(small * small * small, polynomial(small * small, _ATAN), small)
    angle = select(is_turned, angle + math.pi / 4, angle)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return _signed(select(x.cast("bitcast", "i64") < 0, math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, x.filled(1.0))


def asin(x: Value) -> Value:
    return atan2(x, _root((1.0 - x) * (1.0 + x)))


def acos(x: Value) -> Value:
    return atan2(_root((1.0 - x) * (1.0 + x)), x)


def sinh(x: Value) -> Value:
    excess = expm1(absolute(x))
    return _signed(select(excess < _HUGE, (excess + excess / (excess + 1.0)) * 0.5, _half_exp(absolute(x))), x)


def cosh(x: Value) -> Value:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    excess = expm1(at_most(absolute(x), 20.0) * 2.0)
    return _signed(excess / (excess + 2.0), x)


def asinh(x: Value) -> Value:
    size = absolute(x)
    return _signed(_log1p_or_twice(size + size * size / (1.0 + _root(_fma(size, size, 1.0))), size), x)


def acosh(x: Value) -> Value:
    excess = x - 1.0
    return select(x < 1.0, math.nan, _log1p_or_twice(excess + _root(excess * (x + 1.0)), x))


def atanh(x: Value) -> Value:
    return _signed(log1p(absolute(x) * 2.0 / (1.0 - absolute(x))) * 0.5, x)


def erf(x: Value) -> Value:
    return select(absolute(x) < 1.0, x * polynomial(x * x, _ERF), _signed(1.0 - _erfc_beyond_half(absolute(x)), x))


def erfc(x: Value) -> Value:
    tail = _erfc_beyond_half(absolute(x))
    return select(absolute(x) < 0.5, 1.0 - x * polynomial(x * x, _ERF), select(x < 0.0, 2.0 - tail, tail))


def fmod(x: Value, y: Value) -> Value:
    """Exact: a long division of the significands, with as many bits a step as a word has to spare."""
    if x.lanes:
        return builder.map_lanes(fmod, x, y)
    (top, high), (bottom, low) = _significand(x), _significand(y)
    divides = (absolute(x) >= absolute(y)) & (absolute(x) < math.inf) & ~y.equals(0.0)
    bottom, bits = select(divides, bottom, 1), select(divides, high - low, 0).cast("index_cast", "index")

    def step(done: Value, rest: list[Value]) -> list[Value]:
        return [(rest[0] << builder.minimum(bits - done, 11).cast("index_cast", "i64")) % bottom]

    (rest,) = builder.fold(0, bits, 11, [top % bottom], step)
    left = _signed(shared.scaled(rest.cast("sitofp", "f64"), low), x)
    return select(divides, left, select(absolute(x) < absolute(y), x, math.nan))


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "arith.remf": fmod,
    "math.powf": power,
    **{f"math.{f.__name__}": f for f in (exp, exp2, expm1, log, log2, log10, log1p, cbrt, erf, erfc)},
    **{
        f"math.{f.__name__}": f for f in (sin, cos, tan, asin, acos, atan, atan2, sinh, cosh, tanh, asinh, acosh, atanh)
    },
}


def expand(module: ir.Module) -> None:
    """Replaces those ops, of whatever type of float."""
    builder.respell(module, FUNCTIONS, lambda op, _, *operands: shared.computed(FUNCTIONS[op], "f64", *operands))


def _times(pair: Pair, factor: Value | Fraction) -> Pair:
    high, low = pair
    if isinstance(factor, Fraction):
        product, rest = _times(pair, high.filled(float(factor)))
        return product, _fma(high, float(factor - Fraction(float(factor))), rest)
    return high * factor, _fma(low, factor, _fma(high, factor, -(high * factor)))


def _sum(larger: Value, smaller: Value) -> Pair:
    total = larger + smaller
    return total, smaller - (total - larger)


def _exp_parts(high: Value, low: Value) -> tuple[Value, Value, Value]:
    """An integer n, a small r and a smaller t, with exp(high + low) = 2^n (1 + r + t)."""
    x = at_least(at_most(high, 710.0), -750.0)
    shifted = _fma(x, float(1 / _LN2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest, low = _fma(whole, -_LN2_HIGH, x), _fma(whole, -_LN2_LOW, select(x.equals(high), low, 0.0))
    tail = rest * rest * polynomial(rest, _EXP)
    return shifted.cast("bitcast", "i64") - _ROUNDER_BITS, rest, _fma(low, 1.0 + rest + tail, tail)


def _exp_of_pair(high: Value, low: Value) -> Value:
    twos, rest, tail = _exp_parts(high, low)
    head, lost = _sum(rest.filled(1.0), rest)
    return shared.scaled(head + (lost + tail), twos)


def _half_exp(x: Value) -> Value:
    """It is finite for some x whose exponential is not."""
    high, low = _sum(x, x.filled(-_LN2_HIGH))
    return _exp_of_pair(high, low - _LN2_LOW)


def _log_pair(x: Value) -> Pair:
    """With x = 2^e (1 + f) and s = f / (2 + f), it is e log 2 + 2 atanh(s)."""
    is_subnormal = x < 2.0**-1022
    bits = select(is_subnormal, x * 2.0**52, x).cast("bitcast", "i64")
    twos = (bits - _ROOT_HALF_BITS) >> 52
    exponent = select(is_subnormal, twos - 52, twos).cast("sitofp", "f64")
    fraction = (bits - (twos << 52)).cast("bitcast", "f64") - 1.0
    divisor, lost = _sum(x.filled(2.0), fraction)
    s = fraction / divisor
    s_low = (_fma(-s, divisor, fraction) - s * lost) / divisor
    tail = _fma(s * s * s, polynomial(s * s, _LOG), _fma(s_low, _fma(s * s, 2.0, 2.0), exponent * _LN2_LOW))
    head, lost = _sum(exponent * _LN2_HIGH, s * 2.0)
    high, low = _sum(head, lost + tail)
    return log_edges(x, high), low


def _log1p_or_twice(excess: Value, x: Value) -> Value:
    """log(1 + excess), where a huge x stands for an excess of 2 x, which may have overflowed."""
    return log1p(select(x > _HUGE, x, excess)) + select(x > _HUGE, x.filled(float(_LN2)), 0.0)


def _erfc_beyond_half(x: Value) -> Value:
    """The trapezoid rule with a step of 1/2 on its integral over a Gaussian, less the share of the poles."""
    x = at_most(x, 28.0)
    total = 0.5 / (x * x)
    for k in range(12, 0, -1):
        total = total + math.exp(-k * k / 4) / _fma(x, x, k * k / 4)
    poles = select(x < 2 * math.pi, 2.0 / expm1(x * (4 * math.pi)), 0.0)
    return _exp_of_pair(*_times((x, x.filled(0.0)), -x)) * (total * x / math.pi) - poles


def _quadrant(x: Value) -> tuple[Value, Value]:
    """An integer q and an r within ±π/4, with x = q π/2 + r modulo 2π, for any float however large.

    Only 192 bits of 2/π matter to one float: those before them make whole turns of it, and those after nothing.
    """
    significand, exponent = _significand(x)
    word, bit = (exponent + 190) >> 6, (exponent + 190) & 63
    words = [significand.filled(0)] * 4
    for last in range(2, len(_TWO_OVER_PI) - 1):
        words = [select(word.equals(last), _TWO_OVER_PI[last - 2 + n], words[n]) for n in range(4)]
    first, second, third = (words[n] << bit | _down(_down(words[n + 1], 1), 63 - bit) for n in range(3))

    wide = significand.cast("extui", "i128")
    carried = wide * second.cast("extui", "i128") + _down(wide * third.cast("extui", "i128"), 64)
    top, middle = significand * first + _down(carried, 64).cast("trunci", "i64"), carried.cast("trunci", "i64")
    high, low = (part.cast("sitofp", "f64") for part in (top << 2 | _down(middle, 62), _down(middle << 2, 1)))
    quadrant, rest = (top + (1 << 61)) >> 62, _fma(low, 2.0**-63, high) * (math.pi / 2**65) + (x - x)
    is_small, is_negative = absolute(x) < math.pi / 4, x < 0.0
    return (
        select(is_small, 0, select(is_negative, -quadrant, quadrant)),
        select(is_small, x, select(is_negative, -rest, rest)),
    )


def _significand(x: Value) -> tuple[Value, Value]:
    """Integers m and e with |x| = m 2^e."""
    bits = absolute(x).cast("bitcast", "i64")
    below = apply("arith.maxsi", (bits >> 52) - 1, 0)
    return bits - (below << 52), below - 1074


def _down(word: Value, bits: Operand) -> Value:
    return apply("arith.shrui", word, bits)


def _fma(left: Operand, right: Operand, addend: Operand) -> Value:
    return apply("math.fma", left, right, addend)


def _root(x: Value) -> Value:
    return apply("math.sqrt", x)


def _signed(size: Value, like: Value) -> Value:
    return apply("math.copysign", size, like)
