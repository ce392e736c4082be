"""Arithmetic on each element."""

import math
from typing import Any

import torch
from torch import Tensor

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.shared import floating, promoted, signed, widened
from dawn_dist.frontends.pytorch.rules.table import aten, borrow, rule


def mlir(op: str, *operands: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    result: Tensor = primitives.apply(list(operands), op, primitives.ELEMENTS[dtype or operands[0].dtype])
    return result


@rule(aten.maximum.default)
def _maximum(x: Tensor, y: Tensor) -> Tensor:
    """NaN if either is. Upstream's lowering loses a NaN in `y`."""
    return torch.where((x > y) | (x != x), x, y)


@rule(aten.minimum.default)
def _minimum(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | (x != x), x, y)


@rule(aten.clamp.default, aten.clamp.Tensor)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:  # noqa: A002
    """Upstream's turns NaN into a bound."""
    for bound, limit, beyond in ((min, _maximum, torch.lt), (max, _minimum, torch.gt)):
        if isinstance(bound, Tensor):
            x = limit(x, bound)
        elif bound is not None:
            x = x.to(torch.result_type(x, bound))
            x = torch.where(beyond(x, bound), torch.full((), bound, dtype=x.dtype), x)
    return x


rule(aten.clamp_min.default, aten.clamp_min.Tensor)(lambda x, bound: _clamp(x, min=bound))
rule(aten.clamp_max.default, aten.clamp_max.Tensor)(lambda x, bound: _clamp(x, max=bound))
rule(aten.hardtanh.default)(lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val).to(x.dtype))
rule(aten.hardsigmoid.default)(lambda x: _clamp(x + 3, 0, 6) / 6)
rule(aten.hardswish.default)(lambda x: x * _clamp(x + 3, 0, 6) / 6)
# Upstream's fails an assertion at zero.
rule(aten.reciprocal.default)(lambda x: torch.ones((), dtype=x.dtype) / x)
rule(aten.isfinite.default)(lambda x: x.abs() < math.inf if x.is_floating_point() else torch.ones_like(x).bool())


rule(aten.fmax.default)(lambda x, y: torch.where((x > y) | (y != y), x, y))
rule(aten.fmin.default)(lambda x, y: torch.where((x < y) | (y != y), x, y))
rule(aten.erfc.default)(floating(torch.float32)(lambda x: mlir("math.erfc", x)))
rule(aten.angle.default)(floating(torch.float32)(lambda x: torch.where(x != x, x, (x < 0).to(x.dtype) * math.pi)))
rule(aten.copysign.Tensor, aten.copysign.Scalar)(floating(torch.float16)(lambda x, y: mlir("math.copysign", x, y)))
rule(aten.signbit.default)(lambda x: (torch.ones_like(x).copysign(x) if x.is_floating_point() else x) < 0)
borrow(aten.logaddexp.default, aten.logaddexp2.default, aten.isclose.default)


@rule(aten.ldexp.Tensor)
def _ldexp(x: Tensor, power: Tensor) -> Tensor:
    """A whole power is exact even where 2 to that power is no float, so it is applied in thirds."""

    def in_thirds(x: Tensor, power: Tensor) -> Tensor:
        power = power.clamp(-3000, 3000)
        third = (power / 3).trunc()
        return x * 2**third * 2**third * 2 ** (power - 2 * third)

    if x.is_floating_point() and not power.is_floating_point():
        # Eager PyTorch passes the power as a C int, which drops its upper half.
        return floating(torch.float64)(in_thirds)(x, power.int())
    return floating(torch.float64)(lambda x, power: x * 2**power)(x, power)


@rule(aten.hypot.default)
@floating(torch.float32)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    high, low = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = torch.where(high == 0, 0, low / high)
    return torch.where(x.isinf() | y.isinf(), math.inf, high * (1 + ratio * ratio).sqrt())


@rule(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    wide, scale = widened(x), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


def _bits(x: Tensor) -> Tensor:
    return mlir("arith.bitcast", x, dtype=getattr(torch, f"int{x.itemsize * 8}"))


@rule(aten.view.dtype)
def _reinterpret(x: Tensor, dtype: torch.dtype) -> Any:
    if x.itemsize != dtype.itemsize or not {x.dtype, dtype} <= primitives.ELEMENTS.keys() - {torch.bool}:
        raise StageError(f"a tensor of {x.dtype} cannot be viewed as {dtype}; convert it with to()")
    return mlir("arith.bitcast", x, dtype=dtype)


@rule(aten.nextafter.default)
def _next_after(x: Tensor, y: Tensor) -> Tensor:
    x, y = promoted(x, y)
    start = torch.where(x == 0, x.copysign(y), x)
    step = torch.where((x == 0) | ((y > x) == (x > 0)), 1, -1)
    moved = mlir("arith.bitcast", (_bits(start) + step).to(_bits(x).dtype), dtype=x.dtype)
    return torch.where((x != x) | (y != y), x + y, torch.where(x == y, y, moved))


@rule(aten.frexp.Tensor)
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.double()
    is_tiny = wide.abs() < 2.0**-1022
    bits = _bits(torch.where(is_tiny, wide * 2.0**64, wide).abs())
    field = torch.div(bits, 1 << 52, rounding_mode="trunc")
    fraction = mlir("arith.bitcast", bits - (field - 1022) * (1 << 52), dtype=torch.float64).copysign(wide)
    is_plain = x.isfinite() & (x != 0)
    return torch.where(is_plain, fraction.to(x.dtype), x), torch.where(is_plain, field - 1022 - 64 * is_tiny, 0).int()


@rule(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(x: Tensor, y: Any) -> Tensor:
    """Upstream's lowering subtracts a rounded product, which loses a small remainder."""
    x, y = promoted(x, y)
    return mlir("arith.remf" if x.is_floating_point() else "arith.remsi", widened(signed(x)), widened(signed(y))).to(
        x.dtype
    )


rule(aten.remainder.Scalar_Tensor)(lambda x, y: torch.remainder(*promoted(x, y)))


@rule(aten.floor_divide.default)
def _floor_divide(x: Tensor, y: Any) -> Any:
    """Upstream's takes integers through float64, and rounds a float's quotient first, so that 1 // 0.1 is 10."""
    x, y = promoted(x, y)
    if not x.is_floating_point():
        quotient = torch.div(x, y, rounding_mode="trunc")
        return quotient - ((quotient * y != x) & ((x < 0) != (y < 0))).to(x.dtype)
    if x.dtype is torch.float64:
        quotient = ((x - x.fmod(y)) / y).round() - (x.fmod(y) * y.sign() < 0).double()
        return torch.where(y == 0, x / y, quotient)
    quotient = (x.double() / y.double()).floor().to(x.dtype)
    quotient = torch.where((quotient == 0) & (x.sign() * y.sign() < 0), -1, quotient)
    return torch.where(x.isinf() & (y != 0), math.nan, quotient)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Tensor, y: Any, *, rounding_mode: str | None) -> Any:
    return _floor_divide(x, y) if rounding_mode == "floor" else NotImplemented


@rule(aten.pow.Tensor_Scalar)
def _power(x: Tensor, exponent: Any) -> Any:
    if x.dtype is torch.float32 and isinstance(exponent, int) and abs(exponent) > 1 << 24 and exponent % 2:
        # As a float32, the exponent is even.
        return (x ** float(exponent)).copysign(x)
    if x.is_floating_point() or not isinstance(exponent, int) or exponent < 0:
        return NotImplemented
    x = x.to(torch.result_type(x, exponent))
    if exponent < 2:
        return x.clone() if exponent else torch.ones_like(x)
    root = _power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
