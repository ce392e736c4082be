"""Special functions, in float64, from series and from integrals that the midpoint rule converges on at once.

The terms of a sum lie along a last axis of their own, so that each function is a reduction and a few more ops.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dawn_dist.frontends.pytorch.rules.shared import floating
from dawn_dist.frontends.pytorch.rules.table import aten, rule

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
"""The Bernoulli numbers of even index, from 2 on."""
_EULER = 0.5772156649015329
_SHIFT = 12
"""From this argument on, asymptotic series in the Bernoulli numbers are right to the last digits."""


def _special(*names: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Makes a function of float64 tensors the rule for ops of these names, and gives it back as it is."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        for packet in (getattr(aten, name) for name in names):
            overloads = (getattr(packet, each) for each in packet.overloads() if "out" not in each)
            rule(*overloads)(floating(torch.float64)(function))
        return function

    return register


def _steps(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64)


def _series(x: Tensor, coefficients: Sequence[float]) -> Any:
    """Lowest power first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients[-2::-1], coefficients[-1])  # type: ignore[arg-type,return-value]


def _turn(x: Tensor) -> Tensor:
    """πx, less whole multiples of π."""
    return math.pi * (x - x.round())


@_special("lgamma")
def _log_gamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    small = z < _SHIFT
    w, skipped = torch.where(small, z + _SHIFT, z), torch.where(small, (z.unsqueeze(-1) + _steps(_SHIFT)).prod(-1), 1)
    tail = _series(1 / (w * w), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / w
    value = (w - 0.5) * w.log() - w + math.log(2 * math.pi) / 2 + tail - skipped.log()
    value = torch.where(x < 0, (math.pi / _turn(x).sin().abs()).log() - value, value)
    return torch.where(x.isinf() | ((x < 0) & (x == x.floor())), math.inf, torch.where((x == 1) | (x == 2), 0, value))


@_special("digamma")
def _digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    w = z + _SHIFT
    tail = _series(1 / (w * w), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = w.log() - 0.5 / w - tail - (1 / (z.unsqueeze(-1) + _steps(_SHIFT))).sum(-1)
    reflected = torch.where(x == x.floor(), math.nan, value - math.pi / _turn(x).tan())
    return torch.where(x < 0, reflected, torch.where(x == 0, -1 / x, value))


@_special("special_zeta")
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """By Euler and Maclaurin. The terms below zero are the difference of two more such sums."""
    fraction = q - q.floor()
    starts = torch.stack([torch.where(q < 0, fraction, q), 1 - fraction, 1 - q], -1)
    w, power, rest = starts + _SHIFT, s.unsqueeze(-1), 0.0
    for k, b in reversed(list(enumerate(_BERNOULLI, 1))):
        rest = b / math.factorial(2 * k) + rest * (power + (2 * k - 1)) * (power + 2 * k) / (w * w)  # type: ignore[assignment]
    head = ((starts.unsqueeze(-1) + _steps(_SHIFT)) ** -power.unsqueeze(-1)).sum(-1)
    tail = w**-power * (w / (power - 1) + 0.5 + rest * power / w)
    # As PyTorch does, it stops where the terms vanish beside the first ones. The tail would be 0 times infinity.
    is_done = (w**-power == 0) & ((head > 0) | (q < 0).unsqueeze(-1))
    above, near, far = torch.where(is_done, head, head + tail).unbind(-1)
    value = torch.where(q < 0, above + torch.full_like(s, -1) ** s * (near - far), above)
    value = torch.where((s == 1) | ((q <= 0) & (q == q.floor())), math.inf, value)
    return torch.where(s < 1, math.nan, value)


@rule(aten.polygamma.default)
def _polygamma(n: int, x: Tensor) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        value = _zeta(torch.full_like(x, n + 1), x) * (math.factorial(n) * (1.0 if n % 2 else -1.0))
        # PyTorch has a formula of its own for the first derivative, with other answers at the infinities.
        return torch.where(x.isinf(), torch.where(x < 0, math.nan, 0), value) if n == 1 else value

    return floating(torch.float64)(derivative if n else _digamma)(x)


def _inverse_erf(a: Tensor, rest: Tensor) -> Tensor:
    """`rest` is `1 - a`, with its own digits. Halley's steps from Hastings's approximation of the normal quantile."""
    t = (-2 * (rest / 2).log()).sqrt()
    y = (t - _series(t, (2.515517, 0.802853, 0.010328)) / _series(t, (1, 1.432788, 0.189269, 0.001308))) / math.sqrt(2)
    y = torch.where(a < 0.01, a, y)
    for _ in range(3):
        step = torch.where(a < 0.5, y.erf() - a, rest - y.erfc()) * (y * y).exp() * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return torch.where(rest == 0, math.inf, y)


_special("erfinv")(lambda x: _inverse_erf(x.abs(), 1 - x.abs()).copysign(x))
_special("special_ndtri")(
    lambda p: _inverse_erf((2 * p - 1).abs(), 2 * torch.minimum(p, 1 - p)).copysign(p - 0.5) * math.sqrt(2)
)


@_special("special_erfcx")
def _scaled_erfc(x: Tensor) -> Tensor:
    far = _series(0.5 / (x * x), (1, -1, 3, -15, 105, -945)) / (x * math.sqrt(math.pi))
    return torch.where(x > 25, far, (x * x).exp() * x.erfc())


def _integral(function: Callable[[Tensor], Tensor], end: Tensor, count: int) -> Tensor:
    return function(end.unsqueeze(-1) * ((_steps(count) + 0.5) / count)).sum(-1) * (end / count)


def _scaled_i(order: int, x: Tensor) -> Tensor:
    """The integral ends where its integrand has vanished."""

    def integrand(t: Tensor) -> Tensor:
        value = (x.abs().unsqueeze(-1) * (t / 2).sin() ** 2 * -2).exp()
        return value * t.sin() ** 2 * x.unsqueeze(-1) if order else value

    end = 2 * (20 / x.abs()).sqrt().clamp(max=1).asin()
    return torch.where(x.isinf(), 0, _integral(integrand, end, 32) / math.pi)


def _scaled_k(order: int, x: Tensor) -> Tensor:
    def integrand(t: Tensor) -> Tensor:
        return (x.unsqueeze(-1) * (t / 2).sinh() ** 2 * -2).exp() * (order * t).cosh()

    value = _integral(integrand, 2 * (22 / x).sqrt().asinh(), 256)
    # Near 0 the integral's range is too long for its steps, and the first term of the series is exact.
    value = torch.where((x > 0) & (x < 1e-17), 1 / x if order else math.log(2) - x.log() - _EULER, value)
    return torch.where(x == 0, math.inf, torch.where(x == math.inf, 0, value))


def _hankel(order: int, part: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """J with the cosine and Y with the sine, from Hankel's integral over the logarithm of its variable."""
    logs, z, power = 4 - _steps(512) / 4, x.unsqueeze(-1), order - 0.5
    slope = logs.exp() / (2 * z)
    sizes = ((power + 1) * logs - logs.exp() + power / 2 * (slope * slope).log1p()).exp()
    total = (sizes * part(z - (order + 0.5) * math.pi / 2 + power * slope.atan())).sum(-1) / 4
    return total * math.sqrt(2 / math.pi) / x.sqrt() / math.gamma(order + 0.5)


def _bessel_j(order: int, x: Tensor) -> Tensor:
    near = _series(x * x, [(-0.25) ** k / math.factorial(k) / math.factorial(k + order) for k in range(4)])
    far = _hankel(order, torch.cos, x.abs())
    return torch.where(x.abs() < 0.05, near * (x / 2) ** order, far * x.sign() ** order)


def _bessel_y(order: int, x: Tensor) -> Tensor:
    near = (-1 / x if order else x.log() - math.log(2) + _EULER) * (2 / math.pi)
    return torch.where(x == 0, -math.inf, torch.where((x > 0) & (x < 1e-17), near, _hankel(order, torch.sin, x)))


def _bessel(order: int, *other_names: str) -> None:
    _special(f"special_i{order}e")(lambda x: _scaled_i(order, x))
    _special(f"special_modified_bessel_i{order}", *other_names)(lambda x: _scaled_i(order, x) * x.abs().exp())
    _special(f"special_scaled_modified_bessel_k{order}")(lambda x: _scaled_k(order, x))
    _special(f"special_modified_bessel_k{order}")(lambda x: _scaled_k(order, x) * (-x).exp())
    _special(f"special_bessel_j{order}")(lambda x: _bessel_j(order, x))
    _special(f"special_bessel_y{order}")(lambda x: _bessel_y(order, x))


_bessel(0, "i0")
_bessel(1, "special_i1")
_special("special_spherical_bessel_j0")(lambda x: torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x)))


def _second_kind(x: Tensor, n: Tensor) -> Tensor:
    size = x.abs()
    inner, outer = size.acos(), size.acosh()
    value = torch.where(size < 1, ((n + 1) * inner).sin() / inner.sin(), ((n + 1) * outer).sinh() / outer.sinh())
    value = torch.where(n <= 0, n + 1, torch.where(size == 1, n + 1, value))
    return torch.where((x < 0) & (n / 2 != (n / 2).floor()), -value, value)


def _chebyshev(kind: str, weight: Callable[[Tensor], Any]) -> None:
    """Each kind is U(n) and some multiple of U(n - 1)."""

    def polynomial(x: Tensor, n: Tensor) -> Tensor:
        both = _second_kind(x.unsqueeze(-1), n.trunc().unsqueeze(-1) - _steps(2))
        return torch.where(n.trunc() < 0, 0, both[..., 0] + weight(x) * both[..., 1])

    _special(f"special_chebyshev_polynomial_{kind}")(polynomial)
    _special(f"special_shifted_chebyshev_polynomial_{kind}")(lambda x, n: polynomial(2 * x - 1, n))


_chebyshev("t", torch.neg)
_chebyshev("u", lambda _: 0)
_chebyshev("v", lambda _: -1)
_chebyshev("w", lambda _: 1)
