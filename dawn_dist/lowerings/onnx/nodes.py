"""What a rule is given, and how one is registered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from dawn_dist.errors import StageError, unknown
from dawn_dist.lowerings.ops.tensors import Tensor
from dawn_dist.plan.model import DType

T = TypeVar("T")
Body: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
"""An attribute that is a graph. Each call builds it again, at the current insertion point."""

_DTYPES = dict(enumerate(["f32", "u8", "i8", "u16", "i16", "i32", "i64", "", "bool", "f16", "f64", "u32", "u64"], 1))
_DTYPES[16] = "bf16"
_OTHER_TYPES = {8: "strings", 14: "complex numbers", 15: "complex numbers"}


@dataclass(frozen=True)
class Node:
    op: str
    version: int
    """The opset in which the op last changed."""
    attributes: Mapping[str, Any]
    """With the defaults of the op's schema."""
    outputs: int = 1

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"it lacks the attribute {name}")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def listed(self, name: str, operand: Tensor | None) -> list[Any]:
        """What older opsets give as an attribute, and newer ones as an operand."""
        return list(self.get(name, ())) if operand is None else operand.numbers()

    def sizes(self, name: str, operand: Tensor | None) -> list[Any]:
        """The same, where shape expressions will do."""
        return list(self.get(name, ())) if operand is None else operand.sizes()

    def pick(self, name: str, options: Mapping[str, T], default: str | None = None) -> T:
        """The option that an attribute names."""
        if (chosen := self.get(name, default)) not in options:
            raise ValueError(unknown(name, str(chosen), options))
        return options[chosen]


Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the node and then its operands, with None for one that is left out. It raises `ValueError` to refuse."""
AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def dtype_of(code: int) -> DType:
    """The type that a number of `TensorProto.DataType` stands for."""
    if not _DTYPES.get(code):
        what = _OTHER_TYPES.get(code, "floats of 8 bits or fewer, or of integers of fewer," if code else "no type")
        raise StageError(f"tensors of {what} are not supported")
    return DType(_DTYPES[code])
