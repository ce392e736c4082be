"""Lets a lowering that works on values of the IR, with no expressions for their sizes, call the op library."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.ir.mlir.calls import Declarations
from dawn_dist.lowerings.linalg import generics
from dawn_dist.lowerings.ops import sizes
from dawn_dist.lowerings.ops.tensors import Tensor
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.shapes import Size

_values: ContextVar[dict[str, Value]] = ContextVar("values")


@contextmanager
def into(module: ir.Module) -> Iterator[None]:
    """What the library insists on is taken on trust inside, so a lowering checks what its source does not ensure."""
    knowledge = sizes.Knowledge(Declarations(module), ())
    token = _values.set(knowledge.values)
    try:
        with sizes.knowing(knowledge):
            yield
    finally:
        _values.reset(token)


def size(value: Operand) -> Size:
    """An `index` becomes a new symbol. It is named as a measured one, which has no example and may be 0."""
    if not isinstance(value, Value):
        return int(value)
    name = measured.name(len(values := _values.get()))
    values[name] = value
    return shapes.symbol(name)


def tensor(value: ir.Value) -> Tensor:
    """A value of the IR as a tensor of the op library, with its integers taken to be signed."""
    return Tensor(tuple(map(size, generics.sizes_of(value))), elements.dtype(str(value.type.element_type)), value)
