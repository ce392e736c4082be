"""The schedule of elementwise kernels, gathers and reductions.

Adjacent threads take adjacent vectors, so a warp's accesses coalesce. A row that is reduced along its memory is shared
by a group of threads, which combine their parts by shuffles, and by shared memory if they are several warps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from dawn_dist.ir.graph import elements, expressions, tensors
from dawn_dist.ir.graph.expressions import COMBINERS, Reduce
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.ir.mlir.evaluation import LONG_SUM, Lanes, Scope, emit_number
from dawn_dist.plan import shapes
from dawn_dist.symbolic import indexing
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.gpu.kernel_builder import THREADS, GpuKernelBuilder, vector_width

_SHORTEST_SHARED_ROW = 16
_FEW_ROWS = 4
"""Rows count as few up to about this many for each multiprocessor."""
_STEPS_OF_A_WARP = 16
"""A row that would take one warp more steps than this gets a whole block."""


def emit(kernel: GpuKernelBuilder, nest: Nest) -> None:
    rows = {loop: extent for loop, extent in nest.loops.items() if loop in nest.rows}
    rest = {loop: extent for loop, extent in nest.loops.items() if loop not in rows}
    size = _group_size(kernel, nest, rows)
    # Vectors of rows would leave a reduction with still fewer threads.
    is_starved = nest.value.reduces and estimate(shapes.product(rows.values())) < kernel.chip.multiprocessors * THREADS
    width = 1 if size > 1 or is_starved else width_along(nest, rows)
    count = shapes.product(rows.values()) // width
    number = kernel.launch_groups(count, size)
    exists = number < kernel.size(count)
    group = _Group(kernel, nest, size)

    def write(scope: Scope, _: object) -> Sequence[Value]:
        scope.store(kernel.writes[0], nest.address, scope.value(nest.value))
        return ()

    # A group beyond the last row repeats it, since every thread must take part in shuffles and barriers.
    scope = _bind(kernel.scope(nest.extents), rows, builder.minimum(number, kernel.size(count - 1)), width)
    if size > 1:
        scope = replace(scope, reducer=group.reduce)
        scope.hoist(nest.value)
    with builder.when(exists):
        scope.hoist(nest.value)
        group.spread(scope, rest, write)
    if size > 1:
        kernel.describe(f"{size} threads to a row")
    else:
        kernel.describe(
            f"{width} {'rows' if nest.value.reduces else 'elements'} to a thread" if width > 1 else "a thread each"
        )


def _group_size(kernel: GpuKernelBuilder, nest: Nest, rows: indexing.Extents) -> int:
    """1, unless the rows lie along memory, or are too few to fill the chip."""
    if not (reductions := expressions.reductions(nest.value)):
        return 1
    longest = max(reductions, key=lambda node: estimate(shapes.product(node.loops.values())))
    length, count = (estimate(shapes.product(loops.values())) for loops in (longest.loops, rows))
    inner = list(longest.loops)[-1]
    strides = {indexing.stride(tensors.address(load), inner) for load in expressions.loads(longest.value)}
    is_along = strides <= {0, 1} and estimate(longest.loops[inner]) >= _SHORTEST_SHARED_ROW
    if length < _SHORTEST_SHARED_ROW or not (is_along or count <= min(length, kernel.chip.multiprocessors * THREADS)):
        return 1
    vectors = length // width_along(nest, longest.loops)
    if vectors > kernel.chip.warp * _STEPS_OF_A_WARP:
        return THREADS
    # Few rows wait on the latency of each step, and on nothing else.
    are_few = count <= kernel.chip.multiprocessors * _FEW_ROWS
    return min(THREADS if are_few else kernel.chip.warp, 1 << (vectors - 1).bit_length())


def width_along(nest: Nest, loops: indexing.Extents) -> int:
    """Of a vector along the innermost of `loops`."""
    if not loops:
        return 1
    loop, extent = list(loops.items())[-1]
    moved = [load.element for load in expressions.loads(nest.value) if loop in load.symbols]
    moved += [nest.value.element] * (loop in nest.loops)
    return vector_width(extent, max(moved, key=elements.itemsize, default="f32"))


def _bind(scope: Scope, loops: indexing.Extents, vector: Value, width: int) -> Scope:
    return scope.bind(scope.unravel(loops, vector * width), Lanes(list(loops)[-1], width) if width > 1 else None)


class _Group:
    """The threads that share a row."""

    def __init__(self, kernel: GpuKernelBuilder, nest: Nest, size: int) -> None:
        self.kernel, self.nest, self.size = kernel, nest, size

    def spread(
        self,
        scope: Scope,
        loops: indexing.Extents,
        body: Callable[[Scope, list[Value]], Sequence[Value]],
        carried: Sequence[Value] = (),
        *,
        is_sum: bool = False,
    ) -> list[Value]:
        """The members take the vectors of `loops` in turn. A long sum is made of partial sums, as in a `Scope`."""
        width = 1 if scope.lanes else width_along(self.nest, loops)
        vectors = shapes.product(loops.values()) // width
        count, first = self.kernel.size(vectors), self.kernel.thread % self.size
        carried = [value.broadcast(width if width > 1 else None) for value in carried]

        def step(vector: Value, current: list[Value]) -> Sequence[Value]:
            return body(_bind(scope, loops, vector, width), current)

        part = max(LONG_SUM, math.isqrt(estimate(vectors) // self.size)) * self.size
        if not is_sum or indexing.at_most(vectors, part, {}):
            return builder.fold(first, count, self.size, carried, step)

        def add_part(start: Value, current: list[Value]) -> list[Value]:
            stop = builder.minimum(start + part, count)
            return [current[0] + builder.fold(start, stop, self.size, [current[0].filled(0.0)], step)[0]]

        return builder.fold(first, count, part, carried, add_part)

    def reduce(self, scope: Scope, node: Reduce) -> Value:
        kernel, warp = self.kernel, self.kernel.chip.warp
        scope.hoist(node.value)
        start = emit_number(node.start, {}, {})

        def add(inside: Scope, so_far: list[Value]) -> list[Value]:
            return [inside.add_term(node, so_far[0])]

        (part,) = self.spread(scope, node.loops, add, [start], is_sum=node.op == "arith.addf")
        total = kernel.combine(node.op, part.reduce(COMBINERS[node.op]), min(self.size, warp))
        if self.size <= warp:
            return total
        warps = self.size // warp
        slots = kernel.share(warps * elements.itemsize(node.element)).view(node.element)
        with builder.when(kernel.lane.equals(0)):
            (slots + kernel.thread // warp).store(total)
        kernel.vendor.barrier()
        return reduce(partial(builder.apply, node.op), [(slots + number).load() for number in range(warps)])
