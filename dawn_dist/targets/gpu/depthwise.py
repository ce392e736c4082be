"""The schedule of depthwise convolutions: a thread takes a strip of vectors, each next to its neighbour's."""

from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.evaluation import Lanes
from dawn_dist.plan import shapes
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.common.depthwise_strips import DepthwiseStrips
from dawn_dist.targets.gpu import loops
from dawn_dist.targets.gpu.kernel_builder import THREADS, GpuKernelBuilder

_LONGEST_STRIP = 4
"""It halves the loads of a 3x3 window. A longer one saves little more, and takes registers from other threads."""


def emit(kernel: GpuKernelBuilder, nest: Nest, convolution: Contraction) -> None:
    lane, width = list(nest.loops)[-1], loops.width_along(nest, nest.loops)
    strips = DepthwiseStrips.of(nest, convolution, lane)
    extent, vectors = nest.loops[strips.along], shapes.product(nest.loops.values()) // width
    # Strips must leave enough threads to fill the chip.
    most = min(_LONGEST_STRIP, max(1, estimate(vectors) // (kernel.chip.multiprocessors * THREADS)))
    length = next(length for length in range(most, 0, -1) if extent % length == 0)

    number = kernel.launch_groups(vectors // length)
    with builder.when(number < kernel.size(vectors // length)):
        scope = kernel.scope(nest.extents)
        indices = scope.unravel(nest.loops | {strips.along: extent // length}, number * width)
        first = indices.pop(strips.along) * length
        strips.write(scope.bind(indices, Lanes.of(lane, width)), kernel.writes[0], first, length)
    kernel.describe(f"depthwise, with {length}x{width} outputs to a thread")
