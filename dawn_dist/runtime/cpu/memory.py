"""Aligned memory, on huge pages where it is large, and outputs whose memory is used again."""

import mmap
import tempfile
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from dawn_dist.runtime import capacity
from dawn_dist.runtime.errors import OutOfMemoryError
from dawn_dist.runtime.kv_caches import Cache
from dawn_dist.runtime.layout import round_up
from dawn_dist.runtime.tensors import Array

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
_WRITTEN_AT_ONCE = 64 << 10


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


class Block:
    """Uninitialised memory that starts on a cache line, and lasts as long as this object."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        if nbytes < HUGE_PAGE:
            alignment, self._memory = CACHE_LINE, np.empty(nbytes + CACHE_LINE, np.uint8)
        else:
            alignment, self._memory = HUGE_PAGE, _huge_pages(nbytes)
        self.address = round_up(address_of(self._memory), alignment)


def _huge_pages(nbytes: int) -> Array:
    capacity.require(nbytes)
    try:
        # Private, or a forked child would share its temporaries with its parent.
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise OutOfMemoryError(f"{nbytes:,} bytes cannot be allocated") from None
    memory = np.frombuffer(mapping, np.uint8)
    with suppress(OSError):  # The system may be built without transparent huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, -address_of(memory) % HUGE_PAGE, nbytes - nbytes % HUGE_PAGE)
    return memory


class Paged:
    """A copy of `data` in a file that has no name. The system keeps in memory only the pages that are used."""

    def __init__(self, data: Array) -> None:
        self._mapping: mmap.mmap | None = None
        # Where no file can be written, it stays in memory.
        with suppress(OSError), tempfile.TemporaryFile() as file:
            # A page that is read brings in all that one write put there, up to megabytes.
            for start in range(0, data.nbytes, _WRITTEN_AT_ONCE):
                file.write(data.data[start : start + _WRITTEN_AT_ONCE])
            file.flush()
            self._mapping = mmap.mmap(file.fileno(), data.nbytes, prot=mmap.PROT_READ)
        self._memory = data if self._mapping is None else np.frombuffer(self._mapping, np.uint8)
        self.address = address_of(self._memory)

    def let_go(self) -> None:
        """Of the pages that have been read so far."""
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)


class Loan:
    """An output's hold on a block. When it is dropped, the block joins its recycler's spare ones."""

    def __init__(self, block: Block, home: deque[Block]) -> None:
        self.address, self.nbytes = block.address, block.nbytes
        self._block, self._home = block, weakref.ref(home)

    def __del__(self) -> None:
        if (home := self._home()) is not None:
            home.append(self._block)


class Recycler:
    """Makes the arrays of one output. Fresh pages cost a fault and a clearing each, on every call."""

    def __init__(self) -> None:
        # With `y = program(x)` in a loop, two blocks take turns.
        self._spare: deque[Block] = deque(maxlen=2)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> tuple[Array, int]:
        """An uninitialised array that nothing else refers to, and its address."""
        loan = self.lend(nbytes)
        return np.asarray(_Base(loan, data=(loan.address, False), shape=shape, typestr=dtype.str)), loan.address

    def lend(self, nbytes: int) -> Loan:
        block = None
        with suppress(IndexError):
            block = self._spare.pop()
        # A small result that the caller keeps must not pin a much larger block.
        if block is None or not nbytes <= block.nbytes <= 2 * nbytes:
            block = Block(nbytes)
        return Loan(block, self._spare)


class _Base:
    """The base of an output array, so numpy drops `owner` only after the array and its last view."""

    def __init__(self, owner: Loan | Cache[Loan], **interface: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, **interface}


def array_of(cache: Cache[Loan]) -> Array:
    shape, dtype, _ = cache.form
    data, strides = (cache.allocation.address, cache.read_only), tuple(step * dtype.itemsize for step in cache.strides)
    return np.asarray(_Base(cache, data=data, shape=shape, typestr=dtype.str, strides=strides))


def cache_of(array: Array, axis: int) -> Cache[Loan] | None:
    """If `array` is just what `array_of` made. The base of a view is that array, and not that array's base."""
    if not (isinstance(base := array.base, _Base) and isinstance(cache := base.owner, Cache)):
        return None
    return cache if (array.shape, array.dtype, axis) == (cache.form.shape, cache.form.dtype, cache.axis) else None
