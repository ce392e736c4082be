"""What a function of Linalg requires of its dynamic sizes. MLIR leaves a call undefined where they do not fit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

from torch_mlir import ir
from torch_mlir.dialects import linalg

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import expressions
from dawn_dist.ir.graph.expressions import Apply, Scalar
from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.ir.linalg import bodies, tensor_ops, views
from dawn_dist.ir.linalg.reader import Reader
from dawn_dist.ir.mlir import calls
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class Equality:
    left: Size
    right: Size
    op: int | None
    is_needed: bool = True
    """False for sizes that are broadcast together, since either may also be 1."""


@dataclass(frozen=True)
class ShapeConstraints:
    constraints: tuple[Constraint, ...]
    results: tuple[tuple[Size, ...], ...]
    sizes: frozenset[Size]
    """The size of every tensor along every axis."""


def read(module: ir.Module, found: Callable[[Equality], None]) -> ShapeConstraints:
    """Each equality is given to `found` first, which may raise an exception to end the reading."""
    graph = _ConstraintReader(module, found).read()
    results = tuple(result.shape for result in graph.results)
    sizes = frozenset(size for tensor in graph.tensors for size in tensor.shape)
    return ShapeConstraints(
        tuple({each.holds: each for each in graph.constraints[::-1]}.values())[::-1], results, sizes
    )


class _ConstraintReader(Reader):
    def __init__(self, module: ir.Module, found: Callable[[Equality], None]) -> None:
        super().__init__(module)
        self.found = found

    def read_op(self, op: ir.Operation) -> None:
        if op.name.startswith("linalg.") and len(op.regions):
            self.structured(op)
        elif op.name in ("tensor.extract_slice", "tensor.insert_slice"):
            self.slice(op)
        elif op.name == "tensor.concat":
            axis, (first, *others) = op.attributes["dim"].value, self.shapes_of(op.operands)
            for other in others:
                self.agree([*first[:axis], *first[axis + 1 :]], [*other[:axis], *other[axis + 1 :]], "")
        elif op.name == "func.call" and calls.kind(op) == calls.ATTENTION:
            self.attention(*self.shapes_of(op.operands))
        elif op.name in ("scf.for", "scf.while", "scf.if"):
            self.control_flow(op)
        super().read_op(op)
        for result in filter(self.tensors.__contains__, op.results):
            for axis, size in enumerate(self.tensors[result].shape):
                self.ordered(0, size, "a size would be negative")
                if not result.type.is_dynamic_dim(axis):
                    self.equal(size, result.type.shape[axis])

    def shapes_of(self, values: Sequence[ir.Value]) -> list[tuple[Size, ...]]:
        return [self.tensors[value].shape if value in self.tensors else () for value in values]

    def agree(self, derived: Sequence[Size], expected: Sequence[Size], source: str) -> None:
        for left, right in zip(derived, expected, strict=True):
            self.equal(left, right)

    def equal(self, left: Size, right: Size) -> None:
        if left != right:
            self.found(Equality(left, right, next(iter(self.origins), None)))
            self.require(shapes.truth("eq", left, right), f"{left} must equal {right}")

    def ordered(self, low: Size, high: Size, message: str, unless_empty: Sequence[Size] = ()) -> None:
        if not self.scope.folder.at_most(low, high):
            holds = shapes.truth("le", low, high)
            for size in unless_empty:
                holds = (
                    holds if self.scope.folder.at_most(1, size) else shapes.maximum(holds, shapes.truth("eq", size, 0))
                )
            self.require(holds, message)

    def require(self, holds: Size, message: str) -> None:
        if holds == 0:
            raise self.fail(f"the sizes can never fit: {message}")
        if holds != 1:
            self.constraints.append(Constraint(holds, message, next(iter(self.origins), None)))

    def structured(self, op: ir.Operation) -> None:
        maps = [attribute.value for attribute in linalg.get_indexing_maps(op)]
        indexed = [
            (place, size)
            for mapping, shape in zip(maps, self.shapes_of(op.operands), strict=True)
            for place, size in zip(mapping.results, shape, strict=True)
        ]
        whole = [(place.position, size) for place, size in indexed if isinstance(place, ir.AffineDimExpr)]
        extents = [size for _, size in sorted(dict(whole).items())]
        for loop, size in whole:
            self.equal(size, extents[loop])
        for place, size in indexed:
            if not isinstance(place, ir.AffineDimExpr):
                self.within(*_bounds(place, extents), size, extents)

    def within(self, first: Size, last: Size, size: Size, counts: Sequence[Size]) -> None:
        self.ordered(0, first, f"it would read at {first}, before the start of an axis", counts)
        self.ordered(last + 1, size, f"it needs {last + 1} elements along an axis that has {size}", counts)

    def slice(self, op: ir.Operation) -> None:
        count = 1 + (op.name == "tensor.insert_slice")
        *part, whole = self.shapes_of(op.operands[:count])
        offsets, sizes, steps = tensor_ops.slice_of(self, op, count)
        if part:
            self.agree(part[0], views.without_dropped_axes(sizes, op.operands[0].type.shape), "")
        for offset, size, step, extent in zip(offsets, sizes, steps, whole, strict=True):
            # A kernel checks an offset that comes from data.
            if not isinstance(offset, Scalar):
                ends = offset, offset + (size - 1) * step
                low, high = (indexing.simplify(end(*ends), {}) for end in (shapes.minimum, shapes.maximum))
                self.within(*(ends if self.scope.folder.at_most(0, step) else (low, high)), extent, sizes)

    def attention(
        self, query: Sequence[Size], key: Sequence[Size], value: Sequence[Size], *masks: Sequence[Size]
    ) -> None:
        self.agree([query[-1], key[-2]], [key[-1], value[-2]], "")
        scores = [(*operand[:-2], query[-2], key[-2]) for operand in (query, key, value)]
        for column in zip_longest(*(shape[::-1] for shape in (*scores, *masks)), fillvalue=1):
            first, *others = [size for size in column if size != 1] or [1]
            for size in others:
                # Static sizes may differ, where keys are grouped.
                if shapes.symbols(first) | shapes.symbols(size):
                    self.equal(first, size)

    def assertion(self, op: ir.Operation) -> None:
        condition = self.scope.values[op.operands[0]]
        is_choice = isinstance(condition, Apply) and condition.op == "arith.ori"
        if not any(expressions.loads(condition)) and self.scope.folder.size(condition) != 1:
            for test in condition.operands if is_choice else [condition]:
                if isinstance(test, Apply) and (test.op, test.predicate) == ("arith.cmpi", "eq"):
                    left, right = map(self.scope.folder.size, test.arguments)
                    if not (is_choice and 1 in (left, right)):
                        self.found(Equality(left, right, next(iter(self.origins), None), is_needed=not is_choice))
        super().assertion(op)

    def control_flow(self, op: ir.Operation) -> None:
        """Only equalities count. The general path checks each index, and a branch on sizes may guard its own ops."""
        if op.name == "scf.if" and not any(expressions.loads(self.scope.values[op.operands[0]])):
            return
        # The step stands in for the counter of an `scf.for`, which comes before what it carries.
        given = self.shapes_of({"scf.if": [], "scf.for": op.operands[2:], "scf.while": op.operands}[op.name])
        carried = given[1:] if op.name == "scf.for" else given
        # A size that depends on the loop's counter ends the reading.
        with suppress(StageError):
            for block in (block for region in op.regions for block in region.blocks):
                inner = _ConstraintReader(self.module, self.found_inside)
                inner.tensors.update(self.tensors)
                inner.scope.values.update(self.scope.values)
                for argument, shape in zip(block.arguments, given, strict=False):
                    memory = Memory(shape, bodies.element_of(argument.type), 0, indexing.row_major(shape))
                    if isinstance(argument.type, ir.ShapedType):
                        inner.tensors[argument] = memory
                    else:
                        inner.scope.values[argument] = memory.at(())
                end = inner.read_block(block)
                given = inner.shapes_of(end.operands[end.name == "scf.condition" :])
            for before, after in zip(carried, given, strict=False):
                self.agree(before, after, "")

    def found_inside(self, equality: Equality) -> None:
        if equality.is_needed:
            self.equal(equality.left, equality.right)
        else:
            self.found(equality)


def _bounds(place: ir.AffineExpr, extents: Sequence[Size]) -> tuple[Size, Size]:
    """The least and the greatest value of an index, or bounds on them."""
    if isinstance(place, ir.AffineDimExpr):
        return 0, extents[place.position] - 1
    if isinstance(place, ir.AffineConstantExpr):
        return place.value, place.value
    (low, high), (least, most) = _bounds(place.lhs, extents), _bounds(place.rhs, extents)
    if isinstance(place, ir.AffineAddExpr):
        return low + least, high + most
    if isinstance(place, ir.AffineModExpr):
        return 0, shapes.minimum(most - 1, high) if indexing.at_most(0, low, {}) else most - 1
    low, high = (bodies.AFFINE[type(place)](end, most) for end in (low, high))
    return (low, high) if indexing.at_most(0, most, {}) else (high, low)
