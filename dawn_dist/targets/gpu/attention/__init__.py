"""The schedules of attention: two block matmuls with an online softmax between them, and no stored scores."""

from collections.abc import Mapping
from dataclasses import astuple

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.tensors import Attention
from dawn_dist.ir.linalg.nests import AttentionNest
from dawn_dist.plan import shapes
from dawn_dist.symbolic import indexing
from dawn_dist.targets.gpu import tiles
from dawn_dist.targets.gpu.attention.flash import FlashAttention
from dawn_dist.targets.gpu.attention.staged import SIDE, WARPS, StagedAttention
from dawn_dist.targets.gpu.kernel_builder import GpuKernelBuilder
from dawn_dist.targets.gpu.tiles import Tile

_ROW_BYTES = 256
"""At most, of a query's or a value's part in shared memory. Longer ones take several steps, or several blocks."""


def emit(kernel: GpuKernelBuilder, nest: AttentionNest, options: Mapping[str, str]) -> None:
    """A tile is a block's queries, its columns of the values, and the depth of one step of the scores."""
    attention = nest.attention
    given = tiles.read(options["tile"]) if "tile" in options else None
    if given and (min(astuple(given)) < SIDE or given.rows > WARPS * kernel.chip.warp):
        raise StageError(f"attention cannot have the tile {given}: no size is below {SIDE}, and a row needs a thread")
    tile = given or _flash_tile(attention)
    if FlashAttention.can_take(kernel, attention, tile):
        FlashAttention(kernel, nest, tile).emit()
    else:
        StagedAttention(kernel, nest, tile := given or _staged_tile(attention)).emit()
    kernel.state_tile(tile, tile.smaller())


def _flash_tile(attention: Attention) -> Tile:
    *_, queries, width = attention.shape
    most = _ROW_BYTES // 2
    return Tile(_fitted(queries, 64), _fitted(width, most), _fitted(attention.depth, most))


def _staged_tile(attention: Attention) -> Tile:
    *_, queries, width = attention.shape
    itemsize = elements.itemsize(attention.operands[0].element)
    columns, depth = _ROW_BYTES // itemsize, _ROW_BYTES // max(itemsize, 4)
    rows = 64 if itemsize == 2 else SIDE
    return Tile(_fitted(queries, rows), _fitted(width, columns), _fitted(attention.depth, depth))


def _fitted(extent: shapes.Size, most: int) -> int:
    """The power of two that covers it, within limits."""
    return max(SIDE, min(most, 1 << (indexing.estimate(extent) - 1).bit_length()))
