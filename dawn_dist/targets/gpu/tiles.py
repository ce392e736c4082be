"""The sizes of a contraction's block tile, and what follows from them."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.plan.shapes import ceildiv, product
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.common.dots import MmaAtom, WarpgroupAtom
from dawn_dist.targets.common.features import Feature
from dawn_dist.targets.gpu.chips import WIDEST, Chip

_CHOICES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32))
_ROW_BYTES = 64
"""Of a tile in shared memory: two whole sectors of a cache line, and room for three stages of the largest tile."""
_SMALLEST = 32
_FEWEST_WARPS, _MOST_WARPS = 4, 8
_MOST_STAGES = 4

_HOPPER_DEPTHS = {
    2: {(128, 256): 64, (128, 128): 64, (128, 64): 64, (64, 64): 64, (64, 32): 64, (32, 32): 128},
    4: {(128, 128): 16, (128, 64): 16, (32, 64): 128, (32, 32): 128},
    8: dict.fromkeys(_CHOICES, 8),
}
"""By the bytes of an element, the shapes that were fastest on an H100 for some matmul, and their depths."""
_HOPPER_DYNAMIC_ROWS = 512
"""Its large tiles are several times too slow for a short input, and its medium ones still good for a long one."""
_MOST_HOPPER_STAGES = 8
_SLICED_WORDS = 64 * 32
"""Accumulator registers of the largest tile that one warp takes whole, with a slice of its depth."""


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"

    def smaller(self) -> "Tile | None":
        """The tile with half as many accumulators, or None if this is the smallest."""
        if self.columns >= self.rows:
            return Tile(self.rows, self.columns // 2, self.depth) if self.columns > _SMALLEST else None
        return Tile(self.rows // 2, self.columns, self.depth)

    def stage_bytes(self, atom: MmaAtom) -> int:
        return (self.rows + self.columns) * self.depth * elements.itemsize(atom.operand)


class ProblemSize(NamedTuple):
    """A contraction's sizes, with estimates for those that are dynamic."""

    rows: int
    columns: int
    depth: int
    batch: int

    @staticmethod
    def of(contraction: Contraction, chip: Chip) -> "ProblemSize":
        sizes = contraction.rows, contraction.columns, contraction.depth, product(contraction.batch.values())
        problem = ProblemSize(*map(estimate, sizes))
        if Feature.WGMMA in chip.features and not isinstance(contraction.rows, int):
            return problem._replace(rows=min(problem.rows, _HOPPER_DYNAMIC_ROWS))
        return problem

    def waves(self, tile: Tile, chip: Chip) -> int:
        """Blocks for the busiest multiprocessor."""
        blocks = self.batch * ceildiv(self.rows, tile.rows) * ceildiv(self.columns, tile.columns)
        return ceildiv(blocks, chip.multiprocessors)


@dataclass(frozen=True)
class Arrangement:
    """How a block works on its tile."""

    warps: int
    stages: int
    """Tiles in shared memory at once."""
    slices: int = 1
    """Parts of the tile's depth, each of which has warps of its own."""
    warpgroup: WarpgroupAtom | None = None
    lag: int = 0
    """Steps whose multiplications may still run while the next begins."""


def arrange(tile: Tile, atom: MmaAtom, chip: Chip, problem: ProblemSize) -> Arrangement:
    """Few warps, since a larger share of the tile reads less for each term, unless its accumulators would not fit."""
    words, stage = tile.rows * tile.columns * elements.itemsize(atom.accumulator) // 4, tile.stage_bytes(atom)
    # Multiply-adds also keep a whole row and column of operands in registers.
    most = (64 if atom.m == 1 else 128) * chip.warp
    warps = _FEWEST_WARPS if words <= most * _FEWEST_WARPS else _MOST_WARPS
    if Feature.WGMMA not in chip.features:
        # Registers can hold only one tile on its way.
        deepest = _MOST_STAGES if Feature.ASYNCHRONOUS_COPIES in chip.features else 2
        return Arrangement(warps, min(deepest, chip.block_shared // stage))
    # Two blocks share a multiprocessor, unless that leaves few stages and the launch has no second block for it.
    half = chip.shared // 2 - chip.reserved_shared
    shares = half // stage > (2 if problem.waves(tile, chip) > 1 else 4)
    stages = min(_MOST_HOPPER_STAGES, (half if shares else chip.block_shared) // stage)
    stages = min(3 if atom.m == 1 else stages, stages, ceildiv(problem.depth, tile.depth) + 2)
    group = chip.warpgroup_atom(atom.operand)
    if group and group.m <= tile.rows <= 256 and tile.columns <= group.n and words <= 1 << 15:
        return Arrangement(tile.rows // group.fragment.size, stages, warpgroup=group, lag=int(stages > 3))
    slices = min(_MOST_WARPS, tile.depth * elements.itemsize(atom.operand) // _ROW_BYTES)
    if words <= _SLICED_WORDS and slices > 1:
        return Arrangement(max(_FEWEST_WARPS, slices), stages, slices)
    return Arrangement(warps, stages)


def choose(problem: ProblemSize, atom: MmaAtom, chip: Chip) -> Tile:
    """The tile with which the busiest multiprocessor finishes first."""
    is_hopper, shallowest = Feature.WGMMA in chip.features, _ROW_BYTES // elements.itemsize(atom.operand)
    is_arithmetic_bound = is_hopper and atom.m == 1

    def time(tile: Tile) -> float:
        # Copying a row or column of a tile takes about as long as so many of its outputs.
        copying = 8 if is_arithmetic_bound else 64
        return problem.waves(tile, chip) * (tile.rows * tile.columns + copying * (tile.rows + tile.columns))

    tile = min((Tile(*sides, depth) for sides, depth in _depths(atom, chip).items()), key=time)
    if is_arithmetic_bound and tile.depth > shallowest and problem.waves(tile, chip) > 1:
        tile = replace(tile, depth=tile.depth // 2)  # With half the slices, several blocks fit a multiprocessor.
    # A deep tile that the sum fills only in part would multiply zeros.
    while tile.depth > shallowest and -problem.depth % tile.depth > problem.depth // 8:
        tile = replace(tile, depth=tile.depth // 2)
    return tile


def _depths(atom: MmaAtom, chip: Chip) -> dict[tuple[int, int], int]:
    """The usual shapes, each with its usual depth."""
    itemsize = elements.itemsize(atom.operand)
    return (
        _HOPPER_DEPTHS[itemsize] if Feature.WGMMA in chip.features else dict.fromkeys(_CHOICES, _ROW_BYTES // itemsize)
    )


def fitting(rows: int, columns: int, atom: MmaAtom, chip: Chip) -> list[Tile]:
    """The usual shapes at half, once and twice the usual depth, without those that are twice the matrix's size."""
    found, usual = [], _depths(atom, chip).items()
    for height, width, depth in ((*sides, n) for sides, one in usual for n in (one // 2, one, one * 2)):
        if (height == _SMALLEST or height // 2 < rows) and (width == _SMALLEST or width // 2 < columns):
            with suppress(StageError):
                found.append(parse(str(Tile(height, width, depth)), atom, chip))
    return found


def read(text: str) -> Tile:
    found = re.fullmatch(r"(\d{1,4})x(\d{1,4})x(\d{1,4})", text)
    if not found or any(int(size).bit_count() != 1 for size in found.groups()):
        raise StageError(f"a tile is ROWSxCOLUMNSxDEPTH in powers of two, such as 128x128x32, and not {text!r}")
    return Tile(*map(int, found.groups()))


def parse(text: str, atom: MmaAtom, chip: Chip) -> Tile:
    """A contraction's tile, if it can be built."""
    tile = read(text)
    shallowest = max(atom.fragment.depth, 2 * WIDEST // elements.itemsize(atom.operand), 8)
    if min(tile.rows, tile.columns) < _SMALLEST or tile.depth < shallowest:
        raise StageError(
            f"the tile {tile} is too small; for {atom.operand} the least is {Tile(_SMALLEST, _SMALLEST, shallowest)}"
        )
    threads = arrange(tile, atom, chip, ProblemSize(tile.rows, tile.columns, tile.depth, 1)).warps * chip.warp
    if min(tile.rows, tile.columns) * tile.depth < threads:
        raise StageError(f"the tile {tile} is too narrow for its {threads} threads; make it deeper")
    if (needed := 2 * tile.stage_bytes(atom)) > chip.block_shared:
        raise StageError(
            f"the tile {tile} needs {needed} bytes of shared memory, and a block may have {chip.block_shared}"
        )
    return tile
