"""Reads the integer tensors in which StableHLO computes sizes as shape expressions, and emits those as indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph.elements import INTEGER_PREDICATES
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Value
from dawn_dist.lowerings.linalg import generics, signs
from dawn_dist.lowerings.linalg.missing import name_of, static_only
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.runtime.tensors import Array
from dawn_dist.symbolic.ranges import Ranges

_FOLLOWED = ("index", "i64", "i32", "i1")
"""Sizes are taken not to wrap around, which only holds for wide integers."""
_MOST_ELEMENTS = 64
_UNCHANGED = ("stablehlo.reshape", "stablehlo.convert", "arith.index_cast", "tensor.cast", "shape.to_extent_tensor")
_SAME_AS = {
    "arith.addi": "add",
    "arith.subi": "subtract",
    "arith.muli": "multiply",
    "arith.divsi": "divide",
    "arith.remsi": "remainder",
    "arith.minsi": "minimum",
    "arith.maxsi": "maximum",
    "arith.select": "select",
}
"""Other producers than JAX compute sizes in the arith dialect."""
_DATA = "data"


@dataclass(frozen=True, eq=False)
class _Term:
    """One element, and the op that made it."""

    size: Size
    op: str = ""
    operands: tuple[_Term, ...] = ()


class SizeReader:
    """For one op's rule. A symbol stands for a tensor's size along an axis, or for an element that is data."""

    def __init__(self, op: ir.Operation) -> None:
        self._op = op
        self._names: dict[tuple[ir.Value, object], str] = {}
        self._emitters: dict[str, Callable[[], Value]] = {}
        self._terms: dict[ir.Value, Array] = {}

    def shape(self, tensor: ir.Value) -> list[Size]:
        return [
            self._symbol("size", tensor, axis, partial(_size, tensor, axis)) if tensor.type.is_dynamic_dim(axis) else n
            for axis, n in enumerate(tensor.type.shape)
        ]

    def numbers(self, tensor: ir.Value) -> list[Size]:
        """The elements, in row-major order. They may depend on data."""
        return [shapes.upright(term.size) for term in self._read(tensor).flat]

    def listed(self, tensor: ir.Value) -> list[Size]:
        """The elements, in row-major order, which must not depend on data."""
        return self.known(self.numbers(tensor))

    def known(self, sizes: Sequence[Size]) -> list[Size]:
        if any(map(_is_data, sizes)):
            what = f"the size of the result of {name_of(self._op)}"
            message = f"{what} depends on data, and sizes must follow from input shapes"
            raise StageError(message, op=modules.line(self._op.location))
        return list(sizes)

    def result(self, derived: Sequence[Size]) -> list[Size]:
        """The op's shape. A size that its type states is taken in place of the derived one."""
        kind = self._op.results[0].type
        return self.known([size if kind.is_dynamic_dim(a) else kind.shape[a] for a, size in enumerate(derived)])

    def static(self, size: Size) -> int:
        if not isinstance(size, int):
            raise static_only(self._op)
        return size

    def emit(self, sizes: Iterable[Size]) -> list[Operand]:
        """Builds each size as an index, at the insertion point."""
        return [
            size
            if isinstance(size, int)
            else builder.evaluate(shapes.upright(size), {name: self._emitters[name]() for name in sorted(size.symbols)})
            for size in sizes
        ]

    def condition(self, tensor: ir.Value) -> Value:
        """A bool of rank 0. A comparison stays one, from which `import` learns which dimensions are equal."""
        term = self._read(tensor).item()
        if term.op in _RELATIONS:
            left, right = self.emit(operand.size for operand in term.operands)
            return builder.compare(term.op if term.op in ("eq", "ne") else f"s{term.op}", left, right)
        return builder.compare("ne", self.emit([term.size])[0], 0)

    def _symbol(self, kind: str, tensor: ir.Value, place: object, emit: Callable[[], Value]) -> Size:
        name = self._names.setdefault((tensor, place), f"{kind}{len(self._names)}")
        self._emitters[name] = emit
        return symbol(name)

    def _read(self, value: ir.Value) -> Array:
        if value not in self._terms:
            shape = getattr(value.type, "shape", ())
            is_followed = str(getattr(value.type, "element_type", value.type)) in _FOLLOWED
            made = None if isinstance(value.owner, ir.Block) or not is_followed else self._made(value.owner.operation)
            terms = np.empty(shape, object) if made is None else np.array(made, object).reshape(shape)
            for index in np.ndindex(terms.shape):
                emit = partial(position, value, index)
                terms[index] = terms[index] or _Term(self._symbol(_DATA, value, index, emit))
            self._terms[value] = terms
        return self._terms[value]

    def _made(self, op: ir.Operation) -> object:
        """The terms of the op's result, in any shape. None stands for data."""
        if op.name in ("stablehlo.constant", "arith.constant", "shape.const_shape"):
            value = op.attributes["shape" if op.name.startswith("shape.") else "value"]
            return [_Term(int(n)) for n in (value if isinstance(value, ir.DenseElementsAttr) else [value.value])]
        if op.name == "stablehlo.get_dimension_size":
            return _Term(self.shape(op.operands[0])[op.attributes["dimension"].value])
        if op.name == "shape.shape_of":
            return list(map(_Term, self.shape(op.operands[0])))
        if op.name == "tensor.dim" and isinstance(axis := self._read(op.operands[1]).item().size, int):
            return _Term(self.shape(op.operands[0])[axis])
        if not all(map(_is_small, (*op.operands, *op.results))):
            return None
        given, shape = [self._read(operand) for operand in op.operands], getattr(op.results[0].type, "shape", ())
        match _SAME_AS.get(op.name, op.name.removeprefix("stablehlo.")):
            case _ if op.name in _UNCHANGED:
                return None if str(op.result.type).endswith("i1>") else given[0]
            case "tensor.from_elements":
                return [each.item() for each in given]
            case "tensor.extract" if all(isinstance(each.item().size, int) for each in given[1:]):
                return given[0][tuple(each.item().size for each in given[1:])]
            case "shape.num_elements":
                return _Term(shapes.product(term.size for term in given[0]))
            case "concatenate":
                return np.concatenate(given, op.attributes["dimension"].value)
            case "slice":
                ends = (op.attributes[name] for name in ("start_indices", "limit_indices", "strides"))
                return given[0][tuple(map(slice, *ends))]
            case "broadcast_in_dim" if (axes := list(op.attributes["broadcast_dimensions"])) == sorted(axes):
                added = [axis for axis in range(len(shape)) if axis not in axes]
                return np.broadcast_to(np.expand_dims(given[0], added), shape)
            case "shape.broadcast":
                columns = ([each[axis] for each in given if -axis <= len(each)] for axis in range(-math.prod(shape), 0))
                return [_Term(_broadcast([term.size for term in column])) for column in columns]
            case "compare":
                name = str(op.attributes["comparison_direction"]).rstrip(">")[-2:].lower()
            case "arith.cmpi" if not (name := INTEGER_PREDICATES[op.attributes["predicate"].value]).startswith("u"):
                name = name[-2:]
            case name if name in _ARITHMETIC or (name in _LOGIC and str(op.result.type).endswith("i1>")):
                pass
            case _:
                return None
        return [_applied(name, operands) for operands in np.broadcast(*given)]


def position(indices: ir.Value, index: Sequence[Operand] = ()) -> Value:
    """An element of a tensor of integers, as an index."""
    is_tensor = isinstance(indices.type, ir.ShapedType)
    number = generics.element(signs.without_sign(indices), index) if is_tensor else Value.of(indices)
    if number.element == "index":
        return number
    if not (is_tensor and signs.is_unsigned(indices)):
        return number.cast("index_cast", "index")
    return builder.apply("arith.minui", number.cast("index_castui", "index"), (1 << 63) - 1)


def is_dynamic(op: ir.Operation) -> bool:
    return any(generics.is_dynamic(value.type) for value in (*op.operands, *op.results))


def _size(tensor: ir.Value, axis: int) -> Value:
    return builder.index(generics.sizes_of(signs.without_sign(tensor))[axis])


def _is_small(value: ir.Value) -> bool:
    kind = value.type
    if not isinstance(kind, ir.RankedTensorType):
        return str(kind) in _FOLLOWED
    return kind.has_static_shape and math.prod(kind.shape) <= _MOST_ELEMENTS and str(kind.element_type) in _FOLLOWED


def _is_data(size: Size) -> bool:
    return any(name.startswith(_DATA) for name in shapes.symbols(size))


def _broadcast(sizes: Sequence[Size]) -> Size:
    return reduce(shapes.maximum, [size for size in sizes if size != 1] or [1])


def _applied(name: str, operands: Sequence[_Term]) -> _Term | None:
    """Data is followed through sums alone, since a slice's length is its end less its start."""
    sizes = [operand.size for operand in operands]
    if any(map(_is_data, sizes)) and name not in ("add", "subtract"):
        return None
    if name in ("divide", "remainder") and sizes[1] == 0:
        return None
    if name == "select" and (rounded := _rounded_down(*operands)) is not None:
        return _Term(rounded)
    function = partial(shapes.truth, name) if name in _RELATIONS else (_ARITHMETIC | _LOGIC)[name]
    return _Term(function(*sizes), name, tuple(operands))


def _rounded_down(condition: _Term, then: _Term, otherwise: _Term) -> Size | None:
    """StableHLO divides towards zero, and JAX corrects `//` and `%` where the signs differ and something remains."""
    if condition.op != "and" or otherwise.op not in ("divide", "remainder"):
        return None
    dividend, divisor = (operand.size for operand in otherwise.operands)
    rest = _remainder(dividend, divisor)
    opposed, remains = (operand.size for operand in condition.operands)
    if remains != shapes.truth("ne", rest, 0):
        return None
    if otherwise.op == "divide":
        differ = shapes.truth("ne", _sign(dividend), _sign(divisor))
        return dividend // divisor if (opposed, then.size) == (differ, otherwise.size - 1) else None
    differ = shapes.truth("ne", shapes.truth("lt", rest, 0), shapes.truth("lt", divisor, 0))
    return dividend % divisor if (opposed, then.size) == (differ, rest + divisor) else None


def _sign(size: Size) -> Size:
    return shapes.minimum(shapes.maximum(size, -1), 1)


def _magnitude(size: Size) -> Size:
    return size if _is_natural(size) else shapes.maximum(size, -size)


def _is_natural(size: Size) -> bool:
    """A tensor may be empty, so a symbol here is at least 0, and not 1 as a dimension is."""
    return Ranges(least_unlisted=0).at_most(0, size, {})


def _quotient(dividend: Size, divisor: Size) -> Size:
    signs = (1 if _is_natural(size) else _sign(size) for size in (dividend, divisor))
    return shapes.product(signs) * (_magnitude(dividend) // _magnitude(divisor))


def _remainder(dividend: Size, divisor: Size) -> Size:
    return dividend - divisor * _quotient(dividend, divisor)


_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "abs": _magnitude,
    "add": operator.add,
    "clamp": lambda low, size, high: shapes.minimum(shapes.maximum(size, low), high),
    "divide": _quotient,
    "maximum": shapes.maximum,
    "minimum": shapes.minimum,
    "multiply": operator.mul,
    "negate": operator.neg,
    "remainder": _remainder,
    "select": lambda condition, then, otherwise: otherwise + condition * (then - otherwise),
    "sign": _sign,
    "subtract": operator.sub,
}
_LOGIC: dict[str, Callable[..., Size]] = {"and": shapes.minimum, "or": shapes.maximum, "not": lambda holds: 1 - holds}
