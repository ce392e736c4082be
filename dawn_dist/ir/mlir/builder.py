"""Builds arithmetic, control flow and memory accesses at the current insertion point and location.

A `Value` has Python's operators. Numbers become constants, and a scalar is broadcast to meet a vector.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import TypeAlias

from torch_mlir import ir

from dawn_dist.ir.graph.elements import FLOAT_PREDICATES, INTEGER_PREDICATES, bits, is_float
from dawn_dist.ir.mlir import modules
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Call, Size
from dawn_dist.symbolic import indexing


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    regions: int = 0,
    **attributes: ir.Attribute,
) -> ir.Operation:
    return ir.Operation.create(name, list(results), list(operands), attributes, regions=regions).operation


def function(name: str, inputs: Sequence[ir.Type], results: Sequence[ir.Type], **more: ir.Attribute) -> ir.Operation:
    """A `func.func` with no body yet."""
    kind = ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(results)))
    return create("func.func", (), (), 1, sym_name=ir.StringAttr.get(name), function_type=kind, **more)


def segments(*counts: int) -> ir.Attribute:
    """The `operandSegmentSizes` of an op with several lists of operands."""
    return ir.DenseI32ArrayAttr.get(list(counts))


def generic(operands: Sequence[ir.Value], maps: Sequence[ir.AffineMap], parallel: Collection[int]) -> ir.Operation:
    """A `linalg.generic` with no body yet. Its last operand is the output, and its other loops are reductions."""
    kinds = ("parallel" if loop in parallel else "reduction" for loop in range(maps[-1].n_dims))
    return create(
        "linalg.generic",
        operands,
        [operands[-1].type],
        regions=1,
        indexing_maps=ir.ArrayAttr.get([ir.AffineMapAttr.get(mapping) for mapping in maps]),
        iterator_types=ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
        operandSegmentSizes=segments(len(operands) - 1, 1),
    )


def indexing_map(index: Sequence[Size], loops: Sequence[str]) -> ir.AffineMap:
    """Each position is affine in the loops, and divides only by numbers."""

    def affine(size: Size) -> ir.AffineExpr:
        result = ir.AffineConstantExpr.get(0)
        for monomial, factor in sorted(shapes.terms(size).items(), reverse=True):
            term = ir.AffineConstantExpr.get(1)
            for atom in monomial:
                if isinstance(atom, Call):
                    term = ir.AffineExpr.get_floor_div(affine(atom.left), atom.right)
                else:
                    term = ir.AffineDimExpr.get(loops.index(atom))
            result = result + term * factor
        return result

    return ir.AffineMap.get(len(loops), 0, list(map(affine, index)))


def integer_attribute(value: int, element: str = "i64") -> ir.Attribute:
    return ir.IntegerAttr.get(type_of(element), value)


def type_of(element: str, lanes: int | None = None) -> ir.Type:
    scalar = ir.Type.parse(element)
    return scalar if lanes is None else ir.VectorType.get([lanes], scalar)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of `lanes` elements. Integers are signed, unless a method says otherwise."""

    raw: ir.Value
    element: str
    lanes: int | None = None

    @staticmethod
    def of(raw: ir.Value) -> Value:
        if isinstance(kind := raw.type, ir.VectorType):
            return Value(raw, str(kind.element_type), kind.shape[0])
        return Value(raw, str(kind))

    def broadcast(self, lanes: int | None) -> Value:
        return self if lanes == self.lanes else _result("vector.broadcast", [self], self.element, lanes)

    def cast(self, op: str, element: str) -> Value:
        return _result(f"arith.{op}", [self], element, self.lanes)

    def to_float(self, element: str) -> Value:
        """From one float type to another, by way of float32."""
        if element == self.element:
            return self
        if "f32" not in (element, self.element):
            return self.to_float("f32").to_float(element)
        return self.cast("extf" if bits(element) > bits(self.element) else "truncf", element)

    def filled(self, number: int | float) -> Value:
        """A constant of the same type."""
        return constant(number, self.element, self.lanes)

    def _arithmetic(self, on_floats: str, on_integers: str, *operands: Operand) -> Value:
        return apply(f"arith.{on_floats if is_float(self.element) else on_integers}", *operands)

    def __add__(self, other: Operand) -> Value:
        return self if _is_integer(other, 0) else self._arithmetic("addf", "addi", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("subf", "subi", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._arithmetic("subf", "subi", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if _is_integer(other, 1) else self._arithmetic("mulf", "muli", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return apply("arith.negf", self) if is_float(self.element) else 0 - self

    def __truediv__(self, other: Operand) -> Value:
        return apply("arith.divf", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("arith.divf", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Unsigned, for indices and counts."""
        return self if _is_integer(other, 1) else apply("arith.divui", self, other)

    def __mod__(self, other: Operand) -> Value:
        """Unsigned, for indices and counts."""
        return apply("arith.remui", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("arith.andi", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("arith.ori", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("arith.xori", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return apply("arith.shli", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("arith.shrsi", self, other)

    def __lt__(self, other: Operand) -> Value:
        return compare("olt" if is_float(self.element) else "slt", self, other)

    def __le__(self, other: Operand) -> Value:
        return compare("ole" if is_float(self.element) else "sle", self, other)

    def __gt__(self, other: Operand) -> Value:
        return compare("ogt" if is_float(self.element) else "sgt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return compare("oge" if is_float(self.element) else "sge", self, other)

    def equals(self, other: Operand) -> Value:
        return compare("oeq" if is_float(self.element) else "eq", self, other)

    def within(self, size: Operand) -> Value:
        """`0 <= self < size`."""
        return compare("ult", self, size)

    def reduce(self, kind: str) -> Value:
        """Combines a vector's lanes. `kind` is one of `vector.reduction`'s. Floats may be added in any order."""
        if self.lanes is None:
            return self
        attributes = {"kind": ir.Attribute.parse(f"#vector.kind<{kind}>")}
        if is_float(self.element) and kind in ("add", "mul"):
            attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<reassoc>")
        return _result("vector.reduction", [self], self.element, None, **attributes)


Operand: TypeAlias = Value | int | float


def _is_integer(operand: Operand, number: int) -> bool:
    return isinstance(operand, int) and operand == number


def _result(op: str, operands: Sequence[Value], element: str, lanes: int | None, **attributes: ir.Attribute) -> Value:
    created = ir.Operation.create(op, [type_of(element, lanes)], [value.raw for value in operands], attributes)
    return Value(created.result, element, lanes)


def constant(number: int | float, element: str = "index", lanes: int | None = None) -> Value:
    scalar = type_of(element)
    value = ir.FloatAttr.get(scalar, float(number)) if is_float(element) else ir.IntegerAttr.get(scalar, int(number))
    if lanes is not None:
        value = ir.DenseElementsAttr.get_splat(type_of(element, lanes), value)
    return _result("arith.constant", [], element, lanes, value=value)


def index(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand)


def _aligned(operands: Sequence[Operand]) -> list[Value]:
    """Values of one width. A number takes the element type of the last value."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = next((value.lanes for value in values if value.lanes), None)
    element = values[-1].element if values else "index"
    return [o.broadcast(lanes) if isinstance(o, Value) else constant(o, element, lanes) for o in operands]


def apply(op: str, *operands: Operand, element: str | None = None, **attributes: ir.Attribute) -> Value:
    """An elementwise op, whose result has the type of its first operand unless `element` is given."""
    values = _aligned(operands)
    return _result(op, values, element or values[0].element, values[0].lanes, **attributes)


def compare(predicate: str, left: Operand, right: Operand) -> Value:
    left, right = _aligned((left, right))
    op, names = ("arith.cmpf", FLOAT_PREDICATES) if is_float(left.element) else ("arith.cmpi", INTEGER_PREDICATES)
    return apply(op, left, right, element="i1", predicate=integer_attribute(names.index(predicate)))


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    values = _aligned((then, otherwise))
    lanes = condition.lanes or values[0].lanes
    return _result("arith.select", [condition, *(v.broadcast(lanes) for v in values)], values[0].element, lanes)


def minimum(left: Operand, right: Operand) -> Value:
    return apply("arith.minsi", left, right)


def every(*conditions: Value | None) -> Value | None:
    """Their conjunction. None stands for a condition that always holds."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(operator.and_, given) if given else None


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Value:
    """Rounded once where the hardware can, and never a library call where it cannot."""
    values = _aligned((left, right, addend))
    if values[0].lanes:
        return apply("vector.fma", *values)
    contract = ir.Attribute.parse("#arith.fastmath<contract>")
    return apply("arith.addf", apply("arith.mulf", *values[:2], fastmath=contract), values[2], fastmath=contract)


def lane_numbers(lanes: int) -> Value:
    return _result("vector.step", [], "index", lanes)


def first_lanes(count: Operand, lanes: int) -> Value:
    return lane_numbers(lanes) < count


def shuffle(left: Value, right: Value, picks: Sequence[int]) -> Value:
    return _result("vector.shuffle", [left, right], left.element, len(picks), mask=ir.DenseI64ArrayAttr.get(picks))


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of a square of vectors. Each round swaps the off-diagonal blocks of one size."""
    rows, count = list(rows), len(rows)
    for size in (1 << bit for bit in range(count.bit_length() - 1)):
        upper = [lane - size + count if lane & size else lane for lane in range(count)]
        lower = [lane + count if lane & size else lane + size for lane in range(count)]
        rows = [shuffle(rows[r & ~size], rows[r | size], lower if r & size else upper) for r in range(count)]
    return rows


def map_lanes(compute: Callable[..., Value], *operands: Value) -> Value:
    """Applies a function of scalars to each lane in turn."""
    results = [compute(*arguments) for arguments in zip(*map(scalars_of, operands), strict=True)]
    return vector_of(results) if operands[0].lanes else results[0]


def scalars_of(value: Value) -> list[Value]:
    if value.lanes is None:
        return [value]
    results = create("vector.to_elements", [value.raw], [type_of(value.element)] * value.lanes).results
    return [Value(result, value.element) for result in results]


def vector_of(scalars: Sequence[Value]) -> Value:
    return _result("vector.from_elements", scalars, scalars[0].element, len(scalars))


def regrouped(scalars: Iterator[Value], like: Sequence[Value]) -> list[Value]:
    """Into values with the lanes of those in `like`."""
    return [vector_of(list(islice(scalars, value.lanes))) if value.lanes else next(scalars) for value in like]


def evaluate(size: Size, values: Mapping[str, Value], extents: indexing.Extents | None = None) -> Value:
    """A shape expression as an index. `extents` are those of the loops that it mentions."""

    def of_atom(atom: str) -> Value:
        if not isinstance(atom, Call):
            return values[atom]
        left, right = (evaluate(side, values, extents) for side in (atom.left, atom.right))
        if atom.function != "//":
            return apply(f"arith.{atom.function}si", left, right)
        unsigned = indexing.at_most(0, atom.left, extents or {})
        return left // right if unsigned else apply("arith.floordivsi", left, right)

    summands: list[Operand] = [
        reduce(operator.mul, map(of_atom, monomial)) * factor if monomial else factor
        for monomial, factor in sorted(shapes.terms(size).items(), key=lambda term: (not term[0], term[0]))
    ]
    return index(reduce(operator.add, summands, 0))


def static_sizes(sizes: Sequence[Size]) -> list[int]:
    """For a type or an attribute, with MLIR's mark in place of each size that is an operand."""
    return [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]


def dynamic_sizes(sizes: Sequence[Size], values: Mapping[str, Value]) -> list[ir.Value]:
    """The operands that go with `static_sizes`."""
    return [evaluate(size, values).raw for size in sizes if not isinstance(size, int)]


def extent(shaped: ir.Value, axis: int) -> Value:
    """The size of a tensor or a memref along an axis."""
    op = "memref.dim" if isinstance(shaped.type, ir.MemRefType) else "tensor.dim"
    return Value.of(create(op, [shaped, constant(axis).raw], [ir.IndexType.get()]).result)


def tensor_cast(tensor: ir.Value, kind: ir.Type) -> ir.Value:
    return tensor if tensor.type == kind else create("tensor.cast", [tensor], [kind]).result


def fold(
    start: Operand,
    stop: Operand,
    step: Operand,
    carried: Sequence[Value],
    body: Callable[[Value, list[Value]], Sequence[Value]],
) -> list[Value]:
    """A loop that carries values from each iteration to the next."""
    bounds = [index(bound) for bound in (start, stop, step)]
    types = [value.raw.type for value in carried]
    loop = create("scf.for", [value.raw for value in (*bounds, *carried)], types, regions=1)
    block = loop.regions[0].blocks.append(type_of("index"), *types)
    with ir.InsertionPoint(block):
        position, *current = map(Value.of, block.arguments)
        create("scf.yield", [value.raw for value in body(position, current)])
    return [Value.of(result) for result in loop.results]


@contextmanager
def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    created = create("scf.for", [index(bound).raw for bound in (start, stop, step)], regions=1)
    block = created.regions[0].blocks.append(type_of("index"))
    with ir.InsertionPoint(block):
        yield Value.of(block.arguments[0])
        create("scf.yield")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(create("scf.if", [condition.raw], regions=2).regions[0].blocks.append()):
        yield
        create("scf.yield")


def choose(condition: Value, then: Callable[[], Sequence[Value]], otherwise: Sequence[Value]) -> list[Value]:
    """Like `select`, but `then` runs only if the condition holds."""
    branch = create("scf.if", [condition.raw], [value.raw.type for value in otherwise], regions=2)
    producers: list[Callable[[], Sequence[Value]]] = [then, lambda: otherwise]
    for region, produce in zip(branch.regions, producers, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            create("scf.yield", [value.raw for value in produce()])
    return [Value.of(result) for result in branch.results]


def respell(module: ir.Module, names: Container[str], spell: Callable[..., Value | Sequence[Value] | None]) -> None:
    """Replaces these ops by `spell(name, result's element, *operands)`, except where that is None."""
    for op in modules.find(module, names.__contains__):
        with ir.InsertionPoint(op), op.location:
            if spelt := spell(op.name, Value.of(op.results[0]).element, *map(Value.of, op.operands)):
                modules.replace(op, *(value.raw for value in ([spelt] if isinstance(spelt, Value) else spelt)))


def unravel(position: Value, extents: Sequence[Operand]) -> list[Value]:
    """The row-major index of `position`."""
    digits = []
    for size in reversed(extents[1:]):
        digits.append(position % size)
        position = position // size
    return [position, *reversed(digits)][: len(extents)]


@dataclass(frozen=True)
class Pointer:
    """A flat memref, and a position in it. Bools are bytes in memory and `i1` in registers."""

    raw: ir.Value
    element: str
    offset: Operand = 0

    @staticmethod
    def type_for(element: str, space: int | None = None) -> ir.Type:
        stored = type_of("i8" if element == "i1" else element)
        memory_space = None if space is None else integer_attribute(space)
        return ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], stored, memory_space=memory_space)

    @property
    def _stored(self) -> str:
        return "i8" if self.element == "i1" else self.element

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self.raw, self.element, self.offset + offset)

    def _place(self) -> list[ir.Value]:
        return [self.raw, index(self.offset).raw]

    def _read(self, op: str, operands: Sequence[Value], lanes: int | None) -> Value:
        created = create(op, [*self._place(), *(value.raw for value in operands)], [type_of(self._stored, lanes)])
        value = Value(created.result, self._stored, lanes)
        return compare("ne", value, 0) if self.element == "i1" else value

    def _widened(self, value: Value) -> Value:
        return value.cast("extui", "i8") if self.element == "i1" else value

    def load(self, lanes: int | None = None, mask: Value | None = None) -> Value:
        """Lanes that are masked off are not read, and hold zero."""
        if mask is not None:
            return self._read("vector.maskedload", [mask, constant(0, self._stored, lanes)], lanes)
        return self._read("vector.load" if lanes else "memref.load", [], lanes)

    def load_every_other(self, lanes: int, mask: Value | None = None) -> Value:
        """From two vectors that overlap by one element, so that neither reaches past the last that is wanted."""
        halves = []
        for start in (0, lanes - 1):
            picks = [lanes if place % 2 else place // 2 for place in range(start, start + lanes)]
            halves.append((self + start).load(lanes, mask and shuffle(mask, mask.filled(0), picks)))
        return shuffle(halves[0], halves[1], [place + (place >= lanes) for place in range(0, 2 * lanes, 2)])

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        mask = mask or constant(-1, "i1", offsets.lanes)
        return self._read("vector.gather", [offsets, mask, constant(0, self._stored, offsets.lanes)], offsets.lanes)

    def store(self, value: Value, mask: Value | None = None) -> None:
        stored = self._widened(value).raw
        if mask is not None:
            create("vector.maskedstore", [*self._place(), mask.raw, stored])
        else:
            create("vector.store" if value.lanes else "memref.store", [stored, *self._place()])

    def scatter(self, offsets: Value, value: Value, mask: Value | None = None) -> None:
        mask = mask or constant(-1, "i1", offsets.lanes)
        create("vector.scatter", [*self._place(), offsets.raw, mask.raw, self._widened(value).raw])

    def prefetch(self) -> None:
        """Into the second-level cache. Any address is safe."""
        yes, no = ir.BoolAttr.get(True), ir.BoolAttr.get(False)
        create("memref.prefetch", self._place(), isWrite=no, isDataCache=yes, localityHint=integer_attribute(2, "i32"))

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """`other` where the condition holds."""
        chosen = create("arith.select", [condition.raw, other.raw, self.raw], [self.raw.type]).result
        return Pointer(chosen, self.element, select(condition, other.offset, self.offset))
