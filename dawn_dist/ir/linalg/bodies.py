"""Reads scalar ops, and Linalg's structured ops, as expressions."""

import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import reduce

from torch_mlir import ir
from torch_mlir.dialects import linalg

from dawn_dist.ir.graph import elements, expressions, half_precision, tensors
from dawn_dist.ir.graph.expressions import CHECK, COMBINERS, Apply, Number, Reduce, Scalar, Tensor
from dawn_dist.ir.graph.folding import ConstantFolder
from dawn_dist.ir.graph.tensors import Computed
from dawn_dist.ir.mlir import modules
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol


class IndescribableError(Exception):
    """No expression describes the op, so it takes the general path."""


def element_of(kind: ir.Type) -> str:
    name = str(kind.element_type if isinstance(kind, ir.ShapedType) else kind)
    if not elements.is_known(name):
        raise IndescribableError
    return name


def number(attribute: ir.Attribute, origins: tuple[int, ...] = ()) -> Number:
    element = element_of(attribute.type) if not isinstance(attribute, ir.BoolAttr) else "i1"
    value = float(attribute.value) if elements.is_float(element) else int(attribute.value)
    return Number(element, abs(value) if element == "i1" else value, origins=origins)


def affine(expression: ir.AffineExpr, dims: Sequence[Size], symbols: Sequence[Size] = ()) -> Size:
    if isinstance(expression, ir.AffineDimExpr):
        return dims[int(expression.position)]
    if isinstance(expression, ir.AffineSymbolExpr):
        return symbols[int(expression.position)]
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    return AFFINE[type(expression)](affine(expression.lhs, dims, symbols), affine(expression.rhs, dims, symbols))


AFFINE: Mapping[type, Callable[[Size, Size], Size]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: shapes.ceildiv,
}
_AFFINE_OPS = {"affine.apply": shapes.minimum, "affine.min": shapes.minimum, "affine.max": shapes.maximum}


@dataclass(frozen=True)
class BodyScope:
    """What the ops of one block can see."""

    values: MutableMapping[ir.Value, Scalar]
    tensors: Mapping[ir.Value, Tensor]
    in_memory: Callable[[Tensor], Tensor]
    folder: ConstantFolder
    loops: Sequence[Size] = ()
    """The value of each `linalg.index`."""

    def read(self, op: ir.Operation, origins: tuple[int, ...]) -> Scalar:
        """The result of a scalar op."""
        name = op.name
        if name in ("arith.constant", "index.constant"):
            return number(op.attributes["value"], origins)
        if name == "linalg.index":
            return Number("index", self.loops[op.attributes["dim"].value], origins=origins)
        if name == "tensor.dim":
            axis = self.folder.size(self.values[op.operands[1]])
            assert isinstance(axis, int)
            return Number("index", self.tensors[op.operands[0]].shape[axis], origins=origins)
        if name == "tensor.extract":
            return self._extract(self.tensors[op.operands[0]], [self.values[v] for v in op.operands[1:]], origins)
        if len(op.results) != 1 or len(op.regions) or not all(operand in self.values for operand in op.operands):
            raise IndescribableError
        arguments = [self.values[operand] for operand in op.operands]
        if name in _AFFINE_OPS and all(isinstance(argument, Number) for argument in arguments):
            mapping, sizes = op.attributes["map"].value, [self.folder.size(argument) for argument in arguments]
            results = (affine(result, sizes, sizes[mapping.n_dims :]) for result in mapping.results)
            return Number("index", reduce(_AFFINE_OPS[name], results), origins=origins)
        if not name.startswith(("arith.", "math.")):
            raise IndescribableError
        names = {"arith.cmpi": elements.INTEGER_PREDICATES, "arith.cmpf": elements.FLOAT_PREDICATES}.get(name)
        predicate = names[op.attributes["predicate"].value] if names else None
        if name == "arith.truncf" and half_precision.is_optional(op):
            predicate = half_precision.OPTIONAL
        return self.folder.apply(name, arguments, element_of(op.result.type), origins, predicate)

    def read_block(self, block: ir.Block, origins: tuple[int, ...]) -> tuple[list[Scalar], list[Scalar]]:
        """What a block yields, and what it asserts. An op with no location of its own has `origins`."""
        *body, terminator = (op.operation for op in block.operations)
        conditions = []
        for op in body:
            if op.name == CHECK:
                conditions.append(self.values[op.operands[0]])
            else:
                value = self.read(op, modules.lines(op.location) or origins)
                self.values[op.result] = value
        return [self.values[operand] for operand in terminator.operands], conditions

    def checked(self, value: Scalar, conditions: Sequence[Scalar]) -> Scalar:
        for condition in conditions:
            value = self.folder.apply(CHECK, (value, condition), value.element, condition.origins or value.origins)
        return value

    def _extract(self, tensor: Tensor, positions: Sequence[Scalar], origins: tuple[int, ...]) -> Scalar:
        index: list[Size | Scalar] = []
        for position, size in zip(positions, tensor.shape, strict=True):
            known = self.folder.size(position) if isinstance(position, Number) else None
            safe = known is not None and self.folder.at_most(0, known) and self.folder.at_most(known + 1, size)
            index.append(known if safe and known is not None else position)
        gathers = any(isinstance(position, Scalar) for position in index)
        return (self.in_memory(tensor) if gathers else tensor).at(index, origins)


def read_structured(
    op: ir.Operation, enter: Callable[[dict[str, Size], Sequence[Size]], BodyScope], outer: BodyScope, name: str
) -> dict[ir.Value, Computed]:
    """The results of a structured op that are used. `name` starts the names of its reduction loops."""
    maps = [attribute.value for attribute in linalg.get_indexing_maps(op)]
    operands: list[Tensor | Scalar] = [outer.tensors.get(value) or outer.values[value] for value in op.operands]
    first_output = len(operands) - len(op.results)
    extents = _extents(maps, operands)
    output = operands[first_output]
    assert isinstance(output, Tensor)
    if any(mapping != maps[first_output] for mapping in maps[first_output:]):
        raise IndescribableError
    loops, reduced = _name_loops(maps[first_output], output.shape, extents, name)

    origins = modules.lines(op.location)
    scope = enter({**tensors.axes(output.shape), **reduced}, loops)
    block = op.regions[0].blocks[0]
    for argument, operand, mapping in zip(block.arguments, operands, maps, strict=True):
        index = [affine(result, loops) for result in mapping.results]
        place = modules.positions(argument.location) or origins
        scope.values[argument] = operand.at(index, place) if isinstance(operand, Tensor) else operand
    initial = [scope.values[argument] for argument in block.arguments[first_output:]]
    yielded, conditions = scope.read_block(block, origins)

    results = {}
    for result, before, value in zip(op.results, initial, yielded, strict=True):
        if any(result.uses):
            if len(loops) > sum(isinstance(r, ir.AffineDimExpr) for r in maps[first_output].results):
                value = _reduction(value, before, initial, conditions, reduced, scope, origins)
            else:
                value = scope.checked(value, conditions)
            results[result] = Computed(output.shape, element_of(result.type), value, origins=origins)
    return results


def _extents(maps: Sequence[ir.AffineMap], operands: Sequence[Tensor | Scalar]) -> dict[int, Size]:
    """Each loop's extent. Of several sizes that must be equal, the output's is taken."""
    return {
        result.position: size
        for mapping, operand in zip(maps, operands, strict=True)
        if isinstance(operand, Tensor)
        for result, size in zip(mapping.results, operand.shape, strict=True)
        if isinstance(result, ir.AffineDimExpr)
    }


def _name_loops(
    output: ir.AffineMap, shape: Sequence[Size], extents: Mapping[int, Size], name: str
) -> tuple[list[Size], dict[str, Size]]:
    """The value of each loop, in terms of the output's axes, and the loops that are reduced."""
    parallel: dict[int, Size] = {}
    for result, position in zip(output.results, tensors.identity(shape), strict=True):
        if isinstance(result, ir.AffineDimExpr) and result.position not in parallel:
            parallel[result.position] = position
        elif position != 0:
            raise IndescribableError
    reduced = {f"{name}.{dim}": extents[dim] for dim in range(output.n_dims) if dim not in parallel}
    reduced = {loop: extent for loop, extent in reduced.items() if extent != 1}
    inner = {dim: symbol(f"{name}.{dim}") for dim in extents if f"{name}.{dim}" in reduced}
    return [{**inner, **parallel}.get(dim, 0) for dim in range(output.n_dims)], reduced


def _reduction(
    update: Scalar,
    before: Scalar,
    carried: Sequence[Scalar],
    conditions: Sequence[Scalar],
    loops: dict[str, Size],
    scope: BodyScope,
    origins: tuple[int, ...],
) -> Scalar:
    """What repeating `update` gives, where `before` is both its running value and the value that it starts from."""
    if not (isinstance(update, Apply) and update.op in COMBINERS and before in update.arguments):
        raise IndescribableError
    term = scope.checked(update.arguments[update.arguments[0] is before], conditions)
    if any(node in carried for node in expressions.walk(term)):
        raise IndescribableError
    if 0 in loops.values():
        return before
    assert isinstance(before, expressions.Load)
    filled = before.tensor.value if isinstance(before.tensor, Computed) else None
    start = filled if isinstance(filled, Number) and not filled.sizes else None
    neutral = Number(update.element, elements.identity(update.op, update.element))
    absorbed = start is not None and (start.value == neutral.value or COMBINERS[update.op] not in ("add", "mul"))
    if loops:
        term = Reduce(update.element, update.op, loops, start if start and absorbed else neutral, term, origins=origins)
        if absorbed:
            return term
    return Apply(update.element, update.op, (term, start or before), origins=origins)
