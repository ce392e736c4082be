"""Emits a kernel's expression as scalar and vector code. Every schedule, of every target, emits its bodies here."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from dawn_dist.ir.graph import tensors
from dawn_dist.ir.graph.contractions import Factor
from dawn_dist.ir.graph.expressions import CHECK, COMBINERS, Apply, Load, Number, Reduce, Scalar
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Operand, Pointer, Value, every, select
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import Fault
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

DIVISIONS = frozenset(f"arith.{op}{sign}i" for op in ("div", "rem", "ceildiv", "floordiv") for sign in "su")

LONG_SUM = 512
"""Terms in one float32 total, beyond which its error could pass a third of what `verify` allows."""


class KernelContext(Protocol):
    """The function that is being built."""

    @property
    def reads(self) -> Sequence[Pointer]: ...

    @property
    def shuffles_pairs(self) -> bool:
        """Whether two loads and a shuffle take every other element faster than a gather does."""

    def reduction_width(self, extent: Size) -> int | None:
        """The lanes in which one thread goes along a row."""

    def check(self, holds: Value, fault: Fault) -> None:
        """Blames the op at the current location unless `holds`. The kernel goes on, and must stay in bounds."""


@dataclass(frozen=True)
class Lanes:
    """Adjacent iterations of one loop, side by side in a vector."""

    loop: str
    count: int
    mask: Value | None = None

    @staticmethod
    def of(loop: str, count: int) -> Lanes | None:
        """None for a single lane, which stays a scalar."""
        return Lanes(loop, count) if count > 1 else None


@dataclass(frozen=True)
class Scope:
    """A place in a loop nest. What does not depend on the loop of `lanes` stays a scalar."""

    kernel: KernelContext
    extents: indexing.Extents
    indices: Mapping[str, Value]
    """The dimensions, and the loops around this place. For the loop of `lanes`, the first lane's."""
    lanes: Lanes | None = None
    known: ChainMap[Scalar, Value] = field(default_factory=ChainMap)
    reducer: Callable[[Scope, Reduce], Value] | None = None
    """Does the reductions at this very place, where threads share them."""
    is_discarded: Value | None = None
    """Holds where nothing that is computed here is stored, as beyond a matrix's edge. No check fails there."""

    def bind(self, indices: Mapping[str, Value], lanes: Lanes | None = None) -> Scope:
        indices, known = {**self.indices, **indices}, self.known.new_child()
        return Scope(self.kernel, self.extents, indices, lanes or self.lanes, known, None, self.is_discarded)

    def size(self, size: Size) -> Value:
        """Its value in the first lane."""
        return builder.evaluate(size, self.indices, self.extents)

    def hoist(self, root: Scalar) -> None:
        """Evaluates all under `root` that no inner loop changes."""
        seen: set[Scalar] = set()

        def visit(node: Scalar) -> None:
            seen.add(node)
            if node.symbols <= self.indices.keys():
                self.value(node)
                return
            for operand in node.operands:
                if operand not in seen:
                    visit(operand)

        visit(root)

    def sweep(
        self,
        loop: str,
        width: int | None,
        body: Callable[[Scope, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
        span: tuple[Operand, Operand] | None = None,
    ) -> list[Value]:
        """Runs `loop`, one step at a time or in vectors of `width`, of which only the last is masked.

        A `span` of it must start at a multiple of the width, and end at one or at the loop's end.
        """
        extent = self.extents[loop]
        start, stop = map(builder.index, span or (0, self.size(extent)))

        def step(first: Value, current: list[Value], mask: Value | None = None) -> Sequence[Value]:
            return body(self.bind({loop: first}, Lanes(loop, width, mask) if width else None), current) or ()

        if width is None or extent % width == 0:
            return builder.fold(start, stop, width or 1, carried, step)
        left_over = stop % width
        whole = builder.fold(start, stop - left_over, width, carried, step)
        mask = builder.first_lanes(left_over, width)
        return builder.choose(left_over > 0, lambda: step(stop - left_over, whole, mask), whole)

    def value(self, node: Scalar) -> Value:
        if node not in self.known:
            with modules.location_of(node.origins):
                self.known[node] = self._evaluate(node)
        return self.known[node]

    def store(self, output: Pointer, address: Size, value: Value) -> None:
        if self.lanes is None:
            (output + self.size(address)).store(value)
            return
        value = value.broadcast(self.lanes.count)
        if indexing.stride(address, self.lanes.loop) == 1:
            (output + self.size(address)).store(value, self.lanes.mask)
        else:
            first, offsets = self._spread(address)
            (output + first).scatter(offsets, value, self.lanes.mask)

    def add_term(self, node: Reduce, total: Value) -> Value:
        """Combines the reduction's term at this place with what came before."""
        if node.op == "arith.addf" and isinstance(node.value, Apply) and node.value.op == "arith.mulf":
            left, right = map(self.value, node.value.arguments)
            updated = builder.multiply_add(left, right, total)
        else:
            updated = builder.apply(node.op, total, self.value(node.value))
        return select(self.lanes.mask, updated, total) if self.lanes and self.lanes.mask else updated

    def unravel(self, loops: indexing.Extents, position: Operand) -> dict[str, Value]:
        """The indices of `loops`, stepped as one."""
        extents = [self.size(extent) for extent in loops.values()]
        return dict(zip(loops, builder.unravel(builder.index(position), extents), strict=True))

    def _evaluate(self, node: Scalar) -> Value:
        if isinstance(node, Number):
            return emit_number(node, self._every_lane(node.symbols), self.extents)
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Reduce):
            return self.reducer(self, node) if self.reducer else self._reduce(node)
        assert isinstance(node, Apply)
        arguments = [self.value(argument) for argument in node.arguments]
        if node.op == CHECK:
            self._check(arguments[1], Fault.FAILED_CHECK)
            return arguments[0]
        if node.op in DIVISIONS:
            return divide(node.op, arguments[0], arguments[1], self._check)
        return emit_apply(node, arguments)

    def _check(self, holds: Value, fault: Fault) -> None:
        if holds.lanes and self.lanes and self.lanes.mask:
            holds = holds | ~self.lanes.mask
        holds = holds.reduce("and")
        self.kernel.check(holds | self.is_discarded if self.is_discarded else holds, fault)

    def _every_lane(self, symbols: frozenset[str]) -> Mapping[str, Value]:
        if self.lanes is None or self.lanes.loop not in symbols:
            return self.indices
        loop = self.lanes.loop
        return {**self.indices, loop: builder.lane_numbers(self.lanes.count) + self.indices[loop]}

    def _in_lanes(self, size: Size) -> Value:
        return builder.evaluate(size, self._every_lane(shapes.symbols(size)), self.extents)

    def _spread(self, address: Size) -> tuple[Operand, Value]:
        """An address in each lane, as a scalar and a vector to add to it."""
        assert self.lanes is not None
        stride, count = indexing.stride(address, self.lanes.loop), self.lanes.count
        if stride is None:
            return 0, self._in_lanes(address)
        offsets = builder.lane_numbers(count) * self.size(stride)
        is_narrow = isinstance(stride, int) and abs(stride) * count < 1 << 31
        return self.size(address), offsets.cast("index_cast", "i32") if is_narrow else offsets

    def inside(self, load: Load) -> list[Value]:
        """The conditions under which a load falls on its tensor and not on the padding."""
        if not isinstance(padded := load.tensor, Padded):
            return []
        places = [(load.sizes[axis] - padded.low[axis], padded.source.shape[axis]) for axis in padded.padded_axes]
        unsure = [place for place in places if not indexing.in_range(*place, self.extents)]
        return [self._in_lanes(position).within(self.size(size)) for position, size in unsure]

    def _load(self, load: Load) -> Value:
        memory, address = tensors.memory_of(load.tensor), tensors.address(load)
        conditions, moves = self.inside(load), []
        for position, size, stride in zip(load.index, memory.shape, memory.strides, strict=True):
            if isinstance(position, Scalar):
                conditions.append(self.value(position).within(self.size(size)))
                self._check(conditions[-1], Fault.INDEX_OUT_OF_RANGE)
                if isinstance(position, Number) and not isinstance(position.value, float):
                    # It follows from the loops, so adjacent lanes may still be one load.
                    address += position.value * stride
                else:
                    moves.append(self.value(position) * self.size(stride))
        pointer = self.kernel.reads[memory.buffer] + sum(move for move in moves if not move.lanes)
        scattered = [move for move in moves if move.lanes]
        uniform = every(*(condition for condition in conditions if not condition.lanes))
        by_lane = every(*(condition for condition in conditions if condition.lanes))
        varies = self.lanes and (scattered or by_lane or self.lanes.loop in shapes.symbols(address))
        lanes = self.lanes if varies else None
        fill = load.tensor.fill.value if isinstance(load.tensor, Padded) else 0
        assert not isinstance(fill, shapes.Expr)

        def read() -> list[Value]:
            if lanes is None:
                return [(pointer + self.size(address)).load()]
            mask = every(lanes.mask, by_lane)
            if scattered:
                value = pointer.gather(sum(scattered, self._in_lanes(address)), mask)
            elif indexing.stride(address, lanes.loop) == 1:
                value = (pointer + self.size(address)).load(lanes.count, mask)
            elif indexing.stride(address, lanes.loop) == 2 and self.kernel.shuffles_pairs:
                value = (pointer + self.size(address)).load_every_other(lanes.count, mask)
            else:
                first, offsets = self._spread(address)
                value = (pointer + first).gather(offsets, mask)
            return [select(by_lane, value, fill) if by_lane else value]

        if uniform is None:
            return read()[0]
        return builder.choose(uniform, read, [builder.constant(fill, load.element, lanes.count if lanes else None)])[0]

    def _reduce(self, node: Reduce) -> Value:
        """Across the lanes if they are separate rows. Otherwise along its own innermost loop."""
        start = emit_number(node.start, {}, {})
        if self.lanes and self.lanes.loop in node.symbols:
            return self._accumulate(node, list(node.loops), None, start.broadcast(self.lanes.count))
        width = self.kernel.reduction_width(list(node.loops.values())[-1])
        scope = replace(self, lanes=None)
        return scope._accumulate(node, list(node.loops), width, start.broadcast(width)).reduce(COMBINERS[node.op])

    def _accumulate(self, node: Reduce, loops: Sequence[str], width: int | None, total: Value) -> Value:
        if not loops:
            return self.add_term(node, total)
        self.hoist(node.value)
        first, *inner = loops

        extent, own_width = self.extents[first], None if inner else width
        is_inexact = node.op == "arith.addf"
        below = indexing.estimate(shapes.product(self.extents[loop] for loop in inner)) // (width or 1)

        def body(scope: Scope, current: list[Value]) -> list[Value]:
            if is_inexact and below >= LONG_SUM // 8:
                return [current[0] + scope._accumulate(node, inner, width, total.filled(0.0))]
            return [scope._accumulate(node, inner, width, current[0])]

        steps = indexing.estimate(extent) // (own_width or 1)
        if not is_inexact or (isinstance(extent, int) and steps * max(1, below) <= LONG_SUM):
            return self.sweep(first, own_width, body, [total])[0]
        # Rounding errors grow with the terms that one total takes, so long sums are sums of partial sums.
        part = max(LONG_SUM // 2 // max(1, below), math.isqrt(steps), 1) * (own_width or 1)

        def add_part(start: Value, current: list[Value]) -> list[Value]:
            span = start, builder.minimum(start + part, self.size(extent))
            return [current[0] + self.sweep(first, own_width, body, [total.filled(0.0)], span)[0]]

        return builder.fold(0, self.size(extent), part, [total], add_part)[0]


def emit_number(number: Number, values: Mapping[str, Value], extents: indexing.Extents) -> Value:
    if not isinstance(number.value, shapes.Expr):
        return builder.constant(number.value, number.element)
    value = builder.evaluate(number.value, values, extents)
    return value if number.element == "index" else value.cast("index_cast", number.element)


def emit_apply(node: Apply, arguments: Sequence[Value]) -> Value:
    """On scalars or on vectors."""
    if node.predicate is not None:
        return builder.compare(node.predicate, *arguments)
    if node.op == "arith.select":
        return builder.select(*arguments)
    return builder.apply(node.op, *arguments, element=node.element)


def decode(factor: Factor, stored: Value) -> Value:
    """A contraction's operand, from a scalar or a vector of it that a schedule has loaded."""

    def emit(node: Scalar) -> Value:
        return emit_apply(node, list(map(emit, node.arguments))) if isinstance(node, Apply) else stored

    return emit(factor.decoded)


def divide(op: str, dividend: Value, divisor: Value, check: Callable[[Value, Fault], None]) -> Value:
    """The hardware traps on a zero, and on the lowest integer over -1. Here the first is a fault; the second wraps."""
    check(~divisor.equals(0), Fault.DIVISION_BY_ZERO)
    negates = divisor.equals(-1) if op.endswith("si") else divisor.equals(0)
    result = builder.apply(op, dividend, select(divisor.equals(0) | negates, 1, divisor))
    return result if "rem" in op else select(negates, -result, result)
