"""The schedule of depthwise convolutions: vectors along memory, and strips of them accumulated in registers."""

from collections.abc import Sequence

from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.common.depthwise_strips import DepthwiseStrips
from dawn_dist.targets.cpu import loops, microkernel
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder

_TILE_TERMS = 1 << 16
"""A few microseconds of multiply-adds."""
_SPARE_REGISTERS = 2
"""For an element of the image, and its mask. A multiply-add that is not fused needs another."""


def emit(kernel: CpuKernelBuilder, nest: Nest, convolution: Contraction) -> None:
    lane = min(reversed(nest.loops), key=lambda loop: loops.cost(nest, loop, kernel.lanes))
    width = min(kernel.vector_width(nest.loops[lane]), kernel.chip.lanes(convolution.sum.element))
    strips = DepthwiseStrips.of(nest, convolution, lane)
    room = kernel.chip.registers - _SPARE_REGISTERS - (not kernel.chip.fused_multiply_add) - sum(strips.taps.values())
    length = _length(nest.loops[strips.along], min(room, microkernel.IN_FLIGHT))

    # The outer loops number the tiles, and so do blocks of the first loop that takes several steps at once.
    steps, order = {lane: width, strips.along: length}, list(nest.loops)
    first = min(map(order.index, steps))
    outer, blocked = order[:first], order[first]
    terms = shapes.product([*(nest.loops[loop] for loop in order[first + 1 :]), convolution.depth])
    count = ceildiv(estimate(nest.loops[blocked]), steps[blocked])
    blocks = max(1, count * steps[blocked] * estimate(terms) // _TILE_TERMS)
    block = ceildiv(count, blocks) * steps[blocked]
    indices, own = kernel.split_in_blocks({loop: nest.loops[loop] for loop in outer}, nest.loops[blocked], block)

    def descend(scope: Scope, inner: Sequence[str], strip: tuple[Value, int] | None) -> None:
        if not inner:
            assert strip is not None
            return strips.write(scope, kernel.writes[0], *strip)
        loop, *rest = inner
        start, stop = own if loop == blocked else (builder.constant(0), kernel.size(nest.loops[loop]))
        if loop != strips.along:
            scope.sweep(loop, steps.get(loop), lambda inside, _: descend(inside, rest, strip), span=(start, stop))
            return None
        whole = stop - stop % length
        with builder.loop(start, whole, length) as place:
            descend(scope.bind({}), rest, (place, length))
        if nest.loops[loop] % length != 0:
            with builder.loop(whole, stop) as place:
                descend(scope.bind({}), rest, (place, 1))
        return None

    descend(kernel.scope(nest.extents).bind(indices), order[first:], None)
    kernel.describe(f"depthwise, in {length}x{width} register tiles")


def _length(extent: Size, most: int) -> int:
    """Of a strip. What whole strips leave over goes one output at a time, and takes about twice as long for each."""
    if not isinstance(extent, int):
        return most
    return min(range(most, 0, -1), key=lambda length: extent // length + extent % length)
