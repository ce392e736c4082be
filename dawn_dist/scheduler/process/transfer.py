"""Moves blobs between the store and a stage's process."""

import mmap
import os
from dataclasses import dataclass

_SMALL = 64 << 10


@dataclass(frozen=True)
class Shared:
    """This many bytes are waiting in the arena."""

    size: int


class Arena:
    """Memory that a child shares with its parent. A socket would copy a weight in pieces, several times as slowly."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def pack(self, data: bytes | memoryview) -> bytes | Shared:
        view = memoryview(data)
        if view.nbytes <= _SMALL or not view.c_contiguous:
            return bytes(view)
        view, done = view.cast("B"), 0
        while done < len(view):
            done += os.pwrite(self._descriptor, view[done:], done)
        return Shared(done)

    def borrow(self, packed: bytes | Shared) -> bytes | memoryview:
        """The view is valid only until the next blob is packed."""
        if isinstance(packed, bytes):
            return packed
        return memoryview(mmap.mmap(self._descriptor, packed.size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ))
