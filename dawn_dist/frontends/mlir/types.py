"""Builtin tensor types and those of the torch dialect, as element types and shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir.builder import type_of
from dawn_dist.plan.model import DType

_TORCH = re.compile(r"!torch\.vtensor<\[([\d?,]*)\],(\w+)>")
_DTYPES = {
    "i1": DType.BOOL,
    **{dtype.value.replace("u", "ui"): dtype for dtype in DType},
    **{f"s{dtype}": dtype for dtype in DType if dtype.startswith("i")},
}


@dataclass(frozen=True)
class TensorType:
    element: str
    shape: tuple[int | None, ...]
    """None stands for a dynamic size."""
    is_torch: bool = False

    @property
    def dtype(self) -> DType | None:
        return _DTYPES.get(self.element)

    @property
    def known_sizes(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size is not None)

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    def admits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in zip(self.shape, shape, strict=True))

    def built(self) -> ir.Type:
        if self.is_torch:
            sizes = ",".join("?" if size is None else str(size) for size in self.shape)
            return ir.Type.parse(f"!torch.vtensor<[{sizes}],{self.element}>")
        dynamic = ir.ShapedType.get_dynamic_size()
        return ir.RankedTensorType.get([dynamic if n is None else n for n in self.shape], type_of(self.element))


def read(kind: ir.Type) -> TensorType | None:
    """None unless it is a tensor of known rank."""
    if isinstance(kind, ir.RankedTensorType):
        shape = (None if ir.ShapedType.is_dynamic_size(size) else size for size in kind.shape)
        return TensorType(str(kind.element_type), tuple(shape))
    if found := _TORCH.fullmatch(str(kind)):
        return TensorType(found[2], tuple(None if n == "?" else int(n) for n in found[1].split(",") if n), True)
    return None


def in_signature(name: str, kind: ir.Type) -> tuple[DType, TensorType]:
    if (tensor := read(kind)) is None or tensor.dtype is None:
        wanted = f"a ranked tensor of {', '.join(DType)}" if tensor is None else f"of {', '.join(DType)}"
        raise StageError(f"{name} has the type {kind}, and it must be {wanted}", step="import-graph")
    return tensor.dtype, tensor
