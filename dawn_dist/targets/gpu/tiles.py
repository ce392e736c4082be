"""The sizes of a contraction's block tile, and what follows from them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from dawn_dist.errors import StageError
from dawn_dist.ir import elements
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.gpu.chips import Chip
from dawn_dist.targets.gpu.units import WIDEST, MultiplyAdds, Unit

_CHOICES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32))
_ROW_BYTES = 64
"""Of a tile in shared memory: two whole sectors of a cache line, and room for three stages of the largest tile."""
_SMALLEST = 32
_FEWEST_WARPS, _MOST_WARPS = 4, 8
_MOST_STAGES = 4


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"

    def smaller(self) -> "Tile | None":
        """With half the sums."""
        if self.columns >= self.rows:
            return Tile(self.rows, self.columns // 2, self.depth) if self.columns > _SMALLEST else None
        return Tile(self.rows // 2, self.columns, self.depth)

    def stage_bytes(self, unit: Unit) -> int:
        return (self.rows + self.columns) * self.depth * elements.itemsize(unit.operand)

    def threads(self, unit: Unit, chip: Chip) -> int:
        """Few, since a larger share of the tile reads less for each product, unless the sums would not fit."""
        registers = self.rows * self.columns * elements.itemsize(unit.sum) // 4 // (_FEWEST_WARPS * chip.warp)
        # Multiply-adds also keep a whole row and column of operands in registers.
        most = 64 if isinstance(unit, MultiplyAdds) else 128
        return (_FEWEST_WARPS if registers <= most else _MOST_WARPS) * chip.warp

    def stages(self, unit: Unit, chip: Chip, *, asynchronous: bool) -> int:
        """Tiles in shared memory at once. Registers can hold only one on its way."""
        return min(_MOST_STAGES if asynchronous else 2, chip.block_shared // self.stage_bytes(unit))


def choose(rows: int, columns: int, batch: int, unit: Unit, chip: Chip) -> Tile:
    """The tile with which the busiest multiprocessor finishes first."""

    def time(tile: Tile) -> float:
        blocks = batch * ceildiv(rows, tile.rows) * ceildiv(columns, tile.columns)
        # Copying a row or column of a tile takes about as long as 64 of its products.
        return ceildiv(blocks, chip.multiprocessors) * (tile.rows * tile.columns + 64 * (tile.rows + tile.columns))

    depth = _ROW_BYTES // elements.itemsize(unit.operand)
    return min((Tile(*sides, depth) for sides in _CHOICES), key=time)


def fitting(rows: int, columns: int, unit: Unit, chip: Chip) -> list[Tile]:
    """The usual shapes at half, once and twice the usual depth, without those that are twice the matrix's size."""
    usual, found = _ROW_BYTES // elements.itemsize(unit.operand), []
    for (height, width), depth in product(_CHOICES, (usual // 2, usual, usual * 2)):
        if (height == _SMALLEST or height // 2 < rows) and (width == _SMALLEST or width // 2 < columns):
            with suppress(StageError):
                found.append(parse(str(Tile(height, width, depth)), unit, chip))
    return found


def read(text: str) -> Tile:
    found = re.fullmatch(r"(\d{1,4})x(\d{1,4})x(\d{1,4})", text)
    if not found or any(int(size).bit_count() != 1 for size in found.groups()):
        raise StageError(f"a tile is ROWSxCOLUMNSxDEPTH in powers of two, such as 128x128x32, and not {text!r}")
    return Tile(*map(int, found.groups()))


def parse(text: str, unit: Unit, chip: Chip) -> Tile:
    """A contraction's tile, if it can be built."""
    tile = read(text)
    shallowest = max(unit.depth, 2 * WIDEST // elements.itemsize(unit.operand), 8)
    if min(tile.rows, tile.columns) < _SMALLEST or tile.depth < shallowest:
        raise StageError(
            f"the tile {tile} is too small; for {unit.operand} the least is {Tile(_SMALLEST, _SMALLEST, shallowest)}"
        )
    if min(tile.rows, tile.columns) * tile.depth < tile.threads(unit, chip):
        raise StageError(f"the tile {tile} is too narrow for its {tile.threads(unit, chip)} threads; make it deeper")
    if (needed := 2 * tile.stage_bytes(unit)) > chip.block_shared:
        raise StageError(
            f"the tile {tile} needs {needed} bytes of shared memory, and a block may have {chip.block_shared}"
        )
    return tile
