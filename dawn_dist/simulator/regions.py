"""The device's memory. Each allocation and each variable is a region, with many unused addresses around it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from dawn_dist.plan.binaries import GPU_ALIGNMENT
from dawn_dist.runtime import capacity
from dawn_dist.runtime.tensors import Array
from dawn_dist.simulator.limits import ALLOCATION_SHIFT, STATIC_SHIFT

POISON = 0xFF
"""Bytes of this are NaN in every float type, and -1 as an index."""
STATIC_REGIONS = 1 << (32 - STATIC_SHIFT)
MAX_STATIC_BYTES = 1 << (STATIC_SHIFT - 2)


class Space(IntEnum):
    """LLVM's address spaces, which both vendors number alike."""

    GENERIC = 0
    GLOBAL = 1
    SHARED = 3
    CONSTANT = 4
    PRIVATE = 5


@dataclass(frozen=True)
class Region:
    name: str
    start: int
    nbytes: int
    space: Space
    contents: Array
    """For private memory, those of each thread in turn."""
    written: Array | None = None
    """A flag for each byte, or for shared memory a stamp. None if it cannot be written."""
    read: Array | None = None

    def row(self) -> tuple[int, ...]:
        """As `%Region` in memory.ll."""
        contents, written, read = (0 if a is None else a.ctypes.data for a in (self.contents, self.written, self.read))
        stride = self.nbytes if self.space is Space.PRIVATE else 0
        return self.start, self.nbytes, self.space, contents, stride, written, read


def static_address(number: int, align: int) -> int:
    """Of a kernel's variable. It is no more aligned than it was declared to be."""
    return ((2 * (number + 1) + 1) << (STATIC_SHIFT - 1)) + align


def _index(address: int) -> int:
    return address >> (STATIC_SHIFT if address < 1 << 32 else ALLOCATION_SHIFT)


class Memory:
    """No address is used twice, so a pointer to freed memory stays invalid."""

    def __init__(self) -> None:
        self.table = np.zeros((2 * STATIC_REGIONS, 7), np.int64)
        """The regions by index, for memory.ll."""
        self._regions: dict[int, Region] = {}
        self._next = STATIC_REGIONS

    def allocate(self, nbytes: int, skipped: int, name: str, *, writable: bool, poisoned: bool = True) -> int:
        capacity.require(nbytes + sum(region.nbytes for region in self._regions.values()))
        contents = np.full(nbytes, POISON, np.uint8) if poisoned else np.zeros(nbytes, np.uint8)
        return self._allocate(contents, skipped, name, writable)

    def adopt(self, contents: Array, name: str) -> int:
        """An allocation whose bytes are the caller's, and not a copy."""
        return self._allocate(contents, 0, name, contents.flags.writeable)

    def _allocate(self, contents: Array, skipped: int, name: str, writable: bool) -> int:
        start = ((2 * self._next + 1) << (ALLOCATION_SHIFT - 1)) + GPU_ALIGNMENT + skipped
        written = np.zeros(contents.nbytes, np.bool_) if writable else None
        self._next += 1
        if self._next > len(self.table):
            self.table = np.concatenate([self.table, np.zeros_like(self.table)])
        self._add(Region(name, start, contents.nbytes, Space.GLOBAL, contents, written))
        return start

    def free(self, region: Region) -> None:
        self.table[_index(region.start)] = 0
        del self._regions[_index(region.start)]

    def set_variables(self, variables: Iterable[Region]) -> None:
        """Those of the kernel that is about to run."""
        for index in np.flatnonzero(self.table[:STATIC_REGIONS, 0]):
            self.free(self._regions[int(index)])
        for region in variables:
            self._add(region)

    def near(self, address: int) -> Region | None:
        """The region that an address is in, or has strayed from."""
        region = self._regions.get(_index(address))
        return region if region and (address < 1 << 32) == (region.start < 1 << 32) else None

    def _add(self, region: Region) -> None:
        self._regions[_index(region.start)] = region
        self.table[_index(region.start)] = region.row()
