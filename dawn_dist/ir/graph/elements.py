"""Element types, predicates and the ops that combine elements, under their MLIR names."""

import math

from dawn_dist.errors import StageError
from dawn_dist.plan.model import DType

# In the order of their numbers in the arith dialect.
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
FLOAT_PREDICATES = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)

HALVES = ("f16", "bf16")

_STORED = {"i1": DType.BOOL, "index": DType.I64} | {t.value: t for t in DType if t.startswith(("i", "f", "bf"))}


def is_float(element: str) -> bool:
    return element.startswith(("f", "bf"))


def is_known(element: str) -> bool:
    return element in _STORED


def dtype(element: str) -> DType:
    """How a tensor of `element` is stored. MLIR's integers have no sign, so an unsigned byte is an `i8`."""
    if element not in _STORED:
        raise StageError(f"tensors of {element} are not supported")
    return _STORED[element]


def bits(element: str) -> int:
    return 1 if element == "i1" else dtype(element).itemsize * 8


def itemsize(element: str) -> int:
    return dtype(element).itemsize


def combiner(kind: str, element: str, *, unsigned: bool = False) -> str:
    """The op for `add`, `mul`, `max` or `min`. The last two keep a NaN."""
    if element == "i1":
        return "arith.ori" if kind in ("add", "max") else "arith.andi"
    if kind in ("add", "mul"):
        return f"arith.{kind}{'f' if is_float(element) else 'i'}"
    return f"arith.{kind}{'imumf' if is_float(element) else 'ui' if unsigned else 'si'}"


def identity(op: str, element: str) -> float:
    """Of an op that a reduction may have. An integer's is signed, and a bool's is 0 or 1."""
    name = op.removeprefix("arith.")
    if is_float(element):
        return {"addf": 0.0, "mulf": 1.0, "maximumf": -math.inf, "minimumf": math.inf}.get(name, math.nan)
    half = 1 << (bits(element) - 1)
    value = {"muli": 1, "andi": -1, "minui": -1, "maxsi": -half, "minsi": half - 1}.get(name, 0)
    return abs(value) if element == "i1" else value
