"""How a contraction on a CPU is cut into blocks of rows, strips of columns, and slices of K that are `kc` long."""

from dataclasses import dataclass, replace

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements, tensors
from dawn_dist.ir.graph.contractions import Contraction, Factor
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv, symbol
from dawn_dist.symbolic import indexing
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.cpu import microkernel
from dawn_dist.targets.cpu.chips import Chip
from dawn_dist.targets.cpu.microkernel import UNROLL, RegisterTile

PANEL_LOOP = "%panel"
_MOST_BLOCK_ROWS = 256
_FEWEST_BLOCK_TILES = 4
"""With fewer register tiles to a block, fetching a slice of the panels takes longer than using it."""
_ENOUGH_TILES = 24
"""With this many tiles to share, threads finish close together."""
_MOST_STRIP_COLUMNS = 64
"""A narrow register tile alone would read the left operand faster than the outer caches give it."""
_PART = 128
"""Terms that are summed from zero before they join the total. One running sum is several times less exact."""
_MOST_ACCUMULATORS = 2048
"""In a tile that the user chose: four times what any chip's registers hold."""


@dataclass(frozen=True)
class Blocking:
    """The order of a contraction's loops, and the size of each block.

    M is stepped as one loop, so a register tile may span the end of an image's line.
    """

    contraction: Contraction
    column: str
    """The loop of N that is packed in panels."""
    windows: dict[str, Size]
    """The outer loops of K, stepped as one. Padding is checked once for each."""
    run: str
    """The innermost loop of K."""
    tile: RegisterTile
    abreast: int
    """Register tiles side by side in a strip. All but the first find the left operand in the first-level cache."""
    blocks: Size
    """The rows' register tiles are dealt evenly to so many."""
    block: int
    """The most register tiles in a block."""
    kc: int
    """Windows in a slice of K, or steps of the run if K has no other loop."""
    part: int
    """Windows or steps in each partial sum of a slice."""

    @property
    def batch(self) -> dict[str, Size]:
        return self.contraction.around(self.column)

    @property
    def lower(self) -> int:
        """How many of the register tiles are one row lower."""
        return self.tile.lowered(self.contraction.rows)


def plan(nest: Nest, chip: Chip, chosen: str | None = None) -> Blocking | None:
    """None if the kernel has another form than this schedule needs. `chosen` is the user's ROWSxCOLUMNSxDEPTH."""
    matmul = nest.contraction
    if matmul is None or matmul.sum.element in elements.HALVES or isinstance(matmul.right.load.tensor, Padded):
        return None
    left, right, dot = matmul.left, matmul.right, chip.dot(*matmul.elements)
    column = next((loop for loop in matmul.n if _is_packed(right, loop, dot.packing.panel, nest.extents)), None)
    *outer, run = matmul.k
    steps = [indexing.strides(side.address, [run], nest.extents) for side in (left, right)]
    if column is None or None in steps:
        return None
    if isinstance(left.load.tensor, Padded) and (steps[0] != (1,) or run in tensors.padded_loops(left.load)):
        return None

    windows = {loop: matmul.k[loop] for loop in outer}
    batch, height, width = shapes.product(matmul.around(column).values()), matmul.rows, matmul.n[column]
    tile, depth = microkernel.ranked(chip, dot, height, width)[0], None
    if chosen:
        tile, depth = _parse(chosen, tile)

    row_tiles = ceildiv(height, tile.rows)
    groups = ceildiv(width, tile.columns)
    fewest = estimate(batch * groups * ceildiv(height, _MOST_BLOCK_ROWS))
    abreast = max(1, min(_MOST_STRIP_COLUMNS // tile.columns, fewest // _ENOUGH_TILES, estimate(groups)))
    other_tiles = estimate(batch * ceildiv(groups, abreast))
    blocks = shapes.minimum(ceildiv(_ENOUGH_TILES, other_tiles), row_tiles // _FEWEST_BLOCK_TILES)
    blocks = shapes.maximum(blocks, ceildiv(height, _MOST_BLOCK_ROWS))
    block = estimate(ceildiv(row_tiles, blocks)) if isinstance(height, int) else ceildiv(_MOST_BLOCK_ROWS, tile.rows)

    # Beside this slice of the panels, the cache holds the next one and the block's rows of the left operand.
    most = depth or chip.l2_bytes // 8 // (tile.columns * elements.itemsize(right.element))
    if windows:
        kc = _even_part(shapes.product(windows.values()), max(1, most // max(1, estimate(nest.extents[run]))))
        part = _even_part(kc, max(1, _PART // max(1, estimate(nest.extents[run]))))
    else:
        kc = _even_part(ceildiv(nest.extents[run], UNROLL), most // UNROLL) * UNROLL
        part = _even_part(kc // UNROLL, _PART // UNROLL) * UNROLL
    return Blocking(matmul, column, windows, run, tile, abreast, blocks, block, kc, part)


def _parse(text: str, like: RegisterTile) -> tuple[RegisterTile, int]:
    rows, columns, depth = map(int, text.split("x"))
    if columns % like.panel or depth % UNROLL or rows * columns > _MOST_ACCUMULATORS:
        raise StageError(
            f"the tile {text} does not fit a CPU: its columns are a multiple of {like.panel}, its depth is one of "
            f"{UNROLL}, and its rows times its columns are at most {_MOST_ACCUMULATORS}"
        )
    return replace(like, rows=rows, vectors=columns // like.lanes), depth


def _is_packed(right: Factor, column: str, panel: int, extents: indexing.Extents) -> bool:
    lane, place = "%lane", symbol(column)
    split = shapes.substitute(right.address, {column: symbol(PANEL_LOOP) * panel + symbol(lane)})
    within = {**extents, lane: panel, PANEL_LOOP: ceildiv(extents[column], panel)}
    # A full last panel is what lets a vector be read without a mask.
    is_whole = right.load.tensor.shape[-1:] == (panel,) and right.load.sizes[-1] in (place % panel, place)
    return is_whole and indexing.stride(indexing.simplify(split, within), lane) == 1


def _even_part(count: Size, most: int) -> int:
    """The size of equal parts of at most about `most`."""
    if not isinstance(count, int):
        return most
    return max(1, ceildiv(count, max(1, round(count / most))))
