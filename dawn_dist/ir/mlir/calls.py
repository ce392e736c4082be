"""Ops that Linalg has no word for are calls to declarations, which every upstream pass leaves alone.

A declaration is named `dawn.KIND.N`. There is one for each list of types and attributes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from itertools import count

from torch_mlir import ir

from dawn_dist.ir.mlir import modules

ATTENTION = "attention"
"""`(query, key, value[, mask])`, as PyTorch's `scaled_dot_product_attention` defines it. The mask is not
broadcast and grouped keys are not copied. The declaration has `dawn.causal`, and `dawn.scale` unless the scale is
one over the root of the depth. With a `Masking` that is not PyTorch's, there may be more masks. After
the masks come the operands that `MODIFIED` and `BLOCKS` announce, in that order."""
SCORES = "scores"
"""`(query, key)`: stands for the scaled scores of a `MODIFIED` attention, and is never stored."""
CAUSAL = "dawn.causal"
SCALE = "dawn.scale"
MODIFIED = "dawn.modified"
"""The call takes what becomes of its `SCORES`, element by element, before any mask. That arithmetic and the masks' is
done in the kernel."""
BLOCKS = "dawn.blocks"
"""The call takes a `Block`, as an i8, for each square of `BLOCK` queries and keys."""
BLOCK = 64
MEASURE = "measure"
"""`(tensor<i64>) -> index`: the number, as the measured dimension that the declaration's `dawn.dimension` names.
With `dawn.equals`, it must be that size, which then stands for it."""
DIMENSION, EQUALS = "dawn.dimension", "dawn.equals"
TRITON, TRITON_CALL = "triton", "dawn.call"
"""A launch of a Triton kernel. The declaration's `dawn.call` is a `TritonCall`."""
_FILLS, _UNDEFINED = "dawn.fills", "dawn.undefined"


class Block(IntEnum):
    """What the masks do to a square of scores. Two parts of a square combine by `or`."""

    OPEN = 1
    """Nothing, so they are not looked at."""
    HIDDEN = 2
    """They hide it, so it is not computed."""
    MIXED = 3


class Undefined(StrEnum):
    """What becomes of a row whose softmax is NaN, because all its scores are minus infinity or one is NaN."""

    ZERO_IF_HIDDEN = "zero-if-hidden"
    NAN = "nan"
    ZERO_WEIGHTS = "zero-weights"


@dataclass(frozen=True)
class Masking:
    """How an attention applies its masks. The defaults are those of PyTorch's fused op."""

    fills: tuple[float | None, ...] = ()
    """For each mask in turn: the score that stands in where it is false, or None if the mask is added."""
    undefined: Undefined = Undefined.ZERO_IF_HIDDEN

    def fill(self, mask: int) -> float | None:
        return self.fills[mask] if self.fills else None

    def attributes(self) -> dict[str, ir.Attribute]:
        if self == Masking():
            return {}
        fills = [ir.UnitAttr.get() if f is None else ir.FloatAttr.get(ir.F64Type.get(), f) for f in self.fills]
        return {_FILLS: ir.ArrayAttr.get(fills), _UNDEFINED: ir.StringAttr.get(self.undefined)}

    @staticmethod
    def of(declared: ir.OpView) -> "Masking":
        if _UNDEFINED not in declared.attributes:
            return Masking()
        fills = tuple(fill.value if isinstance(fill, ir.FloatAttr) else None for fill in declared.attributes[_FILLS])
        return Masking(fills, Undefined(declared.attributes[_UNDEFINED].value))


class Declarations:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._names: dict[object, str] = {}
        self._taken = {op.attributes["sym_name"].value for op in module.body if "sym_name" in op.attributes}

    def call(
        self,
        kind: str,
        operands: Sequence[ir.Value],
        results: Sequence[ir.Type],
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> ir.Operation:
        """A call at the current insertion point."""
        signature = ir.FunctionType.get([operand.type for operand in operands], list(results))
        key = (kind, signature, *(attributes or {}).items())
        if key not in self._names:
            names = (f"dawn.{kind}.{number}" for number in count(len(self._names)))
            self._names[key] = next(name for name in names if name not in self._taken)
            declared = {
                "sym_name": ir.StringAttr.get(self._names[key]),
                "sym_visibility": ir.StringAttr.get("private"),
                "function_type": ir.TypeAttr.get(signature),
                **(attributes or {}),
            }
            at_end = ir.InsertionPoint(self._module.body)
            ir.Operation.create("func.func", attributes=declared, regions=1, ip=at_end, loc=ir.Location.unknown())
        callee = {"callee": ir.FlatSymbolRefAttr.get(self._names[key])}
        return ir.Operation.create("func.call", list(results), list(operands), callee)


def kind(call: ir.Operation) -> str:
    name: str = call.attributes["callee"].value
    return name.removeprefix("dawn.").rpartition(".")[0]


def find(module: ir.Module, wanted: str) -> list[ir.Operation]:
    return [call for call in modules.find(module, "func.call".__eq__) if kind(call) == wanted]


def declaration(call: ir.Operation, module: ir.Module) -> ir.OpView:
    return ir.SymbolTable(module.operation)[call.attributes["callee"].value]


def attention_attributes(scale: float | None, causal: bool) -> dict[str, ir.Attribute]:
    attributes = {CAUSAL: ir.BoolAttr.get(causal)}
    return attributes if scale is None else {**attributes, SCALE: ir.FloatAttr.get(ir.F64Type.get(), scale)}
