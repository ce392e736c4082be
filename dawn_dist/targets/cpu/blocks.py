"""How a contraction on a CPU is cut into blocks of rows, strips of columns, and chunks and parts of its sum."""

from dataclasses import dataclass, replace

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements, tensors
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.linalg.nests import Contraction, Nest
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv, symbol
from dawn_dist.symbolic import indexing
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.cpu import microkernel
from dawn_dist.targets.cpu.chips import Chip
from dawn_dist.targets.cpu.microkernel import UNROLL, RegisterTile

PANEL = 16
"""Columns in a panel: a cache line of floats, and a whole number of vectors on every chip."""
PANEL_LOOP = "%panel"
_MOST_BLOCK_ROWS = 256
_FEWEST_BLOCK_TILES = 4
"""With fewer register tiles to a block, fetching a chunk takes longer than using it."""
_ENOUGH_TILES = 24
"""So that threads finish close together."""
_MOST_STRIP_COLUMNS = 64
"""A narrow register tile alone would read the left operand faster than the outer caches give it."""
_PART = 128
"""Terms that are summed from zero before they join the total. One running sum is several times less exact."""
_MOST_ACCUMULATORS = 2048
"""In a tile that the user chose: four times what any chip's registers hold."""


@dataclass(frozen=True)
class Blocking:
    """The role of each loop, and the size of each block."""

    contraction: Contraction
    batch: dict[str, Size]
    rows: dict[str, Size]
    """Stepped as one loop, so a register tile may span the end of an image's line."""
    column: str
    windows: dict[str, Size]
    """The outer loops of the sum, stepped as one. Padding is checked once for each."""
    run: str
    """The innermost loop of the sum."""
    tile: RegisterTile
    abreast: int
    """Register tiles side by side in a strip. All but the first find the left operand in the first-level cache."""
    blocks: Size
    """The rows' register tiles are dealt evenly to so many."""
    block: int
    """The most register tiles in a block."""
    kc: int
    """Windows in a chunk, or steps of the run if the sum has no other loop."""
    part: int
    """Windows or steps in a part of a chunk."""

    @property
    def lower(self) -> int:
        """How many of the register tiles are one row lower."""
        return self.tile.lowered(shapes.product(self.rows.values()))


def plan(nest: Nest, chip: Chip, chosen: str | None = None) -> Blocking | None:
    """None if the kernel has another form than this schedule needs. `chosen` is the user's ROWSxCOLUMNSxDEPTH."""
    matmul = nest.contraction
    if matmul is None or matmul.sum.element not in ("f32", "f64") or isinstance(matmul.right.tensor, Padded):
        return None
    left, right = matmul.left, matmul.right
    column = next((loop for loop in matmul.columns if _is_packed(matmul, loop, nest.extents)), None)
    *outer, run = matmul.sum.loops
    steps = [indexing.strides(tensors.address(side), [run], nest.extents) for side in (left, right)]
    if column is None or None in steps:
        return None
    if isinstance(left.tensor, Padded) and (steps[0] != (1,) or run in tensors.padded_loops(left)):
        return None

    rows = {loop: extent for loop, extent in nest.loops.items() if loop not in right.symbols}
    batch = {loop: extent for loop, extent in nest.loops.items() if loop not in rows and loop != column}
    windows = {loop: matmul.sum.loops[loop] for loop in outer}
    height, width = shapes.product(rows.values()), nest.loops[column]
    tile, depth = microkernel.ranked(chip, matmul.sum.element, height, width, unit=PANEL)[0], None
    if chosen:
        tile, depth = _parse(chosen, tile)

    row_tiles = ceildiv(height, tile.rows)
    groups = ceildiv(width, tile.columns)
    fewest = estimate(shapes.product(batch.values()) * groups * ceildiv(height, _MOST_BLOCK_ROWS))
    abreast = max(1, min(_MOST_STRIP_COLUMNS // tile.columns, fewest // _ENOUGH_TILES, estimate(groups)))
    other_tiles = estimate(shapes.product(batch.values()) * ceildiv(groups, abreast))
    blocks = shapes.minimum(ceildiv(_ENOUGH_TILES, other_tiles), row_tiles // _FEWEST_BLOCK_TILES)
    blocks = shapes.maximum(blocks, ceildiv(height, _MOST_BLOCK_ROWS))
    block = estimate(ceildiv(row_tiles, blocks)) if isinstance(height, int) else ceildiv(_MOST_BLOCK_ROWS, tile.rows)

    # Beside the chunk, the cache holds the next one and the block's rows of the left operand.
    most = depth or chip.l2_bytes // 8 // (tile.columns * elements.itemsize(right.element))
    if windows:
        kc = _even_part(shapes.product(windows.values()), max(1, most // max(1, estimate(nest.extents[run]))))
        part = _even_part(kc, max(1, _PART // max(1, estimate(nest.extents[run]))))
    else:
        kc = _even_part(ceildiv(nest.extents[run], UNROLL), most // UNROLL) * UNROLL
        part = _even_part(kc // UNROLL, _PART // UNROLL) * UNROLL
    return Blocking(matmul, batch, rows, column, windows, run, tile, abreast, blocks, block, kc, part)


def _parse(text: str, like: RegisterTile) -> tuple[RegisterTile, int]:
    rows, columns, depth = map(int, text.split("x"))
    if columns % PANEL or depth % UNROLL or rows * columns > _MOST_ACCUMULATORS:
        raise StageError(
            f"the tile {text} does not fit a CPU: its columns are a multiple of {PANEL}, its depth is one of {UNROLL}, "
            f"and its rows times its columns are at most {_MOST_ACCUMULATORS}"
        )
    return replace(like, rows=rows, vectors=columns // like.lanes), depth


def _is_packed(matmul: Contraction, column: str, extents: indexing.Extents) -> bool:
    lane = "%lane"
    split = shapes.substitute(tensors.address(matmul.right), {column: symbol(PANEL_LOOP) * PANEL + symbol(lane)})
    within = {**extents, lane: PANEL, PANEL_LOOP: ceildiv(extents[column], PANEL)}
    # A full last panel is what lets a vector be read without a mask.
    is_whole = matmul.right.tensor.shape[-1:] == (PANEL,) and matmul.right.sizes[-1] in (
        symbol(column) % PANEL,
        symbol(column),
    )
    return is_whole and indexing.stride(indexing.simplify(split, within), lane) == 1


def _even_part(count: Size, most: int) -> int:
    """The size of equal parts of at most about `most`."""
    if not isinstance(count, int):
        return most
    return max(1, ceildiv(count, max(1, round(count / most))))
