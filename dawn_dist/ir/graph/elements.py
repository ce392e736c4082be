"""Element types and predicates, under their MLIR names."""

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
