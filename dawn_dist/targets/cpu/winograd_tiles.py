"""Which convolutions on a CPU take Winograd's algorithm, and how those are cut into Winograd tiles of 2x2 outputs."""

from dataclasses import dataclass
from itertools import permutations

from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.cpu import microkernel
from dawn_dist.targets.cpu.blocks import Blocking
from dawn_dist.targets.cpu.chips import Chip
from dawn_dist.targets.cpu.microkernel import RegisterTile

OUTPUTS, WINDOW = 2, 3
"""Along each side of a Winograd tile, and of the filter."""
_FEWEST_CHANNELS = 32
"""Of the input and of the output. With fewer, the transforms cost what the matmuls save."""
_FEWEST_WINOGRAD_TILES = 12
"""With fewer, transforming the weights costs what the matmuls save."""
_MOST_WINOGRAD_TILES = 56
_MOST_COLUMNS = 64
_MOST_CHANNELS = 64
"""With these three, a tile's patches and accumulators stay in the second-level cache."""
_ENOUGH_TILES = 8


@dataclass(frozen=True)
class WinogradTiles:
    """How a convolution is cut."""

    slides: tuple[str, str]
    """The loops of M that the window slides down and along."""
    channels: int
    grid: dict[str, Size]
    """The loops of M, where those that slide count Winograd tiles."""
    tile: RegisterTile
    blocks: Size
    block: int
    """The most register tiles in a block."""
    abreast: int
    kc: int
    """Channels that are transformed and multiplied at a time."""


def plan(nest: Nest, blocking: Blocking, chip: Chip) -> WinogradTiles | None:
    """None if the contraction is no such convolution, or too small to gain."""
    channels, width, panel = _channels(nest, blocking), nest.loops[blocking.column], blocking.tile.panel
    if channels is None or not isinstance(width, int) or min(channels, width) < _FEWEST_CHANNELS:
        return None
    if channels % panel or (slides := _slides(nest, blocking, channels)) is None:
        return None
    grid = {loop: ceildiv(size, OUTPUTS) if loop in slides else size for loop, size in blocking.contraction.m.items()}
    if estimate(count := shapes.product(grid.values())) < _FEWEST_WINOGRAD_TILES:
        return None

    tile = microkernel.ranked(chip, blocking.tile.dot, count, width, lowers=False)[0]
    row_tiles, groups = ceildiv(count, tile.rows), ceildiv(width, tile.columns)
    blocks = ceildiv(row_tiles, block := _MOST_WINOGRAD_TILES // tile.rows)
    if isinstance(count, int):
        block = estimate(ceildiv(row_tiles, blocks))
    others = estimate(shapes.product(blocking.batch.values()) * blocks)
    abreast = max(1, min(_MOST_COLUMNS // tile.columns, others * groups // _ENOUGH_TILES, groups))
    kc = max(size for size in range(panel, _MOST_CHANNELS + 1, panel) if channels % size == 0)
    return WinogradTiles(slides, channels, grid, tile, blocks, block, abreast, kc)


def _channels(nest: Nest, blocking: Blocking) -> int | None:
    """Where no padding comes between a line's taps, they are one run."""
    run, windows = nest.extents[blocking.run], list(blocking.windows.values())
    if not isinstance(run, int):
        return None
    if windows == [WINDOW] and run % WINDOW == 0:
        return run // WINDOW
    return run if windows == [WINDOW, WINDOW] else None


def _slides(nest: Nest, blocking: Blocking, channels: int) -> tuple[str, str] | None:
    """A window slides along a loop if its next tap reads the same place as the loop's next step, padding included."""
    left = blocking.contraction.left.load
    padded = left.tensor.padded_axes if isinstance(left.tensor, Padded) else []
    places = [blocking.contraction.left.address, *(left.sizes[axis] for axis in padded)]

    def steps(loop: str) -> list[tuple[Size, ...] | None]:
        return [indexing.strides(place, [loop], nest.extents) for place in places]

    def within_run(count: int) -> list[tuple[Size, ...] | None]:
        return [(count,), *[(0,)] * len(padded)]

    down, along, *_ = *map(steps, blocking.windows), within_run(channels)
    if None in down + along or steps(blocking.run) != within_run(1):
        return None
    pairs = permutations(blocking.contraction.m, 2)
    return next(((a, b) for a, b in pairs if (steps(a), steps(b)) == (down, along)), None)
