"""Launches as the table of 64-bit words that the pool walks.

A launch is its kernel's index, its number of tiles, of arguments and of dims, then a buffer's index and a byte
offset for each argument, then the dims. A table holds no address, so all calls with the same sizes share one.
"""

from collections.abc import Collection, Sequence

import numpy as np

from dawn_dist.plan import shapes
from dawn_dist.plan.launches import Launch
from dawn_dist.plan.program import Linked
from dawn_dist.runtime.cpu.memory import CACHE_LINE, address_of
from dawn_dist.runtime.layout import needs, round_up
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes

MAX_TILES = (1 << 31) - 1
"""The pool counts a launch's tiles in 31 bits of a futex."""
_TILES = 1
"""The place of that count among a launch's words."""


class Table:
    def __init__(self, launches: Sequence[Launch], starts: Array, words: Array, scratch: int) -> None:
        """`starts` has the place of each launch's first word."""
        self.launches = launches
        self._starts = starts
        self.words = words
        self.address = address_of(words)
        self.scratch = scratch
        """Bytes for each thread, a multiple of the cache line."""

    def has_tiles(self, launch: int) -> bool:
        return bool(self.words[self._starts[launch] + _TILES] > 0)

    def without(self, launches: Collection[int]) -> "Table":
        """The same table, in which these launches have no tiles."""
        if not launches:
            return self
        words = self.words.copy()
        words[self._starts[list(launches)] + _TILES] = 0
        return Table(self.launches, self._starts, words, self.scratch)


class Template:
    """A table with holes where a word depends on the dimensions. Kernels count in `linked.kernels`' order."""

    def __init__(self, linked: Linked, launches: Sequence[Launch]) -> None:
        self._launches = launches
        self._tiles: set[shapes.Size] = set()
        self._scratch: set[shapes.Size] = set()
        numbers = {kernel: number for number, kernel in enumerate(linked.kernels)}
        words: list[shapes.Size] = []
        self._starts = np.empty(len(launches), np.intp)
        for number, launch in enumerate(launches):
            self._starts[number] = len(words)
            tiles, scratch = needs(linked.kernels[launch.kernel].report, launch.dims)
            tiles *= shapes.product(shapes.truth("gt", size, 0) for size in launch.when)
            self._tiles.add(tiles)
            self._scratch.add(scratch)
            views = (*launch.reads, *launch.writes)
            words += numbers[launch.kernel], tiles, len(views), len(launch.dims)
            for view in views:
                words += view.buffer, view.offset * view.dtype.itemsize
            words += launch.dims
        self._words = np.array([word if isinstance(word, int) else 0 for word in words], np.int64)
        holes = {place: word for place, word in enumerate(words) if not isinstance(word, int)}
        # Thousands of holes share a few expressions, and a decoder fills them anew for each token.
        self._distinct = {word: number for number, word in enumerate(dict.fromkeys(holes.values()))}
        self._holes = np.array(list(holes), np.intp)
        self._fillers = np.array([self._distinct[word] for word in holes.values()], np.intp)

    def fill(self, sizes: Sizes) -> Table:
        if (tiles := max((sizes[tiles] for tiles in self._tiles), default=0)) > MAX_TILES:
            raise OverflowError(f"a kernel would have {tiles:,} tiles, and the limit is {MAX_TILES:,}")
        words = self._words.copy()
        words[self._holes] = np.array([sizes[word] for word in self._distinct], np.int64)[self._fillers]
        scratch = max([0, *(sizes[scratch] for scratch in self._scratch)])
        return Table(self._launches, self._starts, words, round_up(scratch, CACHE_LINE))
