"""A kernel that is ready to simulate, and the running of its blocks."""

import ctypes
import math
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dawn_dist.simulator import faults, machine, translation
from dawn_dist.simulator.faults import SimulatorError
from dawn_dist.simulator.limits import MAX_BLOCKS, MAX_SHARED_BYTES, MAX_THREADS, STAMP_PADDING
from dawn_dist.simulator.regions import POISON, Memory, Region, Space
from dawn_dist.simulator.translation import HOST_ENTRY, Variable

_RDNA = re.compile(r"gfx1\d{3}")


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, int, int]
    """Blocks along x, y and z. A block's number counts along x first."""
    threads: int
    shared_bytes: int = 0
    """Of dynamic shared memory."""

    def __post_init__(self) -> None:
        if len(self.grid) != 3 or not all(1 <= blocks <= MAX_BLOCKS for blocks in self.grid):
            raise SimulatorError(f"a grid has from 1 to {MAX_BLOCKS} blocks along each of 3 axes, not {self.grid}")
        if not 1 <= self.threads <= MAX_THREADS:
            raise SimulatorError(f"a block has from 1 to {MAX_THREADS} threads, not {self.threads}")
        if not 0 <= self.shared_bytes <= MAX_SHARED_BYTES:
            raise SimulatorError(
                f"a block has up to {MAX_SHARED_BYTES} bytes of shared memory, not {self.shared_bytes}"
            )

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)


class Kernel:
    def __init__(self, name: str, device_ir: str) -> None:
        self.name = name
        self._machine = machine.get()
        self._form = translation.translate(name, device_ir, self._machine.declarations)
        self.parameters = self._form.parameters
        self.reads_grid = any(".nctaid." in name for name in self._form.needed) or any(
            variable.name == translation.IMPLICIT_ARGUMENTS for variable in self._form.variables
        )
        tables = [variable.symbol for variable in self._form.variables if variable.symbol]
        try:
            self._code = self._machine.load(self._form.text, self._form.needed, [HOST_ENTRY, *tables])
        except RuntimeError as error:
            raise SimulatorError(f"kernel {name} cannot be compiled for the host: {str(error).strip()}") from None

    def require_count(self, arguments: int) -> None:
        if arguments != len(self.parameters):
            raise SimulatorError(f"kernel {self.name} takes {len(self.parameters)} arguments, not {arguments}")

    def run(
        self, memory: Memory, chip: str | None, geometry: Geometry, blocks: Iterable[int], arguments: Sequence[int]
    ) -> None:
        """Raises `ViolationError` at the first rule that a block breaks."""
        self.require_count(len(arguments))
        warp = 64 if self._form.is_amd and not _RDNA.fullmatch(chip or "") else 32
        planes = max(2, -(-geometry.threads // warp)) if self._form.orders_warps else 1
        words = np.array([int(word) % (1 << 64) for word in arguments], np.uint64)
        variables = [self._region(variable, geometry, planes) for variable in self._form.variables]
        with self._machine.lock:
            memory.set_variables(variables)
            self._machine.prepare(memory.table, chip, geometry.grid, planes)
            for block in blocks:
                for region in variables:
                    _forget(region)
                if report := self._machine.run(self._code[HOST_ENTRY], words, block, geometry.threads, warp):
                    raise faults.explain(report, self.name, block, self._form.sites, memory)

    def _region(self, variable: Variable, geometry: Geometry, planes: int) -> Region:
        if variable.name == translation.IMPLICIT_ARGUMENTS:
            # They start with the grid, the block, and the size of a last partial block along each axis.
            contents = np.frombuffer(struct.pack("<3I6H", *geometry.grid, geometry.threads, 1, 1, 0, 0, 0), np.uint8)
            return Region(variable.name, variable.address, contents.nbytes, variable.space, contents)
        nbytes = geometry.shared_bytes if variable.nbytes is None else variable.nbytes
        where = variable.name, variable.address, nbytes, variable.space
        if variable.symbol:
            return Region(*where, np.frombuffer(ctypes.string_at(self._code[variable.symbol], nbytes), np.uint8))
        if variable.space is Space.PRIVATE:
            return Region(*where, np.empty(nbytes * geometry.threads, np.uint8), np.empty(nbytes, np.bool_))
        stamps = np.empty((1 + planes, nbytes + STAMP_PADDING), np.uint32)
        return Region(*where, np.empty(nbytes, np.uint8), stamps[0], stamps[1:])


def _forget(region: Region) -> None:
    """A block inherits nothing from the one before."""
    if region.written is not None:
        region.contents.fill(POISON)
        region.written.fill(0)
    if region.read is not None:
        region.read.fill(0)


@lru_cache(maxsize=128)
def compiled(name: str, device_ir: str) -> Kernel:
    return Kernel(name, device_ir)
