"""The tiles that are worth timing for a contraction on a CPU."""

from collections.abc import Mapping

from dawn_dist.ir.graph import elements
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.plan import shapes
from dawn_dist.targets.cpu import blocks, microkernel, winograd_tiles
from dawn_dist.targets.cpu.chips import Chip
from dawn_dist.targets.cpu.microkernel import UNROLL

_REGISTER_TILES = 6
_CACHE_SHARES = (32, 8, 2)
"""A slice of the panels may fill one part in so many of the second-level cache."""


def tiles(nest: Nest, chip: Chip, sizes: Mapping[str, int]) -> list[str]:
    """The register tiles that should take the fewest cycles at `sizes`, each with several values of `kc`."""
    if (default := blocks.plan(nest, chip)) is None:
        return []
    height = default.contraction.rows
    # A tile made for an example of one row would crawl through a hundred, whereas a tall one lowers itself for one.
    rows = height if isinstance(height, int) else max(shapes.evaluate(height, sizes), default.tile.rows)
    columns = shapes.evaluate(nest.loops[default.column], sizes)
    ranked = [
        tile
        for tile in microkernel.ranked(chip, default.tile.dot, rows, columns)
        if tile.rows <= rows and tile.columns < columns + tile.panel
    ]
    column_bytes = elements.itemsize(default.contraction.right.element)
    # A chosen tile sums directly, so it never repeats Winograd's schedule.
    found = {} if winograd_tiles.plan(nest, default, chip) else {(default.tile, default.kc): ""}
    for tile in dict.fromkeys([default.tile, *ranked[:_REGISTER_TILES]]):
        for share in _CACHE_SHARES:
            depth = max(1, chip.l2_bytes // share // (tile.columns * column_bytes) // UNROLL) * UNROLL
            if blocking := blocks.plan(nest, chip, text := f"{tile}x{depth}"):
                found.setdefault((blocking.tile, blocking.kc), text)
    return list(filter(None, found.values()))
