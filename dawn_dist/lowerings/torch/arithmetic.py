"""PyTorch's elementwise ops and conversions, as arithmetic on one element."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial

from dawn_dist.ir.mlir.builder import Value, apply, compare, select
from dawn_dist.lowerings.ops import scalars
from dawn_dist.lowerings.ops.scalars import is_unsigned
from dawn_dist.plan.model import DType

DTYPES = {"i1": DType.BOOL, "ui8": DType.U8} | {
    name: DType(name.removeprefix("s")) for name in ("si8", "si16", "si32", "si64", "f16", "bf16", "f32", "f64")
}
"""By their names in the torch dialect, in the order of promotion."""


def promote(left: DType, right: DType) -> DType:
    """As `torch.promote_types`."""
    special = {frozenset((DType.U8, DType.I8)): DType.I16, frozenset((DType.F16, DType.BF16)): DType.F32}
    return special.get(frozenset((left, right))) or max(left, right, key=list(DTYPES.values()).index)


def convert(x: Value, old: DType, new: DType) -> Value:
    """A float that a narrow integer cannot hold wraps around, as it does in PyTorch."""
    if old.is_float and not new.is_float and new is not DType.BOOL:
        between = DType.I64 if new in (DType.U8, DType.I64) else DType.I32
        x, old = x.cast("fptosi", scalars.element(between)), between
    return scalars.convert(x, old, new)


def _add(x: Value, y: Value, alpha: Value | None = None, *, dtype: DType) -> Value:
    scaled = y if alpha is None else y * alpha
    return x | scaled if dtype is DType.BOOL else x + scaled


def _divide(x: Value, y: Value, mode: str | None = None, *, dtype: DType) -> Value:
    if dtype.is_float:
        return x / y if mode is None else apply(f"math.{mode}", x / y)
    return scalars.divide(x, y, dtype) if mode == "trunc" or is_unsigned(dtype) else apply("arith.floordivsi", x, y)


def _power(x: Value, exponent: Value, dtype: DType) -> Value:
    return apply("math.powf", x, exponent) if dtype.is_float else scalars.integer_power(x, exponent, dtype)


def _sign(x: Value, dtype: DType) -> Value:
    if is_unsigned(dtype):
        return convert(convert(x, dtype, DType.BOOL), DType.BOOL, dtype)
    return select(x > 0, x.filled(1), select(x < 0, x.filled(-1), 0))


def _relu(x: Value, dtype: DType) -> Value:
    return x if is_unsigned(dtype) else select(compare("ugt" if dtype.is_float else "sgt", x, 0), x, 0)


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return select(x > 0, x * scale, apply("math.expm1", x * input_scale) * (alpha * scale))


def _is_inf(x: Value, dtype: DType) -> Value:
    return apply("math.absf", x).equals(math.inf) if dtype.is_float else scalars.constant(False, DType.BOOL)


def _rounding(op: str, x: Value, dtype: DType) -> Value:
    return apply(op, x) if dtype.is_float else x


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands, dtype: function(*operands)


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
    **{name: partial(scalars.compared, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": lambda x, dtype: scalars.compared("ne", x, x, dtype),
    "isinf": _is_inf,
}
"""Each takes its operands in the type that they promote to, and that type as `dtype`."""

FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    **{name: _plain(partial(apply, f"math.{name}")) for name in _MATHS},
    **{f"{family}_{name}": _plain(op) for name, op in _BITWISE.items() for family in ("bitwise", "logical")},
    **{name: partial(_rounding, f"math.{name}") for name in ("ceil", "floor", "trunc")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), partial(scalars.shift, left=True)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), partial(scalars.shift, left=False)),
    "round": partial(_rounding, "math.roundeven"),
    "add": _add,
    "sub": _plain(lambda x, y, alpha=None: x - (y if alpha is None else y * alpha)),
    "mul": _plain(operator.mul),
    "div": _divide,
    "remainder": scalars.remainder,
    "pow": _power,
    "neg": _plain(operator.neg),
    "abs": scalars.magnitude,
    "sign": _sign,
    "relu": _relu,
    "leaky_relu": _plain(lambda x, slope: select(x > 0, x, x * slope)),
    "elu": _plain(_elu),
    "gelu": _plain(scalars.gelu),
    "sigmoid": _plain(scalars.sigmoid),
    "where": _plain(select),
}
"""Each takes its operands in the type of its result, and that type as `dtype`. A condition stays a bool."""
