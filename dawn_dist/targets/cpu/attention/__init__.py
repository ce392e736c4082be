"""The schedule of attention, which never stores more of the scores than one block.

A tile is a block of one head's queries. It takes the keys in blocks, skips those that are hidden, and keeps for each
query the highest score so far, the sum of the weights relative to that, and the weighted sum of values: an online
softmax. Queries go side by side in `strips`. When only a few are left for one, they go one by one, as `rows`.
"""

from dawn_dist.ir.graph import tensors
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.calls import BLOCK, Block
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.cpu.attention.head import CpuHead, Keys
from dawn_dist.targets.cpu.attention.rows import Rows
from dawn_dist.targets.cpu.attention.strips import Strips, strip_width
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder

_ROWS_IN_A_STRIP = 4
"""A query by itself takes up to this many times its share of a full strip, since it reads each key for itself."""


def emit(kernel: CpuKernelBuilder, nest: AttentionNest) -> None:
    attention, size = nest.attention, kernel.size
    queries, batch = attention.shape[-2], tensors.axes(attention.shape[:-2])
    *indices, number = kernel.split([*batch.values(), ceildiv(queries, BLOCK)])
    head = CpuHead(kernel, nest, indices)
    top = number * BLOCK
    bottom = builder.minimum(top + BLOCK, size(queries))

    width = strip_width(head)
    few, spare = width // _ROWS_IN_A_STRIP, queries % width
    middle = builder.select(bottom % width <= few, bottom - bottom % width, bottom)
    parts: list[Strips | Rows] = []
    if not isinstance(queries, int) or queries > few:
        parts.append(Strips(head, top, middle))
    if not isinstance(spare, int) or 0 < spare <= few:
        parts.append(Rows(head, middle, bottom, few))

    for part in parts:
        part.start()
    end = builder.minimum(bottom, size(attention.keys)) if attention.causal else size(attention.keys)
    with builder.loop(0, end, BLOCK) as first:
        state = head.mask_state(top, first)
        with builder.when(~state.equals(Block.HIDDEN)):
            is_masked = state.equals(Block.MIXED)
            if attention.causal:
                is_masked |= first >= top
            for part in parts:
                part.add(Keys(first, builder.minimum(end - first, BLOCK), is_masked))
    for part in parts:
        part.finish()
    kernel.describe(f"online softmax over {BLOCK} keys at a time, {' or '.join(map(str, parts))}")
