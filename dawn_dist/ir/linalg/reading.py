"""What is known so far of a function that is being read as a graph, and the ways to add a tensor to it."""

import random
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Scalar, Tensor
from dawn_dist.ir.graph.folding import ConstantFolder
from dawn_dist.ir.graph.tensors import Computed, Memory
from dawn_dist.ir.linalg.bodies import BodyScope
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import CONSTRAINTS, DIMENSIONS, read_sizes
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

_MOST_NESTED = 3
"""Reshapes that divide an index, in a row. Each one can multiply the size of the index's expression."""

T = TypeVar("T", bound=Tensor)


class Reading:
    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.function = modules.main_function(module)
        stated = self.function.attributes.get(DIMENSIONS) or ()
        self.dimensions = {entry.name: read_sizes(entry.attr) for entry in stated}
        self.limits = {name: sizes[1] + 1 for name, sizes in self.dimensions.items() if sizes[1:]}
        self.tensors: dict[ir.Value, Tensor] = {}
        self.scope = BodyScope({}, self.tensors, self.in_memory, ConstantFolder({}, self.limits))
        self.order: list[Tensor] = []
        self.copies: dict[Tensor, Computed] = {}
        self.nesting: dict[Tensor, int] = {}
        self.checks: list[Computed] = []
        self.constraints: list[Constraint] = []
        self.origins: tuple[int, ...] = ()

    def enter(self, extents: dict[str, Size], loops: Sequence[Size]) -> BodyScope:
        values = ChainMap({}, self.scope.values)
        return BodyScope(values, self.tensors, self.in_memory, ConstantFolder(extents, self.limits), loops)

    def fail(self, message: str) -> StageError:
        return StageError(message, op=next(iter(self.origins), None))

    def add(self, tensor: T) -> T:
        tensor.origins = tensor.origins or self.origins
        self.order.append(tensor)
        if isinstance(tensor, Computed) and not (tensor.stored or tensor.value.reduces):
            divides = any(indexing.divisions(size) for load in expressions.loads(tensor.value) for size in load.sizes)
            nested = divides + max((self.nesting.get(source, 0) for source in tensor.reads), default=0)
            tensor.stored = nested > _MOST_NESTED
            self.nesting[tensor] = 0 if tensor.stored else nested
        return tensor

    def computed(self, shape: Sequence[Size], value: Scalar, stored: bool = False) -> Computed:
        return self.add(Computed(tuple(shape), value.element, value, stored))

    def view(self, source: Tensor, shape: Sequence[Size], index: Sequence[Size]) -> Computed:
        return self.computed(shape, source.at(index))

    def copy(self, tensor: Tensor) -> Computed:
        return self.computed(tensor.shape, tensor.at(tensors.identity(tensor.shape)), stored=True)

    def in_memory(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Memory):
            return tensor
        if tensor not in self.copies:
            self.copies[tensor] = self.copy(tensor)
        return self.copies[tensor]

    def size(self, value: ir.Value) -> Size:
        return self.scope.folder.size(self.scope.values[value])

    def mixed(self, static: Sequence[int], dynamic: Iterator[ir.Value]) -> tuple[Size, ...]:
        """MLIR lists the static sizes in an attribute, with a mark where an operand has the size."""
        return tuple(self.size(next(dynamic)) if ir.ShapedType.is_dynamic_size(size) else size for size in static)

    def agree(self, derived: Sequence[Size], expected: Sequence[Size], source: str) -> None:
        """Two expressions can differ in form and not in value, so those that differ are tried on some sizes."""
        if tuple(derived) == tuple(expected):
            return
        stated = self.function.attributes.get(CONSTRAINTS)
        assumed = [*(read_sizes(stated) if stated else ()), *(each.holds for each in self.constraints)]
        chance = random.Random(0)
        for _ in range(32):
            trial = {
                name: shapes.minimum(sizes[0] + chance.randrange(200), sizes[-1] if sizes[1:] else 1 << 30)
                for name, sizes in self.dimensions.items()
            }
            if not all(shapes.allows(holds, trial) for holds in assumed):
                continue
            if [shapes.substitute(s, trial) for s in derived] != [shapes.substitute(s, trial) for s in expected]:
                raise self.fail(f"lowering gave the shape {list(derived)}, but {source} has {list(expected)}")

    def static_shape(self, value: ir.Value) -> tuple[Size, ...]:
        if not value.type.has_static_shape:
            raise self.fail(f"the shape of {value.owner.operation.name} does not follow from input shapes")
        return tuple(value.type.shape)
